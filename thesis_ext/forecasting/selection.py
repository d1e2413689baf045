"""Choosing the network: one for each β, stopped early and judged on the validation rows."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from thesis_ext._distributed import World
from thesis_ext._progress import progress_bar
from thesis_ext.bottleneck import CausalIB
from thesis_ext.forecasting.arrays import Floats, Ints, chunks, last_of_series, sample
from thesis_ext.forecasting.blend import Blend
from thesis_ext.forecasting.grid import Grid
from thesis_ext.forecasting.intervals import mean_size
from thesis_ext.forecasting.layout import WINDOW
from thesis_ext.forecasting.network import STRIDE, Correction, as_tensor, network_inputs, network_leads, network_targets
from thesis_ext.forecasting.ridge import log_error
from thesis_ext.forecasting.trainer import COLLAPSED_KL, Recipe, Sequences, Trainer, gradients_on, measure

DEFAULT_BETAS = (0.01, 0.1, 1.0)
_PATIENCE = 100  # Steps without a gain, on top of half as many as the best network took.
_BLOCKS = 8  # Stretches of the validation rows that count as independent trials, unless there are more series.


@dataclass(frozen=True)
class Training:
    """How to train: the βs to try, if any were asked for, and the most steps for each."""

    betas: Sequence[float] | None
    max_steps: int
    seed: int
    device: torch.device
    world: World
    progress: bool


@dataclass(frozen=True)
class Trial:
    """One β's result on the validation rows."""

    beta: float
    steps: int  # After which the network was at its best.
    mae: float  # In the target's units, or in a long table each series' scale, with the whole correction applied.
    linear_mae: float  # With none of it.
    kl: float  # Nats per step: an upper bound on what the latent keeps of the inputs.
    information: float  # Nats per step that the network gains on the linear forecast with errors of a fixed spread.
    collapsed: bool


def choose_network(
    grid: Grid, blend: Blend, origins: Ints, split: int, training: Training
) -> tuple[Correction | None, Trial | None, list[Trial]]:
    """The correction, or None if it does not help; the best trial, or None if all collapse; and every trial.

    The targets up to the time `split` are trained on, and the origins from then on validate. Unless βs were asked for,
    a lone series' search ends if the first, which compresses least, finds nothing.
    """
    task = _Task(grid, blend, origins, split, training)
    validation = _Validation(task, origins[grid.time[origins] >= split])
    trials, corrections = [], []
    for beta in training.betas or DEFAULT_BETAS:
        network, trial = validation.train(beta)
        trials.append(trial)
        corrections.append(None if trial.collapsed else training.world.share(validation.shrunk(network)))
        if not (training.betas or grid.layout.series or any(corrections)):
            break
    alive = [pair for pair in zip(corrections, trials, strict=True) if not pair[1].collapsed]
    if not alive:
        return None, None, trials
    correction, best = min(alive, key=lambda pair: pair[1].mae)
    return correction, best, trials


def retrained(
    correction: Correction, beta: float, steps: int, grid: Grid, blend: Blend, origins: Ints, training: Training
) -> Correction:
    """`correction`, with a network that is trained anew on every row."""
    task = _Task(grid, blend, origins, 0, training)
    with gradients_on(), progress_bar(f"β = {beta:g}, on all rows", steps, training.progress) as advance:
        networks = task.networks(beta)
        for _ in range(steps):
            network = next(networks)
            advance()
    return replace(correction, network=network.cpu().requires_grad_(False), units=task.units)


