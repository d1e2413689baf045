"""Programs in plain PyTorch: the specification of the kernels' operations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from thesis_ext._ops.program import Activation, Kind, Op, Program

ACTIVATIONS: dict[Activation, Callable[[Tensor, float], Tensor]] = {
    Activation.IDENTITY: lambda x, _: x,
    Activation.LEAKY_RELU: functional.leaky_relu,
    Activation.SIGMOID: lambda x, _: x.sigmoid(),
    Activation.TANH: lambda x, _: x.tanh(),
    Activation.SILU: lambda x, _: functional.silu(x),
    Activation.GELU: lambda x, _: functional.gelu(x),
    Activation.GELU_TANH: lambda x, _: functional.gelu(x, approximate="tanh"),
    Activation.ELU: functional.elu,
    Activation.SOFTPLUS: functional.softplus,
    Activation.SINE: lambda x, _: x.sin(),
    Activation.EXP: lambda x, _: x.exp(),
}


def _sparse(op: Any, x: Tensor) -> Tensor:
    terms = x.reshape(len(x), -1, op.count).index_select(1, op.blocks[1]) * op.weight[:, None]
    sums = x.new_zeros(len(x), op.cells // op.count, op.count).index_add(1, op.blocks[0], terms)
    return sums.view(len(x), op.sites, op.width)


def _norm(op: Any, x: Tensor) -> Tensor:
    groups = x.unflatten(2, (-1, op.count or op.width))
    variance, mean = torch.var_mean(groups, (1, 3) if op.count else 3, correction=0, keepdim=True)
    return ((groups - mean) * (variance + op.epsilon).rsqrt()).flatten(2) * op.weight + op.bias


# Each takes the operation and its operands, (rows, sites or 1, channels).
_OPERATIONS: dict[Kind, Callable[..., Tensor]] = {
    Kind.CONSTANT: lambda op: op.weight[None],
    Kind.DENSE: lambda op, x: functional.linear(x, op.weight, op.bias),
    Kind.SPARSE: _sparse,
    Kind.SCALE: lambda op, x: x * op.weight + op.bias,
    Kind.SLICE: lambda op, x: functional.pad(
        x.narrow(2, op.source, op.count), (op.target, op.width - op.target - op.count)
    ),
    Kind.PRODUCT: lambda op, x, factor: x * factor,
    Kind.NORM: _norm,
    Kind.SOFTMAX: lambda op, x: x.softmax(2),
}


def interpret(program: Program, latents: Tensor, context: Tensor | None = None) -> Tensor:
    """(rows, outputs), from latents (rows, dim) and a flat context for each row or for all."""
    values: list[Tensor] = [latents[:, None]]
    for op in program[1:]:
        if op.kind == Kind.CONTEXT:
            assert context is not None
            value = context.narrow(1, op.source, op.cells).unflatten(1, (op.sites, op.width))
        else:
            value = _OPERATIONS[op.kind](op, *(values[operand] for operand in (op.input, op.factor) if operand >= 0))
        value = value if op.addend < 0 else value + values[op.addend]
        values.append(ACTIVATIONS[op.activation](value, op.parameter).expand(len(latents), op.sites, op.width))
    return values[-1].flatten(1)


def converted(program: Program, *to: Any) -> list[Op]:
    """The program with its weights as `Tensor.to` makes them."""
    return [
        op._replace(**{name: getattr(op, name).to(*to) for name in ("weight", "bias") if getattr(op, name) is not None})
        for op in program
    ]
