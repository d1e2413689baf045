"""Choosing the engine for a decoder, and noticing when the decoder has changed."""

import copy
import math

import torch
from torch import Tensor

from thesis_ext._ops import cuda
from thesis_ext._ops.mlp import Activation, pack_mlp
from thesis_ext.projection.cache import Cache
from thesis_ext.projection.decoder_view import DecoderView
from thesis_ext.projection.engines import AutogradEngine, Engine, FlatDecoder, FusedEngine
from thesis_ext.projection.folding import dense_layers
from thesis_ext.projection.recognition import Operation, Trace
from thesis_ext.projection.settings import Bounds, Settings


class Manifold:
    """An engine for the decoder as it is now, and a cache that is valid for it. Build it under `torch.no_grad`."""

    engine: Engine
    output_shape: tuple[int, ...]
    _is_weighted = False

    def __init__(self, view: DecoderView, cache: Cache, settings: Settings, anchors: Tensor | None) -> None:
        self.view = view
        self.fused = view.obstacle is None
        self.capturing = cuda.is_capturing(view.device)
        extra = [] if anchors is None else [anchors]
        if view.trace is not None and self.fused:
            self._prepare_fused(view.trace, cache, settings, extra)
        elif self.capturing:
            raise RuntimeError(f"a CUDA graph can only capture a fused decoder, and this is not one: {view.obstacle}")
        else:
            self._prepare_autograd(cache, settings, extra, settings.bounds)
        self.outputs = math.prod(self.output_shape)

    def weighted(self, weights: Tensor) -> "Manifold | None":
        """The manifold with each output multiplied by its weight; None if it cannot be run on the same path."""
        trace, engine = self.view.trace, self.engine
        if self._is_weighted or (
            self.fused and trace is not None and isinstance(trace.operations[-1].kind, Activation)
        ):
            return None
        other = copy.copy(self)
        other._is_weighted, other.cache = True, self.cache.get("weighted", lambda: Cache(device=self.view.device))
        if isinstance(engine, AutogradEngine):
            other.engine = engine.weighted(weights)
        elif trace is not None:
            operations = [*trace.operations, Operation("norm", (0 * weights, torch.ones_like(weights), weights, None))]
            other.engine = other.cache.get("engine", lambda: FusedEngine(pack_mlp(dense_layers(operations))))
        return other

    def _prepare_fused(self, trace: Trace, cache: Cache, settings: object, extra: list[Tensor]) -> None:
        operations, self.output_shape = trace
        structure = [(kind, parameter, [t is None for t in tensors]) for kind, tensors, parameter in operations]
        weights = [tensor for operation in operations for tensor in operation.tensors if tensor is not None]
        self.cache = cache.refreshed((settings, structure), [*weights, *extra], self.view.device)

        def pack() -> FusedEngine:
            return FusedEngine(pack_mlp(dense_layers(operations)))

        # A graph packs the weights itself, so each replay projects onto the decoder as it then is.
        self.engine = pack() if self.capturing else self.cache.get("engine", pack)

    def _prepare_autograd(self, cache: Cache, settings: object, extra: list[Tensor], bounds: Bounds | None) -> None:
        """Sums of the weights stand in for a copy of a large model; decoded probes show any change to its code."""
        view, dim = self.view, math.prod(self.view.flat.latent_shape)
        latents = torch.arange(1, 3 * dim + 1, dtype=view.dtype, device=view.device).square().sin().view(3, dim)
        if bounds is not None:
            latents = latents.clamp(*torch.tensor(bounds, dtype=view.dtype, device=view.device))
        try:
            probes = view.flat.shaped(latents)
        except (RuntimeError, IndexError) as error:
            expected = f"{view.dtype} latents of shape {view.flat.latent_shape} on {view.device}"
            raise ValueError(f"expected the decoder to accept {expected}, but it raised: {error}") from error
        if not isinstance(probes, Tensor) or probes.shape[:1] != (3,) or probes.dtype != view.dtype:
            found = f"{tuple(probes.shape)} and {probes.dtype}" if isinstance(probes, Tensor) else type(probes).__name__
            raise ValueError(f"expected the decoder to map 3 latents to a {view.dtype} tensor of 3 rows, got {found}")
        self.output_shape = tuple(probes.shape[1:])
        sums = [tensor.sum() for tensor in view.tensors if tensor.layout == torch.strided]
        settings = (settings, self.output_shape, view.dtype, view.device)
        self.cache = cache.refreshed(settings, [*sums, *extra], view.device)
        if not _agree(probes, self.cache.get("probes", lambda: _repeatable(view.flat, latents, probes))):
            self.cache = self.cache.successor(self.cache.settings, self.cache.tensors, view.device)
            self.cache.get("probes", lambda: _repeatable(view.flat, latents, probes))
        rows = self.cache.get("rows_per_pass", lambda: view.flat.rows_per_pass(latents[0]))
        self.engine = AutogradEngine(view.flat, dim, math.prod(self.output_shape), rows)


def _agree(a: Tensor, b: Tensor, rounding: float = 1e-6, slack: float = 0.0) -> bool:
    """Equal up to `rounding` times their size, since not every kernel repeats, and `slack` times their spread."""
    a, b = a.nan_to_num(0.0, 0.0, 0.0), b.nan_to_num(0.0, 0.0, 0.0)
    return bool((a - b).abs().max() <= rounding * a.abs().max() + slack * (a - a.mean(0)).abs().max())


def _repeatable(decoder: FlatDecoder, latents: Tensor, probes: Tensor) -> Tensor:
    if not _agree(probes, decoder.shaped(torch.cat([latents, latents[:1]]))[:3], rounding=1e-4, slack=1e-2):
        raise ValueError(
            "expected the decoder to give one point for one latent in eval mode, but its output is random or depends "
            "on the rest of the batch; if its code reaches Dropout or BatchNorm through a closure, call .eval() on it"
        )
    return probes
