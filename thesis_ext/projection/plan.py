"""Plans: everything that a kind of call needs, chosen in one place and built from one snapshot of the weights."""

import itertools
import math
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from thesis_ext._ops import cuda
from thesis_ext._ops.descent import Method
from thesis_ext._ops.program import as_layers
from thesis_ext.projection import low_rank
from thesis_ext.projection.anchors import LinearMap
from thesis_ext.projection.backends import Autograd, Backend, Fused, count_rows_per_pass
from thesis_ext.projection.decoder import Inspection
from thesis_ext.projection.default_prior import DefaultPrior, underdetermined
from thesis_ext.projection.folding import Folding, fold
from thesis_ext.projection.fusion import fuse, lower_snapshot
from thesis_ext.projection.latent_space import MOST_PRECONDITIONED, LatentSpace, find_balance
from thesis_ext.projection.losses import L2, CellLoss
from thesis_ext.projection.problem import Batch
from thesis_ext.projection.request import Request, inspect_weights
from thesis_ext.projection.snapshot import Snapshot
from thesis_ext.projection.solvers import AdamSolver, Solver
from thesis_ext.projection.starts import NearestAnchors, Starts
from thesis_ext.projection.survey import Survey, Typical, shuffled, typical_anchors, typical_draw
from thesis_ext.projection.tolerance import choose_method
from thesis_ext.projection.tracing import Lowered, NotFusedError

