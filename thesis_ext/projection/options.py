"""Checks of the layer's options. Each error says what was expected and what came."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from thesis_ext._checks import non_negative, whole_number
from thesis_ext.projection.eval_view import EvalView
from thesis_ext.projection.recording import leaves
from thesis_ext.projection.settings import Bounds

MAX_LATENT_SIZE = 2**24


def resolve_latent_shape(
    decoder: Callable[..., Tensor], given: int | Sequence[int] | None, anchors: Tensor | None
) -> tuple[int, ...]:
    """The shape of one latent: as given, or that of the anchors, or the input width of the Linear that comes first."""
    if given is None and anchors is not None and anchors.dim() > 1:
        return tuple(anchors.shape[1:])
    if given is None:
        return (_first_linear_width(decoder),)
    sizes = [given] if isinstance(given, Integral) or not isinstance(given, Sequence) else given
    shape = tuple(whole_number("each size in latent_shape", size, 1, MAX_LATENT_SIZE) for size in sizes)
    whole_number("the size of a latent", math.prod(shape), 1, MAX_LATENT_SIZE)
    return shape


def _first_linear_width(decoder: Callable[..., Tensor]) -> int:
    """Layers need not be registered in the order in which they run, so each Linear's width is tried in turn."""
    with torch.inference_mode(False), torch.no_grad():
        view = EvalView()
        function = view(decoder)
        weights = [module.weight for module in view.modules if isinstance(module, nn.Linear)]
        # A function shows its layers only by running.
        weights = weights or [found[1] for found in [_first_linear(function, torch.zeros(2, 1))] if found]
        for width, weight in {weight.shape[-1]: weight for weight in weights}.items():
            found = _first_linear(function, weight.new_zeros(2, width))
            if found and found[0].numel() == 2 * width == 2 * found[1].shape[-1]:
                return width
    raise ValueError(
        "expected a decoder that begins with a Linear and takes no context; for any other, give latent_shape, "
        "the shape of one latent"
    )


def _first_linear(decoder: Callable[..., Tensor], latents: Tensor) -> Sequence[Tensor] | None:
    """The input and the weight of the first Linear that the decoder reaches, where it is stopped."""
    found: list[Tensor] = []

    class Stop(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
            if func is functional.linear and len(args) > 1:
                found.extend(args[:2])
                raise RuntimeError
            return func(*args, **(kwargs or {}))

    with Stop(), suppress(RuntimeError, ValueError, IndexError, AssertionError, TypeError):
        decoder(latents)
    return found[:2] or None


def checked_anchors(anchors: Tensor, latent_shape: tuple[int, ...]) -> Tensor:
    """A copy of the anchors, so that later changes to the original do not reach the layer."""
    check_anchors(anchors, latent_shape)
    with torch.inference_mode(False):
        return anchors.detach().to(torch.promote_types(anchors.dtype, torch.float32), copy=True).contiguous()


def check_anchors(anchors: Tensor, latent_shape: tuple[int, ...]) -> None:
    if anchors.dim() == 0 or anchors.shape[1:] != latent_shape or len(anchors) == 0:
        raise ValueError(f"expected anchors of shape {spell('count', *latent_shape)}, got {tuple(anchors.shape)}")
    if not anchors.isfinite().all():
        raise ValueError("expected finite anchors, got NaN or infinity")


def flat_bounds(bounds: Any, latent_shape: tuple[int, ...]) -> Bounds:
    """(low, high) as two flat tuples. Each may be a number, an array that fits a latent, or None for no limit."""
    try:
        low, high = (
            _flat(open_end if bound is None else bound, latent_shape)
            for bound, open_end in zip(bounds, (-math.inf, math.inf), strict=True)
        )
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"expected bounds as (low, high), numbers or of shape {latent_shape}, got {bounds!r}"
        ) from error
    if not ((low <= high) & (low < math.inf) & (high > -math.inf)).all():
        raise ValueError(f"expected bounds with low <= high, got {bounds!r}")
    return tuple(low.tolist()), tuple(high.tolist())


def flat_prior(prior: Any, latent_shape: tuple[int, ...]) -> float | tuple[float, ...] | None:
    if prior is None or isinstance(prior, Real | str):
        return None if prior is None else non_negative("prior", prior)
    if isinstance(prior, Sequence) and any(isinstance(item, Tensor) and item.requires_grad for item in leaves(prior)):
        raise ValueError("expected a prior that requires a gradient as one tensor, got a list; use torch.stack")
    try:
        strengths = _flat(prior, latent_shape)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"expected prior to be a number or of shape {latent_shape}, got {prior!r}") from error
    if not ((strengths >= 0) & strengths.isfinite()).all():
        raise ValueError(f"expected prior to hold finite numbers of at least 0, got {prior!r}")
    return tuple(strengths.tolist())


def nested(flat: Any, latent_shape: Sequence[int]) -> Any:
    """The inverse of `flat_prior`, and of `flat_bounds` for one end."""
    if not isinstance(flat, Sequence):
        return flat
    return torch.tensor(flat, dtype=torch.float64, device="cpu").view(*latent_shape).tolist()


def _flat(values: Any, latent_shape: tuple[int, ...]) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64, device="cpu").detach().expand(latent_shape).flatten()


def spell(*sizes: object) -> str:
    return f"({', '.join(map(str, sizes))})"
