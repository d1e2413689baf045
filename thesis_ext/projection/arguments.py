"""Checks of what users give the layer. Each error says what was expected and what came."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from thesis_ext.projection.eval_view import HALF_DTYPES, EvalView
from thesis_ext.projection.recognition import begins_with_linear
from thesis_ext.projection.settings import Bounds
from thesis_ext.projection.solvers import require_count

MAX_LATENT_SIZE = 2**24


def resolve_latent_shape(
    decoder: nn.Module, given: int | Sequence[int] | None, anchors: Tensor | None
) -> tuple[int, ...]:
    """The shape of one latent: as given, or that of the anchors, or the input width of the Linear that comes first."""
    if given is None and anchors is not None and anchors.dim() > 1:
        return tuple(anchors.shape[1:])
    if given is None:
        return (_first_linear_width(decoder),)
    sizes = [given] if isinstance(given, Integral) or not isinstance(given, Sequence) else given
    shape = tuple(require_count("each size in latent_shape", size, MAX_LATENT_SIZE) for size in sizes)
    require_count("the size of a latent", math.prod(shape), MAX_LATENT_SIZE)
    return shape


def _first_linear_width(decoder: nn.Module) -> int:
    """Layers need not be registered in the order in which they run, so each Linear's width is tried in turn."""
    with torch.inference_mode(False), torch.no_grad():
        view = EvalView(decoder).module
        for width, weight in {m.in_features: m.weight for m in view.modules() if isinstance(m, nn.Linear)}.items():
            if begins_with_linear(view, weight.new_zeros(2, width)):
                return width
    raise ValueError(
        "expected a decoder that begins with a Linear; for any other, give latent_shape, the shape of one latent"
    )


def checked_anchors(anchors: Tensor, latent_shape: tuple[int, ...]) -> Tensor:
    """A copy of the anchors, so that later changes to the original do not reach the layer."""
    if anchors.dim() == 0 or anchors.shape[1:] != latent_shape or len(anchors) == 0:
        raise ValueError(f"expected anchors of shape {_spell('count', *latent_shape)}, got {tuple(anchors.shape)}")
    if not anchors.isfinite().all():
        raise ValueError("expected finite anchors, got NaN or infinity")
    with torch.inference_mode(False):
        return anchors.detach().to(torch.promote_types(anchors.dtype, torch.float32), copy=True).contiguous()


def flat_bounds(bounds: Any, latent_shape: tuple[int, ...]) -> Bounds:
    """(low, high) as two flat tuples. Each may be a number, an array that fits a latent, or None for no limit."""
    try:
        low, high = (
            torch.as_tensor(open_end if bound is None else bound, dtype=torch.float64, device="cpu")
            .expand(latent_shape)
            .flatten()
            for bound, open_end in zip(bounds, (-math.inf, math.inf), strict=True)
        )
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"expected bounds as (low, high), numbers or of shape {latent_shape}, got {bounds!r}"
        ) from error
    if not ((low <= high) & (low < math.inf) & (high > -math.inf)).all():
        raise ValueError(f"expected bounds with low <= high, got {bounds!r}")
    return tuple(low.tolist()), tuple(high.tolist())


def require_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"expected {name} to be a torch.Tensor, got {type(value).__name__}; use torch.as_tensor")
    return value


def check_dtype_and_device(x: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    if x.dtype != dtype and x.dtype not in HALF_DTYPES:
        raise TypeError(f"expected x of dtype {dtype}, like the decoder, got {x.dtype}")
    _check_device("x", x, device)


def _check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"expected {name} on device {device}, like the decoder, got {tensor.device}")


def batch_shape(x: Tensor, output_shape: tuple[int, ...]) -> tuple[int, ...]:
    """The dimensions of x before those of one output."""
    split = x.dim() - len(output_shape)
    if split < 0 or x.shape[split:] != output_shape:
        raise ValueError(
            f"expected x of shape {_spell('batch', *output_shape)}, like the decoder's output, got {tuple(x.shape)}"
        )
    return tuple(x.shape[:split])


def checked_mask(mask: object, x: Tensor) -> Tensor:
    mask = require_tensor("mask", mask)
    if mask.dtype != torch.bool:
        raise TypeError(f"expected a mask of dtype torch.bool, True where observed, got {mask.dtype}")
    _check_device("mask", mask, x.device)
    try:
        return mask.expand(x.shape)
    except RuntimeError:
        raise ValueError(
            f"expected a mask that broadcasts to x's shape {tuple(x.shape)}, got {tuple(mask.shape)}"
        ) from None


def checked_init(init: object, batch: tuple[int, ...], latent_shape: tuple[int, ...], device: torch.device) -> Tensor:
    """One start per point; a single latent serves them all."""
    init, shape = require_tensor("init", init), (*batch, *latent_shape)
    if init.shape not in (shape, latent_shape):
        raise ValueError(f"expected init of shape {shape}, one latent per point, got {tuple(init.shape)}")
    if not init.is_floating_point():
        raise TypeError(f"expected init of a floating dtype, got {init.dtype}")
    _check_device("init", init, device)
    return init.detach().expand(shape)


def _spell(*sizes: object) -> str:
    return f"({', '.join(map(str, sizes))})"
