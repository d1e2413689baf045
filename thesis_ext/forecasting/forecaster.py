"""`Forecaster`: checks its arguments, then fits, forecasts, backtests and saves."""

import copy
import json
import warnings
from collections.abc import Sequence
from typing import Any, Self, Unpack

import numpy as np
import pandas as pd
import torch
from threadpoolctl import threadpool_limits

from thesis_ext._checks import fraction, non_negative, usable_device, whole_number
from thesis_ext._distributed import World
from thesis_ext.forecasting.arrays import Bools
from thesis_ext.forecasting.fitting import fit_model
from thesis_ext.forecasting.history import Frame, History, read_history
from thesis_ext.forecasting.layout import LEAST_ROWS, MOST_COLUMNS, MOST_HORIZON, WINDOW
from thesis_ext.forecasting.model import Model
from thesis_ext.forecasting.scores import NothingToScore, Scores, score_model
from thesis_ext.forecasting.selection import Training
from thesis_ext.io.atomic import StrPath
from thesis_ext.io.columns import find_column, listing
from thesis_ext.io.model_file import restore_model, save_model
from thesis_ext.io.options import (
    Keep,
    Missing,
    Names,
    SeriesOptions,
    TableOptions,
    as_fitted,
    as_list,
    as_saved,
    check_options,
)
from thesis_ext.io.step import infer_step

SWEEP_BETAS = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0)
_KIND = "forecaster"
_SAVED = "horizon", "level", "random_state", "series", "future", "beta", "max_steps", "missing", "keep", "numeric"
_LEAST_SCORED_ROWS = 4


