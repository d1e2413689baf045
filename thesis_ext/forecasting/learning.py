"""Learning the correction: one network for each β, stopped early and judged on the validation rows."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from thesis_ext._distributed import World
from thesis_ext._progress import progress_bar
from thesis_ext.bottleneck import CausalIB

from .blend import Blend
from .correction import MOST_DEVIATIONS, STRIDE, Correction, as_tensor, network_inputs, network_leads
from .grid import WINDOW, Grid
from .intervals import mean_size
from .layout import Floats, Ints
from .ridge import chunks, log_error, sample
from .training import COLLAPSED_KL, Recipe, Sequences, Trainer, gradients_on, measure

_PATIENCE = 100  # Steps without a gain, on top of half as many as the best network took.
_BLOCKS = 8  # Stretches of the validation rows, which count as independent trials of the network.


@dataclass(frozen=True)
class Effort:
    """How to train: the βs to try, and the most steps for each."""

    betas: Sequence[float]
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
    mae: float  # In the target's units, with the whole correction applied.
    linear_mae: float  # With none of it.
    kl: float  # Nats per step: an upper bound on what the code keeps of the inputs.
    information: float  # Nats per step that the network gains on the linear forecast with errors of a fixed spread.
    collapsed: bool


def learn_correction(
    grid: Grid, blend: Blend, training: Ints, validation: Ints, effort: Effort
) -> tuple[Correction | None, float | None, list[Trial]]:
    """The correction, or None if it does not help; the best β, or None if all collapse; and how each β fared.

    `training` and `validation` are origins. No target after the first validation origin is trained on.
    """
    task = _Task(grid, blend, training, validation, effort)
    trials, networks = [], []
    for beta in effort.betas:
        with gradients_on(), progress_bar(f"β = {beta:g}", effort.max_steps, effort.progress) as advance:
            network, trial = task.train(beta, advance)
        trials.append(trial)
        networks.append(network)
    alive = [pair for pair in zip(trials, networks, strict=True) if not pair[0].collapsed]
    if not alive:
        return None, None, trials
    trial, network = min(alive, key=lambda pair: pair[0].mae)
    correction = task.trusted(network)
    return correction if correction.weight or correction.power else None, trial.beta, trials


class _Task:
    """The linear forecast's errors, as targets for training and for validation."""

    def __init__(self, grid: Grid, blend: Blend, training: Ints, validation: Ints, effort: Effort) -> None:
        self.grid, self.blend, self.effort = grid, blend, effort
        first, split = int(training[0]) - WINDOW + 1, int(validation[0])
        places, leads = np.arange(first, validation[-1] + 1), network_leads(grid.layout)
        errors = np.concatenate([self._errors(part, leads).astype(np.float32) for part in chunks(places)])
        errors /= grid.volatility[places, None]
        errors[np.isnan(grid.target[places]) | (places < training[0])] = np.nan
        errors[(places[:, None] < split) & (places[:, None] + leads > split)] = np.nan
        self.units = 1.25 * mean_size(errors[: split - first]) + 1e-9  # A normal's deviation, from its mean size.
        targets = (errors / self.units).clip(-MOST_DEVIATIONS, MOST_DEVIATIONS)
        x, side = network_inputs(grid, blend, places)
        self.series = Sequences(*(as_tensor(each).to(effort.device) for each in (x, targets, side)))
        self.ends = torch.from_numpy(training - first)
        held_out = self.series.y.clone()
        held_out[: split - first] = math.nan
        ends = torch.from_numpy(sample(validation[::-STRIDE], 512) - first)
        self.held_out = replace(self.series, y=held_out).windows(ends, WINDOW)
        self.origins = sample(validation, 4_000_000 // max(grid.layout.horizon, 500))
        self.errors = self._errors(self.origins, np.arange(1, grid.layout.horizon + 1))

    def train(self, beta: float, advance: Callable[..., None]) -> tuple[CausalIB, Trial]:
        """Train until the validation NLL has long stopped falling, and keep a running average of the weights."""
        effort = self.effort
        recipe = Recipe(int(np.clip(len(self.ends) // 128, 16, 64)), WINDOW, rate=6e-3, warm_up=8, weight_decay=1.0)
        trainer = Trainer(self.series, self.ends, recipe, beta, effort.seed, effort.world)
        average, best = copy.deepcopy(trainer.model), copy.deepcopy(trainer.model)
        best_nll, best_kl, kl, best_step, step = math.inf, 0.0, 0.0, 0, 0
        while step < min(effort.max_steps, 1.5 * best_step + _PATIENCE):
            stretch = min(max(10, step // 8), effort.max_steps - step)
            for _ in range(stretch):
                trainer.step()
                step += 1
                _move_towards(average, trainer.model, 1 / (1 + 0.1 * step))
            nll, kl = effort.world.share(measure(average, self.held_out, WINDOW - STRIDE))
            if nll < best_nll:
                best, best_nll, best_kl, best_step = copy.deepcopy(average), nll, kl, step
            advance(stretch, f"validation NLL {nll:.3f}")
        advance(effort.max_steps - step, f"best after {best_step} steps")
        best = best.cpu().requires_grad_(False)
        change, _ = Correction(best, self.units, 1.0, 0.0).forecast(self.grid, self.blend, self.origins)
        mae, linear_mae = effort.world.share((self._mae(change), self._mae(0.0)))
        kl = min(kl, best_kl)  # An early checkpoint still holds some of the noise of its initial weights.
        return best, Trial(beta, best_step, mae, linear_mae, kl, self._fixed_nll() - best_nll, kl < COLLAPSED_KL)

    def trusted(self, network: CausalIB) -> Correction:
        """Weigh the network's change and its spread by how surely they help across the validation rows."""
        if len(self.origins) < 3 * max(self.grid.layout.horizon, _BLOCKS):  # Too few independent forecasts to tell.
            return Correction(network, self.units, 0.0, 0.0)
        change, width = Correction(network, self.units, 1.0, 1.0).forecast(self.grid, self.blend, self.origins)
        weight = float(min(np.linspace(0, 1, 11), key=lambda weight: float(log_error(self.errors - weight * change))))
        weight *= _trust(np.abs(self.errors) - np.abs(self.errors - weight * change))
        sizes = np.abs(self.errors - weight * change) / self.grid.volatility[self.origins, None]
        power = min((0.5, 1.0), key=lambda power: np.nanmean(_laplace_nll(sizes, width**power)))
        power *= _trust(_laplace_nll(sizes, 1.0) - _laplace_nll(sizes, width**power))
        return Correction(network, self.units, weight, power)

    def _mae(self, change: Floats | float) -> float:
        return float(np.nanmean(np.abs(self.errors - change))) * self.grid.layout.scales[0]

    def _errors(self, origins: Ints, leads: Ints) -> Floats:
        return self.grid.future(origins, leads) - self.blend.forecast(self.grid, origins, leads)

    def _fixed_nll(self) -> float:
        """The validation NLL of predicting no error, with the spread that the training errors had."""
        targets = self.held_out.y[:, WINDOW - STRIDE :]
        return float((0.5 * (targets.square() + math.log(2 * math.pi))).nansum(-1).mean())


def _move_towards(average: CausalIB, model: CausalIB, share: float) -> None:
    for mean, latest in zip(average.parameters(), model.parameters(), strict=True):
        mean.detach().lerp_(latest.detach(), share)


def _trust(gains: Floats) -> float:
    """From 0, unless the gains (origins, leads) are two standard errors above zero, to 1 where they are certain."""
    blocks = np.array([np.nansum(block) for block in np.array_split(gains, _BLOCKS)])
    mean, error = float(blocks.mean()), float(blocks.std(ddof=1)) / math.sqrt(_BLOCKS)
    return 1 - (error / mean) ** 2 if mean > 2 * error else 0.0


def _laplace_nll(sizes: Floats, widths: Floats | float) -> Floats:
    """How badly `widths`, rescaled for each lead, foretell the size of each error."""
    scales = widths * (mean_size(sizes / widths) + 1e-12)
    return np.log(scales) + sizes / scales
