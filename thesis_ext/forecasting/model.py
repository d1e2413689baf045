"""Everything that a fit learns, how it forecasts, and its form in a model file."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from thesis_ext.bottleneck import CausalIB

from .blend import Blend
from .correction import Correction
from .grid import WINDOW, Grid
from .layout import Floats, Ints, Layout
from .repeats import Repeat
from .ridge import DENSE_LAGS, Ridge

MODEL, LAST_VALUE, SEASONAL, RIDGE = METHODS = ("model", "last value", "seasonal", "ridge")


class Band(NamedTuple):
    """Forecasts and their intervals in the target's units, each (origins, horizon)."""

    mean: Floats
    lower: Floats
    upper: Floats


@dataclass(frozen=True)
class Model:
    """The forecaster's parts, which are also its baselines."""

    layout: Layout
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
        """Each method's forecasts. Those of a count or an amount stop at zero, until it is seen to go below."""
        centre, scale = self.layout.centres[0], self.layout.scales[0]
        negative = np.fmin.accumulate(grid.target)[origins, None] < -centre / scale
        floor = np.where(self.layout.floored & ~negative, 0.0, -np.inf)
        bands = {}
        for name, (mean, spread) in self.raw_forecasts(grid, origins).items():
            half = spread * self.half_widths[name]
            middle, lower, upper = (
                np.maximum(centre + scale * each, floor) for each in (mean, mean - half, mean + half)
            )
            # An interval that starts just above zero would miss the commonest value of a sparse count.
            bands[name] = Band(middle, np.where(lower - floor < 0.1 * (upper - lower), floor, lower), upper)
        return bands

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
    def from_parts(cls, tensors: dict[str, Tensor], settings: dict[str, Any]) -> "Model":
        correction = None
        if saved := settings.get("correction"):
            with torch.device("meta"):
                network = CausalIB(**saved["sizes"])
            network.load_state_dict({name: tensors[f"network.{name}"] for name in network.state_dict()}, assign=True)
            correction = Correction(network, tensors["units"].numpy(), saved["weight"], saved["power"])
        ridge = Ridge(Repeat(**settings["ridge"]["repeat"]), settings["ridge"]["penalties"], tensors["ridge"].numpy())
        return cls(
            Layout.from_dict(settings["layout"]),
            Repeat(**settings["seasonal"]),
            Blend(ridge, [Repeat(**repeat) for repeat in settings["repeats"]], tensors["blend"].numpy()),
            correction,
            dict(zip(METHODS, tensors["half_widths"].numpy(), strict=True)),
        )
