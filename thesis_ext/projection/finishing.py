"""Refining answers to the minimum itself, where the implicit function theorem holds. A forward pass stops sooner."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from thesis_ext.projection.losses import L1, Huber
from thesis_ext.projection.plan import Plan, Planner
from thesis_ext.projection.problem import Batch, Problem
from thesis_ext.projection.request import Request
from thesis_ext.projection.result import Status
from thesis_ext.projection.solve import solve
from thesis_ext.projection.solvers import QuasiNewtonSolver

_SOLVERS = {torch.float32: QuasiNewtonSolver(1e-7, 60), torch.float64: QuasiNewtonSolver()}
_NEAR = 1e-2  # An answer counts as the minimum if finishing lowers its objective by less than this fraction.
# L1 is differentiated as Huber's loss with these deltas in turn, relative to a row's mean residual. That finds the
# cells that are fitted exactly, and the slopes that hold them there.
_SMOOTHING = {torch.float32: (3e-3,), torch.float64: (1e-3, 1e-5, 1e-7)}


class Answers(NamedTuple):
    """What the forward pass returned."""

    latents: Tensor
    objective: Tensor
    status: Tensor


class Minima(NamedTuple):
    rows: Tensor  # Which of the batch's rows these are.
    problem: Problem  # With a smooth loss.
    loss_scale: float  # Multiplies that loss.
    latents: Tensor
    was_minimum: Tensor  # Whether the forward pass's answer was a minimum, or as good as one.


def finish(
    planner: Planner, request: Request, problem: Problem, batch: Batch, rows: Tensor, answers: Answers
) -> Iterator[Minima]:
    """The minima of these rows, in groups that share a smooth problem."""
    dtype = answers.latents.dtype
    plan = planner.plan(request._replace(init=True, underdetermined=False), _SOLVERS[dtype])
    solved = batch if len(rows) == len(batch.targets) else batch.select(rows)
    if problem.loss != L1():
        yield _refine(plan, [(problem, 1.0)], solved, rows, answers)
        return
    residuals = solved.residuals(plan.backend.predict(problem, answers.latents[rows], solved)).abs()
    floor = torch.finfo(dtype).eps ** 0.5 * solved.targets.abs().nanmean(1)
    levels = (residuals.sum(1) / solved.observed().sum(1)).maximum(floor).log2().nan_to_num(0, 0, 0).div(2).round()
    for level in set(levels.tolist()):
        deltas, group = [share * 4**level for share in _SMOOTHING[dtype]], rows[levels == level]
        stages = [(problem._replace(loss=Huber(delta)), 1 / (2 * delta)) for delta in deltas]
        yield _refine(plan, stages, batch.select(group), group, answers)


def _refine(plan: Plan, stages: list[tuple[Problem, float]], batch: Batch, rows: Tensor, answers: Answers) -> Minima:
    """Solve each stage's problem, with its loss scale, from the answers of the stage before."""
    latents, objective, status = (tensor[rows] for tensor in answers)
    for problem, loss_scale in stages:
        weight = batch.weight if loss_scale == 1 else loss_scale * batch.weigh(torch.ones_like(batch.targets[:1]))
        found = solve(plan, problem, batch._replace(init=latents[:, None], weight=weight))
        latents = found.latents.where(found.latents.isfinite(), latents)
    near = (found.status == Status.CONVERGED) & (objective - found.objective <= _NEAR * objective.abs())
    return Minima(rows, problem, loss_scale, latents, (status == Status.CONVERGED) | near)
