"""Filling a row's gaps and judging it: by the posterior if the noise is known, and otherwise by projection.

Both take rows in the data's units, with any level numbers last.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from thesis_ext.projection import ManifoldProjection, QuasiNewtonSolver
from thesis_ext.surface.mixture import Mixture
from thesis_ext.surface.scaling import Array, Scaling, flat_float

_SHORT_SOLVE = QuasiNewtonSolver(max_evaluations=6)
_BLOCK_VALUES = 2**20  # In one of the posterior's arrays, which then stays in the cache.
_FARTHEST = 1e4  # In scaled units. The square of a farther cell would swamp the others' digits.
_BLUR = 2.0  # The deviation of the noise through which a row's distance from the others is judged, in scaled units.
_FINE_WEIGHT = 0.2  # Of the evidence that needs no blur, which varies far more among normal rows.
_USUAL_SURPRISE = 1.25  # In nats for a cell. Few rows on the surface pass it.


@dataclass(frozen=True)
class ByProjection:
    """For pixels, which leave little doubt about the latent."""

    layer: ManifoldProjection
    scaling: Scaling
    members: int  # The number of projections behind a fill.

    def estimates(self, x: Array) -> Array:
        """Scaled rows: the mean of several short projections, each started from its own share of the anchors.

        The nearest point alone is a poor guess where the observed cells leave the latent undecided: it moves far for a
        slightly closer fit. A short solve settles what they do decide, and leaves the rest as similar rows had it.
        """
        assert self.layer.anchors is not None
        scaled, shares = self._scaled(x), self.layer.anchors.chunk(self.members)
        # One member at a time: each holds its anchors decoded, which for images is tens of megabytes.
        member = partial(
            ManifoldProjection, self.layer.decoder, solver=_SHORT_SOLVE, starts=1, bounds=self.layer.bounds
        )
        total = torch.zeros_like(scaled)
        for share in shares:
            total += member(anchors=share)(scaled)
        return (total / len(shares)).cpu().numpy()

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
        highest = mixture.centres.new_tensor(scaling.standardised(scaling.high))[amounts]

        def estimate(x: Tensor) -> Tensor:
            posterior = mixture.posterior(x)
            estimates = mixture.mean(posterior)
            if len(amounts):  # These are logarithms, and a log-normal's mean is exp(mean + variance / 2).
                means, variances = mixture.predictions(posterior, amounts)
                # Far from the data a patch's variance is a guess, and its exponential would swamp all the others.
                variances = (variances + mixture.deviations[:, None, amounts].square()).clamp(max=1)
                logs = unit * (means + unit * variances / 2).clamp(max=highest)
                estimates[:, amounts] = (logs + posterior.log_densities.log_softmax(0)[..., None]).logsumexp(0) / unit
            return estimates

        return self._by_block(estimate, scaling.tamed(x), len(amounts))

    def measure(self, x: Array) -> tuple[Array, Array]:
        """Each row's surprise in nats for a cell, made positive by a softplus, and how many numbers it has.

        Three things add to it: one cell that the others contradict, many cells that are off the surface together, and
        distance from where rows usually lie. The last is judged through a blur, and catches odd rows that agree among
        themselves, which a fit to dirty data will have learnt.
        """
        blurred = replace(self.mixture, deviations=(self.mixture.deviations.square() + _BLUR**2).sqrt())

        def surprise(x: Tensor) -> Tensor:
            posterior = self.mixture.posterior(x)
            off_surface = (posterior.surprise - _USUAL_SURPRISE * posterior.counts).clamp(min=0)
            return blurred.posterior(x).surprise + _FINE_WEIGHT * (self.mixture.misfit(x, posterior) + off_surface)

        values, scaling = flat_float(x), self.scaling
        counts = (~np.isnan(values[:, : scaling.width]) & scaling.varies).sum(1)
        surprises = self._by_block(surprise, values, len(scaling.owners)) / counts.clip(1)
        judged = (counts > 0) & ~np.isinf(values).any(1)
        return np.where(judged, np.logaddexp(0, surprises, where=judged, out=np.zeros(len(x))), np.nan), counts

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
        # Small answers, kept one by one between the large temporaries, would fragment the heap badly.
        answers = np.empty(0, np.float32)
        for first in range(0, len(scaled), rows):
            part = function(scaled[first : first + rows]).cpu().numpy()
            if first == 0:
                answers = np.empty((len(scaled), *part.shape[1:]), np.float32)
            answers[first : first + rows] = part
        return answers
