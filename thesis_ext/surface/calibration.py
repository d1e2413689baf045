"""Turning each row's oddness into scores that one threshold fits, however many of a row's cells are missing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from thesis_ext.surface.scaling import Array

_LEVELS = 5
_LEAST_LIMIT = 1e-5  # Smaller residuals are the solver's rounding.


class Oddness(NamedTuple):
    """An uncalibrated anomaly score for each row."""

    sizes: Array  # Positive, and NaN for a row that cannot be judged.
    counts: Array  # How many cells each size rests on.
    suspects: Array  # The column that is likeliest to be at fault.


@dataclass(frozen=True)
class Calibration:
    """The oddness that only a given share of normal rows exceed, for several counts of observed cells."""

    spare: Array  # The counts, increasing. Model files hold them under this name.
    limits: Array

    @classmethod
    def make(
        cls, rows: Array, varies: Array, measure: Callable[[Array], Oddness], rate: float, rng: np.random.Generator
    ) -> "Calibration":
        """Measure held-out rows as they are, and then with more and more cells hidden."""
        sizes, counts, _ = measure(rows)
        if not (counts > 0).any():
            return cls(np.ones(1), np.full(1, _LEAST_LIMIT))
        typical = int(np.median(counts[counts > 0]))
        limits = {typical: _limit(sizes, rate)}
        # Each row's observed cells, numbered in a random order.
        ranks = np.where(np.isnan(rows) | ~varies, np.inf, rng.random(rows.shape)).argsort(1).argsort(1)
        for count in {round(typical * share**2) for share in np.arange(1, _LEVELS) / _LEVELS} - {0, typical} | {1}:
            hidden = (ranks < (counts - count)[:, None]) & varies
            limits[count] = _limit(measure(np.where(hidden, np.nan, rows)).sizes, rate)
        return cls(*np.array(sorted(limits.items()), dtype=np.float64).T)

    @property
    def threshold(self) -> float:
        return -float(self.limits[-1])

    def scores(self, oddness: Oddness) -> Array:
        """Minus the oddness, rescaled to what it would mean in a typical row; −inf if the row could not be judged."""
        scores = -oddness.sizes * (self.limits[-1] / np.interp(oddness.counts, self.spare, self.limits))
        return np.where(np.isnan(scores), -np.inf, scores)


def _limit(sizes: Array, rate: float) -> float:
    """Weibull's plotting position makes the expected share of fresh rows beyond the limit equal to `rate`."""
    known = sizes[np.isfinite(sizes)]
    return max(_LEAST_LIMIT, float(np.quantile(known, 1 - rate, method="weibull")) if len(known) else 0.0)
