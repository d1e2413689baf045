"""The step of a time axis: a fixed length, working days, or set days of the month."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Roll = Literal["forward", "backward"]

_DAY = pd.Timedelta(days=1)
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_UNITS = {"week": "7D", "day": "1D", "hour": "1h", "minute": "1min", "second": "1s", "millisecond": "1ms"}
_MONTH_DAYS = tuple(range(1, 32))
_MOSTLY = 0.8  # The share of rows that must follow a rule of the calendar. Holidays move the others.


@dataclass(frozen=True)
class Step:
    """The distance between rows. Its fields are plain values, so `Step(**dataclasses.asdict(step))` restores it.

    Steps of a day or more follow the local clock. Shorter ones follow elapsed time, unless they are `local`.
    """

    unit: Literal["nanoseconds", "days", "working days", "months"]
    size: int = 1
    weekdays: str = "1111100"  # Which of Monday to Sunday have rows: for working days, and for months that `roll`.
    days: tuple[int, ...] = ()  # For months: the days that have rows; 31 is the last. Each is a step.
    roll: Roll | None = None  # For months: the way in which `days` move to `weekdays`.
    local: bool = False  # For a fixed length: whether rows keep their times of day when the clocks change.

    def __post_init__(self) -> None:
        object.__setattr__(self, "days", tuple(self.days))  # JSON gives a list.

    @property
    def duration(self) -> pd.Timedelta:
        """The length of a step; on average, for working days and months."""
        if self.unit == "nanoseconds":
            return pd.Timedelta(self.size, "ns")
        days = {"days": 1, "working days": 7 / self.weekdays.count("1"), "months": 365.25 / 12}[self.unit]
        return pd.Timedelta(seconds=round(self.size * days * 86400 / max(len(self.days), 1)))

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
        if len(self.days) > 1 and len(index):
            dates = local.to_numpy().astype("M8[D]")
            months = np.unique(dates.astype("M8[M]")[:, None] + np.arange(-1, 2))
            slots = months.astype(np.int64)[:, None] * len(self.days) + np.arange(len(self.days))
            return np.diff(np.interp(dates.astype(float), self._dates(months).ravel().astype(float), slots.ravel()))
        times = local if self.unit != "nanoseconds" or self.local else index
        return np.asarray((times[1:] - times[:-1]) / self.duration)

    def after(self, last: pd.Timestamp, count: int) -> pd.DatetimeIndex:
        """The `count` times that follow `last`. Working days know of no holidays."""
        # Times in nanoseconds, which pandas 2 makes by default, end in 2262. NumPy's sums would wrap around to 1677.
        unit: Literal["us"] | None = None
        if last.year + count * (self.duration / pd.Timedelta(days=365)) >= 2261:
            last = last.as_unit(unit := "us")
        if self.unit == "nanoseconds" and not self.local:
            return pd.date_range(last, periods=count + 1, freq=self.duration, unit=unit)[1:]
        local, steps = last.tz_localize(None), self.size * np.arange(1, count + 1)
        if self.unit == "nanoseconds":
            times = pd.date_range(local, periods=count + 1, freq=self.duration, unit=unit)[1:]
        else:
            today = local.to_datetime64().astype("M8[D]")
            times = pd.DatetimeIndex(local.to_datetime64() + (self._dates_after(today, steps) - today))
        return times.tz_localize(last.tz, ambiguous=np.ones(count, bool), nonexistent="shift_forward")

    def _dates_after(self, today: np.datetime64, steps: NDArray[np.int64]) -> NDArray[np.datetime64]:
        if self.unit == "days":
            return today + steps
        if self.unit == "working days":
            return np.busday_offset(today, steps, "backward", self.weekdays)
        months = today.astype("M8[M]") + np.arange(-1, steps[-1] + 2)
        dates = self._dates(months).ravel()
        misses = np.abs(dates - today).astype(np.int64)
        if not self.days or misses.min() > 5:  # These rows do not follow the rule, so they keep their own day.
            return replace(self, days=(pd.Timestamp(today).day,), roll=None)._dates(months)[1 + steps, 0]
        return dates[misses.argmin() + steps]

    def _dates(self, months: NDArray[np.datetime64]) -> NDArray[np.datetime64]:
        """The dates that have rows, (months, days)."""
        starts, ends = months.astype("M8[D]")[:, None], (months + 1).astype("M8[D]")[:, None] - 1
        dates = np.minimum(starts + np.array(self.days, np.int64) - 1, ends)
        return np.busday_offset(dates, 0, self.roll, self.weekdays) if self.roll else dates

    def __str__(self) -> str:
        if self.unit == "working days":
            days = [name for name, used in zip(_WEEKDAYS, self.weekdays, strict=True) if used == "1"]
            return f"1 working day ({'Mon–Fri' if self.weekdays == '1111100' else ', '.join(days)})"
        if len(self.days) > 1:
            return "half a month" if len(self.days) == 2 else "a third of a month"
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
    if days > 7 and (step := _month_step(local) if days > 27 else _part_month_step(local, days)):
        return step
    if rest:
        # Only a change of the clocks shows which of them the rows follow.
        clocks = [each.to_numpy("M8[us]").astype(np.int64) for each in (local, index)]
        phases = [np.ptp(clock % max(usual // 1000, 1)) for clock in clocks]
        return Step("nanoseconds", usual, local=bool(phases[0] == 0 < phases[1]))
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
    if np.mean(months > 0) < 0.95 and not np.all(np.diff(local) > pd.Timedelta(days=25)):
        return None
    step, share = _calendar_rule(local, 1)
    spread = min(np.ptp(np.quantile(day, [0.05, 0.95])) for day in (local.day, local.days_in_month - local.day))
    if not months.any() or (spread > 5 and (share < _MOSTLY or len(set(np.diff(local))) == 1)):
        return None
    return replace(step, size=_usual(months[months > 0].astype(float)))


def _part_month_step(local: pd.DatetimeIndex, usual_days: int) -> Step | None:
    """Two or three set days of each month, if they fit the rows better than a fixed length does."""
    step, share = _calendar_rule(local, 2 if usual_days > 11 else 3)
    fixed = np.mean((local[1:] - local[:-1]).round("D").days % usual_days == 0)
    return step if share >= _MOSTLY and share > fixed else None


def _calendar_rule(local: pd.DatetimeIndex, count: int) -> tuple[Step, float]:
    """The `count` days of the month that most rows fall on, and the share that do.

    The last working day is day 31 rolled backward, and the third Friday is day 15 rolled forward to a Friday.
    """
    dates = np.unique(local.to_numpy().astype("M8[D]"))
    months = np.unique(dates.astype("M8[M]")[:, None] + np.arange(-1, 2))
    weekday = "".join(str(int(day == np.bincount(local.day_of_week).argmax())) for day in range(7))
    plain = Step("months", days=_MONTH_DAYS)
    rolled = [replace(plain, weekdays=days, roll=way) for days in (plain.weekdays, weekday) for way in get_args(Roll)]
    fits = []
    for rule in (plain, *rolled):
        hits = np.isin(rule._dates(months), dates).sum(axis=0) + np.eye(31)[30] / 2  # The last day wins a tie.
        days, total = [], 0
        for _ in range(count):
            days.append(int(hits.argmax()) + 1)
            total += int(hits.max())
            apart = np.abs(np.array(_MONTH_DAYS) - days[-1])
            hits[np.minimum(apart, 31 - apart) < 7] = -1
        fits.append((replace(rule, days=tuple(sorted(days))), total / len(dates)))
    return max(fits, key=lambda fit: fit[1])


def _working_day_step(local: pd.DatetimeIndex) -> Step | None:
    """Working days, if the same days of the week are nearly always skipped."""
    rows = np.bincount(local.day_of_week, minlength=7)
    used = rows > 0.05 * rows.max()
    weeks = (local[-1] - local[0]).days / 7
    weekend_only = used.tolist() == [True] * 5 + [False] * 2
    if used.all() or weeks < (1 if weekend_only else 3):
        return None
    return Step("working days", weekdays="".join(str(int(day)) for day in used))
