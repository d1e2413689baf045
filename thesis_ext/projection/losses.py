"""The losses that the kernels can run, as functions of one cell's residual. csrc/core/loss.h has the same in C++."""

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

    @property
    def parameter(self) -> float:
        """The field, for the kernels; 0 if there is none."""
        (parameter,) = vars(self).values() or (0.0,)
        return float(parameter)

    @abstractmethod
    def value(self, residual: Tensor) -> Tensor:
        """The loss of each cell. It is never negative, and is zero where the residual is."""

    @abstractmethod
    def slope(self, residual: Tensor) -> Tensor:
        """The first derivative."""

    @abstractmethod
    def curvature(self, residual: Tensor) -> Tensor:
        """The second derivative."""


@dataclass(frozen=True)
class L2(CellLoss):
    kind = LossKind.L2

    def value(self, residual: Tensor) -> Tensor:
        return residual * residual

    def slope(self, residual: Tensor) -> Tensor:
        return residual + residual

    def curvature(self, residual: Tensor) -> Tensor:
        return torch.full_like(residual, 2)


@dataclass(frozen=True)
class L1(CellLoss):
    kind = LossKind.L1

    def value(self, residual: Tensor) -> Tensor:
        return residual.abs()

    def slope(self, residual: Tensor) -> Tensor:
        return residual.sign()

    def curvature(self, residual: Tensor) -> Tensor:
        return torch.zeros_like(residual)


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

    def value(self, residual: Tensor) -> Tensor:
        clamped = residual.clamp(-self.delta, self.delta)
        return clamped * (2 * residual - clamped)

    def slope(self, residual: Tensor) -> Tensor:
        return 2 * residual.clamp(-self.delta, self.delta)

    def curvature(self, residual: Tensor) -> Tensor:
        return 2 * (residual.abs() <= self.delta).to(residual.dtype)


Loss = CellLoss | Callable[[Tensor, Tensor], Tensor]
_NAMED: dict[str, CellLoss] = {"l2": L2(), "l1": L1()}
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
    raise ValueError(f"expected loss to be 'l2', 'l1', Huber(delta) or a function of (prediction, x), got {loss!r}")
