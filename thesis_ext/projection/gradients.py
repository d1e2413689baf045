"""Gradients of a projection, from its answer alone: no solver step is differentiated or stored.

At a minimum t of F = ½‖x − f(t)‖² + ½·prior·‖t‖², the gradient ∇F is zero. So a loss L(t, x, θ) has the total
derivative ∂L − wᵀ ∂∇F with H w = ∂L/∂t (the implicit function theorem), and F itself just ∂F (Danskin's theorem).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from thesis_ext.projection import hessian
from thesis_ext.projection.decoder_view import DecoderView, full_precision
from thesis_ext.projection.engines import residuals
from thesis_ext.projection.folding import dense_layers
from thesis_ext.projection.projector import Projector, observed_only
from thesis_ext.projection.result import Projection, Status


class Upstream(NamedTuple):
    """The gradients that arrive for a projection's results; None for a result that is not used."""

    points: Tensor | None
    latents: Tensor | None
    distance: Tensor | None
    objective: Tensor | None


@dataclass(frozen=True)
class _Problem:
    view: DecoderView
    parameters: Sequence[Tensor]
    bounds: Tensor | None
    prior: float
    identity: bool


def attach_gradients(
    result: Projection, projector: Projector, x: Tensor, mask: Tensor | None, identity: bool
) -> Projection:
    """Make a flat result differentiable in x and in the decoder's parameters."""
    view = projector.manifold.view
    parameters = [parameter for parameter in view.parameters if parameter.requires_grad]
    if not (x.requires_grad or parameters):
        return result
    problem = _Problem(view, parameters, projector.space.bounds, projector.settings.prior, identity)
    # Autograd cannot save tensors that were made in inference mode.
    inputs = [tensor.clone() if tensor is not None and tensor.is_inference() else tensor for tensor in (x, mask)]
    points, latents, distance, objective = _Differentiate.apply(problem, result, *inputs, *parameters)
    return result._replace(points=points, latents=latents, distance=distance, objective=objective)


class _Differentiate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, problem: _Problem, result: Projection, x: Tensor, mask: Any, *parameters: Tensor) -> Any:
        ctx.problem = problem
        ctx.set_materialize_grads(False)
        # The parameters are saved so that autograd objects if they change before the backward pass.
        ctx.save_for_backward(x, mask, result.latents.clone(), result.status < Status.INVALID_INPUT, *parameters)
        return tuple(tensor.detach() for tensor in result[:4])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        x, mask, latents, solved, *_ = ctx.saved_tensors
        problem: _Problem = ctx.problem
        for_x = x.new_zeros(x.shape) if ctx.needs_input_grad[2] else None
        for_parameters: list[Tensor | None] = [None] * len(problem.parameters)
        with full_precision(x.device):
            rows = solved.nonzero()[:, 0]  # Failed rows are left out, so their NaN reaches nothing.
            size = _block_rows(problem.view, latents[rows[0]]) if len(rows) > 8 else 8
            for block in rows.split(size) if len(rows) else ():
                targets = observed_only(x[block], None if mask is None else mask[block], latents.dtype)
                arriving = Upstream(*(None if grad is None else grad[block].to(latents.dtype) for grad in upstream))
                for_targets, *parts = _pull_back(problem, targets, latents[block], arriving, for_x is not None)
                if for_x is not None and for_targets is not None:
                    for_x[block] = for_targets.view(-1, *x.shape[1:]).to(x.dtype)
                for_parameters = list(map(_add, for_parameters, parts))
        return None, None, for_x, None, *for_parameters


