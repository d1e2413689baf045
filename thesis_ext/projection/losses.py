"""The losses that the kernels can run, each a function of one cell. csrc/core/loss.h has the same in C++."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, ClassVar

import torch
from torch import Tensor

from thesis_ext._ops.decode import LossKind


class CellLoss(ABC):
    """Each subclass is a frozen dataclass with at most one field. docs/contributing.md says how to add one."""

    kind: ClassVar[LossKind]
    domain: ClassVar[tuple[float, float] | None] = None  # Of the predictions and the targets, if it is limited.
    dispersion: ClassVar[float] = 0.0  # What noise costs a cell, if a likelihood says so. It sets the default prior.

    @property
    def parameter(self) -> float:
        """The field, for the kernels; 0 if there is none."""
        (parameter,) = vars(self).values() or (0.0,)
        return float(parameter)

    @abstractmethod
    def value(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The loss of each cell. It is never negative, and is zero where the prediction equals the target."""

    @abstractmethod
    def slope(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The first derivative in the prediction."""

    @abstractmethod
    def curvature(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The second derivative."""


@dataclass(frozen=True)
class L2(CellLoss):
    kind = LossKind.L2

    def value(self, prediction: Tensor, target: Tensor) -> Tensor:
        return (prediction - target).square()

    def slope(self, prediction: Tensor, target: Tensor) -> Tensor:
        return 2 * (prediction - target)

    def curvature(self, prediction: Tensor, target: Tensor) -> Tensor:
        return torch.full_like(prediction, 2)


@dataclass(frozen=True)
class L1(CellLoss):
    kind = LossKind.L1

    def value(self, prediction: Tensor, target: Tensor) -> Tensor:
        return (prediction - target).abs()

    def slope(self, prediction: Tensor, target: Tensor) -> Tensor:
        return (prediction - target).sign()

    def curvature(self, prediction: Tensor, target: Tensor) -> Tensor:
        return torch.zeros_like(prediction)


@dataclass(frozen=True)
class Huber(CellLoss):
    """r² for residuals up to `delta`, and delta·(2|r| − delta) beyond: outliers pull no harder than one of `delta`.

    This is twice `torch.nn.HuberLoss`, so that it agrees with "l2" on small residuals.
    """

    delta: float = 1.0
    kind = LossKind.HUBER

    def __post_init__(self) -> None:
        if isinstance(self.delta, bool) or not isinstance(self.delta, Real) or not 0 < self.delta < math.inf:
            raise ValueError(f"expected Huber's delta to be a finite number above 0, got {self.delta!r}")

    def value(self, prediction: Tensor, target: Tensor) -> Tensor:
        residual = prediction - target
        clamped = residual.clamp(-self.delta, self.delta)
        return clamped * (2 * residual - clamped)

    def slope(self, prediction: Tensor, target: Tensor) -> Tensor:
        return 2 * (prediction - target).clamp(-self.delta, self.delta)

    def curvature(self, prediction: Tensor, target: Tensor) -> Tensor:
        return 2 * ((prediction - target).abs() <= self.delta).to(prediction.dtype)


class _Deviance:
    """Half the Poisson deviance of a `count` from its `mean`, both shifted a little to keep their logarithms finite.

    Written in their ratio, its rounding errors cancel near a perfect fit. An operator's rounding may take the mean
    below zero, where the deviance goes on with a slope of −1.
    """

    def __init__(self, mean: Tensor, count: Tensor, shift: float = 1e-12) -> None:
        self.mean, self.count, self.rate = mean, count + shift, mean.clamp(min=0) + shift
        self.ratio = self.count / self.rate

    @classmethod
    def of_zeros(cls, probability: Tensor, target: Tensor) -> "_Deviance":
        """The shift is larger, since a sigmoid rounds to 1."""
        return cls(1 - probability, 1 - target, torch.finfo(probability.dtype).eps)

    def value(self) -> Tensor:
        return self.count * self.ratio.log() - self.rate * (self.ratio - 1) + self.mean.neg().relu()

    def slope(self) -> Tensor:
        return (1 - self.ratio).masked_fill(self.mean < 0, -1)

    def curvature(self) -> Tensor:
        return (self.ratio / self.rate).masked_fill(self.mean < 0, 0)


@dataclass(frozen=True)
class Poisson(CellLoss):
    """The negative log-likelihood of a count, less its least value."""

    kind, domain, dispersion = LossKind.POISSON, (0, math.inf), 0.5

    def value(self, prediction: Tensor, target: Tensor) -> Tensor:
        return _Deviance(prediction, target).value()

    def slope(self, prediction: Tensor, target: Tensor) -> Tensor:
        return _Deviance(prediction, target).slope()

    def curvature(self, prediction: Tensor, target: Tensor) -> Tensor:
        return _Deviance(prediction, target).curvature()


@dataclass(frozen=True)
class Bce(CellLoss):
    """The binary cross-entropy less the target's entropy, which is the sum of the ones' and the zeros' deviances."""

    kind, domain, dispersion = LossKind.BCE, (0, 1), 0.5

    def value(self, prediction: Tensor, target: Tensor) -> Tensor:
        return _Deviance(prediction, target).value() + _Deviance.of_zeros(prediction, target).value()

    def slope(self, prediction: Tensor, target: Tensor) -> Tensor:
        return _Deviance(prediction, target).slope() - _Deviance.of_zeros(prediction, target).slope()

    def curvature(self, prediction: Tensor, target: Tensor) -> Tensor:
        return _Deviance(prediction, target).curvature() + _Deviance.of_zeros(prediction, target).curvature()


Loss = CellLoss | Callable[[Tensor, Tensor], Tensor]
_NAMED: dict[str, CellLoss] = {"l2": L2(), "l1": L1(), "bce": Bce(), "poisson": Poisson()}
_CLASSES: dict[LossKind, Any] = {loss.kind: loss for loss in CellLoss.__subclasses__()}


def make_loss(kind: LossKind, parameter: float) -> CellLoss:
    """The loss that has this `kind` and `parameter`."""
    loss = _CLASSES[kind]
    return loss(parameter) if fields(loss) else loss()


def resolve_loss(loss: object) -> Loss:
    """What the layer's `loss` option stands for."""
    if isinstance(loss, str) and loss.lower() in _NAMED:
        return _NAMED[loss.lower()]
    if isinstance(loss, CellLoss) and type(loss) not in _CLASSES.values():
        raise TypeError(
            f"expected one of the package's own losses, got the subclass {type(loss).__name__}, whose methods the "
            "kernels would not run; pass a function of (prediction, x) instead"
        )
    if isinstance(loss, CellLoss) or (callable(loss) and not isinstance(loss, type)):
        return loss
    named = ", ".join(map(repr, _NAMED))
    raise ValueError(f"expected loss to be {named}, Huber(delta) or a function of (prediction, x), got {loss!r}")
