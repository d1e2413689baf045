"""Joining a projection to autograd. The mathematics is in implicit.py."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from thesis_ext._ops.native import same_contents
from thesis_ext.projection.decoder_view import DecoderView, full_precision
from thesis_ext.projection.implicit import Problem, Upstream, add, pull_back
from thesis_ext.projection.projector import Projector, observed_only
from thesis_ext.projection.result import Projection, Status


def attach_gradients(
    result: Projection, projector: Projector, x: Tensor, mask: Tensor | None, identity: bool
) -> Projection:
    """Make a flat result differentiable in x and in the decoder's tensors."""
    view = projector.manifold.view
    weights, sources = ([tensor for tensor in held if tensor.requires_grad] for held in (view.tensors, view.sources))
    if not (x.requires_grad or weights):
        return result
    problem = Problem(view, weights, projector.space.bounds, projector.settings.prior, identity)
    # Autograd cannot save tensors that were made in inference mode.
    inputs = [tensor.clone() if tensor is not None and tensor.is_inference() else tensor for tensor in (x, mask)]
    points, latents, distance, objective = _Differentiate.apply(problem, result, *inputs, *sources)
    return result._replace(points=points, latents=latents, distance=distance, objective=objective)


class _Differentiate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, problem: Problem, result: Projection, x: Tensor, mask: Any, *sources: Tensor) -> Any:
        ctx.problem = problem
        ctx.set_materialize_grads(False)
        # The weights are saved so that autograd objects if they change before the backward pass. Buffers may change,
        # as BatchNorm's do whenever the decoder runs in training mode, so their values are kept.
        ctx.buffers = [(buffer, buffer.clone()) for buffer in problem.view.buffers if not buffer.requires_grad]
        ctx.save_for_backward(mask, result.latents.clone(), result.status < Status.INVALID_INPUT, x, *sources)
        return tuple(tensor.detach() for tensor in result[:4])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        mask, latents, solved, x, *sources = ctx.saved_tensors
        # Attention's fused kernels have no second derivative.
        with torch.no_grad(), full_precision(x.device), sdpa_kernel(SDPBackend.MATH):
            problem = _as_it_was(ctx.problem, ctx.buffers, latents)
            gradients = _pull_back_rows(problem, x, mask, latents, solved, Upstream(*upstream), ctx.needs_input_grad[2])
        if torch.is_grad_enabled():  # create_graph=True
            zero = _NoSecondDerivative.apply(x, *sources, *(grad for grad in upstream if grad is not None))
            gradients = [None if gradient is None else gradient + zero for gradient in gradients]
        return None, None, gradients[0], None, *gradients[1:]


class _NoSecondDerivative(torch.autograd.Function):
    """A zero that raises when it is differentiated, where a gradient with no graph would pass for a constant."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        return inputs[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        raise RuntimeError("ManifoldProjection has no second derivatives: its gradient cannot be differentiated")


def _as_it_was(problem: Problem, buffers: list[tuple[Tensor, Tensor]], like: Tensor) -> Problem:
    changed = {id(buffer): before for buffer, before in buffers if not same_contents(buffer, before)}
    if not changed:
        return problem
    flat = problem.view.flat
    with torch.enable_grad():
        return replace(problem, view=DecoderView(flat.module, tuple(flat.latent_shape), like, changed))


def _pull_back_rows(
    problem: Problem, x: Tensor, mask: Tensor | None, latents: Tensor, solved: Tensor, upstream: Upstream, wants_x: bool
) -> list[Tensor | None]:
    """The gradients for x and then for each of the weights, a block of rows at a time."""
    for_x = x.new_zeros(x.shape) if wants_x else None
    for_weights: list[Tensor | None] = [None] * len(problem.weights)
    rows = solved.nonzero()[:, 0]  # Failed rows are left out, so their NaN reaches nothing.
    size = problem.block_rows(latents[rows[0]], x[0].numel()) if len(rows) > 8 else 8
    for block in rows.split(size) if len(rows) else ():
        targets = observed_only(x[block], None if mask is None else mask[block], latents.dtype)
        arriving = Upstream(*(None if grad is None else grad[block].to(latents.dtype) for grad in upstream))
        for_targets, *parts = pull_back(problem, targets, latents[block], arriving)
        if for_x is not None and for_targets is not None:
            for_x[block] = for_targets.view(-1, *x.shape[1:]).to(x.dtype)
        for_weights = list(map(add, for_weights, parts))
    return [for_x, *for_weights]
