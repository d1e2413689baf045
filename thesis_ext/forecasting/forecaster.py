"""`Forecaster`: checks its arguments, then fits, forecasts, backtests and saves."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from threadpoolctl import threadpool_limits

from thesis_ext._checks import whole_number
from thesis_ext._distributed import World
from thesis_ext.io.atomic import StrPath
from thesis_ext.io.model_file import load_model, save_model
from thesis_ext.io.step import infer_step

from .codes import Codes, describe_codes
from .fitting import check_rows, fit_model
from .frames import Frame, History, read_history
from .grid import WINDOW, build_grid
from .layout import rows_needed
from .learning import Effort
from .model import MODEL, Model
from .scores import Scores, score_model

DEFAULT_BETAS = (0.01, 0.1, 1.0)
SWEEP_BETAS = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0)
MOST_HORIZON = 2000
_KIND = "forecaster"
_LEAST_SCORED_ROWS = 4


class Forecaster:
    """Forecasts one column, with intervals, from its past, the other numeric columns and the calendar.

    A `CausalIB` corrects a blend of ridge regression and naive forecasts, as far as validation rows bear it out.
    Frames need times, in their index or in one column. Rows may come in any order, and have gaps and missing values.
    A code such as -9999 is read as missing, with a warning, by the same rules as in `read_series`.

    Args:
        target: The column to forecast, in any letter case.
        horizon: How many steps to forecast, from 1 to 2,000.
        level: The share of values that the intervals should hold.
        random_state: Seeds the training. Equal seeds give equal results, for equal numbers of threads.
        beta: The weight of the KL term, or several to choose from. By default 0.01, 0.1 and 1 are tried.
        max_steps: The most training steps for each β. Training usually stops well before.
        keep: Numbers that are data although they look like a code for "no value".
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
        keep: float | Sequence[float] = (),
        device: str | torch.device = "cpu",
        distributed: bool = False,
        progress: bool = False,
    ) -> None:
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, as 0.9 does for 90% intervals, got {level!r}")
        self.target, self.level = target, float(level)
        self.horizon = whole_number("horizon", horizon, 1, MOST_HORIZON)
        self.random_state = whole_number("random_state", random_state, 0, 2**32 - 1)
        self.max_steps = whole_number("max_steps", max_steps, 1, 10**7)
        self.beta: float | list[float] | None = None if beta is None else np.asarray(beta, np.float64).tolist()
        if not self._betas() or not all(0 <= each < math.inf for each in self._betas()):
            raise ValueError(f"beta must be one or more finite numbers, none negative, got {beta!r}")
        self.keep: list[float] = np.asarray(keep, np.float64).ravel().tolist()
        self.device, self.distributed, self.progress = _training_device(device), distributed, progress
        self._model: Model | None = None

    def fit(self, frame: Frame) -> Self:
        """Learn from `frame`, holding out its last fifth to stop training, choose β and calibrate the intervals.

        Raises:
            ValueError: If the target is absent or not numeric, has fewer than 2·horizon + 16 values, or has very
                uneven times; or if `beta` is one number, and the code collapses under it.
        """
        return self._fit(_read(frame, self.target, Codes(self.keep)))

    def predict(self, frame: Frame) -> pd.DataFrame:
        """Forecast the `horizon` steps after the target's last value in `frame`, without training.

        Warns of missing codes, of columns with no recent values, and if the series no longer behaves as in the fit.

        Returns:
            Columns mean, lower and upper, in the target's units, indexed by time in the frame's zone.

        Raises:
            ValueError: If `frame` lacks a column that the fit used, has another step, or is too short.
        """
        model, history = self._fitted(), self._suited(_read(frame, self.target, self._codes()))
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
        model, history = self._fitted(), self._suited(_read(frame, self.target, self._codes()))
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
        history = read_history(frame, self.target, Codes(self.keep))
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
        clone = Forecaster(**self._settings(), device=self.device, distributed=self.distributed, progress=self.progress)
        # Read afresh, so that later rows have no say even in which of the earlier numbers are codes.
        clone._fit(read_history(frame, self.target, Codes(self.keep), until=known[rows - 1]))
        return score_model(clone._fitted(), _read(frame, self.target, clone._codes()), known[rows - 1])

    def observed(self, frame: Frame) -> pd.Series:
        """The target as `predict` reads it from `frame`: one row for each step, in order, with NaN for codes."""
        return read_history(frame, self.target, self._codes()).target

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
        tensors, settings = load_model(path, _KIND)
        try:
            forecaster = cls(**settings["forecaster"])
            forecaster._model = Model.from_parts(tensors, settings["model"], forecaster.level)
            forecaster.report_ = settings["report"]
        except (KeyError, TypeError, RuntimeError) as error:
            raise ValueError(f"the forecaster in {path} is damaged ({error!r})") from error
        return forecaster

    def __repr__(self) -> str:
        return f"Forecaster(target={self.target!r}, horizon={self.horizon}, level={self.level})"

    def _fit(self, history: History) -> Self:
        world = World.of(self.distributed)
        if len(set(world.gather((len(history.known), history.known[-1])))) > 1:
            raise ValueError("with distributed=True, every process must be given the same frame")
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

    def _settings(self) -> dict[str, Any]:
        names = "horizon", "level", "random_state", "beta", "max_steps", "keep"
        return {"target": str(self.target)} | {name: getattr(self, name) for name in names}

    def _fitted(self) -> Model:
        if self._model is None:
            raise ValueError("this Forecaster is not fitted; call fit first, or read a saved one with Forecaster.load")
        return self._model

    def _codes(self) -> Codes:
        self._fitted()
        return Codes(self.keep, self.report_.get("missing_codes", {}), self.report_.get("ranges", {}))

    def _suited(self, history: History) -> History:
        layout = self._fitted().layout
        check_rows(history, self._fitted().rows_needed, "a forecast with this model")
        latest = history.known[-max(layout.reach, WINDOW) :]
        distances = layout.step.distances(latest)
        days_off = layout.step.unit == "working days" and np.mean(distances == 0) > 0.1
        if np.median(distances) < 0.8 or ((days_off or distances.min() > 1.2) and infer_step(latest) != layout.step):
            raise ValueError(f"the model's step is {layout.step}, but these rows are {infer_step(latest)} apart")
        return history


def _read(frame: Frame, target: str, codes: Codes) -> History:
    history = read_history(frame, target, codes)
    for sentence in describe_codes(history.codes):
        warnings.warn(sentence, stacklevel=3)
    return history


def _training_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"device must name a torch device, such as cpu or cuda, got {name!r}") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"there is no device {name}: torch sees {torch.cuda.device_count()} CUDA devices")
    return device
