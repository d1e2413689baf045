"""Everything that a fit learns, how it forecasts, and its form in a model file."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from thesis_ext._checks import whole_number
from thesis_ext.bottleneck import CausalIB
from thesis_ext.io.columns import listing
from thesis_ext.io.report import Report

from .blend import Blend
from .correction import Correction
from .fallback import fallback_shares
from .frames import History
from .grid import WINDOW, Grid, build_grid
from .intervals import RECENT_ERRORS, recent_half_widths
from .layout import Floats, Ints, Layout
from .repeats import Repeat
from .ridge import DENSE_LAGS, Ridge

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
    seasonal: Repeat
    blend: Blend
    correction: Correction | None
    half_widths: dict[str, Floats]  # For each method, (horizon,), as multiples of the spread from `raw_forecasts`.

    @property
    def rows_needed(self) -> int:
        """The network's window, and each season that matters. What is read from further back is filled in."""
        layout, blend = self.layout, self.blend
        shares = blend.weights.max(axis=1)
        repeats = [
            each for each, share in zip([blend.ridge.repeat, *blend.repeats], shares, strict=True) if share > 0.05
        ]
        lagged = [season for season in layout.seasons if season < DENSE_LAGS and "older lags" in blend.ridge.penalties]
        return max(min(layout.reach, WINDOW), 1 + max(layout.seasons[0], *lagged, *(each.season for each in repeats)))

    def raw_forecasts(self, grid: Grid, origins: Ints) -> dict[str, tuple[Floats, Floats]]:
        """Each method's scaled forecast, and the spread that its errors are proportional to."""
        leads = np.arange(1, self.layout.horizon + 1)
        spread = grid.volatility[origins, None]
        change, width = self.correction.forecast(grid, self.blend, origins) if self.correction else (0.0, 1.0)
        return {
            MODEL: (self.blend.forecast(grid, origins, leads) + change, spread * width),
            LAST_VALUE: (Repeat().forecast(grid, origins, leads), spread),
            SEASONAL: (self.seasonal.forecast(grid, origins, leads), spread),
            RIDGE: (self.blend.ridge.forecast(grid, origins, leads), spread),
        }

    def bands(self, grid: Grid, origins: Ints) -> dict[str, Band]:
        """Each method's forecasts. The model's give way to a naive method's while those do far better."""
        raw = self.raw_forecasts(grid, origins)
        pairs = {name: np.stack([mean, spread * self.half_widths[name]]) for name, (mean, spread) in raw.items()}
        for name, widths in self._recent_widths(grid, origins).items():
            pairs[name][1] = np.maximum(pairs[name][1], widths)
        for name, share in self.fallbacks(grid, origins).items():
            pairs[MODEL] += share[:, None] * (pairs[name] - pairs[MODEL])
        centre, scale = self.layout.centres[0], self.layout.scales[0]
        # A count or an amount stops at zero, until it is seen to go below.
        negative = np.fmin.accumulate(grid.target)[origins, None] < -centre / scale
        floor = np.where(self.layout.floored & ~negative, 0.0, -np.inf)
        return {name: _band(centre + scale * mean, scale * half, floor) for name, (mean, half) in pairs.items()}

    def _recent_widths(self, grid: Grid, origins: Ints) -> dict[str, Floats]:
        """Least half widths for each method that was exact in the fit, as on a constant, and so was not calibrated."""
        exact = {name: widths < _EXACT * self.layout.changes[0] for name, widths in self.half_widths.items()}
        if not any(each.any() for each in exact.values()):
            return {}
        leads = np.arange(1, self.layout.horizon + 1)
        places = np.arange(max(origins[0] - leads[-1] - RECENT_ERRORS, grid.known[0]), origins[-1] + 1)
        future = grid.future(places, leads)
        future[places - grid.known[0] < self.rows_needed - 1] = np.nan  # Forecasts from too short a past prove nothing.
        return {
            name: exact[name] * recent_half_widths(future - mean, self.level)[origins - places[0]]
            for name, (mean, _) in self.raw_forecasts(grid, places).items()
            if exact[name].any()
        }

    def fallbacks(self, grid: Grid, origins: Ints) -> dict[str, Floats]:
        """The share of each naive method in the model's forecast, (origins,)."""
        shares = fallback_shares(grid, self.blend, [Repeat(), self.seasonal], origins)
        return {LAST_VALUE: shares[:, 0], SEASONAL: shares[:, 1]}

    def cautions(self, grid: Grid) -> list[str]:
        """What is unusual about the forecast from the grid's last row."""
        last = grid.known[-1]
        stale = grid.stale[last - self.layout.reach : last + 1]
        silent = [name for name, column in zip(self.layout.columns[1:], stale.T, strict=True) if column.all()]
        cautions = [
            f"the {name} baseline has done far better than the model on the latest rows, so the forecast leans on it"
            for name, share in self.fallbacks(grid, grid.known[-1:]).items()
            if share[0] > 0.25
        ]
        if silent:
            cautions.append(f"there are no recent values of {listing(silent)}, so the forecast may be worse than usual")
        if np.max(self._recent_widths(grid, grid.known[-1:]).get(MODEL, 0.0)) > _EXACT * self.layout.changes[0]:
            cautions.append(
                "the forecast was nearly always exact in the fit but has erred of late, so the intervals rest on the "
                "latest errors; fit again if the series has changed"
            )
        return cautions

    def to_parts(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Tensors and JSON settings, which `from_parts` turns back into this model."""
        ridge, widths = self.blend.ridge, np.stack([self.half_widths[name] for name in METHODS])
        arrays = {"ridge": ridge.weights, "blend": self.blend.weights, "half_widths": widths}
        settings: dict[str, Any] = {
            "layout": asdict(self.layout),
            "seasonal": asdict(self.seasonal),
            "ridge": {"repeat": asdict(ridge.repeat), "penalties": ridge.penalties},
            "repeats": [asdict(repeat) for repeat in self.blend.repeats],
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
        ridge = Ridge(Repeat(**settings["ridge"]["repeat"]), settings["ridge"]["penalties"], tensors["ridge"].numpy())
        model = cls(
            Layout.from_dict(settings["layout"]),
            level,
            Repeat(**settings["seasonal"]),
            Blend(ridge, [Repeat(**repeat) for repeat in settings["repeats"]], tensors["blend"].numpy()),
            correction,
            dict(zip(METHODS, tensors["half_widths"].numpy(), strict=True)),
        )
        model._try_out()
        return model

    def _try_out(self) -> None:
        """Raise an error unless the parts fit together, and give a finite forecast of a constant series."""
        layout, blend = self.layout, self.blend
        for repeat in (self.seasonal, blend.ridge.repeat, *blend.repeats):
            season = whole_number("a repeated season", repeat.season, 1, layout.reach)
            whole_number("the seasons repeated", repeat.count, 1, layout.reach // season)
        arrays = (blend.ridge.weights, blend.weights, *self.half_widths.values())
        if {array.shape[-1] for array in arrays} != {layout.horizon}:
            raise ValueError(f"its weights are not for a horizon of {layout.horizon}")
        frame = pd.DataFrame([layout.centres] * 2, layout.step.after(pd.Timestamp("2000"), 2), layout.columns)
        grid = build_grid(History(frame.iloc[:, 0], frame.iloc[:, 1:], Report()), layout)
        if not np.isfinite(self.bands(grid, grid.known[-1:])[MODEL]).all():
            raise ValueError("its forecast is not finite")


def _band(mean: Floats, half_width: Floats, floor: Floats) -> Band:
    mean, lower, upper = (np.maximum(each, floor) for each in (mean, mean - half_width, mean + half_width))
    # An interval that starts just above zero would miss the commonest value of a sparse count.
    return Band(mean, np.where(lower - floor < 0.1 * (upper - lower), floor, lower), upper)
