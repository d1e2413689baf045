"""A history on a regular grid of steps, scaled, with its holes filled from the past alone."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from thesis_ext.forecasting.arrays import Bools, Floats, Ints
from thesis_ext.forecasting.history import History
from thesis_ext.forecasting.layout import CYCLE_SECONDS, LEAST_ROWS, Layout, scale_series
from thesis_ext.forecasting.smoothing import Smoother
from thesis_ext.io.columns import find_column

_MOST_DEVIATIONS = 6.0  # Other columns are clipped here, so that one wild cell cannot move a forecast far.
_SPIKE = 6.0  # A spike lies this many times farther from its neighbours than nine values in ten do.


@dataclass(frozen=True)
class Grid:
    """Arrays with one place for each step, so that rows on both sides of a gap are never taken for neighbours.

    The series lie end to end. Padding lets any row look `layout.padding` steps back and `layout.horizon` steps ahead
    without meeting another series. An *origin* is the place of the last row that a forecast may read.
    """

    layout: Layout
    names: list[str]  # (series,)
    scaling: Floats  # (series, 2): the target's centre and scale
    series: Ints  # (steps,): the series that each place belongs to
    known: Ints  # The places where the target was given a value.
    times: pd.DatetimeIndex  # Of `known`.
    actual: Floats  # (steps,): the target as it was given; NaN where there is no value
    effect: Floats  # (steps,): what the inputs known ahead add to it
    target: Floats  # (steps,): what is left to forecast, without that effect, and with NaN for spikes
    smoother: Smoother  # Of `target` without holes.
    others: Floats  # (steps, columns): without holes
    stale: Bools  # (steps, columns): where `others` had no value
    seconds: Floats  # (steps,): local time since 1970

    @property
    def filled(self) -> Floats:
        return self.smoother.values

    @property
    def age(self) -> Ints:
        """How many steps each place lies after its series' first value."""
        return np.arange(len(self.series)) - self.smoother.first

    @cached_property
    def lasts(self) -> Ints:
        """The place of each series' last value."""
        return self.known[np.diff(self.series[self.known], append=-1) != 0]

    @cached_property
    def time(self) -> Ints:
        """Each place's steps from its series' last value, by which all series are split in time at once."""
        return np.arange(len(self.series)) - self.lasts[self.series]

    @cached_property
    def volatility(self) -> Floats:
        """How much the target has moved of late, in a step and in a season, as a multiple of what is usual."""
        layout, target = self.layout, pd.Series(self.target)
        window = max(3 * layout.seasons[0], 24)
        lags = (1, layout.changes[0]), (layout.fill_season, layout.seasonal_change)
        moves = pd.DataFrame({n: target.diff(lag).abs() / usual for n, (lag, usual) in enumerate(lags)})
        if not layout.series:
            return 0.2 + 0.8 * moves.fillna(1.0).rolling(window, min_periods=1).mean().to_numpy(np.float64).mean(axis=1)
        # A series' scale tells of its later rows, so here it is the moves so far that count as usual.
        move = moves.mean(axis=1)
        count = move.notna().groupby(self.series).cumsum()
        usual = move.fillna(0.0).groupby(self.series).cumsum() / count
        recent = move.rolling(window, min_periods=1).mean().fillna(usual)
        # The first few moves may be small by chance, and a series that has not moved yet may still do so.
        least = np.maximum((1.0 + count) ** -2, 0.01 * (usual == 0))
        return np.asarray(np.fmax(0.2 * usual + 0.8 * recent, least), np.float64)

    @cached_property
    def inputs(self) -> Floats:
        """The columns known ahead, (steps, columns). Where one has no value, it has its recent mean."""
        columns = [self.layout.columns.index(name) - 1 for name in self.layout.future]
        given = pd.DataFrame(np.where(self.stale[:, columns], np.nan, self.others[:, columns]))
        recent = given.rolling(28, min_periods=1).mean().where(given.notna()).groupby(self.series).ffill()
        return given.fillna(recent).fillna(0.0).to_numpy(np.float64)

    @cached_property
    def plain(self) -> "Grid":
        """This grid with the target as it was given, for the naive baselines."""
        return self._with(self.actual, np.zeros(len(self.actual)))

    def adjusted(self, effect: Floats) -> "Grid":
        """This grid with `effect` and then the spikes taken out of the target."""
        target = self.actual - effect
        return self._with(np.where(self.spikes(target), np.nan, target), effect)

    def until(self, time: int) -> "Grid":
        """This grid with no target to learn from or to score after `time`."""
        return replace(self, target=np.where(self.time <= time, self.target, np.nan))

    def targets(self, origins: Ints, leads: Ints) -> Floats:
        """The target at each lead after each origin, (origins, leads); NaN where there is no value."""
        return self.target[origins[:, None] + leads]

    def fourier_terms(self, places: Ints, cycle: str, harmonics: int) -> Floats:
        """Cosines and sines of the place in a calendar cycle: two columns for each harmonic that the step resolves."""
        length = CYCLE_SECONDS[cycle]
        count = min(harmonics, int(length / self.layout.step_seconds / 2 + 0.01))
        angles = np.outer(self.seconds[places] % length * (2 * np.pi / length), np.arange(1, count + 1))
        return np.hstack([np.cos(angles), np.sin(angles)])

    def spikes(self, target: Floats) -> Bools:
        """Values that are extreme, and far both from the latest ones and from those a season before.

        A third in a row is a change of level. Later values are read only in a series' first season or first 8 rows.
        """
        layout, values, age = self.layout, pd.Series(target), self.age
        if layout.format_1:
            return np.zeros(len(target), bool)
        latest = values.rolling(3, min_periods=1).median()
        neighbours = [latest.shift(1).where(age > 0, latest.shift(-3))]
        neighbours += [values.shift(season).where(age >= season) for season in layout.seasons if season > 1]
        neighbours += [values.shift(-season).where(age < season) for season in layout.seasons[:1] if season > 1]
        distance = pd.Series(np.fmin.reduce([(values - each).abs().to_numpy() for each in neighbours]))
        windows = [each.rolling(layout.padding, min_periods=LEAST_ROWS) for each in (distance, values)]
        limits = [
            windows[0].quantile(0.9, "lower"),
            windows[1].quantile(0.02, "higher"),
            windows[1].quantile(0.98, "lower"),
        ]
        usual, low, high = (
            pd.concat(limits, axis=1).where(pd.Series(age >= 0), axis=0).groupby(self.series).bfill().to_numpy().T
        )
        # A sparse count or an exact pattern hardly ever moves, so there the largest earlier value sets the scale.
        largest = (values - self.smoother.zero).abs().rolling(layout.padding, min_periods=1).max().shift(2)
        usual = np.where(usual > (least := 1e-6 * layout.changes[0]), usual, largest)
        odd = (distance.to_numpy() > _SPIKE * usual) & (usual > least) & ((target < low) | (target > high))
        return np.asarray(odd & ~(np.roll(odd, 1) & np.roll(odd, 2)))

    def _with(self, target: Floats, effect: Floats) -> "Grid":
        if np.array_equal(target, self.target, equal_nan=True):
            return replace(self, effect=effect)
        smoother = replace(self.smoother, values=_fill(target, self.series, self.layout.fill_season))
        return replace(self, target=target, effect=effect, smoother=smoother)


