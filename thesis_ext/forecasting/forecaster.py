"""`Forecaster`: checks its arguments, then fits, forecasts, backtests and saves."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any, Self, Unpack

import numpy as np
import pandas as pd
import torch
from threadpoolctl import threadpool_limits

from thesis_ext._checks import fraction, non_negative, usable_device, whole_number
from thesis_ext._distributed import World
from thesis_ext.io.atomic import StrPath
from thesis_ext.io.model_file import restore_model, save_model
from thesis_ext.io.options import Keep, Missing, Names, SeriesOptions, TableOptions, as_fitted, as_saved, check_options
from thesis_ext.io.step import infer_step

from .fitting import check_rows, fit_model
from .frames import Frame, History, read_history
from .grid import WINDOW, build_grid
from .layout import MOST_HORIZON, rows_needed
from .learning import Effort
from .model import MODEL, Model
from .scores import Scores, score_model

DEFAULT_BETAS = (0.01, 0.1, 1.0)
SWEEP_BETAS = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0)
_KIND = "forecaster"
_LEAST_SCORED_ROWS = 4


class Forecaster:
    """Forecasts one column, with intervals, from its past, the other numeric columns and the calendar.

    A `CausalIB` corrects a blend of ridge regression and naive forecasts, as far as validation rows bear it out.
    Frames need times, in their index or in one column. Rows may come in any order, and have gaps and missing values.
    Columns, sentinel values such as -9999 and repeated times follow the rules of `read_series`. Polars frames work too.

    Args:
        target: The column to forecast, in any letter case.
        horizon: How many steps to forecast, from 1 to 2,000.
        level: The share of values that the intervals should hold.
        random_state: Seeds the training. Equal seeds give equal results, for equal numbers of threads.
        beta: The weight of the KL term, or several to choose from. By default 0.01, 0.1 and 1 are tried.
        max_steps: The most training steps for each β. Training usually stops well before.
        missing, keep, numeric: As for `read_series`. In newer frames, only what meant "no value" in the fit does so.
        device: Where to train. Forecasts are always made on the CPU.
        distributed: Share each batch among the processes of the default torch.distributed group. Each must fit the
            same frame, and each ends with the same model.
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
        self.max_steps = whole_number("max_steps", max_steps, 1, 10**7)
        betas = [] if beta is None else [non_negative("beta", each) for each in np.ravel(np.asarray(beta, object))]
        if beta is not None and not betas:
            raise ValueError("expected beta to be one or more numbers, got none")
        self.beta = None if beta is None else betas if np.ndim(beta) else betas[0]
        self.missing, self.keep, self.numeric = missing, keep, numeric
        check_options(self._given(), TableOptions)
        self.device, self.distributed, self.progress = usable_device(device), distributed, progress
        self._model: Model | None = None

    def fit(self, frame: Frame) -> Self:
        """Learn from `frame`, holding out its last fifth to stop training, choose β and calibrate the intervals.

        Raises:
            ValueError: If the target is absent or not numeric, has fewer than 2·horizon + 16 values, or has very
                uneven times; or if `beta` is one number, and the code collapses under it.
        """
        return self._fit(_read(frame, self.target, self._given()))

    def predict(self, frame: Frame) -> pd.DataFrame:
        """Forecast the `horizon` steps after the target's last value in `frame`, without training.

        Warns of columns with no recent values, and if the series no longer behaves as in the fit.

        Returns:
            Columns mean, lower and upper, in the target's units, indexed by time in the frame's zone.

        Raises:
            ValueError: If `frame` lacks a column that the fit used, has another step, or is too short.
        """
        model, history = self._fitted(), self._suited(_read(frame, self.target, self.reading_options()))
        grid = build_grid(history, model.layout)
        for caution in model.cautions(grid):
            warnings.warn(caution, stacklevel=2)
        band = model.bands(grid, grid.known[-1:])[MODEL]
        times = model.layout.step.after(history.index[-1], model.layout.horizon).rename(history.index.name)
        return pd.DataFrame({name: values[0] for name, values in band._asdict().items()}, times)

    def evaluate(self, frame: Frame) -> Scores:
        """Score this fitted model and its baselines on the rows of `frame` that are later than all it was fitted on.

        Raises `NothingToScore`, a ValueError, if there are none.
        """
        model, history = self._fitted(), self._suited(_read(frame, self.target, self.reading_options()))
        first = history.known[model.rows_needed - 1]
        return score_model(model, history, max(history.as_time(self.report_["end"]), first))

    def backtest(self, frame: Frame, start: pd.Timestamp | str | None = None) -> pd.DataFrame:
        """Fit a clone on the rows before `start`, and score its forecasts of the rest, made from every row in turn.

        By default the last fifth is scored. This forecaster need not be fitted, and is not changed.

        Returns:
            A row for "model" and for each baseline; columns mae, mse and coverage. `backtest_scores` tells more.
        """
        return self.backtest_scores(frame, start).summary

    def backtest_scores(self, frame: Frame, start: pd.Timestamp | str | None = None) -> Scores:
        """`backtest`, with the scores of each lead and a verdict."""
        history = _read(frame, self.target, self._given())
        known, needed = history.known, rows_needed(self.horizon)
        if start is None:
            check_rows(history, needed + _LEAST_SCORED_ROWS, f"backtesting a horizon of {self.horizon:,}")
            rows = max(len(known) - max(len(known) // 5, self.horizon), needed)
        else:
            rows = int(known.searchsorted(history.as_time(start)))
            if not needed <= rows < len(known):
                raise ValueError(
                    f"start must leave at least {needed:,} rows to fit on and one to score, but {start} leaves "
                    f"{rows:,} and {len(known) - rows:,}"
                )
        # The earlier rows are read afresh, as a fit would read them. Later ones can only expose more sentinels.
        clone = copy.copy(self)
        clone.missing = history.reading.markers
        clone._fit(read_history(frame, self.target, clone._given(), until=known[rows - 1]))
        scored = read_history(frame, self.target, clone.reading_options())
        return score_model(clone._fitted(), scored, known[rows - 1])

    def observed(self, frame: Frame) -> pd.Series:
        """The target as `predict` reads it from `frame`: one row for each step, in order, with NaN for sentinels."""
        return read_history(frame, self.target, self.reading_options()).target

    def reading_options(self, **options: Unpack[SeriesOptions]) -> Any:
        """Keywords for `read_series` that read a newer file as the fit's data were: the same columns and sentinels."""
        return as_fitted(self._fitted().layout.columns, self.report_["markers"], self.keep, **options)

    def describe(self) -> str:
        """In plain words, what the fitted forecast consists of, and why."""
        self._fitted()
        report = self.report_
        linear = f"The forecast blends ridge regression ({report['ridge_share']:.0%}) with repeats of the past"
        if report["network_weight"]:
            share, beta = report["network_weight"], report["beta"]
            return f"{linear}, and adds {share:.0%} of the network's correction (β = {beta:g})."
        if all(trial["collapsed"] for trial in report["trials"]):
            return f"{linear}. The network is not used: its code collapsed at every β, so it learned nothing."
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
        forecaster._model = Model.from_parts(tensors, settings["model"], forecaster.level)
        forecaster.report_ = report = settings["report"]
        report.setdefault("markers", report.pop("missing_codes", {}))  # Format 1 has the latter.
        if forecaster._model.layout.horizon != forecaster.horizon:
            raise ValueError("it gives two horizons")
        # Each of these fails on a damaged report.
        forecaster.describe(), forecaster.reading_options(), pd.Timestamp(report["end"])
        return forecaster

    def __repr__(self) -> str:
        return f"Forecaster(target={self.target!r}, horizon={self.horizon}, level={self.level})"

    def _fit(self, history: History) -> Self:
        world = World.of(self.distributed)
        arrays = history.index.to_numpy("M8[us]"), history.target.to_numpy(), history.others.to_numpy()
        world.require_same("frame", [list(history.others.columns), *arrays])
        progress = self.progress and world.leads
        effort = Effort(self._betas(), self.max_steps, self.random_state, self.device, world, progress)
        # The ridge search makes many small calls to NumPy's and SciPy's BLAS, whose threads only hinder each other.
        with threadpool_limits(1, "blas"):
            model, report = fit_model(history, self.horizon, self.level, effort)
        if isinstance(self.beta, float) and (trial := report["trials"][0])["collapsed"]:
            raise ValueError(
                f"β = {self.beta:g} collapses the code: it carries {trial['kl']:.3f} nats a step, so the network "
                "ignores its inputs; give a smaller beta, or none, to have one chosen"
            )
        self._model, self.report_ = model, report
        return self

    def _betas(self) -> Sequence[float]:
        return DEFAULT_BETAS if self.beta is None else np.ravel(self.beta).tolist()

    def _given(self) -> TableOptions:
        return {"missing": self.missing, "keep": self.keep, "numeric": self.numeric}

    def _settings(self) -> dict[str, Any]:
        names = "horizon", "level", "random_state", "beta", "max_steps"
        return {"target": str(self.target)} | {name: getattr(self, name) for name in names} | as_saved(self._given())

    def _fitted(self) -> Model:
        if self._model is None:
            raise ValueError("this Forecaster is not fitted; call fit first, or read a saved one with Forecaster.load")
        return self._model

    def _suited(self, history: History) -> History:
        layout = self._fitted().layout
        check_rows(history, self._fitted().rows_needed, "a forecast with this model")
        latest = history.known[-max(layout.reach, WINDOW) :]
        distances = layout.step.distances(latest)
        days_off = layout.step.unit == "working days" and np.mean(distances == 0) > 0.1
        if np.median(distances) < 0.8 or ((days_off or distances.min() > 1.2) and infer_step(latest) != layout.step):
            raise ValueError(f"the model's step is {layout.step}, but these rows are {infer_step(latest)} apart")
        return history


def _read(frame: Frame, target: str, options: TableOptions) -> History:
    history = read_history(frame, target, options)
    for message in history.reading.warnings:
        warnings.warn(message, stacklevel=3)
    return history
