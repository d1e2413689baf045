"""Chapter 4, Figure 4.4: the Shanghai Composite from the Dow Jones, beside yesterday's Shanghai close."""

import numpy as np
import pandas as pd

from thesis_ext.experiments import beta_sweeps as sweeps
from thesis_ext.experiments.beta_sweeps import Fit, Floats, Schedule, Task, nmae
from thesis_ext.experiments.harness import Run
from thesis_ext.experiments.report import Cell, Report, Table
from thesis_ext.forecasting.plots import date_axis
from thesis_ext.io.columns import find_column
from thesis_ext.io.series import load_series

LENGTH, NEAR_DAYS = 60, 150
BETAS, QUICK_BETAS, THESIS_BEST = (0.002, 0.02, 0.2, 1.0, 10.0), (0.02, 1.0, 10.0), 0.02
_FILES = {"DJI": ("*DJI*.csv", "the Dow Jones index"), "SSE": ("000001.SS*.csv", "the SSE Composite index")}


def load_closes(run: Run) -> pd.DataFrame:
    """Both indices' closes, on the days from 2006 to 2020 when both markets were open."""
    closes = {}
    for name, (pattern, what) in _FILES.items():
        frame, report = load_series(sweeps.find_data(run, "stocks", pattern, what))
        close = frame[find_column(frame.columns, "Close", report.left_out)]
        closes[name] = close.set_axis(pd.DatetimeIndex(close.index).tz_localize(None).normalize())
    both = pd.DataFrame(closes).dropna().sort_index().loc[pd.Timestamp("2006-01-01") : pd.Timestamp("2020-12-31")]
    if len(both) < 5 * NEAR_DAYS:
        raise ValueError(f"the two files must share {5 * NEAR_DAYS} days from 2006 to 2020, but share {len(both)}")
    return both


def reproduce(run: Run) -> Report:
    """Sweep β, then train five times as long at the thesis's choice."""
    closes = load_closes(run)
    values, means, stds = sweeps.standardise(closes.to_numpy())
    task = Task(values[:, :1], values[:, 1], LENGTH)
    short = run.pick(quick=Schedule(150, 16, 1e-2), default=Schedule(1000, 32), thesis=task.epochs(2000, 200))
    long = run.pick(quick=Schedule(750, 16, 1e-2), default=Schedule(5000, 32), thesis=task.epochs(10_000, 200))
    betas = run.pick(quick=QUICK_BETAS, default=BETAS, thesis=BETAS)
    fits = [sweeps.fit_stage(run, task, beta, short) for beta in betas]
    final = sweeps.fit_stage(run, task, THESIS_BEST, long)
    previous = np.concatenate([task.y[:1], task.y[:-1]])
    for fit in (*fits, final):
        fit |= _errors(task, fit["windowed"])
    yesterday = _errors(task, previous)

    days = task.split + np.arange(NEAR_DAYS)
    shown = {f"{sweeps.beta_label(final)}, trained longer": final["windowed"], "yesterday's close": previous}
    with run.figure("figure-4.4", (14, 4.6)) as figure:
        series, *others = figure.subplots(1, 3, width_ratios=(3, 2, 2))
        in_points = {label: means[1] + stds[1] * each[days] for label, each in shown.items()}
        sweeps.draw_predictions(series, closes.index[days], closes["SSE"].to_numpy()[days], in_points)
        series.set(title=f"The first {NEAR_DAYS} test days", ylabel="SSE Composite")
        date_axis(series)
        curves = {"train": "train_nmae", f"first {NEAR_DAYS} test days": "near_nmae", "all test days": "test_nmae"}
        sweeps.draw_sweep(others, fits, curves, (f"yesterday, {NEAR_DAYS} days", yesterday["near_nmae"]))

    results = {"days": len(closes), "schedules": [short, long], "yesterday": yesterday, "final": sweeps.scalars(final)}
    return Report([_table(fits, final, yesterday)], results | {"sweep": [sweeps.scalars(fit) for fit in fits]})


def _errors(task: Task, prediction: Floats) -> dict[str, float]:
    split = task.split
    parts = {"train_nmae": slice(split), "near_nmae": slice(split, split + NEAR_DAYS), "test_nmae": slice(split, None)}
    return {name: nmae(task.y[part], prediction[part]) for name, part in parts.items()}


def _table(fits: list[Fit], final: Fit, yesterday: dict[str, float]) -> Table:
    labelled = {f"{sweeps.beta_label(final)}, trained longer": final} | {sweeps.beta_label(fit): fit for fit in fits}
    rows: list[list[Cell]] = [["thesis, at its β = 0.2", 0.099, 0.15, None], ["yesterday's close", *yesterday.values()]]
    rows += [[label, *(fit[key] for key in yesterday)] for label, fit in labelled.items()]
    beaten = sum(fit["near_nmae"] > yesterday["near_nmae"] for fit in labelled.values())
    notes = [
        f"On the first {NEAR_DAYS} test days, yesterday's close beats {beaten} of our {len(labelled)} networks. "
        "Nothing here predicts a market: the networks even read the Dow's close of the same date, which comes after "
        "Shanghai's.",
        sweeps.BETA_NOTE,
    ]
    columns = ["Predictor", "Train", f"First {NEAR_DAYS} test days", "All test days"]
    return Table("SSE Composite from the Dow Jones: NMAE", columns, rows, notes)
