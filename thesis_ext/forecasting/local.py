"""Forecasts from a series' own past alone: the naive baselines, and the bases of the ridge forecast."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from thesis_ext.forecasting.arrays import Floats, Ints
from thesis_ext.forecasting.grid import Grid

_MOST_SMOOTHED = 5_000_000  # Steps times the season, which the smoother's time and memory grow with.


@dataclass(frozen=True)
class SeasonalNaive:
    """The mean of the last `count` seasons, repeated. The default repeats the last value."""

    season: int = 1
    count: int = 1
    shifted: bool = False  # Whether to add how far the last value lies from the same mean.

    def forecast(self, grid: Grid, origins: Ints, leads: Ints) -> Floats:
        """The scaled target, (origins, leads)."""
        phases, phase_of_lead = np.unique(-leads % self.season, return_inverse=True)
        forecast = self._mean(grid, origins[:, None] - phases)[:, phase_of_lead]
        if self.shifted:
            forecast += (grid.filled[origins] - self._mean(grid, origins - self.season))[:, None]
        return forecast

    def _mean(self, grid: Grid, places: Ints) -> Floats:
        return sum((grid.filled[places - back * self.season] for back in range(self.count)), np.zeros(())) / self.count


@dataclass(frozen=True)
class Smoothing:
    """Exponential smoothing, with its trend multiplied by `trend`."""

    trend: float = 1.0

    def forecast(self, grid: Grid, origins: Ints, leads: Ints) -> Floats:
        """The scaled target, (origins, leads)."""
        return grid.smoother.forecast(origins, leads, self.trend)


Local = SeasonalNaive | Smoothing


def local_from_dict(fields: dict[str, Any]) -> Local:
    return Smoothing(**fields) if "trend" in fields else SeasonalNaive(**fields)


def local_forecasts(grid: Grid) -> list[Local]:
    """Smoothing, which is the default; the last value; the recent mean; and each season alone and averaged."""
    layout = grid.layout
    smoothing = [Smoothing(), Smoothing(0.0)] if len(grid.known) * layout.seasons[0] <= _MOST_SMOOTHED else []
    forecasts: list[Local] = [*smoothing, SeasonalNaive(), SeasonalNaive(1, min(layout.lookback, 48))]
    for season in layout.seasons:
        for count in (1, min((layout.lookback - 1) // season, 7)):
            forecasts += (
                [SeasonalNaive(season, count), SeasonalNaive(season, count, shifted=True)] if season > 1 else []
            )
    return list(dict.fromkeys(forecasts))
