"""Turning a user's DataFrame into numbers, in order of series and time."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import pandas as pd

from thesis_ext.forecasting.arrays import Bools, Floats, Ints, last_of_series
from thesis_ext.io.columns import find_column, find_columns, fold, listing
from thesis_ext.io.frames import frame_numbers, from_polars
from thesis_ext.io.options import TableOptions, as_list
from thesis_ext.io.repeated_times import drop_timeless, one_row_per_time
from thesis_ext.io.report import Report
from thesis_ext.io.step import Step, infer_step

Frame = pd.DataFrame | pd.Series
_LARGEST = 1e100  # Anything larger is as good as infinite: its square would overflow.
_YEAR = 360 * 86400  # Seconds, with some slack.
_LONG_GAP = 8  # Steps.
_BATCH_STEPS = 250_000


@dataclass(frozen=True)
class History:
    """The rows of one or more series. Each begins with a value of the target, and may go on past its last."""

    table: pd.DataFrame  # float64 on a DatetimeIndex, the target first
    series: Ints  # (rows,): each row's series, from 0 and rising
    keys: pd.DataFrame  # A row for each series. A lone series has no key columns.
    reading: Report  # What was merged, left out or read as missing.
    off_step: int = 0  # Values of the target that were dropped because they lie between its steps.

    @property
    def target(self) -> pd.Series:
        return self.table.iloc[:, 0]

    @property
    def index(self) -> pd.DatetimeIndex:
        return pd.DatetimeIndex(self.table.index)

    @property
    def keyed(self) -> bool:
        """Whether these are the series of a long table, however few."""
        return bool(len(self.keys.columns))

    @cached_property
    def names(self) -> list[str]:
        """Each series' keys as text, by which a model knows it."""
        return _names(self.keys)

    @cached_property
    def has_value(self) -> Bools:
        return self.target.notna().to_numpy()

    @cached_property
    def counts(self) -> Ints:
        """How many values of the target each series has."""
        return np.bincount(self.series[self.has_value], minlength=len(self.keys))

    @cached_property
    def remaining(self) -> Ints:
        """How many values of the target follow each row in its series."""
        return np.cumsum(self.counts)[self.series] - np.cumsum(self.has_value)

    @property
    def ahead(self) -> Bools:
        """The rows that follow their series' last value."""
        return (self.remaining == 0) & ~self.has_value

    @property
    def known(self) -> pd.DatetimeIndex:
        """The times of the target's values in the longest series."""
        return self.index[self.has_value & (self.series == self.counts.argmax())]

    def times_before_end(self, values: Ints | int = 0) -> pd.DatetimeIndex:
        """For each series, the time of the value that so many `values` follow."""
        return self.index[self.has_value][np.cumsum(self.counts) - 1 - values]

    def take(self, rows: Bools) -> "History":
        """These rows, without those that come before their series' first value."""
        begun = pd.Series(rows & self.has_value).groupby(self.series).cummax().to_numpy()
        kept, series = np.unique(self.series[rows & begun], return_inverse=True)
        return replace(self, table=self.table[rows & begun], series=series, keys=self.keys.iloc[kept])

    def batches(self, padding: int) -> Iterator["History"]:
        """Whole series, as many at a time as make a grid of bounded size."""
        sizes = np.bincount(self.series) + padding
        batch = (np.cumsum(sizes) - sizes) // _BATCH_STEPS
        edges = np.append(np.flatnonzero(np.diff(batch, prepend=-1)), len(sizes))
        for first, stop in pairwise(edges):
            rows = slice(*np.searchsorted(self.series, [first, stop]))
            yield replace(
                self, table=self.table.iloc[rows], series=self.series[rows] - first, keys=self.keys.iloc[first:stop]
            )

    def distances(self, step: Step) -> Floats:
        """How many steps each row lies after the one before; infinite for a series' first."""
        return np.where(np.diff(self.series, prepend=-1), np.inf, np.append(0, step.distances(self.index)))

    def leads(self, step: Step) -> Floats:
        """How many steps each row lies after its series' last value; zero up to that."""
        steps = pd.Series(np.where(self.ahead, self.distances(step), 0.0))
        return np.asarray(steps.groupby(self.series).cumsum(), np.float64)

    def as_time(self, time: pd.Timestamp | str) -> pd.Timestamp:
        """`time` on this history's clock. A time without a zone is read as local."""
        stamp, zone = pd.Timestamp(time), self.index.tz
        if stamp.tz is not None and zone is not None:
            return stamp.tz_convert(zone)
        return stamp.tz_localize(zone, ambiguous=True, nonexistent="shift_forward")

    def labels(self, series: Ints, times: pd.DatetimeIndex) -> pd.Index:
        """An index for the user: the times, after the keys of their `series` if there are any."""
        keys = [column.iloc[series] for _, column in self.keys.items()]
        return (
            pd.MultiIndex.from_arrays([*keys, times.rename(self.index.name)]) if keys else times.rename(self.index.name)
        )


