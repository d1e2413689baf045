"""Everything that a fit learns, how it forecasts, and its form in a model file."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from thesis_ext._checks import whole_number
from thesis_ext.bottleneck import CausalIB
from thesis_ext.forecasting.arrays import Bools, Floats, Ints
from thesis_ext.forecasting.blend import Blend
from thesis_ext.forecasting.effect import Effect
from thesis_ext.forecasting.fallback import fallback_shares
from thesis_ext.forecasting.grid import Grid, build_grid, clock_seconds
from thesis_ext.forecasting.history import History
from thesis_ext.forecasting.intervals import RECENT_ERRORS, recent_half_widths
from thesis_ext.forecasting.layout import WINDOW, Layout
from thesis_ext.forecasting.level_changes import after_jump, shift_share
from thesis_ext.forecasting.local import SeasonalNaive, local_from_dict
from thesis_ext.forecasting.network import Correction
from thesis_ext.forecasting.ridge import DENSE_LAGS, Ridge
from thesis_ext.io.columns import listing
from thesis_ext.io.report import Report

MODEL, LAST_VALUE, SEASONAL, RIDGE = METHODS = ("model", "last value", "seasonal", "ridge")
_EXACT = 1e-4  # An interval has no width if it is below this share of the target's usual change.


class Band(NamedTuple):
    """Forecasts and their intervals in the target's units, each (origins, horizon)."""

    mean: Floats
    lower: Floats
    upper: Floats