def build_grid(history: History, layout: Layout) -> Grid:
    """Place `history` on the layout's grid. Raises ValueError if a column of the layout is missing."""
    names = [history.table.columns[0], *(find_column(history.table.columns[1:], name) for name in layout.columns[1:])]
    history, places, sizes = _places(history, layout)
    series, scaling = np.repeat(np.arange(len(sizes)), sizes), np.array([[layout.centres[0], layout.scales[0]]])
    if layout.series:
        unseen = {} if layout.series.keys() >= set(history.names) else scale_series(history, layout.seasons[0])
        scaling = np.array([layout.series.get(name) or unseen[name] for name in history.names])
    values = np.full((len(series), len(names)), np.nan)
    values[places] = history.table[names].to_numpy()
    centre, scale = scaling[series].T
    target, others = (values[:, 0] - centre) / scale, (values[:, 1:] - layout.centres[1:]) / layout.scales[1:]
    held = pd.DataFrame(others).groupby(series).ffill().fillna(0.0).to_numpy(np.float64)
    first = places[np.diff(history.series, prepend=-1) > 0][series]
    return Grid(
        layout=layout,
        names=history.names,
        scaling=scaling,
        series=series,
        known=places[history.has_value],
        times=history.index[history.has_value],
        actual=target,
        effect=np.zeros(len(target)),
        target=target,
        smoother=Smoother(_fill(target, series, layout.fill_season), first, -centre / scale, layout.seasons[0]),
        others=held.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS),
        stale=np.isnan(others),
        seconds=_seconds(history, places, series, layout),
    )


