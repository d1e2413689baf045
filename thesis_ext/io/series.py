"""Reading a table onto a time axis."""

import shlex
import warnings
from typing import Unpack

import numpy as np
import pandas as pd

from thesis_ext.io.atomic import StrPath
from thesis_ext.io.columns import find_column, listing
from thesis_ext.io.options import Duplicates, SeriesOptions, as_list, check_options, option
from thesis_ext.io.reader.cells import Cells, read_cells
from thesis_ext.io.reader.measurements import read_numbers
from thesis_ext.io.reader.numbers import NumberColumn
from thesis_ext.io.reader.stamps import is_in_order
from thesis_ext.io.reader.time_columns import find_time_columns, read_time
from thesis_ext.io.report import Report
from thesis_ext.io.step import infer_step
from thesis_ext.io.table import naming_file

_FEW = 0.05  # The share of rows that may lack a time, or contradict another row, before the file is refused.


def read_series(path: StrPath, **options: Unpack[SeriesOptions]) -> pd.DataFrame:
    """Read a file's numeric columns as float64, in time order, on a DatetimeIndex without repeats.

    Missing values are NaN, and gaps stay gaps: no row is added. Warns when it takes a number such as -9999 to mean
    "missing", or merges or skips rows of data. Raises ValueError, naming the line and the option that settles it,
    if the file is ambiguous or damaged. docs/reading-tables.md gives the rules and options.
    """
    frame, report = load_series(path, **options)
    for message in report.describe_codes() + report.warnings:
        warnings.warn(f"{report.file}: {message}", stacklevel=2)
    return frame


def load_series(path: StrPath, **options: Unpack[SeriesOptions]) -> tuple[pd.DataFrame, Report]:
    """`read_series`, with a report of how the file was read in place of warnings."""
    check_options(options, SeriesOptions)
    with naming_file(path):
        cells = read_cells(path, options, keep_empty_rows=False)
        report = cells.report
        named = [find_column(cells.columns, name) for name in as_list(options.get("time"))]
        ignored = [find_column(cells.columns, name) for name in as_list(options.get("ignore"))]
        report.time_columns = named or find_time_columns(cells, ignored, options.get("time_format"))
        _drop_timeless(cells)
        index = read_time(cells, report.time_columns, options)
        _refuse_swapped_dates(index, cells)
        report.left_out |= dict.fromkeys(report.time_columns, "it is the time")
        numbers = read_numbers(cells, options, is_series=True)
        report.left_out = {name: why for name, why in report.left_out.items() if name not in report.time_columns}
        if not numbers:
            reasons = "".join(f"; {name!r}: {why}" for name, why in list(report.left_out.items())[:10])
            raise ValueError(f"it has no column of numbers beside the time{reasons}")
        frame = pd.DataFrame(
            numbers, index=index.rename(report.time_columns[0] if len(report.time_columns) == 1 else "time")
        )
        frame = _merge_duplicates(frame, cells, options.get("duplicates")).sort_index()
    _describe_axis(pd.DatetimeIndex(frame.index), report)
    return frame, report


def _drop_timeless(cells: Cells) -> None:
    names = cells.report.time_columns
    timeless = np.any([NumberColumn(cells.columns[name]).is_missing for name in names], axis=0)
    if not timeless.any():
        return
    lines = listing(cells.lines[timeless].tolist())
    if timeless.all() or timeless.sum() > max(1, _FEW * len(timeless)):
        raise ValueError(f"{listing(names)} gives no time on lines {lines}; fill it in, or name another time= (--time)")
    cells.report.warnings.append(f"skipped lines without a time: {lines}")
    cells.select(~timeless)


def _refuse_swapped_dates(index: pd.DatetimeIndex, cells: Cells) -> None:
    """A spreadsheet set to the other order of day and month swaps them wherever it can, and leaves the other dates."""
    dates = np.asarray(index.year * 10000 + index.month * 100 + index.day)
    shift = np.where(index.day <= 12, 99 * (index.day - index.month), 0)  # Turns yyyymmdd into yyyyddmm.
    if len(index) >= 20 and index.day.max() > 12 and is_in_order(dates + shift) and not is_in_order(dates):
        row = np.argmax(shift != 0)
        raise ValueError(
            f"{cells.locate(cells.report.time_columns[0], row)} and the other dates up to the 12th of a month seem to "
            "have day and month swapped, as a spreadsheet may do; export the file again or, if they are right, sort it"
        )


def _merge_duplicates(frame: pd.DataFrame, cells: Cells, how: Duplicates | None) -> pd.DataFrame:
    """One row for each time. Unasked, only a few may differ, as when the clocks go back: more are several series."""
    repeated = frame.index.duplicated()
    cells.report.duplicates = int(repeated.sum())
    if not repeated.any():
        return frame
    groups = frame.groupby(level=0)
    differing = (groups.max() > groups.min()).any(axis=1)
    conflicts = repeated & frame.index.isin(differing.index[differing])
    if how is None and conflicts.sum() > max(1, _FEW * len(frame)):
        row = int(conflicts.argmax())
        raise ValueError(
            f"{conflicts.sum():,} rows repeat the time of another with other values, such as {frame.index[row]} on "
            f"line {cells.lines[row]}; {_remedy(frame.index, cells)}, or merge them with {option('duplicates', 'mean')}"
        )
    if how is None and conflicts.any():
        cells.report.warnings.append(
            f"rows with the same time were averaged: {listing(map(str, differing.index[differing]))}"
        )
    if how == "sum":
        return groups.sum(min_count=1)
    return groups.agg(how) if how else groups.first().mask(differing, groups.mean(), axis=0)


def _remedy(index: pd.Index, cells: Cells) -> str:
    """How to tell rows with the same time apart: by the column with the fewest values that does so."""
    counts = {name: len(set(text)) for name, text in cells.columns.items() if name not in cells.report.time_columns}
    for name in sorted(counts, key=lambda name: (name in cells.report.columns, counts[name])):
        text = cells.columns[name]
        if 2 * counts[name] <= len(index) and pd.MultiIndex.from_arrays([index, text]).duplicated().mean() <= _FEW:
            flag = shlex.quote(f"{name}={text[0].strip()}")
            return (
                f"choose one series with where={ ({name: text[0].strip()}) } (--where {flag}), "
                f"add {name!r} to time= (--time) if it is part of the time"
            )
    return "name all the columns that hold the time with time= (--time)"


def _describe_axis(index: pd.DatetimeIndex, report: Report) -> None:
    daily = bool((index == index.normalize()).all())
    report.start, report.end = (str(time.date() if daily else time) for time in (index[0], index[-1]))
    if len(index) > 1:
        step = infer_step(index)
        absent = np.diff(step.positions(index)) - 1
        report.step, report.gaps, report.absent_steps = str(step), int(np.count_nonzero(absent)), int(absent.sum())
        if early := int(np.sum(step.distances(index) < 0.5)):
            report.notes.append(f"rows that come less than half a step after the one before: {early:,}")
