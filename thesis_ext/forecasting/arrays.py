"""Array types, and helpers for arrays of indices."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Bools = NDArray[np.bool_]
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

_CHUNK = 2048


def chunks(origins: Ints) -> Iterator[Ints]:
    """Pieces of `origins` that are small enough to forecast at once."""
    return (origins[first : first + _CHUNK] for first in range(0, len(origins), _CHUNK))


def last_of_series(series: Ints) -> Ints:
    """For each element of the sorted labels `series`, the index of the last one with its label."""
    return np.searchsorted(series, series, "right") - 1


def sample(origins: Ints, most: int) -> Ints:
    """At most `most` of `origins`, sorted. A fixed draw: evenly spaced ones could all fall on the same hour."""
    return np.sort(origins if len(origins) <= most else np.random.default_rng(0).choice(origins, most, replace=False))


def log_spaced(last: int, count: int, dense: int) -> Ints:
    """At most `count` whole numbers from 1 to `last`: each one up to `dense`, then ever farther apart."""
    if last <= count:
        return np.arange(1, last + 1)
    sparse = np.rint(np.geomspace(max(dense, 1), last, count - dense + (dense > 0)))
    return np.union1d(np.arange(1, dense + 1), sparse).astype(np.int64)
