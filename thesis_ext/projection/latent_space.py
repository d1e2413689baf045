"""Where a decoder's latents live, found from the decoder alone: their scale, and a sample of them.

Everything here uses only values of the decoder and a seeded generator of its own.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Decode = Callable[[Tensor], Tensor]

MOST_PRECONDITIONED = 512  # Wider latents get no preconditioner, and no scale for each axis.
_OCTAVES = 24  # Scales from 2⁻²⁴ to 2²⁴ are tried.
_RAYS = 4
_MOST_OUTPUTS = 2048
_RESOLVED = 2000  # A change of the output counts if it is this many times the output's rounding.
_LINEAR, _NONLINEAR = 0.02, 0.2  # Levels of `Rung.nonlinearity`.
_SATURATING, _EXPLODING = 1.4, 10  # Levels of `Rung.growth`.
_OTHER_UNITS, _NO_EFFECT = 4, 1e4  # Ratios of the median axis's gain to another's.


@dataclass(frozen=True)
class LatentSpace:
    dim: int
    dtype: torch.dtype
    device: torch.device
    bounds: Tensor | None  # (2, dim)
    seed: int

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)

    def normal(self, count: int, generator: torch.Generator) -> Tensor:
        """Drawn on the CPU in float32, so that every device and dtype gets the same numbers."""
        draw = torch.randn(count, self.dim, generator=generator, dtype=torch.float32, device="cpu")
        return draw.to(self.device, self.dtype)

    def uniform(self, count: int, width: int, generator: torch.Generator) -> Tensor:
        draw = torch.rand(count, width, generator=generator, dtype=torch.float32, device="cpu")
        return draw.to(self.device, self.dtype)

    def confine(self, latents: Tensor) -> Tensor:
        return latents if self.bounds is None else latents.clamp(*self.bounds)

    def centre(self) -> Tensor:
        return self.confine(torch.zeros(1, self.dim, dtype=self.dtype, device=self.device))


@dataclass(frozen=True)
class Scale:
    """The decoder's latents probably have a deviation between `low * axes` and `high * axes`."""

    axes: Tensor  # (dim,)
    low: float
    high: float


class Rung(NamedTuple):
    """How the output moves away from the centre's when the latent's radius doubles to `radius`."""

    radius: float
    nonlinearity: float  # The error of linear extrapolation, relative to the move: 1 once the decoder saturates.
    growth: float  # The move over that at half the radius: 2 for a linear decoder, and 1 for a saturated one.


def find_scale(decode: Decode, space: LatentSpace) -> Scale:
    """The range of latent scales over which the decoder does something new."""
    decode, axes = thinned(decode, space), torch.ones_like(space.centre()[0])
    scale = Scale(axes, *_active_range(_ladder(decode, space, axes)))
    if not 1 < space.dim <= MOST_PRECONDITIONED:
        return scale
    gains = jacobian(decode, space, space.centre(), axes * scale.low / 8)[0].norm(dim=1)
    ratios = gains[gains > 0].median() / gains
    axes = ratios.where(((ratios < 1 / _OTHER_UNITS) | (ratios > _OTHER_UNITS)) & (ratios < _NO_EFFECT), 1.0)
    return scale if bool((axes == 1).all()) else Scale(axes, *_active_range(_ladder(decode, space, axes)))


