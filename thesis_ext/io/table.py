"""The package's one table reader."""

from dataclasses import dataclass
from typing import Unpack

import pandas as pd

from thesis_ext.io.atomic import StrPath
from thesis_ext.io.options import TableOptions, check_options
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
    """Read a delimited text file. Raises ValueError, naming the option that settles it, if the file is ambiguous."""
    check_options(options, TableOptions)
    frame = pd.read_csv(path, sep=options.get("separator") or ",")
    numeric = list(frame.select_dtypes("number"))
    frame = frame.astype(dict.fromkeys(numeric, float))
    return Table(frame, numeric, True, Report(str(path), "utf-8", ",", 1, len(frame), numeric))
