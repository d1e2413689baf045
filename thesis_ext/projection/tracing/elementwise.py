"""Readers of arithmetic and activations."""

import math
from functools import partial, reduce
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from thesis_ext._ops.program import Activation, Kind
from thesis_ext.projection.tracing import rearranging
from thesis_ext.projection.tracing.builder import Cells, NotFusedError
from thesis_ext.projection.tracing.reading import Operand, Reading

_LARGEST_BOUND = 256  # Of a clamp. Cells are rounded as finely as its bounds are.
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def pointwise(r: Reading, input: Cells, **fields: Any) -> Cells:
    """activation(weight * input + bias) as one SCALE. `fields` are the `Op`'s, with numbers for `weight` and `bias`."""
    value, order = r.builder.materialise(r.builder.broadcast(input, r.shape))
    for name in fields.keys() & ("weight", "bias"):
        fields[name] = r.builder.like.new_full((r.builder.ops[value].width,), fields[name])
    return r.builder.as_cells(r.builder.apply(value, **fields), order, r.shape)


def activation(kind: Activation, r: Reading, input: Cells, inplace: bool = False, parameter: float = 0.0) -> Cells:
    return pointwise(r, input, activation=kind, parameter=float(parameter))


def leaky_relu(r: Reading, input: Cells, negative_slope: float = 0.01, inplace: bool = False) -> Cells:
    return activation(Activation.LEAKY_RELU, r, input, parameter=negative_slope)


def elu(r: Reading, input: Cells, alpha: float = 1.0, inplace: bool = False) -> Cells:
    return activation(Activation.ELU, r, input, parameter=alpha)


def selu(r: Reading, input: Cells, inplace: bool = False) -> Cells:
    return mul(r, elu(r, input, _SELU_ALPHA), _SELU_SCALE)


def gelu(r: Reading, input: Cells, approximate: str = "none") -> Cells:
    return activation(Activation.GELU_TANH if approximate == "tanh" else Activation.GELU, r, input)


def softplus(r: Reading, input: Cells, beta: float = 1.0, threshold: float = 20.0) -> Cells:
    if threshold < 15 or beta == 0:  # From 15 on, the switch to a straight line is lost in float32's rounding.
        raise NotFusedError("its softplus has a low threshold")
    return activation(Activation.SOFTPLUS, r, input, parameter=beta)


def cos(r: Reading, input: Cells) -> Cells:
    return pointwise(r, input, weight=1.0, bias=math.pi / 2, activation=Activation.SINE)


def clamp(r: Reading, input: Cells, min: float | None = None, max: float | None = None) -> Cells:
    """As high - relu(high - x), and then low + relu(x - low)."""
    for bound, sign in ((max, -1.0), (min, 1.0)):
        if bound is None:
            continue
        if not isinstance(bound, Real) or not abs(float(bound)) <= _LARGEST_BOUND:
            raise NotFusedError(f"it calls clamp with a bound that is a tensor, or beyond ±{_LARGEST_BOUND}")
        inside = pointwise(r, input, weight=sign, bias=-sign * bound, activation=Activation.LEAKY_RELU)
        input = pointwise(r, inside, weight=sign, bias=bound)
    return input


def hardtanh(r: Reading, input: Cells, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Cells:
    return clamp(r, input, min_val, max_val)


def prelu(r: Reading, input: Cells, weight: Tensor) -> Cells:
    below = leaky_relu(r, mul(r, input, -1.0), 0.0)
    return add(r, leaky_relu(r, input, 0.0), mul(r, below, by_channel(r, -weight)))


def by_channel(r: Reading, numbers: Tensor) -> Tensor:
    return numbers.reshape(-1, *[1] * (len(r.shape) - 2))


def glu(r: Reading, input: Cells, dim: int = -1) -> Cells:
    value, gate = rearranging.moved_by(r, torch.chunk, input, 2, dim)
    return mul(r, value, activation(Activation.SIGMOID, r, gate))


def mish(r: Reading, input: Cells, inplace: bool = False) -> Cells:
    return mul(r, input, activation(Activation.TANH, r, softplus(r, input)))


def _combine(r: Reading, a: Operand, b: Operand, multiplies: bool) -> Cells:
    """a * b or a + b, of which at least one is cells."""

    def rank(operand: Operand) -> tuple[int, bool]:
        """The result is laid out like the larger, or else like one that already has a value."""
        if not isinstance(operand, Cells):
            return -1, False
        return operand.count, not isinstance(operand.place, int) or operand.place not in r.builder.contexts

    builder, main, other = r.builder, *((a, b) if rank(a) >= rank(b) else (b, a))
    assert isinstance(main, Cells)
    if not isinstance(other, Cells | Tensor):
        return pointwise(r, main, weight=other if multiplies else 1.0, bias=0.0 if multiplies else other)
    value, order = builder.materialise(builder.broadcast(main, r.shape))
    cells = builder.constant(other, r.shape) if isinstance(other, Tensor) else builder.broadcast(other, r.shape)
    partner = builder.aligned_with(cells, value, order)
    if (op := builder.ops[partner]).kind == Kind.CONSTANT and op.sites == 1 and op.weight is not None:
        row = op.weight[0]
        weight, bias = (row, torch.zeros_like(row)) if multiplies else (torch.ones_like(row), row)
        value = builder.apply(value, weight=weight, bias=bias)
    else:
        value = (
            builder.apply(value, Kind.PRODUCT, factor=partner) if multiplies else builder.apply(value, addend=partner)
        )
    return builder.as_cells(value, order, r.shape)


def times(r: Reading, operand: Operand, number: float) -> Any:
    if number == 1:
        return operand
    if isinstance(operand, Cells):
        return _combine(r._replace(shape=operand.shape), operand, number, multiplies=True)
    return _widened(r, operand) * number


def _widened(r: Reading, constant: Tensor | float) -> Tensor | float:
    """In the latent's dtype, as torch would make it before any arithmetic."""
    return constant.to(r.builder.like.dtype) if isinstance(constant, Tensor) else constant


def mul(r: Reading, input: Operand, other: Operand) -> Cells:
    return _combine(r, input, other, multiplies=True)


def add(r: Reading, input: Operand, other: Operand, *, alpha: float = 1) -> Cells:
    return _combine(r, input, times(r, other, alpha), multiplies=False)


def sub(r: Reading, input: Operand, other: Operand, *, alpha: float = 1) -> Cells:
    return add(r, input, other, alpha=-alpha)


def div(r: Reading, input: Cells, other: Tensor | float) -> Cells:
    if isinstance(other, Cells) or (not isinstance(other, Tensor) and other == 0):
        raise NotFusedError("it divides by something other than a constant")
    return mul(r, input, 1 / _widened(r, other))


def power(r: Reading, input: Cells, exponent: float = 2) -> Cells:
    if not isinstance(exponent, Real) or exponent not in (2, 3, 4):
        raise NotFusedError("it calls pow")
    return reduce(partial(mul, r), [input] * int(exponent))