def read_history(
    frame: Frame, target: str, keys: Sequence[str], options: TableOptions, until: pd.Series | None = None
) -> History:
    """Read a frame by the rules for a file's series, with infinities as missing. `frame` is unchanged.

    `until` holds a time for each series' name, and later rows are not looked at.
    Raises ValueError if the frame has no times, no values of `target`, or several series that `keys` do not tell apart.
    """
    if isinstance(frame, pd.Series):
        frame = frame.to_frame(target if frame.name is None else frame.name)
    if not isinstance(frame := from_polars(frame), pd.DataFrame):
        raise TypeError(f"expected a DataFrame, got {type(frame).__name__}; read_series reads one from a file")
    if frame.index.nlevels > 1 or fold(frame.index.name) in map(fold, keys):
        frame = frame.reset_index([n for n, name in enumerate(frame.index.names) if name not in frame.columns])
    columns = find_columns(frame.columns, keys)
    frame, times = _without_times(frame, columns)
    report = Report(time_columns=[str(times.name or "the index")])
    frame, times = drop_timeless(frame, np.asarray(times.isna()), report), times.dropna()
    if until is not None:
        early = times <= pd.DatetimeIndex(until.reindex(_names(frame[columns])))
        frame, times = frame.loc[early], times[early]
    measured = frame.drop(columns=columns)
    name = str(find_column(measured.columns, target))
    numbers = frame_numbers(measured, options | {"numeric": [name, *as_list(options.get("numeric"))]}, report, True)
    merged = one_row_per_time(numbers.where(numbers.abs() < _LARGEST), times, frame, None, report, columns)
    if merged[name].isna().all():
        raise ValueError(
            "; ".join([f"column {name!r} has no values that are numbers below {_LARGEST:g}", *report.warnings])
        )
    table = merged[[name, *merged.columns.drop(name)]].set_axis(merged.index.get_level_values(-1))
    series, labels = np.zeros(len(table), np.int64), pd.DataFrame(index=[0])
    if isinstance(merged.index, pd.MultiIndex):
        owners = merged.index.droplevel(-1)
        series, labels = np.cumsum(~owners.duplicated()) - 1, owners.unique().to_frame(index=False)
    history = History(table, series, labels, report)
    if empty := [each for each, count in zip(history.names, history.counts, strict=True) if not count]:
        report.warnings.append(f"these series have no values of {name!r}, and were left out: {listing(empty)}")
    if len(history.known) < 2:
        return history.take(series >= 0)
    return _on_the_target_s_step(_without_mistyped_times(history))


def _names(keys: pd.DataFrame) -> list[str]:
    columns = [map(str, column.tolist()) for _, column in keys.items()]
    return [" / ".join(parts) for parts in zip(*columns, strict=True)] if columns else [""] * len(keys)


def _without_times(frame: pd.DataFrame, keys: Sequence[object]) -> tuple[pd.DataFrame, pd.DatetimeIndex]:
    if (times := _as_times(frame.index)) is not None:
        return frame, times
    found = {
        name: each
        for name, column in frame.items()
        if name not in keys and (each := _as_times(pd.Index(column))) is not None
    }
    if len(found) != 1:
        problem = f"several columns of times ({listing(found)})" if found else "no times in its index or columns"
        raise ValueError(
            f"the frame has {problem}; give it a DatetimeIndex, as in "
            "frame.set_index(pd.to_datetime(frame['date'])), or read its file with read_series"
        )
    name, times = found.popitem()
    return frame.drop(columns=name), times


def _as_times(values: pd.Index) -> pd.DatetimeIndex | None:
    """Of text, only ISO dates count: other spellings can be read in more than one way."""
    kind = pd.api.types.infer_dtype(values, skipna=True)
    if isinstance(values, pd.PeriodIndex):
        return values.to_timestamp()
    if kind in ("datetime64", "datetime", "date"):
        return pd.DatetimeIndex(values)
    if kind == "string" and len(text := values.dropna().unique()) and text.str.match(r"\d{4}-\d\d").all():
        with suppress(ValueError):
            return pd.DatetimeIndex(pd.to_datetime(values, format="ISO8601"))
    return None


