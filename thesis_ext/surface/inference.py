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
from thesis_ext.surface.calibration import Oddness
from thesis_ext.surface.mixture import Mixture
from thesis_ext.surface.scaling import Array, Scaling, flat_float

_SHORT_SOLVE = QuasiNewtonSolver(max_evaluations=6)
_BLOCK_ROWS = 256  # Enough to share the cost of each patch's pairwise products.
_FARTHEST = 1e4  # In scaled units. The square of a farther cell would swamp the others' digits.
_BLUR = 2.0  # The deviation of the noise through which a row's distance from the others is judged, in scaled units.
_FINE_WEIGHT = 0.2  # Of the evidence that needs no blur, which varies far more among normal rows.
_USUAL_SURPRISE = 1.25  # Negative log-likelihood, in nats for a cell. Few rows on the surface pass it.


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

    def measure(self, x: Array) -> Oddness:
        """The root mean square residual, with the latent's dimension taken off the degrees of freedom.

        The suspect is the column with the largest residual.
        """
        counts = (~np.isnan(flat_float(x)) & self.scaling.varies).sum(1) - self.layer.latent_shape[0]
        result = self.layer.solve(scaled := self._scaled(x))
        suspects = (scaled - result.points).abs_().nan_to_num_().argmax(1).cpu().numpy()
        return Oddness(result.distance.cpu().numpy() / np.sqrt(np.where(counts > 0, counts, np.nan)), counts, suspects)

    def _scaled(self, x: Array) -> Tensor:
        return torch.from_numpy(self.scaling.forward(x)).to(next(self.layer.parameters()).device)


class ByPosterior:
    """For tables. It works in float64 and answers in float32, so that the batch does not show in a row's digits."""

    def __init__(self, mixture: Mixture, scaling: Scaling, device: torch.device) -> None:
        self.mixture = Mixture(*(part.to(device, torch.float64) for part in vars(mixture).values()))
        self.scaling = scaling

    def estimates(self, x: Array) -> Array:
        """Scaled rows that stand for the posterior mean in the data's units, with gross outliers taken as gaps."""
        mixture, scaling = self.mixture, self.scaling
        amounts = torch.from_numpy(np.flatnonzero(scaling.knee))
        unit = mixture.centres.new_tensor(scaling.unit)[amounts, None]
        highest = mixture.centres.new_tensor(scaling.standardised(scaling.high))[amounts, None]

        def estimate(x: Tensor) -> Tensor:
            estimates, total = torch.zeros_like(x), x.new_full((len(x),), -torch.inf)
            for group, posterior in mixture.posteriors(x):
                part, log_densities = group.mean(posterior), posterior.log_densities
                if len(amounts):  # These are logarithms, and a log-normal's mean is exp(mean + variance / 2).
                    means, variances = group.predictions(posterior, amounts)
                    # Far from the data a patch's variance is a guess, and its exponential would swamp all the others.
                    variances = (variances + group.deviations[:, amounts, None].square()).clamp(max=1)
                    logs = unit * (means + unit * variances / 2).clamp(max=highest)
                    part[:, amounts] = (logs.exp() * log_densities.softmax(0)[:, None]).sum(0).T
                total = total.logaddexp(weight := log_densities.logsumexp(0))
                estimates.lerp_(part, (weight - total).exp()[:, None])
            estimates[:, amounts] = estimates[:, amounts].log() / unit.T
            return estimates

        return self._by_block(estimate, scaling.without_outliers(x), len(scaling.cell_columns))

    def measure(self, x: Array) -> Oddness:
        """Each row's surprise in nats for a cell, made positive by a softplus.

        Three things add to it: one cell that the others contradict, many cells that are off the surface together, and
        distance from where rows usually lie. The last is judged through a blur, and catches odd rows that agree among
        themselves, which a fit to dirty data will have learnt. The suspect is the column without which the row is
        likeliest.
        """
        blurred = replace(self.mixture, deviations=(self.mixture.deviations.square() + _BLUR**2).sqrt())

        def judge(x: Tensor) -> Tensor:
            fine = self.mixture.likelihood(x, leave_one_out=True)
            assert fine.without_each is not None
            off_surface = (fine.surprise - _USUAL_SURPRISE * (~x.isnan()).sum(1)).clamp(min=0)
            surprise = blurred.likelihood(x).surprise + _FINE_WEIGHT * (fine.outlier_log_ratio(x) + off_surface)
            return torch.stack([surprise, fine.without_each.argmax(1)], 1)

        values, scaling = flat_float(x), self.scaling
        counts = (~np.isnan(values[:, : scaling.width]) & scaling.varies).sum(1)
        surprises, cells = self._by_block(judge, values, 2).T
        judged = (counts > 0) & ~np.isinf(values).any(1)
        sizes = np.logaddexp(0, surprises / counts.clip(1), where=judged, out=np.full(len(x), np.nan))
        return Oddness(sizes, counts, scaling.cell_columns[cells.astype(int)])

    def _by_block(self, function: Callable[[Tensor], Tensor], x: Array, width: int) -> Array:
        """`function` of the scaled rows, which gives `width` numbers for each."""
        scaled = torch.from_numpy(self.scaling.forward(x)).to(self.mixture.centres).clamp(-_FARTHEST, _FARTHEST)
        # Complete rows go together, since a block of them shares one covariance for each patch.
        order = np.argsort(np.isnan(x).any(1), kind="stable")
        # Small answers, kept one by one between the large temporaries, would fragment the heap badly.
        answers = np.empty((len(x), width), np.float32)
        for first in range(0, len(x), _BLOCK_ROWS):
            rows = order[first : first + _BLOCK_ROWS]
            answers[rows] = function(scaled[rows]).cpu().numpy()
        return answers