def _block_rows(view: DecoderView, latent: Tensor) -> int:
    """As many rows as fit in memory with their graphs, which here are three times the solver's, and their Hessians."""
    dim = min(len(latent), hessian.DIRECT_LIMIT)
    return max(1, min(view.flat.rows_per_pass(latent) // 3, 2**21 // dim**2))


def _add(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b


def _pull_back(
    problem: _Problem, targets: Tensor, latents: Tensor, upstream: Upstream, wants_targets: bool
) -> list[Tensor | None]:
    """The gradients for the targets and then each parameter, from one block of solved rows."""
    passed_on = None
    if problem.identity and upstream.points is not None:
        passed_on, upstream = upstream.points.masked_fill(targets.isnan(), 0), upstream._replace(points=None)
    if all(grad is None for grad in upstream):
        return [passed_on, *[None] * len(problem.parameters)]

    # Distance alone is stationary at the answer only if there is no prior.
    moves = upstream.points is not None or upstream.latents is not None
    implicit = moves or (problem.prior > 0 and upstream.distance is not None)
    with torch.enable_grad():
        points = problem.view.flat(latents.requires_grad_(implicit))
    residual = residuals(points, targets)
    distance = residual.norm(dim=1, keepdim=True)
    by_distance = by_objective = None
    if upstream.distance is not None:
        by_distance = residual * (upstream.distance[:, None] / distance).where(distance > 0, 0)
    if upstream.objective is not None:
        by_objective = 2 * upstream.objective[:, None] * residual
    for_residual = _add(by_distance, by_objective)

    outputs, seeds = [], []
    if implicit:
        through_latents = _add(upstream.points, by_distance if problem.prior else None)
        with torch.enable_grad():
            slope = _vjp(points, latents, residual.requires_grad_(), create_graph=True)
        right = (
            upstream.latents
            if through_latents is None
            else _add(_vjp(points, latents, through_latents), upstream.latents)
        )
        assert right is not None
        adjoint = _solve(problem, targets, latents, points, residual, slope, right)
        # slope = Jᵀ residual depends on x and θ through the residual, and on θ through J.
        for_residual = _add(for_residual, -_vjp(slope, residual, adjoint).masked_fill(targets.isnan(), 0))
        outputs, seeds = [slope], [-adjoint]

    for_targets = _add(passed_on, -for_residual) if wants_targets and for_residual is not None else passed_on
    if not problem.parameters or not points.requires_grad:
        return [for_targets, *[None] * len(problem.parameters)]
    for_points = _add(for_residual, upstream.points)
    assert for_points is not None
    return [
        for_targets,
        *torch.autograd.grad([points, *outputs], problem.parameters, [for_points, *seeds], allow_unused=True),
    ]


def _vjp(output: Tensor, input: Tensor, seed: Tensor, create_graph: bool = False) -> Tensor:
    options = {"retain_graph": True, "create_graph": create_graph, "materialize_grads": True}
    return torch.autograd.grad(output, input, seed, **options)[0]


def _solve(
    problem: _Problem, targets: Tensor, latents: Tensor, points: Tensor, residual: Tensor, slope: Tensor, right: Tensor
) -> Tensor:
    """H⁺ right, with the coordinates that rest on a bound held fixed."""
    dim, trace = latents.shape[1], problem.view.trace
    free = torch.ones_like(latents, dtype=torch.bool)
    if problem.bounds is not None:
        free = (latents > problem.bounds[0]) & (latents < problem.bounds[1])

    def multiply(vector: Tensor) -> Tensor:
        bending, tangent = torch.autograd.grad(
            slope, [latents, residual], vector, retain_graph=True, materialize_grads=True
        )
        return bending + _vjp(points, latents, tangent.masked_fill(targets.isnan(), 0)) + problem.prior * vector

    if dim > hessian.DIRECT_LIMIT:
        return hessian.solve_iteratively(multiply, right, free)
    axes = torch.eye(dim, dtype=latents.dtype, device=latents.device)
    if trace is None:
        hessians = torch.stack([multiply(axis.expand_as(latents)) for axis in axes], dim=1)
    else:
        hessians = hessian.mlp_hessians(dense_layers(trace.operations), latents, targets) + problem.prior * axes
    return hessian.solve_directly(hessians, right, free)
