"""Finding the columns that hold the time, and joining them into one axis."""

import re
from collections.abc import Callable
from functools import partial

import pandas as pd

from thesis_ext.io.columns import listing, words_of
from thesis_ext.io.options import SeriesOptions, option
from thesis_ext.io.reader.counted_times import PERIOD, counted_time, numbers_in, spell_periods
from thesis_ext.io.reader.layout import Kind, kind_of
from thesis_ext.io.reader.numbers import TEXT, as_text, sample_of, spelling_of
from thesis_ext.io.reader.stamps import is_clock, is_in_order, is_stamp, month_number, read_stamps, split_stamp
from thesis_ext.io.report import cell_error

_TIME_NAME = re.compile(
    r"(?:.* )?(?:date|datetime|timestamp|datum|fecha|epoch|unix|unixtime|yyyymm\w*)(?: .*)?"
    r"|(?:(?:open|start|local|utc) )?(?:time|zeit|uhrzeit|hora|heure|period|data|ds|dt|ts)(?: (?:utc|local|stamp|m?s))?"
)
_PERIOD_NAME = re.compile(r"(?:\w+ )?(?:year|fy|season|quarter|qtr|week|period)|date")
_PARTS = {  # Each part's names, what comes before it in a stamp, and its digits there.
    "year": ("year|yr|yy|yyyy|jahr|année|annee|año|ano|anno", "", 2),
    "quarter": ("quarter|qtr|quartal", "-Q", 1),
    "week": ("week|wk|iso week|woche|kw", "-W", 2),
    "day of year": ("doy|day of year|dayofyear", "-", 3),
    "month": ("month|mo|mon|mm|mnth|monat|mois|mes|mês|mese", "-", 2),
    "day": ("day|dy|dd|day of month|tag|jour|día|dia|giorno", "-", 2),
    "hour": ("hour|hr|hh|he|hour ending|hour of day|stunde|heure|hora|ora|hhmm|time|zeit|uhrzeit", " ", 2),
    "minute": ("minute|min|mi|minuto", ":", 2),
    "second": ("second|sec|ss", ":", 2),
}
_PART_NAMED = {name: part for part, (names, _, _) in _PARTS.items() for name in names.split("|")}
_DATE_PARTS = (("month", "day"), ("day of year",), ("week",), ("month",), ("quarter",), ())  # What may follow a year.


def find_time_columns(cells: pd.DataFrame, time_format: str | None) -> list[str]:
    """The column of dates, or the parts of a date, and then any columns that add the time of day."""
    if time_format:
        if found := [name for name in cells if _formatted(sample_of(cells[name]), time_format).notna().any()]:
            return [str(found[0])]
        raise ValueError(f"no column fits {option('time_format', time_format)}; name the columns with time= (--time)")
    parts, words = _parts(cells), {str(name): words_of(str(name)) for name in cells}
    named = [name for name in words if _TIME_NAME.fullmatch(words[name]) or words[name] in ("month", "day")]
    periods = [name for name in words if _PERIOD_NAME.fullmatch(words[name]) and "year" not in parts]
    dates = (
        [name for name in words if _mostly(lambda cell: kind_of(cell) is Kind.TIME and is_stamp(cell), cells[name])]
        or [name for name in named if _is_number_date(cells[name], is_named=True)]
        or [name for name in periods if _mostly(PERIOD.fullmatch, cells[name])]
    )
    # A date of printing is the same on every row; and of a date and a full stamp, the stamp tells rows apart.
    rank = {name: (bool((cells[name] == cells[name].iloc[0]).all()), name not in named) for name in dates}
    dates = [name for name in dates if rank[name] == min(rank.values())]
    if len(dates) > 1 and not _is_distinct(cells[dates[:1]]):
        dates = [name for name in dates if _has_clock(cells[name])] or dates
    if not dates and "year" in parts:
        names = [parts[key] for key in ("year", *next(keys for keys in _DATE_PARTS if parts.keys() >= set(keys)))]
    elif not (names := dates[:1] or [name for name in list(words)[:1] if _is_number_date(cells[name], is_named=False)]):
        advice = "if one is, name it with time= (--time) and, if need be, give its time_format= (--time-format)"
        raise ValueError(f"none of its columns ({listing(cells)}) was recognised as dates; {advice}")
    if _has_clock(cells[names[0]]):
        return names
    # Where each date has one row, "Hour" or "Time of peak" is a measurement.
    clocks = [name for name in words if name not in names and _mostly(is_clock, cells[name])]
    counted = [parts[key] for key in ("hour", "minute", "second") if key in parts and "hour" in parts]
    clock = [name for name in clocks if name in named or words[name] == "hour"][:1]
    return names + (clock or ([] if _is_distinct(cells[names]) else counted or clocks[:1]))


def numeric_time_columns(cells: pd.DataFrame) -> list[str]:
    """The columns of numbers that give the time of a row, and so are not measurements."""
    parts = _parts(cells)
    named = [str(name) for name in cells if _TIME_NAME.fullmatch(words := words_of(str(name))) and words != "data"]
    names = [name for key, name in parts.items() if "year" in parts and ("month" in parts or key == "year")]
    names = [name for name in names if "month" in parts or _is_sorted(cells[name])]
    names += [name for key, name in parts.items() if key == "day" and _is_number_date(cells[name], is_named=True)]
    return names + [name for name in named if _is_sorted(cells[name]) or _is_number_date(cells[name], is_named=True)]


