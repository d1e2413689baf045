"""Turning a user's DataFrame into numbers in time order."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from thesis_ext.io.columns import find_column, listing
from thesis_ext.io.frames import frame_numbers, from_polars
from thesis_ext.io.options import TableOptions, as_list
from thesis_ext.io.repeated_times import drop_timeless, one_row_per_time
from thesis_ext.io.report import Report
from thesis_ext.io.step import Step, infer_step

Frame = pd.DataFrame | pd.Series
_LARGEST = 1e100  # Anything larger is as good as infinite: its square would overflow.


@dataclass(frozen=True)
class History:
    """A frame's numeric columns as float64, in time order, from the target's first value to its last."""

    target: pd.Series
    others: pd.DataFrame
    reading: Report  # What was merged, left out or read as missing.
    off_step: int = 0  # Values of the target that were dropped because they lie between its steps.

    @property
    def index(self) -> pd.DatetimeIndex:
        return pd.DatetimeIndex(self.target.index)

    @property
    def known(self) -> pd.DatetimeIndex:
        """The times at which the target has a value."""
        return self.index[self.target.notna().to_numpy()]

    def between(self, first: pd.Timestamp, last: pd.Timestamp) -> "History":
        """The rows from `first` to `last`, both included."""
        return replace(self, target=self.target.loc[first:last], others=self.others.loc[first:last])

    def as_time(self, time: pd.Timestamp | str) -> pd.Timestamp:
        """`time` on this history's clock. A time without a zone is read as local."""
        stamp, zone = pd.Timestamp(time), self.index.tz
        if stamp.tz is not None and zone is not None:
            return stamp.tz_convert(zone)
        return stamp.tz_localize(zone, ambiguous=True, nonexistent="shift_forward")


def read_history(frame: Frame, target: str, options: TableOptions, until: pd.Timestamp | None = None) -> History:
    """Read a frame by the rules for a file's series, with infinities as missing. `frame` is unchanged.

    Rows after `until` are not looked at.
    Raises ValueError if the frame has no times, no values of `target`, or several series in one column.
    """
    if isinstance(frame, pd.Series):
        frame = frame.to_frame(target if frame.name is None else frame.name)
    if not isinstance(frame := from_polars(frame), pd.DataFrame):
        raise TypeError(f"expected a DataFrame, got {type(frame).__name__}; read_series reads one from a file")
    frame, times = _without_times(frame)
    report = Report(time_columns=[str(times.name or "the index")])
    frame, times = drop_timeless(frame, np.asarray(times.isna()), report), times.dropna()
    if until is not None:
        frame, times = frame.loc[times <= until], times[times <= until]
    name = str(find_column(frame.columns, target))
    numbers = frame_numbers(frame, options | {"numeric": [name, *as_list(options.get("numeric"))]}, report, True)
    merged = one_row_per_time(numbers.where(numbers.abs() < _LARGEST), times, frame, None, report)
    history = History(merged[name], merged.drop(columns=name), report)
    if history.known.empty:
        raise ValueError(
            "; ".join([f"column {name!r} has no values that are numbers below {_LARGEST:g}", *report.warnings])
        )
    return _on_the_target_s_step(history.between(history.known[0], history.known[-1]))


def _without_times(frame: pd.DataFrame) -> tuple[pd.DataFrame, pd.DatetimeIndex]:
    if (times := _as_times(frame.index)) is not None:
        return frame, times
    found = {name: each for name, column in frame.items() if (each := _as_times(pd.Index(column))) is not None}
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
    if kind == "string" and len(text := values.dropna()) and text.str.match(r"\d{4}-\d\d").all():
        with suppress(ValueError):
            return pd.DatetimeIndex(pd.to_datetime(values, format="ISO8601"))
    return None


def _on_the_target_s_step(history: History) -> History:
    """Drop rows that lie between the target's steps. Their other columns count for the next row, where it has none."""
    if len(history.known) < 2:
        return history
    step, known = infer_step(history.known), history.target.notna().to_numpy()
    between = np.minimum(*_to_neighbours(step, history.index)) < 0.75
    extra = _off_step(step, history.known)
    between[known] = extra & (extra.mean() < 0.1)  # Many extra values mean uneven times, which a fit refuses.
    if not between.any():
        return history
    kept = history.index[~between]
    others = history.others.groupby(np.cumsum(~between) + between).last().iloc[: len(kept)].set_axis(kept)
    history = replace(history, target=history.target[~between], others=others, off_step=int(between[known].sum()))
    return history.between(history.known[0], history.known[-1])


def _off_step(step: Step, times: pd.DatetimeIndex) -> NDArray[np.bool_]:
    """Which times fall on a day off, or between two steps, or early after the last, as today's reading so far does."""
    working = np.array([day == "1" or step.unit != "working days" for day in step.weekdays])[times.day_of_week]
    before, after = _to_neighbours(step, times[working])
    extra = (before + after < 1.1) & (before != 1) & (after != 1)
    if step.unit == "months":
        extra[-1] = before[-1] < 0.75 or (times[-1].year, times[-1].month) == (times[-2].year, times[-2].month)
    else:
        extra[-1] = len(extra) > 1 and before[-1] < 0.95 and before[-2] == 1
    off = ~working
    off[working] = extra
    return np.asarray(off)


def _to_neighbours(step: Step, index: pd.DatetimeIndex) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    distances = step.distances(index)
    return np.append(np.inf, distances), np.append(distances, np.inf)
