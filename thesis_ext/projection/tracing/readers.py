"""The reader of each torch function that the kernels can run. reading.py says what a reader is."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from thesis_ext._ops.program import Activation
from thesis_ext.projection.tracing import elementwise, layers, rearranging, replay
from thesis_ext.projection.tracing.builder import Cells
from thesis_ext.projection.tracing.reading import Reader


def named(reader: Any, *names: str) -> dict[Any, Reader]:
    """`reader` for each function, method and in-place form that goes by one of these names."""
    places = (torch, Tensor, functional)
    found = (getattr(place, name + suffix, None) for place in places for name in names for suffix in ("", "_"))
    return {function: reader for function in found if callable(function)}


READERS: dict[Any, Reader] = {
    **named(
        rearranging.reshape, "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"
    ),
    **named(rearranging.reshape, "contiguous", "clone", "float", "cpu", "to", "type", "type_as"),
    **named(
        rearranging.move, "__getitem__", "narrow", "select", "index_select", "chunk", "split", "unbind", "flip", "roll"
    ),
    **named(rearranging.move, "cat", "concat", "concatenate", "stack", "hstack", "repeat", "repeat_interleave", "tile"),
    **named(rearranging.move, "permute", "transpose", "swapaxes", "movedim", "pixel_shuffle", "pixel_unshuffle"),
    Tensor.mT.__get__: rearranging.move,  # type: ignore[attr-defined]
    **named(rearranging.expand, "expand", "expand_as", "broadcast_to"),
    functional.pad: rearranging.pad,
    **named(rearranging.dropout, "dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"),
    functional.linear: layers.linear,
    **named(layers.matmul, "matmul", "__matmul__", "mm"),
    **named(layers.addmm, "addmm"),
    torch.einsum: layers.einsum,
    **named(partial(elementwise.activation, Activation.LEAKY_RELU), "relu"),
    **named(partial(elementwise.activation, Activation.SIGMOID), "sigmoid"),
    **named(partial(elementwise.activation, Activation.TANH), "tanh"),
    **named(partial(elementwise.activation, Activation.SILU), "silu"),
    **named(partial(elementwise.activation, Activation.SINE), "sin"),
    **named(partial(elementwise.activation, Activation.EXP), "exp"),
    **named(elementwise.cos, "cos"),
    **named(elementwise.leaky_relu, "leaky_relu"),
    **named(elementwise.elu, "elu"),
    **named(elementwise.gelu, "gelu"),
    **named(elementwise.softplus, "softplus"),
    **named(elementwise.prelu, "prelu"),
    **named(elementwise.glu, "glu"),
    **named(elementwise.mish, "mish"),
    **named(elementwise.selu, "selu"),
    **named(lambda r, input: elementwise.leaky_relu(r, input, -1.0), "abs", "__abs__"),
    **named(elementwise.clamp, "clamp", "clip", "clamp_min"),
    **named(lambda r, input, max: elementwise.clamp(r, input, max=max), "clamp_max"),
    **named(elementwise.hardtanh, "hardtanh"),
    **named(lambda r, input, inplace=False: elementwise.clamp(r, input, 0.0, 6.0), "relu6"),
    **named(elementwise.add, "add", "__add__", "__radd__", "__iadd__"),
    **named(elementwise.sub, "sub", "__sub__", "__isub__"),
    **named(lambda r, input, other: elementwise.sub(r, other, input), "rsub", "__rsub__"),
    **named(lambda r, input: elementwise.mul(r, input, -1.0), "neg", "__neg__"),
    **named(elementwise.mul, "mul", "__mul__", "__rmul__", "__imul__"),
    **named(elementwise.div, "div", "__truediv__", "__itruediv__"),
    **named(elementwise.power, "pow", "__pow__", "square"),
    functional.batch_norm: layers.batch_norm,
    functional.layer_norm: layers.layer_norm,
    functional.rms_norm: layers.rms_norm,
    functional.group_norm: layers.group_norm,
    functional.instance_norm: layers.instance_norm,
    **named(layers.softmax, "softmax"),
    **named(layers.conv, "conv1d", "conv2d", "conv3d"),
    **named(layers.conv_transpose, "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    functional.interpolate: layers.interpolate,
    **named(layers.resample, *(f"{kind}avg_pool{dims}d" for kind in ("", "adaptive_") for dims in (1, 2, 3))),
    replay.replay: lambda r, rows, module: Cells(r.shape, replay.inline(r.builder, rows, module.program)),
}