class Forecaster:
    """Forecasts one column, with intervals, from its past, the other numeric columns and the calendar.

    A `CausalIB` corrects a blend of ridge regression and local forecasts, as far as validation rows bear it out.

    A frame is a pandas DataFrame or Series, or a polars DataFrame, with times in its index or in one column. Rows may
    come in any order, and have gaps and missing values. Columns, sentinel values such as -9999 and repeated times
    follow the rules of `read_series`. The step is inferred: a fixed length, working days, or set days of the month.
    Rows between the target's steps are dropped and counted. A few rows far from all others in time are taken for
    mistyped years, and dropped with a warning. With a time zone, a daily pattern keeps its local hour when the clocks
    change, unless the series has ignored an earlier change.

    Args:
        target: The column to forecast, in any letter case.
        horizon: How many steps to forecast, from 1 to 2,000. Past 128, the network's correction is interpolated.
        level: The share of values that the intervals should hold.
        random_state: Seeds the training. Equal seeds give equal results, for equal numbers of threads.
        series: The column, or columns, that tell the series of a long table apart. They may be levels of the index.
            One model serves all the series.
        future: The columns that are known ahead, such as planned promotions. Their values follow the target's last
            one, in rows without a target. By default, those that cover the horizon in this way; `[]` for none.
            If `predict` lacks their values, that is an error for a named column, and a warning for one that was found.
        beta: The weight of the KL term, or several to choose from. By default 0.01, 0.1 and 1 are tried, where
            there are enough rows for a network to help; giving `beta` trains one on fewer rows too. A β is never
            chosen if the latent collapses under it, to a KL below 0.02 nats a step.
        max_steps: The most training steps for each β. Training usually stops well before. Zero trains no network.
        missing: More words and numbers that mean "no value". In newer frames, only what did so in the fit does.
        keep: Numbers that are data although they look like a sentinel value. Give them to `read_series` too.
        numeric: Columns that are measurements although they look like identifiers or times.
        device: Where to train. Forecasts are always made on the CPU.
        distributed: Share each batch among the processes of the default torch.distributed group. Each must fit the
            same frame, and each ends with the same model. Only the network's training is shared, and its batches
            hold at most 64 windows, so more than a few processes gain nothing.
        progress: Whether to draw progress bars, in terminals and notebooks.

    Attributes:
        report_: After a fit, plain values that say what was read, what was chosen, and how each β fared.
    """

    report_: dict[str, Any]

    def __init__(
        self,
        target: str,
        horizon: int,
        level: float = 0.9,
        random_state: int = 0,
        *,
        series: Names = None,
        future: Names = None,
        beta: float | Sequence[float] | None = None,
        max_steps: int = 3000,
        missing: Missing = None,
        keep: Keep = None,
        numeric: Names = None,
        device: str | torch.device = "cpu",
        distributed: bool = False,
        progress: bool = False,
    ) -> None:
        self.target, self.level = target, fraction("level", level)
        self.horizon = whole_number("horizon", horizon, 1, MOST_HORIZON)
        self.random_state = whole_number("random_state", random_state, 0, 2**32 - 1)
        self.max_steps = whole_number("max_steps", max_steps, 0, 10**7)
        self.series, self.future = as_list(series), None if future is None else as_list(future)
        betas = [] if beta is None else [non_negative("beta", each) for each in np.ravel(np.asarray(beta, object))]
        if beta is not None and not betas:
            raise ValueError("expected beta to be one or more numbers, got none")
        self.beta = None if beta is None else betas if np.ndim(beta) else betas[0]
        self.missing, self.keep, self.numeric = missing, keep, numeric
        check_options(self._given(), TableOptions)
        self.device, self.distributed, self.progress = usable_device(device), distributed, progress
        self._model: Model | None = None

    def fit(self, frame: Frame) -> Self:
        """Learn from `frame`. Its latest rows calibrate the intervals, and those before them judge the network.

        A fit reads about 200,000 steps at most: the latest of a long series, or a fixed sample of many series. It uses
        up to 32 other columns: those known ahead, then those that move most closely with the target.

        Raises:
            ValueError: If the target is absent or not numeric, has fewer than 8 values, or has very uneven times; or
                if `beta` is one number, and the latent collapses under it.
        """
        history = self._read(frame, self._given())
        self._fit(history, future := self._known_ahead(history))
        if flat := [name for name in future if name not in self.report_["future"]]:
            problem = f"{listing(flat)} has never varied, so its effect is unknown and its planned values are not used"
            warnings.warn(f"{problem}; if an empty cell means 0, fill it in", stacklevel=2)
        return self

    def predict(self, frame: Frame) -> pd.DataFrame:
        """Forecast the `horizon` steps after the target's last value in `frame`, in each series, without training.

        `frame` needs the fit's columns, in any order or letter case, and the same step. Give ten seasons if you can.
        In a long table, a series may be new, and as short as one row. Warns of columns with no recent values, of a
        last value that is a spike, and if a series no longer behaves as in the fit.

        Returns:
            Columns mean, lower and upper, in the target's units, indexed by time in the frame's zone; for a long
            table, by (*series, time).

        Raises:
            ValueError: If `frame` lacks a column that the fit used or a value of a column named in `future`, has
                another step, or is too short.
        """
        model, history = self._fitted(), self._checked(self._read(frame, self._as_fitted()))
        if lacking := [name for name in model.layout.future if not self._covers_horizon(history, name).all()]:
            problem = f"there are not {self.horizon:,} values of {listing(lacking)} after the target's last value"
            problem += " in every series" * history.keyed
            if self.future is not None:
                raise ValueError(f"{problem}; add a row for each step to forecast, with the target left empty")
            warnings.warn(f"{problem}, so the recent mean stands in for them", stacklevel=2)
        forecast, messages = model.predict(history)
        for message in messages:
            warnings.warn(message, stacklevel=2)
        return forecast

    def evaluate(self, frame: Frame) -> Scores:
        """Score this fitted model and its baselines on the rows of `frame` that are later than all it was fitted on.

        In a long table that goes for each series, and a new one is scored from the latest time that the fit saw.
        Raises `NothingToScore`, a ValueError, if there are no such rows.
        """
        return self._score(self._checked(self._read(frame, self._as_fitted())))

    def backtest(self, frame: Frame, start: pd.Timestamp | str | None = None) -> pd.DataFrame:
        """Fit a clone on the rows before `start`, and score its forecasts of the rest, made from every row in turn.

        By default the last fifth of each series is scored. This forecaster need not be fitted, and is not changed.
        A forecast counts if its whole horizon lies within the frame; if none does, all count as far as they can be
        checked. Spikes are scored, and missing values are not.

        Returns:
            A row for "model" and for each baseline; columns mae, mse and coverage, and for a long table mase.
            `backtest_scores` tells more.
        """
        return self.backtest_scores(frame, start).summary

    def backtest_scores(self, frame: Frame, start: pd.Timestamp | str | None = None) -> Scores:
        """`backtest`, with the scores of each lead and a verdict."""
        history = self._read(frame, self._given())
        counts = history.counts
        if start is None:  # A short series keeps most of its rows for the fit.
            kept = np.maximum(np.minimum(2 * self.horizon + 16, counts - _LEAST_SCORED_ROWS), LEAST_ROWS)
            rows = np.maximum(counts - np.maximum(counts // 5, self.horizon), kept).clip(max=counts)
            if np.all(rows == counts):
                raise NothingToScore(f"a backtest needs more than {LEAST_ROWS} values, but there are {counts.max()}")
        else:
            early = history.has_value & (history.index < history.as_time(start))
            rows = np.bincount(history.series[early], minlength=len(counts))
            if rows.max() < LEAST_ROWS or np.all(rows == counts):
                raise ValueError(
                    f"start must leave at least {LEAST_ROWS} rows to fit on and one to score, but {start} leaves "
                    f"{rows.max():,} and {(counts - rows).max():,}"
                )
        # The earlier rows are read afresh, as a fit would read them. Later ones can only expose more sentinels.
        until = pd.Series(history.times_before_end(counts - rows.clip(1)), history.names)[rows > 0]
        clone = copy.copy(self)
        clone.missing = history.reading.markers
        clone._fit(read_history(frame, self.target, self.series, clone._given(), until), self._known_ahead(history))
        return clone._score(read_history(frame, self.target, self.series, clone._as_fitted()))

    def observed(self, frame: Frame) -> pd.Series:
        """The target as `predict` reads it from `frame`: one row for each step, in order, with NaN for sentinels."""
        history = read_history(frame, self.target, self.series, self._as_fitted())
        return history.target.set_axis(history.labels(history.series, history.index))[~history.ahead]

    def reading_options(self, **options: Unpack[SeriesOptions]) -> Any:
        """Keywords for `read_series` that read a newer file as the fit's data were: the same columns and sentinels."""
        return self._as_fitted(**options) | ({"series": self.series} if self.series else {})

    def describe(self) -> str:
        """In plain words, what the fitted forecast consists of, and why."""
        self._fitted()
        report = self.report_
        linear = f"The forecast blends ridge regression ({report['ridge_share']:.0%}) with local forecasts"
        if not report["ridge_inputs"] or report["ridge_share"] < 0.005:
            linear = "The forecast smooths and repeats the past"
        if future := self._fitted().layout.future:
            linear += f", and takes in {listing(future)} as known ahead"
        if report["network_weight"]:
            share, beta = report["network_weight"], report["beta"]
            return f"{linear}. It adds {share:.0%} of the network's correction (β = {beta:g})."
        if not report["trials"]:
            return (
                f"{linear}. No network was trained{': there are too few rows for one to help' * bool(self.max_steps)}."
            )
        if all(trial["collapsed"] for trial in report["trials"]):
            return f"{linear}. The network is not used: its latent collapsed at every β, so it learned nothing."
        return f"{linear}. The network's correction is not used: it did not reliably help on the validation rows."

    def save(self, path: StrPath) -> None:
        """Write the fitted model atomically, as safetensors with plain settings."""
        tensors, model = self._fitted().to_parts()
        save_model(path, _KIND, tensors, {"forecaster": self._settings(), "model": model, "report": self.report_})

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read a file that `save` wrote. Raises ValueError if it is damaged or holds another kind of model."""
        return restore_model(path, _KIND, cls._rebuild)

    @classmethod
    def _rebuild(cls, tensors: dict[str, torch.Tensor], settings: dict[str, Any]) -> Self:
        forecaster = cls(**settings["forecaster"])
        try:  # The arguments have just been checked, and `missing` may name NaN.
            json.dumps([settings["model"], settings["report"]], allow_nan=False)
        except ValueError:
            raise ValueError("its settings hold NaN or an infinity") from None
        forecaster._model = Model.from_parts(tensors, settings["model"], forecaster.level)
        forecaster.report_ = report = settings["report"]
        report.setdefault("markers", report.pop("missing_codes", {}))  # Format 1 has the latter.
        layout = forecaster._model.layout
        if layout.asked_horizon != forecaster.horizon:
            raise ValueError("it gives two horizons")
        # Each of these fails on a damaged report.
        forecaster.describe(), forecaster.reading_options(), pd.Timestamp(report["end"])
        return forecaster

    def __repr__(self) -> str:
        return f"Forecaster(target={self.target!r}, horizon={self.horizon}, level={self.level})"

    def _read(self, frame: Frame, options: TableOptions) -> History:
        history = read_history(frame, self.target, self.series, options)
        for message in history.reading.warnings:
            warnings.warn(message, stacklevel=3)
        return history

    def _known_ahead(self, history: History) -> list[str]:
        """The columns named in `future`, or else those that cover the horizon in most series."""
        others = history.table.columns[1:]
        if self.future is not None:
            if len(self.future) > MOST_COLUMNS:
                raise ValueError(f"future takes at most {MOST_COLUMNS} columns, got {len(self.future):,}")
            return list(dict.fromkeys(find_column(others, name, what="input") for name in self.future))
        given = [name for name in others if history.table[name][history.ahead].notna().any()]
        found = [name for name in given if self._covers_horizon(history, name).mean() > 0.5][:MOST_COLUMNS]
        if unused := [name for name in given if name not in found]:
            problem = f"the values of {listing(unused)} after the target's last one are not used"
            warnings.warn(f"{problem}; to use them, give one for each step of the horizon", stacklevel=3)
        text = [name for name, reason in history.reading.left_out.items() if reason.startswith("text")]
        if text and not given and history.ahead.sum() >= self.horizon * len(history.keys):
            problem = f"the rows after the target's last value are not used, since {listing(text)} holds text"
            warnings.warn(f"{problem}; give plans as numbers, booleans or yes and no, or pass future=[]", stacklevel=3)
        return found

    def _covers_horizon(self, history: History, column: str) -> Bools:
        """For each series, whether `column` has a value at each step that is forecast."""
        given = history.table[find_column(history.table.columns[1:], column)].notna().to_numpy()
        leads = history.leads(infer_step(history.known)) if len(history.known) > 1 else history.ahead
        wanted = given & (leads > 0.5) & (leads < self.horizon + 0.5)
        return np.bincount(history.series[wanted], minlength=len(history.keys)) >= self.horizon

    def _score(self, history: History) -> Scores:
        model, report = self._fitted(), self.report_
        ends = [report.get("ends", {}).get(name, report["end"]) for name in history.names]
        times = {end: history.as_time(end) for end in set(ends)}
        after = pd.DatetimeIndex([times[end] for end in ends])
        earliest = history.times_before_end((history.counts - (1 if history.keyed else model.rows_needed)).clip(0))
        return score_model(model, history, after.where(after > earliest, earliest))

    def _fit(self, history: History, future: list[str]) -> None:
        _check_rows(history, LEAST_ROWS, "a forecast")
        world = World.of(self.distributed)
        arrays = history.index.to_numpy("M8[us]"), history.series, history.table.to_numpy()
        world.require_same("frame", [list(history.table.columns), history.names, *arrays])
        betas = None if self.beta is None else np.ravel(self.beta).tolist()
        training = Training(
            betas, self.max_steps, self.random_state, self.device, world, self.progress and world.is_rank_zero
        )
        # The ridge search makes many small calls to NumPy's and SciPy's BLAS, whose threads only hinder each other.
        with threadpool_limits(1, "blas"):
            model, report = fit_model(history, self.horizon, future, self.level, training)
        if isinstance(self.beta, float) and report["trials"] and (trial := report["trials"][0])["collapsed"]:
            raise ValueError(
                f"β = {self.beta:g} collapses the latent: it carries {trial['kl']:.3f} nats a step, so the network "
                "ignores its inputs; give a smaller beta, or none, to have one chosen"
            )
        self._model, self.report_ = model, report

    def _given(self) -> TableOptions:
        return {"missing": self.missing, "keep": self.keep, "numeric": as_list(self.numeric) + (self.future or [])}

    def _as_fitted(self, **options: Unpack[SeriesOptions]) -> Any:
        return as_fitted(self._fitted().layout.columns, self.report_["markers"], self.keep, **options)

    def _settings(self) -> dict[str, Any]:
        return {"target": str(self.target)} | as_saved({name: getattr(self, name) for name in _SAVED})

    def _fitted(self) -> Model:
        if self._model is None:
            raise ValueError("this Forecaster is not fitted; call fit first, or read a saved one with Forecaster.load")
        return self._model

    def _checked(self, history: History) -> History:
        """`history`, if it is long enough for the fitted model and has its step."""
        layout = self._fitted().layout
        if not history.keyed:  # In a long table, a new series must not stop the others' forecasts.
            _check_rows(history, self._fitted().rows_needed, "a forecast with this model")
        if len(history.known) < 2:
            return history
        latest = history.known[-max(layout.lookback, WINDOW) :]
        distances = layout.step.distances(latest)
        days_off = layout.step.unit == "working days" and np.mean(distances == 0) > 0.1
        if np.median(distances) < 0.8 or ((days_off or distances.min() > 1.2) and infer_step(latest) != layout.step):
            raise ValueError(f"the model's step is {layout.step}, but these rows are {infer_step(latest)} apart")
        return history


def _check_rows(history: History, needed: int, purpose: str) -> None:
    if (rows := history.counts.max()) < needed:
        raise ValueError(
            f"{purpose} needs at least {needed:,} rows with a value of {history.target.name!r}, but "
            f"{'the longest series has' if history.keyed else 'there are'} {rows:,}"
        )
