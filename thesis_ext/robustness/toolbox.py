"""Auto-PGD and the Square attack, from the Adversarial Robustness Toolbox (ART).

ART's attacks serve as optimisers over offsets in units of epsilon. Its own `PyTorchClassifier` would move the model,
fill its `.grad`, and run the layer two to four times for each new input; the estimators here run it once.
They set private attributes of ART's estimators, which is why the package requires a 1.20 release.
"""

import math
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thesis_ext.robustness.ball import Ball, unit_rows

# Importing ART calls dictConfig, which would close the log files of the program that uses us.
with mock.patch("logging.config.dictConfig"):
    from art.attacks.evasion import AutoProjectedGradientDescent, SquareAttack
    from art.estimators import BaseEstimator, LossGradientsMixin, NeuralNetworkMixin
    from art.estimators.classification import ClassifierMixin

Array = NDArray[Any]
#: Maps row numbers and one input for each of them to the values to be lowered.
Objective = Callable[[Tensor, Tensor], Tensor]


def auto_pgd(objective: Objective, ball: Ball, done: Tensor, steps: int) -> Tensor:
    """Lower a differentiable objective from a random start, and return the best inputs.

    Rows are dropped as soon as they are marked in `done`, which the objective may change. Raises `ValueError` if NaN
    gradients left another row without a single direction to follow.
    """
    descent = _Descent(objective, ball, done)
    options = {"eps": 1.0, "eps_step": 2.0, "max_iter": steps, "nb_random_init": 1, "verbose": False}
    attack = AutoProjectedGradientDescent(descent, ball.norm, batch_size=len(done), **options)
    start = np.zeros(ball.centres.shape, np.float32)
    attack.generate(start, descent.predict(start).clip(min=0))
    if stuck := int((descent.had_nan & ~descent.had_direction & ~done).sum()):
        raise ValueError(
            f"the scores' gradient is NaN around {stuck:,} of the examples, so they could not be attacked; "
            "torch.autograd.detect_anomaly() finds the operation at fault"
        )
    return descent.best_inputs


def square(objective: Objective, ball: Ball, done: Tensor, shape: tuple[int, ...], queries: int) -> None:
    """Lower an objective by random search over square patches of inputs of `shape`, using only its values."""
    search = _Search(objective, ball, done, shape)
    # Larger patches than these can exceed ART's canvas.
    options = {"eps": 1.0, "p_init": 0.5, "max_iter": queries, "verbose": False}
    attack = SquareAttack(search, ball.norm, adv_criterion=lambda flags, rows: flags, loss=search.loss, **options)
    with np.errstate(divide="ignore", invalid="ignore"):
        attack.generate(np.zeros((len(done), *search.input_shape), np.float32), np.arange(len(done)))


class _Estimator(BaseEstimator):  # type: ignore[misc]
    def __init__(self, objective: Objective, ball: Ball, done: Tensor, shape: tuple[int, ...], **options: Any) -> None:
        super().__init__(model=None, preprocessing=None, **options)
        self.objective, self.ball, self.done, self.shape = objective, ball, done, shape
        self.values = torch.full_like(ball.centres[:, 0], math.inf)
        self.offsets = torch.full_like(ball.centres, math.nan)  # Where `values` were found.

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.shape

    def fit(self, x: Array, y: Array, **options: Any) -> None:
        raise TypeError("the model under attack cannot be trained")