def clock_seconds(times: pd.DatetimeIndex, layout: Layout) -> Floats:
    """Seconds since 1970 on the clock that the layout follows."""
    if times.tz is not None and layout.zone is not None:
        times = times.tz_convert(layout.zone)
    return times.tz_localize(None).to_numpy().astype("datetime64[ms]").astype(np.float64) / 1000


def _places(history: History, layout: Layout) -> tuple[History, Ints, Ints]:
    """The rows that have a place, their places, and how many places each series has.

    A gap that no forecast can see across is cut short, by whole seasons, so that it costs no memory.
    """
    distances = history.distances(layout.step)
    if layout.clock_shift:  # The hour that the clock skips is a gap, and the one that it repeats counts once.
        clock = pd.Series(clock_seconds(history.index, layout) / layout.step_seconds)
        new = ~(clock <= clock.groupby(history.series).cummax().groupby(history.series).shift()).to_numpy()
        history = history.take(new)
        distances = np.asarray(clock[new].groupby(history.series).diff().fillna(np.inf), np.float64)
    begins, longest = np.isinf(distances), layout.padding + layout.horizon + 1
    steps = np.where(begins, 0, np.rint(distances).clip(1, 2**53)).astype(np.int64)
    steps = np.where(steps > longest, longest + (steps - longest) % layout.seasons[-1], steps)
    ages = np.cumsum(steps) - np.cumsum(steps)[begins][history.series]
    ends = ages[history.has_value][np.cumsum(history.counts) - 1] + layout.horizon
    sizes = layout.padding + ends + 1
    kept = ages <= ends[history.series]
    return history.take(kept), (ages + (np.cumsum(sizes) - ends - 1)[history.series])[kept], sizes


def _fill(target: Floats, series: Ints, season: int) -> Floats:
    """Go on from the last value as the series did a season earlier. Before the first value, repeat the first season."""
    values, phase = pd.Series(target), series * season + np.arange(len(target)) % season
    filled = held = values.groupby(series).ffill()
    if season > 1:
        pattern = values.groupby(phase).ffill().shift(season)
        filled = values.fillna(pattern + (values - pattern).groupby(series).ffill()).fillna(held)
    filled = filled.groupby(phase).bfill().groupby(series).bfill()
    return np.asarray(filled.clip(held.groupby(series).cummin(), held.groupby(series).cummax()), np.float64)


def _seconds(history: History, places: Ints, series: Ints, layout: Layout) -> Floats:
    """A place without a row counts back from its series' next row, or on from its last."""
    every = np.arange(len(series))
    nearest = np.minimum(np.searchsorted(places, every), np.searchsorted(history.series, series, "right") - 1)
    return clock_seconds(history.index, layout)[nearest] - (places[nearest] - every) * layout.step_seconds
