"""The step of a time axis: a fixed length, working days, or calendar months."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_DAY = pd.Timedelta(days=1)
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_UNITS = {"week": "7D", "day": "1D", "hour": "1h", "minute": "1min", "second": "1s", "millisecond": "1ms"}


@dataclass(frozen=True)
class Step:
    """The distance between rows. Its fields are plain values, so `Step(**dataclasses.asdict(step))` restores it.

    Steps of a day or more follow the local clock, and shorter ones follow elapsed time.
    """

    unit: Literal["nanoseconds", "days", "working days", "months"]
    size: int = 1
    weekdays: str = "1111100"  # For working days: which of Monday to Sunday have rows.
    month_end: bool = False  # For months: whether rows fall on the last day.

    @property
    def duration(self) -> pd.Timedelta:
        """The length of a step; on average, for working days and months."""
        if self.unit == "nanoseconds":
            return pd.Timedelta(self.size, "ns")
        days = {"days": 1, "working days": 7 / self.weekdays.count("1"), "months": 365.25 / 12}[self.unit]
        return pd.Timedelta(seconds=round(self.size * days * 86400))

    def positions(self, index: pd.DatetimeIndex) -> NDArray[np.int64]:
        """Each time's place on a regular grid that starts at 0, for a sorted index without repeats.

        Places rise by at least one, and by more across a gap. Each distance is rounded by itself, so a clock that
        drifts or shifts does no harm.
        """
        steps = np.maximum(1, np.rint(self.distances(index))).astype(np.int64)
        return np.concatenate([[0], np.cumsum(steps)])[: len(index)]

    def distances(self, index: pd.DatetimeIndex) -> NDArray[np.float64]:
        """The distance from each time to the next, in steps."""
        local = index.tz_localize(None)
        if self.unit == "working days":
            days = local.to_numpy().astype("datetime64[D]")
            return np.busday_count(days[:-1], days[1:], weekmask=self.weekdays) / self.size
        times = local if self.unit != "nanoseconds" else index
        return np.asarray((times[1:] - times[:-1]) / self.duration)

    def after(self, last: pd.Timestamp, count: int) -> pd.DatetimeIndex:
        """The `count` times that follow `last`. Working days know of no holidays."""
        if self.unit == "nanoseconds":
            return pd.date_range(last, periods=count + 1, freq=self.duration)[1:]
        local = last.tz_localize(None)
        times = pd.DatetimeIndex([local + self._offset(self.size * lead) for lead in range(1, count + 1)])
        return times.tz_localize(last.tz, ambiguous=np.ones(count, bool), nonexistent="shift_forward")

    def _offset(self, count: int) -> pd.offsets.BaseOffset:
        if self.unit == "working days":
            return pd.offsets.CustomBusinessDay(count, weekmask=self.weekdays)
        if self.unit == "days":
            return pd.DateOffset(days=count)
        return pd.DateOffset(months=count, day=31) if self.month_end else pd.DateOffset(months=count)

    def __str__(self) -> str:
        if self.unit == "working days":
            days = [name for name, used in zip(_WEEKDAYS, self.weekdays, strict=True) if used == "1"]
            return f"1 working day ({'Mon–Fri' if self.weekdays == '1111100' else ', '.join(days)})"
        if self.unit == "months":
            count, name = (self.size // 12, "year") if self.size % 12 == 0 else (self.size, "month")
            return "1 quarter" if self.size == 3 else f"{count} {name}{'s' * (count != 1)}"
        for name, length in _UNITS.items():
            count, rest = divmod(self.duration, pd.Timedelta(length))
            if not rest:
                return f"{count} {name}{'s' * (count != 1)}"
        return f"{self.duration.total_seconds():g} seconds"


def infer_step(index: pd.DatetimeIndex) -> Step:
    """The usual step of `index`, in any order, despite gaps, repeats and a jittery clock.

    Raises ValueError if it has fewer than two different times.
    """
    index = index.dropna().unique().sort_values()
    if len(index) < 2:
        raise ValueError(f"finding the time step needs at least 2 different times, but there are {len(index)}")
    usual = _usual(np.asarray((index[1:] - index[:-1]) / pd.Timedelta(1, "ns")))
    days, rest = divmod(usual, _DAY.value)
    local = index.tz_localize(None)
    if days > 27 and (step := _month_step(local)):
        return step
    if rest:
        return Step("nanoseconds", usual)
    if days == 1 and (step := _working_day_step(local)):
        return step
    return Step("days", days)


def _usual(distances: NDArray[np.float64]) -> int:
    """The shortest distance that is common; if none is, the median as a round number."""
    values, counts = np.unique(distances, return_counts=True)
    median = float(np.quantile(distances, 0.5, method="lower"))
    jittery = np.mean((distances != median) & (np.abs(distances / median - 1) < 0.02)) > 0.25
    if counts.max() >= 0.25 * len(distances) and not jittery:
        return int(values[counts >= 0.5 * counts.max()][0])
    for length in _UNITS.values():
        unit = pd.Timedelta(length).value
        if abs(round(median / unit) * unit / median - 1) < 0.02:
            return round(median / unit) * unit
    return int(median)


def _month_step(local: pd.DatetimeIndex) -> Step | None:
    """Whole months, if the rows keep to one part of the month, as the first or last trading day does."""
    months = np.diff(local.year * 12 + local.month)
    to_end = np.asarray(local.days_in_month - local.day)
    if np.mean(months > 0) < 0.95 or min(np.ptp(np.quantile(day, [0.05, 0.95])) for day in (local.day, to_end)) > 5:
        return None
    month_end = np.median(to_end) < 4 and (local.day.nunique() > 1 or not to_end.any())
    return Step("months", _usual(months[months > 0].astype(float)), month_end=bool(month_end))


def _working_day_step(local: pd.DatetimeIndex) -> Step | None:
    """Working days, if the same days of the week are nearly always skipped."""
    rows = np.bincount(local.day_of_week, minlength=7)
    used = rows > 0.05 * rows.max()
    weeks = (local[-1] - local[0]).days / 7
    weekend_only = used.tolist() == [True] * 5 + [False] * 2
    if used.all() or weeks < (1 if weekend_only else 3):
        return None
    return Step("working days", weekdays="".join(str(int(day)) for day in used))