def _without_mistyped_times(history: History) -> History:
    for find in (_outlying_times, _in_a_later_year):
        if (mistyped := find(history)).any():
            times = listing(map(str, history.index[mistyped].unique().sort_values()))
            history.reading.warnings.append(
                f"rows far from all others in time were taken for mistyped, and left out: {times}"
            )
        history = history.take(~mistyped)
    return history


def _outlying_times(history: History) -> Bools:
    """Rows far beyond all the series, at either end. The farther from the rest, the more of them there may be."""
    times = history.index[history.has_value].unique().sort_values()
    seconds, stray = times.to_numpy("M8[us]").astype(np.float64) / 1e6, np.zeros(len(times), bool)
    for flags, values in ((stray, seconds), (stray[::-1], -seconds[::-1])):
        gaps, spans, beyond = (
            np.diff(values),
            values[:-1] - values[len(values) // 10],
            np.arange(len(values) - 1, 0, -1),
        )
        far = np.where(beyond <= 3, np.minimum(spans, _YEAR), np.maximum(spans, 5 * _YEAR))
        breaks = (gaps > np.maximum(far, 24 * np.median(gaps))) & (beyond <= len(values) / 8)
        flags[1:] |= np.maximum.accumulate(breaks)
    return history.index.isin(times[stray])


def _in_a_later_year(history: History) -> Bools:
    """A series' last rows, if they follow a long gap and are exactly those that one of its few other gaps lacks."""
    known, mistyped = history.take(history.has_value), np.zeros(len(history.series), bool)
    missing = np.rint(known.distances(infer_step(history.known))) - 1
    gaps = np.flatnonzero(np.isfinite(missing) & (missing > 0))
    series = known.series[gaps]
    lasts = gaps[last_of_series(series)]
    few = np.bincount(series)[series] <= np.maximum(known.counts[series] // 20, 3)
    suspect = few & (gaps < lasts) & (missing[lasts] >= _LONG_GAP) & (missing[gaps] == known.remaining[lasts] + 1)
    times = known.index.tz_localize(None)
    for gap, last in zip(gaps[suspect], lasts[suspect], strict=True):
        before, after = times[gap - 1], times[gap]
        if any(before < times[last] + pd.DateOffset(year=each.year) < after for each in (before, after)):
            rows = (history.series == known.series[last]) & (history.index >= known.index[last])
            mistyped |= rows & history.has_value
    return mistyped


def _on_the_target_s_step(history: History) -> History:
    """Drop rows that lie between the target's steps. Their other columns count for the next row, where it has none."""
    step, known = infer_step(history.known), history.has_value
    between = np.minimum(*_to_neighbours(step, history)) < 0.75
    extra = _off_step(step, history.take(known))
    between[known] = extra & (extra.mean() < 0.1)  # Many extra values mean uneven times, which a fit refuses.
    leads = history.leads(step)
    between &= ~history.ahead | (np.abs(leads - np.rint(leads)) > 0.01)
    if not between.any():
        return history
    following = pd.Series(np.where(between, np.nan, np.arange(len(between)))).groupby(history.series).bfill()
    values = history.table.to_numpy(copy=True)
    values[~between, 1:] = history.table.iloc[:, 1:].groupby(following.to_numpy()).last().to_numpy()
    table = pd.DataFrame(values, history.index, history.table.columns)
    return replace(history, table=table, off_step=int(between[known].sum())).take(~between)


def _off_step(step: Step, known: History) -> Bools:
    """Which values fall on a day off, or between two steps, or early after the last, as today's reading so far does."""
    working = np.array([day == "1" or step.unit != "working days" for day in step.weekdays])[known.index.day_of_week]
    known = replace(known, table=known.table[working], series=known.series[working])
    before, after = _to_neighbours(step, known)
    if step.unit == "months":
        same_month = np.diff(known.index.year * 12 + known.index.month, prepend=0) == 0
        early = (before < 0.75) | (same_month & np.isfinite(before) & (len(step.days) == 1 and not step.roll))
    else:
        early = (before < 0.95) & (np.roll(before, 1) == 1)
    off = ~working
    off[working] = np.where(np.isinf(after), early, (before + after < 1.1) & (before != 1) & (after != 1))
    return np.asarray(off)


def _to_neighbours(step: Step, history: History) -> tuple[Floats, Floats]:
    before = history.distances(step)
    return before, np.roll(before, -1)
