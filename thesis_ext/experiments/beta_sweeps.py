"""What the experiments of Chapter 4 share: the thesis's network trained at several βs, its NMAE, and their plots."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from numpy.typing import NDArray
from torch import Tensor

from thesis_ext._distributed import World
from thesis_ext._progress import progress_bar
from thesis_ext.bottleneck import CausalIB
from thesis_ext.experiments.harness import Run
from thesis_ext.forecasting.trainer import COLLAPSED_KL, Recipe, Sequences, Trainer, measure

Floats = NDArray[np.float64]
Fit = dict[str, Any]

BETA_NOTE = (
    "Here β weighs the KL summed over the ten latent dimensions. The thesis's figures fit a KL averaged over them, so "
    "its β is ten times ours. A collapsed latent carries no information, and its row is no fit."
)


@dataclass(frozen=True)
class Schedule:
    """Adam steps for each β. The rate falls along a cosine, except in the thesis's own schedules."""

    steps: int
    batch: int
    rate: float = 5e-3
    cosine_decay: bool = True


@dataclass(frozen=True)
class Task:
    """Predicting `y`, (steps,), from `x`, (steps, columns), in windows of `length`. The first 80% is for training."""

    x: Floats
    y: Floats
    length: int

    @property
    def split(self) -> int:
        return training_rows(len(self.y))

    def epochs(self, count: int, batch: int) -> Schedule:
        """The thesis's schedule: `count` passes over all training windows, at a fixed rate of 0.001."""
        return Schedule(count * math.ceil((self.split - self.length + 1) / batch), batch, 1e-3, cosine_decay=False)


def training_rows(rows: int) -> int:
    return 4 * rows // 5


def standardise(values: Floats) -> tuple[Floats, Floats, Floats]:
    """The values scaled by the mean and standard deviation of their training rows; then that mean and deviation."""
    training = values[: training_rows(len(values))]
    mean, std = training.mean(axis=0), training.std(axis=0)
    return (values - mean) / np.where(std > 0, std, 1.0), mean, std


def nmae(truth: Floats, prediction: Floats) -> float:
    """The thesis's normalised mean absolute error: Σ|y − ŷ| / Σ|y|."""
    return float(np.abs(truth - prediction).sum() / np.abs(truth).sum())


def find_data(run: Run, subfolder: str, pattern: str, what: str) -> Path:
    """The largest file that matches `pattern` in the folder `run.data`, or in its `subfolder`."""
    if run.data is None or not run.data.is_dir():
        raise ValueError(f"this experiment needs --data FOLDER, holding {what} in a file named {pattern}")
    found = [path for folder in (run.data, run.data / subfolder) for path in folder.glob(pattern) if path.is_file()]
    if not found:
        raise FileNotFoundError(f"{run.data} has no file named {pattern}, which should hold {what}")
    return max(found, key=lambda path: path.stat().st_size)


def fit_stage(run: Run, task: Task, beta: float, schedule: Schedule) -> Fit:
    """Train at one β, as a stage that can be resumed.

    The result holds the test KL and NLL in nats per step; the predictions of all of `y` in windows of the training
    length, as the thesis makes them, with their NMAE; and the predictions from one run over the whole series.
    """
    name = f"beta {beta:g}, {schedule.steps} steps"
    return run.stage(name, lambda: _fit(task, beta, schedule, run), inputs=(task, schedule))


def scalars(fit: Fit) -> Fit:
    """A fit without its predictions."""
    return {name: value for name, value in fit.items() if not isinstance(value, np.ndarray)}


def beta_label(fit: Fit) -> str:
    return f"β = {fit['beta']:g}" + ", collapsed" * fit["collapsed"]


def draw_predictions(axes: Axes, x: Any, truth: Floats, predictions: dict[str, Floats]) -> None:
    """A stretch of the true series, and predictions of it by label."""
    axes.plot(x, truth, "C6.-", linewidth=0.8, markersize=3, label="actual")
    for colour, (label, prediction) in enumerate(predictions.items()):
        axes.plot(x, prediction, f"C{colour}", linewidth=1.4, label=label)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=3)


def draw_sweep(axes: Sequence[Axes], fits: Sequence[Fit], curves: dict[str, str], reference: tuple[str, float]) -> None:
    """NMAE against β beside a reference, and both information terms. `curves` maps labels to keys of a fit."""
    errors, information = axes
    betas = [fit["beta"] for fit in fits]
    for label, key in curves.items():
        errors.plot(betas, [fit[key] for fit in fits], "o-", label=label)
    errors.axhline(reference[1], color="C6", linestyle=":", label=reference[0])
    errors.set(title="Error against β", ylabel="NMAE")
    information.plot(betas, [fit["kl"] for fit in fits], "C3o-", label="KL ≥ I(X; Z)")
    information.plot(betas, [fit["information"] for fit in fits], "C4o-", label="NLL gained on a fixed normal")
    information.set(title="Information, on the test rows", ylabel="nats per step")
    for each in axes:
        each.set(xscale="log", xlabel="β")
        each.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=2)


def _fit(task: Task, beta: float, schedule: Schedule, run: Run) -> Fit:
    x, y = (torch.tensor(each, dtype=torch.float32, device=run.device) for each in (task.x, task.y[:, None]))
    series, split = Sequences(x, y, x[:, :0]), task.split
    recipe = Recipe(schedule.batch, task.length, schedule.rate)
    trainer = Trainer(series, torch.arange(task.length - 1, split), recipe, beta, run.seed, World())
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(trainer.optimizer, schedule.steps)
    with progress_bar(f"β = {beta:g}", schedule.steps) as advance:
        for _ in range(schedule.steps):
            trainer.step()
            if schedule.cosine_decay:
                rates.step()
            advance()
    test = series.windows(torch.arange(split + task.length - 1, len(y), task.length), task.length)
    nll, kl = measure(trainer.model, test)
    fixed = torch.distributions.Normal(y[:split].mean(), y[:split].std())
    windowed = np.concatenate([_predict(trainer.model, part, task.length) for part in (x[:split], x[split:])])
    return {
        "beta": beta,
        "kl": kl,
        "nll": nll,
        "information": -float(fixed.log_prob(test.y).mean()) - nll,
        "collapsed": kl < COLLAPSED_KL,
        "train_nmae": nmae(task.y[:split], windowed[:split]),
        "test_nmae": nmae(task.y[split:], windowed[split:]),
        "windowed": windowed,
        "whole": _predict(trainer.model, x, len(x)),
    }


def _predict(model: CausalIB, x: Tensor, length: int) -> Floats:
    """Predictions from consecutive windows, each read from a fresh state."""
    padded = torch.nn.functional.pad(x, (0, 0, 0, -len(x) % length))
    mean = model.predict(padded.view(-1, length, x.shape[1]), samples=16).mean
    return mean.flatten()[: len(x)].cpu().double().numpy()
