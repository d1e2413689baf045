"""Solving with the objective's Hessian in the latent, for the implicit gradient. Each row has a Hessian of its own."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from thesis_ext._ops.program import Dense
from thesis_ext.projection.interpreter import ACTIVATIONS

DIRECT_LIMIT = 64  # Wider latents use conjugate gradients, and never form the Hessian.
_BLOCK_CELLS = 2**19  # Tangents of this many cells stay in a CPU's cache.
_SADDLE = -0.05  # Below this eigenvalue of a Hessian with a unit diagonal, the point is no minimum.
_SOLVED = 1e-2  # The largest residual of conjugate gradients, relative to the first, that counts as a solution.


class Hessians(NamedTuple):
    """(rows, dim, dim), as the sum of two parts."""

    gauss_newton: Tensor  # In float64, from `gram`.
    second_order: Tensor  # The rest, which is only as accurate as the decoder's dtype.


def gram(tangents: Tensor, weights: Tensor) -> Tensor:
    """Jᵀ diag(weights) J for tangents Jᵀ. It squares J's condition number, so it is formed in float64."""
    tangents, weights = (t.cpu().double() if t.is_mps else t.double() for t in (tangents, weights))
    return (tangents * weights[:, None]) @ tangents.mT


def mlp_hessians(layers: Sequence[Dense], latents: Tensor, loss_slopes: Tensor, loss_curvatures: Tensor) -> Hessians:
    """The exact Hessians, from one backward pass and one pass of `dim` tangents.

    All curvature enters at the activations and the loss, so the Hessian is Σ Aᵀ diag(c) A over the layers, where A is
    the Jacobian of a layer's pre-activations and c its second derivatives times the gradient that reaches it.
    """
    slopes, second_derivatives, hidden = [], [], latents
    for layer in layers:
        with torch.enable_grad():
            before = (layer.multiply(hidden) + layer.bias).detach().requires_grad_()
            after = ACTIVATIONS[layer.activation](before, layer.parameter)
            (slope,) = torch.autograd.grad(after.sum(), before, create_graph=True)
            second = torch.autograd.grad(slope.sum(), before, allow_unused=True)[0] if slope.requires_grad else None
        slopes.append(slope.detach())
        second_derivatives.append(second)
        hidden = after.detach()

    curvatures: list[Tensor | None] = []
    gradient = loss_slopes
    for index in reversed(range(len(layers))):
        second = second_derivatives[index]
        curvatures.insert(0, None if second is None else second * gradient)
        if index:
            gradient = layers[index].multiply_transposed(gradient * slopes[index])
    last = slopes[-1].square() * loss_curvatures + (0 if curvatures[-1] is None else curvatures[-1])
    curvatures[-1] = None

    rows, dim = latents.shape
    products, second_order = [], latents.new_zeros(rows, dim, dim)
    first_tangents = layers[0].multiply(torch.ones_like(latents[0]).diag())
    size = max(1, _BLOCK_CELLS // (dim * max(len(layer.bias) for layer in layers))) if latents.is_cpu else rows
    for first in range(0, rows, size):
        block = slice(first, first + size)
        tangents = first_tangents.expand(len(second_order[block]), -1, -1)
        for index, curvature in enumerate(curvatures):
            if index:
                tangents = layers[index].multiply(tangents * slopes[index - 1][block, None])
            if curvature is not None:
                second_order[block].baddbmm_(tangents * curvature[block, None], tangents.mT)
        products.append(gram(tangents, last[block]))
    return Hessians(torch.cat(products), second_order)


def solve_directly(hessians: Hessians, rhs: Tensor, free: Tensor) -> tuple[Tensor, Tensor]:
    """H⁺ rhs over the `free` coordinates and zero elsewhere, and for each row whether H is that of a minimum."""
    gauss_newton, eps = hessians.gauss_newton, torch.finfo(rhs.dtype).eps
    second_order, free, vectors = (t.to(gauss_newton.device).double() for t in (hessians.second_order, free, rhs))
    total = gauss_newton + second_order
    solved = total.isfinite().flatten(1).all(1) & vectors.isfinite().all(1)
    total = total.where(solved[:, None, None], 0)
    # With a unit diagonal, what counts as singular does not depend on the latent's units.
    diagonal = total.diagonal(dim1=1, dim2=2).abs()
    scales = free * diagonal.rsqrt().where(diagonal > eps**2 * diagonal.amax(1, keepdim=True), 0)
    scaling = scales[:, None] * scales[:, :, None]
    matrices, vectors = total * scaling + (scales == 0).double().diag_embed(), (scales * vectors)[..., None]
    size = torch.linalg.matrix_norm
    noise = max((30 * eps) ** 2, 1e-14) * size(matrices) + 30 * eps * size(second_order.nan_to_num(0, 0, 0) * scaling)

    solution = torch.cholesky_solve(vectors, torch.linalg.cholesky_ex(matrices).L)
    shifted = matrices - noise[:, None, None] * torch.ones_like(scales[0]).diag()
    if len(singular := torch.linalg.cholesky_ex(shifted).info.nonzero()[:, 0]):
        # On the CPU, because cuSOLVER refuses large batches. Slightly negative curvature is a flat direction that
        # inexact convergence tilted.
        values, axes = (part.to(matrices.device) for part in torch.linalg.eigh(matrices[singular].cpu()))
        inverses = values.reciprocal().where(values > noise[singular, None], 0)
        solution[singular] = axes @ (inverses[..., None] * (axes.mT @ vectors[singular]))
        solved[singular] &= values[:, 0] > _SADDLE
    return (scales * solution[..., 0]).to(rhs.dtype).to(rhs.device), solved.to(rhs.device)


def solve_iteratively(multiply: Callable[[Tensor], Tensor], rhs: Tensor, free: Tensor) -> tuple[Tensor, Tensor]:
    """The same by conjugate gradients. A row stops when it is solved, or meets a direction with no curvature."""
    eps = torch.finfo(rhs.dtype).eps
    solution, residual = torch.zeros_like(rhs), rhs * free
    direction, first = residual, residual.square().sum(1, keepdim=True)
    squares, active, top_curvature = first, first > 0, torch.zeros_like(first)
    for _ in range(min(4 * rhs.shape[1], 1000)):
        if not active.any():
            break
        product = multiply(direction) * free
        curvature, length = (direction * product).sum(1, keepdim=True), direction.square().sum(1, keepdim=True)
        top_curvature = top_curvature.fmax(curvature / length)
        active = active & (curvature > 30 * eps * top_curvature * length)
        step = (squares / curvature).where(active, 0)
        solution, residual = solution + step * direction, residual - step * product
        previous, squares = squares, residual.square().sum(1, keepdim=True)
        active = active & (squares > first * (1000 * eps) ** 2)
        direction = (residual + squares / previous * direction).where(active, 0)
    return solution, (squares <= first * _SOLVED**2)[:, 0]
