"""Times written as numbers: Unix times, a spreadsheet's days, years with a fraction, and numbered periods."""

import re
import time

import numpy as np
import pandas as pd

from thesis_ext.io.columns import words_of
from thesis_ext.io.options import option
from thesis_ext.io.reader.numbers import NumberColumn, Texts, sample_of
from thesis_ext.io.reader.stamps import StampError, is_stamp

_EPOCH_UNITS = {1: "seconds", 10**3: "milliseconds", 10**6: "microseconds", 10**9: "nanoseconds"}
_UNIX_AHEAD = 2 * 365 * 86400  # Numbers further in the future are something else.
_RUN_TOGETHER = ("%y%m%d%H%M", "%y%m%d%H%M%S", "%d%m%Y%H%M", "%m%d%Y%H%M")  # These look like Unix times.
_PERIOD = re.compile(r"((?:1[6-9]|2[01])\d\d)(?:[-/.:–]|(?=\d\d?$))(\d\d?|\d{4})")


def as_numbers(text: Texts) -> pd.Series | None:
    """The column's numbers, if it holds nothing else."""
    if NumberColumn(text[:20]).is_text.any():
        return None
    column = NumberColumn(text)
    return pd.Series(column.values(max(column.marks))).dropna() if column.marks and not column.is_text.any() else None


def counted_time(text: Texts, notes: list[str]) -> pd.DatetimeIndex | None:
    """Times written as a count: since 1970, as a spreadsheet's days, or as years with a fraction. Otherwise None."""
    numbers, sample = as_numbers(text), sample_of(text)
    if numbers is None or len(numbers) < len(text):
        return None
    if all(cell.isdigit() and is_stamp(cell) and cell >= "18" for cell in sample):
        return None
    values = numbers.to_numpy()
    if numbers.between(1600, 2200).all():
        return _fractional_years(text, numbers, notes)
    if numbers.between(10_000, 80_000).all():
        notes.append("times are a spreadsheet's day numbers")
        return pd.to_datetime(np.rint((values - 25569) * 86400).astype(np.int64), unit="s").as_unit("us")
    if any(_all_fit(sample, spelling) for spelling in _RUN_TOGETHER):
        return None
    for scale, unit in _EPOCH_UNITS.items():
        if 1e8 < values.max() / scale < time.time() + _UNIX_AHEAD:
            notes.append(f"times are Unix {unit}, read as UTC")
            return pd.to_datetime(np.rint(values * (1e6 / scale)).astype(np.int64), unit="us", utc=True)
    return None


def _all_fit(sample: list[str], spelling: str) -> bool:
    # Writing the times back shows up the lenient readings, in which a field has one digit.
    return list(pd.to_datetime(sample, format=spelling, errors="coerce").strftime(spelling)) == sample


def _fractional_years(text: Texts, numbers: pd.Series, notes: list[str]) -> pd.DatetimeIndex | None:
    """Years such as 1958.25, if they fall on months. 2020.01 to 2020.12, with 2020.1 for October, are months."""
    if all(re.fullmatch(r"\d{4}\.(?:0[1-9]|1[0-2]?)", cell.strip()) for cell in text):
        months = np.floor(numbers) * 12 + np.rint(numbers % 1 * 100) - 1
    else:
        months = np.floor(numbers * 12 + 0.1)
        if not months.is_unique or np.ptp(numbers * 12 - months) > 0.2:
            return None
    if (numbers % 1).any():
        notes.append("times are years with a fraction, read as months")
    return pd.DatetimeIndex((months.to_numpy().astype(np.int64) - 1970 * 12).astype("datetime64[M]").astype("M8[us]"))


def is_numbered_period(cell: str) -> bool:
    """Whether the cell is a year and a number, such as 2020-3."""
    return _PERIOD.fullmatch(cell.strip()) is not None


def spell_periods(name: str, text: Texts, notes: list[str]) -> Texts | None:
    """Fiscal years, quarters or weeks in a spelling that says so, if a column of a year and a number holds them.

    None if it holds months or something else. Raises StampError if neither its name nor its numbers tell which.
    """
    if not all(map(is_numbered_period, text)):
        return None
    pairs = [(int(match[1]), match[2]) for cell in text if (match := _PERIOD.fullmatch(cell.strip()))]
    words, numbers = words_of(name).split(), {number for _, number in pairs}
    several_years = len({year for year, _ in pairs}) > 1
    if several_years and all(len(number) > 1 and str(year + 1).endswith(number) for year, number in pairs):
        kind, spelling = "years that span two, dated 1 January of the first", "{}"
    elif "week" in words and max(map(len, numbers)) <= 2:
        kind, spelling = "ISO weeks", "{}-W{}"
    elif "month" in words or not {int(number) for number in numbers} <= {1, 2, 3, 4}:
        return None
    elif {"quarter", "qtr"} & set(words) or (several_years and numbers == set("1234")):
        kind, spelling = "quarters", "{}Q{}"
    elif several_years and len(numbers) > 1:
        months = option("time_format", f"%Y{text[0].strip().strip('0123456789')}%m")
        raise StampError(
            0, f"could be a month, quarter or half-year; write it like 2020Q1, or for months pass {months}"
        )
    else:
        return None
    notes.append(f"times are {kind}")
    return np.array([spelling.format(year, int(number)) for year, number in pairs], dtype=object)
