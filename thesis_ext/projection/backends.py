"""The two ways of evaluating a problem: in the fused kernels, or through autograd."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from thesis_ext._ops import decode as kernels
from thesis_ext._ops.decode import Observations, Prior
from thesis_ext._ops.descent import Descent, Method
from thesis_ext._ops.program import Packed, count_products, pack, quantize
from thesis_ext.projection.decoder import Probe
from thesis_ext.projection.losses import CellLoss
from thesis_ext.projection.problem import Batch, Problem
from thesis_ext.projection.tracing import ContextReader, Lowered

WORKING_BYTES = 32 * 2**20
GPU_MEMORY = 32  # A GPU's allowance of working memory, in multiples of the CPU's.
_GPU_CHUNK_FLOPS = 8e12  # A fraction of a second: on a GPU, Ctrl-C is noticed only between chunks.
_GPU_FULL = 4800  # Jobs enough to fill a large GPU.
_USUAL_EVALUATIONS = 30


class Fit(NamedTuple):
    points: Tensor  # (rows, outputs)
    distance: Tensor
    objective: Tensor


class Evaluator(Protocol):
    """A backend, applied to one problem and one batch."""

    def fit(self, latents: Tensor) -> Fit:
        """How well one latent for each row fits."""

    def run(self, descent: Descent, until: int, approximately: bool = False) -> None:
        """Advance every job until it stops, or pauses at `until` evaluations."""


class Backend(Protocol):
    def on(self, problem: Problem, batch: Batch) -> Evaluator: ...

    def predict(self, problem: Problem, latents: Tensor, batch: Batch | None = None) -> Tensor:
        """The flat predictions A f(latents). Without a batch there is no context, and only the problem's operator."""

    def chunk_jobs(self, method: Method, cells: int) -> int:
        """How many jobs to run at a time."""


