"""A table's categorical columns, as the numbers of their levels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from thesis_ext.io.columns import fold
from thesis_ext.io.options import as_saved
from thesis_ext.io.reader.numbers import is_missing
from thesis_ext.io.report import Report

Level = str | bool | int | float
Categories = Mapping[str, list[Level]]  # By column.
_MOST_LEVELS = 12
_LEAST_ROWS = 5  # Of a level. A rarer one teaches nothing, and a model file should not name it.


def label_columns(report: Report) -> list[str]:
    """The columns that the reader left out for holding words, truth values or categories."""
    return [name for name, why in report.left_out.items() if why.startswith(("text", "it holds categorical"))]


def find_categories(frame: pd.DataFrame, report: Report) -> dict[str, list[Level]]:
    """The levels of each column of labels that has few, the commonest first. A word such as "n/a" is not a level."""
    found: dict[str, list[Level]] = {}
    names = set(label_columns(report))
    for name, column in frame.items():
        if str(name) not in names or not all(isinstance(as_saved(cell), Level) for cell in column.dropna()[:100]):
            continue
        counts = column.dropna().astype(object).value_counts()
        counts = counts[counts >= _LEAST_ROWS]
        levels: dict[str, Level] = {}
        for level in map(as_saved, counts.index):
            if not is_missing(str(level)):
                levels.setdefault(_key(level), level)
        if 2 <= len(levels) <= _MOST_LEVELS and counts.sum() >= column.count() / 2:
            found[str(name)] = list(levels.values())
    return found


def position_of(frame: pd.DataFrame, name: str) -> int | None:
    """Where the column is, whatever its case or padding. New rows may lack it."""
    labels = list(map(str, frame.columns))
    return next((at for key in (str, fold) for at, label in enumerate(labels) if key(label) == key(name)), None)


def level_numbers(column: "pd.Series[Any]", levels: list[Level]) -> NDArray[np.float64]:
    """Each cell's place in `levels`, or NaN."""
    indices, cells = pd.factorize(column)
    places = {_key(level): place for place, level in enumerate(levels)}
    return np.array([*(places.get(_key(cell), np.nan) for cell in cells), np.nan])[indices]


def filled_labels(column: "pd.Series[Any]", levels: list[Level], numbers: NDArray[Any]) -> "pd.Series[Any]":
    """The column with these levels in its empty cells. It keeps its type if that can hold them."""
    gaps = (column.isna() | (column.astype(str).str.strip() == "")).to_numpy(bool)
    if not gaps.any():
        return column
    spelt = {_key(cell): cell for cell in column[~gaps].unique()}
    cells = column.to_numpy(object, copy=True)
    cells[gaps] = np.array([spelt.get(_key(level), level) for level in levels], object)[numbers[gaps].astype(int)]
    filled = pd.Series(cells, column.index, object)
    if isinstance(column.dtype, pd.CategoricalDtype):
        known = column.cat.categories
        new = [level for level in filled.unique() if level not in known]
        return filled.astype(column.cat.add_categories(new).dtype if new else column.dtype)
    if column.dtype.kind == "f" or str(column.dtype).startswith("null"):  # The types that an empty column gets.
        return filled.infer_objects()
    return filled.astype(column.dtype)


def _key(level: object) -> str:
    """The same for a level in a file and in a DataFrame, in which a gap turns whole numbers into floats."""
    return fold(level).removesuffix(".0")