_GUESS_FROM_DIM = 8  # From here a sample of anchors has gaps, and a linear guess often starts nearer.
_SPARSE_FROM_DIM = 16  # From here a second anchor is no better a start than the first.
_CROWDED = 16  # With fewer cells for each coordinate, minima are many and alike, and take longer to tell apart.
_QUANTIZED_TOLERANCE = 5e-5  # The tightest that a search in 16 bits brings most rows near.
_NUDGE = 0.01  # In units of the latents' spread. At the very centre a decoder may be singular, or symmetric.
_RACED_STARTS = 8  # Of a small latent, where anchors cannot be searched. In a large one, the centre does better.
_NEARLY_SINGULAR = 2e-5  # Below this reliability a decoder has plateaus, on which a race cannot tell the best start,
_THOROUGH_STARTS = 4  # so this many run to their end.
_SOME_ANCHORS, _FEW_ANCHORS = 1024, 256  # Beside the guess: for a whole row, and for one with weights.
_STAND_IN_BUDGET = 100  # Under a smaller budget, a stand-in would leave the decoder itself too few evaluations.
_SURVEY_ROWS = 200  # About how many latents are decoded to find their scale.
_ROWS_SAVED = 10  # About how many decoded latents a preconditioner saves each row.
NOT_WARM = (
    "call the layer once before capturing it in a CUDA graph, with the same options and arguments, "
    "or capture layer.freeze()"
)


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
    stand_in: Fused | None = None  # Where the search begins.
    folded: "tuple[LinearMap, Plan] | None" = None  # For whole rows: what makes their shorter targets, and its plan.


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
        self.nan = like.new_full((), math.nan)  # For masks. On a GPU, a Python number would cost a launch in each call.
        self.cells, self.measured = inspection.predictions[0].numel(), inspection.problem.operator is not None
        self.outputs = math.prod(inspection.point_shape)
        self.fusion = fuse(snapshot)
        self.fused, self.obstacle = self.fusion.kernels, self.fusion.obstacle
        self.layers = self.fusion.lowered and as_layers(self.fusion.lowered.model)
        self._plans: dict[Request | tuple[Request, Solver], Plan] = {}

    def is_sync_free(self, own_operator: bool) -> bool:
        """Whether the host must not read x, which would wait for the GPU: in a CUDA graph, or for a frozen layer."""
        if not cuda.is_gpu(self.space.device):
            return False
        return (self.frozen and self.fused_for(own_operator) is not None) or cuda.is_capturing(self.space.device)

    def request(self, batch: Batch) -> Request:
        own_operator, dim = batch.operator is not None, self.space.dim
        sync_free = self.is_sync_free(own_operator)
        too_few = self.settings.chooses_prior and (sync_free or underdetermined(batch, dim, self.measured))
        too_few = bool(too_few.any()) if isinstance(too_few, Tensor) else too_few
        fused = self.fused_for(own_operator)
        cheap = self.frozen or (fused is not None and fused.sites == 1)
        few_rows = not cheap and _ROWS_SAVED * batch.targets.shape[0] < _SURVEY_ROWS + 4 * dim
        unchecked = sync_free or (fused is not None and fused.model.on_gpu)  # So the layer agrees with its frozen form.
        has_zeros, uneven = (False, False) if batch.weight is None else inspect_weights(batch.weight, unchecked)
        incomplete = has_zeros or not batch.complete
        weighted, has_mean = batch.weight is not None, batch.prior_mean is not None
        return Request(batch.init is not None, own_operator, has_mean, weighted, incomplete, too_few, uneven, few_rows)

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
                    general = request._replace(
                        incomplete=True, underdetermined=self.settings.chooses_prior, uneven=request.weighted
                    )
                    self._plans.setdefault(general, self._choose(general, self.settings.solver))
            if cuda.is_gpu(self.space.device):
                cuda.runtime.finish(self.space.device)  # The next call may come on another stream.
        return self._plans[key]

    def general_requests(self) -> list[Request]:
        """Those of a CUDA graph, which must suit any data. Any other plan is made from their parts."""
        choices = itertools.product((False, True), {False, self.settings.has_prior}, (False, True))
        return [
            Request(init, False, mean, weighted, True, self.settings.chooses_prior, weighted)
            for init, mean, weighted in choices
        ]

    def repacked(self, plan: Plan, inspection: Inspection) -> Plan:
        """For a CUDA graph, which then packs the weights itself, and projects onto those of each replay."""
        if not isinstance(plan.backend, Fused) or not inspection.traces:
            raise RuntimeError(self.not_captured(self.obstacle or "it has an operator for each row"))
        try:
            with torch.no_grad():
                now = Snapshot(inspection, self.settings, None, copy=False)
                fused = Fused.of(lower_snapshot(now, self.snapshot.indices))
        except NotFusedError as error:
            raise RuntimeError(f"this layer cannot be captured, because {error}") from None
        return plan._replace(backend=fused, folded=None)

    def fused_for(self, own_operator: bool) -> Fused | None:
        return None if self.fused is None or (own_operator and self.fused.model.on_gpu) else self.fused

    @staticmethod
    def not_captured(obstacle: str | None) -> str:
        return f"a CUDA graph can only capture a fused decoder, and this is not one: {obstacle}"

    def _choose(self, request: Request, solver: Solver) -> Plan:
        """docs/architecture.md says what each choice gains."""
        fused, folded = self.fused_for(request.own_operator), None
        # Adam descends the objective's root, which the constant changes.
        is_plain = not (request.weighted or request.own_operator or isinstance(solver, AdamSolver))
        if fused and is_plain and self._folding:
            (reduce, kernels), survey = self._folding
            whole = request._replace(incomplete=False, underdetermined=False)
            folded = reduce, self._search(whole, solver, survey, kernels, balances=False)
            if not request.incomplete:
                jobs = fused.chunk_jobs(folded[1].method, self.cells) * max(1, folded[1].starts.per_row)
                return folded[1]._replace(backend=fused, chunk_jobs=jobs, folded=folded)
        return self._search(request, solver, None if self.has_context else self._survey, fused)._replace(folded=folded)

    def _search(
        self,
        request: Request,
        solver: Solver,
        survey: Survey | None,
        fused: Fused | None,
        gains: Tensor | None = None,
        balances: bool = True,
    ) -> Plan:
        """With `gains`, the plan for the cells evened out by them."""
        # Anchors are decoded once for all rows, so they cannot serve rows with their own context or operator.
        searched = None if request.init or request.own_operator else survey
        count, race = self._count_starts(request, solver, searched)
        starts = self._starts(request, solver, searched, count, gains)
        balanced = self._balanced(request, solver, searched) if searched and balances and gains is None else None
        surveyed, outputs = survey if searched or not request.few_rows else None, max(self.cells, self.outputs)
        method = choose_method(solver, request, self.space, self._loss, outputs, surveyed, self.snapshot.anchors)

        is_loose = not (request.init or balanced) and method.fields.get("tolerance", 0) >= _QUANTIZED_TOLERANCE
        approximate = bool(fused and is_loose and fused.approximation)
        backend: Backend = fused or self.autograd
        default_prior = None
        if request.underdetermined:
            shared = survey.typical_predictions if survey and not request.own_operator else None
            default_prior = DefaultPrior(self._typical, shared)
        jobs = backend.chunk_jobs(method, self.cells)
        has_budget = method.name == "quasi_newton" and method.max_evaluations >= _STAND_IN_BUDGET
        begins_cheaply = self.frozen and has_budget and searched and fused is self.fused and not balanced
        stand_in = self._stand_in if begins_cheaply and gains is None else None
        race = 0 if balanced else race
        return Plan(backend, method, starts, race, approximate, balanced, default_prior, jobs, stand_in)

    def _count_starts(self, request: Request, solver: Solver, searched: Survey | None) -> tuple[int, int]:
        """How many starts a row gets, and after how many evaluations only the best goes on; 0 if all run to the end."""
        dim, bare = self.space.dim, self.snapshot.anchors is None
        if request.init or self.settings.starts or isinstance(solver, AdamSolver):
            return 0 if request.init else self.settings.starts or 1, 0
        if searched is None:
            count = _RACED_STARTS if dim < _GUESS_FROM_DIM or not bare else 1
        elif bare and dim < min(self.cells, MOST_PRECONDITIONED) and searched.reliability < _NEARLY_SINGULAR:
            return _THOROUGH_STARTS + request.prior_mean, 0
        else:
            count = 1 + (dim < _SPARSE_FROM_DIM) + (bare and dim >= _GUESS_FROM_DIM) + request.prior_mean
        # Under a loss of the user's, x need not be in the predictions' units, so the mean latent races too.
        count += searched is not None and not isinstance(self._loss, CellLoss)
        if count == 1 or dim >= _SPARSE_FROM_DIM:
            return count, int(count > 1)
        return count, 8 if dim >= _GUESS_FROM_DIM and self.cells < _CROWDED * dim else 3

    def _starts(
        self, request: Request, solver: Solver, searched: Survey | None, count: int, gains: Tensor | None
    ) -> Starts:
        bare, at_mean = self.snapshot.anchors is None, request.prior_mean
        if count <= at_mean:
            return Starts(count, at_prior_mean=at_mean)
        if bare and isinstance(solver, AdamSolver):
            return Starts(count, None, self.space.normal(count, self.space.generator())[at_mean:], at_mean)
        if searched is None:
            return Starts(count, None, self._spread_out(count)[at_mean:], at_mean)
        at_centre = count - at_mean > 1 and not isinstance(self._loss, CellLoss)
        guess = bare and count - at_mean - at_centre > 1 and self.space.dim >= _GUESS_FROM_DIM
        groups = count - at_mean - at_centre - guess
        # With every cell to go by, the guess does the work of most anchors. With gaps, each anchor counts.
        sparse = guess and request.weighted and not request.uneven and not cuda.is_gpu(self.space.device)
        nearest = NearestAnchors(
            searched.complete_search(groups, guess, _SOME_ANCHORS if guess else None)
            if guess or not request.weighted
            else None,
            searched.weighted_search(groups) if request.incomplete or (request.weighted and not sparse) else None,
            searched.weighted_search(groups, _FEW_ANCHORS) if sparse else None,
            searched.decode,
            gains,
            None if self._loss == L2() else _range(searched.typical_predictions),
        )
        return Starts(count, nearest, self._spread_out(1) if at_centre else None, at_mean)

    def _balanced(self, request: Request, solver: Solver, survey: Survey) -> "tuple[Tensor, Plan] | None":
        """Where a few cells dwarf the rest, they choose the anchor and leave the solver in a narrow, winding valley."""
        if isinstance(solver, AdamSolver) or self.settings.starts == 1 or request.weighted or self._loss != L2():
            return None
        if survey.balanced is None:
            return None
        gains, evened = survey.balanced
        return gains.square()[None], self._search(
            request._replace(underdetermined=False), solver, evened, self.fused, gains
        )

    def _spread_out(self, count: int) -> Tensor:
        """The mean latent, and then typical ones."""
        _, mean, spread = self._typical
        offsets = spread * self.space.normal(count + 1, self.space.generator())
        given = [] if self.snapshot.anchors is None else [shuffled(self.space, self.snapshot.anchors, count)]
        return torch.cat([mean + _NUDGE * offsets[:1], *given, mean + offsets[1:]])[:count]

    @property
    def _loss(self) -> object:
        return self.snapshot.inspection.problem.loss

    @cached_property
    def autograd(self) -> Autograd:
        return Autograd(count_rows_per_pass(self.snapshot.problem, self.snapshot.inspection.probe))

    @cached_property
    def _survey(self) -> Survey:
        return self._survey_of(self.fused or self.autograd, self.cells)

    def _survey_of(self, backend: Fused | Autograd, cells: int) -> Survey:
        products = backend.products if isinstance(backend, Fused) and backend.sites == 1 else None
        decode = partial(backend.predict, self.snapshot.problem)
        return Survey(decode, self.space, cells, products, self.snapshot.anchors, self.prior)

    @cached_property
    def _stand_in(self) -> Fused | None:
        lowered, fused = self.fusion.lowered, self.fused
        if lowered is None or fused is None or fused.sites > 1 or fused.model.on_gpu:
            return None
        latents = self._survey.candidates(low_rank.SAMPLE)[: low_rank.SAMPLE]
        if len(latents) < low_rank.SAMPLE // 2:
            return None
        model = low_rank.stand_in(lowered.model, latents, self.space.generator())
        return None if model is None else Fused.of(Lowered(model, None, model, None))

    @cached_property
    def _folding(self) -> tuple[Folding, Survey | None] | None:
        if self.fused is None or self.fusion.lowered is None or self._loss != L2() or self.cells < 3 * self.space.dim:
            return None
        folding = fold(self.fusion.lowered)
        if folding is None or self.has_context:
            return folding and (folding, None)
        survey = self._survey_of(folding.kernels, folding.kernels.model.outputs)
        # Folding would mix the few cells that dwarf the rest into all the others.
        is_even = find_balance(self._survey.decode(survey.typical.latents), self.space.dim) is None
        return (folding, survey) if is_even else None

    @cached_property
    def _typical(self) -> Typical:
        """With a context there is no survey: the anchors tell, or else the latents are taken to be N(0, I)."""
        if not self.has_context:
            return self._survey.typical
        return typical_anchors(self.space, self.snapshot.anchors) or typical_draw(
            self.space, torch.ones_like(self.prior)
        )


def _range(sample: Tensor) -> tuple[Tensor, Tensor]:
    """Limits for each cell, well beyond those of a sample."""
    low, high = sample.nan_to_num(math.inf).amin(0), sample.nan_to_num(-math.inf).amax(0)
    return 2 * low - high, 2 * high - low
