"""Convolutions and resampling, as products at each pixel and sums across pixels."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thesis_ext._ops.program import MAX_CELLS
from thesis_ext.projection.tracing.builder import Builder, Cells, NotFusedError, cpu_range

_LANES = 16
_MOVE_COST = 8  # Gathering or scattering a number, in multiply-adds.
_FEW_CHANNELS = 8  # An image with fewer is kept flat, since most of each pixel's vector would be padding.


class Window(NamedTuple):
    stride: Any
    padding: Any
    dilation: Any
    groups: int
    transposed: bool = False


def require_images(cells: Cells) -> None:
    if cells.shape[0] != 2:
        raise NotFusedError("it makes several images of each point")


def convolve(
    builder: Builder, images: Cells, shape: tuple[int, ...], weight: Tensor, bias: Tensor | None, window: Window
) -> Cells:
    """`weight` is (outputs, inputs, *kernel). It gathers each window and multiplies, or multiplies and scatters."""
    require_images(images)
    if window.groups != 1 or len(images.shape) != weight.dim():
        raise NotFusedError("it has a grouped or unbatched convolution")
    (outputs, inputs, *kernel), pixels = weight.shape, math.prod(shape[2:])
    taps = math.prod(kernel)
    if taps * max(pixels, math.prod(images.shape[2:])) * _LANES > MAX_CELLS:
        raise NotFusedError("its images are too large")
    value, site_of = _distinct_pixels(builder, images)
    target, tap, source = _pairs(images.shape[2:], shape[2:], kernel, window)
    target, tap, site = (index[site_of[source] >= 0] for index in (target, tap, site_of[source]))

    sites, weight = builder.ops[value].sites, weight.flatten(2)
    gathering = pixels * taps * (inputs * _padded(outputs) + _MOVE_COST * _padded(inputs))
    scattering = sites * inputs * _padded(taps * outputs) + _MOVE_COST * len(target) * _padded(outputs)
    if gathering < scattering:
        windows = builder.sparse(value, (pixels, taps * inputs), inputs, torch.stack([target * taps + tap, site]))
        return builder.from_along(builder.product(windows, weight.mT.flatten(1), bias), shape, 1)
    value = builder.product(value, weight.permute(2, 0, 1).flatten(0, 1), None)
    result = _sum(builder, value, shape, torch.stack([target, site * taps + tap]))
    if bias is None:
        return result
    value, order = builder.materialise(result)
    bias = bias.repeat_interleave(builder.ops[value].width // outputs)
    return builder.as_cells(builder.apply(value, weight=torch.ones_like(bias), bias=bias), order, shape)


def resample(builder: Builder, images: Cells, shape: tuple[int, ...], function: Callable[[Tensor], Tensor]) -> Cells:
    """For a linear `function` that treats each channel alike, and each axis on its own."""
    require_images(images)
    sizes = images.shape[2:]
    if shape[:2] != images.shape[:2] or max(sizes) * max(math.prod(sizes), math.prod(shape[2:])) > MAX_CELLS // _LANES:
        raise NotFusedError("it resamples across channels, or images that are too large")
    ones = torch.ones(1, 1, *sizes, dtype=torch.float64, device="cpu")
    totals = function(ones).flatten()
    target, source, weight = cpu_range(1), cpu_range(1), torch.ones_like(totals[:1])
    for axis, size in enumerate(sizes):
        # The response to each slab across this axis, along the first line of the result.
        slabs = torch.eye(size, dtype=torch.float64, device="cpu").view(size, 1, *_along(axis, len(sizes))) * ones
        line = function(slabs).movedim(2 + axis, 1).reshape(size, shape[2 + axis], -1)[:, :, 0]
        before, after = line.nonzero().T
        target, source = (
            (target[:, None] * shape[2 + axis] + after).flatten(),
            (source[:, None] * size + before).flatten(),
        )
        weight = (weight[:, None] * (line / line.sum(0))[before, after]).flatten()
    value, site_of = _distinct_pixels(builder, images)
    kept = site_of[source] >= 0
    return _sum(builder, value, shape, torch.stack([target, site_of[source]])[:, kept], (weight * totals[target])[kept])


def pick_pixels(builder: Builder, images: Cells, function: Callable[[Tensor], Tensor]) -> Cells:
    """For a `function` that copies pixels. Which ones depends on its rounding, and so on the dtype."""
    sizes = images.shape[2:]
    picked = function(cpu_range(math.prod(sizes)).to(builder.like.dtype).view(1, 1, *sizes))[0, 0]
    return builder.moved(builder.both_rows(images).flatten(2)[:, :, picked.long()])


def _along(axis: int, dims: int) -> list[int]:
    return [-1 if other == axis else 1 for other in range(dims)]


def _padded(width: int) -> int:
    return -(-width // _LANES) * _LANES


def _sum(builder: Builder, value: int, shape: tuple[int, ...], blocks: Tensor, weight: Tensor | None = None) -> Cells:
    """Images of `shape`, whose pixel `blocks[0]` gets the block of channels `blocks[1]`."""
    channels, pixels = shape[1], math.prod(shape[2:])
    if channels >= _FEW_CHANNELS:
        return builder.from_along(builder.sparse(value, (pixels, channels), channels, blocks, weight), shape, 1)
    channel = cpu_range(channels)[:, None]
    cells = torch.stack([channel * pixels + blocks[0], channel + channels * blocks[1]]).flatten(1)
    weight = None if weight is None else weight.repeat(channels)
    return Cells(shape, builder.sparse(value, (1, channels * pixels), 1, cells, weight))


def _distinct_pixels(builder: Builder, images: Cells) -> tuple[int, Tensor]:
    """A value with a site for each distinct pixel, and each pixel's site, or -1 for padding.

    So an image that was enlarged by repeating its pixels is multiplied at its old size.
    """
    table = builder.addresses(images).view(images.shape[1], -1).T
    firsts, site_of = table[:, 0].unique(return_inverse=True)
    distinct = table.new_empty(len(firsts), table.shape[1]).index_copy_(0, site_of, table)
    if not torch.equal(distinct[site_of], table):
        distinct, site_of = table, cpu_range(len(table))
    elif not distinct[0].any():
        distinct, site_of = distinct[1:], site_of - 1
    return builder.arrange(distinct), site_of


def _pairs(before: Sequence[int], after: Sequence[int], kernel: Sequence[int], window: Window) -> list[Tensor]:
    """The output pixel, the tap and the input pixel of each term."""
    found = [cpu_range(1)] * 3
    for axis, taps in enumerate(kernel):
        stride, padding, dilation = (_of_axis(setting, axis) for setting in window[:3])
        padding = {"valid": 0, "same": dilation * (taps - 1) // 2}.get(padding, padding)
        coarse, fine = (before[axis], after[axis]) if window.transposed else (after[axis], before[axis])
        place, tap = torch.cartesian_prod(cpu_range(coarse), cpu_range(taps)).T
        shifted = place * stride - padding + tap * dilation
        inside = (shifted >= 0) & (shifted < fine)
        own = (shifted, tap, place) if window.transposed else (place, tap, shifted)
        sizes = (after[axis], taps, before[axis])
        found = [
            (old[:, None] * size + new[inside]).flatten() for old, new, size in zip(found, own, sizes, strict=True)
        ]
    return found


def _of_axis(setting: Any, axis: int) -> Any:
    return setting if isinstance(setting, int | str) else setting[axis % len(setting)]
