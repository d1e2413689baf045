"""Exponential smoothing that needs no fit: each forecast is worked out from a window of the values before it.

The window's seasonal pattern is found by classical decomposition, and taken out. A bank of smoothers then runs over the
rest, and their forecasts are averaged by likelihood. Half have a drift alone, as in the Theta method, and half add a
damped trend. Since no later value is read, the errors of these forecasts are out of sample on every row.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import NDArray

from thesis_ext.forecasting.arrays import Floats, Ints, chunks

_SEASONS, _LONGEST_WINDOW = 10, 480
_STEPS = 96  # That the smoothers run over.
_SEASON_DECAY, _ERROR_DECAY, _DAMPING = 0.7, 0.98, 0.85
_SHRINKAGE = 0.75  # James and Stein's factor is 1, for a pattern whose phases are unrelated.
# Each smoother's gain for the trend, share of the drift, and gain for the level; (3, smoothers, 1).
_BANK = np.array(list(product((0, 0.15), (0.5, 1), (0.05, 0.15, 0.3, 0.5, 0.75, 1))), np.float32).T[..., None]


@dataclass(frozen=True)
class Smoother:
    """The forecasts from each place of a grid. Each place's state is worked out when it is first needed, and kept."""

    values: Floats  # (steps,): without holes
    first: Ints  # (steps,): the place of the series' first value
    zero: Floats  # (steps,): what zero is, on the series' scale
    season: int

    @cached_property
    def _states(self) -> tuple[NDArray[np.bool_], Floats]:
        return np.zeros(len(self.values), bool), np.zeros((len(self.values), 4 + self.season))

    def forecast(self, origins: Ints, leads: Ints, trend: float) -> Floats:
        """The values ahead, (origins, leads), with the drift and the damped trend multiplied by `trend`."""
        origins = np.maximum(origins, self.first[origins])
        done, states = self._states
        for part in chunks(np.unique(origins[~done[origins]])):
            states[part], done[part] = self._state(part), True
        level, drift, slope, relative = states[origins, :4].T[..., None]
        path = level + trend * (drift * leads + slope * _DAMPING * (1 - _DAMPING**leads) / (1 - _DAMPING))
        pattern = states[origins[:, None], 4 + (leads - 1) % self.season]
        return path + pattern * np.where(relative, path - self.zero[origins, None], 1.0)

    def _state(self, origins: Ints) -> Floats:
        """The level, drift and slope; whether the pattern is relative to the level; and the pattern."""
        season, zero = self.season, self.zero[origins, None]
        seasons = max(min(_SEASONS, _LONGEST_WINDOW // season), 3, -(-_STEPS // season))
        places = origins[:, None] + np.arange(1 - seasons * season, 1)
        window = np.where(places >= self.first[origins, None], self.values[places.clip(0)], np.nan)
        relative = np.nanmin(window, axis=1, keepdims=True) > zero
        pattern = np.zeros((len(origins), season))
        if season > 1 and (long := origins - self.first[origins] >= season).any():
            pattern[long] = _pattern(window[long], season, np.where(relative, zero, np.nan)[long])
        tiled = np.tile(pattern, seasons)
        window -= tiled * np.where(relative, (window - zero) / np.where(relative, 1 + tiled, 1.0), 1.0)
        level, *trends = _smooth(window := window[:, -_STEPS:], season)
        damping = np.where(relative[:, 0], _decline_damping(window - zero, level - zero[:, 0]), 1.0)
        return np.column_stack(
            [level, *(np.where(each < 0, damping * each, each) for each in trends), relative, pattern]
        )


def _pattern(window: Floats, season: int, zero: Floats) -> Floats:
    """Each phase's deviation from a moving average: as a share of it, or plain where `zero` is NaN."""
    length, seen = window.shape[1], ~np.isnan(window)
    sums = np.pad(np.nancumsum(window, axis=1), ((0, 0), (1, 0)))
    means = (sums[:, season:] - sums[:, :-season]) / season
    wanted = np.arange(length) - (season - 1) / 2
    held = wanted.clip(seen.argmax(axis=1, keepdims=True), length - season)
    level = sum(np.take_along_axis(means, side(held).astype(np.int64), 1) for side in (np.floor, np.ceil)) / 2
    slope = np.nanmean(window[:, season:] - window[:, :-season], axis=1, keepdims=True) / season
    level = np.fmax(level + slope * (wanted - held), (level + zero) / 2)
    deviations = ((window - level) / np.where(level > zero, level - zero, 1.0)).reshape(len(window), -1, season)
    weights = seen.reshape(deviations.shape) * _SEASON_DECAY ** np.arange(length // season)[::-1, None]
    weights /= weights.sum(axis=1, keepdims=True)
    pattern, squares = np.nansum(weights * deviations, axis=1), (weights**2).sum(axis=1)
    noise = np.nansum(weights * (deviations - pattern[:, None]) ** 2, axis=(1, 2)) / (1 - squares).sum(axis=1)
    kept = (1 - _SHRINKAGE * noise * squares.mean(axis=1) / (pattern.var(axis=1, ddof=1) + 1e-30)).clip(0)
    centre = pattern.mean(axis=1, keepdims=True)
    return kept[:, None] * (pattern - centre) / np.where(np.isnan(zero), 1.0, 1 + centre)


def _smooth(window: Floats, season: int) -> tuple[Floats, Floats, Floats]:
    """The bank's mean level, drift and slope at the end of each row, which may begin with NaN."""
    last, size = window[:, -1], np.nanmax(window, axis=1) - np.nanmin(window, axis=1) + 1e-300
    window = (window - last[:, None]) / size[:, None]
    counts = np.cumsum(~np.isnan(window), axis=1, dtype=np.float32).T
    trend_gain, share, gain = _BANK
    drift = share * _drift(window, season).astype(np.float32)
    level, slope, loss = np.zeros((3, *drift.shape), np.float32)
    used = counts.any(axis=1)
    for values, count in zip(np.nan_to_num(window.T[used]).astype(np.float32), counts[used], strict=True):
        slope *= _DAMPING
        level += drift + slope
        error = values - level
        level += np.maximum(gain, 1 / np.maximum(count, 1)) * error  # The first values are simply averaged.
        error *= count > 1
        slope += gain * trend_gain * error
        loss = _ERROR_DECAY * loss + np.abs(error)
    halves = loss.reshape(2, -1, len(window)).astype(np.float64) + 1e-12
    weights = (halves.min(axis=1, keepdims=True) / halves) ** (counts[-1] / 2)
    weights = (weights / weights.sum(axis=1, keepdims=True)).reshape(loss.shape) / 2
    level, drift, slope = (size * (weights * each).sum(axis=0) for each in (level, drift, slope))
    return last + level, drift, slope


def _line(window: Floats) -> tuple[Floats, Floats]:
    """Each row's least-squares slope, and the share of its variance that this explains."""
    times = np.where(np.isnan(window), np.nan, np.arange(window.shape[1]))
    times, window = (each - np.nanmean(each, axis=1, keepdims=True) for each in (times, window))
    slope = (moment := np.nansum(times * window, axis=1)) / np.nansum(times**2, axis=1).clip(1)
    return slope, slope * moment / (np.nansum(window**2, axis=1) + 1e-300)


def _decline_damping(window: Floats, level: Floats) -> Floats:
    """A factor on the decline of a positive series. It slows as the series nears zero, unless it has kept to a line."""
    straight, mean = _line(window)[1] ** 8, np.nanmean(window, axis=1).clip(1e-300)
    return straight + (1 - straight) * (level.clip(0, mean) / mean) ** 2


def _drift(window: Floats, season: int) -> Floats:
    """The least-squares slope, as far as the median change bears it out: one change of level is not a trend."""
    slope, _ = _line(window)
    lag = min(max(season, 4), 12)
    changes = np.sort(window[:, lag:] - window[:, :-lag], axis=1)
    count, rows = np.sum(~np.isnan(changes), axis=1), np.arange(len(window))
    bound = np.nan_to_num(changes[rows, count // 2] + changes[rows, (count - 1) // 2]) / lag  # Twice the median.
    return slope.clip(np.minimum(bound, 0), np.maximum(bound, 0))
