"""For models in format 1 alone: falling back on a naive forecast while the fitted one is failing."""

import numpy as np
import pandas as pd

from thesis_ext.forecasting.arrays import Floats, Ints
from thesis_ext.forecasting.blend import Blend
from thesis_ext.forecasting.grid import Grid
from thesis_ext.forecasting.level_changes import fallback_weight
from thesis_ext.forecasting.local import SeasonalNaive


def fallback_shares(grid: Grid, blend: Blend, naive: list[SeasonalNaive], origins: Ints) -> Floats:
    """The share of each naive forecast, (origins, naive), judged by errors that are known by each origin.

    At most one has a share, and on a series that behaves as it did in training, hardly ever any.
    """
    layout = grid.layout
    lead = np.array([(layout.horizon + 1) // 2])
    # Whole seasons, so that a quiet night or weekend does not pass for a change.
    window = max(24, layout.horizon, min(layout.seasons[-1], 7 * layout.fill_season))
    places = np.arange(max(origins[0] - window - lead[0], grid.known[0]), origins[-1] + 1)
    parts: list[Blend | SeasonalNaive] = [blend, *naive]
    errors = np.abs(np.hstack([grid.targets(places, lead) - part.forecast(grid, places, lead) for part in parts]))
    recent = pd.DataFrame(errors).shift(lead[0]).rolling(window, min_periods=window // 3).mean().fillna(0.0)
    # Small errors prove nothing, least of all in a sparse count, where the last value is often exact for a while.
    sizes = recent.to_numpy()[origins - places[0]] + (0.1 + 2 * layout.unchanged_share) * layout.changes[0]
    ratios = sizes[:, :1] / sizes[:, 1:]
    best = np.arange(len(naive)) == ratios.argmax(axis=1, keepdims=True)
    return best * fallback_weight(ratios)
