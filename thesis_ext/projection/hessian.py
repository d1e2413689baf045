"""Solving with the objective's Hessian in the latent, for the implicit gradient. Each row has a Hessian of its own."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from thesis_ext._ops.mlp import Dense
from thesis_ext.projection.engines import residuals
from thesis_ext.projection.reference import ACTIVATIONS

DIRECT_LIMIT = 64  # Wider latents use conjugate gradients, and never form the Hessian.
_BLOCK_CELLS = 2**19  # Tangents of this many cells stay in a CPU's cache.


class Hessians(NamedTuple):
    """Hessians of ½‖x − f(t)‖², (rows, dim, dim), as the sum of two parts."""

    products: Tensor  # Those of the output's Jacobian, from `gram`.
    bending: Tensor  # The rest, which is only as accurate as the decoder's dtype.


def gram(tangents: Tensor, weights: Tensor) -> Tensor:
    """Jᵀ diag(weights) J for tangents Jᵀ. It squares J's condition number, so it is formed in float64."""
    tangents, weights = (t.cpu().double() if t.is_mps else t.double() for t in (tangents, weights))
    return (tangents * weights[:, None]) @ tangents.mT


def mlp_hessians(layers: Sequence[Dense], latents: Tensor, targets: Tensor) -> Hessians:
    """The exact Hessians, from one backward pass and one pass of `dim` tangents.

    All curvature enters at the activations, so the Hessian is Σ Aᵀ diag(c) A over the layers, where A is the Jacobian
    of a layer's pre-activations and c its second derivatives times the gradient that reaches it.
    """
    slopes, bends, hidden = [], [], latents
    for weight, bias, activation, parameter in layers:
        with torch.enable_grad():
            before = functional.linear(hidden, weight, bias).detach().requires_grad_()
            after = ACTIVATIONS[activation](before, parameter)
            (slope,) = torch.autograd.grad(after.sum(), before, create_graph=True)
            bend = torch.autograd.grad(slope.sum(), before, allow_unused=True)[0] if slope.requires_grad else None
        slopes.append(slope.detach())
        bends.append(bend)
        hidden = after.detach()

    curvatures: list[Tensor | None] = []
    gradient = residuals(hidden, targets)
    for index in reversed(range(len(layers))):
        bend = bends[index]
        curvatures.insert(0, None if bend is None else bend * gradient)
        if index:
            gradient = (gradient * slopes[index]) @ layers[index].weight
    gauss_newton = slopes[-1].square() * ~targets.isnan()
    last = gauss_newton if curvatures[-1] is None else gauss_newton + curvatures[-1]
    curvatures[-1] = None

    rows, dim = latents.shape
    products, bending = [], latents.new_zeros(rows, dim, dim)
    size = max(1, _BLOCK_CELLS // (dim * max(len(layer.bias) for layer in layers))) if latents.is_cpu else rows
    for first in range(0, rows, size):
        block = slice(first, first + size)
        tangents = layers[0].weight.T.contiguous().expand(len(bending[block]), -1, -1)
        for index, curvature in enumerate(curvatures):
            if index:
                tangents = functional.linear(tangents * slopes[index - 1][block, None], layers[index].weight)
            if curvature is not None:
                bending[block].baddbmm_(tangents * curvature[block, None], tangents.mT)
        products.append(gram(tangents, last[block]))
    return Hessians(torch.cat(products), bending)


def solve_directly(hessians: Hessians, prior: float, right: Tensor, free: Tensor) -> Tensor:
    """(H + prior·I)⁺ right over the `free` coordinates, and zero elsewhere."""
    products, eps = hessians.products, torch.finfo(right.dtype).eps
    bending, free, vectors = (t.to(products.device).double() for t in (hessians.bending, free, right))
    total = (products + bending + (prior * free).diag_embed()).nan_to_num(0.0, 0.0, 0.0)
    # With a unit diagonal, what counts as singular does not depend on the latent's units.
    diagonal = total.diagonal(dim1=1, dim2=2).abs()
    units = free * diagonal.rsqrt().where(diagonal > eps**2 * diagonal.amax(1, keepdim=True), 0)
    balance = units[:, None] * units[:, :, None]
    values, axes = torch.linalg.eigh(total * balance)
    # Negative curvature goes too: a minimum has none, so it is a flat direction that inexact convergence tilted.
    noise = max((30 * eps) ** 2, 1e-14) * values[:, -1] + 30 * eps * torch.linalg.matrix_norm(bending * balance)
    inverses = values.reciprocal().where(values > noise[:, None], 0)
    along = inverses * torch.einsum("rij,ri->rj", axes, units * vectors)
    return (units * torch.einsum("rij,rj->ri", axes, along)).to(right.dtype).to(right.device)


def solve_iteratively(multiply: Callable[[Tensor], Tensor], right: Tensor, free: Tensor) -> Tensor:
    """The same by conjugate gradients. A row stops when it is solved, or meets a direction with no curvature."""
    eps = torch.finfo(right.dtype).eps
    solution, residual = torch.zeros_like(right), right * free
    direction, squares = residual, residual.square().sum(1, keepdim=True)
    enough, active = squares * (1000 * eps) ** 2, squares > 0
    steepest = torch.zeros_like(squares)
    for _ in range(min(4 * right.shape[1], 1000)):
        if not active.any():
            break
        product = multiply(direction) * free
        curvature, length = (direction * product).sum(1, keepdim=True), direction.square().sum(1, keepdim=True)
        steepest = steepest.fmax(curvature / length)
        active = active & (curvature > 30 * eps * steepest * length)
        step = (squares / curvature).where(active, 0)
        solution, residual = solution + step * direction, residual - step * product
        previous, squares = squares, residual.square().sum(1, keepdim=True)
        active = active & (squares > enough)
        direction = (residual + squares / previous * direction).where(active, 0)
    return solution
