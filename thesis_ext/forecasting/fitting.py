"""The stages of a fit. Each series is split in time into rows that train, rows that validate and rows that calibrate.

Every choice is made before the calibration rows. Once those have served, the weights are fitted again on all rows.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from thesis_ext.forecasting.arrays import Floats, Ints, chunks, last_of_series, sample
from thesis_ext.forecasting.blend import Blend, blend_weights
from thesis_ext.forecasting.effect import choose_effect
from thesis_ext.forecasting.grid import Grid, build_grid
from thesis_ext.forecasting.history import History
from thesis_ext.forecasting.intervals import half_widths
from thesis_ext.forecasting.layout import WINDOW, fitted_rows, longest_series, plan_layout, usual_rows
from thesis_ext.forecasting.level_changes import usual_shift
from thesis_ext.forecasting.local import SeasonalNaive
from thesis_ext.forecasting.model import METHODS, Model, prepared
from thesis_ext.forecasting.ridge import choose_ridge, fit_ridge, log_error
from thesis_ext.forecasting.selection import Training, Trial, can_judge, choose_network, retrained

_CALIBRATION_ERRORS = 4_000_000
_LEAST_ORIGINS = 8  # Of whole forecasts, to calibrate on.
_LEAST_CHOOSING_ORIGINS = 32  # With fewer, a choice among forecasts does worse than the default.
_LEAST_NETWORK_ORIGINS = 1000  # To train on, unless a β is asked for.


def fit_model(
    whole: History, horizon: int, future: Sequence[str], level: float, training: Training
) -> tuple[Model, dict[str, Any]]:
    """The fitted model, and a report of the fit in plain values."""
    history = fitted_rows(whole)
    held_out = _held_out_rows(history, horizon)
    layout, left_out = plan_layout(whole, history, held_out, horizon, future)
    history = longest_series(history, layout)
    given = build_grid(history, layout)
    # The times of the last targets that choose anything, and that train the network while it is being chosen.
    end, split = (_time_before(given, values) for values in (held_out, 2 * held_out))

    effect = choose_effect(given.until(end)).fitted(given.until(end)) if layout.future else None
    grid = prepared(given, effect)
    origins = _origins(grid)
    time, early = grid.time[origins], grid.until(end)

    def fit_blend(grid: Grid, end: int) -> Blend:
        return Blend(fit_ridge(grid, origins[time + layout.horizon <= end], choice), choice.bases, weights)

    choice = training.world.share(choose_ridge(early, origins[time < end] if held_out else origins[:0]))
    weights = blend_weights(choice, layout.horizon)
    correction, trial, trials = None, None, list[Trial]()
    trainable, judging = np.sum(time + layout.horizon <= split), int(np.sum((time >= split) & (time < end)))
    can_help = trainable >= _LEAST_NETWORK_ORIGINS and can_judge(judging, layout.horizon)
    if training.max_steps and (can_help or (training.betas and trainable and judging)):
        correction, trial, trials = choose_network(early, fit_blend(grid, split), origins[time < end], split, training)

    model = Model(layout, level, _best_season(early, origins), effect, fit_blend(grid, end), correction, {})
    # Where nothing was chosen or fitted, every row can calibrate.
    calibrating = time >= end if held_out else time < 0
    new = _relative_errors(model, grid, origins[calibrating])
    fitted = _relative_errors(model, early, origins[~calibrating & (grid.age[origins] >= layout.lookback)])
    if all(np.isnan(errors).all() for errors in new.values()):
        raise ValueError(f"no two of the latest values lie within {horizon:,} steps of {layout.step} of each other")
    widths = {name: half_widths(new[name], fitted[name], int(calibrating.sum()), level) for name in new}

    shift = usual_shift(grid, origins[time < end]) if held_out else None
    if effect:
        effect = effect.fitted(given)
        grid = prepared(given, effect)
        for batch in whole.batches(layout.padding + layout.horizon) if len(whole.keys) > len(history.keys) else ():
            effect.gains.update(effect.series_gains(build_grid(batch, layout)))
    blend = fit_blend(grid, 0)
    if correction and trial:
        steps = min(round(trial.steps * len(origins) / np.sum(time < split)), training.max_steps)  # As many passes.
        correction = retrained(correction, trial.beta, steps, grid, blend, origins, training)
    model = replace(model, effect=effect, blend=blend, correction=correction, half_widths=widths, usual_shift=shift)
    report = _data_report(whole, history, grid, end) | {
        "left_out": left_out,
        "seasonal_steps": model.seasonal.season,
        "ridge_inputs": list(choice.penalties),
        "ridge_share": float(weights[0].mean()),
        "beta": trial and trial.beta,
        "network_weight": correction.weight if correction else 0.0,
        "trials": [asdict(each) for each in trials],
    }
    return training.world.share((model, report))


def _held_out_rows(history: History, horizon: int) -> int:
    """How many of each series' last values calibrate, and how many before them validate; none if that leaves too few.

    An eighth, or more of a short series, whose intervals would otherwise rest on very few errors.
    """
    rows, series = usual_rows(history), len(history.keys)
    held_out = max(rows // 8, min(rows // 4, 200 // series), horizon + _LEAST_ORIGINS // series)
    left = (history.counts - held_out - horizon - _LEAST_ORIGINS).clip(0)
    return held_out if left.sum() >= _LEAST_CHOOSING_ORIGINS and rows > held_out + 2 * horizon else 0


def _time_before(grid: Grid, values: int) -> int:
    """The time that so many of the target's values follow, in a typical series."""
    series = grid.series[grid.known]
    following = last_of_series(series) - np.arange(len(series))
    times = grid.time[grid.known[following == values]]
    return int(np.median(times)) if len(times) else int(grid.time.min())