@dataclass(frozen=True)
class Fused:
    model: Packed  # The decoder and then the problem's operator.
    decoder: Packed | None  # The decoder alone, if there is such an operator.
    contexts: ContextReader | None
    products: int  # The multiply-adds of the model's forward pass.
    sites: int  # The most that any of its values has.

    @classmethod
    def of(cls, lowered: Lowered) -> "Fused":
        model = lowered.model
        decoder = None if lowered.operator is None else pack(lowered.decoder, backward=False)
        return cls(pack(model), decoder, lowered.contexts, count_products(model), max(op.sites for op in model))

    @cached_property
    def approximation(self) -> Packed | None:
        """Of the model. Its search is faster, and accurate to about three digits."""
        return quantize(self.model)

    def on(self, problem: Problem, batch: Batch) -> Evaluator:
        return _FusedEvaluator(self, self.observe(problem, batch), Prior(batch.prior, batch.prior_mean))

    def observe(self, problem: Problem, batch: Batch) -> Observations:
        loss, context = cast(CellLoss, problem.loss), self.read(problem, batch.context)
        return Observations(batch.targets, batch.weight, loss.kind, loss.parameter, batch.operator, context)

    def read(self, problem: Problem, context: Sequence[Tensor]) -> Tensor | None:
        """What the program reads of each row's context."""
        if self.contexts is None:
            return None
        allowance = WORKING_BYTES * (GPU_MEMORY if self.model.on_gpu else 1)
        passes = _passes(len(context[0]), max(2, allowance // (4 * self.model.record_size)))
        return _joined([self.contexts(problem.decoder, [tensor[rows] for tensor in context]) for rows in passes])

    def predict(self, problem: Problem, latents: Tensor, batch: Batch | None = None) -> Tensor:
        outputs = kernels.decode(self.model, latents, None if batch is None else self.read(problem, batch.context))
        return outputs if batch is None or batch.operator is None else problem.measure(outputs, batch.operator)

    def chunk_jobs(self, method: Method, cells: int) -> int:
        job_bytes = 4 * (method.state_size + 4 * cells + self.model.context_size)
        if not self.model.on_gpu:
            # Fewer than a dozen rows a thread would spend their time waiting for the weights.
            return max(max(2, 12 // self.sites) * torch.get_num_threads(), WORKING_BYTES // job_bytes)
        evaluations = (
            method.max_evaluations if method.name == "adam" else min(method.max_evaluations, _USUAL_EVALUATIONS)
        )
        by_time = int(_GPU_CHUNK_FLOPS / (evaluations * (4 * self.products + 10_000)))
        return max(-(-_GPU_FULL // self.sites), min(by_time, WORKING_BYTES * GPU_MEMORY // job_bytes))


class _FusedEvaluator(NamedTuple):
    fused: Fused
    observed: Observations
    prior: Prior

    def fit(self, latents: Tensor) -> Fit:
        points, distance, objective = kernels.measure(self.fused.model, latents, self.observed, self.prior)
        if self.fused.decoder is not None:
            points = kernels.decode(self.fused.decoder, latents, self.observed.context)
        return Fit(points, distance, objective)

    def run(self, descent: Descent, until: int, approximately: bool = False) -> None:
        descent.search((approximately and self.fused.approximation) or self.fused.model, self.observed, until)


class Autograd(NamedTuple):
    rows_per_pass: int

    def on(self, problem: Problem, batch: Batch) -> Evaluator:
        return _AutogradEvaluator(problem, batch, self.rows_per_pass)

    def predict(self, problem: Problem, latents: Tensor, batch: Batch | None = None) -> Tensor:
        parts = []
        for rows in _passes(len(latents), self.rows_per_pass):
            some = latents[rows]
            parts.append(
                problem.measure(problem.decode(some)) if batch is None else problem.predict(some, batch.select(rows))
            )
        return _joined(parts).reshape(len(latents), -1)

    def chunk_jobs(self, method: Method, cells: int) -> int:
        return max(self.rows_per_pass, WORKING_BYTES // (8 * (2 * cells + method.state_size)))


class _AutogradEvaluator(NamedTuple):
    """The solver's states are on the CPU if no kernel can run where the decoder does."""

    problem: Problem
    batch: Batch
    rows_per_pass: int

    def fit(self, latents: Tensor) -> Fit:
        latents, problem, parts = latents.to(self.batch.targets.device), self.problem, []
        for rows in _passes(len(latents), self.rows_per_pass):
            some, own = latents[rows], self.batch.select(rows)
            points = problem.decode(some, own.context)
            predictions = problem.measure(points, own.operator)
            objective = problem.misfit(predictions, own) + own.penalty(some)
            parts.append((points.reshape(len(some), -1), own.residuals(predictions).norm(dim=1), objective))
        return Fit(*map(_joined, zip(*parts, strict=True)))

    def run(self, descent: Descent, until: int, approximately: bool = False) -> None:
        batch = self.batch._replace(prior=None, prior_mean=None, init=None)  # The solver has these.
        device, place = batch.targets.device, descent.states.device
        # A job that stops gives its place in the next pass to one that has not begun.
        while len(jobs := descent.running(until)[: self.rows_per_pass]):
            everyone = descent.starts == 1 and len(jobs) == descent.rows
            chosen = batch if everyone else batch.select((jobs // descent.starts).to(device))
            # Gathering a matrix for each row costs as much as evaluating it, so a few jobs may idle first.
            idle = 0 if chosen.operator is None else len(jobs) // 4
            for _ in range(min(until, _steps_between_syncs(descent.method))):
                values, sensitivities, gradients = _evaluate(self.problem, descent.trials(jobs).to(device), chosen)
                stopped = descent.step(jobs, values.to(place), sensitivities.to(place), gradients.to(place), until)
                if stopped is not None and stopped > idle:
                    break


def _passes(rows: int, size: int) -> list[slice]:
    return [slice(first, first + size) for first in range(0, rows, size)]


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """A line search needs more digits than half precision has."""
    active = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if active else nullcontext()


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _evaluate(problem: Problem, latents: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """The misfit, its sensitivity to rounding (see csrc/core/solver.h) and its gradient."""
    with torch.enable_grad():
        predictions = problem.predict(latents.requires_grad_(), batch)
    values, slopes = problem.slopes(predictions, batch)
    (gradients,) = torch.autograd.grad(predictions, latents, slopes.reshape(predictions.shape), materialize_grads=True)
    return values, (slopes * predictions.reshape(slopes.shape)).abs_().nansum(1), gradients.contiguous()


def _steps_between_syncs(method: Method) -> int:
    """Looking at which jobs still run makes the host wait for a GPU. Meanwhile, stopped jobs ignore further steps."""
    if not method.on_gpu:
        return method.max_evaluations
    if method.name != "adam":
        return min(4, method.max_evaluations)
    # All of Adam's jobs stop together, so the passes are as few as divide its evaluations into runs of at most 256.
    return -(-method.max_evaluations // -(-method.max_evaluations // 256))


def count_rows_per_pass(problem: Problem, probe: Probe) -> int:
    """How many rows' autograd graphs fit the working memory, judging by what the probe's own graph holds."""
    sizes = []

    def count(tensor: Tensor) -> Tensor:
        # Weights are saved too, and do not grow with the batch.
        sizes.append(tensor.numel() * tensor.element_size() if tensor.requires_grad or tensor.shape[:1] == (2,) else 0)
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        predictions = probe._replace(latents=probe.latents.detach().requires_grad_()).predict(problem)
    if not predictions.requires_grad:
        raise ValueError("expected the decoder's output to be differentiable in its input, but it has no gradient")
    row_bytes = (sum(sizes) + 3 * predictions.nbytes) // 2
    return max(1, WORKING_BYTES * (1 if predictions.is_cpu else GPU_MEMORY) // row_bytes)
