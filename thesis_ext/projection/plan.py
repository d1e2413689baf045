"""Plans: everything that a kind of call needs, chosen in one place and built from one snapshot of the weights."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from thesis_ext._ops import cuda
from thesis_ext._ops import mlp as mlp_ops
from thesis_ext._ops.descent import Method
from thesis_ext._ops.mlp import Dense, Mlp, pack_mlp, quantize_mlp
from thesis_ext.projection.backends import Autograd, Backend, Fused, count_rows_per_pass
from thesis_ext.projection.decoder import Inspection, agree, check_rows_are_independent
from thesis_ext.projection.default_prior import DefaultPrior, underdetermined
from thesis_ext.projection.latent_space import MOST_PRECONDITIONED, LatentSpace
from thesis_ext.projection.losses import L1, L2, CellLoss
from thesis_ext.projection.problem import Batch
from thesis_ext.projection.program import Operation, as_matrix, dense_layers
from thesis_ext.projection.snapshot import Snapshot
from thesis_ext.projection.solvers import AdamSolver, QuasiNewtonSolver, Solver
from thesis_ext.projection.starts import NearestAnchors, Starts
from thesis_ext.projection.survey import Survey, Typical, shuffled, typical_anchors, typical_draw

_GUESS_FROM_DIM = 8  # From here a sample of anchors has gaps, and a linear guess often starts nearer.
_SPARSE_FROM_DIM = 16  # From here a second anchor is no better a start than the first.
_QUANTIZED_TOLERANCE = 1e-4  # The tightest that a search in 16-bit integers reaches on most rows.
_HIDDEN_DECREASE = (
    0.05  # The share of the objective that an unreliable preconditioner may hide at the default tolerance,
)
_TIGHTEST = 1e-6  # and the tolerance that float32 can still reach.
_ROUGH_TOLERANCE = 2e-4  # L1's kinks stop the solver early, and a user's loss may have kinks or a large offset.
_NUDGE = 0.01  # In units of the latents' spread. At the very centre a decoder may be singular, or symmetric.
_RACED_STARTS = 8  # Of a small latent, where anchors cannot be searched. In a large one, the centre does better.
_SURVEY_ROWS = 200  # About how many latents are decoded to find their scale.
_ROWS_SAVED = 10  # About how many decoded latents a preconditioner saves each row.
NOT_WARM = (
    "call the layer once before capturing it in a CUDA graph, with the same options and arguments, "
    "or capture layer.freeze()"
)


class Request(NamedTuple):
    """What about a call decides its plan."""

    init: bool = False
    own_operator: bool = False
    prior_mean: bool = False
    weighted: bool = False
    incomplete: bool = False
    underdetermined: bool = False  # Some row may need the default prior.
    few_rows: bool = False  # Too few to repay a survey of a decoder that needs autograd.


class Plan(NamedTuple):
    backend: Backend
    method: Method
    starts: Starts
    race: int  # Evaluations after which only each row's best start goes on; 0 if all run to their end.
    approximate: bool  # Whether to search on the backend's approximation, and then check and finish exactly.
    balanced: (
        "tuple[Tensor, Plan] | None"  # Weights that even out the cells, and a plan whose answer is one more start.
    )
    default_prior: DefaultPrior | None
    chunk_jobs: int


class Planner:
    """Checks the snapshot's functions, and makes plans for them. Plans share the parts that they have in common."""

    def __init__(self, snapshot: Snapshot, frozen: bool = False) -> None:
        """A `frozen` planner serves many calls, so set-up is always worth its time."""
        inspection, self.settings = snapshot.inspection, snapshot.settings
        self.snapshot, self.frozen, self.has_context = snapshot, frozen, bool(inspection.probe.context)
        like, bounds, prior = inspection.probe.latents, self.settings.bounds, self.settings.prior
        self.space = LatentSpace(
            like.shape[1], like.dtype, like.device, bounds and like.new_tensor(bounds), self.settings.seed
        )
        self.prior = like.new_tensor(prior or 0.0).expand(self.space.dim).contiguous()
        self.cells, self.measured = inspection.predictions[0].numel(), inspection.problem.operator is not None
        self.outputs = math.prod(inspection.point_shape)
        self.operator = self._operator_as_matrix() if snapshot.operations and self.measured else []
        self.layers = dense_layers([*snapshot.operations, *self.operator]) if snapshot.operations else None
        self.obstacle = find_obstacle(inspection, self.layers)
        self.fused: Fused | None = None
        self._plans: dict[Request | tuple[Request, Solver], Plan] = {}

        predictions = inspection.probe.predict(snapshot.problem)
        if self.obstacle is not None or not inspection.fingerprint:
            check_rows_are_independent(snapshot.problem, inspection.probe, predictions)
        if self.obstacle is None and snapshot.operations is not None:
            self.fused = self._pack(snapshot.operations)
            if not agree(predictions.reshape(2, -1), mlp_ops.decode(self.fused.model, like), rounding=1e-4, slack=1e-2):
                self.fused, self.layers, self.obstacle = None, None, "the kernels do not reproduce its output"

    def request(self, batch: Batch) -> Request:
        own_operator, dim = batch.operator is not None, self.space.dim
        needy = self.settings.chooses_prior and underdetermined(batch, dim, self.measured)
        if isinstance(needy, Tensor):
            needy = cuda.is_capturing(needy.device) or bool(needy.any())
        cheap = self.frozen or self.fused_for(own_operator) is not None
        few_rows = not cheap and _ROWS_SAVED * batch.targets.shape[0] < _SURVEY_ROWS + 4 * dim
        weighted, has_mean = batch.weight is not None, batch.prior_mean is not None
        return Request(batch.init is not None, own_operator, has_mean, weighted, not batch.complete, needy, few_rows)

    def plan(self, request: Request, solver: Solver | None = None) -> Plan:
        """The plan for the layer's own solver, or for another."""
        key = request if solver is None else (request, solver)
        if key not in self._plans:
            if cuda.is_capturing(self.space.device):
                obstacle = "it has an operator for each row" if request.own_operator else self.obstacle
                raise RuntimeError(NOT_WARM if obstacle is None else self.not_captured(obstacle))
            with torch.no_grad():
                self._plans[key] = self._choose(request, solver or self.settings.solver)
                if solver is None and self.fused is not None and self.fused.model.on_gpu and not request.own_operator:
                    # A graph may be replayed on any data, so this leaves the layer warm enough for one.
                    general = request._replace(incomplete=True, underdetermined=self.settings.chooses_prior)
                    self._plans.setdefault(general, self._choose(general, self.settings.solver))
            if cuda.is_gpu(self.space.device):
                cuda.runtime.finish(self.space.device)  # The next call may come on another stream.
        return self._plans[key]

    def general_requests(self) -> list[Request]:
        """Those of a CUDA graph, which must suit any data. Any other plan is made from their parts."""
        choices = itertools.product((False, True), {False, self.settings.has_prior}, (False, True))
        return [
            Request(init, False, mean, weighted, True, self.settings.chooses_prior) for init, mean, weighted in choices
        ]

    def repacked(self, plan: Plan, inspection: Inspection) -> Plan:
        """For a CUDA graph, which then packs the weights itself, and projects onto those of each replay."""
        if not isinstance(plan.backend, Fused) or inspection.operations is None:
            raise RuntimeError(self.not_captured(self.obstacle or "it has an operator for each row"))
        with torch.no_grad():
            return plan._replace(backend=self._pack(inspection.operations))

    def _pack(self, operations: Sequence[Operation]) -> Fused:
        decoder = pack_mlp(dense_layers(operations), backward=False) if self.operator else None
        return Fused(pack_mlp(dense_layers([*operations, *self.operator])), decoder)

    def _operator_as_matrix(self) -> list[Operation]:
        operator = self.snapshot.problem.operator
        if callable(operator):
            return [as_matrix(operator, self.prior.new_empty(self.snapshot.inspection.point_shape))]
        return [Operation("linear", (operator, None))]

    def fused_for(self, own_operator: bool) -> Fused | None:
        return None if self.fused is None or (own_operator and self.fused.model.on_gpu) else self.fused

    @staticmethod
    def not_captured(obstacle: str | None) -> str:
        return f"a CUDA graph can only capture a fused decoder, and this is not one: {obstacle}"

    def _choose(
        self, request: Request, solver: Solver, gains: Tensor | None = None, survey: Survey | None = None
    ) -> Plan:
        """Every heuristic is chosen here. docs/architecture.md says what each one gains."""
        fused = self.fused_for(request.own_operator)
        backend: Backend = fused or self.autograd
        survey = survey or (None if self.has_context else self._survey)
        searches = not (request.init or request.own_operator) and survey is not None
        free_choice = isinstance(solver, QuasiNewtonSolver) and not request.init and self.settings.starts is None
        starts = self._starts(request, solver, survey if searches else None, gains)
        race = 0
        if free_choice and starts.per_row > 1:
            race = 3 if self.space.dim < _SPARSE_FROM_DIM else 1

        balanced = None
        may_balance = searches and isinstance(solver, QuasiNewtonSolver) and self.settings.starts != 1
        if survey and may_balance and gains is None and not request.weighted and self._loss == L2() and survey.balanced:
            inner = self._choose(request._replace(underdetermined=False), solver, *survey.balanced)
            balanced, race = (survey.balanced[0].square()[None], inner), 0

        worthwhile = searches or not request.few_rows
        method = self._method(solver, survey if worthwhile else None)
        quantizes = (
            fused and not request.init and not balanced and method.fields.get("tolerance", 0) >= _QUANTIZED_TOLERANCE
        )
        default_prior = None
        if request.underdetermined:
            shared = survey.typical_predictions if survey and not request.own_operator else None
            default_prior = DefaultPrior(self._typical, shared)
        approximate = bool(quantizes and self._quantized)
        backend = fused._replace(approximation=self._quantized) if fused and approximate else backend
        return Plan(
            backend, method, starts, race, approximate, balanced, default_prior, backend.chunk_jobs(method, self.cells)
        )

    def _starts(self, request: Request, solver: Solver, survey: Survey | None, gains: Tensor | None) -> Starts:
        """`survey` is None if anchors cannot be decoded once for all rows."""
        if request.init:
            return Starts(0)
        dim, wanted, anchors = self.space.dim, self.settings.starts, self.snapshot.anchors
        is_adam, at_mean = isinstance(solver, AdamSolver), request.prior_mean
        if is_adam and anchors is None:
            count = wanted or 1
            return Starts(count, None, self.space.normal(count, self.space.generator())[at_mean:], at_mean)
        if survey is None:
            count = wanted or (1 if is_adam or dim >= _GUESS_FROM_DIM else _RACED_STARTS)
            return Starts(count, None, self._spread_out(count)[at_mean:], at_mean)

        bare = anchors is None
        count = wanted or (1 if is_adam else 1 + at_mean + bare * ((dim < _SPARSE_FROM_DIM) + (dim >= _GUESS_FROM_DIM)))
        if count == at_mean:
            return Starts(count, at_prior_mean=True)
        guess = bare and count - at_mean > 1 and dim >= _GUESS_FROM_DIM
        groups = count - at_mean - guess
        nearest = NearestAnchors(
            survey.complete_search(groups, guess) if guess or not request.weighted else None,
            survey.weighted_search(groups) if request.weighted or request.incomplete else None,
            survey.decode,
            gains,
            None if self._loss == L2() else _range(survey.typical_predictions),
        )
        # Under a loss of the user's, x need not be in the predictions' units, and its nearest anchor may be far.
        doubtful = not (wanted or is_adam or isinstance(self._loss, CellLoss))
        return Starts(count + doubtful, nearest, self._typical.mean if doubtful else None, at_mean)

    def _spread_out(self, count: int) -> Tensor:
        """The mean latent, and then typical ones."""
        _, mean, spread = self._typical
        offsets = spread * self.space.normal(count + 1, self.space.generator())
        given = [] if self.snapshot.anchors is None else [shuffled(self.space, self.snapshot.anchors, count)]
        return torch.cat([mean + _NUDGE * offsets[:1], *given, mean + offsets[1:]])[:count]

    def _method(self, solver: Solver, survey: Survey | None) -> Method:
        space, known_loss = self.space, isinstance(self._loss, CellLoss)
        where = space.dim, space.dtype, space.device
        make = partial(Method, bounds=space.bounds, non_negative=known_loss)
        if isinstance(solver, AdamSolver):
            return make("adam", *where, max_evaluations=solver.steps + 1, table=solver.schedule())
        table, (budget, tolerance) = None, solver.limits(max(self.cells, self.outputs), space.dtype)
        if survey and space.dim <= MOST_PRECONDITIONED:
            table = survey.preconditioner
            if solver.tol is None and tolerance > _TIGHTEST:
                tolerance = min(tolerance, max(_TIGHTEST, _HIDDEN_DECREASE * survey.reliability))
        elif space.dim <= MOST_PRECONDITIONED and (given := typical_anchors(space, self.snapshot.anchors)):
            table = given.spread.square().diag()
        if solver.tol is None and (not known_loss or self._loss == L1()):
            tolerance = min(tolerance, _ROUGH_TOLERANCE)
        return make("quasi_newton", *where, max_evaluations=budget, tolerance=tolerance, table=table)

    @property
    def _loss(self) -> object:
        return self.snapshot.inspection.problem.loss

    @cached_property
    def autograd(self) -> Autograd:
        return Autograd(count_rows_per_pass(self.snapshot.problem, self.snapshot.inspection.probe))

    @cached_property
    def _quantized(self) -> Mlp | None:
        return self.fused and quantize_mlp(self.fused.model)

    @cached_property
    def _survey(self) -> Survey:
        weights = sum(layer.weight.numel() for layer in self.layers) if self.fused and self.layers else None
        decode = partial((self.fused or self.autograd).predict, self.snapshot.problem)
        return Survey(decode, self.space, self.cells, weights, self.snapshot.anchors, self.prior)

    @cached_property
    def _typical(self) -> Typical:
        """With a context there is no survey: the anchors tell, or else the latents are taken to be N(0, I)."""
        if not self.has_context:
            return self._survey.typical
        return typical_anchors(self.space, self.snapshot.anchors) or typical_draw(
            self.space, torch.ones_like(self.prior)
        )


def find_obstacle(inspection: Inspection, layers: Sequence[Dense] | None) -> str | None:
    """Why the fused kernels cannot run the inspected problem, whose operations fold into `layers`; None if they can."""
    if not layers:
        return inspection.obstacle
    dtype = inspection.predictions.dtype
    return mlp_ops.obstacle("search", layers) if dtype == torch.float32 else f"it is in {dtype}"


def _range(sample: Tensor) -> tuple[Tensor, Tensor]:
    """Limits for each cell, well beyond those of a sample."""
    low, high = sample.nan_to_num(math.inf).amin(0), sample.nan_to_num(-math.inf).amax(0)
    return 2 * low - high, 2 * high - low
