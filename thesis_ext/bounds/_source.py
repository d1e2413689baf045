"""Where a run's training and test rows come from: a function that samples a population, or a finite data set."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from thesis_ext._checks import whole_number

Rows = NDArray[np.int64]

_FORMS = "rows in an array, tensor, list or DataFrame, or a tuple or dict of those"


class Source:
    """Draws n training rows and `n_test` test rows together, so that no row is in both unless `replace` is set.

    Attributes:
        n_test: by default n, or all the rows that a data set has left if those are fewer.
        independent: whether the drawn rows are independent, as the theorems assume.
        scope: which population the results describe, to follow an estimate's target.
    """

    def __init__(self, sample: Any, n: int, n_test: int | None = None, replace: bool = False) -> None:
        self.sample, self.n, self.replace = _map_parts(_row_major, sample), whole_number("n", n, 1), replace
        self.n_test = self.n if n_test is None else whole_number("n_test", n_test, 1)
        self.independent, self.scope = callable(sample) or replace, ""
        if callable(sample):
            return
        size = _size(sample)
        if size is None:
            raise ValueError(f"expected a function sample(n, rng) or {_FORMS}, got {type(sample).__name__}")
        if not size:
            raise ValueError("the data set has no rows")
        if replace:
            seen = 1 - (1 - 1 / size) ** self.n
            self.scope = (
                f", for draws with replacement from these {size:,} rows ({seen:.0%} of test rows were trained on)"
            )
            return
        if n_test is None:
            self.n_test = max(1, min(self.n, size - self.n))
        if self.n + self.n_test > size:
            raise ValueError(
                f"training on n = {self.n:,} rows and testing on {self.n_test:,} more takes "
                f"{self.n + self.n_test:,} rows, but the data set has {size:,}"
            )
        self.scope = f", for training on a random {self.n:,} of these {size:,} rows and testing on the others"

    def draw(self, rng: np.random.Generator) -> tuple[Any, Rows, Rows]:
        """Data, and the numbers of the training rows and of the test rows in it, all in random order."""
        data = self._data(rng)
        if _size(data) is None:
            raise ValueError(f"sample must return {_FORMS}, not {type(data).__name__}")
        return data, *self._choose(data, rng)

    def split(self, rng: np.random.Generator) -> tuple[Any, Any]:
        """A training set and a test set. Samples that have no rows to divide, such as a DataLoader, are drawn apart."""
        data = self._data(rng)
        if _size(data) is None:
            return self.sample(self.n, rng), self.sample(self.n_test, rng)
        train, test = self._choose(data, rng)
        return take(data, train), take(data, test)

    def _data(self, rng: np.random.Generator) -> Any:
        if not callable(self.sample):
            return self.sample
        wanted = self.n + self.n_test
        data = _map_parts(_row_major, self.sample(wanted, rng))
        if (size := _size(data)) not in (None, wanted):
            raise ValueError(
                f"sample({wanted}, rng) must return {wanted} rows, {self.n} to train on and {self.n_test} to hold out, "
                f"but gave {size}; if your rows are limited, pass the data set itself in place of the function"
            )
        return data

    def _choose(self, data: Any, rng: np.random.Generator) -> tuple[Rows, Rows]:
        rows = rng.choice(_size(data) or 0, self.n + self.n_test, replace=self.replace)
        return rows[: self.n], rows[self.n :]


def take(data: Any, index: int | Rows) -> Any:
    """One row, or several in the same kind of container."""

    def rows(part: Any) -> Any:
        if isinstance(part, list) and not isinstance(index, int):
            return [part[i] for i in index]
        return getattr(part, "iloc", part)[index]

    return _map_parts(rows, data)


def _map_parts(function: Callable[[Any], Any], data: Any) -> Any:
    """Apply `function` to each part of a tuple or dict, or else to the data as a whole."""
    if isinstance(data, dict):
        return {name: _map_parts(function, part) for name, part in data.items()}
    if isinstance(data, tuple):
        return getattr(data, "_make", tuple)(_map_parts(function, part) for part in data)
    return function(data)


def _row_major(part: Any) -> Any:
    """Other sparse formats cannot be indexed by row, or read the whole matrix each time."""
    return part.tocsr() if sparse.issparse(part) else part


def _size(data: Any) -> int | None:
    """The number of rows, or None if `take` cannot divide the data."""
    if isinstance(data, tuple | dict):
        sizes = [_size(part) for part in (data.values() if isinstance(data, dict) else data)]
        if not sizes or None in sizes:
            return None
        if len(set(sizes)) > 1:
            raise ValueError(f"the parts of the data have inconsistent numbers of rows: {sizes}")
        return sizes[0]
    if isinstance(data, list):
        return len(data)
    return next(iter(getattr(data, "shape", ())), None)
