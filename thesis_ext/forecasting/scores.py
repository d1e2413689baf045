"""Scoring the model and its baselines on rows that they were not fitted on."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .frames import History
from .grid import build_grid
from .model import METHODS, MODEL, Model
from .ridge import chunks

_METRICS = ["mae", "mse", "coverage"]


class NothingToScore(ValueError):
    """The frame has no value that the model may be scored on."""


@dataclass(frozen=True)
class Scores:
    """Errors in the target's units, and the share of values that fell inside their interval."""

    summary: pd.DataFrame  # A row for "model" and each baseline; columns mae, mse and coverage.
    by_lead: pd.DataFrame  # The same columns, indexed by method and lead.
    forecasts: int  # How many forecasts were scored.
    start: pd.Timestamp  # The first and last time that could be scored.
    end: pd.Timestamp

    def verdict(self) -> str:
        """One sentence that says whether the best baseline's mean absolute error is lower than the model's."""
        mae = self.summary["mae"]
        rival = mae.drop(MODEL).idxmin()
        ours, theirs = float(mae[MODEL]), float(mae.drop(MODEL).min())
        figures = f"MAE {ours:.5g} for the model, {theirs:.5g} for {rival}"
        if -5e-4 * theirs <= theirs - ours <= 5e-3 * theirs:
            return f"The {rival} baseline is as good as the model ({figures})."
        if theirs < ours:
            return f"The {rival} baseline is better than the model, by {1 - theirs / ours:.1%} ({figures})."
        return f"The model is better than every baseline, by {1 - ours / theirs:.1%} or more ({figures})."

    def __str__(self) -> str:
        formats = {"mae": "{:.5g}".format, "mse": "{:.5g}".format, "coverage": "{:.1%}".format}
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
            "by_lead": {method: self.by_lead.loc[[method]].to_dict("list") for method in METHODS},
        }


def score_model(model: Model, history: History, after: pd.Timestamp) -> Scores:
    """Forecast from each row at or after `after`, reading only the rows up to it, and compare with what followed.

    Only forecasts whose whole horizon lies within the history count, if there are any. Raises ValueError if no value
    can be scored.
    """
    grid, known = build_grid(history, model.layout), history.known
    leads = np.arange(1, model.layout.horizon + 1)
    first = int(known.searchsorted(after))
    origins = grid.known[first:-1]
    whole = origins[origins + leads[-1] <= grid.known[-1]]
    origins = whole if len(whole) else origins
    sums, counts = np.zeros((len(METHODS), len(leads), len(_METRICS))), np.zeros(len(leads))
    for part in chunks(origins):
        truth = model.layout.centres[0] + model.layout.scales[0] * grid.future(part, leads)
        counts += np.sum(~np.isnan(truth), axis=0)
        for total, band in zip(sums, model.bands(grid, part).values(), strict=True):
            slack = 1e-12 * np.abs(truth)  # For rounding, where a perfect forecast has an interval of no width.
            inside = (band.lower - slack <= truth) & (truth <= band.upper + slack)
            total += np.nansum([np.abs(truth - band.mean), (truth - band.mean) ** 2, inside], axis=1).T
    if not counts.any():
        raise NothingToScore(f"there is no value of {history.target.name!r} to score after {after}")
    by_lead = (sums / np.where(counts > 0, counts, np.nan)[:, None]).reshape(-1, len(_METRICS))
    return Scores(
        pd.DataFrame(sums.sum(axis=1) / counts.sum(), pd.Index(METHODS, name="method"), _METRICS),
        pd.DataFrame(
            by_lead, pd.MultiIndex.from_product([METHODS, leads.tolist()], names=["method", "lead"]), _METRICS
        ),
        len(origins),
        known[first + 1],
        known[-1],
    )
