"""Noticing that a series has changed its level, and forecasting from the new one."""

import numpy as np
import pandas as pd

from thesis_ext.forecasting.arrays import Floats, Ints
from thesis_ext.forecasting.grid import Grid
from thesis_ext.forecasting.layout import WINDOW
from thesis_ext.forecasting.local import Local

_RATIO_TO_START, _RATIO_TO_FINISH = 1.5, 2.5
_LEAST_STEPS = 7  # That show a level, where the season is shorter.
_MOST_STEPS = 400  # For which a jump is followed.
_SURE_VALUES = 5  # At the new level, after which the forecast no longer hedges on a return.
_STEADY = 0.25  # The share of a jump by which the values after it may stray from the new level.
_DECAY = 0.8  # Of each older value's weight in the new level.


def usual_shift(grid: Grid, origins: Ints) -> float:
    """The 95th percentile of the level shift, and at least a step's usual change; more for a sparse count."""
    least = (1 + 2 * grid.layout.unchanged_share) * grid.layout.changes[0]
    return max(float(np.quantile(_level_shift(grid, origins), 0.95)), least)


def shift_share(grid: Grid, origins: Ints, usual: float | None) -> Floats:
    """The local forecast's share, (origins,), where the level has shifted by more than the regression has learnt from.

    Such a shift makes the regression extrapolate: it pulls the series back, or carries the change on for ever.
    """
    return fallback_weight(_level_shift(grid, origins) / usual) if usual else np.zeros(len(origins))


def fallback_weight(ratios: Floats) -> Floats:
    """The weight of a safer forecast: it rises from 0 to 1 with the ratio of a warning sign to its usual size."""
    return ((ratios - _RATIO_TO_START) / (_RATIO_TO_FINISH - _RATIO_TO_START)).clip(0, 1)


def after_jump(grid: Grid, local: Local, origins: Ints, leads: Ints) -> tuple[Floats, Floats]:
    """The forecast after two spikes at whose level the series has stayed: its share, and itself, (origins, leads).

    For some seasons, smoothing takes such a jump for noise or for a new seasonal pattern. So `local` forecasts from
    before the jump, and is moved to the level of the values since: by a factor, unless the series goes below zero.
    """
    shares, forecasts = np.zeros(len(origins)), np.zeros((len(origins), len(leads)))
    values, most = grid.actual - grid.effect, min(4 * max(grid.layout.seasons[0], _LEAST_STEPS), _MOST_STEPS)
    spiked = np.isnan(grid.target) & ~np.isnan(values)
    befores = np.append(0, np.flatnonzero(spiked[1:-1] & spiked[2:]))
    before = befores[np.searchsorted(befores, origins - 3, "right") - 1]
    recent = np.flatnonzero((origins - before <= most) & (before >= grid.smoother.first[origins]))
    if not len(recent):
        return shares, forecasts
    before, steps = before[recent], np.arange(1, most + 1)
    since, zero = (origins[recent] - before)[:, None], grid.smoother.zero[before, None]
    old = local.forecast(grid, before, np.arange(1, most + leads[-1] + 1)) - zero
    seen = np.where(steps <= since, values[before[:, None] + np.minimum(steps, since)] - zero, np.nan)
    weights = ~np.isnan(seen) * _DECAY ** (since - steps).clip(0)
    weights /= weights.sum(axis=1, keepdims=True)
    now, expected = (np.nansum(weights * each, axis=1, keepdims=True) for each in (seen, old[:, :most]))
    relative = (old.min(axis=1, keepdims=True) > 0) & (now > -1e-9 * expected)
    new = np.where(relative, old * now / np.where(relative, expected, 1.0), old + now - expected)
    moves_on = (np.abs(seen - new[:, :most]) > _STEADY * np.abs(new - old)[:, :most]).any(axis=1)
    shares[recent] = ~moves_on * ((np.sum(~np.isnan(seen), axis=1) - 2) / (_SURE_VALUES - 2)).clip(0, 1)
    forecasts[recent] = zero + np.take_along_axis(new, since + leads - 1, axis=1)
    return shares, forecasts


def _level_shift(grid: Grid, origins: Ints) -> Floats:
    """How far the latest season's mean lies from that of all the values that a forecast reads, in volatilities."""
    layout = grid.layout
    latest, longer = (
        _moving_mean(grid.filled, origins, steps)
        for steps in (min(max(layout.fill_season, _LEAST_STEPS), layout.lookback), layout.lookback)
    )
    # The shift itself raises the volatility, so an earlier one counts if it is lower.
    return np.abs(latest - longer) / np.minimum(grid.volatility[origins], grid.volatility[origins - WINDOW])


def _moving_mean(values: Floats, origins: Ints, steps: int) -> Floats:
    first = origins[0] - steps
    return pd.Series(values[first : origins[-1] + 1]).rolling(steps).mean().to_numpy()[origins - first]
