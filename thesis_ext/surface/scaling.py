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
_LEAST_PIXELS, _MOST_SHADES = 64, 256
_SAMPLE_CELLS = 2**22
# A gross outlier lies beyond the central 90% of its column by three times that part's width.
_TAIL, _FENCE = 0.05, 3
_MOST_SKEW = 2  # That of an exponential distribution.
_INDICATOR = 2  # The step of a level's indicator, which gives an even split unit variance.
NO_LIMIT = np.finfo(np.float64).max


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
    whole: Array  # Whether all are whole numbers.

    @classmethod
    def of(cls, x: Array, world: World) -> "Summary":
        """Two passes, a block at a time: exact at any offset, and never holding all of a memory-mapped array."""
        parts = blocks(len(x), x[0].size)[world.shard]
        count, total, squares, fractions = np.zeros((4, x[0].size))
        low, high = np.full((2, x[0].size), np.nan)
        with np.errstate(over="ignore", invalid="ignore"):
            for part in parts:
                values = flat_float(x[part])
                count += (values == values).sum(0)
                total += np.nansum(values, 0)
                fractions += (values > np.floor(values)).sum(0)
                low, high = np.fmin(low, np.fmin.reduce(values)), np.fmax(high, np.fmax.reduce(values))
            count, total, fractions = np.sum(world.gather((count, total, fractions)), axis=0)
            low, high = np.fmin.reduce(world.gather(low)), np.fmax.reduce(world.gather(high))
            mean = np.where(low == high, low, total / count)
            width = np.where(high > low, high - low, 1.0)
            for part in parts:
                squares += np.nansum(np.square((flat_float(x[part]) - mean) / width), 0)
            spread = width * np.sqrt(np.sum(world.gather(squares), axis=0) / count)
        return cls(count, mean, spread, low, high, fractions == 0)

    @property
    def varies(self) -> Array:
        return self.high > self.low

    @property
    def within_unit_range(self) -> bool:
        return bool(self.low.min() >= 0 and self.high.max() <= 1)


def resolve_scale(scale: Scale, summary: Summary, array: Array | None) -> Scale:
    """Pixels share their units, and keep them if those are [0, 1]. For a DataFrame, `array` is None."""
    if scale not in get_args(Scale):
        raise ValueError(f"expected scale to be one of {', '.join(map(repr, get_args(Scale)))}, got {scale!r}")
    if scale != "auto":
        return scale
    if array is None or not _holds_images(array):
        return "standard"
    return "none" if summary.within_unit_range else "range" if array.dtype == np.uint8 else "standard"


