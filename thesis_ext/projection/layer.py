"""The projection layer."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from thesis_ext._checks import whole_number
from thesis_ext._exporting import is_exporting
from thesis_ext._ops import cuda
from thesis_ext.projection import options
from thesis_ext.projection.anchors import MAX_STARTS
from thesis_ext.projection.arguments import Arguments, inspect_for
from thesis_ext.projection.call import Projector, full_precision, project
from thesis_ext.projection.decoder import Inspection, MissingContextError, inspect_problem
from thesis_ext.projection.fusion import fuse
from thesis_ext.projection.losses import CellLoss, resolve_loss
from thesis_ext.projection.plan import NOT_WARM, Planner
from thesis_ext.projection.problem import Problem
from thesis_ext.projection.result import Projection
from thesis_ext.projection.settings import Settings
from thesis_ext.projection.snapshot import Snapshot
from thesis_ext.projection.solvers import QuasiNewtonSolver, Solver

if TYPE_CHECKING:
    from thesis_ext.projection.frozen import FrozenProjection

_DEFAULTS = {
    "loss": "l2",
    "starts": None,
    "bounds": None,
    "prior": None,
    "gradient": "implicit",
    "seed": 0,
    "backend": "auto",
}
OPTIONS = ("decoder", "operator", "solver", "anchors", *_DEFAULTS)


class ManifoldProjection(Projector):
    """For each point x, finds the latent t with which a decoder f fits it best, and returns f(t).

    It minimises Σ weight·loss(A f(t), x) + Σ prior·(t − prior_mean)² over the observed cells. The decoder is used as
    it would run in eval mode, and is never changed. Most float32 networks run in fused native kernels; anything else
    runs the same solver through autograd. The layer's repr says which, and why.

    Args:
        decoder: A module or any function from (batch, *latent_shape) to (batch, *output_shape), called as
            `decoder(t, *context)`. A module becomes a submodule.
        latent_shape: The shape of one latent. Inferred from `anchors`, or when the decoder begins with a Linear.
        loss: "l2", "l1", `Huber(delta)`, "bce" for probabilities, "poisson" for rates, or a function of (prediction, x)
            that gives one value for each cell or for each row.
        operator: The A of all rows: a matrix (measurements, outputs), or a function of a batch of points. x then holds
            measurements.
        solver: `QuasiNewtonSolver()` by default, or an `AdamSolver`.
        anchors: (count, *latent_shape) latents to start from, such as those of the training data; of more than 16,384,
            a seeded subset. By default a seeded sample at the decoder's own latent scale.
        starts: Starts run to their end for each point, of which the best is kept; at most 1,024. With None the layer
            chooses a few, and drops all but the best after their first evaluations.
        bounds: (low, high) on the latent: numbers, arrays shaped like a latent, or None for an open end.
        prior: A number, or an array shaped like a latent. None is 0, except that the layer chooses a prior for a row
            with too few observations to determine its latent. A whole point with no operator never gets one, unless it
            has a context and fewer cells than the latent.
        gradient: How `points` is differentiated: "implicit", exactly, or "identity", as if it were x (BPDA).
        seed: Seeds the anchors. Torch's global generator is never used.
        backend: "auto" takes the faster path. "autograd" never fuses, and "fused" raises ValueError if it cannot.

    The options other than `latent_shape` are attributes of the same names, and may be changed between calls. They
    count as constants in the backward pass, apart from the decoder, the loss, the operator and the prior. Nothing
    cached enters a state dict or a pickle.
    """

    anchors: Tensor | None
    decoder: Any

    def __init__(
        self,
        decoder: Callable[..., Tensor],
        latent_shape: int | Sequence[int] | None = None,
        *,
        loss: str | CellLoss | Callable[[Tensor, Tensor], Tensor] = "l2",
        operator: Tensor | Callable[[Tensor], Tensor] | None = None,
        solver: Solver | None = None,
        anchors: Tensor | None = None,
        starts: int | None = None,
        bounds: tuple[Any, Any] | None = None,
        prior: Any = None,
        gradient: Literal["implicit", "identity"] = "implicit",
        seed: int = 0,
        backend: Literal["auto", "fused", "autograd"] = "auto",
    ) -> None:
        super().__init__()
        if not callable(decoder):
            raise TypeError(f"expected the decoder to be a module or a function, got {type(decoder).__name__}")
        anchors = None if anchors is None else torch.as_tensor(anchors)
        self.decoder, self.loss, self.operator = decoder, loss, operator
        self.latent_shape = options.resolve_latent_shape(decoder, latent_shape, anchors)
        self.solver = QuasiNewtonSolver() if solver is None else solver
        self.register_buffer(
            "anchors", None if anchors is None else options.checked_anchors(anchors, self.latent_shape)
        )
        self.starts, self.bounds, self.prior, self.gradient, self.seed = starts, bounds, prior, gradient, seed
        self.backend = backend
        self.problem(), self.settings()
        self._forget()

    def freeze(self) -> "FrozenProjection":
        """A layer with the same `forward` and `solve`, on a snapshot of the weights and the options.

        It does all its set-up now and never checks for changes, so its calls are quicker. It works under
        `torch.compile(fullgraph=True)` and `torch.export`, and in a CUDA graph without a warm-up call. Gradients reach
        its arguments, but not the weights. On the CPU, the search for a large MLP's latents begins on a low-rank
        approximation of it, whose evaluations count in `Projection.evaluations`.
        """
        from thesis_ext.projection.frozen import FrozenProjection

        return FrozenProjection(self)

    def problem(self) -> Problem:
        """The functions, once checked."""
        if not (self.operator is None or isinstance(self.operator, Tensor) or callable(self.operator)):
            raise TypeError(
                f"expected operator to be a torch.Tensor or a function, got {type(self.operator).__name__}; "
                "use torch.as_tensor"
            )
        return Problem(self.decoder, self.latent_shape, self.operator, resolve_loss(self.loss))

    def settings(self) -> Settings:
        """The other options, once checked."""
        if not isinstance(self.solver, Solver):
            raise TypeError(f"expected solver to be a QuasiNewtonSolver or an AdamSolver, got {self.solver!r}")
        if self.gradient not in ("implicit", "identity"):
            raise ValueError(f"expected gradient to be 'implicit' or 'identity', got {self.gradient!r}")
        if self.backend not in ("auto", "fused", "autograd"):
            raise ValueError(f"expected backend to be 'auto', 'fused' or 'autograd', got {self.backend!r}")
        return Settings(
            self.latent_shape,
            self.solver,
            None if self.starts is None else whole_number("starts", self.starts, 1, MAX_STARTS),
            None if self.bounds is None else options.flat_bounds(self.bounds, self.latent_shape),
            options.flat_prior(self.prior, self.latent_shape),
            whole_number("seed", self.seed, 0, 2**64 - 1),
            self.backend,
        )

    def _solve(self, arguments: Arguments) -> Projection:
        if is_exporting() or torch._C._is_tracing():
            raise RuntimeError(
                "ManifoldProjection checks its weights at every call, which cannot be recorded; "
                "export or trace layer.freeze() instead"
            )
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._solve_eagerly)(arguments)
        return self._solve_eagerly(arguments)

    def _solve_eagerly(self, arguments: Arguments) -> Projection:
        problem, settings, differentiable = self.problem(), self.settings(), torch.is_grad_enabled()
        with full_precision(arguments.x, differentiable):
            inspection = self._inspection
            if inspection is None or arguments.context or not inspection.still_describes(problem):
                last = None if self._planner is None else self._planner.snapshot.inspection
                inspection = inspect_for(problem, settings, arguments, last)
            planner = self._planner_for(inspection, settings)
            vars(self).update(_planner=planner, _inspection=inspection if inspection.fingerprint else None)
            prior = planner.prior[None] if settings.has_prior else None
            if isinstance(self.prior, Tensor) and self.prior.requires_grad:
                prior = self.prior.to(planner.prior).expand(self.latent_shape).reshape(1, -1).contiguous()
            return Projection(*project(planner, inspection, arguments, prior, self.gradient == "identity")[0])

    def _planner_for(self, inspection: Inspection, settings: Settings) -> Planner:
        planner, anchors, device = self._planner, self.anchors, inspection.predictions.device
        if cuda.is_capturing(device):
            if planner is None or not planner.snapshot.resembles(inspection, settings, anchors):
                raise RuntimeError(NOT_WARM if inspection.traces else Planner.not_captured(inspection.obstacle))
            self._captured[id(planner)] = planner
            return planner
        if planner is not None and planner.snapshot.matches(inspection, settings, anchors):
            return planner
        if planner is not None and cuda.is_gpu(planner.space.device):
            cuda.runtime.finish_all(planner.space.device)  # Another stream may still be reading what is about to go.
        with torch.no_grad():
            if anchors is not None:
                options.check_anchors(anchors, self.latent_shape)
            return Planner(Snapshot(inspection, settings, anchors))

    def _forget(self) -> None:
        self._planner: Planner | None = None
        self._inspection: Inspection | None = None
        self._captured: dict[int, Planner] = {}  # CUDA graphs read their memory, so they last as long as the layer.

    def __setattr__(self, name: str, value: Any) -> None:
        """The functions may be modules, tensors or neither, and a tensor follows `.to()`."""
        if name in ("decoder", "loss", "operator", "prior") and hasattr(self, name):
            delattr(self, name)
        if name in ("operator", "prior") and type(value) is Tensor:
            self.register_buffer(name, value)
        else:
            super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Anchors are learnt along with the weights, so any number of them loads."""
        if isinstance(anchors := state_dict.get(f"{prefix}anchors"), Tensor) and anchors.shape[1:] == self.latent_shape:
            like = next((t for t in (*self.buffers(), *self.parameters()) if t.is_floating_point()), anchors)
            self.anchors = options.checked_anchors(anchors, self.latent_shape).to(like.device)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_planner": None, "_inspection": None, "_captured": {}}

    def extra_repr(self) -> str:
        try:
            with torch.inference_mode(False), torch.no_grad():
                inspection = inspect_problem(self.problem(), self.settings(), torch.empty(0))
                path = fuse(Snapshot(inspection, self.settings(), None, copy=False)).describe()
        except MissingContextError:
            path = "known after a call with its context" if self._planner is None else self._planner.fusion.describe()
        except Exception as error:  # Printing a broken model must still work.
            path = f"autograd, because {error}"
        shown = {name: repr(getattr(self, name)) for name in _DEFAULTS if name not in self._modules}
        changed = [f"{name}={text}" for name, text in shown.items() if text != repr(_DEFAULTS[name])]
        return ", ".join([f"latent_shape={self.latent_shape}", f"solver={self.solver}", *changed, f"path: {path}"])