class _Descent(_Estimator, LossGradientsMixin, ClassifierMixin):  # type: ignore[misc]
    def __init__(self, objective: Objective, ball: Ball, done: Tensor) -> None:
        below, above = (limit.float().numpy(force=True) for limit in ball.offset_limits())
        limits = below, above.clip(min=1e-6)  # ART refuses a cell that cannot move.
        super().__init__(objective, ball, done, ball.centres.shape[1:], clip_values=limits)
        self.nb_classes = 2
        self.gradients = torch.zeros_like(ball.centres)
        self.best_values, self.best_inputs = self.values.clone(), ball.centres.clone()
        # Whether each row has had a NaN in the gradient of a finite value, and whether it has had a direction.
        self.had_nan, self.had_direction = torch.zeros_like(done), torch.zeros_like(done)

    def predict(self, x: Array, **options: Any) -> Array:
        """Always the first class, so that ART keeps every row in its place."""
        return np.tile(np.array([1, -1], np.float32), (len(x), 1))

    def compute_loss(self, x: Array, y: Array, **options: Any) -> Array:
        """Zero for finished rows: ART stops when all are."""
        self._visit(x)
        return (-self.values).masked_fill(self.done, 0).numpy(force=True)

    def loss_gradient(self, x: Array, y: Array, **options: Any) -> Array:
        self._visit(x)
        return (-self.gradients).float().numpy(force=True)

    def _visit(self, x: Array) -> None:
        offsets = torch.from_numpy(x).to(self.offsets)
        rows = ((offsets != self.offsets).any(1) & ~self.done).nonzero()[:, 0]
        if not len(rows):
            return
        inputs = self.ball[rows].at(offsets[rows]).requires_grad_()
        with torch.enable_grad():
            values = self.objective(rows, inputs)
            (gradients,) = torch.autograd.grad(values.sum(), inputs)
        self.gradients[rows] = unit_rows(gradients)
        self.had_nan[rows] |= gradients.isnan().any(1) & values.isfinite()
        self.had_direction[rows] |= (self.gradients[rows] != 0).any(1)
        self.offsets[rows], self.values[rows] = offsets[rows], values.detach()
        better = self.values[rows] < self.best_values[rows]
        self.best_values[rows[better]], self.best_inputs[rows[better]] = (
            values.detach()[better],
            inputs.detach()[better],
        )


class _Search(_Estimator, NeuralNetworkMixin):  # type: ignore[misc]
    """ART draws on a square canvas, of which each input reads its own cells. Its labels are our row numbers."""

    def __init__(self, objective: Objective, ball: Ball, done: Tensor, shape: tuple[int, ...]) -> None:
        canvas, cells = _canvas(shape)
        super().__init__(objective, ball, done, canvas, clip_values=(-1.0, 1.0))
        self._channels_first = True
        self.cells = cells.numpy()

    def predict(self, x: Array, **options: Any) -> Array:
        return self.done.numpy(force=True).copy()

    def get_activations(self, *arguments: Any, **options: Any) -> Array:
        raise TypeError("a black-box attack cannot see activations")

    def loss(self, x: Array, row_numbers: Array) -> Array:
        """ART asks again about each row's best offsets before every proposal, so those are remembered."""
        asked = torch.from_numpy(row_numbers).to(self.done.device)
        offsets = torch.from_numpy(x.reshape(len(x), -1)[:, self.cells]).to(self.offsets).nan_to_num(0.0)
        values, fresh = self.values[asked], (offsets != self.offsets[asked]).any(1)
        if fresh.any():
            ball = self.ball[asked[fresh]]
            values[fresh] = self.objective(asked[fresh], ball.at(ball.farthest(offsets[fresh])))
            better = values < self.values[asked]
            self.values[asked[better]], self.offsets[asked[better]] = values[better], offsets[better]
        return values.numpy(force=True)


def _canvas(shape: tuple[int, ...]) -> tuple[tuple[int, int, int], Tensor]:
    """The shape of a canvas for inputs of `shape`, and the flat position on it of each of their cells.

    The last two axes are spread over the canvas, and a flat input is folded into a square. ART needs a side of ten,
    and cannot reach all of the last two rows and columns.
    """
    size = math.prod(shape)
    height, width = shape[-2:] if len(shape) > 1 else (math.isqrt(size - 1) + 1,) * 2
    channels, side = math.ceil(size / (height * width)), max(height, width, 8) + 2
    down, across = (((torch.arange(count) + 0.5) * (side - 2) / count).long() for count in (height, width))
    cells = torch.arange(channels * side * side).view(channels, side, side)[:, down[:, None], across]
    return (channels, side, side), cells.flatten()[:size]
