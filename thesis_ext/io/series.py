"""Reading a table onto a time axis."""

from typing import Unpack

import pandas as pd

from thesis_ext.io.atomic import StrPath
from thesis_ext.io.options import SeriesOptions
from thesis_ext.io.report import Report
from thesis_ext.io.table import read_table


def read_series(path: StrPath, **options: Unpack[SeriesOptions]) -> pd.DataFrame:
    """Read a file's numeric columns as float64, in time order, on a DatetimeIndex without repeats.

    Missing values are NaN, and gaps stay gaps: no row is added.
    """
    return load_series(path, **options)[0]


def load_series(path: StrPath, **options: Unpack[SeriesOptions]) -> tuple[pd.DataFrame, Report]:
    """`read_series`, with the report of how the file was read."""
    table = read_table(path, separator=options.get("separator"))
    stamps = table.frame.iloc[:, 0]
    index = pd.DatetimeIndex(pd.to_datetime(stamps, dayfirst="." in stamps[0]))
    return table.frame[table.numeric].set_index(index).groupby(level=0).mean(), table.report
