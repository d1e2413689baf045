"""Gradients of a projection, from its answer alone: no solver step is differentiated or stored.

At a minimum t of the objective F, the gradient ∇F is zero. So a loss L(t, θ), where θ is anything that F or L reads,
has the total derivative ∂L − wᵀ ∂∇F with H w = ∂L/∂t (the implicit function theorem), and F just ∂F (Danskin's).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thesis_ext._ops.program import Dense
from thesis_ext.projection import hessian
from thesis_ext.projection.decoder import Probe
from thesis_ext.projection.losses import L2, CellLoss
from thesis_ext.projection.problem import Batch, Problem

_NEEDS_SECOND = "the implicit gradient needs the decoder's second derivatives, but "
_REMEDY = "; differentiate `distance` or `objective` instead, or use gradient='identity'"


class Upstream(NamedTuple):
    """The gradients that arrive for a projection's results; None for a result that is not used."""

    points: Tensor | None
    latents: Tensor | None
    distance: Tensor | None
    objective: Tensor | None


class Block(NamedTuple):
    """A block of solved rows."""

    problem: Problem
    loss_scale: float  # Multiplies the loss.
    layers: Sequence[Dense] | None  # The problem as an MLP, whose Hessians are quicker to find than autograd's.
    batch: Batch
    latents: Tensor
    bounds: Tensor | None