def read_time(cells: pd.DataFrame, options: SeriesOptions, notes: list[str]) -> pd.DatetimeIndex:
    """The time of each row, from just the columns that hold it. Raises ValueError for a bad or ambiguous cell."""
    if cells.shape[1] == 1 and cells.dtypes.iloc[0].kind == "M":
        return pd.DatetimeIndex(cells.iloc[:, 0])
    (first, *others), label = (as_text(column) for _, column in cells.items()), " + ".join(cells.columns)
    if time_format := options.get("time_format"):
        stamps = sum((" " + column.str.strip() for column in others), first.str.strip()).rename(label)
        if (index := _formatted(stamps.tolist(), time_format)).hasnans:
            raise cell_error(stamps, index.isna().argmax(), "does not fit time_format (--time-format)")
        return index
    stamps = _joined(cells).rename(label) if others else spell_periods(first, notes)
    if stamps is first and (counted := counted_time(first, notes)) is not None:
        return counted
    return read_stamps(stamps, "ymd" if "year" in _parts(cells) else options.get("date_order"), notes)


def _formatted(stamps: list[str], time_format: str) -> pd.DatetimeIndex:
    return pd.to_datetime(stamps, format=time_format, errors="coerce", utc="%z" in time_format)


def _mostly(test: Callable[[str], object], cells: pd.Series) -> bool:
    sample = sample_of(cells)
    return 2 * sum(bool(test(cell)) for cell in sample) > len(sample)


def _has_clock(cells: pd.Series) -> bool:
    return any(not re.fullmatch(r"[T ,]*([0:.]*Z?|12:[0:]+ ?AM)", split_stamp(cell)[1]) for cell in sample_of(cells))


def _is_distinct(cells: pd.DataFrame) -> bool:
    return bool(cells.duplicated().mean() < 0.1)


def _is_sorted(cells: pd.Series) -> bool:
    return (numbers := numbers_in(cells)) is not None and is_in_order(numbers)


def _is_number_date(cells: pd.Series, is_named: bool) -> bool:
    """Whether numbers are dates, such as 20240131 or Unix times. Without a name that says so they must be in order."""
    sample = sample_of(cells)
    if not _mostly(spelling_of, cells):
        return False
    if not is_named:
        is_unix = all(re.fullmatch(r"1\d{9}(?:\d{3})*(?:\.\d+)?", cell) for cell in sample)
        return (is_unix or all(cell.isdigit() and is_stamp(cell) for cell in sample)) and _is_sorted(cells)
    is_serial = all(re.fullmatch(r"\d{5}(?:[.,]\d*)?", cell) for cell in sample)
    if is_serial and not re.search("(?i)dat|day|stamp|fecha", str(cells.name)):
        return False  # Seconds on a stopwatch look like a spreadsheet's day numbers.
    return all(map(is_stamp, sample)) or counted_time(pd.Series(sample), []) is not None


def _parts(cells: pd.DataFrame) -> dict[str, str]:
    """The columns named for a part of the time, by part."""
    parts: dict[str, str] = {}
    named = {str(name): re.sub(r" (?:utc|lst|local)$", "", words_of(str(name))) for name in cells}
    for name, words in named.items():
        part = "minute" if words == "mm" and "hour" in parts else _PART_NAMED.get(words)
        is_least = words == "min" and "max" in named.values()
        if part and not is_least and _mostly(partial(_is_part, part), cells[name]):
            parts.setdefault(part, name)
    return parts


def _is_part(part: str, cell: str) -> bool:
    digits = "0?[1-9]|1[0-2]" if part == "month" else r"\d{1,6}"  # "mm" may be millimetres, and "month" 202401.
    return bool(re.fullmatch(rf"(?i)[qwm]?(?:{digits})(?:\.0+)?", cell) or month_number(cell))


def _joined(cells: pd.DataFrame) -> pd.Series:
    """One stamp for each row, spelt so that `read_stamps` reads it."""
    parts = _parts(cells)
    if len(cells.columns) > 2 and not parts and all(_mostly(str.isalnum, cells[name]) for name in cells):
        parts = dict(zip(("year", "month", "day", "hour", "minute", "second"), cells.columns, strict=False))
    others = [name for name in cells.columns if name not in parts.values()]
    if "year" not in parts and not others:
        raise ValueError(f"the columns {listing(cells)} hold no year; name the date with {option('time', 'COLUMN')}")
    pieces = [] if "year" in parts else [_each(cells[others.pop(0)], lambda cell: split_stamp(cell)[0])]
    for part, (_, prefix, width) in _PARTS.items():
        if part in parts:
            digits = _each(cells[parts[part]], lambda cell: re.sub(r"(?i)^[qwm](?=\d)|\.0+$", "", cell))
            if part == "hour" and (longest := digits.str.len().max()) > 2:  # 930 is half past nine, and 30 is 00:30.
                digits = _each(digits.str.rjust(longest + longest % 2, "0"), partial(re.sub, r"(..)(?=.)", r"\1:"))
            elif part == "hour" and "minute" not in parts:
                digits += ":00"
            pieces.append(prefix + digits.str.rjust(width, "0"))
    # By itself, 00:00-00:15 is a period and not a time with an offset.
    pieces += [" " + _each(cells[name], partial(re.sub, r"^(\d\d?:\d\d)-(?=\d\d?:\d\d$)", r"\1–")) for name in others]
    return sum(pieces[1:], pieces[0])


def _each(cells: pd.Series, change: Callable[[str], str]) -> pd.Series:
    """Apply `change` to every cell, without its padding, once for each distinct one."""
    codes, distinct = pd.factorize(as_text(cells))
    return pd.Series([change(cell.strip()) for cell in distinct], dtype=TEXT).take(codes).set_axis(cells.index)
