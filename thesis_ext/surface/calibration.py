"""Turning distances into scores that one threshold fits, however many of a row's cells are missing."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from thesis_ext.surface.scaling import Array

_LEVELS = 5
_LEAST_LIMIT = 1e-5  # Smaller residuals are the solver's rounding.

#: From rows to each one's residual, which is positive, and the number of cells that it can be judged by.
Measure = Callable[[Array], tuple[Array, Array]]


@dataclass(frozen=True)
class Calibration:
    """The residual that only a given share of normal rows exceed, for several numbers of spare cells."""

    spare: Array  # Increasing.
    limits: Array

    @classmethod
    def make(cls, rows: Array, varies: Array, measure: Measure, rate: float, rng: np.random.Generator) -> "Calibration":
        """Measure held-out rows as they are, and then with more and more cells hidden."""
        residuals, spare = measure(rows)
        if not (spare > 0).any():
            return cls(np.ones(1), np.full(1, _LEAST_LIMIT))
        typical = int(np.median(spare[spare > 0]))
        limits = {typical: _limit(residuals, rate)}
        # Each row's observed cells, numbered in a random order.
        turn = np.where(np.isnan(rows) | ~varies, np.inf, rng.random(rows.shape)).argsort(1).argsort(1)
        for level in {round(typical * share**2) for share in np.arange(1, _LEVELS) / _LEVELS} - {0, typical} | {1}:
            hidden = (turn < (spare - level)[:, None]) & varies
            limits[level] = _limit(measure(np.where(hidden, np.nan, rows))[0], rate)
        return cls(*np.array(sorted(limits.items()), dtype=np.float64).T)

    @property
    def threshold(self) -> float:
        return -float(self.limits[-1])

    def scores(self, residuals: Array, spare: Array) -> Array:
        """Minus the residual, rescaled to what it would mean in a typical row; −inf if the row could not be judged."""
        scores = -residuals * (self.limits[-1] / np.interp(spare, self.spare, self.limits))
        return np.where(np.isnan(scores), -np.inf, scores)


def _limit(residuals: Array, rate: float) -> float:
    """Weibull's plotting position makes the expected share of fresh rows beyond the limit equal to `rate`."""
    known = residuals[np.isfinite(residuals)]
    return max(_LEAST_LIMIT, float(np.quantile(known, 1 - rate, method="weibull")) if len(known) else 0.0)
