"""Where the solver starts for each row."""

from typing import NamedTuple

import torch
from torch import Tensor

from thesis_ext._ops import cuda
from thesis_ext._ops.gpu_solve import choose_starts
from thesis_ext.projection.anchors import CompleteSearch, WeightedSearch
from thesis_ext.projection.latent_space import Decode
from thesis_ext.projection.problem import Batch


class NearestAnchors(NamedTuple):
    """A row's starts depend on that row alone. Each search is None if the plan's calls never need it."""

    complete: CompleteSearch | None
    weighted: WeightedSearch | None
    sparse: WeightedSearch | None  # Among fewer anchors, for rows with weights but no gaps.
    decode: Decode
    gains: Tensor | None = None  # The searches are for predictions times these, the roots of the weights.
    limits: tuple[Tensor, Tensor] | None = None  # Targets are held within these, so that no outlier chooses the start.

    def __call__(self, batch: Batch) -> Tensor:
        if cuda.is_gpu(batch.targets.device) and (found := self._in_one_launch(batch)) is not None:
            return found
        targets = batch.targets if self.limits is None else batch.targets.clamp(*self.limits)
        targets = targets if self.gains is None else targets * self.gains
        weight = batch.weight if self.gains is None else None
        if self.weighted is None:
            return self._for_whole(targets, weight)
        if weight is not None and self.sparse is None:
            return self._for_weighted(self.weighted, targets, weight)
        hidden = targets.isnan().any(1) if weight is None else ~batch.observed().all(1)
        if cuda.is_gpu(targets.device):  # Splitting the rows would make the host wait.
            masked = self._for_weighted(self.weighted, targets, weight)
            return masked.where(hidden[:, None, None], self._for_whole(targets, weight))
        if hidden.all():
            return self._for_weighted(self.weighted, targets, weight)
        starts = self._for_whole(targets, weight)
        if hidden.any():
            own = None if weight is None else weight.expand_as(targets)[hidden]
            starts[hidden] = self._for_weighted(self.weighted, targets[hidden], own)
        return starts

    def _in_one_launch(self, batch: Batch) -> Tensor | None:
        """The same on a GPU, where a tile of rows skips any search that none of them needs. None if it cannot run."""
        complete, weighted = self.complete, self.weighted
        guess = complete and complete.guess
        maps = [complete and complete.search.scores, weighted and weighted.search.scores, guess]
        if batch.targets.dtype != torch.float32 or any(each and each.packed is None for each in maps):
            return None
        targets, weight, limits = batch.targets, batch.weight, self.limits
        if self.gains is not None:
            targets, weight, limits = (targets if limits is None else targets.clamp(*limits)) * self.gains, None, None
        return choose_starts(
            targets,
            weight,
            limits,
            next(each for each in (complete, weighted) if each).search.groups,
            complete.search.in_kernels() if complete else None,
            weighted.search.in_kernels(weighted.centre) if weighted else None,
            guess.packed if guess else None,
        )

    def _for_whole(self, targets: Tensor, weight: Tensor | None) -> Tensor:
        if self.sparse is not None:
            return self._for_weighted(self.sparse, targets, weight)
        assert self.complete is not None
        return self.complete.with_guess(self.complete(targets), targets)

    def _for_weighted(self, search: WeightedSearch, targets: Tensor, weight: Tensor | None) -> Tensor:
        starts = search(targets, weight)
        if self.complete is None or self.complete.guess is None:
            return starts
        # The linear guess needs every cell, so a near anchor fills in those that are missing or hardly count.
        trust = (~targets.isnan()).to(targets.dtype)
        if weight is not None:
            weight = weight * trust
            trust = (weight / weight.mean(1, keepdim=True)).clamp(max=1)
        return self.complete.with_guess(starts, self.decode(starts[:, 0]).lerp(targets.nan_to_num(0.0), trust))


class Starts(NamedTuple):
    """The kinds of start that a plan combines."""

    per_row: int  # 0 if the batch brings its own.
    nearest: NearestAnchors | None = None
    fixed: Tensor | None = None  # (starts, dim), the same for all rows.
    at_prior_mean: bool = False

    def __call__(self, batch: Batch) -> Tensor:
        """(rows, per_row, dim)"""
        rows = batch.targets.shape[0]
        if batch.init is not None:
            return batch.init.expand(rows, -1, -1)
        parts = [] if self.nearest is None else [self.nearest(batch)]
        if self.at_prior_mean and batch.prior_mean is not None:
            parts.append(batch.prior_mean[:, None].expand(rows, -1, -1))
        if self.fixed is not None:
            parts.append(self.fixed.expand(rows, -1, -1))
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
