"""A projection layer on a snapshot of its weights."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from thesis_ext._ops import cuda, cudnn
from thesis_ext.projection import export
from thesis_ext.projection.archive import pack_archive
from thesis_ext.projection.arguments import Arguments, inspect_for
from thesis_ext.projection.call import Projector, full_precision, is_plain, project
from thesis_ext.projection.closures import closure_tensors
from thesis_ext.projection.decoder import Inspection, substitute
from thesis_ext.projection.eval_view import HALF_DTYPES, EvalView
from thesis_ext.projection.layer import OPTIONS, ManifoldProjection
from thesis_ext.projection.losses import CellLoss
from thesis_ext.projection.options import nested
from thesis_ext.projection.plan import Planner
from thesis_ext.projection.result import Projection
from thesis_ext.projection.snapshot import Snapshot
from thesis_ext.projection.solve import Solution

_MOST_PLANNERS = 64  # One for each shape of context.


class _Outside:
    """Copies of the tensors that the functions reach through closures. A layer's copies share them."""

    def __init__(self) -> None:
        self.pairs: list[tuple[Tensor, Tensor]] = []

    def add(self, tensors: list[Tensor], own: list[Tensor]) -> bool:
        """Returns whether any was new."""
        known = {id(tensor) for tensor in (*own, *(tensor for pair in self.pairs for tensor in pair))}
        new = {id(tensor): tensor for tensor in tensors if id(tensor) not in known}
        self.pairs = [*self.pairs, *((tensor, tensor.detach().clone()) for tensor in new.values())]
        return bool(new)

    def __deepcopy__(self, memo: object) -> "_Outside":
        return copy.copy(self)


