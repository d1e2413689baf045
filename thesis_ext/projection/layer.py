"""The projection layer."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from thesis_ext.projection import arguments
from thesis_ext.projection.anchors import MAX_STARTS
from thesis_ext.projection.cache import Cache
from thesis_ext.projection.decoder_view import DecoderView, full_precision
from thesis_ext.projection.gradients import attach_gradients
from thesis_ext.projection.manifold import Manifold
from thesis_ext.projection.projector import Projector
from thesis_ext.projection.result import Projection
from thesis_ext.projection.settings import Settings
from thesis_ext.projection.solvers import QuasiNewtonSolver, Solver, require_count, require_non_negative


class ManifoldProjection(nn.Module):
    """Maps each point x to the nearest point f(t) on a decoder's manifold, by minimising ‖x − f(t)‖² + prior·‖t‖².

    The decoder is used as it would run in eval mode, and is never changed. A float32 MLP runs in fused native kernels;
    any other module runs the same solver through autograd. The layer's repr says which, and why.

    Args:
        decoder: A module from (batch, *latent_shape) to (batch, *output_shape). It becomes a submodule.
        latent_shape: The shape of one latent. Inferred from `anchors`, or when the decoder begins with a Linear.
        solver: `QuasiNewtonSolver()` by default, or an `AdamSolver`.
        anchors: (count, *latent_shape) latents to start from, such as training codes. By default a seeded sample at the
            decoder's own latent scale; for `AdamSolver`, a seeded draw from N(0, I).
        starts: Starts tried for each point, of which the best is kept. None lets the solver choose.
        bounds: (low, high) on the latent: numbers, arrays shaped like a latent, or None for an open end.
        prior: The weight of ‖t‖².
        gradient: How `points` is differentiated: "implicit", exactly, or "identity", as if it were x (BPDA).
        seed: Seeds the anchors. Torch's global generator is never used.

    The options other than `latent_shape` are attributes of the same names, and may be changed between calls.
    """

    anchors: Tensor | None

    def __init__(
        self,
        decoder: nn.Module,
        latent_shape: int | Sequence[int] | None = None,
        *,
        solver: Solver | None = None,
        anchors: Tensor | None = None,
        starts: int | None = None,
        bounds: tuple[Any, Any] | None = None,
        prior: float = 0.0,
        gradient: Literal["implicit", "identity"] = "implicit",
        seed: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(decoder, nn.Module):
            raise TypeError(f"expected the decoder to be an nn.Module, got {type(decoder).__name__}")
        anchors = None if anchors is None else torch.as_tensor(anchors)
        self.decoder = decoder
        self.latent_shape = arguments.resolve_latent_shape(decoder, latent_shape, anchors)
        self.solver = QuasiNewtonSolver() if solver is None else solver
        self.register_buffer(
            "anchors", None if anchors is None else arguments.checked_anchors(anchors, self.latent_shape)
        )
        self.starts, self.bounds, self.prior, self.gradient, self.seed = starts, bounds, prior, gradient, seed
        self._settings()
        self._cache = Cache()
        self._view: DecoderView | None = None

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The nearest points, in x's shape and dtype. See `solve`."""
        return self.solve(x, mask).points

    def solve(self, x: Tensor, mask: Tensor | None = None, init: Tensor | None = None) -> Projection:
        """Project x, and return the points with their latents, distances and statuses.

        A point that holds an infinity or has nothing observed gets NaN and `Status.INVALID_INPUT`, and only it.

        Args:
            x: (..., *output_shape), in the decoder's dtype or in half precision. NaN means "not observed".
            mask: Booleans that broadcast to x, True where observed.
            init: (..., *latent_shape): one start for each point, in place of the anchors.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._solve)(x, mask, init)
        return self._solve(x, mask, init)

    def _solve(self, x: Tensor, mask: Tensor | None, init: Tensor | None) -> Projection:
        x, settings = arguments.require_tensor("x", x), self._settings()
        if torch.func.debug_unwrap(x) is not x:
            raise RuntimeError("the layer does not support torch.func's transforms; use torch.autograd, and batches")
        differentiable = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(differentiable), full_precision(x.device):
            view = self._view
            if view is None or not view.still_describes(self.decoder):
                view = DecoderView(self.decoder, self.latent_shape, x)
            arguments.check_dtype_and_device(x, view.dtype, view.device)
            with torch.no_grad():
                manifold = Manifold(view, self._cache, settings, self.anchors)
            vars(self).update(_cache=manifold.cache, _view=view if view.lasts else None)
            batch = arguments.batch_shape(x, manifold.output_shape)
            count = math.prod(batch)
            rows = x.reshape(count, *manifold.output_shape)
            if mask is not None:
                mask = arguments.checked_mask(mask, x).reshape(rows.shape)
            if init is not None:
                init = arguments.checked_init(init, batch, self.latent_shape, x.device)
                init = init.reshape(count, math.prod(self.latent_shape))
            with torch.no_grad():
                projector = Projector(manifold, settings, self.anchors)
                result = projector.project(rows.detach(), mask, init)
            if differentiable:
                result = attach_gradients(result, projector, rows, mask, self.gradient == "identity")
            shapes = (x.shape, (*batch, *self.latent_shape), *[batch] * 4)
            shaped = [t if t.shape == shape else t.reshape(shape) for t, shape in zip(result[:-1], shapes, strict=True)]
            return Projection._make([*shaped, result.fused])

    def _settings(self) -> Settings:
        if not isinstance(self.solver, Solver):
            raise TypeError(f"expected solver to be a QuasiNewtonSolver or an AdamSolver, got {self.solver!r}")
        if self.gradient not in ("implicit", "identity"):
            raise ValueError(f"expected gradient to be 'implicit' or 'identity', got {self.gradient!r}")
        return Settings(
            self.latent_shape,
            self.solver,
            None if self.starts is None else require_count("starts", self.starts, MAX_STARTS),
            None if self.bounds is None else arguments.flat_bounds(self.bounds, self.latent_shape),
            require_non_negative("prior", self.prior),
            require_count("seed", self.seed, 2**64 - 1, 0),
        )

    def extra_repr(self) -> str:
        try:
            with torch.inference_mode(False), torch.no_grad():
                obstacle = DecoderView(self.decoder, self.latent_shape, torch.empty(0)).obstacle
        except Exception as error:  # Printing a broken model must still work.
            obstacle = str(error)
        path = "fused" if obstacle is None else f"autograd, because {obstacle}"
        defaults = {"starts": None, "bounds": None, "prior": 0.0, "gradient": "implicit", "seed": 0}
        changed = [
            f"{name}={getattr(self, name)!r}"
            for name, usual in defaults.items()
            if repr(getattr(self, name)) != repr(usual)
        ]
        return ", ".join([f"latent_shape={self.latent_shape}", f"solver={self.solver}", *changed, f"path: {path}"])

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": Cache(), "_view": None}
