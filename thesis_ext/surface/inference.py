"""Filling a row's gaps and judging it: by the posterior if the noise is known, and otherwise by projection.

Both take rows in the data's units, with any level numbers last.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from thesis_ext.projection import ManifoldProjection, QuasiNewtonSolver
from thesis_ext.surface.mixture import Mixture
from thesis_ext.surface.scaling import Array, Scaling, flat_float

_MEMBERS = 8
_SHORT_SOLVE = QuasiNewtonSolver(max_evaluations=6)
_BLOCK_VALUES = 2**20  # In one of the posterior's arrays, which then stays in the cache.
_FARTHEST = 1e4  # In scaled units. The square of a farther cell would swamp the others' digits.
# What a row's mean squared deviation adds to its surprise, in nats. Past the second figure it grows as a logarithm.
_EXTREMES_WEIGHT, _EXTREMES_KNEE = 6, 100


@dataclass(frozen=True)
class ByProjection:
    """For pixels, which leave little doubt about the latent."""

    layer: ManifoldProjection
    scaling: Scaling

    def estimates(self, x: Array) -> Array:
        """Scaled rows: the mean of several short projections, each started from its own share of the anchors.

        The nearest point alone is a poor guess where the observed cells leave the latent undecided: it moves far for a
        slightly closer fit. A short solve settles what they do decide, and leaves the rest as similar rows had it.
        """
        scaled = self._scaled(x)
        return torch.stack([member(scaled) for member in self._members]).mean(0).cpu().numpy()

    def measure(self, x: Array) -> tuple[Array, Array]:
        """The root mean square residual over the spare cells, those beyond the latent's dimension, and their number."""
        spare = (~np.isnan(flat_float(x)) & self.scaling.varies).sum(1) - self.layer.latent_shape[0]
        distances = self.layer.solve(self._scaled(x)).distance.cpu().numpy()
        return distances / np.sqrt(np.where(spare > 0, spare, np.nan)), spare

    def suspects(self, x: Array) -> Array:
        """The column with the largest residual."""
        scaled = self._scaled(x)
        return (scaled - self.layer(scaled)).abs().nan_to_num().argmax(1).cpu().numpy()

    def _scaled(self, x: Array) -> Tensor:
        return torch.from_numpy(self.scaling.forward(x)).to(next(self.layer.parameters()).device)

    @cached_property
    def _members(self) -> list[ManifoldProjection]:
        assert self.layer.anchors is not None
        return [
            ManifoldProjection(
                self.layer.decoder, solver=_SHORT_SOLVE, anchors=share, starts=1, bounds=self.layer.bounds
            )
            for share in self.layer.anchors.chunk(_MEMBERS)
        ]


class ByPosterior:
    """For tables. It works in float64 and answers in float32, so that the batch does not show in a row's digits."""

    def __init__(self, mixture: Mixture, scaling: Scaling, device: torch.device) -> None:
        self.mixture = Mixture(*(part.to(device, torch.float64) for part in vars(mixture).values()))
        self.scaling = scaling

    def estimates(self, x: Array) -> Array:
        """Scaled rows that stand for the posterior mean in the data's units, given the cells that are not wild."""
        mixture, scaling = self.mixture, self.scaling
        amounts = torch.from_numpy(np.flatnonzero(scaling.knee))
        unit = mixture.centres.new_tensor(scaling.unit)[amounts]

        def estimate(x: Tensor) -> Tensor:
            posterior = mixture.posterior(x)
            estimates = mixture.mean(posterior)
            if len(amounts):  # These are logarithms, and a log-normal's mean is exp(mean + variance / 2).
                means, variances = mixture.predictions(posterior, amounts)
                logs = unit * (means + unit * (variances + mixture.deviations[:, None, amounts].square()) / 2)
                estimates[:, amounts] = (logs + posterior.log_densities.log_softmax(0)[..., None]).logsumexp(0) / unit
            return estimates

        return self._by_block(estimate, scaling.tamed(x), len(amounts))

    def measure(self, x: Array) -> tuple[Array, Array]:
        """Each row's surprise in nats for a cell, made positive by a softplus, and how many numbers it has.

        Two things add to the surprise: cells that disagree with each other, and cells that are far from their columns'
        means. The second catches odd rows that agree among themselves, which a fit to dirty data will have learnt.
        """

        def disagreement(x: Tensor) -> Tensor:
            posterior = self.mixture.posterior(x)
            # Less what is usual for these columns, whichever they are.
            return -posterior.log_densities.logsumexp(0) - posterior.log_determinants.mean(0) / 2

        values, scaling = flat_float(x), self.scaling
        counts = (~np.isnan(values[:, : scaling.width]) & scaling.varies).sum(1)
        with np.errstate(over="ignore", invalid="ignore"):
            squares = np.nansum(np.square((values[:, : scaling.width] - scaling.mean) / scaling.spread), 1)
            extremeness = _EXTREMES_KNEE * np.log1p(_EXTREMES_WEIGHT * squares / counts.clip(1) / _EXTREMES_KNEE)
            surprise = self._by_block(disagreement, values) + np.log(len(self.mixture.centres)) + extremeness
            surprise = np.where(np.isinf(values).any(1) | (counts == 0), np.nan, surprise / counts.clip(1))
            return np.logaddexp(0, surprise), counts

    def suspects(self, x: Array) -> Array:
        """The column without which the row is likeliest."""

        def suspect(x: Tensor) -> Tensor:
            return self.mixture.log_densities_without_each(x, self.mixture.posterior(x)).argmax(1)

        owners = self.scaling.owners
        return owners[self._by_block(suspect, x, len(owners)).astype(int)]

    def _by_block(self, function: Callable[[Tensor], Tensor], x: Array, cells: int = 0) -> Array:
        """`function` of the scaled rows. It holds `cells` values for each row and patch, besides the posterior."""
        patches, dim, _ = self.mixture.tangents.shape
        scaled = torch.from_numpy(self.scaling.forward(x)).to(self.mixture.centres).clamp(-_FARTHEST, _FARTHEST)
        rows = max(32, _BLOCK_VALUES // (patches * max(cells, (dim + 1) ** 2)))
        return torch.cat([function(block) for block in scaled.split(rows)]).float().cpu().numpy()
