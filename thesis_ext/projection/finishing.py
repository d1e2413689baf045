"""Solving on to the minimum itself, where the implicit function theorem holds. A forward pass has no need to."""

from typing import NamedTuple

import torch
from torch import Tensor

from thesis_ext.projection.losses import L1, Huber
from thesis_ext.projection.plan import Planner, Request
from thesis_ext.projection.problem import Batch, Problem
from thesis_ext.projection.result import Status
from thesis_ext.projection.solve import solve
from thesis_ext.projection.solvers import QuasiNewtonSolver

_SOLVERS = {torch.float32: QuasiNewtonSolver(1e-7, 60), torch.float64: QuasiNewtonSolver()}
_NEAR = 1e-2  # An answer counts as the minimum if finishing lowers its objective by less than this fraction.
# L1 is differentiated as Huber's loss with these deltas in turn, relative to the mean residual. That finds the cells
# that are fitted exactly, and the slopes that hold them there.
_SMOOTHING = {torch.float32: (3e-3,), torch.float64: (1e-3, 1e-5, 1e-7)}


class Answers(NamedTuple):
    """What the forward pass returned."""

    latents: Tensor
    objective: Tensor
    status: Tensor


class Minima(NamedTuple):
    problem: Problem  # With a smooth loss.
    gain: float  # Multiplies that loss.
    latents: Tensor
    reached: Tensor  # (rows,): False where the latent is no minimum.
    returned: Tensor  # (rows,): whether the forward pass's answer is as good as this minimum.


def finish(planner: Planner, request: Request, problem: Problem, batch: Batch, answers: Answers) -> Minima:
    latents, dtype, gain = answers.latents, answers.latents.dtype, 1.0
    plan = planner.plan(request._replace(init=True, underdetermined=False), _SOLVERS[dtype])
    stages = [(problem, batch)]
    if problem.loss == L1():
        residuals = batch.residuals(plan.backend.predict(problem, latents, batch)).abs()
        usual = float((residuals.sum(1) / batch.observed().sum(1)).cpu().median())
        usual = max(usual, torch.finfo(dtype).eps ** 0.5 * float(batch.targets.abs().nanmean())) or 1.0
        ones, stages = torch.ones_like(batch.targets[:1]), []
        for share in _SMOOTHING[dtype]:
            gain = 1 / (2 * share * usual)
            stages.append(
                (problem._replace(loss=Huber(share * usual)), batch._replace(weight=gain * batch.weigh(ones)))
            )
    for problem, batch in stages:
        found = solve(plan, problem, batch._replace(init=latents[:, None]))
        latents = found.latents.where(found.latents.isfinite(), latents)
    converged = answers.status == Status.CONVERGED
    reached = converged | (found.status == Status.CONVERGED)
    near = answers.objective - found.objective <= _NEAR * answers.objective.abs()
    return Minima(problem, gain, latents, reached, converged | (reached & near))
