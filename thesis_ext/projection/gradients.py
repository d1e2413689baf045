"""Joining a solution to autograd. The mathematics is in implicit.py.

A source is a tensor that the user's functions read and that requires a gradient, such as a weight of the decoder.
"""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from thesis_ext._ops import cudnn
from thesis_ext.projection.backends import without_autocast
from thesis_ext.projection.decoder import Inspection, agree, inspect_again, rebind
from thesis_ext.projection.finishing import Answers, Minima, finish
from thesis_ext.projection.hessian import DIRECT_LIMIT
from thesis_ext.projection.implicit import Block, Upstream, add, check_twice_differentiable, is_stationary, pull_back
from thesis_ext.projection.losses import L1
from thesis_ext.projection.plan import Planner
from thesis_ext.projection.problem import Batch, Problem
from thesis_ext.projection.request import Request
from thesis_ext.projection.solve import Solution, has_failed


class _Record(NamedTuple):
    """What the backward pass needs, other than the batch's tensors."""

    planner: Planner
    request: Request
    inspection: Inspection
    is_source: list[bool]  # For each of the inspection's tensors, whether it gets a gradient.
    layout: Batch  # Without its tensors.
    identity: bool  # Whether the gradient of `points` goes straight to x.


def attach_gradients(
    solution: Solution, planner: Planner, request: Request, inspection: Inspection, batch: Batch, identity: bool
) -> Solution:
    """Make the solution differentiable in the batch's tensors, and in all that the user's functions read."""
    is_source, tensors = [tensor.requires_grad for tensor in inspection.tensors], batch._replace(init=None).tensors()
    if not any(is_source) and not any(tensor is not None and tensor.requires_grad for tensor in tensors):
        return solution
    if batch.weight is not None and planner.is_sync_free(request.own_operator):  # Unobserved cells may have any weight.
        tensors = batch._replace(init=None, weight=batch.weight.where(~batch.targets.isnan(), 0)).tensors()
    # Autograd cannot save tensors that were made in inference mode.
    tensors = [tensor.clone() if tensor is not None and tensor.is_inference() else tensor for tensor in tensors]
    sources = [tensor for tensor in inspection.tensors if tensor.requires_grad]
    record = _Record(planner, request, inspection, is_source, batch.with_tensors([None] * len(tensors)), identity)
    return Solution._make([*_Differentiate.apply(record, solution, *tensors, *sources), *solution[4:]])


class _Differentiate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, record: _Record, solution: Solution, *inputs: Tensor | None) -> Any:
        ctx.record = record
        ctx.set_materialize_grads(False)
        # The snapshot has the weights' values. They are saved so that autograd objects, as usual, if they change.
        kept = solution.points, solution.latents, solution.objective, solution.status
        ctx.save_for_backward(*(tensor.clone() for tensor in kept), *inputs)
        return tuple(tensor.detach() for tensor in solution[:4])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        points, latents, objective, status, *inputs = ctx.saved_tensors
        count = len(ctx.record.layout.tensors())
        batch, wanted = ctx.record.layout.with_tensors(inputs[:count]).map(Tensor.detach), ctx.needs_input_grad[2:]
        # Attention's fused kernels have no second derivative.
        with (
            torch.no_grad(),
            without_autocast(latents.device),
            cudnn.exact(latents.device),
            sdpa_kernel(SDPBackend.MATH),
        ):
            answers = Answers(latents, objective, status)
            gradients = _backward(ctx.record, batch, wanted[:count], answers, points, Upstream(*upstream))
        if torch.is_grad_enabled():  # create_graph=True
            zero = _NoSecondDerivative.apply(*(tensor for tensor in (*inputs, *upstream) if tensor is not None))
            gradients = [None if gradient is None else gradient + zero for gradient in gradients]
        return None, None, *gradients


class _NoSecondDerivative(torch.autograd.Function):
    """A zero that raises when it is differentiated, where a gradient with no graph would pass for a constant."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        return inputs[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        raise RuntimeError("ManifoldProjection has no second derivatives: its gradient cannot be differentiated")


class _Totals:
    """The gradients for the batch's tensors and for the sources, summed over blocks of rows."""

    def __init__(self, batch: Batch, wanted: Sequence[bool], sources: int) -> None:
        self.batch = batch
        pairs = zip(batch.tensors(), wanted, strict=True)
        self.for_batch = [torch.zeros_like(tensor) if tensor is not None and want else None for tensor, want in pairs]
        self.for_sources: list[Tensor | None] = [None] * sources

    def select(self, rows: Tensor) -> tuple[Batch, list[Tensor]]:
        """These rows, and those of their tensors that need a gradient, as leaves."""
        pairs = zip(self.batch.select(rows).tensors(), self.for_batch, strict=True)
        tensors = [t if t is None or total is None else t.detach().requires_grad_() for t, total in pairs]
        return self.batch.with_tensors(tensors), [t for t in tensors if t is not None and t.requires_grad]

    def add(self, rows: Tensor, gradients: Sequence[Tensor | None], owners: Sequence[int]) -> None:
        """`gradients` are for the leaves from `select`, and then one for the source at each of `owners`."""
        totals = [total for total in self.for_batch if total is not None]
        for total, gradient in zip(totals, gradients, strict=False):
            if gradient is not None and self.batch.is_shared(total):
                total += gradient
            elif gradient is not None:
                total[rows] += gradient
        for owner, gradient in zip(owners, gradients[len(totals) :], strict=True):
            self.for_sources[owner] = add(self.for_sources[owner], gradient)


