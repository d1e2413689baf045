"""What a projection returns."""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor


class Status(IntEnum):
    """Why the solver stopped on a point."""

    # The values are those of `Status` in csrc/core/solver.h.

    #: At a local minimum, to the solver's tolerance.
    CONVERGED = 0
    #: The answer is usable but may improve: raise `max_evaluations`, or give Adam more steps.
    OUT_OF_STEPS = 1
    #: The point holds an infinity, or nothing observed. Its results are NaN.
    INVALID_INPUT = 2
    #: The decoder, its gradient or the objective was NaN or infinite. The point's results are NaN.
    NOT_FINITE = 3
    #: The answer is usable, but is not known to be a minimum: the gradient misleads, as where the decoder rounds or
    #: detaches, or every further step gave NaN.
    STALLED = 4


class Projection(NamedTuple):
    """The result of `ManifoldProjection.solve`. The dots stand for the batch dimensions of x."""

    points: Tensor  #: The nearest points f(t), unobserved cells included; shaped like x unless there is an operator.
    latents: Tensor  #: (..., *latent_shape)
    distance: Tensor  #: (...): ‖x − A f(t)‖ over the observed cells.
    objective: Tensor  #: (...): the weighted loss plus the prior's term.
    evaluations: Tensor  #: (...): forward and backward passes spent on the point, over all its starts.
    status: Tensor  #: (...): values of `Status`.
    fused: bool  #: Whether the native kernels evaluated the decoder, rather than autograd.

    @property
    def converged(self) -> Tensor:
        """(...): whether the status is `Status.CONVERGED`."""
        return self.status == int(Status.CONVERGED)  # torch.compile compares a tensor with an enum wrongly.