def add(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b


def is_stationary(problem: Problem, batch: Batch, points: Tensor, upstream: Upstream) -> bool:
    """Whether what is differentiated stays as it is, to first order, when the latent moves.

    That holds for the objective, and for `points` whose gradient is in each row a multiple of the objective's own, as
    from mse_loss(layer(x), x).
    """
    is_squares = problem.loss == L2() and batch.prior is None
    if upstream.latents is not None or (upstream.distance is not None and not (is_squares and batch.weight is None)):
        return False
    if upstream.points is None:
        return True
    if not is_squares or problem.operator is not None or batch.operator is not None:
        return False
    seeds, slopes = (_directions(rows) for rows in (upstream.points, batch.weigh(batch.residuals(points))))
    orthogonal = seeds - slopes * (seeds * slopes).sum(1, keepdim=True)
    return bool(orthogonal.norm(dim=1).max() <= 100 * torch.finfo(points.dtype).eps)


def _directions(rows: Tensor) -> Tensor:
    """Rows of length 1, or 0 if they are zero or have failed."""
    rows = rows / rows.abs().amax(1, keepdim=True)
    return (rows / rows.norm(dim=1, keepdim=True)).nan_to_num(0.0)


def pull_back(
    block: Block, upstream: Upstream, inputs: Sequence[Tensor], implicit: bool, check_inputs: bool
) -> tuple[Sequence[Tensor | None], Tensor]:
    """The gradients for `inputs`, and for each row whether its Hessian could be solved.

    Without `implicit` the latents count as constants, which is exact if `is_stationary`. With `check_inputs`, it raises
    if the objective reads any other tensor that requires a gradient.
    """
    problem, batch = block.problem, block.batch
    solvable = torch.ones_like(block.latents[:, 0]).bool()
    with torch.enable_grad():
        latents = block.latents.detach().requires_grad_(implicit)
        points = problem.decode(latents, batch.context)
        predictions = problem.measure(points, batch.operator)
        objective = block.loss_scale * problem.misfit(predictions, batch) + batch.penalty(latents)
        if check_inputs:
            _check_nothing_else_is_read(objective, [latents, *inputs])
        distance = None if upstream.distance is None else batch.residuals(predictions).norm(dim=1)
        results = zip((points.reshape(len(latents), -1), latents, distance), upstream, strict=False)
        pairs = [(result, seed) for result, seed in results if result is not None and seed is not None]
        if implicit:
            (rhs,) = _grad([result for result, _ in pairs], [latents], [seed for _, seed in pairs])
            (slope,) = _grad([objective], [latents], [torch.ones_like(objective)], create_graph=True)
            with torch.no_grad():
                adjoint, solvable = _solve(block, latents, predictions, slope, rhs)
            pairs.append((slope, -adjoint.where(solvable[:, None], 0)))
    if upstream.objective is not None:
        pairs.append((objective, upstream.objective))
    pairs = [(result, seed) for result, seed in pairs if result.requires_grad]
    if not pairs or not inputs:
        return [None] * len(inputs), solvable
    return _grad([result for result, _ in pairs], inputs, [seed for _, seed in pairs], last=True), solvable


def _check_nothing_else_is_read(result: Tensor, inputs: Sequence[Tensor]) -> None:
    known = {torch.autograd.graph.get_gradient_edge(tensor).node for tensor in inputs if tensor.requires_grad}
    nodes: list[Any] = [result.grad_fn]
    for node in nodes:
        if node is None or node in known:
            continue
        known.add(node)
        if not node.next_functions:
            raise RuntimeError(
                f"the decoder reads a tensor of shape {tuple(node.variable.shape)} that requires a gradient "
                "only for some rows, and the layer cannot find it; make it a parameter of a module"
            )
        nodes += [parent for parent, _ in node.next_functions]


def check_twice_differentiable(problem: Problem, probe: Probe) -> None:
    """A backward pass that autograd cannot follow, as through NumPy, would give a wrong Hessian without an error.

    vᵀJᵀs is linear in s, so its gradient for s, times s, must be itself.
    """
    with torch.enable_grad():
        latents = probe.latents.detach().requires_grad_()
        predictions = probe._replace(latents=latents).predict(problem)
        seed = torch.ones_like(predictions).flatten().cumsum(0).sin().view(predictions.shape).requires_grad_()
        (pulled,) = _grad([predictions], [latents], [seed], create_graph=True)
    try:
        terms = _grad([pulled], [seed], [pulled.detach()])[0] * seed
    except RuntimeError as error:
        if "once_differentiable" not in str(error):
            raise
        terms = torch.zeros_like(seed)
    expected = pulled.square().sum()
    if (terms.sum() - expected).abs() > 1e-2 * (terms.abs().sum() + expected):
        raise RuntimeError(f"{_NEEDS_SECOND}its backward pass is not differentiable{_REMEDY}")


def _grad(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    seeds: Sequence[Tensor],
    create_graph: bool = False,
    last: bool = False,
) -> Sequence[Tensor]:
    if not any(output.requires_grad for output in outputs):
        return [torch.zeros_like(tensor) for tensor in inputs]
    try:
        return torch.autograd.grad(
            outputs, inputs, seeds, not last, create_graph, allow_unused=True, materialize_grads=not last
        )
    except RuntimeError as error:
        if "not implemented" not in str(error):
            raise
        raise RuntimeError(f"{_NEEDS_SECOND}{error}{_REMEDY}") from error


def _solve(block: Block, latents: Tensor, predictions: Tensor, slope: Tensor, rhs: Tensor) -> tuple[Tensor, Tensor]:
    """H⁺ rhs, with the coordinates that rest on a bound held fixed; and whether that worked."""
    batch, loss, bounds = block.batch, block.problem.loss, block.bounds
    free = torch.ones_like(latents).bool() if bounds is None else (latents > bounds[0]) & (latents < bounds[1])

    def multiply(vector: Tensor) -> Tensor:
        return _grad([slope], [latents], [vector])[0]

    if latents.shape[1] > hessian.DIRECT_LIMIT:
        return hessian.solve_iteratively(multiply, rhs, free)
    axes = [axis.expand_as(latents) for axis in torch.ones_like(latents[0]).diag()]
    if not isinstance(loss, CellLoss):
        whole = torch.stack([multiply(axis) for axis in axes], dim=1)
        return hessian.solve_directly(hessian.Hessians(torch.zeros_like(whole).cpu().double(), whole), rhs, free)

    pair = batch.compared(predictions)
    slopes = block.loss_scale * batch.weigh(loss.slope(*pair))
    curvatures = block.loss_scale * batch.weigh(loss.curvature(*pair)).masked_fill(batch.targets.isnan(), 0)
    if block.layers is not None:
        parts = hessian.mlp_hessians(block.layers, latents.detach(), slopes, curvatures)
    else:
        # Jᵀ slopes is linear in the slopes, so differentiating it gives a column of J and one of the second-order part.
        slopes = slopes.reshape(predictions.shape).requires_grad_()
        with torch.enable_grad():
            pulled = _grad([predictions], [latents], [slopes], create_graph=True)
        columns = [_grad(pulled, [latents, slopes], [axis]) for axis in axes]
        second_order, tangents = (torch.stack(column, dim=1) for column in zip(*columns, strict=True))
        parts = hessian.Hessians(hessian.gram(tangents.reshape(*second_order.shape[:2], -1), curvatures), second_order)
    if batch.prior is not None:
        parts.gauss_newton.diagonal(dim1=1, dim2=2).add_(2 * batch.prior.to(parts.gauss_newton.device))
    return hessian.solve_directly(parts, rhs, free)
