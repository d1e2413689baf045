"""What the inputs known ahead add to the target: a ridge regression with time-series errors.

The effect is taken out of the past before anything else is forecast, and put back at the times forecast. So last week's
promotion is not repeated, and next week's is not missed.
"""

from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np
import pandas as pd

from thesis_ext.forecasting.arrays import Floats, Ints
from thesis_ext.forecasting.grid import Grid
from thesis_ext.forecasting.ridge import FOLDS, solve

_PENALTIES = (1e-3, 1e-1, 1.0, 10.0)
_MOST_REGRESSORS = 64  # For the hinge functions and the daily Fourier terms to be tried.
_RARE = 2.5  # Standard deviations. An input that lies farther out may well explain a spike.


@dataclass(frozen=True)
class Effect:
    """A sum of one function of each input."""

    knots: list[list[float]]  # Of each input's piecewise linear effect.
    daily: bool  # Whether the effects change with the time of day.
    season: int  # The rows are compared with those so many steps earlier.
    penalty: float
    weights: list[float] = field(default_factory=list)
    gains: dict[str, float] = field(default_factory=dict)  # In a long table: how strongly each series responds.
    relative: bool = False  # Whether the effects grow with the target's level.

    def values(self, grid: Grid) -> Floats:
        """The effect on the scaled target, (steps,)."""
        gains = np.array([self.gains.get(name, 1.0) for name in grid.names])
        return self._regressors(grid) @ self.weights * gains[grid.series]

    def fitted(self, grid: Grid) -> "Effect":
        """With the weights that suit `grid`."""
        x, y, _ = _seasonal_differences(grid, self._regressors(grid), self.season)
        effect = replace(self, weights=solve(x.T @ x, x.T @ y, np.full(x.shape[1], self.penalty)).tolist())
        return replace(effect, gains=effect.series_gains(grid))

    def series_gains(self, grid: Grid) -> dict[str, float]:
        """Each series' own multiple of the shared effect, shrunk towards one in proportion to its residual variance."""
        if not grid.layout.series:
            return {}
        shared = self._regressors(grid) @ np.array(self.weights)[:, None]
        x, y, places = _seasonal_differences(grid, shared, self.season)
        sums = (x[:, 0] ** 2, x[:, 0] * y, y**2, None)
        xx, xy, yy, rows = (np.bincount(grid.series[places], each, len(grid.names)) for each in sums)
        prior_weight = 4 * (yy - xy**2 / (xx + 1e-12)).clip(0) / np.maximum(rows - 1, 1) + (rows < 2) + 1e-12
        return dict(zip(grid.names, ((xy + prior_weight) / (xx + prior_weight)).tolist(), strict=True))

    def _regressors(self, grid: Grid) -> Floats:
        hinges = [(column[:, None] - knots).clip(0) for column, knots in zip(grid.inputs.T, self.knots, strict=True)]
        x = np.hstack([grid.inputs, *hinges])
        if self.relative:
            x *= _known_level(grid)[:, None]
        terms = grid.fourier_terms(np.arange(len(x)), "day", 3).T if self.daily else np.empty((0, len(x)))
        return np.hstack([x, *(x * term[:, None] for term in terms)])


def choose_effect(grid: Grid) -> Effect:
    """The form and the penalty that best explain each stretch of rows from the others."""
    seen = grid.inputs[~np.isnan(grid.target)].T
    linear: list[list[float]] = [[] for _ in seen]
    knots = [np.unique(np.quantile(each, [0.25, 0.5, 0.75])).tolist() * (len(np.unique(each)) > 4) for each in seen]
    layout, best, least = grid.layout, Effect(linear, False, 1, _PENALTIES[0]), np.inf
    forms = [(linear, False), (knots, False), *[(linear, True), (knots, True)] * ("day" in layout.cycles)]
    # Rows much closer than the horizon would show only an input's first, quick effect.
    seasons = {min((layout.horizon + 1) // 2, layout.lookback), *layout.seasons}
    for (hinges, daily), season in product(forms, sorted(seasons)):
        if not (daily or any(hinges)) or (len(hinges) + sum(map(len, hinges))) * (1 + 6 * daily) <= _MOST_REGRESSORS:
            best, least = _cross_validate(grid, Effect(hinges, daily, season, 0.0), best, least)
    return _cross_validate(grid, replace(best, relative=True), best, least)[0] if layout.floored else best


def _cross_validate(grid: Grid, form: Effect, best: Effect, least: float) -> tuple[Effect, float]:
    """`form` at its best penalty, and its loss; unless that is hardly below `least`, the loss of `best`."""
    x, y, _ = _seasonal_differences(grid, form._regressors(grid), form.season)
    folds = [(a, b, a.T @ a, a.T @ b) for a, b in zip(np.array_split(x, FOLDS), np.array_split(y, FOLDS), strict=True)]
    gram, moments = x.T @ x, x.T @ y
    for penalty in _PENALTIES:
        penalties = np.full(len(gram), penalty)
        loss = sum(np.sum((b - a @ solve(gram - aa, moments - ab, penalties)) ** 2) for a, b, aa, ab in folds)
        if len(y) > FOLDS and loss / len(y) < 0.99 * least:
            best, least = replace(form, penalty=penalty), loss / len(y)
    return best, least


def _known_level(grid: Grid) -> Floats:
    """How far the target's recent median lay above zero a horizon earlier, when each place was first forecast."""
    layout, heights = grid.layout, pd.Series(grid.actual - grid.smoother.zero)
    medians = heights.rolling(max(3 * layout.seasons[0], 24), min_periods=1).median().where(heights.notna())
    held = medians.groupby(grid.series).ffill().groupby(grid.series).shift(layout.horizon)
    return held.groupby(grid.series).bfill().to_numpy(np.float64)


def _seasonal_differences(grid: Grid, regressors: Floats, season: int) -> tuple[Floats, Floats, Ints]:
    """How far the regressors and the target lie from their means over the last few seasons; and at which places.

    Levels, trends and seasons drop out, so they cannot be taken for an input's effect.
    """
    layout, target = grid.layout, grid.target
    target = np.where(grid.spikes(target) & (np.abs(grid.inputs).max(axis=1) < _RARE), np.nan, target)
    places = np.flatnonzero(~np.isnan(target))
    earlier = [places - back * season for back in range(1, 1 + min(4, layout.padding // season))]
    counts = np.sum([~np.isnan(target[each]) for each in earlier], axis=0)
    table = np.where(np.isnan(target[:, None]), 0.0, np.column_stack([regressors, target]))
    table = (table[places] - sum(table[each] for each in earlier) / counts.clip(1)[:, None])[counts > 0]
    table -= table.sum(axis=0) / max(len(table), 1)
    return table[:, :-1], table[:, -1], places[counts > 0]
