"""What is minimised: for each row, Σ weight·loss(A f(t, context), x) + Σ prior·(t − prior_mean)²."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thesis_ext.projection.losses import CellLoss, Loss

# The prediction that a user's loss sees in an unobserved cell, where x is 0: as good as zero, but it has a logarithm.
HIDDEN = 1e-12


class Batch(NamedTuple):
    """Flat rows, in the decoder's dtype. The optional tensors may have a single row, which then serves for all."""

    targets: Tensor  # (rows, cells), NaN where not observed.
    shape: tuple[int, ...] = (-1,)  # Of one target, as the user's loss sees it.
    complete: bool = False  # Promises that every target is finite.
    weight: Tensor | None = None  # (rows, cells), finite unless the call is sync-free (see `Planner`).
    operator: Tensor | None = None  # (rows, cells, outputs)
    prior: Tensor | None = None  # (rows, dim)
    prior_mean: Tensor | None = None  # (rows, dim)
    init: Tensor | None = None  # (rows, starts, dim)
    context: tuple[Tensor, ...] = ()  # Each has one row for each target.

    def tensors(self) -> list[Tensor | None]:
        return [self.targets, self.weight, self.operator, self.prior, self.prior_mean, self.init, *self.context]

    def with_tensors(self, tensors: list[Any]) -> "Batch":
        targets, weight, operator, prior, prior_mean, init, *context = tensors
        return Batch(targets, self.shape, self.complete, weight, operator, prior, prior_mean, init, tuple(context))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return self.with_tensors([None if tensor is None else function(tensor) for tensor in self.tensors()])

    def is_shared(self, tensor: Tensor) -> bool:
        """Whether one of the batch's tensors serves for all rows."""
        return tensor.shape[0] != self.targets.shape[0]

    def select(self, rows: Tensor | slice) -> "Batch":
        def of_rows(tensor: Tensor) -> Tensor:
            if self.is_shared(tensor):
                return tensor
            return tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows)

        return self.map(of_rows)

    def residuals(self, predictions: Tensor) -> Tensor:
        """predictions − targets, and zero (with a zero gradient) where a target is not observed."""
        difference = predictions.reshape(self.targets.shape) - self.targets
        return difference if self.complete else difference.masked_fill(self.targets.isnan(), 0)

    def compared(self, predictions: Tensor) -> tuple[Tensor, Tensor]:
        """The flat predictions and the targets. Both are zero, which is a perfect fit, where one is not observed."""
        predictions = predictions.reshape(self.targets.shape)
        if self.complete:
            return predictions, self.targets
        hidden = self.targets.isnan()
        return predictions.masked_fill(hidden, 0), self.targets.masked_fill(hidden, 0)

    def weigh(self, cells: Tensor) -> Tensor:
        return cells if self.weight is None else cells * self.weight

    def observed(self) -> Tensor:
        """(rows, cells): where a target counts."""
        seen = ~self.targets.isnan()
        return seen if self.weight is None else seen & (self.weight > 0)

    def penalty(self, latents: Tensor) -> Tensor | float:
        if self.prior is None:
            return 0.0
        return (self.prior * (latents if self.prior_mean is None else latents - self.prior_mean).square()).sum(1)


class Problem(NamedTuple):
    """The user's functions. Latents are flat, (rows, dim); points and predictions keep the user's shapes."""

    decoder: Callable[..., Tensor]
    latent_shape: tuple[int, ...]
    operator: Tensor | Callable[[Tensor], Tensor] | None
    loss: Loss

    def map(self, function: Callable[[Any], Any]) -> "Problem":
        return Problem(function(self.decoder), self.latent_shape, function(self.operator), function(self.loss))

    def decode(self, latents: Tensor, context: tuple[Tensor, ...] = ()) -> Tensor:
        """The points f(t)."""
        if len(latents) != 1:
            # The copy lets a decoder change its input in place.
            return self.decoder(latents.reshape(-1, *self.latent_shape).clone(), *context)
        # The solver's last job runs alone, and a decoder that squeezes its input loses a batch of one.
        try:
            points = self.decoder(latents.reshape(1, *self.latent_shape).clone(), *context)
        except (RuntimeError, IndexError):
            points = None
        if points is not None and points.shape[:1] == (1,):
            return points
        return self.decode(latents.expand(2, -1), tuple(torch.cat([tensor, tensor]) for tensor in context))[:1]

    def measure(self, points: Tensor, matrices: Tensor | None = None) -> Tensor:
        """The predictions A f(t). `matrices` is a batch's own operator."""
        operator = self.operator if matrices is None else matrices
        if operator is None:
            return points
        if not isinstance(operator, Tensor):
            return operator(points)
        flat = points.reshape(len(points), -1)
        if operator.dim() == 3 and len(operator) > 1:
            return torch.bmm(flat[:, None], operator.mT)[:, 0]
        return flat @ operator.reshape(operator.shape[-2:]).T

    def predict(self, latents: Tensor, batch: Batch) -> Tensor:
        return self.measure(self.decode(latents, batch.context), batch.operator)

    def misfit(self, predictions: Tensor, batch: Batch) -> Tensor:
        """(rows,): the weighted loss over the observed cells."""
        if isinstance(self.loss, CellLoss):
            return batch.weigh(self.loss.value(*batch.compared(predictions))).sum(1)
        targets = batch.targets.reshape(predictions.shape)
        hidden = None if batch.complete else ~targets.isfinite()
        if hidden is not None:
            predictions, targets = predictions.masked_fill(hidden, HIDDEN), targets.masked_fill(hidden, 0)
        values = self.loss(predictions, targets)
        if isinstance(values, Tensor) and values.shape == targets.shape:
            cells = values if hidden is None else values.masked_fill(hidden, 0)
            return batch.weigh(cells.reshape(batch.targets.shape)).sum(1).to(targets.dtype)
        if not isinstance(values, Tensor) or values.shape[:1] != targets.shape[:1] or values.numel() != len(targets):
            raise ValueError(
                f"expected the loss to give one value for each row or for each cell, got {_describe(values, targets)}"
            )
        return (values.flatten() * _row_weights(batch)).to(targets.dtype)

    def slopes(self, predictions: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The misfit, and its gradient for the predictions, (rows, cells). Neither has a graph."""
        predictions = predictions.detach()
        if isinstance(self.loss, CellLoss):
            pair = batch.compared(predictions)
            return batch.weigh(self.loss.value(*pair)).sum(1), batch.weigh(self.loss.slope(*pair))
        with torch.enable_grad():
            values = self.misfit(predictions.requires_grad_(), batch)
            if not values.requires_grad:
                raise ValueError("expected the loss to be differentiable in the prediction, but it has no gradient")
            (slopes,) = torch.autograd.grad(values.sum(), predictions, materialize_grads=True)
        return values.detach(), slopes.reshape(batch.targets.shape)


def _row_weights(batch: Batch) -> Tensor | float:
    if batch.weight is None:
        return 1.0
    if bool((batch.weight != batch.weight[:, :1]).any()):
        raise ValueError(
            "expected a loss that gives one value for each cell, since the weights differ within a row; "
            "this one sums over the row"
        )
    return batch.weight.mean(1)


def _describe(values: object, targets: Tensor) -> str:
    if not isinstance(values, Tensor):
        return type(values).__name__
    if values.shape[:1] != targets.shape[:1]:
        return "a result without the batch's dimension; reduce over the cells only, or pass reduction='none'"
    return f"values of shape {tuple(values.shape[1:])} for each row of shape {tuple(targets.shape[1:])}"