class FrozenProjection(Projector):
    """What `ManifoldProjection.freeze` returns. It has its own copy of the weights, and no options to change."""

    archive: Tensor
    _layer: ManifoldProjection

    def __init__(self, layer: ManifoldProjection) -> None:
        super().__init__()
        settings = layer.settings()
        with torch.inference_mode(False), torch.no_grad():
            view, self._outside = EvalView(copy=True), _Outside()
            decoder, shape, operator, loss = problem = layer.problem().map(view)
            # The modules behind methods and partials become submodules, so that they move and save with the layer.
            self.owners = nn.ModuleList(owner for part in problem for owner in _owners(part))
            self.layer = ManifoldProjection(
                decoder,
                shape,
                loss=loss,
                operator=operator,
                solver=settings.solver,
                anchors=layer.anchors,
                starts=settings.starts,
                bounds=settings.bounds and (nested(settings.bounds[0], shape), nested(settings.bounds[1], shape)),
                prior=nested(settings.prior, shape),
                gradient=layer.gradient,
                seed=settings.seed,
                backend=layer.backend,
            )
            self._outside.add(closure_tensors(decoder, operator, loss), self._registered())
        self.latent_shape = shape
        self._planners: dict[object, tuple[Planner, Tensor | None]] = {}
        self._ready: tuple[Planner, Tensor | None] | None = None
        self._captured: dict[int, Planner] = {}  # CUDA graphs read their memory, so they last as long as the layer.
        self.register_load_state_dict_post_hook(_prepare_again)
        self._prepare()

    def _registered(self) -> list[Tensor]:
        return [*self.parameters(), *self.buffers()]

    def _prepare(self) -> None:
        """Build every plan that can be built without a context, or a sample of x for a loss of the user's."""
        self._drop_planners()
        self._settings = self.layer.settings()
        vars(self)["_layer"] = self.layer  # Looking up a submodule takes a microsecond.
        self._ready = None
        copies, inspection = [copy for _, copy in self._outside.pairs if copy.is_floating_point()], None
        like = copies[0].new_empty(0) if copies else torch.empty(0, device="cpu")
        with torch.inference_mode(False), torch.no_grad():
            # A view keeps the real tensors, while torch.export puts fake ones in the modules.
            problem = self.layer.problem().map(view := EvalView())
            self._view = problem, [*view.tensors, *(part for part in problem if isinstance(part, Tensor))]
            if isinstance(problem.loss, CellLoss):
                with suppress(ValueError, AttributeError):  # It needs a context; or else the first call will say why.
                    inspection = self._inspect(Arguments.of(like, *[None] * 6))
                if inspection is not None:
                    with cudnn.exact(inspection.predictions.device):
                        planner, _ = self._ready = self._make_planner(inspection)
                        for request in planner.general_requests():
                            planner.plan(request)
            self._in_kernels = self._ready is not None and self._ready[0].fused is not None
            archive = pack_archive(self._ready[0], self.layer.gradient) if self._ready and self._in_kernels else like
        self.register_buffer("archive", archive, persistent=False)
        self._key = export.register(self)

    def _drop_planners(self) -> None:
        """Another stream may still be reading them."""
        planners = [*self._planners.values(), *([self._ready] if self._ready else [])]
        for device in filter(cuda.is_gpu, {planner.space.device for planner, _ in planners}):
            cuda.runtime.finish_all(device)
        self._planners = {}

    def _inspect(self, arguments: Arguments) -> Inspection:
        problem, own = self._view
        inspection = inspect_for(substitute(problem, self._outside.pairs), self._settings, arguments)
        if self._outside.add(inspection.tensors, own):
            inspection = inspect_for(substitute(problem, self._outside.pairs), self._settings, arguments)
        return inspection

    def _make_planner(self, inspection: Inspection) -> tuple[Planner, Tensor | None]:
        planner = Planner(Snapshot(inspection, self._settings, self.layer.anchors, copy=False), frozen=True)
        return planner, planner.prior[None] if self._settings.has_prior else None

    def planner_for(self, arguments: Arguments) -> tuple[Planner, Tensor | None]:
        """The planner for a call, and its prior."""
        x, context = arguments.x, arguments.context
        if self._ready is not None and not context:
            space = self._ready[0].space  # A decoder without weights follows x's dtype and device.
            if self._in_kernels or (x.dtype in (space.dtype, *HALF_DTYPES) and x.device == space.device):
                return self._ready
        # Where the batch dimensions end follows from which sizes agree, and from all but the first of them.
        forms = [(t.dtype, t.device, t.dim(), t.shape[1:], t.shape[:1] == x.shape[:1]) for t in (x, *context)]
        key = (*forms, arguments.operator is None, x.shape if x.dim() == 1 else None)
        if (found := self._planners.get(key)) is None:
            if len(self._planners) >= _MOST_PLANNERS:
                self._drop_planners()
            with full_precision(x, differentiable=False):
                found = self._planners[key] = self._make_planner(self._inspect(arguments))
        return found

    def _solve(self, arguments: Arguments) -> Projection:
        if torch.compiler.is_compiling() or torch._C._is_tracing():
            inputs = self._key, self.archive, *arguments[:6], list(arguments.context)
            fused = self._in_kernels and (arguments.operator is None or arguments.x.is_cpu)
            if arguments.context:
                fused = bool(export.fused(*inputs).numel() > 0)
            found = export.project(*inputs)
            return Projection(found[0], found[1], found[2], found[3], found[4], found[5], fused)
        return Projection(*self.project(arguments)[0])

    def project(self, arguments: Arguments, known: Solution | None = None) -> tuple[list[Any], Solution]:
        """See `call.project`."""
        planner, prior = self.planner_for(arguments)
        x, inspection, identity = arguments.x, planner.snapshot.inspection, self._layer.gradient == "identity"
        if cuda.is_capturing(x.device):
            self._captured[id(planner)] = planner
        if self._in_kernels and not (x.requires_grad or arguments.has_more_than_init()) and is_plain(x):
            return project(planner, inspection, arguments, prior, identity, in_kernels=True)
        with full_precision(x, torch.is_grad_enabled()):
            return project(planner, inspection, arguments, prior, identity, known)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in OPTIONS:
            raise AttributeError(f"a frozen layer's {name} cannot change; change the layer, and freeze it again")
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def places() -> list[int]:
            return [tensor.data_ptr() for tensor in (*self._registered(), *(copy for _, copy in self._outside.pairs))]

        def moved(copy: Tensor) -> Tensor:
            if copy.is_complex():  # Asked for a real dtype, torch would drop the imaginary part.
                return torch.view_as_complex(moved(torch.view_as_real(copy.resolve_conj())))
            return EvalView()(fn(copy))

        before = places()
        super()._apply(fn, recurse)
        self._outside.pairs = [(original, moved(copy)) for original, copy in self._outside.pairs]
        if places() != before:  # Otherwise the plans stay, since a CUDA graph may be reading them.
            self._prepare()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_planners": {}, "_ready": None, "_view": None, "_captured": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._prepare()


def _owners(function: object) -> list[nn.Module]:
    if isinstance(function, partial):
        parts = (function.func, *function.args, *function.keywords.values())
        return [module for part in parts for module in ([part] if isinstance(part, nn.Module) else _owners(part))]
    return [owner] if isinstance(owner := getattr(function, "__self__", None), nn.Module) else []


def _prepare_again(frozen: FrozenProjection, incompatible_keys: object) -> None:
    frozen._prepare()
