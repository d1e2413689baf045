"""A plan's solver: its preconditioner, and a default tolerance that is as tight as that one is unreliable."""

import math
from functools import partial

from torch import Tensor

from thesis_ext._ops.descent import CLOSE_FIT, Method
from thesis_ext.projection.latent_space import MOST_PRECONDITIONED, LatentSpace
from thesis_ext.projection.losses import L1, CellLoss
from thesis_ext.projection.request import Request
from thesis_ext.projection.solvers import AdamSolver, Solver
from thesis_ext.projection.survey import Survey, typical_anchors

_CAUTION = 0.01  # The default tolerance is at most this times the root of the preconditioner's reliability,
_TIGHTEST = 1e-6  # but no tighter than float32 can reach.
_RELIABLE, _UNRELIABLE_CLOSE_FIT = 1e-2, 0.5  # Below that reliability, it also tightens for all but the roughest fits.
# Where the survey's model of the objective is poor, the solver stops early: at L1's kinks, under a user's loss, which
# may have kinks or a large offset, and through a row's own operator, which the preconditioner has not seen.
_ROUGH_TOLERANCE = 2e-4
_UNSURVEYED_TOLERANCE = 5e-5  # With no survey at all, it stops earlier still.


def choose_method(
    solver: Solver,
    request: Request,
    space: LatentSpace,
    loss: object,
    outputs: int,
    survey: Survey | None,
    anchors: Tensor | None,
) -> Method:
    known_loss = isinstance(loss, CellLoss)
    where = space.dim, space.dtype, space.device
    make = partial(Method, bounds=space.bounds, non_negative=known_loss)
    if isinstance(solver, AdamSolver):
        return make("adam", *where, max_evaluations=solver.steps + 1, schedule=solver.schedule())
    preconditioner, (budget, tolerance) = None, solver.limits(outputs, space.dtype)
    close_fit = CLOSE_FIT
    if survey and space.dim <= MOST_PRECONDITIONED:
        preconditioner = survey.preconditioner
        if solver.tol is None and tolerance > _TIGHTEST:
            tolerance = min(tolerance, max(_TIGHTEST, _CAUTION * math.sqrt(survey.reliability)))
            close_fit = close_fit if survey.reliability >= _RELIABLE else _UNRELIABLE_CLOSE_FIT
    elif space.dim <= MOST_PRECONDITIONED and (given := typical_anchors(space, anchors)):
        preconditioner = given.spread.square().diag()
    if solver.tol is None and (not known_loss or loss == L1() or request.own_operator):
        tolerance = min(tolerance, _ROUGH_TOLERANCE if survey else _UNSURVEYED_TOLERANCE)
    if solver.tol is None and request.uneven:
        tolerance = min(tolerance, _TIGHTEST)
    return make(
        "quasi_newton",
        *where,
        max_evaluations=budget,
        tolerance=tolerance,
        close_fit=close_fit,
        preconditioner=preconditioner,
    )
