"""The tracer's entries: what each torch function adds to a program.

A reader takes a `Reading` and then the function's own arguments, in which a tensor that depends on the latent or the
context is `Cells`. It returns the result's cells.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

from thesis_ext._ops.program import Activation, Kind, Program
from thesis_ext.projection.interpreter import interpret
from thesis_ext.projection.recording import leaves, map_leaves
from thesis_ext.projection.tracing import spatial
from thesis_ext.projection.tracing.builder import Builder, Cells, NotFusedError


class Reading(NamedTuple):
    builder: Builder
    function: Any
    shape: tuple[int, ...]  # Of the result.


Reader = Callable[..., Cells | list[Cells]]
Operand = Cells | Tensor | float

_LARGEST_BOUND = 256  # Of a clamp. Cells are rounded as finely as its bounds are.
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _fixed(*tensors: Any) -> None:
    if any(isinstance(tensor, Cells) for tensor in tensors):
        raise NotFusedError("its weights depend on the latent or the context")


def _reshape(r: Reading, input: Cells, *args: Any, **kwargs: Any) -> Cells:
    """For functions that keep the cells and their order."""
    return Cells(r.shape, input.place)


def _move(r: Reading, *args: Any, **kwargs: Any) -> Cells | list[Cells]:
    """For functions that only copy cells of their first argument, which do the same to their addresses."""

    def addresses(value: Any) -> Any:
        cells = r.builder.constant(value, tuple(value.shape)) if isinstance(value, Tensor) else value
        return r.builder.both_rows(cells).double()

    def plain(value: Any) -> Any:
        _fixed(value)
        return value.cpu() if isinstance(value, Tensor) else value

    result = r.function(map_leaves(addresses, args[0]), *map_leaves(plain, args[1:]), **map_leaves(plain, kwargs))
    return r.builder.moved(result) if isinstance(result, Tensor) else [r.builder.moved(part) for part in result]


def _moved_by(r: Reading, function: Callable[..., Any], *args: Any) -> Any:
    return _move(r._replace(function=function), *args)


def _expand(r: Reading, input: Cells, *args: Any, **kwargs: Any) -> Cells:
    return r.builder.broadcast(input, r.shape)


def _pad(r: Reading, input: Cells, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    if value:
        raise NotFusedError("it pads with a number other than 0")
    return _move(r, input, pad, mode)


def _dropout(r: Reading, input: Cells, p: float = 0.5, training: bool = True, inplace: bool = False) -> Cells:
    if training and p > 0:
        raise NotFusedError("it applies dropout in eval mode")
    return input


def _linear(r: Reading, input: Cells, weight: Tensor, bias: Tensor | None = None) -> Cells:
    _fixed(weight, bias)
    weight = weight.reshape(-1, weight.shape[-1])
    return Cells(r.shape, r.builder.dense(input, weight, None if bias is None else bias.flatten().expand(len(weight))))


def _matmul(r: Reading, input: Any, other: Any) -> Cells:
    if isinstance(input, Tensor) and input.dim() == 2 and len(other.shape) > 2:
        return _einsum(r, "ij,...jk->...ik", input, other)
    _fixed(other)
    if other.dim() > 2:
        raise NotFusedError("it multiplies by a batch of matrices")
    return _linear(r, input, other.t())


def _addmm(r: Reading, input: Operand, mat1: Cells, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Cells:
    return _add(r, _times(r, input, beta), _matmul(r, mat1, mat2), alpha=alpha)


def _einsum(r: Reading, equation: str, *operands: Any) -> Cells:
    """A product with a constant, in which each index is either summed over or kept by one of the two."""
    terms, result = equation.replace(" ", "").split("->")
    pairs = sorted(zip(terms.split(","), leaves(operands), strict=True), key=lambda pair: isinstance(pair[1], Tensor))
    (own, input), (other, weight) = pairs
    _fixed(weight)
    unnamed = "".join(map(chr, range(len(input.shape) - len(own.replace("...", "")))))
    own, result = own.replace("...", unnamed), result.replace("...", unnamed)
    sizes = dict(zip(own + other, (*input.shape, *weight.shape), strict=True))
    kept, new = [i for i in own if i not in other], [i for i in other if i not in own]
    summed = [i for i in own if i in other]
    if sorted(kept + new) != sorted(result) or tuple(map(sizes.get, own)) != input.shape:
        raise NotFusedError("its einsum is not a product with one matrix")
    rows = _moved_by(r, torch.permute, input, [own.index(i) for i in kept + summed])
    matrix = weight.permute([other.index(i) for i in new + summed]).reshape(
        -1, math.prod(map(sizes.__getitem__, summed))
    )
    product = _linear(r._replace(shape=tuple(sizes[i] for i in kept + new)), rows, matrix)
    return _moved_by(r, torch.permute, product, [(kept + new).index(i) for i in result])


def _each(r: Reading, input: Cells, **fields: Any) -> Cells:
    """A SCALE on each cell, with one `weight` and `bias` for all if they are given."""
    value, order = r.builder.settle(r.builder.broadcast(input, r.shape))
    for name in fields.keys() & ("weight", "bias"):
        fields[name] = r.builder.like.new_full((r.builder.ops[value].width,), fields[name])
    return r.builder.unsettle(r.builder.after(value, **fields), order, r.shape)


def _activation(kind: Activation, r: Reading, input: Cells, inplace: bool = False, parameter: float = 0.0) -> Cells:
    return _each(r, input, activation=kind, parameter=float(parameter))


def _leaky_relu(r: Reading, input: Cells, negative_slope: float = 0.01, inplace: bool = False) -> Cells:
    return _activation(Activation.LEAKY_RELU, r, input, parameter=negative_slope)


def _elu(r: Reading, input: Cells, alpha: float = 1.0, inplace: bool = False) -> Cells:
    return _activation(Activation.ELU, r, input, parameter=alpha)


def _gelu(r: Reading, input: Cells, approximate: str = "none") -> Cells:
    return _activation(Activation.GELU_TANH if approximate == "tanh" else Activation.GELU, r, input)


def _softplus(r: Reading, input: Cells, beta: float = 1.0, threshold: float = 20.0) -> Cells:
    if threshold < 15 or beta == 0:  # From 15 on, the switch to a straight line is lost in float32's rounding.
        raise NotFusedError("its softplus has a low threshold")
    return _activation(Activation.SOFTPLUS, r, input, parameter=beta)


def _cos(r: Reading, input: Cells) -> Cells:
    return _each(r, input, weight=1.0, bias=math.pi / 2, activation=Activation.SINE)


def _clamp(r: Reading, input: Cells, min: float | None = None, max: float | None = None) -> Cells:
    """As high - relu(high - x), and then low + relu(x - low)."""
    for bound, sign in ((max, -1.0), (min, 1.0)):
        if bound is None:
            continue
        if not isinstance(bound, Real) or not abs(float(bound)) <= _LARGEST_BOUND:
            raise NotFusedError(f"it calls clamp with a bound that is a tensor, or beyond ±{_LARGEST_BOUND}")
        inside = _each(r, input, weight=sign, bias=-sign * bound, activation=Activation.LEAKY_RELU)
        input = _each(r, inside, weight=sign, bias=bound)
    return input


def _hardtanh(r: Reading, input: Cells, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Cells:
    return _clamp(r, input, min_val, max_val)


def _prelu(r: Reading, input: Cells, weight: Tensor) -> Cells:
    below = _leaky_relu(r, _mul(r, input, -1.0), 0.0)
    return _add(r, _leaky_relu(r, input, 0.0), _mul(r, below, _by_channel(r, -weight)))


def _by_channel(r: Reading, numbers: Tensor) -> Tensor:
    return numbers.reshape(-1, *[1] * (len(r.shape) - 2))


def _glu(r: Reading, input: Cells, dim: int = -1) -> Cells:
    value, gate = _moved_by(r, torch.chunk, input, 2, dim)
    return _mul(r, value, _activation(Activation.SIGMOID, r, gate))


def _mish(r: Reading, input: Cells, inplace: bool = False) -> Cells:
    return _mul(r, input, _activation(Activation.TANH, r, _softplus(r, input)))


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
        return _each(r, main, weight=other if multiplies else 1.0, bias=0.0 if multiplies else other)
    value, order = builder.settle(builder.broadcast(main, r.shape))
    cells = builder.constant(other, r.shape) if isinstance(other, Tensor) else builder.broadcast(other, r.shape)
    partner = builder.beside(cells, value, order)
    if (op := builder.ops[partner]).kind == Kind.CONSTANT and op.sites == 1 and op.weight is not None:
        row = op.weight[0]
        weight, bias = (row, torch.zeros_like(row)) if multiplies else (torch.ones_like(row), row)
        value = builder.after(value, weight=weight, bias=bias)
    else:
        value = (
            builder.after(value, Kind.PRODUCT, factor=partner) if multiplies else builder.after(value, addend=partner)
        )
    return builder.unsettle(value, order, r.shape)


def _times(r: Reading, operand: Operand, number: float) -> Any:
    if number == 1:
        return operand
    if isinstance(operand, Cells):
        return _combine(r._replace(shape=operand.shape), operand, number, multiplies=True)
    return _widened(r, operand) * number


def _widened(r: Reading, constant: Tensor | float) -> Tensor | float:
    """In the latent's dtype, as torch would make it before any arithmetic."""
    return constant.to(r.builder.like.dtype) if isinstance(constant, Tensor) else constant


