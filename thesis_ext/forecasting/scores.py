"""Scoring the model and its baselines on rows that they were not fitted on."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from thesis_ext.forecasting.arrays import Floats, chunks
from thesis_ext.forecasting.history import History
from thesis_ext.forecasting.model import METHODS, MODEL, Model

_METRICS = ["mae", "mse", "coverage", "mase"]


class NothingToScore(ValueError):
    """The frame has no value that the model may be scored on."""


@dataclass(frozen=True)
class Scores:
    """Errors in the target's units, and the share of values that fell inside their interval.

    `mase` divides each absolute error by its series' mean absolute change over a season, in the rows of the fit.
    """

    #: A row for "model" and each baseline; columns mae, mse, coverage and, for a long table, mase.
    summary: pd.DataFrame
    by_lead: pd.DataFrame  #: The same columns, indexed by method and lead.
    forecasts: int  #: How many forecasts were scored.
    start: pd.Timestamp  #: The first time that could be scored.
    end: pd.Timestamp  #: The last.
    by_series: pd.DataFrame | None = None  #: For a long table: the model's scores, indexed by the keys.

    def verdict(self) -> str:
        """One sentence that says whether the best baseline's mean absolute error is lower than the model's.

        In a long table it goes by MASE, so that the largest series do not decide alone.
        """
        metric = "mase" if "mase" in self.summary else "mae"
        mae = self.summary[metric]
        rival = mae.drop(MODEL).idxmin()
        ours, theirs = float(mae[MODEL]), float(mae.drop(MODEL).min())
        figures = f"{metric.upper()} {ours:.5g} for the model, {theirs:.5g} for {rival}"
        if -5e-4 * theirs <= theirs - ours <= 5e-3 * theirs:
            return f"The {rival} baseline is as good as the model ({figures})."
        if theirs < ours:
            return f"The {rival} baseline is better than the model, by {1 - theirs / ours:.1%} ({figures})."
        return f"The model is better than every baseline, by {1 - ours / theirs:.1%} or more ({figures})."

    def __str__(self) -> str:
        formats = {"mae": "{:.5g}".format, "mse": "{:.5g}".format, "coverage": "{:.1%}".format, "mase": "{:.4g}".format}
        table = self.summary.rename_axis(None).to_string(formatters=formats, col_space=11)
        return f"{self.forecasts:,} forecasts of the rows from {self.start} to {self.end}\n{table}\n{self.verdict()}"

    def as_dict(self) -> dict[str, Any]:
        """The scores as plain values."""
        return {
            "verdict": self.verdict(),
            "start": self.start.isoformat(),
            "end": self.end.isoformat(),
            "forecasts": self.forecasts,
            "summary": self.summary.to_dict("index"),
            "by_series": None if self.by_series is None else self.by_series.reset_index().to_dict("list"),
            "by_lead": {method: self.by_lead.loc[[method]].to_dict("list") for method in METHODS},
        }


def score_model(model: Model, history: History, after: pd.DatetimeIndex) -> Scores:
    """Forecast from each row at or after its series' time in `after`, and compare with what followed.

    A forecast reads only the rows up to its own, and the inputs known ahead. In each series, only those whose whole
    horizon lies within the history count, if there are any. Raises NothingToScore if no value can be scored.
    """
    horizon = model.layout.asked_horizon
    leads, metrics = np.arange(1, horizon + 1), _METRICS[: 3 + history.keyed]
    # The sums of each metric, and last of the values scored.
    by_lead, by_series = np.zeros((len(METHODS), horizon, 5)), np.zeros((len(after), 5))
    forecasts, done, starts = 0, 0, []
    for grid in model.grids(history):
        series, time = grid.series[grid.known], grid.time[grid.known]
        later = (grid.times >= after[done + series]) & (time < 0)
        whole = later & (time <= -horizon)
        scored = np.flatnonzero(np.where(np.isin(series, series[whole]), whole, later))
        for part in chunks(grid.known[scored]):
            centre, scale = grid.scaling[grid.series[part]].T[..., None]
            truth = centre + scale * grid.actual[part[:, None] + leads]
            slack = 1e-12 * np.abs(truth)  # For rounding, where a perfect forecast has an interval of no width.
            for total, (method, band) in zip(by_lead, model.bands(grid, part).items(), strict=True):
                mean, lower, upper = (each[:, :horizon] for each in band)
                error, inside = np.abs(truth - mean), (lower - slack <= truth) & (truth <= upper + slack)
                terms = np.nan_to_num([error, error**2, inside, error / scale, ~np.isnan(truth)])
                total += terms.sum(axis=1).T
                if method == MODEL:
                    np.add.at(by_series, done + grid.series[part], terms.sum(axis=2).T)
        forecasts, done = forecasts + len(scored), done + len(grid.names)
        starts += [grid.times[scored + 1].min()] * bool(len(scored))
    if not by_lead.any():
        raise NothingToScore(f"there is no value of {history.target.name!r} to score after {after.max()}")

    def means(sums: Floats, index: pd.Index) -> pd.DataFrame:
        return pd.DataFrame(sums[:, : len(metrics)] / np.where(sums[:, -1:] > 0, sums[:, -1:], np.nan), index, metrics)

    return Scores(
        means(by_lead.sum(axis=1), pd.Index(METHODS, name="method")),
        means(by_lead.reshape(-1, 5), pd.MultiIndex.from_product([METHODS, leads.tolist()], names=["method", "lead"])),
        forecasts,
        min(starts),
        history.times_before_end().max(),
        means(by_series, history.keys.set_index(list(history.keys.columns)).index) if history.keyed else None,
    )
