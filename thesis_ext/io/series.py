"""Reading a table onto a time axis."""

import warnings
from typing import Unpack

import numpy as np
import pandas as pd

from thesis_ext.io.atomic import StrPath
from thesis_ext.io.columns import find_columns
from thesis_ext.io.options import SeriesOptions, as_list, check_options
from thesis_ext.io.reader.cells import read_cells
from thesis_ext.io.reader.measurements import read_numbers
from thesis_ext.io.reader.numbers import NumberColumn, as_text, is_missing
from thesis_ext.io.reader.stamps import is_in_order
from thesis_ext.io.reader.time_columns import find_time_columns, read_time
from thesis_ext.io.repeated_times import drop_timeless, one_row_per_time
from thesis_ext.io.report import Report, cell_error
from thesis_ext.io.step import infer_step
from thesis_ext.io.table import naming_file


def read_series(path: StrPath, **options: Unpack[SeriesOptions]) -> pd.DataFrame:
    """Read a file's numeric columns as float64, in time order, on a DatetimeIndex without repeats.

    With `series`, the columns that tell several series apart, the index is (*series, time).
    Missing values are NaN, and gaps stay gaps: no row is added. Warns when it takes a number such as -9999 to mean
    "missing", or merges or skips rows of data. Raises ValueError, naming the line and the option that settles it,
    if the file is ambiguous or damaged. `TableOptions` and `SeriesOptions` define the options.
    """
    frame, report = _read(path, options)
    for message in report.warnings:
        warnings.warn(f"{report.file!r}: {message}", stacklevel=2)
    return frame


def load_series(path: StrPath, **options: Unpack[SeriesOptions]) -> tuple[pd.DataFrame, Report]:
    """`read_series`, with a report of how the file was read in place of warnings."""
    frame, report = _read(path, options)
    _describe_axis(frame.index, report)
    return frame, report


def _read(path: StrPath, options: SeriesOptions) -> tuple[pd.DataFrame, Report]:
    check_options(options, SeriesOptions)
    with naming_file(path):
        cells, report, decimals = read_cells(path, options, keep_empty_rows=False)
        named, ignored, keys = (
            find_columns(cells.columns, as_list(options.get(key))) for key in ("time", "ignore", "series")
        )
        names = named or find_time_columns(
            cells.drop(columns=ignored + keys) if ignored or keys else cells, options.get("time_format")
        )
        report.time_columns = names
        cells = drop_timeless(cells, np.any([_is_absent(cells[name]) for name in names], axis=0), report)
        times = read_time(cells[names], options, report.notes).rename(names[0] if len(names) == 1 else "time")
        _refuse_swapped_dates(times, cells[names[0]])
        report.left_out |= dict.fromkeys(names, "it is the time") | dict.fromkeys(keys, "it names the series")
        numbers = read_numbers(cells, report, options, is_series=True, decimals=decimals)
        report.left_out = {name: why for name, why in report.left_out.items() if name not in names}
        if numbers.empty:
            raise ValueError(f"it has no column of numbers beside the time{report.why_left_out()}")
        cells = cells.assign(**{key: as_text(cells[key]).str.strip() for key in keys})
        return one_row_per_time(numbers, times, cells, options.get("duplicates"), report, keys), report


def _is_absent(cells: pd.Series) -> np.ndarray[tuple[int, ...], np.dtype[np.bool_]]:
    return cells.isna().to_numpy() if cells.dtype.kind == "M" else NumberColumn(cells).where(is_missing)


def _refuse_swapped_dates(index: pd.DatetimeIndex, cells: pd.Series) -> None:
    """A spreadsheet set to the other order of day and month swaps them wherever it can, and leaves the other dates."""
    if len(index) < 20 or index.is_monotonic_increasing:
        return
    dates = np.asarray(index.year * 10000 + index.month * 100 + index.day)
    shift = np.where(index.day <= 12, 99 * (index.day - index.month), 0)  # Turns yyyymmdd into yyyyddmm.
    if index.day.max() > 12 and is_in_order(dates + shift) and not is_in_order(dates):
        problem = "and the other dates up to the 12th of a month seem to have day and month swapped, as a spreadsheet "
        raise cell_error(
            cells, np.argmax(shift != 0), f"{problem}may do; export it again or, if they are right, sort it"
        )


def _describe_axis(rows: pd.Index, report: Report) -> None:
    """Several series are described by the times that any of them has."""
    index = pd.DatetimeIndex(rows.get_level_values(-1)).unique().sort_values()
    if isinstance(rows, pd.MultiIndex):
        report.notes.append(f"it holds {rows.droplevel(-1).nunique():,} series")
    daily = bool((index == index.normalize()).all())
    report.start, report.end = (str(time.date() if daily else time) for time in (index[0], index[-1]))
    if len(index) > 1:
        step = infer_step(index)
        absent = np.diff(step.positions(index)) - 1
        report.step, report.gaps, report.absent_steps = str(step), int(np.count_nonzero(absent)), int(absent.sum())
        if early := int(np.sum(step.distances(index) < 0.5)):
            report.notes.append(f"rows that come less than half a step after the one before: {early:,}")
