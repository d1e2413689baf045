"""What decoding a few latents tells about a decoder that needs no context. Each part is found when first asked for."""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from thesis_ext.projection import latent_space
from thesis_ext.projection.anchors import MAX_ANCHORS, CompleteSearch, WeightedSearch, default_anchor_count
from thesis_ext.projection.curvature import Curvature
from thesis_ext.projection.latent_space import Decode, LatentSpace, Scale

TYPICAL_COUNT = 16


class Typical(NamedTuple):
    """Where the decoder's latents usually are."""

    latents: Tensor  # (TYPICAL_COUNT, dim)
    mean: Tensor  # (1, dim)
    spread: Tensor  # (dim,): their deviation along each axis.


def shuffled(space: LatentSpace, anchors: Tensor, most: int) -> Tensor:
    """The anchors in a seeded order, so that any run of them is a fair sample."""
    order = torch.randperm(len(anchors), generator=space.generator(), device="cpu")[:most]
    return space.confine(anchors.flatten(1)[order.to(anchors.device)].to(space.device, space.dtype))


def typical_anchors(space: LatentSpace, anchors: Tensor | None) -> Typical | None:
    """None if the anchors are too few or too alike to tell."""
    if anchors is None or len(anchors) < TYPICAL_COUNT:
        return None
    sample = shuffled(space, anchors, 256)
    spread = sample.std(0)
    return Typical(sample[:TYPICAL_COUNT], sample.mean(0, keepdim=True), spread) if bool((spread > 0).all()) else None


def typical_draw(space: LatentSpace, spread: Tensor) -> Typical:
    centre = space.centre()
    return Typical(space.confine(centre + spread * space.normal(TYPICAL_COUNT, space.generator())), centre, spread)


class Survey:
    """Every part is a deterministic function of the arguments, so threads that race to find one find the same."""

    def __init__(
        self,
        decode: Decode,
        space: LatentSpace,
        cells: int,
        products: int | None,
        anchors: Tensor | None,
        prior: Tensor,
    ) -> None:
        """`decode` gives `cells` predictions. `products` counts the multiply-adds of a fused MLP."""
        self.decode, self.space, self.cells, self.products = decode, space, cells, products
        self.anchors, self.prior = anchors, prior
        self._complete: dict[object, CompleteSearch] = {}
        self._weighted: dict[object, WeightedSearch] = {}

    @cached_property
    def scale(self) -> Scale:
        return latent_space.find_scale(self.decode, self.space)

    @cached_property
    def typical(self) -> Typical:
        if (given := typical_anchors(self.space, self.anchors)) is not None:
            return given
        return typical_draw(self.space, math.sqrt(self.scale.low * self.scale.high) * self.scale.axes)

    @cached_property
    def curvature(self) -> Curvature:
        return Curvature.at(self.decode, self.space, self.typical.latents, self.typical.spread)

    @cached_property
    def preconditioner(self) -> Tensor:
        return self.curvature.preconditioner(self.prior).to(self.space.device, self.space.dtype).contiguous()

    @cached_property
    def reliability(self) -> float:
        return self.curvature.reliability(self.prior)

    @cached_property
    def typical_predictions(self) -> Tensor:
        return self.decode(self.typical.latents)

    @cached_property
    def balanced(self) -> "tuple[Tensor, Survey] | None":
        """Gains that even out the cells, and the survey of the decoder with them; None unless a few dwarf the rest."""
        gains, decode = latent_space.find_balance(self.typical_predictions, self.space.dim), self.decode
        if gains is None:
            return None
        return gains, Survey(
            lambda t: decode(t) * gains, self.space, self.cells, self.products, self.anchors, self.prior
        )

    def complete_search(self, groups: int, guess: bool, most: int | None = None) -> CompleteSearch:
        if (key := (groups, guess, most)) not in self._complete:
            latents = self.candidates(groups)[: most and max(most, groups)]
            self._complete[key] = CompleteSearch(self.decode, latents, self.cells, groups, self.prior, guess)
        return self._complete[key]

    def weighted_search(self, groups: int, most: int | None = None) -> WeightedSearch:
        if (key := (groups, most)) not in self._weighted:
            latents = self.candidates(groups)[: most and max(most, groups)]
            self._weighted[key] = WeightedSearch(self.decode, latents, self.cells, groups, self.prior)
        return self._weighted[key]

    def candidates(self, least: int) -> Tensor:
        """The anchors: those that were given, or else a sample of at least so many."""
        if self.anchors is not None:
            return shuffled(self.space, self.anchors, MAX_ANCHORS)
        count = default_anchor_count(self.space.dim, self.cells, self.products)
        return latent_space.sample_latents(self.space, self.scale, max(count, least))
