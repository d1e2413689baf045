"""Turning a user's DataFrame into numbers in time order."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from thesis_ext.io.columns import find_column, listing
from thesis_ext.io.step import Step, infer_step

from .codes import Codes

Frame = pd.DataFrame | pd.Series
_LARGEST = 1e100  # Anything larger is as good as infinite: its square would overflow.
_MOST_CONFLICTS = 0.25  # When a larger share of the times have differing values, the frame holds several series.


@dataclass(frozen=True)
class History:
    """A frame's numeric columns as float64, in time order, from the target's first value to its last."""

    target: pd.Series
    others: pd.DataFrame
    duplicates: int  # Rows merged into another with the same time.
    left_out: dict[str, str]  # Why each other column cannot be used.
    codes: dict[str, list[float]]  # The numbers that were read as missing, in each column that has any.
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


def read_history(frame: Frame, target: str, codes: Codes, until: pd.Timestamp | None = None) -> History:
    """Sort the rows, average those with the same time, and read infinities and codes as missing. `frame` is unchanged.

    Rows after `until` are not looked at.
    Raises ValueError if the frame has no times, no values of `target`, or several series in one column.
    """
    if isinstance(frame, pd.Series):
        frame = frame.to_frame(target if frame.name is None else frame.name)
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"expected a pandas DataFrame, got {type(frame).__name__}; read_series reads one from a file")
    frame = _on_time_axis(frame)
    frame = frame if until is None else frame.loc[frame.index <= until]
    name = str(find_column(frame.columns, target))
    numbers, left_out = _numeric_columns(frame)
    if name in left_out:
        raise ValueError(f"column {name!r} cannot be forecast: {left_out[name]}")
    numbers, found = codes.blank(numbers)
    merged = _merge_repeats(numbers, name)
    history = History(merged[name], merged.drop(columns=name), len(numbers) - len(merged), left_out, found)
    if history.known.empty:
        but = f"other than the missing code {found[name][0]:.10g}" if name in found else f"below {_LARGEST:g}"
        raise ValueError(f"column {name!r} has no values that are numbers {but}")
    return _on_the_target_s_step(history.between(history.known[0], history.known[-1]))


def _on_time_axis(frame: pd.DataFrame) -> pd.DataFrame:
    if (times := _as_times(frame.index)) is None:
        found = {name: each for name, column in frame.items() if (each := _as_times(pd.Index(column))) is not None}
        if len(found) != 1:
            problem = f"several columns of times ({listing(found)})" if found else "no times in its index or columns"
            raise ValueError(
                f"the frame has {problem}; give it a DatetimeIndex, as in "
                "frame.set_index(pd.to_datetime(frame['date'])), or read its file with read_series"
            )
        name, times = found.popitem()
        frame = frame.drop(columns=name)
    return frame.set_axis(times).loc[times.notna()]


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


def _numeric_columns(frame: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, str]]:
    names = pd.Index([str(name) for name in frame.columns])
    numbers, left_out = {}, {}
    for name, repeated, (_, column) in zip(names, names.duplicated(keep=False), frame.items(), strict=True):
        if repeated:
            left_out[name] = "several columns have this name"
        elif column.dtype.kind not in "biufO":
            left_out[name] = f"it holds {column.dtype}, not real numbers"
        else:
            try:
                values = pd.to_numeric(column).to_numpy(np.float64, na_value=np.nan)
            except (ValueError, TypeError):
                left_out[name] = "it holds text that is not a number"
            else:
                numbers[name] = np.where(np.abs(values) < _LARGEST, values, np.nan)
    return pd.DataFrame(numbers, index=frame.index), left_out


def _merge_repeats(numbers: pd.DataFrame, target: str) -> pd.DataFrame:
    if numbers.index.is_unique:
        return numbers.sort_index()
    groups = numbers.groupby(level=0)
    differing = groups[target].max() > groups[target].min()
    if differing.mean() > _MOST_CONFLICTS:
        raise ValueError(
            f"{differing.sum():,} times have several different values of {target!r}, such as {differing.idxmax()}; "
            "select one series, or combine the rows, as in frame.groupby(level=0).sum()"
        )
    return groups.mean()