def _ladder(decode: Decode, space: LatentSpace, axes: Tensor) -> list[Rung]:
    """Follow a few rays out from the centre, doubling the radius, for as long as the output is finite."""
    centre, rays = space.centre(), space.normal(_RAYS // 2, space.generator()) * axes
    rays = torch.cat([rays, -rays]) / rays.div(axes).square().mean().sqrt()
    radii = 2.0 ** torch.arange(-_OCTAVES - 1, _OCTAVES + 1, dtype=space.dtype, device=space.device)

    def along_rays(radii: Tensor) -> Tensor:
        return decode(space.confine(torch.cat([centre, (centre + radii[:, None, None] * rays).flatten(0, 1)])))

    try:
        points = along_rays(radii)
    except (ValueError, AssertionError):  # Decoders that validate their intermediate values refuse vast latents.
        points = along_rays(radii := radii[radii <= 4])
    moves = (points[1:] - points[0]).view(len(radii), -1)
    lengths = moves.norm(dim=1)
    nonlinearity = (moves[1:] - 2 * moves[:-1]).norm(dim=1) / lengths[1:]
    usable = (lengths[:-1] > _RESOLVED * torch.finfo(space.dtype).eps * points[0].norm()) & nonlinearity.isfinite()
    table = torch.stack([radii[1:], nonlinearity, lengths[1:] / lengths[:-1]], dim=1)
    return [Rung(*row) for row in table[usable].tolist()]


def _active_range(rungs: list[Rung]) -> tuple[float, float]:
    # t², or a normalised latent, is nonlinear at any radius, so only a change from the first rung's level counts.
    changes = [abs(rung.nonlinearity - rungs[0].nonlinearity) for rung in rungs]
    if max(changes, default=0.0) < _LINEAR:
        return 0.25, 8.0  # The decoder has no scale of its own.
    threshold = min(_NONLINEAR, max(changes) / 2)
    first = next(index for index, change in enumerate(changes) if change >= threshold)
    onset = rungs[first].radius * 2 ** ((threshold - changes[first]) / (changes[first] - changes[first - 1]))
    # A decoder that saturates or explodes was trained near where it does. Others show only where they turn nonlinear.
    explodes = rungs[-1].growth > _EXPLODING
    end = max([onset, *(rung.radius for rung in rungs if _SATURATING < rung.growth <= _EXPLODING)])
    if explodes or end < 64 * onset:
        return 0.6 * end, 1.8 * end
    keeps_growing = all(rung.growth > _SATURATING for rung in rungs[-4:])  # As ReLUs do, and sines do not.
    return 2 * onset, (128 if keeps_growing else 32) * onset


def sample_latents(space: LatentSpace, scale: Scale, count: int) -> Tensor:
    """Gaussian latents whose scales are spread log-uniformly over the range; in a bounded box, some are uniform."""
    generator = space.generator()
    margin = math.log(8) / space.dim  # In few dimensions a sample can afford to cover more.
    low, high = math.log(scale.low) - margin / 2, math.log(scale.high) + margin
    radii = (low + (high - low) * space.uniform(count, 1, generator)).exp()
    latents = space.centre() + radii * scale.axes * space.normal(count, generator)
    if space.bounds is not None:
        lower, upper = space.bounds
        inside = lower + (upper - lower) * space.uniform(count, space.dim, generator)
        # A positive range may span decades, as a physical constant's does, so half are uniform in the logarithm.
        by_ratio = lower * (upper / lower) ** ((inside - lower) / (upper - lower))
        half = (torch.arange(count, device=space.device) % 8 >= 4)[:, None]
        inside = by_ratio.where(half & (lower > 0) & by_ratio.isfinite(), inside)
        fourth = (torch.arange(count, device=space.device) % 4 == 3)[:, None]
        far_from_zero = (lower > 0) | (upper < 0)  # The scale was then found from a corner, and tells little.
        latents = inside.where(
            inside.isfinite() & (fourth | far_from_zero | (latents != space.confine(latents))), latents
        )
    return space.confine(latents)


def find_balance(typical: Tensor, dim: int) -> Tensor | None:
    """Gains that shrink the widest `typical` outputs to the level of the rest; None if none is ten times that level.

    The level is that of the narrowest among the outputs, three for each latent dimension, that vary most. Of many
    outputs it looks at no more than half, since those at the edge of an image hardly vary.
    """
    deviations = typical.std(0).nan_to_num(0.0, 0.0)
    widest = deviations[deviations > 0].sort(descending=True).values[: min(3 * dim, max(dim + 8, len(deviations) // 2))]
    if len(widest) == 0 or widest[0] < 10 * widest[-1]:
        return None
    return widest[-1] / deviations.clamp(min=widest[-1])


def thinned(decode: Decode, space: LatentSpace) -> Decode:
    """`decode` on a fair sample of wide outputs, scaled to keep distances, so that memory does not grow with them."""
    outputs = decode(space.centre()).shape[1]
    if outputs <= _MOST_OUTPUTS:
        return decode
    kept = torch.randperm(outputs, generator=space.generator(), device="cpu")[:_MOST_OUTPUTS].to(space.device)
    gain, rows = math.sqrt(outputs / _MOST_OUTPUTS), max(2, 2**22 // outputs)
    return lambda latents: torch.cat([gain * decode(block)[:, kept] for block in latents.split(rows)])


def jacobian(decode: Decode, space: LatentSpace, latents: Tensor, steps: Tensor) -> Tensor:
    """(rows, dim, outputs): the change of output for a step along each axis, taken backwards next to an upper bound."""
    steps = steps.expand_as(latents)
    if space.bounds is not None:
        steps = steps.where(latents + steps <= space.bounds[1], -steps)
    moved = space.confine(latents[:, None] + steps.diag_embed())
    points = decode(torch.cat([latents, moved.flatten(0, 1)]))
    return (points[len(latents) :].unflatten(0, moved.shape[:2]) - points[: len(latents), None]) * steps.sign()[
        ..., None
    ]
