"""The forward computation, as a pure function: starts, a race, the search, and an exact finish."""

from typing import NamedTuple

import torch
from torch import Tensor

from thesis_ext._ops import cuda
from thesis_ext._ops.descent import NO_PAUSE, Best, Descent
from thesis_ext._ops.mlp import Prior
from thesis_ext.projection.backends import Fit, Fused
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

    descent, search = _begin(plan, starts, batch), plan.approximation or plan.backend
    if plan.race:
        search.run(problem, descent, batch, plan.race)
        descent.keep_best()
    search.run(problem, descent, batch, NO_PAUSE if plan.approximation is None else _MOST_APPROXIMATE)
    best = descent.keep_best()
    fit = _fit(plan, problem, best.latents, batch, best.may_have_failed)
    if plan.approximation is not None:
        best, fit = _finish(plan, problem, descent, batch, best, fit)

    if plan.default_prior is not None:
        for _ in range(_PRIOR_REVISIONS):
            latents = best.latents.to(noise.device)
            misfit = fit.objective - batch.penalty(latents)
            noise = plan.default_prior.revise(noise, misfit, batch)
            strengths = plan.default_prior.strengths(noise)
            assert batch.prior is not None and descent.prior.strengths is not None
            changed = (strengths != batch.prior).any(1)
            batch.prior.copy_(strengths)
            descent.prior.strengths.copy_(strengths)
            fit = fit._replace(objective=(misfit + batch.penalty(latents)).where(changed, fit.objective))
            best, fit = _finish(plan, problem, descent, batch, best, fit)

    solution = _report(best, fit, batch, batch.prior if plan.default_prior is not None else None)
    return solution if detour is None else solution._replace(evaluations=solution.evaluations + detour.evaluations)


def _begin(plan: Plan, starts: Tensor, batch: Batch) -> Descent:
    if isinstance(plan.backend, Fused):
        return Descent(plan.method, starts, Prior(batch.prior, batch.prior_mean))
    place = plan.method.device  # The CPU, if no kernel can run where the decoder does.
    prior = Prior(*(None if tensor is None else tensor.to(place) for tensor in (batch.prior, batch.prior_mean)))
    return Descent(plan.method, starts.to(place), prior)


def _fit(plan: Plan, problem: Problem, latents: Tensor, batch: Batch, may_have_failed: bool) -> Fit:
    if not isinstance(plan.backend, Fused):
        latents = latents.to(batch.targets.device)
        if may_have_failed:  # The user's functions may refuse NaN.
            latents = latents.nan_to_num(0.0)
            latents = latents if plan.method.bounds is None else latents.clamp(*plan.method.bounds.to(latents.device))
    return plan.backend.fit(problem, latents, batch)


def _finish(plan: Plan, problem: Problem, descent: Descent, batch: Batch, best: Best, fit: Fit) -> tuple[Best, Fit]:
    """Go on exactly with the rows whose objective is not what the solver saw."""
    if not descent.recheck(fit.objective.to(best.latents.device)):
        return best, fit
    rows = None if cuda.is_capturing(best.latents.device) else descent.running() // descent.starts
    plan.backend.run(problem, descent, batch, NO_PAUSE)
    best = descent.keep_best()
    if rows is None:
        return best, _fit(plan, problem, best.latents, batch, best.may_have_failed)
    if len(rows):
        here = rows.to(batch.targets.device)
        better = _fit(plan, problem, best.latents[rows], batch.select(here), best.may_have_failed)
        fit = Fit(*(into.index_copy_(0, here, values) for into, values in zip(fit, better, strict=True)))
    return best, fit


def _report(best: Best, fit: Fit, batch: Batch, prior: Tensor | None) -> Solution:
    latents, evaluations, status, may_have_failed = best
    if latents.device != fit.points.device:
        latents, evaluations, status = (tensor.to(fit.points.device) for tensor in (latents, evaluations, status))
    if not batch.complete or batch.weight is not None:
        status = status.masked_fill(batch.targets.isinf().any(1) | ~batch.observed().any(1), Status.INVALID_INPUT)
    elif not may_have_failed:
        return Solution(fit.points, latents, fit.distance, fit.objective, evaluations, status, prior)
    failed = has_failed(status)
    points, latents = (tensor.masked_fill(failed[:, None], torch.nan) for tensor in (fit.points, latents))
    distance, objective = (tensor.masked_fill(failed, torch.nan) for tensor in fit[1:])
    return Solution(points, latents, distance, objective, evaluations, status, prior)


def has_failed(status: Tensor) -> Tensor:
    """Where the results are NaN."""
    return (status == Status.INVALID_INPUT) | (status == Status.NOT_FINITE)
