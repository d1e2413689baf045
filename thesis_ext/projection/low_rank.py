"""A cheap stand-in for a decoder, with its large matrices factored to low rank.

The search begins on the stand-in, which finds the basin and its curvature, and then goes on with the decoder itself.
"""

import torch
from torch import Tensor

from thesis_ext._ops.program import Kind, Op, Program, count_products
from thesis_ext.projection.anchors import leading_subspace
from thesis_ext.projection.interpreter import interpret

SAMPLE = 2048  # Latents enough to factor by.
_SHARE = 0.28  # Of a matrix's multiply-adds that its factors take.
_MOST_LOST = 0.02  # The share of a matrix's effect on the points that its factors may miss.
_MOST_RANK = 256
_LEAST_PRODUCTS = 100_000  # With fewer, an evaluation is mostly the activations and the solver.


def stand_in(program: Program, latents: Tensor, generator: torch.Generator) -> Program | None:
    """For a program of one site and no context, near these latents. None if it would save little."""
    if count_products(program) < _LEAST_PRODUCTS:
        return None
    ranks = {index: _rank(op, program) for index, op in enumerate(program) if op.kind == Kind.DENSE}
    ranks = {index: rank for index, rank in ranks.items() if rank >= max(32, 2 * latents.shape[1])}
    effects = _effects(program, latents, list(ranks), generator) if ranks else {}
    ops, places = list[Op](), {-1: -1}
    for index, op in enumerate(program):
        op = op._replace(input=places[op.input], factor=places[op.factor], addend=places[op.addend])
        if index in ranks:
            inputs = interpret(program[: program[index].input + 1], latents)
            ops += _factors(op, len(ops), inputs, effects[index], ranks[index])
        else:
            ops.append(op)
        places[index] = len(ops) - 1
    return ops if count_products(ops) <= 0.6 * count_products(program) else None


def _rank(op: Op, program: Program) -> int:
    depth = program[op.input].width
    return min(_MOST_RANK, 16 * round(_SHARE * depth * op.width / (depth + op.width) / 16))


def _effects(program: Program, latents: Tensor, chosen: list[int], generator: torch.Generator) -> dict[int, Tensor]:
    """How far each output of these matrices usually moves the points, from one random direction for each latent."""
    ops, biases = list(program), []
    for index in chosen:
        bias = ops[index].bias
        assert bias is not None
        biases.append(bias.detach().expand(len(latents), 1, -1).clone().requires_grad_())
        ops[index] = ops[index]._replace(bias=biases[-1])
    with torch.enable_grad():
        points = interpret(ops, latents)
    seeds = torch.randn(points.shape, generator=generator, device="cpu").to(points)
    squares = (gradient.square().nanmean((0, 1)) for gradient in torch.autograd.grad(points, biases, seeds))
    return {index: (square + square.mean() / 100).sqrt() for index, square in zip(chosen, squares, strict=True)}


def _factors(op: Op, place: int, inputs: Tensor, effects: Tensor, rank: int) -> list[Op]:
    """Two operations from `place` on that keep the principal directions of its weighted outputs; or else itself."""
    assert op.weight is not None and op.bias is not None
    mean = inputs.nanmean(0)
    # Far-flung latents count no more than the rest.
    offsets = torch.nn.functional.normalize(inputs - mean, dim=1).nan_to_num(0.0, 0.0, 0.0)
    weighted = op.weight * effects[:, None]
    outputs = (offsets @ weighted.T).nan_to_num(0.0, 0.0, 0.0)
    basis = leading_subspace(outputs, 2 * rank, rounds=3)
    basis = basis @ torch.linalg.svd((outputs @ basis).nan_to_num(0.0, 0.0, 0.0), full_matrices=False).Vh[:rank].T
    if not (outputs @ basis).square().sum() > (1 - _MOST_LOST) * outputs.square().sum():
        return [op]
    first, width = basis.T @ weighted, basis.shape[1]
    return [
        Op(Kind.DENSE, 1, width, op.input, weight=first, bias=-first @ mean),
        op._replace(input=place, weight=basis / effects[:, None], bias=op.bias + op.weight @ mean),
    ]
