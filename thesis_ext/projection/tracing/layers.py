"""Readers of products with weights, normalisations and convolutions."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from thesis_ext._ops.program import Kind
from thesis_ext.projection.recording import leaves
from thesis_ext.projection.tracing import elementwise, rearranging, spatial
from thesis_ext.projection.tracing.builder import Cells, NotFusedError
from thesis_ext.projection.tracing.reading import Operand, Reading, require_fixed


def linear(r: Reading, input: Cells, weight: Tensor, bias: Tensor | None = None) -> Cells:
    require_fixed(weight, bias)
    weight = weight.reshape(-1, weight.shape[-1])
    return Cells(r.shape, r.builder.dense(input, weight, None if bias is None else bias.flatten().expand(len(weight))))


def matmul(r: Reading, input: Any, other: Any) -> Cells:
    if isinstance(input, Tensor) and input.dim() == 2 and len(other.shape) > 2:
        return einsum(r, "ij,...jk->...ik", input, other)
    require_fixed(other)
    if other.dim() > 2:
        raise NotFusedError("it multiplies by a batch of matrices")
    return linear(r, input, other.t())


def addmm(r: Reading, input: Operand, mat1: Cells, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Cells:
    return elementwise.add(r, elementwise.times(r, input, beta), matmul(r, mat1, mat2), alpha=alpha)


def einsum(r: Reading, equation: str, *operands: Any) -> Cells:
    """A product with a constant, in which each index is either summed over or kept by one of the two."""
    terms, result = equation.replace(" ", "").split("->")
    pairs = sorted(zip(terms.split(","), leaves(operands), strict=True), key=lambda pair: isinstance(pair[1], Tensor))
    (own, input), (other, weight) = pairs
    require_fixed(weight)
    unnamed = "".join(map(chr, range(len(input.shape) - len(own.replace("...", "")))))
    own, result = own.replace("...", unnamed), result.replace("...", unnamed)
    sizes = dict(zip(own + other, (*input.shape, *weight.shape), strict=True))
    kept, new = [i for i in own if i not in other], [i for i in other if i not in own]
    summed = [i for i in own if i in other]
    if sorted(kept + new) != sorted(result) or tuple(map(sizes.get, own)) != input.shape:
        raise NotFusedError("its einsum is not a product with one matrix")
    rows = rearranging.moved_by(r, torch.permute, input, [own.index(i) for i in kept + summed])
    matrix = weight.permute([other.index(i) for i in new + summed]).reshape(
        -1, math.prod(map(sizes.__getitem__, summed))
    )
    product = linear(r._replace(shape=tuple(sizes[i] for i in kept + new)), rows, matrix)
    return rearranging.moved_by(r, torch.permute, product, [(kept + new).index(i) for i in result])


def batch_norm(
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
    require_fixed(running_mean, running_var, weight, bias)
    scale = (running_var + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - running_mean * scale
    return elementwise.add(
        r, elementwise.mul(r, input, elementwise.by_channel(r, scale)), elementwise.by_channel(r, shift)
    )


def _norm(r: Reading, value: int, weight: Tensor | None, bias: Tensor | None, eps: float, count: int = 0) -> int:
    require_fixed(weight, bias)
    zeros = r.builder.like.new_zeros(r.builder.ops[value].width)
    weight, bias = zeros + 1 if weight is None else weight.flatten(), zeros if bias is None else bias.flatten()
    return r.builder.apply(value, Kind.NORM, weight=weight, bias=bias, epsilon=eps, count=count)


def layer_norm(
    r: Reading,
    input: Cells,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Cells:
    return Cells(r.shape, _norm(r, r.builder.rows(input, math.prod(normalized_shape)), weight, bias, eps))


def rms_norm(
    r: Reading, input: Cells, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Cells:
    """As the LayerNorm of cat([x, -x]), whose mean is zero and whose variance is x's mean square."""
    width = math.prod(normalized_shape)
    rows = Cells((2 * input.count // width, width), input.place)
    both = rearranging.moved_by(r, torch.cat, [rows, elementwise.times(r, rows, -1.0)], 1)
    eps = torch.finfo(r.builder.like.dtype).eps if eps is None else eps
    both = layer_norm(r._replace(shape=both.shape), both, [2 * width], eps=eps)
    result = rearranging.reshape(r, rearranging.moved_by(r, torch.narrow, both, 1, 0, width))
    return result if weight is None else elementwise.mul(r, result, weight)


def instance_norm(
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
        return group_norm(r, input, input.shape[1], weight, bias, eps)
    return batch_norm(r, input, weight=weight, bias=bias, eps=eps, **running)


def group_norm(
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


def softmax(r: Reading, input: Cells, dim: int | None = None, dtype: Any = None, _stacklevel: int = 0) -> Cells:
    if dim is None:
        raise NotFusedError("its softmax names no dimension")
    return r.builder.from_along(r.builder.apply(r.builder.along(input, dim), Kind.SOFTMAX), r.shape, dim)


def conv(
    r: Reading,
    input: Cells,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Cells:
    require_fixed(weight, bias)
    return spatial.convolve(r.builder, input, r.shape, weight, bias, spatial.Window(stride, padding, dilation, groups))


def conv_transpose(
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
    require_fixed(weight, bias)
    window = spatial.Window(stride, padding, dilation, groups, transposed=True)
    return spatial.convolve(r.builder, input, r.shape, weight.transpose(0, 1), bias, window)


def interpolate(r: Reading, input: Cells, **options: Any) -> Cells:
    """The function passes its options by name."""
    if options["mode"].startswith("nearest"):
        return spatial.pick_pixels(r.builder, input, partial(r.function, **options))
    return resample(r, input, **options)


def resample(r: Reading, input: Cells, *args: Any, **kwargs: Any) -> Cells:
    return spatial.resample(r.builder, input, r.shape, lambda images: r.function(images, *args, **kwargs))
