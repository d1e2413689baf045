"""The check that the projection's CUDA kernels must pass on each GPU before they are used there: a self-test.

Each case runs through the layer on the GPU, and in plain PyTorch in float64 on the CPU. To cover another kind of
decoder or search, add a line to `CASES`.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from thesis_ext._hooks import has_global_hooks
from thesis_ext._ops import decode as kernels
from thesis_ext._ops.cuda import Comparison, ProofPostponedError
from thesis_ext._ops.decode import Observations, Prior
from thesis_ext._ops.descent import Descent, Method
from thesis_ext._ops.program import Activation, Kind, Op, pack, quantize
from thesis_ext.projection.interpreter import converted, interpret
from thesis_ext.projection.layer import ManifoldProjection
from thesis_ext.projection.reference import adam_reference, nearest_reference
from thesis_ext.projection.solvers import AdamSolver, QuasiNewtonSolver, Solver

_ROWS, _ANCHORS = 11, 40
_ADAM, _QUASI_NEWTON = AdamSolver([(4, 0.02)]), QuasiNewtonSolver()


def _mlp(weights: list[Tensor], hidden: Tensor) -> Tensor:
    for weight, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        hidden = functional.linear(hidden, weight, bias).tanh()
    return functional.linear(hidden, *weights[-2:]).sigmoid()


def _waves(weights: list[Tensor], *inputs: Tensor) -> Tensor:
    """It has no matrix product, so the user's choice of TF32 cannot change it."""
    return ((torch.cat(inputs, dim=1)[:, None] * weights[0]).sum(2) + weights[1]).sin()


class Case(NamedTuple):
    name: str
    decoder: Callable[..., Tensor]  # Of the weights and biases of `widths`, the latents, and the context if any.
    widths: tuple[int, ...]
    solver: Solver
    masked: bool = False
    fused: bool = True
    dtype: torch.dtype = torch.float32
    context: int = 0  # How many of the first width's columns are context, and not latent.


CASES = [
    Case("an MLP", _mlp, (3, 21, 38), _ADAM),
    Case("an MLP with a mask", _mlp, (3, 21, 38), _ADAM, masked=True),
    Case("an MLP with a mask", _mlp, (3, 21, 38), _QUASI_NEWTON, masked=True),
    # Its weights do not fit in shared memory, and its outputs are enough for the default tolerance to be loose.
    Case("a wide MLP", _mlp, (5, 130, 300), _QUASI_NEWTON),
    Case("a decoder with a context", _waves, (5, 20), _ADAM, fused=False, context=2),
    *(
        Case(f"a decoder in {dtype} through autograd", _waves, (3, 20), solver, fused=False, dtype=dtype)
        for dtype in (torch.float32, torch.float64)
        for solver in (_ADAM, _QUASI_NEWTON)
    ),
]


def prove(device: torch.device) -> Iterator[Comparison]:
    if has_global_hooks() or torch.compiler.is_exporting():  # The layer would not fuse, or would refuse to run.
        raise ProofPostponedError("under global module hooks or torch.export; call the layer once beforehand")
    yield from _compare_programs(device)
    for case in CASES:
        for comparison in _compare(case, device):
            yield comparison._replace(name=f"{comparison.name} of {type(case.solver).__name__} on {case.name}")


