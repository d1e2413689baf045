"""Forecasts that repeat the past: the naive baselines, and the starting points of the ridge forecast."""

from dataclasses import dataclass

import numpy as np

from .grid import Grid
from .layout import Floats, Ints, Layout


@dataclass(frozen=True)
class Repeat:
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


def candidate_repeats(layout: Layout) -> list[Repeat]:
    """The last value first, then the recent mean, and each season alone and averaged, with and without a shift."""
    repeats = [Repeat(), Repeat(1, min(layout.reach, 48))]
    for season in layout.seasons:
        for count in (1, min((layout.reach - 1) // season, 7)):
            repeats += [Repeat(season, count), Repeat(season, count, shifted=True)] if season > 1 else []
    return list(dict.fromkeys(repeats))
