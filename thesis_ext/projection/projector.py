"""The forward computation: choose starts, solve, keep each point's best, a chunk of rows at a time."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from thesis_ext._ops import cuda
from thesis_ext._ops.solve import Method
from thesis_ext.projection import latent_space
from thesis_ext.projection.anchors import MAX_ANCHORS, CompleteSearch, MaskedSearch, default_anchor_count
from thesis_ext.projection.descent import GUESS_FROM_DIM, Descent, default_starts, may_approximate
from thesis_ext.projection.engines import Engine
from thesis_ext.projection.latent_space import Decode, LatentSpace, Scale
from thesis_ext.projection.manifold import Manifold
from thesis_ext.projection.result import Projection, Status
from thesis_ext.projection.solvers import AdamSolver, Solver


@dataclass(frozen=True)
class Settings:
    """The layer's options, checked."""

    latent_shape: tuple[int, ...]
    solver: Solver
    starts: int | None
    bounds: tuple[tuple[float, ...], tuple[float, ...]] | None  # Flat lower and upper bounds.
    prior: float
    seed: int


def observed_only(x: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Rows of x as flat targets: in the decoder's dtype, and NaN wherever the mask is False."""
    targets = x.to(dtype) if mask is None else x.to(dtype).where(mask, torch.nan)
    return targets.reshape(len(x), -1)


class Projector:
    """Projects onto one `Manifold`. Whatever it derives from the decoder goes through the manifold's cache."""

    def __init__(self, manifold: Manifold, settings: Settings, anchors: Tensor | None) -> None:
        self.manifold, self.engine, self.cache = manifold, manifold.engine, manifold.cache
        self.settings, self.anchors = settings, anchors
        self.space = self.cache.get("space", self._space)
        self.method = self.cache.get("method", self._method)

    def project(self, x: Tensor, mask: Tensor | None, init: Tensor | None) -> Projection:
        """Project x, (rows, *output_shape), from `init`, (rows, dim), if given. Points and latents come back flat."""
        starts = self._start_count() if init is None else 1
        size = max(1, self.engine.chunk_jobs(self.method) // starts)
        if 0 < len(x) <= size:
            return self._project_chunk(x, mask, init)
        size = -(-len(x) // max(1, -(-len(x) // size)))  # Equal chunks leave no short one at the end.
        whole = self._allocate(x)
        for first in range(0, len(x), max(1, size)):
            rows = slice(first, first + size)
            part = self._project_chunk(x[rows], *(None if other is None else other[rows] for other in (mask, init)))
            for into, values in zip(whole[:-1], part[:-1], strict=True):
                into[rows] = values
        return whole

    def _allocate(self, x: Tensor) -> Projection:
        rows, real = len(x), self.space.dtype
        return Projection(
            x.new_empty(rows, self.manifold.outputs),
            x.new_empty(rows, self.space.dim, dtype=real),
            x.new_empty(rows, dtype=real),
            x.new_empty(rows, dtype=real),
            x.new_empty(rows, dtype=torch.int32),
            x.new_empty(rows, dtype=torch.int32),
            self.manifold.fused,
        )

    def _project_chunk(self, x: Tensor, mask: Tensor | None, init: Tensor | None) -> Projection:
        targets = observed_only(x, mask, self.space.dtype)
        # The common case is no NaN and no infinity. A CUDA graph cannot look, and may be replayed on any data.
        complete = not self.manifold.capturing and bool(targets.sum().isfinite())
        if init is None:
            descent = Descent(self.engine, self.method, self._approximation(), race=self.settings.starts is None)
            starts = self._starts(targets, complete)
        else:
            descent, starts = Descent(self.engine, self.method), init.to(self.space.dtype)[:, None]
        latents, points, squares, evaluations, status = descent.run(targets, starts)
        if not complete:
            invalid = targets.isinf().any(1) | targets.isnan().all(1)
            status = status.masked_fill(invalid, Status.INVALID_INPUT)
        if not complete or cuda.is_gpu(x.device) or int(status.max()) >= Status.INVALID_INPUT:
            failed = status >= Status.INVALID_INPUT
            points = points.masked_fill(failed[:, None], torch.nan)
            latents = latents.masked_fill(failed[:, None], torch.nan)
            squares = squares.masked_fill(failed, torch.nan)
        objective = squares + self.settings.prior * latents.square().sum(1) if self.settings.prior else squares
        return Projection(
            points.to(x.dtype), latents, squares.sqrt(), objective, evaluations, status, self.manifold.fused
        )

    def _start_count(self) -> int:
        return self.settings.starts or default_starts(self.method, self.space.dim, self.anchors is not None)

    def _approximation(self) -> Engine | None:
        return self.cache.get("approximation", self.engine.approximate) if may_approximate(self.method) else None

    def _starts(self, targets: Tensor, complete: bool) -> Tensor:
        """(rows, starts, dim). A row's starts depend on that row alone."""
        count = self._start_count()
        if isinstance(self.settings.solver, AdamSolver) and self.anchors is None:
            draw = self.cache.get("draw", lambda: self.space.normal(count, self.space.generator()))
            return draw.expand(len(targets), -1, -1)
        if self.manifold.fused and cuda.is_gpu(targets.device):
            # Both searches are made ready, so that any call leaves the layer warm enough for a CUDA graph.
            starts, masked_search = self._complete_search()(targets), self._masked_search()
            return starts if complete else masked_search(targets).where(targets.isnan().any(1)[:, None, None], starts)
        if complete:
            return self._complete_search()(targets)
        starts = targets.new_empty(len(targets), count, self.space.dim)
        masked = targets.isnan().any(1)
        for search, rows in ((self._masked_search, masked), (self._complete_search, ~masked)):
            if rows.any():
                starts[rows] = search()(targets[rows])
        return starts

    def _complete_search(self) -> CompleteSearch:
        guess = self.anchors is None and self._start_count() > 1 and self.space.dim >= GUESS_FROM_DIM
        return self.cache.get("complete", lambda: CompleteSearch(*self._search_arguments(), guess))

    def _masked_search(self) -> MaskedSearch:
        return self.cache.get("masked", lambda: MaskedSearch(*self._search_arguments()))

    def _search_arguments(self) -> tuple[Decode, Tensor, int, int, float]:
        latents = self._anchor_latents()
        return self.engine.decode, latents, self.manifold.outputs, self._start_count(), self.settings.prior

    def _anchor_latents(self) -> Tensor:
        """The anchors in a seeded order, so that any run of them is a fair sample."""
        if self.anchors is None:
            weights = sum(tensor.numel() for tensor in self.manifold.view.tensors) if self.manifold.fused else None
            count = default_anchor_count(self.space.dim, self.manifold.outputs, weights)
            return latent_space.sample_latents(self.space, self._scale(), max(count, self._start_count()))
        order = torch.randperm(len(self.anchors), generator=self.space.generator(), device="cpu")[:MAX_ANCHORS]
        chosen = self.anchors.flatten(1)[order.to(self.anchors.device)]
        return self.space.confine(chosen.to(self.space.device, self.space.dtype))

    def _scale(self) -> Scale:
        return self.cache.get("scale", lambda: latent_space.find_scale(self.engine.decode, self.space))

    def _space(self) -> LatentSpace:
        view, settings = self.manifold.view, self.settings
        bounds = settings.bounds and torch.tensor(settings.bounds, dtype=view.dtype, device=view.device)
        return LatentSpace(math.prod(settings.latent_shape), view.dtype, view.device, bounds, settings.seed)

    def _method(self) -> Method:
        solver, space, prior = self.settings.solver, self.space, self.settings.prior
        if isinstance(solver, AdamSolver):
            schedule = solver.schedule().to(space.dtype).to(space.device)
            return Method("adam", schedule, solver.steps + 1, 0.0, prior, space.bounds)
        metric = latent_space.find_metric(self.engine.decode, space, *self._typical_latents(), prior)
        return Method("quasi_newton", metric, *solver.limits(self.manifold.outputs, space.dtype), prior, space.bounds)

    def _typical_latents(self) -> tuple[Tensor, Tensor]:
        """A few latents of the usual size, and that size along each axis."""
        space, count = self.space, latent_space.metric_samples(self.space)
        if self.anchors is not None and len(self.anchors) >= count:
            anchors = self._anchor_latents()[:256]
            spread = anchors.std(0)
            if bool((spread > 0).all()):
                return anchors[:count], spread
        scale = self._scale()
        spread = math.sqrt(scale.low * scale.high) * scale.axes
        return space.confine(space.centre() + spread * space.normal(count, space.generator())), spread
