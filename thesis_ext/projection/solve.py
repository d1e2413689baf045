"""The forward computation, as a pure function: starts, a race, the search, and an exact finish."""

from typing import NamedTuple

import torch
from torch import Tensor

from thesis_ext._ops import cuda
from thesis_ext._ops.descent import NO_PAUSE, Descent
from thesis_ext._ops.mlp import Prior
from thesis_ext.projection.backends import Fit, Fused
from thesis_ext.projection.default_prior import DefaultPrior
from thesis_ext.projection.plan import Plan
from thesis_ext.projection.problem import Batch, Problem
from thesis_ext.projection.result import Status

_MOST_APPROXIMATE = 60  # A row that needs more evaluations is probably chasing the approximation's errors.
_PRIOR_REVISIONS = 2  # Each about squares the default prior's share of an exact row's objective.


class Solution(NamedTuple):
    """The flat fields of a `Projection`, and the prior that the layer chose, if it chose one."""

    points: Tensor
    latents: Tensor
    distance: Tensor
    objective: Tensor
    evaluations: Tensor
    status: Tensor
    prior: Tensor | None = None  # (rows, dim)


def solve(plan: Plan, problem: Problem, batch: Batch) -> Solution:
    """Solve a batch of at least one row, a chunk at a time."""
    rows, starts = batch.targets.shape[0], plan.starts.per_row if batch.init is None else batch.init.shape[1]
    most = max(1, plan.chunk_jobs // starts)
    if rows <= most:
        return _solve_chunk(plan, problem, batch)
    size = -(-rows // -(-rows // most))  # Equal chunks leave no short one at the end.
    whole: list[Tensor] = []
    for first in range(0, rows, size):
        chunk = slice(first, first + size)
        parts = [part for part in _solve_chunk(plan, problem, batch.select(chunk)) if part is not None]
        whole = whole or [part.new_empty(rows, *part.shape[1:]) for part in parts]
        for into, part in zip(whole, parts, strict=True):
            into[chunk] = part
    return Solution(*whole)


def _solve_chunk(plan: Plan, problem: Problem, batch: Batch) -> Solution:
    if plan.default_prior is not None:
        batch, noise = plan.default_prior.apply(problem, plan.backend, batch)
    starts, detour = plan.starts(batch), None
    if plan.balanced is not None:
        weight, balanced_plan = plan.balanced
        detour = _solve_chunk(balanced_plan, problem, batch._replace(weight=weight))
        starts = torch.cat([starts, detour.latents[:, None].nan_to_num(0.0)], dim=1)

    descent, evaluator = _begin(plan, starts, batch), plan.backend.on(problem, batch)
    if plan.race:
        evaluator.run(descent, plan.race, plan.approximate)
        descent.keep_best()
    evaluator.run(descent, _MOST_APPROXIMATE if plan.approximate else NO_PAUSE, plan.approximate)
    descent.keep_best()
    fit = evaluator.fit(_answers(plan, descent))
    if plan.approximate:
        fit = _finish(plan, problem, batch, descent, fit)
    if plan.default_prior is not None:
        for _ in range(_PRIOR_REVISIONS):
            noise, fit = _revise_prior(plan.default_prior, noise, batch, descent, fit)
            fit = _finish(plan, problem, batch, descent, fit)

    solution = _report(descent, fit, batch, None if plan.default_prior is None else batch.prior)
    return solution if detour is None else solution._replace(evaluations=solution.evaluations + detour.evaluations)


def _begin(plan: Plan, starts: Tensor, batch: Batch) -> Descent:
    prior = Prior(batch.prior, batch.prior_mean)
    if not plan.method.on_gpu and not starts.is_cpu:
        starts, prior = starts.cpu(), Prior(*(None if tensor is None else tensor.cpu() for tensor in prior))
    return Descent(plan.method, starts, prior)


def _answers(plan: Plan, descent: Descent) -> Tensor:
    """The latents to decode. A failed row's are NaN, which the user's functions may refuse."""
    if not descent.may_have_failed or isinstance(plan.backend, Fused):
        return descent.latents
    latents = descent.latents.nan_to_num(0.0)
    return latents if plan.method.bounds is None else latents.clamp(*plan.method.bounds)


def _finish(plan: Plan, problem: Problem, batch: Batch, descent: Descent, fit: Fit) -> Fit:
    """Go on exactly with the rows whose objective is not what the solver saw."""
    place = descent.latents.device
    if not descent.recheck(fit.objective.to(place)):
        return fit
    rows = None if cuda.is_capturing(place) else descent.running() // descent.starts
    evaluator = plan.backend.on(problem, batch)
    evaluator.run(descent, NO_PAUSE)
    descent.keep_best()
    if rows is None:
        return evaluator.fit(_answers(plan, descent))
    if not len(rows):
        return fit
    here = rows.to(batch.targets.device)
    better = plan.backend.on(problem, batch.select(here)).fit(_answers(plan, descent)[rows])
    return Fit(*(into.index_copy_(0, here, values) for into, values in zip(fit, better, strict=True)))


def _revise_prior(prior: DefaultPrior, noise: Tensor, batch: Batch, descent: Descent, fit: Fit) -> tuple[Tensor, Fit]:
    """Weaken the prior, in the batch and in the solver, for the rows that fit far better than it assumed."""
    assert batch.prior is not None and descent.prior.strengths is not None
    latents = descent.latents.to(noise.device)
    misfit = fit.objective - batch.penalty(latents)
    revised = prior.revise(noise, misfit, batch)
    descent.prior.strengths.copy_(batch.prior.copy_(prior.strengths(revised)))
    return revised, fit._replace(objective=(misfit + batch.penalty(latents)).where(revised != noise, fit.objective))


def _report(descent: Descent, fit: Fit, batch: Batch, prior: Tensor | None) -> Solution:
    latents, evaluations, status = descent.latents, descent.evaluations, descent.statuses
    if latents.is_cpu and not fit.points.is_cpu:
        latents, evaluations, status = (tensor.to(fit.points.device) for tensor in (latents, evaluations, status))
    if not batch.complete or batch.weight is not None:
        status = status.masked_fill(batch.targets.isinf().any(1) | ~batch.observed().any(1), Status.INVALID_INPUT)
    elif not descent.may_have_failed:
        return Solution(fit.points, latents, fit.distance, fit.objective, evaluations, status, prior)
    failed = has_failed(status)
    points, latents = (tensor.masked_fill(failed[:, None], torch.nan) for tensor in (fit.points, latents))
    distance, objective = (tensor.masked_fill(failed, torch.nan) for tensor in fit[1:])
    return Solution(points, latents, distance, objective, evaluations, status, prior)


def has_failed(status: Tensor) -> Tensor:
    """Where the results are NaN."""
    return (status == Status.INVALID_INPUT) | (status == Status.NOT_FINITE)