@dataclass(frozen=True)
class Model:
    """The forecaster's parts, which are also its baselines."""

    layout: Layout
    level: float
    seasonal: SeasonalNaive
    effect: Effect | None
    blend: Blend
    correction: Correction | None
    half_widths: dict[str, Floats]  # For each method, (horizon,), as multiples of the spread from `raw_forecasts`.
    usual_shift: float | None = None  # The shift of level that the fit seldom saw exceeded. Not in format 1.

    @property
    def rows_needed(self) -> int:
        """The network's window, and each season that matters. What is read from further back is filled in."""
        layout, blend = self.layout, self.blend
        used = zip([blend.ridge.base, *blend.others], blend.weights.max(axis=1), strict=True)
        repeated = [each.season for each, share in used if share > 0.05 and isinstance(each, SeasonalNaive)]
        lagged = [season for season in layout.seasons if season < DENSE_LAGS and "older lags" in blend.ridge.penalties]
        return max(min(layout.lookback, WINDOW), 1 + max([layout.seasons[0], *lagged, *repeated]))

    def grids(self, history: History) -> Iterator[Grid]:
        """The series of `history`, a batch at a time, ready to be forecast."""
        for batch in history.batches(self.layout.padding + self.layout.horizon):
            yield prepared(build_grid(batch, self.layout), self.effect)

    def predict(self, history: History) -> tuple[pd.DataFrame, list[str]]:
        """The forecast from each series' last value, and warnings about those forecasts."""
        layout, bands, messages = self.layout, [], dict[str, list[str]]()
        count = layout.asked_horizon
        which, lasts = pd.factorize(history.times_before_end())
        following = [layout.step.after(last, count) for last in pd.DatetimeIndex(lasts)]
        rows = (which[:, None] * count + np.arange(count)).ravel()
        times = pd.DatetimeIndex(following[0].append(following[1:]))[rows] if history.keyed else following[0]
        series, leads = np.divmod(np.arange(len(times)), count)
        origins = []
        for grid in self.grids(history):
            bands.append(np.stack(self.bands(grid, grid.lasts)[MODEL], axis=-1))
            origins.append(grid.seconds[grid.lasts])
            for message, concerned in self._warnings(grid).items():
                messages.setdefault(message, []).extend(np.array(grid.names, object)[concerned])
        if layout.clock_shift:
            steps = (clock_seconds(times, layout) - np.concatenate(origins)[series]) / layout.step_seconds
            leads = np.rint(steps).astype(np.int64).clip(1, layout.horizon) - 1
        forecast = pd.DataFrame(np.concatenate(bands)[series, leads], history.labels(series, times), Band._fields)
        return forecast, [
            text + f" (series {listing(names)})" * history.keyed for text, names in messages.items() if names
        ]

    def raw_forecasts(self, grid: Grid, origins: Ints) -> dict[str, tuple[Floats, Floats]]:
        """Each method's scaled forecast, and the spread that its errors are proportional to."""
        leads = self.layout.leads
        spread, effect = grid.volatility[origins, None], grid.effect[origins[:, None] + leads]
        change, width = self.correction.forecast(grid, self.blend, origins) if self.correction else (0.0, 1.0)
        return {
            MODEL: (self.blend.forecast(grid, origins, leads) + change + effect, spread * width),
            LAST_VALUE: (SeasonalNaive().forecast(grid.plain, origins, leads), spread),
            SEASONAL: (self.seasonal.forecast(grid.plain, origins, leads), spread),
            RIDGE: (self.blend.ridge.forecast(grid, origins, leads) + effect, spread),
        }

    def bands(self, grid: Grid, origins: Ints) -> dict[str, Band]:
        """Each method's forecasts. The model's give way to a local one after a change of level."""
        raw, leads = self.raw_forecasts(grid, origins), self.layout.leads
        pairs = {name: np.stack([mean, spread * self.half_widths[name]]) for name, (mean, spread) in raw.items()}
        for name, widths in self._recent_widths(grid, origins).items():
            pairs[name][1] = np.maximum(pairs[name][1], widths)
        # The shared stages have learnt nothing of a series that is younger than a season.
        young = (grid.age[origins] < max(self.layout.seasons[0], 2)) & bool(self.layout.series)
        local, effect = self.blend.others[0], grid.effect[origins[:, None] + leads]
        if (shifted := np.maximum(shift_share(grid, origins, self.usual_shift), young)).any():
            pairs[MODEL][0] += shifted[:, None] * (local.forecast(grid, origins, leads) + effect - pairs[MODEL][0])
        jumped, moved = after_jump(grid, local, origins, leads)
        share, change = jumped[:, None], moved + effect - pairs[MODEL][0]
        # Until a jump is sure to last, the interval spans both levels.
        pairs[MODEL] += share * change, (share % 1 > 0) * np.maximum(share, 1 - share) * np.abs(change)
        for name, share in self._fallbacks(grid, origins).items():
            pairs[MODEL] += share[:, None] * (pairs[name] - pairs[MODEL])
        centre, scale = grid.scaling[grid.series[origins]].T[..., None]
        zero = grid.smoother.zero
        floor = np.where(self.layout.floored & ~_ever(grid.actual < zero, grid, origins), 0.0, -np.inf)
        sparse = _ever(grid.actual == zero, grid, origins) | self.layout.format_1
        return {name: _band(centre + scale * mean, scale * half, floor, sparse) for name, (mean, half) in pairs.items()}

    def _recent_widths(self, grid: Grid, origins: Ints) -> dict[str, Floats]:
        """Least half widths for each method that was exact in the fit, as on a constant, and so was not calibrated."""
        exact = {name: widths < _EXACT * self.layout.changes[0] for name, widths in self.half_widths.items()}
        if self.layout.series or not any(each.any() for each in exact.values()):
            return {}
        leads = self.layout.leads
        places = np.arange(max(origins[0] - leads[-1] - RECENT_ERRORS, grid.known[0]), origins[-1] + 1)
        future = grid.targets(places, leads) + grid.effect[places[:, None] + leads]
        future[places - grid.known[0] < self.rows_needed - 1] = np.nan  # Forecasts from too short a past prove nothing.
        return {
            name: exact[name] * recent_half_widths(future - mean, self.level)[origins - places[0]]
            for name, (mean, _) in self.raw_forecasts(grid, places).items()
            if exact[name].any()
        }

    def _fallbacks(self, grid: Grid, origins: Ints) -> dict[str, Floats]:
        """The share of each naive method in the model's forecast, (origins,)."""
        if not self.layout.format_1:
            return {}
        shares = fallback_shares(grid, self.blend, [SeasonalNaive(), self.seasonal], origins)
        return {LAST_VALUE: shares[:, 0], SEASONAL: shares[:, 1]}

    def _warnings(self, grid: Grid) -> dict[str, Bools]:
        """Each warning that a forecast may need, and the series that need it."""
        layout, lasts = self.layout, grid.lasts
        leans = "so the forecast leans on it"
        messages = {
            f"the {name} baseline has done far better than the model on the latest rows, {leans}": share > 0.25
            for name, share in self._fallbacks(grid, lasts).items()
        }
        jumped, _ = after_jump(grid, self.blend.others[0], lasts, np.array([1]))
        shifted = np.maximum(shift_share(grid, lasts, self.usual_shift), jumped) > 0.25
        changed = f"the level has changed more than the fit allows for; smoothing follows such a change, {leans}"
        spiked = "the last value lies far from the others, so it was taken for a spike and left out"
        messages |= {changed: shifted, spiked: np.isnan(grid.target[lasts])}
        silent = grid.stale[lasts[:, None] - np.arange(layout.lookback + 1)].all(axis=1)
        for name, column in zip(layout.columns[1:], silent.T, strict=True):
            messages[f"there are no recent values of {name!r}, so the forecast may be worse than usual"] = column
        if np.max(self._recent_widths(grid, lasts).get(MODEL, 0.0)) > _EXACT * layout.changes[0]:
            messages[
                "the forecast was nearly always exact in the fit but has erred of late, so the intervals rest on the "
                "latest errors; fit again if the series has changed"
            ] = lasts >= 0
        return messages

    def to_parts(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Tensors and JSON settings, which `from_parts` turns back into this model."""
        ridge, widths = self.blend.ridge, np.stack([self.half_widths[name] for name in METHODS])
        arrays = {"ridge": ridge.weights, "blend": self.blend.weights, "half_widths": widths}
        settings: dict[str, Any] = {
            "layout": self.layout.to_dict(),
            "seasonal": asdict(self.seasonal),
            "ridge": {"repeat": asdict(ridge.base), "penalties": ridge.penalties},
            "repeats": [asdict(each) for each in self.blend.others],
            "usual_shift": self.usual_shift,
            "effect": self.effect and asdict(self.effect),
        }
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        if correction := self.correction:
            network = correction.network
            sizes = {
                "input_size": network.input_size,
                "target_size": network.target_size,
                "side_size": network.side_size,
            }
            settings["correction"] = {"sizes": sizes, "weight": correction.weight, "power": correction.power}
            tensors["units"] = torch.from_numpy(correction.units)
            tensors |= network.state_dict(prefix="network.")
        return tensors, settings

    @classmethod
    def from_parts(cls, tensors: dict[str, Tensor], settings: dict[str, Any], level: float) -> "Model":
        correction = None
        if saved := settings.get("correction"):
            with torch.device("meta"):
                network = CausalIB(**saved["sizes"])
            network.load_state_dict({name: tensors[f"network.{name}"] for name in network.state_dict()}, assign=True)
            correction = Correction(network, tensors["units"].numpy(), saved["weight"], saved["power"])
        ridge = Ridge(
            local_from_dict(settings["ridge"]["repeat"]), settings["ridge"]["penalties"], tensors["ridge"].numpy()
        )
        model = cls(
            Layout.from_dict(settings["layout"]),
            level,
            SeasonalNaive(**settings["seasonal"]),
            Effect(**settings["effect"]) if settings.get("effect") else None,
            Blend(ridge, list(map(local_from_dict, settings["repeats"])), tensors["blend"].numpy()),
            correction,
            dict(zip(METHODS, tensors["half_widths"].numpy(), strict=True)),
            settings.get("usual_shift"),
        )
        model._validate()
        return model

    def _validate(self) -> None:
        """Raise an error unless the parts fit together, and give a finite forecast of a constant series."""
        layout, blend = self.layout, self.blend
        for local in (self.seasonal, blend.ridge.base, *blend.others):
            if isinstance(local, SeasonalNaive):
                season = whole_number("a repeated season", local.season, 1, layout.lookback)
                whole_number("the seasons repeated", local.count, 1, layout.lookback // season)
        arrays = (blend.ridge.weights, blend.weights, *self.half_widths.values())
        if {array.shape[-1] for array in arrays} != {layout.horizon}:
            raise ValueError(f"its weights are not for a horizon of {layout.horizon}")
        frame = pd.DataFrame([layout.centres] * 2, layout.step.after(pd.Timestamp("2000"), 2), layout.columns)
        (grid,) = self.grids(History(frame, np.zeros(2, np.int64), pd.DataFrame(index=[0]), Report()))
        if not np.isfinite(self.bands(grid, grid.lasts)[MODEL]).all():
            raise ValueError("its forecast is not finite")


def prepared(grid: Grid, effect: Effect | None) -> Grid:
    """`grid` with the effect of the inputs known ahead, if there are any, and the spikes taken out."""
    return grid.adjusted(effect.values(grid) if effect else grid.effect)


def _ever(flags: Bools, grid: Grid, origins: Ints) -> Bools:
    """Whether a flag is set in each origin's series by then, (origins, 1)."""
    counts = np.cumsum(flags)
    return (counts[origins] > counts[grid.smoother.first[origins] - 1])[:, None]


def _band(mean: Floats, half_width: Floats, floor: Floats, sparse: Bools) -> Band:
    mean, lower, upper = (np.maximum(each, floor) for each in (mean, mean - half_width, mean + half_width))
    # An interval that starts just above zero would miss the commonest value of a sparse count.
    return Band(mean, np.where(sparse & (lower - floor < 0.1 * (upper - lower)), floor, lower), upper)
