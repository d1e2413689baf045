"""The stages of a fit: split by time, choose the linear forecast, learn its correction, and calibrate."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from .blend import Blend, blend_weights
from .frames import History
from .grid import Grid, build_grid
from .intervals import half_widths
from .layout import Floats, Ints, latest_rows, plan_layout, rows_needed, validation_rows
from .learning import Effort, learn_correction
from .model import Model
from .repeats import Repeat
from .ridge import choose_ridge, fit_ridge, log_error, sample

_CALIBRATION_ERRORS = 4_000_000


def fit_model(history: History, horizon: int, level: float, effort: Effort) -> tuple[Model, dict[str, Any]]:
    """The fitted model, and a report of the fit in plain values. Raises ValueError if there are too few rows."""
    check_rows(history, rows_needed(horizon), f"a horizon of {horizon:,}")
    history = latest_rows(history)
    known = history.known
    training_rows = len(known) - validation_rows(len(known), horizon)
    layout, left_out = plan_layout(history, history.between(known[0], known[training_rows - 1]), horizon)
    grid = build_grid(history, layout)
    calm, clipped = _without_spikes(grid)
    split = grid.known[training_rows - 1]
    origins = grid.known[min(layout.seasons[-1], training_rows - 4) : -1]
    training, validation = origins[origins < split], origins[origins >= split]
    if np.isnan(grid.future(sample(validation, 1000), np.arange(1, horizon + 1))).all():
        raise ValueError(f"no two of the latest values lie within {horizon:,} steps of {layout.step} of each other")

    choice = effort.world.share(choose_ridge(calm, origins))
    ridge = fit_ridge(calm, origins[origins + horizon <= split], choice)
    blend = Blend(ridge, choice.repeats, blend_weights(choice, horizon))
    correction, beta, trials = learn_correction(calm, blend, training, validation, effort)
    model = Model(layout, level, _best_season(grid, origins), blend, correction, {})
    fitted, held_out = _relative_errors(model, grid, training), _relative_errors(model, grid, validation)
    widths = {name: half_widths(held_out[name], fitted[name], len(validation), level) for name in held_out}
    # The latest rows matter most, so the ridge forecast is fitted again with them once they have served to validate.
    blend = replace(blend, ridge=fit_ridge(calm, origins[origins + horizon <= grid.known[-1]], choice))

    absent = np.diff(layout.step.positions(history.index)) - 1
    report = {
        "step": str(layout.step),
        "start": known[0].isoformat(),
        "end": known[-1].isoformat(),
        "validation_start": known[training_rows].isoformat(),
        "rows": len(history.index),
        "missing": len(history.index) - len(known),
        "gaps": int(np.count_nonzero(absent)),
        "duplicates": history.reading.duplicates,
        "off_step": history.off_step,
        "markers": history.reading.markers,
        "spikes_clipped": clipped,
        "columns": layout.columns[1:],
        "left_out": left_out,
        "seasonal_steps": model.seasonal.season,
        "ridge_inputs": list(choice.penalties),
        "ridge_share": float(blend.weights[0].mean()),
        "beta": beta,
        "network_weight": model.correction.weight if model.correction else 0.0,
        "trials": [asdict(trial) for trial in trials],
    }
    return effort.world.share((replace(model, blend=blend, half_widths=widths), report))


def check_rows(history: History, needed: int, purpose: str) -> None:
    """Raise ValueError unless the target has `needed` values."""
    if (rows := len(history.known)) < needed:
        raise ValueError(
            f"{purpose} needs at least {needed:,} rows with a value of {history.target.name!r}, but there are {rows:,}"
        )


def _without_spikes(grid: Grid) -> tuple[Grid, int]:
    """The grid to learn from, where a few absurd values cannot swamp a sum of squares; and how many were clipped."""
    values = grid.target[grid.known]
    low, high = np.quantile(values, 0.01, method="higher"), np.quantile(values, 0.99, method="lower")
    if low >= high:
        return grid, 0
    low, high = low - 10 * (high - low), high + 10 * (high - low)
    calm = replace(grid, target=grid.target.clip(low, high), filled=grid.filled.clip(low, high))
    return calm, int(np.sum((values < low) | (values > high)))


def _best_season(grid: Grid, origins: Ints) -> Repeat:
    origins = sample(origins, 2000)
    leads = np.arange(1, grid.layout.horizon + 1)
    repeats = [Repeat(season) for season in grid.layout.seasons]
    return min(
        repeats, key=lambda each: float(log_error(grid.future(origins, leads) - each.forecast(grid, origins, leads)))
    )


def _relative_errors(model: Model, grid: Grid, origins: Ints) -> dict[str, Floats]:
    origins = sample(origins, _CALIBRATION_ERRORS // max(model.layout.horizon, 500))
    future = grid.future(origins, np.arange(1, model.layout.horizon + 1))
    return {name: (future - mean) / spread for name, (mean, spread) in model.raw_forecasts(grid, origins).items()}
