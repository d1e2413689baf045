"""The prior of a row whose observations are too few to determine its latent.

Such a row is first solved without one. If its latent then runs far beyond the decoder's typical ones, it is solved
again under their Gaussian, and keeps that answer if it fits the observations about as well. Strengths are rounded to
powers of two: they are then constant nearby, and gradients need not pass through them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from thesis_ext._ops.gpu_solve import PriorRule
from thesis_ext.projection.backends import Backend
from thesis_ext.projection.losses import CellLoss
from thesis_ext.projection.problem import Batch, Problem
from thesis_ext.projection.survey import Typical

_CELLS_PER_COORDINATE = 3  # A row needs this many observed cells for each latent coordinate after the first.
_NOISE_SHARE = 0.1  # The noise that the prior assumes, as a share of the signal's variance.
_FAR = 2.0  # A latent has run away if its coordinates' root mean square is this many deviations.
_SLACK = 10.0  # How far the noise may exceed what the first fit left, and the second fit's cost that noise.
_SAMPLE = 8


def _enough_cells(batch: Batch, dim: int, measured: bool) -> int:
    """How many a row must observe. `measured` says whether the problem has an operator.

    A whole point determines its nearest point, however few its cells, unless a context chose those cells.
    """
    cells, enough = batch.targets.shape[1], _CELLS_PER_COORDINATE * (dim - 1)
    too_few = cells < enough if measured or batch.operator is not None else bool(batch.context) and cells < dim
    return cells + 1 if too_few else min(cells, enough)


def underdetermined(batch: Batch, dim: int, measured: bool) -> Tensor | bool:
    """(rows,), or one answer for all."""
    cells, enough = batch.targets.shape[1], _enough_cells(batch, dim, measured)
    if cells < enough or (batch.complete and batch.weight is None):
        return cells < enough
    return batch.observed().sum(1) < enough


def _dispersion(problem: Problem) -> float:
    return problem.loss.dispersion if isinstance(problem.loss, CellLoss) else 0.0


class DefaultPrior(NamedTuple):
    typical: Typical
    predictions: Tensor | None  # For the typical latents, if they are the same for all rows.

    def mean(self, batch: Batch) -> Tensor:
        """A single given start says better than the typical latents where the latent lies."""
        return (
            batch.init[:, 0].contiguous() if batch.init is not None and batch.init.shape[1] == 1 else self.typical.mean
        )

    def rule(self, problem: Problem, batch: Batch) -> PriorRule:
        """For the GPU's kernel, which does what the methods below do (csrc/cuda/default_prior.cuh)."""
        latents, _, spread = self.typical
        enough = _enough_cells(batch, len(spread), problem.operator is not None)
        samples, known = latents[:_SAMPLE], _dispersion(problem)
        return PriorRule(enough, self.mean(batch), spread, samples, known, _NOISE_SHARE, _FAR, _SLACK)

    def is_underdetermined(self, problem: Problem, batch: Batch, latents: Tensor) -> Tensor:
        """(rows,): where the answer without a prior is under-determined, and shows it."""
        dim = latents.shape[1]
        far = self._deviation(batch, latents) > _FAR
        return underdetermined(batch, dim, problem.operator is not None) & (far | (batch.observed().sum(1) <= dim))

    def apply(self, problem: Problem, backend: Backend, batch: Batch, misfit: Tensor) -> tuple[Batch, Tensor]:
        """The batch with the prior, and the most that a fit under it may cost, given the `misfit` without it."""
        count = batch.observed().sum(1)
        noise = self._noise(problem, backend, batch, misfit, count)
        strengths = (noise[:, None] / self.typical.spread.square()).log2().round().exp2()
        return batch._replace(prior=strengths, prior_mean=self.mean(batch)), misfit + _SLACK * count * noise

    def is_plausible(self, batch: Batch, latents: Tensor) -> Tensor:
        """(rows,): False where the observations keep the latent far in spite of the prior, and so refute it."""
        return self._deviation(batch, latents) <= 2 * _FAR

    def _deviation(self, batch: Batch, latents: Tensor) -> Tensor:
        return ((latents - self.mean(batch)) / self.typical.spread).square().mean(1).sqrt()

    def _noise(self, problem: Problem, backend: Backend, batch: Batch, misfit: Tensor, count: Tensor) -> Tensor:
        """(rows,): what noise is taken to cost one of the `count` observed cells."""
        if known := _dispersion(problem):
            return torch.full_like(misfit, known)
        noise = _NOISE_SHARE * self._signal(problem, backend, batch)
        degrees_of_freedom = count - len(self.typical.spread)
        if not isinstance(problem.loss, CellLoss):
            return noise
        # The cells that the latent cannot absorb show the noise.
        return noise.minimum(_SLACK * misfit / degrees_of_freedom).where(degrees_of_freedom > 0, noise)

    def _signal(self, problem: Problem, backend: Backend, batch: Batch) -> Tensor:
        """How much more an observed cell of a typical point costs than that of their mean. For "l2", its variance."""
        rows, cells = batch.targets.shape
        if self.predictions is None:
            latents = self.typical.latents[:_SAMPLE, None].expand(-1, rows, -1)
            sample = torch.stack([backend.predict(problem, each, batch) for each in latents])
        else:
            sample = self.predictions[:_SAMPLE, None]
        mean = sample.nanmean(0).expand(rows, -1)
        about_mean = batch._replace(targets=mean.where(~batch.targets.isnan(), torch.nan))
        costs = [
            problem.misfit(each.expand(rows, cells).reshape(rows, *batch.shape), about_mean) for each in (mean, *sample)
        ]
        excess = torch.stack(costs[1:]).nanmean(0) - costs[0]
        return (excess / batch.observed().sum(1)).nan_to_num(0.0, 0.0, 0.0).clamp(min=0)
