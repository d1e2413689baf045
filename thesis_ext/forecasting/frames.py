"""Turning a user's DataFrame into numbers in time order."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from thesis_ext.io.columns import find_column, listing

Frame = pd.DataFrame | pd.Series
_MOST_CONFLICTS = 0.25  # When a larger share of the times have differing values, the frame holds several series.


@dataclass(frozen=True)
class History:
    """A frame's numeric columns as float64, in time order, from the target's first value to its last."""

    target: pd.Series
    others: pd.DataFrame
    duplicates: int  # Rows merged into another with the same time.
    left_out: dict[str, str]  # Why each other column cannot be used.

    @property
    def index(self) -> pd.DatetimeIndex:
        return pd.DatetimeIndex(self.target.index)

    @property
    def known(self) -> pd.DatetimeIndex:
        """The times at which the target has a value."""
        return self.index[self.target.notna().to_numpy()]

    def between(self, first: pd.Timestamp, last: pd.Timestamp) -> "History":
        """The rows from `first` to `last`, both included."""
        return History(self.target.loc[first:last], self.others.loc[first:last], self.duplicates, self.left_out)

    def as_time(self, time: pd.Timestamp | str) -> pd.Timestamp:
        """`time` on this history's clock. A time without a zone is read as local."""
        stamp, zone = pd.Timestamp(time), self.index.tz
        if stamp.tz is not None and zone is not None:
            return stamp.tz_convert(zone)
        return stamp.tz_localize(zone, ambiguous=True, nonexistent="shift_forward")


def read_history(frame: Frame, target: str) -> History:
    """Sort the rows, average those with the same time, and read infinities as missing. `frame` is not changed.

    Raises ValueError if the frame has no times, no values of `target`, or several series in one column.
    """
    if isinstance(frame, pd.Series):
        frame = frame.to_frame(target if frame.name is None else frame.name)
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"expected a pandas DataFrame, got {type(frame).__name__}; read_series reads one from a file")
    frame = _on_time_axis(frame)
    name = str(find_column(frame.columns, target))
    numbers, left_out = _numeric_columns(frame)
    if name in left_out:
        raise ValueError(f"column {name!r} cannot be forecast: {left_out[name]}")
    merged = _merge_repeats(numbers, name)
    history = History(merged[name], merged.drop(columns=name), len(numbers) - len(merged), left_out)
    if history.known.empty:
        raise ValueError(f"column {name!r} has no values")
    return history.between(history.known[0], history.known[-1])


def _on_time_axis(frame: pd.DataFrame) -> pd.DataFrame:
    if not _holds_times(frame.index):
        columns = [name for name, column in frame.items() if _holds_times(pd.Index(column))]
        if len(columns) != 1:
            found = f"several columns of times ({listing(columns)})" if columns else "no times in its index or columns"
            raise ValueError(
                f"the frame has {found}; give it a DatetimeIndex, as in "
                "frame.set_index(pd.to_datetime(frame['date'])), or read its file with read_series"
            )
        frame = frame.set_index(columns[0])
    index = frame.index
    times = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else pd.DatetimeIndex(index)
    return frame.set_axis(times).loc[times.notna()]


def _holds_times(values: pd.Index) -> bool:
    return pd.api.types.infer_dtype(values, skipna=True) in ("datetime64", "datetime", "date", "period")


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
            except (ValueError, TypeError) as error:
                left_out[name] = f"it holds text ({error})"
            else:
                numbers[name] = np.where(np.isfinite(values), values, np.nan)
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
