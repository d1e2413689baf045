"""The network's part of a forecast: a `CausalIB` that predicts the linear forecast's errors, and their spread."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thesis_ext.bottleneck import CausalIB
from thesis_ext.forecasting.arrays import Floats, Ints, last_of_series, log_spaced
from thesis_ext.forecasting.blend import Blend
from thesis_ext.forecasting.grid import Grid
from thesis_ext.forecasting.layout import WINDOW, Layout
from thesis_ext.forecasting.local import SeasonalNaive, Smoothing

STRIDE = WINDOW // 2  # A window yields forecasts for its second half, so each has read at least this many steps.
_MOST_DEVIATIONS = 8.0
_LINEAR = 0.5  # Deviations, past which a long table's errors are compressed.
_PATHS = 8
_MOST_SIDE = 64  # Columns of side information for the inputs known ahead.


@dataclass(frozen=True)
class Correction:
    """A trained network, and the weights that validation gave its mean and its spread."""

    network: CausalIB
    units: Floats  # (network leads,): the usual size of the linear forecast's errors, at usual volatility
    weight: float  # The share of the predicted error that is added to the forecast.
    power: float  # Intervals widen with this power of the predicted spread.

    def forecast(self, grid: Grid, blend: Blend, origins: Ints) -> tuple[Floats, Floats]:
        """What to add to the linear forecast, and a factor on the interval's width; both (origins, horizon)."""
        series = grid.series[origins]
        back = (origins[last_of_series(series)] - origins) % STRIDE
        ends, window = np.unique(origins + back, return_inverse=True)
        steps = ends[:, None] + np.arange(1 - WINDOW, 1)
        places, where = np.unique(steps.ravel(), return_inverse=True)
        x, side = (as_tensor(each[where.reshape(steps.shape)]) for each in network_inputs(grid, blend, places))
        mean, std, _ = self.network.predict(x, side, samples=_PATHS)
        mean_at, std_at = (each.numpy()[window, WINDOW - 1 - back].astype(np.float64) for each in (mean, std))
        if grid.layout.series:
            mean_at, std_at = _expanded(mean_at), (_expanded(mean_at + std_at) - _expanded(mean_at - std_at)) / 2
        change = self.weight * mean_at * self.units * grid.volatility[origins, None]
        return _at_every_lead(change, grid.layout), _at_every_lead(std_at.clip(0.1) ** self.power, grid.layout)


def network_leads(layout: Layout) -> Ints:
    """The leads that the network predicts: all of them, up to a horizon of 128. The others are interpolated."""
    return log_spaced(layout.horizon, 128, 64)


def network_inputs(grid: Grid, blend: Blend, places: Ints) -> tuple[Floats, Floats]:
    """The encoder's input and the decoder's side information at each place.

    Both hold the calendar, and the side information holds the inputs known ahead.
    Levels and the longer cycles are given only if the ridge forecast found them useful. Otherwise they tell the
    network little but the date, and it would learn the training rows by heart.
    """
    layout = grid.layout
    cycles = [cycle for cycle in layout.cycles if cycle in blend.ridge.penalties or cycle == "day"]
    calendar = np.hstack([np.empty((len(places), 0)), *(grid.fourier_terms(places, cycle, 2) for cycle in cycles)])
    leads = log_spaced(layout.horizon, 4, 0)
    movement = layout.changes[0] * grid.volatility[places, None]
    target = grid.filled[:, None]
    outlook = blend.forecast(grid, places, leads)
    columns = [
        (target[places] - target[places - 1]) / movement,
        (outlook - target[places]) / (movement * np.sqrt(leads)),
        *(_shape(grid, places, outlook, leads) if layout.series else _levels(grid, blend, places)),
        np.isnan(grid.target[places, None]),
        (grid.others[places] - grid.others[places - 1]) / (2 * np.array(layout.changes[1:])),
        _level(grid.others, places, layout, "other columns' levels" in blend.ridge.penalties),
        grid.stale[places].sum(axis=1, keepdims=True) / max(grid.stale.shape[1], 1),
        calendar,
    ]
    count = max(_MOST_SIDE // max(len(layout.future), 1), 2)
    ahead = grid.inputs[places[:, None] + log_spaced(layout.horizon, count, 0)].reshape(len(places), -1)
    return np.hstack(columns).clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS), np.hstack([calendar, ahead])


def network_targets(errors: Floats, layout: Layout) -> Floats:
    """What the network predicts of errors in their usual size.

    Those of many series have heavy tails, which would pull the mean about. Compressed, it lies near the median.
    """
    errors = errors.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
    return np.arcsinh(errors / _LINEAR) / np.arcsinh(1 / _LINEAR) if layout.series else errors


def _expanded(targets: Floats) -> Floats:
    """The inverse of a long table's `network_targets`."""
    most = np.arcsinh(_MOST_DEVIATIONS / _LINEAR)
    return _LINEAR * np.sinh((targets * np.arcsinh(1 / _LINEAR)).clip(-most, most))


def as_tensor(values: NDArray[np.floating]) -> Tensor:
    return torch.from_numpy(values.astype(np.float32))


def _levels(grid: Grid, blend: Blend, places: Ints) -> list[Floats]:
    """Where a lone series stands, and how much it moves."""
    level = _level(grid.filled[:, None], places, grid.layout, "level" in blend.ridge.penalties)
    return [level, np.log(grid.volatility[places, None])]


def _shape(grid: Grid, places: Ints, outlook: Floats, leads: Ints) -> list[Floats]:
    """What tells one series of a long table from another, whatever their scales."""
    layout, movement, last = grid.layout, grid.volatility[places, None], grid.filled[places, None]
    season, one = layout.seasons[0], np.array([1])
    rivals = [each.forecast(grid, places, leads) for each in (Smoothing(), Smoothing(0.0), SeasonalNaive(season))]
    height = (last - grid.smoother.zero[places, None]) / movement
    return [
        *((rival - outlook) / movement for rival in rivals),
        (last - Smoothing().forecast(grid, places - 1, one)) / movement,
        (last - grid.filled[places - season, None]) / movement,
        _level(grid.filled[:, None], places, layout, False) / (4 * movement),
        np.arcsinh(height) / 2 - 1,
        np.log1p(grid.age[places, None].clip(0, 10 * season + WINDOW)) / 2 - 1,
    ]


def _level(values: Floats, places: Ints, layout: Layout, absolute: bool) -> Floats:
    """The values themselves, or how far they lie from their recent mean."""
    if absolute:
        return values[places]
    lags = min(layout.lookback, 96)
    return 2 * (values[places] - sum(values[places - lag] for lag in range(lags)) / lags)


def _at_every_lead(values: Floats, layout: Layout) -> Floats:
    leads = network_leads(layout)
    position = np.interp(layout.leads, leads, np.arange(len(leads)))
    below, above = np.floor(position).astype(np.int64), np.ceil(position).astype(np.int64)
    return values[:, below] + (position - below) * (values[:, above] - values[:, below])
