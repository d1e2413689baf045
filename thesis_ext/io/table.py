"""The package's one table reader."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Unpack

import pandas as pd

from thesis_ext.io.atomic import StrPath
from thesis_ext.io.options import TableOptions, check_options
from thesis_ext.io.reader.cells import read_cells
from thesis_ext.io.reader.measurements import read_numbers
from thesis_ext.io.reader.time_columns import numeric_time_columns
from thesis_ext.io.report import Report


@dataclass
class Table:
    """A file's rows and columns, in the file's order.

    `frame` holds the columns named in `numeric` as float64, with NaN for a missing value, and every other column
    (text, identifiers, times) as the file's own text. Without a header the columns are "column 1", "column 2", ...
    """

    frame: pd.DataFrame
    numeric: list[str]
    has_header: bool
    report: Report


def read_table(path: StrPath, **options: Unpack[TableOptions]) -> Table:
    """Read a delimited text file, which may be compressed; docs/reading-tables.md gives the rules and options.

    Raises ValueError, naming the line and the option that settles it, if the file is ambiguous or damaged.
    """
    check_options(options, TableOptions)
    with naming_file(path):
        cells = read_cells(path, options, keep_empty_rows=True)
        cells.report.left_out |= dict.fromkeys(numeric_time_columns(cells), "times")
        numbers = read_numbers(cells, options, is_series=False)
    frame = pd.DataFrame({name: numbers.get(name, text) for name, text in cells.columns.items()})
    return Table(frame, list(numbers), cells.report.header_line > 0, cells.report)


@contextmanager
def naming_file(path: StrPath) -> Iterator[None]:
    """Put the file's name before the message of any ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None
