"""The forward computation: choose starts, solve, keep each point's best, a chunk of rows at a time."""

import math

import torch
from torch import Tensor

from thesis_ext._ops import cuda
from thesis_ext._ops.solve import Method
from thesis_ext.projection.descent import Answer, Descent, default_starts, has_room, may_approximate
from thesis_ext.projection.latent_space import LatentSpace
from thesis_ext.projection.manifold import Manifold
from thesis_ext.projection.result import Projection, Status
from thesis_ext.projection.settings import Settings
from thesis_ext.projection.solvers import AdamSolver
from thesis_ext.projection.starts import Starts


def observed_only(x: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Rows of x as flat targets: in the decoder's dtype, and NaN wherever the mask is False."""
    targets = x.to(dtype) if mask is None else x.to(dtype).where(mask, torch.nan)
    return targets.reshape(len(x), -1)


class Projector:
    """Projects onto one `Manifold`. Whatever it derives from the decoder goes through the manifold's cache."""

    def __init__(self, manifold: Manifold, settings: Settings, anchors: Tensor | None) -> None:
        self.manifold, self.engine, self.cache = manifold, manifold.engine, manifold.cache
        self.settings = settings
        self.space = self.cache.get("space", self._space)
        self.starts = Starts(manifold, self.space, anchors, settings.prior)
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
        complete = not self.manifold.capturing and math.isfinite(targets.sum())
        if init is None:
            answer = self._descend(targets, complete)
        else:
            answer = Descent(self.engine, self.method).run(targets, init.to(self.space.dtype)[:, None])
        latents, points, squares, evaluations, status = answer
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

    def _descend(self, targets: Tensor, complete: bool) -> Answer:
        """Solve from the layer's own starts."""
        count = self._start_count()
        if self.method.name == "adam" and self.starts.anchors is None:
            starts = self.starts.drawn(len(targets), count)
        else:
            starts = self.starts.nearest(targets, count, complete)
        if (detour := self._descend_balanced(targets, complete)) is not None:
            answer = Descent(self.engine, self.method).run(targets, torch.cat([starts, detour.latents[:, None]], dim=1))
            return answer._replace(evaluations=answer.evaluations + detour.evaluations)
        rough = self.cache.get("approximation", self.engine.approximate) if may_approximate(self.method) else None
        return Descent(self.engine, self.method, rough, race=self.settings.starts is None).run(targets, starts)

    def _descend_balanced(self, targets: Tensor, complete: bool) -> Answer | None:
        """Where a few outputs dwarf the rest, as in a table in raw units, solve first with the outputs evened out.

        Otherwise those few choose the anchor, and leave the solver in a narrow, winding valley with many local minima.
        """
        weights = self.starts.balance() if has_room(self.method) else None
        if weights is None or (manifold := self.manifold.weighted(weights)) is None:
            return None
        return Projector(manifold, self.settings, self.starts.anchors)._descend(targets * weights, complete)

    def _start_count(self) -> int:
        return self.settings.starts or default_starts(self.method, self.space.dim, self.starts.anchors is not None)

    def _space(self) -> LatentSpace:
        view, settings = self.manifold.view, self.settings
        bounds = settings.bounds and torch.tensor(settings.bounds, dtype=view.dtype, device=view.device)
        return LatentSpace(math.prod(settings.latent_shape), view.dtype, view.device, bounds, settings.seed)

    def _method(self) -> Method:
        solver, space, prior = self.settings.solver, self.space, self.settings.prior
        if isinstance(solver, AdamSolver):
            schedule = solver.schedule().to(space.dtype).to(space.device)
            return Method("adam", schedule, solver.steps + 1, 0.0, prior, space.bounds)
        # Outputs that are dwarfed do not count towards the default tolerance.
        outputs = self.manifold.outputs if solver.tol is not None or self.starts.balance() is None else 1
        return Method("quasi_newton", self.starts.metric(), *solver.limits(outputs, space.dtype), prior, space.bounds)
