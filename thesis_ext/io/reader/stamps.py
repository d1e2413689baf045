"""Dates and times as people write them.

A stamp is split into its date and its clock. A column has few distinct ones of either, so each is read once.
"""

import datetime as dt
import re
import warnings
from contextlib import suppress
from functools import lru_cache
from typing import get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from thesis_ext.io.options import DateOrder, option
from thesis_ext.io.reader.numbers import Texts

_MONTHS = (
    "january januar jänner janvier enero gennaio janeiro januari",
    "february februar février fevrier febrero febbraio fevereiro februari",
    "march märz mrz mars marzo março maart mrt",
    "april avril abril aprile",
    "may mai mayo maggio maio mei",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august août aout agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember décembre decembre diciembre dicembre dezembro",
)
# Hours from UTC, for zones that are named in pairs, for winter and summer.
_ZONES = {"z": 0, "utc": 0, "gmt": 0, "bst": 1, "wet": 0, "west": 1, "cet": 1, "cest": 2, "mez": 1, "mesz": 2}
_ZONES |= {"eet": 2, "eest": 3, "aest": 10, "aedt": 11, "nzst": 12, "nzdt": 13}
_ZONES |= {"est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
_ORDER_NAMES = {"dmy": "day-first", "mdy": "month-first", "ymd": "year-first"}
_STAMP = re.compile(
    r"(\d{4}-\d\d-\d\d(?=[T _]|$)|\d{8}(?=[T :_]|(?:\d\d)*$)"
    r"|\D*\d.*?(?=(?:[T\s,_]+(?:at )?|(?<=\d{4}):)\d\d?(?:[:.h]\d\d|\s*[ap]\.?m))|.*)"
    r"[T\s,_:]*(?:at )?(.*)",
    re.IGNORECASE | re.DOTALL,
)
_CLOCK = re.compile(
    r"(?P<hour>\d\d?)(?:[:.h]?(?P<minute>\d\d)(?:[:.]?(?P<second>\d\d)(?:[.,:](?P<fraction>\d{1,9}))?)?)?"
    r"\s*(?:(?P<half>[ap])\.?m\.?|uhr|h)?"
    r"(?:\s+(?:-|–|to)\s+.*\d:\d\d.*?)?"  # A period is known by its start.
    r"\s*(?P<zone>z|[a-z]{3,4})?\s*(?:(?P<sign>[-+])(?P<hours>\d\d?):?(?P<minutes>\d\d)?(?:\s[a-z]{3,4})?)?"
    r"\s*(?:\(.*\)|\[.*\])?"
)
_FILLER = re.compile(
    r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\b|^[^\W\d]+[.,]* (?=\d+([-/.])\d+\1\d+$)"  # The day of the week.
    r"|(?<=\d)(?:st|nd|rd|th)\b|\b(?:of|de)\b|[年月日]"
)
_DATE_FIELDS = re.compile(
    r"\d+ ?([-/._]) ?\d+(?: ?\1 ?\d+\.?)?|\d{4} +\d+ +\d+|\d+ \d+ \d{4}|(?=.*[^\W\d_])\w[\w\s,./'-]*"
)
_SECOND = 10**9
_DAY = 86400 * _SECOND


class StampError(ValueError):
    """A cell that cannot be read as a time. `row` is its place in the column."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


def split_stamp(cell: str) -> tuple[str, str]:
    """The date and the clock, which may be empty."""
    cell = cell.strip()
    if cell[:1].isalpha():  # Unix puts the year last: Thu Mar 11 20:00:00 2021.
        cell = re.sub(r"( \d\d:\d\d:\d\d(?: [A-Z]+)?)( \d{4})$", r"\2\1", cell)
    match = _STAMP.match(cell)
    assert match
    return match[1], match[2]


def is_stamp(cell: str) -> bool:
    """Whether the cell can be read as a date, with or without a clock."""
    if len(cell) > 80:
        return False
    date, clock = split_stamp(cell)
    return any(_read_date(date, order) for order in get_args(DateOrder)) and _read_clock(clock) is not None


def is_clock(cell: str) -> bool:
    """Whether the cell is a time of day, and not just a number."""
    marked = len(cell) <= 80 and re.search(r"\d:\d\d|\d\.\d\d\.\d\d|\dh\d\d|\d\s*[ap]\.?m", cell, re.IGNORECASE)
    return bool(marked) and _read_clock(cell.strip()) is not None


def read_stamps(cells: Texts, order: DateOrder | None, notes: list[str]) -> pd.DatetimeIndex:
    """Read a column of stamps; see docs/reading-tables.md. Raises StampError for a bad or ambiguous one."""
    if re.match(r"\d{4}-\d\d-\d\d[T ]\d\d:", cells[0]):
        # pandas reads ISO times that have one offset or none. The rest, and every error, take the longer way.
        with suppress(ValueError), warnings.catch_warnings(action="ignore", category=FutureWarning):
            if (
                isinstance(index := pd.to_datetime(list(cells), format="ISO8601"), pd.DatetimeIndex)
                and not index.hasnans
            ):
                return index.as_unit("us")
    parts = [split_stamp(cell) for cell in cells]
    date_of, dates = pd.factorize(np.array([part[0] for part in parts], dtype=object))
    clock_of, clocks = pd.factorize(np.array([part[1] for part in parts], dtype=object))
    days = _read_dates(list(dates), date_of, order, notes)
    read = [_read_clock(clock) for clock in clocks]
    if None in read:
        raise StampError(np.argmax(clock_of == read.index(None)).item(), "has a time of day that cannot be read")
    elapsed, offsets = np.array(read, dtype=float).T
    if np.ptp(offsets) == 0 and offsets[0] and not any(re.search(r"[-+]\d", clock) for clock in clocks):
        offsets[:] = np.nan  # A name such as CST, with no partner, means different zones in different countries.
    local = pd.DatetimeIndex(days[date_of].astype("datetime64[us]") + (elapsed // 1000).astype("m8[us]")[clock_of])
    return _with_offsets(local, offsets[clock_of], notes)


def _with_offsets(local: pd.DatetimeIndex, minutes: NDArray[np.float64], notes: list[str]) -> pd.DatetimeIndex:
    absent = np.isnan(minutes)
    if absent.all():
        return local
    if absent.any():
        row = np.argmax(absent != absent[0]).item()
        raise StampError(row, f"has {'no' if absent[row] else 'a'} time zone, unlike the rows above")
    if np.ptp(minutes) == 0:
        return local.tz_localize(dt.timezone(dt.timedelta(minutes=minutes[0])))
    if (local - local.normalize()).nunique() == 1 and local.nunique() > 1:
        notes.append("the UTC offset changes while the time of day does not, so local times were kept")
        return local
    notes.append("the UTC offset changes, so times were converted to UTC")
    return (local - pd.to_timedelta(minutes, unit="min")).tz_localize("UTC")


def _read_dates(
    dates: list[str], date_of: NDArray[np.intp], order: DateOrder | None, notes: list[str]
) -> NDArray[np.datetime64]:
    """Read distinct dates in the one order of day, month and year that fits them all."""
    orders = [order] if order else get_args(DateOrder)
    readings = {name: np.array([_read_date(date, name) for date in dates], dtype="datetime64[D]") for name in orders}
    # 31/01/20 could be 20 January 2031. That order is rare, so it is dropped if another gives tidier, past dates.
    rivals = [days for name, days in readings.items() if name != "ymd" and np.isnat(days).mean() < 0.2]
    rivals = [days for days in rivals if (days <= np.datetime64("today")).any()]
    if rivals and not order and _disorder(readings["ymd"]) > min(map(_disorder, rivals)):
        del readings["ymd"]
    fits = {name: days for name, days in readings.items() if not np.isnat(days).any()}
    if not fits:
        best = min(readings, key=lambda name: np.isnat(readings[name]).sum())
        bad = np.isnat(readings[best]).argmax()
        misfit = f"is not {_ORDER_NAMES[best]}, as {'date_order (--date-order) says' if order else 'other rows are'}"
        unknown = "is not a date; correct it or, for an unusual spelling, pass time_format= (--time-format)"
        raise StampError(np.argmax(date_of == bad).item(), misfit if is_stamp(dates[bad]) else unknown)
    monthly = {name: days for name, days in fits.items() if _is_monthly(days)}
    if len(monthly) == 1 < len(fits):
        fits = monthly
        notes.append("every date fits more than one order, but only one gives a row every month or quarter")
    (name, days), *others = fits.items()
    for other, rival in others:
        if (rival != days).any():
            first = (rival != days).argmax()
            raise StampError(
                np.argmax(date_of == first).item(),
                f"could be {days[first].item():%d %B %Y} or {rival[first].item():%d %B %Y}, and every date fits both "
                f"({_ORDER_NAMES[name]} and {_ORDER_NAMES[other]}); "
                f"pass {option('date_order', name)} or {option('date_order', other)}",
            )
    if not others and not order:
        notes.append(f"dates are {_ORDER_NAMES[name]}")
    if not re.search(r"\d{4}", dates[0]):
        _check_short_years(dates, days)
        notes.append(f"two-digit years were read as {days.min().item().year} to {days.max().item().year}")
    return days


def _disorder(days: NDArray[np.datetime64]) -> tuple[bool, float]:
    """Whether the dates are out of order, and the days they span."""
    numbers = days[~np.isnat(days)].astype(np.int64)
    return not is_in_order(numbers), float(np.ptp(numbers)) if len(numbers) else 0.0


def is_in_order(values: ArrayLike) -> bool:
    """Whether the values never fall, or never rise."""
    steps = np.diff(values)
    return bool((steps >= 0).all() or (steps <= 0).all())


def _is_monthly(days: NDArray[np.datetime64]) -> bool:
    """Whether the dates keep one day of the month, for more than a year, and nearly always 1 to 6 months apart.

    Read the other way round, such dates are a few days of one month of each year, which nobody records.
    """
    months = days.astype("datetime64[M]")
    steps = np.diff(np.sort(months)).astype(np.int64)
    return len(set(days - months)) == 1 and steps.sum() >= 12 and len(steps) >= 4 and bool(np.mean(steps <= 6) >= 0.9)


def _check_short_years(dates: list[str], days: NDArray[np.datetime64]) -> None:
    """Refuse Jan-01, Jan-02, ...: the number is a day, though Jan-20, Feb-20, ... would make it a year."""
    numbers = [int(number) for date in dates for number in re.findall(r"\d+", date)]
    if len(numbers) == len(dates) > 1 and max(numbers) <= 31:
        years = days.astype("datetime64[Y]")
        if np.mean(years[1:] != years[:-1]) > 0.6 or set(numbers) == {1}:
            raise StampError(0, "seems to have no year; write the dates in full")


@lru_cache(maxsize=256)
def month_number(word: str) -> int | None:
    """The month that a name or abbreviation means, in the main languages of western Europe."""
    word = word.casefold().strip(". ")
    months = [n for n, names in enumerate(_MONTHS, 1) if any(name.startswith(word) for name in names.split())]
    return months[0] if len(word) >= 3 and len(months) == 1 else None


def _read_date(text: str, order: str) -> dt.date | None:
    """The date, or the first day of the period. `order` settles only what the spelling leaves open."""
    text = _FILLER.sub(" ", text.lower()).strip(" .,'")
    with suppress(ValueError, OverflowError):
        if match := re.fullmatch(r"(\d{4})[-/\s]?[qt]([1-4])|[qt]([1-4])[-/\s]?'?(\d{4}|\d\d)", text):
            return dt.date(_year(match[1] or match[4]), 3 * int(match[2] or match[3]) - 2, 1)
        if match := re.fullmatch(r"(\d{4})[-\s]?w(\d\d?)(?:-([1-7]))?", text):
            return dt.date.fromisocalendar(int(match[1]), int(match[2]), int(match[3] or 1))
        if match := re.fullmatch(r"(\d{4})-(\d{3})", text):
            return dt.datetime.strptime(text, "%Y-%j").date()
        if match := re.fullmatch(r"((?:1[6-9]|2[01])\d\d)(?:[-\s]?m?(\d\d)(\d\d)?|m(\d))?", text):
            return dt.date(int(match[1]), int(match[2] or match[4] or 1), int(match[3] or 1))
        if _DATE_FIELDS.fullmatch(text):
            return _from_fields(re.findall(r"\d+|[^\W\d_]+", text), order)
    return None


def _from_fields(fields: list[str], order: str) -> dt.date | None:
    words = [field for field in fields if not field.isdigit()]
    numbers = [field for field in fields if field.isdigit()]
    if len(fields) not in (2, 3) or len(words) > 1:
        return None
    year_first = bool(numbers) and len(numbers[0]) == 4
    if words:
        month = month_number(words[0]) or 0
        if len(numbers) == 1:
            return dt.date(_year(numbers[0]), month, 1)
        short_year_first = order == "ymd" and fields[1] == words[0] and len(numbers[1]) < 4
        day, year = numbers[::-1] if year_first or short_year_first else numbers
        return dt.date(_year(year), month, int(day))
    if len(numbers) == 2:
        year, number = numbers if year_first else numbers[::-1]
        return dt.date(_year(year), int(number), 1) if len(year) == 4 and len(number) <= 2 else None
    value = dict(zip("ymd" if year_first else order, numbers, strict=True))
    return dt.date(_year(value["y"]), int(value["m"]), int(value["d"]))


def _year(digits: str) -> int:
    """A year in full. Two digits mean the latest such year that is at most ten years ahead."""
    if len(digits) == 4 and digits[0] in "12":
        return int(digits)
    if len(digits) != 2:
        raise ValueError(f"{digits} is not a year")
    latest = dt.date.today().year + 10
    return latest - (latest - int(digits)) % 100


def _read_clock(text: str) -> tuple[int, float] | None:
    """Nanoseconds since midnight, and the offset from UTC in minutes or NaN."""
    match = _CLOCK.fullmatch(text.lower() or "0")
    if not match:
        return None
    hour, minute, second = (int(value or 0) for value in match.group("hour", "minute", "second"))
    if match["half"] and hour <= 12:
        hour = hour % 12 + 12 * (match["half"] == "p")
    elapsed = (hour * 3600 + minute * 60 + second) * _SECOND + int((match["fraction"] or "").ljust(9, "0"))
    if minute > 59 or second > 60 or elapsed > _DAY or int(match["hours"] or 0) > 14:
        return None
    if match["sign"]:
        return elapsed, int(f"{match['sign']}1") * (60 * int(match["hours"]) + int(match["minutes"] or 0))
    return elapsed, 60 * _ZONES.get(match["zone"], np.nan)
