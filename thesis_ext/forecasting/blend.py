"""The forecast that the network corrects, a weighted mean of the ridge forecast and the local ones."""

from dataclasses import dataclass

import numpy as np
from scipy import optimize

from thesis_ext.forecasting.arrays import Floats, Ints
from thesis_ext.forecasting.grid import Grid
from thesis_ext.forecasting.local import Local, SeasonalNaive
from thesis_ext.forecasting.ridge import Choice, Ridge, log_error

_BANDS = 4  # Stretches of the horizon that get weights of their own.


@dataclass(frozen=True)
class Blend:
    """A fitted linear forecast."""

    ridge: Ridge
    others: list[Local]
    weights: Floats  # (1 + others, horizon), the ridge forecast's first. Each column sums to one.

    def forecast(self, grid: Grid, origins: Ints, leads: Ints) -> Floats:
        """The scaled target, (origins, leads)."""
        total = np.zeros((len(origins), len(leads)))
        parts: list[Ridge | Local] = [self.ridge, *self.others]
        for part, weights in zip(parts, self.weights[:, leads - 1], strict=True):
            if weights.any():
                total += weights * part.forecast(grid, origins, leads)
        return total


def blend_weights(choice: Choice, horizon: int) -> Floats:
    """`Blend.weights`, from the errors of the search that chose the ridge forecast."""
    weights = np.zeros((1 + len(choice.bases), horizon))
    if choice.errors:
        losses = np.array([log_error(errors) for errors in choice.errors])
        contends = np.sum(losses <= losses[:, :1], axis=0) > 0
        contends[[1, 1 + choice.bases.index(SeasonalNaive())]] = (
            True  # The last value is hard to beat at the first leads.
        )
        bands = np.array_split(np.arange(len(choice.leads)), min(_BANDS, len(choice.leads)))
        centres = [np.median(choice.leads[band]) for band in bands]
        shares = [_best_weights([fold[contends][..., band] for fold in choice.errors]) for band in bands]
        leads = np.arange(1, horizon + 1)
        weights[contends] = [np.interp(leads, centres, each) for each in np.transpose(shares)]
    weights[0] += 1 - weights.sum(axis=0)
    return weights


def _best_weights(folds: list[Floats]) -> Floats:
    """The weights that minimise the sum of the folds' `log_error`, by iteratively reweighted least squares."""
    tables = [fold.reshape(len(fold), -1).T for fold in folds]
    tables = [table[~np.isnan(table[:, 0])] for table in tables]
    count = len(folds[0])
    weights = np.full(count, 1 / count)
    for _ in range(6):
        rows = [_reweighted(table, weights) for table in tables if table.any()]
        # Asking for a sum near one and rescaling gives exactly the best weights that sum to one.
        system = np.vstack([*rows, np.ones(count)])
        weights = optimize.nnls(system, np.eye(1, len(system), len(system) - 1)[0], maxiter=100 * count)[0]
        weights /= weights.sum()
    return weights


def _reweighted(errors: Floats, weights: Floats) -> Floats:
    sizes = np.abs(errors @ weights) + 1e-5 * np.abs(errors).mean()
    mae, mse = sizes.mean(), np.mean(sizes**2)
    return errors * np.sqrt((1 / (mae * np.maximum(sizes, 0.1 * mae)) + 1 / mse) / len(sizes))[:, None]
