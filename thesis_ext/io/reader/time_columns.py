"""Finding the columns that hold the time, and joining them into one axis."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from operator import methodcaller

import numpy as np
import pandas as pd

from thesis_ext.io.columns import listing, words_of
from thesis_ext.io.options import SeriesOptions, option
from thesis_ext.io.reader.cells import Cells
from thesis_ext.io.reader.counted_times import as_numbers, counted_time, is_numbered_period, spell_periods
from thesis_ext.io.reader.layout import Kind, kind_of
from thesis_ext.io.reader.numbers import Texts, sample_of
from thesis_ext.io.reader.stamps import (
    StampError,
    is_clock,
    is_in_order,
    is_stamp,
    month_number,
    read_stamps,
    split_stamp,
)

_TIME_NAME = re.compile(
    r"(?:.* )?(?:date|datetime|timestamp|datum|fecha|epoch|unix|unixtime|yyyymm\w*)(?: .*)?"
    r"|(?:(?:open|start|local|utc) )?(?:time|zeit|uhrzeit|hora|heure|period|data|ds|dt|ts)(?: (?:utc|local|stamp|m?s))?"
)
_PERIOD_NAME = re.compile(r"(?:\w+ )?(?:year|fy|season|quarter|qtr|week|period)|date")
_PARTS = {
    "year": "year|yr|yy|yyyy|jahr|année|annee|año|ano|anno",
    "quarter": "quarter|qtr|quartal",
    "month": "month|mo|mon|mm|mnth|monat|mois|mes|mês|mese",
    "week": "week|wk|iso week|woche|kw",
    "day of year": "doy|day of year|dayofyear",
    "day": "day|dy|dd|day of month|tag|jour|día|dia|giorno",
    "hour": "hour|hr|hh|he|hour ending|hour of day|stunde|heure|hora|ora|hhmm|time|zeit|uhrzeit",
    "minute": "minute|min|mi|minuto",
    "second": "second|sec|ss",
}
_PART_SPELLINGS = {"quarter": ("-Q", 1), "week": ("-W", 2), "day of year": ("-", 3), "month": ("-", 2), "day": ("-", 2)}
_PART_SPELLINGS |= {"hour": (" ", 2), "minute": (":", 2), "second": (":", 2)}
_DATE_PARTS = (("month", "day"), ("day of year",), ("week",), ("month",), ("quarter",), ())  # What may follow a year.
_PERIOD_DASH = re.compile(r"(?<=^\d\d:\d\d)[-–](?=\d\d?:\d\d$)|(?<=^\d:\d\d)[-–](?=\d\d?:\d\d$)")


def find_time_columns(cells: Cells, ignored: list[str], time_format: str | None) -> list[str]:
    """The column of dates, or the parts of a date, and then any columns that add the time of day."""
    columns = {name: text for name, text in cells.columns.items() if name not in ignored}
    if time_format:
        fitting = (name for name, text in columns.items() if _formatted(sample_of(text), time_format).notna().any())
        if found := next(fitting, None):
            return [found]
        raise ValueError(f"no column fits {option('time_format', time_format)}; name the columns with time= (--time)")
    parts = _parts(columns)
    if date := _date_column(columns, has_year="year" in parts):
        names = [date]
    elif "year" in parts:
        finer = next(keys for keys in _DATE_PARTS if parts.keys() >= set(keys))
        names = [parts[key] for key in ("year", *finer)]
    else:
        names = [name for name in list(columns)[:1] if _is_number_date(columns[name], None)]
    if not names:
        raise ValueError(
            f"none of its columns ({listing(columns)}) was recognised as dates; if one is, name it with time= (--time) "
            "and, if need be, give its time_format= (--time-format)"
        )
    return names + _clock_columns(columns, names, parts)


def _date_column(columns: dict[str, Texts], has_year: bool) -> str | None:
    """The best of the columns that each hold a whole date: written out or, under a name that says so, as numbers."""
    named = [name for name in columns if _TIME_NAME.fullmatch(words_of(name)) or words_of(name) in ("month", "day")]
    periods = [] if has_year else [name for name in columns if _PERIOD_NAME.fullmatch(words_of(name))]
    dates = (
        [name for name, text in columns.items() if _mostly(_is_written_date, text)]
        or [name for name in named if _is_number_date(columns[name], name)]
        or [name for name in periods if _mostly(is_numbered_period, columns[name])]
    )
    # A date of printing is the same on every row; and of a date and a full stamp, the stamp tells rows apart.
    rank = {name: (np.all(columns[name] == columns[name][0]), name not in named) for name in dates}
    best = [name for name in dates if rank[name] == min(rank.values())]
    if len(best) > 1 and not _is_distinct([columns[best[0]]]):
        best.sort(key=lambda name: not _has_clock(columns[name]))
    return next(iter(best), None)


def numeric_time_columns(cells: Cells) -> list[str]:
    """The columns of numbers that give the time of a row, and so are not measurements."""
    parts = _parts(cells.columns)
    names = list(parts.values()) if {"year", "month"} <= parts.keys() else []
    for name, text in cells.columns.items():
        named = _TIME_NAME.fullmatch(words_of(name)) and words_of(name) != "data"
        if (named or name == parts.get("year")) and (_is_sorted(text) or (named and _is_number_date(text, name))):
            names.append(name)
    return names


def read_time(cells: Cells, names: list[str], options: SeriesOptions) -> pd.DatetimeIndex:
    """The time of each row, from the columns that hold it. Raises ValueError for a bad or ambiguous cell."""
    notes, columns = cells.report.notes, {name: cells.columns[name] for name in names}
    stamps = columns[names[0]]
    try:
        if time_format := options.get("time_format"):
            stamps = np.array([" ".join(map(str.strip, row)) for row in zip(*columns.values(), strict=True)], object)
            if (index := _formatted(stamps, time_format)).hasnans:
                raise StampError(int(index.isna().argmax()), "does not fit time_format (--time-format)")
            return index
        if len(names) > 1:
            stamps = _joined(columns)
        elif (periods := spell_periods(names[0], stamps, notes)) is not None:
            stamps = periods
        elif (counted := counted_time(stamps, notes)) is not None:
            return counted
        return read_stamps(stamps, "ymd" if "year" in _parts(columns) else options.get("date_order"), notes)
    except StampError as error:
        where = f"line {cells.lines[error.row]}, column {' + '.join(map(repr, names))}"
        raise ValueError(f"{where}: {stamps[error.row][:60]!r} {error}") from None


def _formatted(stamps: Iterable[str], time_format: str) -> pd.DatetimeIndex:
    return pd.to_datetime(list(stamps), format=time_format, errors="coerce", utc="%z" in time_format)


def _mostly(test: Callable[[str], object], text: Texts) -> bool:
    sample = sample_of(text)
    return 2 * sum(bool(test(cell)) for cell in sample) > len(sample)


def _is_written_date(cell: str) -> bool:
    return kind_of(cell) is Kind.TIME and is_stamp(cell)


def _has_clock(text: Texts) -> bool:
    return any(not re.fullmatch(r"[0:.]*Z?|12:[0:]+ ?AM", split_stamp(cell)[1]) for cell in sample_of(text))


def _is_distinct(columns: list[Texts]) -> bool:
    return len(set(zip(*columns, strict=True))) > 0.9 * len(columns[0])


def _is_sorted(text: Texts) -> bool:
    numbers = as_numbers(text)
    return numbers is not None and is_in_order(numbers)


def _is_number_date(text: Texts, name: str | None) -> bool:
    """Whether numbers are dates, such as 20240131 or Unix times. Without a name that says so they must be in order."""
    if not _mostly(lambda cell: kind_of(cell) is Kind.NUMBER, text):
        return False
    sample = np.array(sample_of(text), dtype=object)
    if name is not None:
        serial = all(re.fullmatch(r"\d{5}(?:[.,]\d*)?", cell) for cell in sample)
        if serial and not re.search("dat|stamp|fecha", name, re.IGNORECASE):
            return False  # Seconds on a stopwatch look like a spreadsheet's day numbers.
        return all(map(is_stamp, sample)) or counted_time(sample, []) is not None
    is_unix = all(re.fullmatch(r"1\d{9}(?:\d{3})*(?:\.\d+)?", cell) for cell in sample)
    return (is_unix or all(cell.isdigit() and is_stamp(cell) for cell in sample)) and _is_sorted(text)


def _parts(columns: dict[str, Texts]) -> dict[str, str]:
    """The columns named for a part of the time, by part."""
    parts: dict[str, str] = {}
    for name, text in columns.items():
        words = re.sub(r" (?:utc|lst|local)$", "", words_of(name))
        for part, pattern in _PARTS.items():
            if re.fullmatch(pattern, words) and _mostly(_is_part, text):
                parts.setdefault("minute" if words == "mm" and "hour" in parts else part, name)
    if "max" in map(words_of, columns) and words_of(parts.get("minute", "")) == "min":
        del parts["minute"]
    if "month" in parts and not _mostly(_is_month, columns[parts["month"]]):
        del parts["month"]  # It may be millimetres, or a whole date such as 202401.
    return parts


def _is_month(cell: str) -> bool:
    return bool(re.fullmatch(r"0?[1-9]|1[0-2]", _bare_part(cell)) or month_number(cell))


def _is_part(cell: str) -> bool:
    return bool(re.fullmatch(r"[QqWwMm]?\d{1,6}(?:\.0+)?", cell) or month_number(cell))


def _clock_columns(columns: dict[str, Texts], dates: list[str], parts: dict[str, str]) -> list[str]:
    """The columns with the time of day. Where each date has one row, "Hour" or "Time of peak" is a measurement."""
    if _has_clock(columns[dates[0]]):
        return []
    clocks = [name for name, text in columns.items() if name not in dates and _mostly(is_clock, text)]
    named = [name for name in clocks if _TIME_NAME.fullmatch(words_of(name)) or words_of(name) == "hour"]
    if _is_distinct([columns[name] for name in dates]):
        return named[:1]
    counted = [parts[key] for key in ("hour", "minute", "second") if key in parts and "hour" in parts]
    return named[:1] or counted or clocks[:1]


def _joined(columns: dict[str, Texts]) -> Texts:
    """One stamp for each row, spelt so that `read_stamps` reads it."""
    if len(columns) == 1:
        return next(iter(columns.values()))
    parts = _parts(columns)
    if len(columns) > 2 and not parts and all(_mostly(_is_part, text) for text in columns.values()):
        parts = dict(zip(("year", "month", "day", "hour", "minute", "second"), columns, strict=False))
    others = [name for name in columns if name not in parts.values()]
    text = {part: _each(columns[name], _bare_part) for part, name in parts.items()}
    if "year" in text:
        stamps = text["year"]
    elif others:
        stamps = _each(columns[others.pop(0)], lambda cell: split_stamp(cell)[0])
    else:
        raise ValueError(f"the columns {listing(columns)} hold no year; name the date with {option('time', 'COLUMN')}")
    for part, (prefix, width) in _PART_SPELLINGS.items():
        if part == "hour" and part in text:
            spell = partial(_clock, longest=max(map(len, text[part])), has_minutes="minute" in text)
            stamps = stamps + prefix + _each(text[part], spell)
        elif part in text:
            stamps = stamps + prefix + _each(text[part], methodcaller("zfill", width))
    for name in others:
        stamps = stamps + " " + _each(columns[name], partial(_PERIOD_DASH.sub, " - "))
    return stamps


def _bare_part(cell: str) -> str:
    return re.sub(r"^[QqWwMm](?=\d)|\.0+$", "", cell)


def _clock(digits: str, longest: int, has_minutes: bool) -> str:
    """An hour, or hours and minutes: 930 is half past nine, and in such a column 30 is half past midnight."""
    digits = digits.zfill(longest + longest % 2)
    return ":".join(re.findall("..?", digits)) + (":00" if longest <= 2 and not has_minutes else "")


def _each(text: Texts, change: Callable[[str], str]) -> Texts:
    """Apply `change` to every cell, without its padding, once for each distinct one."""
    codes, distinct = pd.factorize(text)
    return np.array([change(cell.strip()) for cell in distinct], dtype=object)[codes]
