"""The package's one table reader."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Unpack

import pandas as pd
import pyarrow as pa

from thesis_ext.io.atomic import StrPath
from thesis_ext.io.options import TableOptions, check_options
from thesis_ext.io.reader.cells import read_cells
from thesis_ext.io.reader.measurements import read_numbers
from thesis_ext.io.reader.numbers import TEXT
from thesis_ext.io.report import Report


@dataclass
class Table:
    """A file's rows and columns, in the file's order.

    `frame` holds the columns named in `numeric` as float64, with NaN for a missing value, and every other column
    (text, identifiers, times) as the file has it. Without a header the columns are "column 1", "column 2", ...
    """

    frame: pd.DataFrame
    numeric: list[str]
    has_header: bool
    report: Report


def read_table(path: StrPath, **options: Unpack[TableOptions]) -> Table:
    """Read delimited text, a workbook or Parquet, in the file's order of rows. `TableOptions` defines the options.

    Columns of True and False are labels here, although `read_series` reads them as 1 and 0. A Parquet file's index is
    a column, unless it only counts the rows. A row of empty cells is skipped, except in a table of nothing but numbers.

    Raises ValueError, naming the line and the option that settles it, if the file is ambiguous or damaged.
    """
    cells, numbers, report = read_cells_and_numbers(path, options)
    columns = {name: numbers[name] if name in numbers else _plain(column) for name, column in cells.items()}
    return Table(pd.DataFrame(columns, copy=False), list(numbers.columns), report.header_line > 0, report)


def read_cells_and_numbers(path: StrPath, options: TableOptions) -> tuple[pd.DataFrame, pd.DataFrame, Report]:
    """Every cell as the file has it, and the measurements as numbers."""
    check_options(options, TableOptions)
    with naming_file(path):
        cells, report, decimals = read_cells(path, options, keep_empty_rows=True)
        numbers = read_numbers(cells, report, options, is_series=False, decimals=decimals)
    cells.index = numbers.index = pd.RangeIndex(len(cells))
    return cells, numbers, report


@contextmanager
def naming_file(path: StrPath) -> Iterator[None]:
    """Put the file's name before the message of any ValueError, or of an error in splitting its cells."""
    try:
        yield
    except (csv.Error, pa.ArrowInvalid) as error:
        raise ValueError(f"cannot read {path}: it cannot be split, perhaps for an unclosed quote ({error})") from None
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def _plain(column: pd.Series) -> pd.Series:
    return column.astype(str) if column.dtype == TEXT else column
