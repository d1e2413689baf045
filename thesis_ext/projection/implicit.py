"""Gradients of a projection, from its answer alone: no solver step is differentiated or stored.

At a minimum t of F = ½‖x − f(t)‖² + ½·prior·‖t‖², the gradient ∇F is zero. So a loss L(t, x, θ) has the total
derivative ∂L − wᵀ ∂∇F with H w = ∂L/∂t (the implicit function theorem), and F itself just ∂F (Danskin's theorem).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from thesis_ext.projection import hessian
from thesis_ext.projection.decoder_view import DecoderView
from thesis_ext.projection.engines import residuals
from thesis_ext.projection.folding import dense_layers


class Upstream(NamedTuple):
    """The gradients that arrive for a projection's results; None for a result that is not used."""

    points: Tensor | None
    latents: Tensor | None
    distance: Tensor | None
    objective: Tensor | None


@dataclass(frozen=True)
class Problem:
    view: DecoderView
    weights: Sequence[Tensor]  # The view's tensors that need a gradient.
    bounds: Tensor | None
    prior: float
    identity: bool  # Whether the gradient of `points` goes straight to x.

    def block_rows(self, latent: Tensor, outputs: int) -> int:
        """As many rows as fit in memory with their graphs, which are three times the solver's, and their Jacobians."""
        dim = min(len(latent), hessian.DIRECT_LIMIT)
        cells = dim * max(dim, 0 if self.view.trace else outputs)
        return max(1, min(self.view.flat.rows_per_pass(latent) // 3, 2**21 // cells))


def add(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b


def pull_back(problem: Problem, targets: Tensor, latents: Tensor, upstream: Upstream) -> list[Tensor | None]:
    """The gradients for the targets and then for each of the weights, from one block of solved rows."""
    passed_on, nothing = None, [None] * len(problem.weights)
    if problem.identity and upstream.points is not None:
        passed_on, upstream = upstream.points.masked_fill(targets.isnan(), 0), upstream._replace(points=None)
    if all(grad is None for grad in upstream):
        return [passed_on, *nothing]

    # Distance alone is stationary at the answer only if there is no prior.
    moves = upstream.points is not None or upstream.latents is not None
    implicit = moves or (problem.prior > 0 and upstream.distance is not None)
    with torch.enable_grad():
        points = problem.view.flat(latents.requires_grad_(implicit))
    residual = residuals(points, targets)
    by_distance = by_objective = None
    if upstream.distance is not None:
        distance = residual.norm(dim=1, keepdim=True)
        by_distance = residual * (upstream.distance[:, None] / distance).where(distance > 0, 0)
    if upstream.objective is not None:
        by_objective = 2 * upstream.objective[:, None] * residual
    for_residual = add(by_distance, by_objective)

    outputs, seeds = [], []
    if implicit:
        local = _Linearisation(problem, targets, latents, points, residual)
        adjoint = local.solve(add(upstream.points, by_distance if problem.prior else None), upstream.latents)
        # The slope, Jᵀ residual, depends on x and θ through the residual, and on θ through J.
        for_residual = add(for_residual, -local.push_forward(adjoint))
        outputs, seeds = [local.slope], [-adjoint]

    assert for_residual is not None
    for_targets = add(passed_on, -for_residual)
    if not problem.weights or not points.requires_grad:
        return [for_targets, *nothing]
    for_points = for_residual if upstream.points is None else for_residual + upstream.points
    parts = torch.autograd.grad([points, *outputs], problem.weights, [for_points, *seeds], allow_unused=True)
    return [for_targets, *parts]


def _grad(output: Tensor, inputs: Sequence[Tensor], seed: Tensor, create_graph: bool = False) -> Sequence[Tensor]:
    try:
        return torch.autograd.grad(output, inputs, seed, True, create_graph, materialize_grads=True)
    except RuntimeError as error:
        if "not implemented" not in str(error):
            raise
        raise RuntimeError(
            f"the implicit gradient needs the decoder's second derivatives, but {error}; "
            "differentiate `distance` or `objective` instead, or use gradient='identity'"
        ) from error


class _Linearisation:
    """Products with the decoder's Jacobian J and the objective's Hessian H at the answer."""

    def __init__(self, problem: Problem, targets: Tensor, latents: Tensor, points: Tensor, residual: Tensor) -> None:
        self.problem, self.targets, self.latents, self.points = problem, targets, latents, points
        self.residual = residual.detach().requires_grad_()
        with torch.enable_grad():
            (self.slope,) = _grad(points, [latents], self.residual, create_graph=True)

    def push_forward(self, vector: Tensor) -> Tensor:
        """J vector, at the observed cells."""
        return _grad(self.slope, [self.residual], vector)[0].masked_fill(self.targets.isnan(), 0)

    def solve(self, for_points: Tensor | None, for_latents: Tensor | None) -> Tensor:
        """H⁺ (Jᵀ for_points + for_latents), with the coordinates that rest on a bound held fixed."""
        right = for_latents if for_points is None else add(self._pull(for_points), for_latents)
        assert right is not None
        latents, bounds = self.latents, self.problem.bounds
        free = torch.ones_like(latents).bool() if bounds is None else (latents > bounds[0]) & (latents < bounds[1])
        if latents.shape[1] > hessian.DIRECT_LIMIT:
            return hessian.solve_iteratively(self._multiply, right, free)
        return hessian.solve_directly(self._hessians(), self.problem.prior, right, free)

    def _pull(self, vector: Tensor) -> Tensor:
        return _grad(self.points, [self.latents], vector)[0]

    def _bend_and_push(self, vector: Tensor) -> Sequence[Tensor]:
        """The part of H vector that comes from the decoder's second derivatives, and J vector."""
        return _grad(self.slope, [self.latents, self.residual], vector)

    def _multiply(self, vector: Tensor) -> Tensor:
        bending, tangent = self._bend_and_push(vector)
        return bending + self._pull(tangent.masked_fill(self.targets.isnan(), 0)) + self.problem.prior * vector

    def _hessians(self) -> hessian.Hessians:
        if (trace := self.problem.view.trace) is not None:
            return hessian.mlp_hessians(dense_layers(trace.operations), self.latents, self.targets)
        axes = torch.ones_like(self.latents[0]).diag()
        columns = [self._bend_and_push(axis.expand_as(self.latents)) for axis in axes]
        bending, tangents = (torch.stack(parts, dim=1) for parts in zip(*columns, strict=True))
        return hessian.Hessians(hessian.gram(tangents, ~self.targets.isnan()), bending)
