"""The forecast that the network corrects, a weighted mean of the ridge forecast and the local ones."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import optimize

from .arrays import Floats, Ints
from .grid import Grid
from .layout import WINDOW
from .local import Local, Repeat
from .ridge import Choice, Ridge, log_error

_BANDS = 4  # Stretches of the horizon that get weights of their own.
_SUSPECT, _FAILED = 1.5, 2.5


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
    weights = np.zeros((1 + len(choice.starts), horizon))
    if choice.errors:
        losses = np.array([log_error(errors) for errors in choice.errors])
        contends = np.sum(losses <= losses[:, :1], axis=0) > 0
        contends[[1, 1 + choice.starts.index(Repeat())]] = True  # The last value is hard to beat at the first leads.
        bands = np.array_split(np.arange(len(choice.leads)), min(_BANDS, len(choice.leads)))
        centres = [np.median(choice.leads[band]) for band in bands]
        shares = [_best_weights([fold[contends][..., band] for fold in choice.errors]) for band in bands]
        leads = np.arange(1, horizon + 1)
        weights[contends] = [np.interp(leads, centres, each) for each in np.transpose(shares)]
    weights[0] += 1 - weights.sum(axis=0)
    return weights


def level_shift(grid: Grid, origins: Ints) -> Floats:
    """How far the latest season's mean lies from that of all the values that a forecast reads, in volatilities."""
    layout = grid.layout
    latest, longer = (
        _moving_mean(grid.filled, origins, steps)
        for steps in (min(max(layout.fill_season, 7), layout.reach), layout.reach)
    )
    # The shift itself raises the volatility, so an earlier one counts if it is lower.
    return np.abs(latest - longer) / np.minimum(grid.volatility[origins], grid.volatility[origins - WINDOW])


def usual_shift(grid: Grid, origins: Ints) -> float:
    """The `level_shift` that these origins seldom pass. One step's change never does, nor a sparse count's few."""
    least = (1 + 2 * grid.layout.stillness) * grid.layout.changes[0]
    return max(float(np.quantile(level_shift(grid, origins), 0.95)), least)


def shift_share(grid: Grid, origins: Ints, usual: float | None) -> Floats:
    """The local forecast's share, (origins,), where the level has shifted by more than the regression has learnt from.

    Such a shift makes the regression extrapolate: it pulls the series back, or carries the change on for ever.
    """
    return takeover(level_shift(grid, origins) / usual) if usual else np.zeros(len(origins))


def _moving_mean(values: Floats, origins: Ints, steps: int) -> Floats:
    first = origins[0] - steps
    return pd.Series(values[first : origins[-1] + 1]).rolling(steps).mean().to_numpy()[origins - first]


def takeover(ratios: Floats) -> Floats:
    """The share of a safer forecast, by how many times its norm a sign of trouble is."""
    return ((ratios - _SUSPECT) / (_FAILED - _SUSPECT)).clip(0, 1)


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
