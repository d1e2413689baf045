"""A user's DataFrame, as the reader's stages take it."""

from collections import Counter
from typing import Any

import pandas as pd

from thesis_ext.io.columns import find_columns, listing
from thesis_ext.io.options import TableOptions, as_list, check_options
from thesis_ext.io.reader.measurements import read_numbers
from thesis_ext.io.report import Report


def is_polars(data: object) -> bool:
    return type(data).__module__.startswith("polars.") and type(data).__name__ == "DataFrame"


def from_polars(data: Any) -> Any:
    """A polars DataFrame as a pandas one with the same types, and anything else as it is."""
    return data.to_pandas(use_pyarrow_extension_array=True) if is_polars(data) else data


def frame_numbers(frame: pd.DataFrame, options: TableOptions, report: Report, is_series: bool) -> pd.DataFrame:
    """A frame's measurements as float64 under their names as text, chosen and read as a file's would be."""
    check_options(options, TableOptions)
    names = pd.Index([str(name) for name in frame.columns], dtype=object)
    only = find_columns(names, as_list(options.get("columns")))
    used = names.isin(only) if only else names.notna()
    if repeated := [name for each in (names[used], only) for name, count in Counter(each).items() if count > 1]:
        raise ValueError(f"expected columns with different names, but several are called {listing(repeated)}")
    return read_numbers(frame.set_axis(names, axis=1).loc[:, used], report, options, is_series)