def _holds_images(x: Array) -> bool:
    """Whether rows have several axes, or are long and share a few shades, as flattened images do."""
    if x.ndim > 2:
        return True
    some = x[:: len(x) // _MOST_SHADES + 1]
    return x.shape[1] >= _LEAST_PIXELS and len(np.unique(some[some == some])) <= _MOST_SHADES


@dataclass(frozen=True)
class Scaling:
    """x ↦ (g(x) − offset) / unit, in float64, so that a large offset costs no digits.

    g(x) is log(1 + x / knee) for a skewed amount, and otherwise x. A row may end in the level numbers of categorical
    columns, which become one indicator for each level.
    """

    offset: Array
    unit: Array
    knee: Array  # Where the logarithm takes over from a straight line; 0 where there is none.
    varies: Array  # False for a column that was constant.
    # Of the cells that are not gross outliers, in the data's units.
    whole: Array
    binary: Array  # Whether all are `low` or `high`.
    mean: Array
    spread: Array
    low: Array
    high: Array
    fences: Array  # (2, columns), Tukey-style limits beyond which a cell is a gross outlier.
    levels: tuple[int, ...] = ()  # How many each categorical column has.

    @classmethod
    def make(cls, scale: Scale, x: Array, summary: Summary, levels: tuple[int, ...] = ()) -> "Scaling":
        """Standardising leaves gross outliers out. It looks for them in a sample that is the same in all processes."""
        width = len(summary.mean)
        offset, unit, knee = np.zeros(width), np.ones(width), np.zeros(width)
        mean, spread, low, high = (each.copy() for each in (summary.mean, summary.spread, summary.low, summary.high))
        whole, binary = summary.whole.copy(), np.zeros(width, bool)
        fences = np.outer([-NO_LIMIT, NO_LIMIT], unit)
        if scale == "range":
            offset += low.min()
            unit *= high.max() - low.min()
        elif scale == "standard":
            spread = np.where(summary.varies, spread, _CONSTANT_UNIT * np.where(mean == 0, 1, abs(mean)))
            offset, unit = mean.copy(), spread.copy()
            rows = np.random.default_rng(0).choice(len(x), min(len(x), _SAMPLE_CELLS // width + 100), replace=False)
            for column, cells in enumerate(flat_float(x[np.sort(rows)]).T):
                cells = cells[~np.isnan(cells)]
                if len(cells) == 0 or np.ptp(cells) == 0:
                    continue
                knee[column] = _knee(cells)
                first, last = fences[:, column] = _fences(cells, knee[column])
                inliers = cells[(cells >= first) & (cells <= last)]
                mean[column], spread[column] = _moments(inliers)
                offset[column], unit[column] = _moments(_compressed(inliers, knee[column]))
                if low[column] < first or high[column] > last:
                    whole[column] = (inliers == inliers.round()).all()
                low[column] = low[column] if low[column] >= first else inliers.min()
                high[column] = high[column] if high[column] <= last else inliers.max()
                binary[column] = np.isin(inliers, [low[column], high[column]]).all()
        return cls(offset, unit, knee, summary.varies, whole, binary, mean, spread, low, high, fences, levels)

    @property
    def width(self) -> int:
        """The number of numeric columns, which come first."""
        return len(self.unit)

    @property
    def cell_columns(self) -> Array:
        """For each cell of a scaled row, the column that it comes from."""
        return np.arange(self.columns).repeat([1] * self.width + list(self.levels))

    @property
    def columns(self) -> int:
        """The number of all columns, numeric and categorical."""
        return self.width + len(self.levels)

    def without_outliers(self, x: Array) -> Array:
        """Flat float64 rows with NaN for each gross outlier."""
        values = flat_float(x)
        numbers = values[:, : self.width]
        numbers[(numbers < self.fences[0]) | (numbers > self.fences[1])] = np.nan
        return values

    def standardised(self, numbers: Array) -> Array:
        """The numeric columns in the surface's units."""
        return (_compressed(numbers, self.knee) - self.offset) / self.unit

    def forward(self, x: Array) -> Array:
        """Flat float32 rows in the surface's units."""
        values = flat_float(x)
        with np.errstate(over="ignore"):  # A row that becomes infinite is flagged.
            parts = [self.standardised(values[:, : self.width])]
            for numbers, count in zip(values[:, self.width :].T[..., None], self.levels, strict=True):
                indicators = _INDICATOR * ((numbers == np.arange(count)) - 1 / count)
                parts.append(np.where(np.isnan(numbers), np.nan, indicators))
            return np.concatenate(parts, axis=1, dtype=np.float32)

    def inverse(self, points: Array) -> Array:
        """The numeric columns, as flat float64 rows in the data's units."""
        values = _expanded(flat_float(points)[:, : self.width] * self.unit + self.offset, self.knee)
        return np.where(self.varies | np.isnan(values), values, self.mean)

    def fills(self, points: Array) -> Array:
        """Like `inverse`, but with values that each column has been seen to allow, and with the likeliest levels."""
        values, cell_columns = self.inverse(points), self.cell_columns
        levels = [points[:, cell_columns == self.width + index].argmax(1) for index in range(len(self.levels))]
        return np.column_stack([self.nearest_allowed(np.where(np.isnan(values), self.mean, values)), *levels])

    def nearest_allowed(self, values: Array) -> Array:
        """The nearest numbers, in the data's units, that each numeric column has been seen to allow."""
        values = values.clip(self.low, self.high)
        ends = np.where(values > self.low / 2 + self.high / 2, self.high, self.low)
        return np.where(self.binary, ends, np.where(self.whole, values.round() + 0.0, values))


def _compressed(values: Array, knee: Any) -> Array:
    if not np.any(knee):
        return values
    return np.where(knee > 0, np.sign(values) * np.log1p(abs(values) / np.where(knee > 0, knee, 1)), values)


def _expanded(values: Array, knee: Any) -> Array:
    if not np.any(knee):
        return values
    with np.errstate(over="ignore"):
        return np.where(knee > 0, np.sign(values) * np.expm1(abs(values) * (knee > 0)) * knee, values)


def _moments(cells: Array) -> tuple[float, float]:
    """The mean and the deviation of cells that vary, without squaring numbers that may overflow."""
    mean, width = cells.mean(), np.ptp(cells)
    return mean, width * ((cells - mean) / width).std()


def _varied(cells: Array) -> Array:
    """The cells without the value that most of them have, if there is one: often 0, for "none"."""
    others = cells[cells != np.median(cells)]
    return others if 2 * len(others) < len(cells) else cells


def _fences(cells: Array, knee: float = 0.0) -> Array:
    """Where a column's gross outliers begin."""
    varied, median = _varied(cells), np.median(cells)
    first, last = np.quantile(varied, _TAIL, method="higher"), np.quantile(varied, 1 - _TAIL, method="lower")
    low, high = _compressed(np.array([min(first, median), max(last, median)]), knee)
    if not high > low:
        return np.array([-NO_LIMIT, NO_LIMIT])
    return _expanded(np.array([low - _FENCE * (high - low), high + _FENCE * (high - low)]), knee).clip(max=NO_LIMIT)


def _knee(cells: Array) -> float:
    """The mean of an amount that is skewed even without its gross outliers; 0 for any other column."""
    low, high = _fences(cells)
    inliers = cells[(cells >= low) & (cells <= high)]
    if inliers.min() < 0 or np.ptp(varied := _varied(inliers)) == 0:
        return 0.0
    mean, spread = _moments(varied)
    return mean if np.mean(((varied - mean) / spread) ** 3) > _MOST_SKEW else 0.0


@dataclass(frozen=True)
class ScaledRows:
    """The rows `numbers` of x, scaled as they are read, with gaps for gross outliers."""

    x: Array
    numbers: Array
    scaling: Scaling

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Array | slice) -> Array:
        return self.scaling.forward(self.scaling.without_outliers(self.x[self.numbers[rows]]))
