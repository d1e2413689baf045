"""Arrays and DataFrames in, and answers out in the same form."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.utils import check_array

from thesis_ext._distributed import World
from thesis_ext.io.columns import find_columns, listing
from thesis_ext.io.frames import frame_numbers, from_polars, is_polars
from thesis_ext.io.options import TableOptions
from thesis_ext.io.reader.numbers import NUMBER_TYPES
from thesis_ext.io.report import Report
from thesis_ext.surface.categories import Categories, filled_labels, level_numbers, position_of
from thesis_ext.surface.rows import as_floats, blocks
from thesis_ext.surface.scaling import Array, Summary


@dataclass(frozen=True)
class Input:
    """`values` has one item in each row. For a DataFrame it holds the columns at `positions`, in that order."""

    values: Array
    frame: pd.DataFrame | None = None
    positions: Sequence[int] = ()
    reading: Report = field(default_factory=Report)
    frame_type: type | None = None  # Of a polars frame, which is answered with one.

    @classmethod
    def of(cls, data: Any, options: TableOptions) -> "Input":
        """Take a DataFrame's measurements by the reader's rules: any `columns` of `options`, in their order."""
        if isinstance(frame := from_polars(data), pd.DataFrame):
            numbers = frame_numbers(frame, options, report := Report(), is_series=False)
            if not report.columns:
                raise ValueError(f"expected some numeric columns, but found none{report.why_left_out()}")
            places = {str(label): position for position, label in enumerate(frame.columns)}
            report.warnings += [
                f"column {name!r} is not modelled ({why}); if it holds measurements, name it with numeric="
                for name, why in report.left_out.items()
                if why in ("identifiers", "times", "empty") and frame.dtypes.iloc[places[name]].kind in "iuf"
            ]
            names = find_columns(report.columns, options.get("columns") or report.columns)
            values = check_array(numbers[names].to_numpy(), order="C", ensure_all_finite=False)
            return cls(values, frame, [places[name] for name in names], report, type(data) if is_polars(data) else None)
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

    def table(self, categories: Categories) -> Array:
        """The values, followed by the level numbers of the `categories`. A column that the input lacks is all gaps."""
        if not categories:
            return self.values
        numbers = np.full((len(self.values), len(categories)), np.nan)
        for index, (name, levels) in enumerate(categories.items()):
            if self.frame is not None and (position := position_of(self.frame, name)) is not None:
                numbers[:, index] = level_numbers(self.frame.iloc[:, position], levels)
        return np.hstack([self.values.reshape(len(numbers), -1), numbers])

    def parts(self, categories: Categories) -> Iterator[Any]:
        """The names, then the table a block at a time: all that processes must agree on."""
        yield self.names, categories
        table = self.table(categories)
        yield from (table[block] for block in blocks(len(table), self.width))

    def checked_summary(self, categories: Categories, world: World) -> Summary:
        """The columns' statistics, or a `ValueError` that says why nothing can be learned from them."""
        world.require_same("rows", self.parts(categories))
        if len(self.values) < 3:
            raise ValueError(f"expected at least 3 rows to learn from, got n_samples={len(self.values)}")
        summary = Summary.of(self.values, world)
        if (empty := summary.count == 0).any():
            raise ValueError(f"expected a value in every column, but these have none: {self.describe(empty)}")
        if (infinite := ~np.isfinite(summary.spread + summary.mean)).any():
            raise ValueError(
                f"expected finite numbers, with NaN for a gap, but these columns hold inf: {self.describe(infinite)}"
            )
        return summary

    def describe(self, chosen: Array) -> str:
        """The columns where `chosen` is True, for a message."""
        names = self.names
        return listing(names[index] if names else index for index in np.flatnonzero(chosen).tolist())

    def answer(self, frame: pd.DataFrame) -> Any:
        """A table of answers as the input's kind of DataFrame."""
        return self.frame_type(frame) if self.frame_type else frame

    def replaced(self, flat: Array, alone: bool = False) -> Any:
        """The input with these values in place of its own. A DataFrame's other columns stay, unless `alone`."""
        if self.frame is None:
            return flat.reshape(self.values.shape)
        frame = self.frame.copy()
        for index, position in enumerate(self.positions):
            frame.isetitem(position, flat[:, index])
        return self.answer(frame.iloc[:, sorted(self.positions)] if alone else frame)

    def filled(self, flat: Array, categories: Categories) -> Any:
        """Like `replaced`, for a `table` that differs only in the gaps: a DataFrame's other cells stay exactly."""
        if self.frame is None:
            return self.replaced(flat[:, : self.width])
        frame = self.frame.copy()
        for index, (name, levels) in enumerate(categories.items(), self.width):
            if (place := position_of(frame, name)) is not None:
                labels: Any = filled_labels(frame.iloc[:, place], levels, flat[:, index])
                frame.isetitem(place, labels)
        for index, position in enumerate(self.positions):
            if (gaps := np.isnan(self.values[:, index])).any():
                frame.isetitem(position, _filled(frame.iloc[:, position], flat[:, index], gaps))
        return self.answer(frame)


def _filled(column: "pd.Series[Any]", values: Array, gaps: Array) -> Any:
    """Floats keep their type, as do integers that can hold the fills.

    Other cells become floats unless that would round them, as it does a `Decimal`.
    """
    if column.dtype.kind in "iu":
        with suppress(TypeError, ValueError, OverflowError):
            integers, fills = column.array.copy(), pd.Series(values[gaps]).astype(column.dtype)
            integers[gaps] = fills.array
            if (fills == values[gaps]).all():
                return integers
    if column.dtype.kind == "f":
        return pd.Series(values).astype(column.dtype).array
    if pd.api.types.infer_dtype(column) not in NUMBER_TYPES:
        return values
    cells = column.to_numpy(object)
    return values if (cells[~gaps] == values[~gaps]).all() else np.where(gaps, values, cells)
