"""Chapter 4, Figure 4.3: the temperature at Jena, as the thesis poses the task and as a real 24-hour forecast."""

from typing import Any

import numpy as np
import pandas as pd

from thesis_ext.experiments import beta_sweeps as sweeps
from thesis_ext.experiments.beta_sweeps import Fit, Floats, Schedule, Task
from thesis_ext.experiments.harness import Run
from thesis_ext.experiments.report import Cell, Report, Table
from thesis_ext.forecasting import Forecaster, plots
from thesis_ext.io.columns import find_column
from thesis_ext.io.series import load_series
from thesis_ext.io.step import infer_step

TARGET, HORIZON, LENGTH, LEVEL = "T (degC)", 24, 168, 0.9
BETAS, QUICK_BETAS = (0.001, 0.01, 0.1, 0.3, 1.0, 10.0), (0.01, 1.0, 10.0)
_LEAST_ROWS = 10 * LENGTH


def load_hourly(run: Run) -> pd.DataFrame:
    """The station's file, given directly or found in a folder. Of finer readings, one an hour is kept."""
    given = run.data if run.data is not None and run.data.is_file() else None
    frame, _ = load_series(
        given or sweeps.find_data(run, "weather", "jena*.csv*", "the Jena weather station's readings")
    )
    frame = frame.rename(columns={find_column(frame.columns, TARGET): TARGET}).dropna(axis=1, how="all")
    index = pd.DatetimeIndex(frame.index)
    step = infer_step(index)
    per_hour = pd.Timedelta(hours=1) / step.duration
    if per_hour % 1 or len(frame) < _LEAST_ROWS * per_hour:
        raise ValueError(f"the weather experiment needs {_LEAST_ROWS:,} hours of readings, hourly or finer")
    return frame[step.positions(index) % per_hour == 0]


def reproduce(run: Run) -> Report:
    """Forecast the last fifth a day ahead, then run the thesis's sweep. A quick run reads the last year only."""
    frame = load_hourly(run).iloc[run.pick(quick=-8760, default=0, thesis=0) :]
    run.depends_on(frame)
    forecast = run.stage("24-hour forecast", lambda: _forecast(frame, run))
    _draw_forecast(run, frame, forecast)

    x, means, stds = sweeps.standardise(frame.ffill().bfill().to_numpy())
    column = list(frame.columns).index(TARGET)
    task = Task(x, x[:, column], LENGTH)
    schedule = run.pick(quick=Schedule(150, 12, 1e-2), default=Schedule(600, 16), thesis=task.epochs(200, 500))
    betas = run.pick(quick=QUICK_BETAS, default=BETAS, thesis=BETAS)
    fits = [sweeps.fit_stage(run, task, beta, schedule) for beta in betas]
    _draw_copying(run, frame, fits, means[column], stds[column])

    tables = [_forecast_table(forecast), _copying_table(fits, frame.shape[1])]
    copying = {"schedule": schedule, "inputs": list(frame.columns), "sweep": [sweeps.scalars(fit) for fit in fits]}
    return Report(tables, {"forecast": forecast, "copying": copying})


def _forecast(frame: pd.DataFrame, run: Run) -> dict[str, Any]:
    options: dict[str, Any] = {"beta": [0.03], "max_steps": 200} if run.mode == "quick" else {}
    forecaster = Forecaster(TARGET, HORIZON, LEVEL, run.seed, device=run.device, progress=True, **options)
    training = frame.iloc[: sweeps.training_rows(len(frame))]
    forecaster.fit(training)
    return {
        "model": forecaster.describe(),
        "fit": forecaster.report_,
        "scores": forecaster.evaluate(frame).as_dict(),
        "first_day": forecaster.predict(training).to_dict("list"),
    }


def _forecast_table(forecast: dict[str, Any]) -> Table:
    scores = forecast["scores"]
    rows: list[list[Cell]] = [[method, *row.values()] for method, row in scores["summary"].items()]
    notes = [scores["verdict"], forecast["model"], "The thesis has no figure for this task."]
    return Table("Jena: the next 24 hours, in °C", ["Method", "MAE", "MSE", "Inside the 90% interval"], rows, notes)


def _copying_table(fits: list[Fit], inputs: int) -> Table:
    rows: list[list[Cell]] = [
        ["thesis: a plot only, best near its β = 0.1", None, None, None],
        ["copy the input", 0, 0, None],
    ]
    rows += [
        [sweeps.beta_label(fit), *(round(fit[key], 4) for key in ("train_nmae", "test_nmae", "kl"))] for fit in fits
    ]
    notes = [
        f"The {inputs} inputs (14 in the thesis) include the same hour's temperature, so this task is copying.",
        sweeps.BETA_NOTE,
    ]
    return Table("Jena: the thesis's task, NMAE", ["Predictor", "Train", "Test", "KL"], rows, notes)


def _draw_forecast(run: Run, frame: pd.DataFrame, forecast: dict[str, Any]) -> None:
    split = sweeps.training_rows(len(frame))
    past = frame[TARGET].iloc[:split].dropna()
    times = pd.date_range(past.index[-1], periods=HORIZON + 1, freq="h")[1:]
    outcome = frame[TARGET].loc[times[0] : times[-1]]
    with run.figure("forecast", (10, 7)) as figure:
        top, bottom = figure.subfigures(2, squeeze=False)[:, 0]
        axes = top.subplots()
        axes.plot(outcome.index.to_numpy(), outcome, "C1.", label="what happened", zorder=3)
        plots.draw_forecast(axes, past, pd.DataFrame(forecast["first_day"], times), LEVEL)
        axes.set(title="The first day of the test rows", ylabel="°C")
        errors, coverage = bottom.subplots(1, 2)
        plots.draw_scores(errors, coverage, forecast["scores"], LEVEL)
        errors.set_ylabel("°C")


def _draw_copying(run: Run, frame: pd.DataFrame, fits: list[Fit], mean: Floats, std: Floats) -> None:
    week = sweeps.training_rows(len(frame)) + np.arange(LENGTH)
    shown = {sweeps.beta_label(fit): mean + std * fit["windowed"][week] for fit in fits if fit["beta"] in (0.01, 1, 10)}
    with run.figure("figure-4.3", (14, 4.6)) as figure:
        series, *others = figure.subplots(1, 3, width_ratios=(3, 2, 2))
        sweeps.draw_predictions(series, frame.index[week], frame[TARGET].to_numpy()[week], shown)
        series.set(title="The first test week: the temperature from inputs that include it", ylabel="°C")
        plots.date_axis(series)
        sweeps.draw_sweep(others, fits, {"train": "train_nmae", "test": "test_nmae"}, ("copy the input", 0.0))
