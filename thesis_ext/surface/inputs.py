"""Arrays and DataFrames in, and answers out in the same form."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from pandas.api import types
from sklearn.utils import check_array

from thesis_ext._distributed import World
from thesis_ext.io.columns import find_column, listing
from thesis_ext.surface.rows import as_floats
from thesis_ext.surface.scaling import Array, Summary


@dataclass(frozen=True)
class Input:
    """`values` has one item in each row. For a DataFrame it holds the columns at `positions`, in that order."""

    values: Array
    frame: pd.DataFrame | None = None
    positions: Sequence[int] = ()

    @classmethod
    def of(cls, data: Any, names: Sequence[str] | None = None) -> "Input":
        """Take a DataFrame's columns `names`, wherever they stand, or else all its numeric ones."""
        if isinstance(data, pd.DataFrame):
            positions = _numeric_positions(data) if names is None else _named_positions(data, names)
            values = np.stack([_numbers(data.iloc[:, position]) for position in positions], axis=1)
            return cls(check_array(values, ensure_all_finite=False), data, positions)
        if isinstance(data, torch.Tensor):
            data = (data.float() if data.dtype == torch.bfloat16 else data).detach().cpu().numpy()
        if isinstance(data, np.ma.MaskedArray):
            data = as_floats(data)
        values = check_array(data, ensure_all_finite=False, allow_nd=True)
        if values.dtype == object:
            values = values.astype(np.float64)
        if values.dtype.kind not in "biuf":
            raise ValueError(f"expected an array of real numbers, got one of {values.dtype}")
        return cls(values)

    @property
    def width(self) -> int:
        return math.prod(self.values.shape[1:])

    @property
    def names(self) -> list[str] | None:
        return None if self.frame is None else [str(self.frame.columns[position]) for position in self.positions]

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of the answers: the smallest floating type, from float32, that holds the input exactly."""
        return np.result_type(self.values.dtype, np.float32)

    def checked_summary(self, world: World) -> Summary:
        """The columns' statistics, or a `ValueError` that says why nothing can be learned from them."""
        if len(self.values) < 3:
            raise ValueError(f"expected at least 3 rows to learn from, got n_samples={len(self.values)}")
        summary = Summary.of(self.values, world)
        if (empty := summary.count == 0).any():
            raise ValueError(f"expected a value in every column, but these have none: {self.describe(empty)}")
        if (infinite := ~np.isfinite(summary.spread + summary.mean)).any():
            raise ValueError(
                f"expected finite numbers, with NaN for a gap, but these columns hold inf: {self.describe(infinite)}"
            )
        if (varying := summary.varies.sum()) < 2:
            raise ValueError(f"expected at least 2 columns that vary, got {varying} of n_features={self.width}")
        return summary

    def describe(self, chosen: Array) -> str:
        """The columns where `chosen` is True, for a message."""
        names = self.names
        return listing(names[index] if names else index for index in np.flatnonzero(chosen).tolist())

    def replaced(self, flat: Array) -> Any:
        """The input with these values in place of its own. A DataFrame's other columns stay."""
        if self.frame is None:
            return flat.reshape(self.values.shape)
        frame = self.frame.copy()
        for index, position in enumerate(self.positions):
            frame.isetitem(position, flat[:, index])
        return frame

    def filled(self, flat: Array) -> Any:
        """Like `replaced`, for values that differ only in the gaps: a DataFrame's other cells stay exactly."""
        if self.frame is None:
            return self.replaced(flat)
        frame = self.frame.copy()
        for index, position in enumerate(self.positions):
            if (gaps := np.isnan(self.values[:, index])).any():
                frame.isetitem(position, _filled(frame.iloc[:, position], flat[:, index], gaps))
        return frame

    def alone(self, flat: Array) -> Any:
        """Like `replaced`, without a DataFrame's other columns."""
        return self.replaced(flat) if self.frame is None else self.replaced(flat).iloc[:, sorted(self.positions)]


def _filled(column: "pd.Series[Any]", values: Array, gaps: Array) -> Any:
    """Floats keep their type. Other cells become floats unless that would round them, as it does a `Decimal`."""
    if column.dtype.kind == "f":
        return pd.Series(values).astype(column.dtype).array
    cells = column.to_numpy(object)
    return values if (cells[~gaps] == values[~gaps]).all() else np.where(gaps, values, cells)


def _numeric_positions(frame: pd.DataFrame) -> list[int]:
    kinds = ("integer", "floating", "mixed-integer-float", "decimal")
    positions = [index for index, (_, column) in enumerate(frame.items()) if types.infer_dtype(column) in kinds]
    for position in set(range(frame.shape[1])).difference(positions):
        _refuse_numbers_as_text(frame.iloc[:, position])
    if not positions:
        raise ValueError(f"expected some numeric columns, but there are only {listing(frame.columns) or 'none'}")
    _refuse_repeats([str(frame.columns[position]) for position in positions])
    return positions


def _refuse_numbers_as_text(column: "pd.Series[Any]") -> None:
    """One "?" or a decimal comma makes pandas read measurements as text, which would pass through unnoticed."""
    if types.infer_dtype(column) in ("string", "mixed", "mixed-integer"):
        cells = column.dropna().astype(str).drop_duplicates()
        strays = cells[pd.to_numeric(cells, errors="coerce").isna()]
        fractions = cells.str.fullmatch(r"\s*[-+]?\d+[.,]\d+\s*").sum()  # Whole numbers as text are often labels.
        if 0 < len(strays) <= min(3, len(cells) // 4) or fractions >= max(20, 0.75 * len(cells)):
            raise ValueError(
                f"column {column.name!r} holds numbers as text (it has {listing([*strays[:3]] or cells[:1])}); "
                "use pandas.to_numeric, read_csv's decimal and na_values, or, for labels, astype('category')"
            )


def _named_positions(frame: pd.DataFrame, names: Sequence[str]) -> list[int]:
    labels = [str(label) for label in frame.columns]
    places = {label: position for position, label in enumerate(labels)}
    found = [name if name in places else find_column(places, name) for name in names]
    wanted = set(found)
    _refuse_repeats([label for label in labels if label in wanted])
    _refuse_repeats(found)
    return [places[label] for label in found]


def _refuse_repeats(names: list[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"expected columns with different names, but several are called {listing(repeated)}")


def _numbers(column: "pd.Series[Any]") -> Array:
    try:
        if column.dtype.kind in "mMc":
            raise TypeError(f"it holds {column.dtype}")
        return pd.to_numeric(column).to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"expected numbers in column {column.name!r}: {error}") from None
