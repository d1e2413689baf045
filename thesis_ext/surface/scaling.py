"""Between the data's own units and the surface's."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from thesis_ext._distributed import World
from thesis_ext.surface.rows import blocks

Array = NDArray[Any]
Scale = Literal["auto", "standard", "range", "none"]
_CONSTANT_UNIT = 1e-3  # Of a constant column's value, so that any real change in it shows.


def flat_float(x: Array) -> Array:
    """A float64 copy with one row for each item."""
    return x.reshape(len(x), -1).astype(np.float64)


@dataclass(frozen=True)
class Summary:
    """Each column's observed cells. Where there are none, the other figures mean nothing."""

    count: Array
    mean: Array
    spread: Array
    low: Array
    high: Array

    @classmethod
    def of(cls, x: Array, world: World) -> "Summary":
        """Two passes, a block at a time: exact at any offset, and never holding all of a memory-mapped array."""
        parts = blocks(len(x), x[0].size)[world.shard]
        count, total, squares = np.zeros((3, x[0].size))
        low, high = np.full((2, x[0].size), np.nan)
        with np.errstate(over="ignore", invalid="ignore"):
            for part in parts:
                values = flat_float(x[part])
                count += (values == values).sum(0)
                total += np.nansum(values, 0)
                low, high = np.fmin(low, np.fmin.reduce(values)), np.fmax(high, np.fmax.reduce(values))
            count, total = np.sum(world.gather((count, total)), axis=0)
            low, high = np.fmin.reduce(world.gather(low)), np.fmax.reduce(world.gather(high))
            mean = np.where(low == high, low, total / count)
            width = np.where(high > low, high - low, 1.0)
            for part in parts:
                squares += np.nansum(np.square((flat_float(x[part]) - mean) / width), 0)
            return cls(count, mean, width * np.sqrt(np.sum(world.gather(squares), axis=0) / count), low, high)

    @property
    def varies(self) -> Array:
        return self.high > self.low

    @property
    def within_unit_range(self) -> bool:
        return bool(self.low.min() >= 0 and self.high.max() <= 1)


def resolve_scale(scale: Scale, summary: Summary, is_bytes: bool) -> Scale:
    """Data within [0, 1] keep their units, and the columns of an array of bytes share theirs, as pixels do."""
    if scale not in get_args(Scale):
        raise ValueError(f"expected scale to be one of {', '.join(map(repr, get_args(Scale)))}, got {scale!r}")
    if scale != "auto":
        return scale
    return "none" if summary.within_unit_range else "range" if is_bytes else "standard"


@dataclass(frozen=True)
class Scaling:
    """x ↦ (x − offset) / unit, in float64, so that a large offset costs no digits."""

    offset: Array
    unit: Array
    mean: Array  # In the data's units.
    varies: Array  # False for a column that was constant.

    @classmethod
    def make(cls, scale: Scale, summary: Summary) -> "Scaling":
        offset, unit = np.zeros_like(summary.mean), np.ones_like(summary.mean)
        if scale == "range":
            offset += summary.low.min()
            unit *= summary.high.max() - summary.low.min()
        elif scale == "standard":
            offset = summary.mean
            unit = np.where(summary.varies, summary.spread, _CONSTANT_UNIT * np.where(offset == 0, 1, abs(offset)))
        return cls(offset, unit, summary.mean, summary.varies)

    def forward(self, x: Array) -> Array:
        """Flat float32 rows in the surface's units."""
        values = flat_float(x)
        with np.errstate(over="ignore"):  # The layer flags a row that becomes infinite.
            values -= self.offset
            values /= self.unit
            return values.astype(np.float32)

    def inverse(self, points: Array) -> Array:
        """Flat float64 rows in the data's units."""
        values = flat_float(points) * self.unit + self.offset
        return np.where(self.varies | np.isnan(values), values, self.mean)


@dataclass(frozen=True)
class ScaledRows:
    """The rows `numbers` of x, scaled as they are read."""

    x: Array
    numbers: Array
    scaling: Scaling

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Array | slice) -> Array:
        return self.scaling.forward(self.x[self.numbers[rows]])
