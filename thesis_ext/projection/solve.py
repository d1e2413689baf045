"""The forward computation, as a pure function: starts, a race, the search, and an exact finish."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from thesis_ext._ops import gpu_solve
from thesis_ext._ops.decode import Prior, decode
from thesis_ext._ops.descent import NO_PAUSE, Descent
from thesis_ext.projection.backends import Fit, Fused
from thesis_ext.projection.default_prior import DefaultPrior
from thesis_ext.projection.plan import Plan
from thesis_ext.projection.problem import Batch, Problem
from thesis_ext.projection.result import Status

_ON_STAND_IN = 14  # Further steps there would mostly fit its errors.
_MOST_APPROXIMATE = 60  # A row that needs more evaluations is probably chasing the approximation's errors.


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
    chunks = (slice(first, first + size) for first in range(0, rows, size))
    return _joined(rows, ((chunk, _solve_chunk(plan, problem, batch.select(chunk))) for chunk in chunks))


def _joined(rows: int, pieces: Iterable[tuple[Tensor | slice, Solution]]) -> Solution:
    """A piece without a prior has one of zero."""
    whole: list[Tensor] = []
    for chosen, piece in pieces:
        parts = [part for part in piece if part is not None]
        whole = whole or [part.new_empty(rows, *part.shape[1:]) for part in parts[:6]]
        whole += [part.new_zeros(rows, *part.shape[1:]) for part in parts[len(whole) :]]
        for into, part in zip(whole, parts, strict=False):
            into[chosen] = part
    return Solution(*whole)


def _solve_chunk(plan: Plan, problem: Problem, batch: Batch) -> Solution:
    if plan.folded is None:
        return _search(plan, problem, batch)
    reduce, folded = plan.folded
    if batch.complete:
        found = _search(folded, problem, batch._replace(targets=reduce(batch.targets)))
        return found._replace(**plan.backend.on(problem, batch).fit(found.latents)._asdict())
    if isinstance(plan.backend, Fused) and plan.backend.model.on_gpu:
        # Rows that are not whole fail in the folded search, and the kernel then searches for those alone.
        return _search(plan, problem, batch, _search(folded, problem, batch._replace(targets=reduce(batch.targets))))
    # A row's answer does not depend on whether the others are whole.
    is_whole = batch.targets.isfinite().all(1)
    whole, rest = is_whole.nonzero()[:, 0], (~is_whole).nonzero()[:, 0]
    pieces = [(whole, _solve_chunk(plan, problem, batch.select(whole)._replace(complete=True)))] if len(whole) else []
    pieces += [(rest, _search(plan, problem, batch.select(rest)))] if len(rest) else []
    return _joined(len(is_whole), pieces)


def _search(plan: Plan, problem: Problem, batch: Batch, known: Solution | None = None) -> Solution:
    starts, balanced = plan.starts(batch), None
    if plan.balanced is not None:
        weight, balanced_plan = plan.balanced
        balanced = _search(balanced_plan, problem, batch._replace(weight=weight))
        starts = torch.cat([starts, balanced.latents[:, None].nan_to_num(0.0)], dim=1)
    if isinstance(plan.backend, Fused) and plan.backend.model.on_gpu:
        solution = _solve_in_one_launch(plan, plan.backend, problem, batch, starts, known)
    else:
        solution = _descend(plan, problem, batch, starts)
        if plan.default_prior is not None:
            solution = _regularise(plan, plan.default_prior, problem, batch, starts, solution)
    return solution if balanced is None else solution._replace(evaluations=solution.evaluations + balanced.evaluations)


def _solve_in_one_launch(
    plan: Plan, fused: Fused, problem: Problem, batch: Batch, starts: Tensor, known: Solution | None
) -> Solution:
    """What the functions below do, with the rows of each step chosen on the GPU, so that the host never waits.

    Rows that did not fail in `known` keep their latents.
    """
    observed = fused.observe(problem, batch)
    points, latents, *rest = gpu_solve.solve(
        (plan.approximate and fused.approximation) or fused.model,
        plan.method,
        starts,
        observed,
        Prior(batch.prior, batch.prior_mean),
        race=plan.race,
        most_approximate=_MOST_APPROXIMATE,
        rule=plan.default_prior and plan.default_prior.rule(problem, batch),
        known=known and (known.latents, known.evaluations, known.status),
        with_points=fused.decoder is None,
    )
    if fused.decoder is not None:  # A failed row's latent is NaN, which must also reach cells that do not depend on it.
        points = decode(fused.decoder, latents, observed.context).add_(latents[:, :1], alpha=0)
    return Solution._make([points, latents, *rest])


def _descend(plan: Plan, problem: Problem, batch: Batch, starts: Tensor) -> Solution:
    descent, evaluator = _begin(plan, starts, batch), plan.backend.on(problem, batch)
    first = evaluator if plan.stand_in is None else plan.stand_in.on(problem, batch)
    if plan.race:
        first.run(descent, plan.race, plan.approximate)
        descent.keep_best()
    if plan.stand_in is not None:
        first.run(descent, _ON_STAND_IN, plan.approximate)
        descent.resume()
    evaluator.run(descent, _MOST_APPROXIMATE if plan.approximate else NO_PAUSE, plan.approximate)
    descent.keep_best()
    fit = evaluator.fit(_answers(plan, descent))
    if plan.approximate and descent.recheck(fit.objective):
        # The rows whose objective the approximation missed go on exactly.
        rows = descent.running() // descent.starts
        evaluator.run(descent, NO_PAUSE)
        descent.keep_best()
        for into, exact in zip(
            fit, plan.backend.on(problem, batch.select(rows)).fit(descent.latents[rows]), strict=True
        ):
            into[rows] = exact
    return _report(descent, fit, batch)


def _regularise(
    plan: Plan, prior: DefaultPrior, problem: Problem, batch: Batch, starts: Tensor, free: Solution
) -> Solution:
    """Solve the under-determined rows again, under the default prior. `free` has their answers without one."""
    needs_prior, strengths = prior.is_underdetermined(problem, batch, free.latents), torch.zeros_like(free.latents)
    if not len(rows := needs_prior.nonzero()[:, 0]):
        return free._replace(prior=strengths)
    batch, limit = prior.apply(problem, plan.backend, batch.select(rows), free.objective[rows])
    regularised = _descend(plan, problem, batch, starts[rows])
    spent = free.evaluations[rows] + regularised.evaluations
    fits = (regularised.objective - batch.penalty(regularised.latents) <= limit) & prior.is_plausible(
        batch, regularised.latents
    )
    for into, values in zip((*free[:6], strengths), (*regularised[:6], batch.prior), strict=True):
        assert values is not None
        into[rows] = values.where(fits.view(-1, *[1] * (values.dim() - 1)), into[rows])
    free.evaluations[rows] = spent
    return free._replace(prior=strengths)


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


def _report(descent: Descent, fit: Fit, batch: Batch) -> Solution:
    latents, evaluations, status = descent.latents, descent.evaluations, descent.statuses
    if latents.is_cpu and not fit.points.is_cpu:
        latents, evaluations, status = (tensor.to(fit.points.device) for tensor in (latents, evaluations, status))
    if not batch.complete or batch.weight is not None:
        status = status.masked_fill(batch.targets.isinf().any(1) | ~batch.observed().any(1), Status.INVALID_INPUT)
    elif not descent.may_have_failed:
        return Solution(fit.points, latents, fit.distance, fit.objective, evaluations, status)
    failed = has_failed(status)
    points, latents = (tensor.masked_fill(failed[:, None], torch.nan) for tensor in (fit.points, latents))
    distance, objective = (tensor.masked_fill(failed, torch.nan) for tensor in fit[1:])
    return Solution(points, latents, distance, objective, evaluations, status)


def has_failed(status: Tensor) -> Tensor:
    """Where the results are NaN."""
    return (status == Status.INVALID_INPUT) | (status == Status.NOT_FINITE)
