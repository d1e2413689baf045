"""Times written as numbers: Unix times, a spreadsheet's days, years with a fraction, and numbered periods."""

import re
import time

import numpy as np
import pandas as pd

from thesis_ext.io.columns import words_of
from thesis_ext.io.options import option
from thesis_ext.io.reader.numbers import NumberColumn, sample_of, spelling_of
from thesis_ext.io.reader.stamps import is_stamp
from thesis_ext.io.report import cell_error

PERIOD = re.compile(r"\s*((?:1[6-9]|2[01])\d\d)(?:[-/.:–]|(?=\d\d?$))(\d\d?|\d{4})\s*")  # A year and a number: 2020-3.
_EPOCH_UNITS = {1: "seconds", 10**3: "milliseconds", 10**6: "microseconds", 10**9: "nanoseconds"}
_UNIX_AHEAD = 2 * 365 * 86400  # Numbers further in the future are something else.
_RUN_TOGETHER = ("%y%m%d%H%M", "%y%m%d%H%M%S", "%d%m%Y%H%M", "%m%d%Y%H%M")  # These look like Unix times.


def numbers_in(cells: pd.Series) -> pd.Series | None:
    """The column's numbers, if it holds nothing else."""
    column = NumberColumn(cells) if all(map(spelling_of, sample_of(cells))) else None
    return (
        pd.Series(column.values(max(column.marks))).dropna() if column and column.marks and not column.texts else None
    )


def counted_time(cells: pd.Series, notes: list[str]) -> pd.DatetimeIndex | None:
    """Times written as a count: since 1970, as a spreadsheet's days, or as years with a fraction. Otherwise None."""
    numbers, sample = numbers_in(cells), sample_of(cells)
    if numbers is None or len(numbers) < len(cells) or all(c.isdigit() and is_stamp(c) and c >= "18" for c in sample):
        return None
    if numbers.between(1600, 2200).all():
        months = np.floor(numbers * 12 + 0.1)
        if all(re.fullmatch(r"\s*\d{4}\.(?:0[1-9]|1[0-2]?)\s*", str(cell)) for cell in cells):  # 2020.1 is October.
            months = np.floor(numbers) * 12 + np.rint(numbers % 1 * 100) - 1
        elif not months.is_unique or np.ptp(numbers * 12 - months) > 0.2:
            return None
        if (numbers % 1).any():
            notes.append("times are years with a fraction, read as months")
        return pd.DatetimeIndex((months.to_numpy(np.int64) - 1970 * 12).astype("M8[M]").astype("M8[us]"))
    if numbers.between(10_000, 80_000).all():
        notes.append("times are a spreadsheet's day numbers")
        return pd.DatetimeIndex(np.rint((numbers.to_numpy() - 25569) * 86400).astype("M8[s]").astype("M8[us]"))
    # Writing the times back shows up the lenient readings, in which a field has one digit.
    if not any(list(pd.to_datetime(sample, format=f, errors="coerce").strftime(f)) == sample for f in _RUN_TOGETHER):
        for scale, unit in _EPOCH_UNITS.items():
            if 1e8 < numbers.max() / scale < time.time() + _UNIX_AHEAD:
                notes.append(f"times are Unix {unit}, read as UTC")
                return pd.DatetimeIndex(np.rint(numbers.to_numpy() * (1e6 / scale)).astype("M8[us]"), tz="UTC")
    return None


def spell_periods(cells: pd.Series, notes: list[str]) -> pd.Series:
    """The cells, in a spelling that says so if a year and a number stand for a fiscal year, quarter or week."""
    if not PERIOD.fullmatch(cells.iloc[0]) or not all(matches := [PERIOD.fullmatch(cell) for cell in cells]):
        return cells
    pairs = [(int(match[1]), match[2]) for match in matches if match]
    words, numbers = set(words_of(str(cells.name)).split()), {number for _, number in pairs}
    several_years = len({year for year, _ in pairs}) > 1
    if several_years and all(len(number) > 1 and str(year + 1).endswith(number) for year, number in pairs):
        kind, spelling = "years that span two, dated 1 January of the first", "{}"
    elif "week" in words and max(map(len, numbers)) <= 2:
        kind, spelling = "ISO weeks", "{}-W{}"
    elif "month" in words or not {int(number) for number in numbers} <= {1, 2, 3, 4}:
        return cells
    elif {"quarter", "qtr"} & words or (several_years and numbers == set("1234")):
        kind, spelling = "quarters", "{}Q{}"
    elif several_years and len(numbers) > 1:
        months = option("time_format", f"%Y{cells.iloc[0].strip().strip('0123456789')}%m")
        raise cell_error(cells, 0, f"could be a month, quarter or half-year; write 2020Q1, or for months pass {months}")
    else:
        return cells
    notes.append(f"times are {kind}")
    return pd.Series([spelling.format(year, int(number)) for year, number in pairs], cells.index, name=cells.name)
