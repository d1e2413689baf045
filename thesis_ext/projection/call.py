"""One call, as the layer and its frozen form both make it: arguments, a plan, the solve, and gradients."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from thesis_ext._ops import cuda, cudnn
from thesis_ext.projection.arguments import Arguments, empty_solution, flatten, unflatten
from thesis_ext.projection.backends import Fused, without_autocast
from thesis_ext.projection.decoder import Inspection, rebind
from thesis_ext.projection.eval_view import Opaque
from thesis_ext.projection.gradients import attach_gradients
from thesis_ext.projection.plan import Planner
from thesis_ext.projection.result import Projection
from thesis_ext.projection.solve import Solution, solve


class Projector(Opaque):
    """The interface of `ManifoldProjection` and of its frozen form."""

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        init: Tensor | None = None,
        *,
        context: Tensor | Sequence[Tensor] = (),
        weight: Tensor | None = None,
        operator: Tensor | None = None,
        prior_mean: Tensor | None = None,
    ) -> Tensor:
        """The best points f(t), in x's dtype. See `solve`."""
        return self._solve(Arguments.of(x, mask, init, weight, operator, prior_mean, context)).points

    def solve(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        init: Tensor | None = None,
        *,
        context: Tensor | Sequence[Tensor] = (),
        weight: Tensor | None = None,
        operator: Tensor | None = None,
        prior_mean: Tensor | None = None,
    ) -> Projection:
        """Project x, and return the points with their latents, distances and statuses.

        A point that holds an infinity or has nothing observed gets NaN and `Status.INVALID_INPUT`, and only it.

        Args:
            x: (..., *output_shape), or with an operator (..., measurements), in the decoder's dtype or in half
                precision. NaN means "not observed".
            mask: Booleans that broadcast to x, True where observed.
            init: (..., *latent_shape) or (..., starts, *latent_shape): where to start, in place of the anchors.
            context: Tensors that begin with x's batch dimensions. The decoder gets each point's share after its latent.
                If the shapes leave the number of batch dimensions open, one is tried first.
            weight: Broadcasts to x: how much each cell's loss counts, such as an inverse variance. It must be finite
                and at least 0 in observed cells. A frozen layer on a GPU does not raise, but fails that row.
            operator: (..., measurements, outputs): a matrix for each point.
            prior_mean: (..., *latent_shape): where the prior is centred, in place of zero. It is also a start.

        Raises:
            ValueError: If an argument does not fit, or would have no effect, as `prior_mean` without a prior.
        """
        return self._solve(Arguments.of(x, mask, init, weight, operator, prior_mean, context))

    def _solve(self, arguments: Arguments) -> Projection:
        raise NotImplementedError


def is_plain(x: Tensor) -> bool:
    """Whether x is outside torch.func's transforms, and autocast is off for the CPU."""
    return x.is_cpu and torch.func.debug_unwrap(x) is x and not torch.is_autocast_enabled("cpu")


@contextmanager
def full_precision(x: Tensor, differentiable: bool) -> Iterator[None]:
    """Leaves inference mode, so that autograd can run, and autocast."""
    if torch.func.debug_unwrap(x) is not x:
        raise RuntimeError("the layer does not support torch.func's transforms; use torch.autograd, and batches")
    differentiable = differentiable and not torch.is_inference_mode_enabled()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(differentiable),
        without_autocast(x.device),
        cudnn.exact(x.device),
    ):
        yield


def project(
    planner: Planner,
    inspection: Inspection,
    arguments: Arguments,
    prior: Tensor | None,
    identity: bool,
    known: Solution | None = None,
    in_kernels: bool = False,
) -> tuple[list[Any], Solution]:
    """The fields of a `Projection`, and the flat solution. With a `known` solution, only its gradients are attached.

    `in_kernels` promises that autograd has no part in the call, which then need not switch its modes.
    """
    if identity and (planner.measured or arguments.operator is not None):
        raise ValueError("expected no operator with gradient='identity', since the points are not shaped like x")
    sync_free = planner.is_sync_free(arguments.operator is not None)
    batch, leading = flatten(arguments, inspection, planner.settings, prior, sync_free, planner.nan)
    request = planner.request(batch)
    plan = planner.plan(request)
    if not planner.frozen and cuda.is_capturing(batch.targets.device):
        plan = planner.repacked(plan, inspection)
    solution = known
    if solution is None and not batch.targets.shape[0]:
        solution = empty_solution(batch, inspection)
    elif solution is None:
        # Autograd could not save a tensor that was made in inference mode, so then the snapshot's copy serves.
        problem = (
            rebind(inspection, planner.snapshot.tensors) if inspection.has_inference_tensors else inspection.problem
        )
        with nullcontext() if in_kernels else torch.no_grad():
            solution = solve(plan, problem, batch)
    if plan.default_prior is not None and solution.prior is not None:
        batch = batch._replace(prior=solution.prior, prior_mean=plan.default_prior.mean(batch))
    result = solution
    if not in_kernels and torch.is_grad_enabled():
        result = attach_gradients(solution, planner, request, inspection, batch, identity)
    return [*unflatten(result, inspection, leading, arguments.x), isinstance(plan.backend, Fused)], solution