class _Task:
    """The blend's errors as the network's targets: those known by the time `split` to train on, and later ones."""

    def __init__(self, grid: Grid, blend: Blend, origins: Ints, split: int, training: Training) -> None:
        self.grid, self.blend, self.training = grid, blend, training
        leads, time = network_leads(grid.layout), grid.time[origins, None]
        errors = np.concatenate([self.errors(part, leads).astype(np.float32) for part in chunks(origins)])
        errors /= grid.volatility[origins, None]
        early = np.where(time + leads <= split, errors, np.nan)
        self.units = 1.25 * mean_size(early.clip(-100, 100)) + 1e-9  # A normal's deviation, from its mean size.
        places = np.arange(origins[0] - WINDOW + 1, origins[-1] + 1)
        self.places = places = places[origins[np.searchsorted(origins, places)] - places < WINDOW]
        inputs = [[as_tensor(each) for each in network_inputs(grid, blend, part)] for part in chunks(places)]
        x, side = (torch.cat(each).to(training.device) for each in zip(*inputs, strict=True))
        y = x.new_full((2, len(places), len(leads)), math.nan)
        targets = np.stack([early, np.where(time >= split, errors, np.nan)]) / self.units
        y[:, self.rows(origins)] = as_tensor(network_targets(targets, grid.layout)).to(y)
        self.early, self.late = Sequences(x, y[0], side), Sequences(x, y[1], side)
        self.ends = self.rows(origins[time[:, 0] < split])

    def rows(self, origins: Ints) -> torch.Tensor:
        return torch.from_numpy(np.searchsorted(self.places, origins))

    def errors(self, origins: Ints, leads: Ints) -> Floats:
        return self.grid.targets(origins, leads) - self.blend.forecast(self.grid, origins, leads)

    def networks(self, beta: float) -> Iterator[CausalIB]:
        """A running average of the weights, after each step of training."""
        recipe = Recipe(int(np.clip(len(self.ends) // 128, 16, 64)), WINDOW, rate=6e-3, warm_up=8, weight_decay=1.0)
        trainer = Trainer(self.early, self.ends, recipe, beta, self.training.seed, self.training.world)
        average = copy.deepcopy(trainer.model)
        for step in range(1, self.training.max_steps + 1):
            trainer.step()
            for mean, latest in zip(average.parameters(), trainer.model.parameters(), strict=True):
                mean.detach().lerp_(latest.detach(), 1 / (1 + 0.1 * step))
            yield average


class _Validation:
    """Judges networks on the forecasts from `origins`."""

    def __init__(self, task: _Task, origins: Ints) -> None:
        self.task, grid = task, task.grid
        series = grid.series[origins]
        ends = origins[(last_of_series(series) - np.arange(len(origins))) % STRIDE == 0]
        self.windows = task.late.windows(task.rows(sample(ends, 1024)), WINDOW)
        self.origins = sample(origins, 16_000_000 // max(grid.layout.horizon, 500))
        self.errors = task.errors(self.origins, grid.layout.leads)

    def train(self, beta: float) -> tuple[CausalIB, Trial]:
        """Train until the validation NLL has long stopped falling, and keep the network that was best."""
        task, training = self.task, self.task.training
        best, best_nll, best_kl, kl, best_step, due = None, math.inf, 0.0, 0.0, 0, 10
        with gradients_on(), progress_bar(f"β = {beta:g}", training.max_steps, training.progress) as advance:
            for step, network in enumerate(task.networks(beta), 1):
                advance()
                if step in (due, training.max_steps):
                    nll, kl = training.world.share(measure(network, self.windows, WINDOW - STRIDE))
                    if best is None or nll < best_nll:
                        best, best_nll, best_kl, best_step = copy.deepcopy(network), nll, kl, step
                    if step >= 1.5 * best_step + _PATIENCE:
                        break
                    due += max(10, step // 8)
            advance(training.max_steps - step, f"best after {best_step} steps")
        assert best is not None
        best = best.cpu().requires_grad_(False)
        change, _ = Correction(best, task.units, 1.0, 0.0).forecast(task.grid, task.blend, self.origins)
        mae, linear_mae = training.world.share((self._mae(change), self._mae(0.0)))
        kl = min(kl, best_kl)  # An early checkpoint still holds some of the noise of its initial weights.
        return best, Trial(beta, best_step, mae, linear_mae, kl, self._fixed_nll() - best_nll, kl < COLLAPSED_KL)

    def shrunk(self, network: CausalIB) -> Correction | None:
        """Shrink the network's change and its spread by the significance of their gains. None if neither does."""
        grid, units = self.task.grid, self.task.units
        if not can_judge(len(self.origins), grid.layout.horizon):
            return None
        change, width = Correction(network, units, 1.0, 1.0).forecast(grid, self.task.blend, self.origins)
        _, blocks = np.unique(grid.series[self.origins], return_inverse=True)
        if blocks[-1] < _BLOCKS:
            blocks = np.arange(len(blocks)) * _BLOCKS // len(blocks)
        weight = float(min(np.linspace(0, 1, 11), key=lambda weight: float(log_error(self.errors - weight * change))))
        weight *= _shrinkage_factor(np.abs(self.errors) - np.abs(self.errors - weight * change), blocks)
        sizes = np.abs(self.errors - weight * change) / grid.volatility[self.origins, None]
        power = min((0.5, 1.0), key=lambda power: np.nanmean(_laplace_nll(sizes, width**power)))
        power *= _shrinkage_factor(_laplace_nll(sizes, 1.0) - _laplace_nll(sizes, width**power), blocks)
        return Correction(network, units, weight, power) if weight or power else None

    def _mae(self, change: Floats | float) -> float:
        return float(mean_size((self.errors - change).reshape(-1, 1))[0]) * self.task.grid.layout.scales[0]

    def _fixed_nll(self) -> float:
        """The validation NLL of predicting no error, with the spread that the training errors had."""
        targets = self.windows.y[:, WINDOW - STRIDE :]
        return float((0.5 * (targets.square() + math.log(2 * math.pi))).nansum(-1).mean())


def can_judge(origins: int, horizon: int) -> bool:
    """Whether so many validation origins hold enough independent forecasts to show that a network helps."""
    return origins >= 3 * max(horizon, _BLOCKS)


def _shrinkage_factor(gains: Floats, blocks: Ints) -> float:
    """From 0, unless the gains (origins, leads) are two standard errors above zero, to 1 where they are certain."""
    sums = np.bincount(blocks, np.nansum(gains, axis=1))
    mean, error = float(sums.mean()), float(sums.std(ddof=1)) / math.sqrt(len(sums))
    return 1 - (error / mean) ** 2 if mean > 2 * error else 0.0


def _laplace_nll(sizes: Floats, widths: Floats | float) -> Floats:
    """How badly `widths`, rescaled for each lead, foretell the size of each error."""
    scales = widths * (mean_size(sizes / widths) + 1e-12)
    return np.log(scales) + sizes / scales