def _compare_programs(device: torch.device) -> Iterator[Comparison]:
    """A program with each operation that a GPU runs. Through the layer, float32's finish would hide a fault in fp16."""
    generator, sites, width = torch.Generator().manual_seed(0), 50, 64

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    def weighted(kind: Kind, sites: int, outputs: int, source: int, *depth: int, **fields: Any) -> Op:
        weight = normal(outputs, *depth) / math.prod(depth) ** 0.5
        return Op(kind, sites, outputs, source, weight=weight, bias=normal(outputs) / 4, **fields)

    program = [
        Op(Kind.LATENT, 1, 3),
        weighted(Kind.DENSE, 1, width, 0, 3),
        Op(Kind.CONTEXT, sites, width, addend=1, activation=Activation.SINE),
        weighted(Kind.NORM, sites, width, 2, epsilon=1e-5),
        weighted(Kind.DENSE, sites, width, 3, width, addend=2, activation=Activation.SILU),
        Op(Kind.SOFTMAX, sites, width, 4),
        Op(Kind.PRODUCT, sites, width, 5, factor=1, addend=4),
        Op(Kind.CONSTANT, sites, 5, weight=normal(sites, 5)),
        Op(Kind.SLICE, sites, 5, 6, addend=7, source=9, target=1, count=4),
        weighted(Kind.SCALE, sites, 5, 8),
    ]
    latents, context, x = normal(2, 3), normal(2, sites * width), normal(2, sites * 5)
    with torch.enable_grad():
        points = interpret(program, latents.requires_grad_(), context)
        objectives = (points - x).square().sum(1)
        (gradients,) = torch.autograd.grad(objectives.sum(), latents)
    starts, context, x = (tensor.detach().to(device, torch.float32) for tensor in (latents, context, x))
    exact, where = pack(converted(program, device, torch.float32)), (3, torch.float32, device)
    # Without its second moment, and at this rate, Adam's one step is the gradient.
    schedule = torch.tensor([[1e-7, 0.0, 0.0]])
    adam = Method("adam", *where, max_evaluations=2, schedule=schedule, non_negative=False)
    for packed, name, tolerance in ((exact, "float32", 1e-4), (quantize(exact) or exact, "fp16", 4e-3)):
        stepped, evaluated = (
            Descent(method, starts[:, None], Prior())
            for method in (adam, Method("quasi_newton", *where, max_evaluations=1))
        )
        stepped.search(packed, Observations(x, context=context), until=1)
        evaluated.search(packed, Observations(x, context=context))
        moved = starts - stepped.trials(torch.arange(2, device=device))
        yield Comparison(
            f"the points of a program in {name}", kernels.decode(packed, starts, context), points, tolerance
        )
        yield Comparison(f"the objectives of a program in {name}", evaluated.states[:, 2], objectives, tolerance)
        yield Comparison(f"the gradients of a program in {name}", moved, gradients, tolerance)


def _compare(case: Case, device: torch.device) -> Iterator[Comparison]:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    def moved(tensor: Tensor) -> Tensor:
        return tensor.to(device, case.dtype)

    weights = [part for n, m in pairwise(case.widths) for part in (normal(m, n) / n**0.5, normal(m) / 4)]
    anchors = normal(_ANCHORS, case.widths[0] - case.context) / 2
    context = [normal(_ROWS, case.context) / 2] if case.context else []

    def decode(latents: Tensor) -> Tensor:
        return case.decoder(weights, latents, *context)

    # Each answer is near an anchor of its own, so rounding cannot choose another.
    answers = anchors[:_ROWS] + normal(_ROWS, anchors.shape[1]) / 20
    observed = normal(_ROWS, case.widths[-1]) < (0.7 if case.masked else math.inf)
    x = _targets(decode, answers, normal(*observed.shape) / 50, observed)
    on_device = partial(case.decoder, list(map(moved, weights)))
    layer = ManifoldProjection(on_device, anchors=moved(anchors), solver=case.solver)
    # Anchors cannot be searched under a context, so such a case is given its starts.
    starts = anchors[:_ROWS] if context else nearest_reference(decode, anchors, x)[:, 0]
    init = moved(starts) if context else None
    found = layer.solve(moved(x.nan_to_num(9.0)), observed.to(device), init, context=list(map(moved, context)))

    if isinstance(case.solver, AdamSolver):
        answers, slack = adam_reference(decode, x, starts, case.solver.stages), 1e-3
    else:
        slack = 2e-2  # The solver stops within its tolerance.
        yield Comparison("the convergence", found.converged, torch.ones(_ROWS), 0)
    points = decode(found.latents.cpu().double())
    yield Comparison("the choice of the fused path", torch.tensor(found.fused), torch.tensor(case.fused), 0)
    yield Comparison("the points", found.points, points, 1e-4)
    yield Comparison("the distances", found.distance, (points - x).nan_to_num().norm(dim=1), 1e-4)
    yield Comparison("the latents", found.latents, answers, slack)


def _targets(decode: Callable[[Tensor], Tensor], latents: Tensor, noise: Tensor, observed: Tensor) -> Tensor:
    """Points whose projections have these latents, since they lie a short way along a normal of the manifold."""
    steps = 1e-6 * torch.eye(latents.shape[1], dtype=latents.dtype)
    tangents = torch.stack([decode(latents + step) - decode(latents - step) for step in steps], dim=2)
    basis, noise = torch.linalg.qr(tangents * observed[..., None]).Q, (noise * observed)[..., None]
    return (decode(latents) + (noise - basis @ (basis.mT @ noise))[..., 0]).where(observed, math.nan)
