"""Dates and times as people write them.

Arrow reads ISO 8601. Any other stamp is split into its date and its clock, and each distinct one of those is read once.
"""

import datetime as dt
import re
from contextlib import suppress
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray
from pyarrow import compute

from thesis_ext.io.options import DateOrder, option
from thesis_ext.io.reader.numbers import as_arrow, shapes_of
from thesis_ext.io.report import cell_error

Days = NDArray[np.datetime64]
_MONTHS = """january jänner janvier enero gennaio janeiro januari, february février fevrier febrero febbraio fevereiro
februari, march märz mrz mars marzo março maart mrt, april avril abril aprile, may mai mayo maggio maio mei, june juni
juin junio giugno junho, july juli juillet julio luglio julho, août aout agosto augustus, september septembre septiembre
settembre setembro, october oktober octobre octubre ottobre outubro, november novembre noviembre novembro, december
dezember décembre decembre diciembre dicembre dezembro"""
# Hours from UTC, for zones that are named in pairs, for winter and summer.
_ZONES = {"z": 0, "utc": 0, "gmt": 0, "bst": 1, "wet": 0, "west": 1, "cet": 1, "cest": 2, "mez": 1, "mesz": 2}
_ZONES |= {"eet": 2, "eest": 3, "aest": 10, "aedt": 11, "nzst": 12, "nzdt": 13}
_ZONES |= {"est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
_LONGEST = 80  # The patterns are slow on long text.
_ORDERS = {"dmy": "day-first", "mdy": "month-first", "ymd": "year-first"}
_DATE_IN_STAMP = re.compile(
    r"(?is)\s*(?:\d{4}-\d\d-\d\d(?=[T _]|$)|\d{8}(?=[T :_]|(?:\d\d)*\s*$)"
    r"|\D*\d.*?(?=(?:[T\s,_]+(?:at )?|(?<=\d{4}):)\d\d?(?:[:.h]\d\d|\s*[ap]\.?m))|.*)"
)
_YEAR_LAST = r"( \d\d:\d\d:\d\d(?: [A-Z]+)?)( \d{4})\s*$"  # As Unix writes: Thu Mar 11 20:00:00 2021.
_CLOCK = re.compile(
    r"[t\s,_:]*(?:at )?(?:(?P<hour>\d\d?)(?:[:.h]?(?P<minute>\d\d)(?:[:.]?(?P<second>\d\d(?:[.,:]\d{1,9})?))?)?"
    r"\s*(?:(?P<half>[ap])\.?m\.?|uhr|h)?(?:(?:\s+(?:-|–|to)\s+|–).*\d:\d\d.*?)?"  # A period is known by its start.
    r"\s*(?P<zone>z|[a-z]{3,4})?\s*(?:(?P<sign>[-+])(?P<hours>\d\d?):?(?P<minutes>\d\d)?(?:\s[a-z]{3,4})?)?"
    r"\s*(?:\(.*\)|\[.*\])?)?\s*"
)
_FILLER = re.compile(
    r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\b|^[^\W\d]+[.,]* (?=\d+([-/.])\d+\1\d+$)"  # The day of the week.
    r"|(?<=\d)(?:st|nd|rd|th)\b|\b(?:of|de)\b|[年月日]"
)
# Spellings of dates: those that fit any order, then those of each. ~ is any punctuation, and / and = are one mark.
_FIELDS = {"Y": r"(?P<year>[12]\d{3})", "C": r"(?P<year>(?:1[6-9]|2[01])\d\d)", "Z": r"(?P<year>[12]\d{3}|\d\d)"}
_FIELDS |= {"M": r"(?P<month>\d\d?)", "N": r"(?P<name>[^\W\d_]{3,})", "D": r"(?P<day>\d\d?)", "Q": "(?P<quarter>[1-4])"}
_FIELDS |= {"~": r"[-\s,./']*", "+": r"[-\s,./']+", "/": r" *(?P<mark>[-/._ ]) *", "=": r" *(?P=mark) *"}
_ANY_ORDER = (
    r"Y/M=D Y/M M/Y C((?P<month>\d\d)(?P<day>\d\d)?)? Y~mM Y~[qt]Q [qt]Q~Z Y-(?P<ordinal>\d{3}) D~N~Y N~D+Z N~Z"
)
_ANY_ORDER += r" Y~N(~D)? Y~w(?P<week>\d\d?)(-(?P<weekday>[1-7]))?"
_SPELLINGS = {
    order: [
        re.compile(re.sub(r"(?<!\?)[A-Z~+/=]", lambda field: _FIELDS[field[0]], spelling))
        for spelling in f"{_ANY_ORDER} {own}".split()
    ]
    for order, own in {"dmy": "D/M=Z D~N~Z", "mdy": "M/D=Z D~N~Z", "ymd": "Z/M=D Z~N~D"}.items()
}


def split_stamp(cell: str) -> tuple[str, str]:
    """The date and the clock, which may be empty."""
    cell = re.sub(_YEAR_LAST, r"\2\1", cell)
    cut = _DATE_IN_STAMP.match(cell, 0, _LONGEST).end()  # type: ignore[union-attr]
    return cell[:cut], cell[cut:]


def is_stamp(cell: str) -> bool:
    """Whether the cell can be read as a date, with or without a clock."""
    date, clock = split_stamp(cell)
    return len(cell) < _LONGEST and any(_read_date(date, order) for order in _ORDERS) and _read_clock(clock) is not None


def is_clock(cell: str) -> bool:
    """Whether the cell is a time of day, and not just a number."""
    is_marked = len(cell) < _LONGEST and re.search(r"(?i)\d:\d\d|\d\.\d\d\.\d\d|\dh\d\d|\d\s*[ap]\.?m", cell)
    return bool(is_marked) and _read_clock(cell) is not None


def is_in_order(values: ArrayLike) -> bool:
    """Whether the values never fall, or never rise."""
    steps = np.diff(values)
    return bool((steps >= 0).all() or (steps <= 0).all())


@lru_cache(maxsize=256)
def month_number(word: str) -> int | None:
    """The month that a name or abbreviation means, in the main languages of western Europe."""
    word = word.casefold().strip(". ")
    months = [n for n, names in enumerate(_MONTHS.split(","), 1) if re.search(rf"\b{re.escape(word)}", names)]
    return months[0] if len(word) >= 3 and len(months) == 1 else None


def read_stamps(cells: pd.Series, order: DateOrder | None, notes: list[str]) -> pd.DatetimeIndex:
    """Read a column of timestamps. Raises ValueError for a bad or ambiguous one.

    One UTC offset is kept. Offsets that change are converted to UTC, except that daily rows keep their local dates.
    """
    text, first = as_arrow(cells), cells.iloc[0]
    if iso := re.fullmatch(r"[12]\d{3}-\d\d-\d\d(?:[T ][\d:.]+(Z|[-+]\d\d:?\d\d)?)?", first):
        with suppress(pa.ArrowInvalid):  # Offsets that change, and every error, take the longer way.
            if not iso[1] or cells.str.endswith(iso[1]).all():
                index = pd.DatetimeIndex(text.cast(pa.timestamp("us", iso[1] and "UTC")).to_pandas())
                return index.tz_convert(pd.Timestamp(first).tz) if iso[1] else index
    if re.search(_YEAR_LAST, first):
        text = compute.replace_substring_regex(text, _YEAR_LAST, r"\2\1")
    # Stamps of one shape split at one place, so new offsets into the same bytes give date, clock, date, clock, ...
    (shape_of, shapes), text = shapes_of(text), text.combine_chunks()
    offsets = np.frombuffer(text.buffers()[1], np.int32)[text.offset :][: len(text) + 1].repeat(2)[:-1]
    offsets[1::2] += np.array([len(split_stamp(shape)[0].encode()) for shape in shapes], np.int32)[shape_of]
    parts = pa.StringArray.from_buffers(2 * len(text), pa.py_buffer(offsets), text.buffers()[2]).dictionary_encode()
    (date_of, dates), (clock_of, clocks) = (pd.factorize(parts.indices.to_numpy()[n::2]) for n in (0, 1))
    days = _read_dates(parts.dictionary.take(dates).to_pylist(), cells[~pd.Index(date_of).duplicated()], order, notes)
    read = [_read_clock(clock) for clock in parts.dictionary.take(clocks).to_pylist()]
    if None in read:
        raise cell_error(cells, np.argmax(clock_of == read.index(None)), "has a time of day that cannot be read")
    elapsed, minutes = np.array(read, dtype=float).T
    local = pd.DatetimeIndex(days.astype("M8[us]")[date_of] + np.rint(elapsed * 1e6).astype("m8[us]")[clock_of])
    # A name such as CST, with no partner, means different zones in different countries.
    if np.isnan(minutes).all() or (
        np.ptp(minutes) == 0 and minutes[0] and not re.search(r"[-+]\d", split_stamp(first)[1])
    ):
        return local
    if (absent := np.isnan(minutes)[clock_of]).any():
        row = np.argmax(absent != absent[0])
        raise cell_error(cells, row, f"has {'no' if absent[row] else 'a'} time zone, unlike the rows above")
    if np.ptp(minutes) == 0:
        return local.tz_localize(dt.timezone(dt.timedelta(minutes=minutes[0])))
    if np.ptp(elapsed) == 0 and len(days) > 1:
        notes.append("the UTC offset changes while the time of day does not, so local times were kept")
        return local
    notes.append("the UTC offset changes, so times were converted to UTC")
    return (local - minutes.astype("m8[m]")[clock_of]).tz_localize("UTC")


def _read_dates(dates: list[str], cells: pd.Series, order: DateOrder | None, notes: list[str]) -> Days:
    """Read distinct dates, each from one of `cells`, in the one order of day, month and year that fits them all."""
    readings = {
        name: np.array([_read_date(d, name) for d in dates], "M8[D]") for name in _ORDERS if order in (None, name)
    }
    # 31/01/20 could be 20 January 2031. That order is rare, so it is dropped if another gives tidier, past dates.
    rivals = [days for name, days in readings.items() if name != "ymd" and np.isnat(days).mean() < 0.2]
    rivals = [days for days in rivals if (days <= np.datetime64("today")).any()]
    if rivals and not order and _disorder(readings["ymd"]) > min(map(_disorder, rivals)):
        del readings["ymd"]
    if not (fits := {name: days for name, days in readings.items() if not np.isnat(days).any()}):
        best = min(readings, key=lambda name: np.isnat(readings[name]).sum())
        bad = np.isnat(readings[best]).argmax()
        misfit = f"is not {_ORDERS[best]}, as {'date_order (--date-order) says' if order else 'other rows are'}"
        unknown = "is not a date; correct it or, for an unusual spelling, pass time_format= (--time-format)"
        raise cell_error(cells, bad, misfit if is_stamp(dates[bad]) else unknown)
    if len(monthly := {name: days for name, days in fits.items() if _is_monthly(days)}) == 1 < len(fits):
        fits = monthly
        notes.append("every date fits more than one order, but only one gives a row every month or quarter")
    (name, days), *others = fits.items()
    for other, rival in others:
        if rival[first := (rival != days).argmax()] != days[first]:
            both = f"could be {days[first].item():%d %B %Y} or {rival[first].item():%d %B %Y}, and every date fits both"
            raise cell_error(
                cells, first, f"{both}; pass {option('date_order', name)} or {option('date_order', other)}"
            )
    if not others and not order:
        notes.append(f"dates are {_ORDERS[name]}")
    if not re.search(r"\d{4}", dates[0]):
        _check_short_years(dates, cells, years := 1970 + days.astype("M8[Y]").astype(np.int64))
        notes.append(f"two-digit years were read as {years.min()} to {years.max()}")
    return days


def _check_short_years(dates: list[str], cells: pd.Series, years: NDArray[np.int64]) -> None:
    # In Jan-01, Jan-02, ... the number is a day, though Jan-20, Feb-20, ... would make it a year.
    numbers = [int(number) for date in dates for number in re.findall(r"\d+", date)]
    if len(numbers) == len(dates) > 1 and max(numbers) <= (31 if np.mean(np.diff(years) != 0) > 0.6 else 1):
        raise cell_error(cells, 0, "seems to have no year; write the dates in full")
    if np.ptp(years) > 95:
        raise cell_error(cells, years.argmax(), "could lie in either century; write the years in full")


def _disorder(days: Days) -> tuple[bool, float]:
    """Whether the dates are out of order, and the days they span."""
    numbers = days[~np.isnat(days)].astype(np.int64)
    return not is_in_order(numbers), float(np.ptp(numbers)) if len(numbers) else 0.0


def _is_monthly(days: Days) -> bool:
    """Whether the dates keep one day of the month, for more than a year, and nearly always 1 to 6 months apart."""
    steps = np.diff(np.sort(months := days.astype("M8[M]"))).astype(np.int64)
    return len(set(days - months)) == 1 and steps.sum() >= 12 and len(steps) >= 4 and bool(np.mean(steps <= 6) >= 0.9)


def _read_date(text: str, order: str) -> dt.date | None:
    """The date, or the first day of the period. Two digits mean the latest such year at most ten years ahead."""
    text, latest = _FILLER.sub(" ", text.strip().lower()).strip(" .,'"), dt.date.today().year + 10
    if not (match := next(filter(None, (spelling.fullmatch(text) for spelling in _SPELLINGS[order])), None)):
        return None
    field = {key: int(value) for key, value in match.groupdict("").items() if value.isdecimal()}
    year = field["year"] if field["year"] > 99 else latest - (latest - field["year"]) % 100
    month = month_number(match["name"]) if "name" in match.re.groupindex else field.get("month", 1)
    with suppress(ValueError):
        if "week" in field:
            return dt.date.fromisocalendar(year, field["week"], field.get("weekday", 1))
        if "ordinal" in field:
            return dt.datetime.strptime(text, "%Y-%j").date()
        return dt.date(year, 3 * field["quarter"] - 2 if "quarter" in field else month or 0, field.get("day", 1))
    return None


def _read_clock(text: str) -> tuple[float, float] | None:
    """Seconds since midnight, and the offset from UTC in minutes or NaN."""
    if len(text := text.strip()) > _LONGEST or not (match := _CLOCK.fullmatch(text.lower())):
        return None
    hour, minute, hours, minutes = (int(value or 0) for value in match.group("hour", "minute", "hours", "minutes"))
    hour = hour % 12 + 12 * (match["half"] == "p") if match["half"] and hour <= 12 else hour
    elapsed = hour * 3600 + minute * 60 + (second := float(re.sub("[,:]", ".", match["second"] or "0")))
    named = 60 * _ZONES.get(match["zone"], np.nan)
    offset = int(f"{match['sign']}1") * (60 * hours + minutes) if match["sign"] else named
    return (elapsed, offset) if minute < 60 and second < 61 and elapsed <= 86400 and hours <= 14 else None