def _mul(r: Reading, input: Operand, other: Operand) -> Cells:
    return _combine(r, input, other, multiplies=True)


def _add(r: Reading, input: Operand, other: Operand, *, alpha: float = 1) -> Cells:
    return _combine(r, input, _times(r, other, alpha), multiplies=False)


def _sub(r: Reading, input: Operand, other: Operand, *, alpha: float = 1) -> Cells:
    return _add(r, input, other, alpha=-alpha)


def _div(r: Reading, input: Cells, other: Tensor | float) -> Cells:
    if isinstance(other, Cells) or (not isinstance(other, Tensor) and other == 0):
        raise NotFusedError("it divides by something other than a constant")
    return _mul(r, input, 1 / _widened(r, other))


def _pow(r: Reading, input: Cells, exponent: float = 2) -> Cells:
    if not isinstance(exponent, Real) or exponent not in (2, 3, 4):
        raise NotFusedError("it calls pow")
    return reduce(partial(_mul, r), [input] * int(exponent))


def _batch_norm(
    r: Reading,
    input: Cells,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Cells:
    _fixed(running_mean, running_var, weight, bias)
    scale = (running_var + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - running_mean * scale
    return _add(r, _mul(r, input, _by_channel(r, scale)), _by_channel(r, shift))


def _norm(r: Reading, value: int, weight: Tensor | None, bias: Tensor | None, eps: float, count: int = 0) -> int:
    _fixed(weight, bias)
    zeros = r.builder.like.new_zeros(r.builder.ops[value].width)
    weight, bias = zeros + 1 if weight is None else weight.flatten(), zeros if bias is None else bias.flatten()
    return r.builder.after(value, Kind.NORM, weight=weight, bias=bias, epsilon=eps, count=count)


def _layer_norm(
    r: Reading,
    input: Cells,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Cells:
    return Cells(r.shape, _norm(r, r.builder.rows(input, math.prod(normalized_shape)), weight, bias, eps))


def _rms_norm(
    r: Reading, input: Cells, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Cells:
    """Beside their negatives, the cells have a mean of zero, and their mean square as the variance."""
    width = math.prod(normalized_shape)
    rows = Cells((2 * input.count // width, width), input.place)
    both = _moved_by(r, torch.cat, [rows, _times(r, rows, -1.0)], 1)
    eps = torch.finfo(r.builder.like.dtype).eps if eps is None else eps
    both = _layer_norm(r._replace(shape=both.shape), both, [2 * width], eps=eps)
    result = _reshape(r, _moved_by(r, torch.narrow, both, 1, 0, width))
    return result if weight is None else _mul(r, result, weight)


def _instance_norm(
    r: Reading,
    input: Cells,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    use_input_stats: bool,
    eps: float,
    **running: Any,
) -> Cells:
    """The function passes its options by name."""
    if use_input_stats:
        return _group_norm(r, input, input.shape[1], weight, bias, eps)
    return _batch_norm(r, input, weight=weight, bias=bias, eps=eps, **running)


def _group_norm(
    r: Reading,
    input: Cells,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Cells:
    spatial.require_images(input)
    value = _norm(r, r.builder.along(input, 1), weight, bias, eps, count=input.shape[1] // num_groups)
    return r.builder.from_along(value, r.shape, 1)


def _softmax(r: Reading, input: Cells, dim: int | None = None, dtype: Any = None, _stacklevel: int = 0) -> Cells:
    if dim is None:
        raise NotFusedError("its softmax names no dimension")
    return r.builder.from_along(r.builder.after(r.builder.along(input, dim), Kind.SOFTMAX), r.shape, dim)


def _conv(
    r: Reading,
    input: Cells,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Cells:
    _fixed(weight, bias)
    return spatial.convolve(r.builder, input, r.shape, weight, bias, spatial.Window(stride, padding, dilation, groups))


def _conv_transpose(
    r: Reading,
    input: Cells,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Cells:
    _fixed(weight, bias)
    window = spatial.Window(stride, padding, dilation, groups, transposed=True)
    return spatial.convolve(r.builder, input, r.shape, weight.transpose(0, 1), bias, window)


def _interpolate(r: Reading, input: Cells, **options: Any) -> Cells:
    """The function passes its options by name."""
    if options["mode"].startswith("nearest"):
        return spatial.pick_pixels(r.builder, input, partial(r.function, **options))
    return _resample(r, input, **options)


def _resample(r: Reading, input: Cells, *args: Any, **kwargs: Any) -> Cells:
    return spatial.resample(r.builder, input, r.shape, lambda images: r.function(images, *args, **kwargs))


class Replay(nn.Module):
    """A program without a context, as a module that traces to that same program."""

    def __init__(self, program: Program, shape: Sequence[int], like: Tensor) -> None:
        super().__init__()
        self.program, self.shape = program, shape
        self.register_buffer("like", like.new_empty(0))  # It shows the dtype and the device.

    def forward(self, rows: Tensor) -> Tensor:
        return _replay(rows, self)


def _replay(rows: Tensor, module: Replay) -> Tensor:
    if has_torch_function((rows,)):
        return handle_torch_function(_replay, (rows,), rows, module)
    return interpret(module.program, rows.reshape(len(rows), -1)).reshape(-1, *module.shape)


def inline(builder: Builder, input: Cells, program: Program) -> int:
    """Apply a program to these cells."""
    values = [builder.rows(input, program[0].width)]
    for op in program[1:]:
        operands = {name: values[old] for name in ("input", "factor", "addend") if (old := getattr(op, name)) >= 0}
        values.append(builder.append(op._replace(**operands)))
    return values[-1]


def named(reader: Any, *names: str) -> dict[Any, Reader]:
    """`reader` for each function, method and in-place form that goes by one of these names."""
    places = (torch, Tensor, functional)
    found = (getattr(place, name + suffix, None) for place in places for name in names for suffix in ("", "_"))
    return {function: reader for function in found if callable(function)}


READERS: dict[Any, Reader] = {
    **named(_reshape, "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"),
    **named(_reshape, "contiguous", "clone", "float", "cpu", "to", "type", "type_as"),
    **named(_move, "__getitem__", "narrow", "select", "index_select", "chunk", "split", "unbind", "flip", "roll"),
    **named(_move, "cat", "concat", "concatenate", "stack", "hstack", "repeat", "repeat_interleave", "tile"),
    **named(_move, "permute", "transpose", "swapaxes", "movedim", "pixel_shuffle", "pixel_unshuffle"),
    Tensor.mT.__get__: _move,  # type: ignore[attr-defined]
    **named(_expand, "expand", "expand_as", "broadcast_to"),
    functional.pad: _pad,
    **named(_dropout, "dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"),
    functional.linear: _linear,
    **named(_matmul, "matmul", "__matmul__", "mm"),
    **named(_addmm, "addmm"),
    torch.einsum: _einsum,
    **named(partial(_activation, Activation.LEAKY_RELU), "relu"),
    **named(partial(_activation, Activation.SIGMOID), "sigmoid"),
    **named(partial(_activation, Activation.TANH), "tanh"),
    **named(partial(_activation, Activation.SILU), "silu"),
    **named(partial(_activation, Activation.SINE), "sin"),
    **named(_cos, "cos"),
    **named(_leaky_relu, "leaky_relu"),
    **named(_elu, "elu"),
    **named(_gelu, "gelu"),
    **named(_softplus, "softplus"),
    **named(_prelu, "prelu"),
    **named(_glu, "glu"),
    **named(_mish, "mish"),
    **named(lambda r, input, inplace=False: _mul(r, _elu(r, input, _SELU_ALPHA), _SELU_SCALE), "selu"),
    **named(lambda r, input: _leaky_relu(r, input, -1.0), "abs", "__abs__"),
    **named(_clamp, "clamp", "clip", "clamp_min"),
    **named(lambda r, input, max: _clamp(r, input, max=max), "clamp_max"),
    **named(_hardtanh, "hardtanh"),
    **named(lambda r, input, inplace=False: _clamp(r, input, 0.0, 6.0), "relu6"),
    **named(_add, "add", "__add__", "__radd__", "__iadd__"),
    **named(_sub, "sub", "__sub__", "__isub__"),
    **named(lambda r, input, other: _sub(r, other, input), "rsub", "__rsub__"),
    **named(lambda r, input: _mul(r, input, -1.0), "neg", "__neg__"),
    **named(_mul, "mul", "__mul__", "__rmul__", "__imul__"),
    **named(_div, "div", "__truediv__", "__itruediv__"),
    **named(_pow, "pow", "__pow__", "square"),
    functional.batch_norm: _batch_norm,
    functional.layer_norm: _layer_norm,
    functional.rms_norm: _rms_norm,
    functional.group_norm: _group_norm,
    functional.instance_norm: _instance_norm,
    **named(_softmax, "softmax"),
    **named(_conv, "conv1d", "conv2d", "conv3d"),
    **named(_conv_transpose, "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    functional.interpolate: _interpolate,
    **named(_resample, *(f"{kind}avg_pool{dims}d" for kind in ("", "adaptive_") for dims in (1, 2, 3))),
    _replay: lambda r, rows, module: Cells(r.shape, inline(r.builder, rows, module.program)),
}