def _backward(
    record: _Record, batch: Batch, wanted: Sequence[bool], answers: Answers, points: Tensor, upstream: Upstream
) -> list[Tensor | None]:
    """The gradients for the batch's tensors, and then for the sources."""
    planner, totals = record.planner, _Totals(batch, wanted, sum(record.is_source))
    rows = (~has_failed(answers.status)).nonzero()[:, 0]  # Failed rows are left out, so their NaN reaches nothing.
    if record.identity and upstream.points is not None:
        if totals.for_batch[0] is not None:
            totals.for_batch[0][rows] = upstream.points.masked_fill(batch.targets.isnan(), 0)[rows]
        upstream = upstream._replace(points=None)
    if not len(rows) or all(gradient is None for gradient in upstream):
        return [*totals.for_batch, *totals.for_sources]

    problem, leaves, owners = _problem_as_it_was(record)
    implicit, everywhere = not is_stationary(problem, batch, points, upstream), torch.ones_like(rows, dtype=torch.bool)
    groups: Iterable[Minima] = [Minima(rows, problem, 1.0, answers.latents[rows], everywhere)]
    if implicit or problem.loss == L1():
        groups = finish(planner, record.request, problem, batch, rows, answers)
    if implicit and not record.inspection.fingerprint:
        check_twice_differentiable(problem, record.inspection.probe)

    layers = None if record.request.own_operator else planner.layers
    size, unreliable = _block_rows(planner, batch, layers is not None), 0
    check_inputs = not (planner.frozen or record.inspection.fingerprint)  # Other code may read tensors unseen.
    for minima in groups:
        for block in (slice(first, first + size) for first in range(0, len(minima.rows), size)):
            chosen = minima.rows[block]
            part, inputs = totals.select(chosen)
            solved = Block(minima.problem, minima.loss_scale, layers, part, minima.latents[block], planner.space.bounds)
            arriving = Upstream(*(None if gradient is None else gradient[chosen] for gradient in upstream))
            found, solvable = pull_back(solved, arriving, inputs + leaves, implicit, check_inputs)
            _check_counted_once(leaves, found[len(inputs) :], len(totals.for_sources))
            totals.add(chosen, found, owners)
            unreliable += int((~(minima.was_minimum[block] & solvable)).sum()) if implicit else 0
    if unreliable:
        warnings.warn(
            f"{unreliable:,} of {len(rows):,} projected points are not at a minimum with a usable Hessian. Each got "
            "the implicit gradient at the best latent that the solver reaches from it, or none if its Hessian is "
            "unusable. Give the solver more evaluations, or add a prior.",
            RuntimeWarning,
            stacklevel=1,
        )
    return [*totals.for_batch, *totals.for_sources]


def _problem_as_it_was(record: _Record) -> tuple[Problem, list[Tensor], list[int]]:
    """The problem on the snapshot, the tensors to differentiate it by, and the source that each one stands for."""
    planner, inspection = record.planner, record.inspection
    if planner.frozen:
        return inspection.problem, [], []
    pairs = zip(planner.snapshot.tensors, record.is_source, strict=True)
    copies = [tensor.detach().requires_grad_(is_source) for tensor, is_source in pairs]
    leaves = [copy for copy in copies if copy.requires_grad]
    owners = list(range(len(leaves)))
    if inspection.fingerprint:
        return rebind(inspection, copies), leaves, owners
    # A closure's variables may have been bound to other tensors since, as in a loop.
    now = inspect_again(inspection)
    alike = now.signature == inspection.signature and [t.shape for t in now.tensors] == [t.shape for t in copies]
    problem = rebind(now, copies) if alike else None
    if problem is None or not agree(now.probe.predict(problem), inspection.predictions, rounding=1e-5):
        raise RuntimeError("the decoder, operator or loss has changed between the projection and its backward pass")
    # TorchScript and custom autograd functions reach the original, whatever was put in its place.
    for owner, original in enumerate(t for t, source in zip(now.tensors, record.is_source, strict=True) if source):
        if original.requires_grad:
            leaves.append(original)
            owners.append(owner)
    return problem, leaves, owners


def _check_counted_once(leaves: list[Tensor], gradients: Sequence[Tensor | None], copies: int) -> None:
    """The gradient for an original that was computed from another original would also reach that one."""
    reached = [leaf for leaf, gradient in zip(leaves[copies:], gradients[copies:], strict=True) if gradient is not None]
    if len(reached) > 1 and not all(tensor.is_leaf for tensor in reached):
        raise RuntimeError(
            "a custom autograd function in the decoder reads a computed tensor through a closure, whose gradient "
            "cannot be told from that of its inputs; make it an attribute of a module, or compute it inside the decoder"
        )


def _block_rows(planner: Planner, batch: Batch, has_layers: bool) -> int:
    """As many rows as fit in memory with their graphs, which are three times the solver's, and their Jacobians."""
    if len(batch.targets) <= 2:
        return 2
    dim = min(planner.space.dim, DIRECT_LIMIT)
    cells = dim * max(dim, 0 if has_layers else batch.targets.shape[1])
    return max(1, min(planner.autograd.rows_per_pass // 3, 2**21 // cells))
