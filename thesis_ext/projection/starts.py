"""Where the solver starts for each row, and with what metric."""

import math

import torch
from torch import Tensor

from thesis_ext._ops import cuda
from thesis_ext.projection import latent_space
from thesis_ext.projection.anchors import MAX_ANCHORS, CompleteSearch, MaskedSearch, default_anchor_count
from thesis_ext.projection.descent import GUESS_FROM_DIM
from thesis_ext.projection.latent_space import Decode, LatentSpace, Scale
from thesis_ext.projection.manifold import Manifold


class Starts:
    """Starts on one `Manifold`, from the user's `anchors` or from a sample. What it derives is cached there."""

    def __init__(self, manifold: Manifold, space: LatentSpace, anchors: Tensor | None, prior: float) -> None:
        self.manifold, self.cache, self.decode = manifold, manifold.cache, manifold.engine.decode
        self.space, self.anchors, self.prior = space, anchors, prior

    def drawn(self, rows: int, count: int) -> Tensor:
        """(rows, count, dim): the same N(0, I) draws for every row."""
        return self.cache.get("draw", lambda: self.space.normal(count, self.space.generator())).expand(rows, -1, -1)

    def nearest(self, targets: Tensor, count: int, complete: bool) -> Tensor:
        """(rows, count, dim). A row's starts depend on that row alone. `complete` promises that no cell is NaN."""
        if self.manifold.fused and cuda.is_gpu(targets.device):
            # Both searches are made ready, so that any call leaves the layer warm enough for a CUDA graph.
            starts, _ = self._for_complete(targets, count), self._masked_search(count)
            if complete:
                return starts
            return self._for_masked(targets, count).where(targets.isnan().any(1)[:, None, None], starts)
        if complete:
            return self._for_complete(targets, count)
        starts = targets.new_empty(len(targets), count, self.space.dim)
        masked = targets.isnan().any(1)
        for search, rows in ((self._for_masked, masked), (self._for_complete, ~masked)):
            if rows.any():
                starts[rows] = search(targets[rows], count)
        return starts

    def metric(self) -> Tensor:
        return latent_space.find_metric(self.decode, self.space, *self._typical(), self.prior)

    def balance(self) -> Tensor | None:
        """Weights that even out the outputs, if a few of them dwarf the rest."""
        return self.cache.get("balance", lambda: latent_space.find_balance(self.decode, self._typical()[0]))

    def _for_complete(self, targets: Tensor, count: int) -> Tensor:
        search = self._complete_search(count)
        return search.with_guess(search(targets), targets)

    def _for_masked(self, targets: Tensor, count: int) -> Tensor:
        starts = self._masked_search(count)(targets)
        if not self._guesses(count):
            return starts
        # The linear guess needs every cell, so a near anchor lends the missing ones.
        return self._complete_search(count).with_guess(
            starts, self.decode(starts[:, 0]).where(targets.isnan(), targets)
        )

    def _guesses(self, count: int) -> bool:
        """Whether the last of `count` starts is the linear guess, and not an anchor."""
        return self.anchors is None and count > 1 and self.space.dim >= GUESS_FROM_DIM

    def _complete_search(self, count: int) -> CompleteSearch:
        return self.cache.get("complete", lambda: CompleteSearch(*self._search_arguments(count), self._guesses(count)))

    def _masked_search(self, count: int) -> MaskedSearch:
        return self.cache.get("masked", lambda: MaskedSearch(*self._search_arguments(count)))

    def _search_arguments(self, count: int) -> tuple[Decode, Tensor, int, int, float]:
        latents = self._sample(count) if self.anchors is None else self._shuffled(self.anchors, MAX_ANCHORS)
        return self.decode, latents, self.manifold.outputs, count - self._guesses(count), self.prior

    def _sample(self, least: int) -> Tensor:
        weights = sum(tensor.numel() for tensor in self.manifold.view.tensors) if self.manifold.fused else None
        count = default_anchor_count(self.space.dim, self.manifold.outputs, weights)
        return latent_space.sample_latents(self.space, self._scale(), max(count, least))

    def _shuffled(self, anchors: Tensor, most: int) -> Tensor:
        """The anchors in a seeded order, so that any run of them is a fair sample."""
        order = torch.randperm(len(anchors), generator=self.space.generator(), device="cpu")[:most]
        return self.space.confine(anchors.flatten(1)[order.to(anchors.device)].to(self.space.device, self.space.dtype))

    def _scale(self) -> Scale:
        return self.cache.get("scale", lambda: latent_space.find_scale(self.decode, self.space))

    def _typical(self) -> tuple[Tensor, Tensor]:
        """A few latents of the usual size, and that size along each axis."""
        return self.cache.get("typical", self._find_typical)

    def _find_typical(self) -> tuple[Tensor, Tensor]:
        space, count = self.space, 16
        if self.anchors is not None and len(self.anchors) >= count:
            anchors = self._shuffled(self.anchors, 256)
            spread = anchors.std(0)
            if bool((spread > 0).all()):
                return anchors[:count], spread
        scale = self._scale()
        spread = math.sqrt(scale.low * scale.high) * scale.axes
        return space.confine(space.centre() + spread * space.normal(count, space.generator())), spread
