"""The losses of one cell, as functions of its residual. Their twins for the kernels are in csrc/core/loss.h."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

import torch
from torch import Tensor

from thesis_ext._ops.decode import LossKind


class CellLoss(ABC):
    kind: ClassVar[LossKind]

    @property
    def parameter(self) -> float:
        """The kernels' `delta`."""
        return 0.0

    @abstractmethod
    def value(self, residual: Tensor) -> Tensor: ...

    @abstractmethod
    def slope(self, residual: Tensor) -> Tensor: ...

    @abstractmethod
    def curvature(self, residual: Tensor) -> Tensor: ...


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

    @property
    def parameter(self) -> float:
        return float(self.delta)

    def value(self, residual: Tensor) -> Tensor:
        inner = residual.clamp(-self.delta, self.delta)
        return inner * (2 * residual - inner)

    def slope(self, residual: Tensor) -> Tensor:
        return 2 * residual.clamp(-self.delta, self.delta)

    def curvature(self, residual: Tensor) -> Tensor:
        return 2 * (residual.abs() <= self.delta).to(residual.dtype)


Loss = CellLoss | Callable[[Tensor, Tensor], Tensor]
NAMED: dict[str, CellLoss] = {"l2": L2(), "l1": L1()}


def resolve_loss(loss: object) -> Loss:
    if isinstance(loss, str) and loss.lower() in NAMED:
        return NAMED[loss.lower()]
    if isinstance(loss, CellLoss) or (callable(loss) and not isinstance(loss, type)):
        return loss
    raise ValueError(f"expected loss to be 'l2', 'l1', Huber(delta) or a function of (prediction, x), got {loss!r}")