def _origins(grid: Grid) -> Ints:
    """The values that follow a whole season, or the first three quarters of a series that is hardly longer."""
    origins = grid.known[grid.time[grid.known] < 0]
    ages = grid.age[origins]
    return origins[ages >= min(max(grid.layout.seasons[-1], 2), np.quantile(ages, 0.75, method="lower"))]


def _best_season(grid: Grid, origins: Ints) -> SeasonalNaive:
    origins = sample(origins, 2000)
    leads = grid.layout.leads
    repeats = [SeasonalNaive(season) for season in grid.layout.seasons]
    return min(
        repeats, key=lambda each: float(log_error(grid.targets(origins, leads) - each.forecast(grid, origins, leads)))
    )


def _relative_errors(model: Model, grid: Grid, origins: Ints) -> dict[str, Floats]:
    leads = model.layout.leads
    errors = {name: [np.empty((0, len(leads)))] for name in METHODS}
    origins = _moving(grid, origins) if model.layout.series else origins
    for part in chunks(sample(origins, _CALIBRATION_ERRORS // max(len(leads), 250))):
        future = grid.targets(part, leads) + grid.effect[part[:, None] + leads]
        for name, (mean, spread) in model.raw_forecasts(grid, part).items():
            errors[name].append((future - mean) / spread)
    return {name: np.concatenate(parts) for name, parts in errors.items()}


def _moving(grid: Grid, origins: Ints) -> Ints:
    """The origins whose series has changed of late, if any. A constant one's errors are zero or huge, unlike others."""
    moves = np.cumsum(np.diff(grid.filled, prepend=0) != 0)
    moving = (moves[origins] > moves[origins - WINDOW + 1]) & ~np.isnan(grid.target[origins + 1])
    return origins[moving] if moving.any() else origins


def _data_report(whole: History, history: History, grid: Grid, end: int) -> dict[str, Any]:
    layout, past, ends = grid.layout, ~history.ahead, whole.times_before_end()
    distances = history.distances(layout.step)[past]
    report: dict[str, Any] = {
        "step": str(layout.step),
        "start": history.index.min().isoformat(),
        "end": ends.max().isoformat(),
        "calibration_start": grid.times[grid.time[grid.known] > end].min().isoformat() if end else None,
        "rows": int(past.sum()),
        "missing": int(past.sum() - history.counts.sum()),
        "gaps": int(np.sum(np.isfinite(distances) & (distances >= 1.5))),
        "duplicates": history.reading.duplicates,
        "off_step": history.off_step,
        "markers": history.reading.markers,
        "spikes": int(np.isnan(grid.target[grid.known]).sum()),
        "columns": layout.columns[1:],
        "future": layout.future,
    }
    if whole.keyed:
        report |= {"series": len(ends), "ends": dict(zip(whole.names, (end.isoformat() for end in ends), strict=True))}
    return report
