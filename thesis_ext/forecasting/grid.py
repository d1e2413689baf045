"""A history on a regular grid of steps, scaled, with its holes filled from the past alone."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from thesis_ext.io.columns import find_column

from .frames import History
from .layout import CYCLE_SECONDS, Floats, Ints, Layout

WINDOW = 48  # The steps that the network reads at once.
_MOST_DEVIATIONS = 6.0  # Other columns are clipped here, so that one wild cell cannot move a forecast far.


@dataclass(frozen=True)
class Grid:
    """Arrays with one place for each step, so that rows on both sides of a gap are never taken for neighbours.

    Padding at both ends lets any row look `layout.reach + WINDOW` steps back and `layout.horizon` steps ahead.
    An *origin* is the place of the last row that a forecast may read.
    """

    layout: Layout
    places: Ints  # (rows,): where each row of the history lies
    target: Floats  # (steps,): NaN where there is no value
    filled: Floats  # (steps,): the target without holes
    others: Floats  # (steps, columns): without holes
    stale: NDArray[np.bool_]  # (steps, columns): where `others` had no value
    seconds: Floats  # (steps,): local time since 1970

    @cached_property
    def known(self) -> Ints:
        """The places where the target has a value."""
        return np.flatnonzero(~np.isnan(self.target))

    @cached_property
    def volatility(self) -> Floats:
        """How much the target has moved of late, in a step and in a season, as a multiple of what is usual."""
        layout, target = self.layout, pd.Series(self.target)
        window = max(3 * layout.seasons[0], 24)
        ratios = [
            (target.diff(lag).abs() / usual).fillna(1.0).rolling(window, min_periods=1).mean().to_numpy(np.float64)
            for lag, usual in ((1, layout.changes[0]), (layout.fill_season, layout.seasonal_change))
        ]
        return 0.2 + 0.4 * (ratios[0] + ratios[1])

    def future(self, origins: Ints, leads: Ints) -> Floats:
        """The target at each lead after each origin, (origins, leads); NaN where there is no value."""
        return self.target[origins[:, None] + leads]

    def waves(self, places: Ints, cycle: str, harmonics: int) -> Floats:
        """Cosines and sines of the place in a calendar cycle: two columns for each harmonic that the step resolves."""
        length = CYCLE_SECONDS[cycle]
        count = min(harmonics, int(length / self.layout.step.duration.total_seconds() / 2 + 0.01))
        angles = np.outer(self.seconds[places] % length * (2 * np.pi / length), np.arange(1, count + 1))
        return np.hstack([np.cos(angles), np.sin(angles)])


def build_grid(history: History, layout: Layout) -> Grid:
    """Place `history` on the layout's grid. Raises ValueError if a column of the layout is missing."""
    places = _places(history.index, layout)
    values = np.full((places[-1] + 1 + layout.horizon, len(layout.columns)), np.nan)
    names = [find_column(history.others.columns, name) for name in layout.columns[1:]]
    values[places] = (np.column_stack([history.target, history.others[names]]) - layout.centres) / layout.scales
    target, others = values[:, 0].copy(), values[:, 1:]
    held = pd.DataFrame(others).ffill().fillna(0.0).to_numpy(np.float64).clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
    seconds = _seconds(history.index, places, len(target), layout)
    return Grid(layout, places, target, _fill(target, layout.fill_season), held, np.isnan(others), seconds)


def _places(index: pd.DatetimeIndex, layout: Layout) -> Ints:
    """A gap that no forecast can see across is cut short, by whole seasons, so that a stray date costs no memory."""
    padding = layout.reach + WINDOW
    longest = padding + layout.horizon + 1
    steps = np.diff(layout.step.positions(index))
    steps = np.where(steps > longest, longest + (steps - longest) % layout.seasons[-1], steps)
    return padding + np.concatenate([[0], np.cumsum(steps)])


def _fill(target: Floats, season: int) -> Floats:
    """Go on from the last value as the series did a season earlier. Before the first value, repeat the first season."""
    values = pd.Series(target)
    phase = np.arange(len(target)) % season
    pattern = values.groupby(phase).ffill().shift(season)
    offset = (values - pattern).ffill()
    filled = values.fillna(pattern + offset).fillna(values.ffill()) if season > 1 else values.ffill()
    filled = filled.groupby(phase).bfill().bfill()
    return np.asarray(filled.clip(values.cummin().ffill(), values.cummax().ffill()), np.float64)


def _seconds(index: pd.DatetimeIndex, places: Ints, length: int, layout: Layout) -> Floats:
    """A place without a row counts back from the next row."""
    if index.tz is not None and layout.zone is not None:
        index = index.tz_convert(layout.zone)
    seconds = index.tz_localize(None).to_numpy().astype("datetime64[ms]").astype(np.float64) / 1000
    every = np.arange(length)
    following = np.searchsorted(places, every).clip(max=len(places) - 1)
    return seconds[following] - (places[following] - every) * layout.step.duration.total_seconds()
