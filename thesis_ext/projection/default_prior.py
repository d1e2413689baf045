"""The prior of a row whose observations are too few to determine its latent.

It is the Gaussian of the decoder's typical latents, against noise of a fixed share of the signal. Where the fit then
shows the noise to be far smaller, the prior shrinks with it, so exact data are still fitted exactly. Strengths are
rounded to powers of two: they are then constant nearby, and gradients need not pass through them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from thesis_ext._ops import cuda
from thesis_ext.projection.backends import Backend
from thesis_ext.projection.problem import Batch, Problem
from thesis_ext.projection.survey import Typical

_CELLS_PER_COORDINATE = 3  # A row needs this many observed cells for each latent coordinate after the first.
_NOISE_SHARE = 0.1
_SAMPLE = 8


def underdetermined(batch: Batch, dim: int, measured: bool) -> Tensor | bool:
    """(rows,), or one answer for all. `measured` says whether the problem has an operator.

    A whole point determines its nearest point, however few its cells, unless a context chose those cells.
    """
    cells, enough = batch.targets.shape[1], _CELLS_PER_COORDINATE * (dim - 1)
    whole = cells < enough if measured or batch.operator is not None else bool(batch.context) and cells < dim
    if whole or (batch.complete and batch.weight is None):
        return whole
    return batch.observed().sum(1) < min(cells, enough)


class DefaultPrior(NamedTuple):
    typical: Typical
    predictions: Tensor | None  # For the typical latents, if they are the same for all rows.

    def apply(self, problem: Problem, backend: Backend, batch: Batch) -> tuple[Batch, Tensor]:
        """The batch with this prior on the rows that need it, and the noise that it assumes in each of their cells."""
        rows, dim = len(batch.targets), len(self.typical.spread)
        needy = torch.zeros_like(batch.targets[:, 0]).bool() | underdetermined(batch, dim, problem.operator is not None)
        if cuda.is_capturing(needy.device):
            noise = (_NOISE_SHARE * self._signal(problem, backend, batch)).where(needy, 0)
        else:
            noise, chosen = batch.targets.new_zeros(rows), needy.nonzero()[:, 0]
            if len(chosen):
                noise[chosen] = _NOISE_SHARE * self._signal(problem, backend, batch.select(chosen))
        return batch._replace(prior=self.strengths(noise), prior_mean=self.typical.mean), noise

    def strengths(self, noise: Tensor) -> Tensor:
        return (noise[:, None] / self.typical.spread.square()).log2().round().exp2()

    def revise(self, noise: Tensor, misfit: Tensor, batch: Batch) -> Tensor:
        """The noise that the fit leaves in the cells beyond those that the latent can absorb, if that is far less."""
        spare = batch.observed().sum(1) - len(self.typical.spread)
        seen = misfit.clamp(min=0) / spare
        return seen.where((spare > 0) & (seen < noise / 4), noise)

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
