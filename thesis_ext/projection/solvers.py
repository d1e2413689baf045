"""The solvers' settings. Their steps are in csrc/core."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from thesis_ext._checks import non_negative, whole_number

MAX_EVALUATIONS = 10_000_000


@dataclass(frozen=True)
class QuasiNewtonSolver:
    """Preconditioned L-BFGS from the nearest anchor. Each point stops on its own, and never ends worse than it began.

    A stop is confirmed by a step scaled to the point's own curvature, which makes latents in mixed units converge.

    Args:
        tol: Stop when the predicted decrease falls below this fraction of the objective. By default it is 10⁻⁶ for
            each output of the decoder, up to 10⁻³, in float32, and 10⁻²² in float64. That default tightens, down to
            10⁻⁶, for an ill-conditioned decoder, very uneven weights, a matrix for each row, L1 and a loss of your own.
        max_evaluations: The most forward and backward passes for one start; 300 in float32 and 1,000 in float64.
    """

    tol: float | None = None
    max_evaluations: int | None = None

    def __post_init__(self) -> None:
        if self.tol is not None:
            non_negative("tol", self.tol)
        if self.max_evaluations is not None:
            whole_number("max_evaluations", self.max_evaluations, 1, MAX_EVALUATIONS)

    def limits(self, outputs: int, dtype: torch.dtype) -> tuple[int, float]:
        """The budget and the tolerance, with the defaults filled in."""
        # A decrease by the fraction δ moves each of n outputs by about √(δ/n) of the distance, so this asks the same
        # accuracy of a cell whatever their number.
        budget, tol = (1000, 1e-22) if dtype == torch.float64 else (300, min(1e-3, 1e-6 * outputs))
        return int(self.max_evaluations or budget), tol if self.tol is None else float(self.tol)


@dataclass(frozen=True, init=False)
class AdamSolver:
    """Algorithm 1 as the thesis ran it: `torch.optim.Adam` on the unsquared distance, returning the last iterate.

    It descends the objective's square root, or under a loss of your own the objective itself. It starts from `init`,
    else from `prior_mean` or the nearest of the given `anchors`, else from one seeded N(0, I) draw for all points. It
    never chooses a prior. It reports `CONVERGED` if its last step changed the objective by less than 10⁻⁵ of itself.

    Args:
        stages: Pairs of (steps, learning rate). Adam's moments are reset at the start of each stage.
    """

    stages: tuple[tuple[int, float], ...]

    def __init__(self, stages: Iterable[tuple[int, float]]) -> None:
        try:
            pairs = [(steps, rate) for steps, rate in stages]
        except (TypeError, ValueError):
            pairs = []
        if not pairs:
            raise ValueError(f"expected stages such as [(100, 0.3)], pairs of steps and learning rate, got {stages!r}")
        valid = tuple(
            (whole_number("a stage's steps", steps, 0, MAX_EVALUATIONS), non_negative("a learning rate", rate))
            for steps, rate in pairs
        )
        object.__setattr__(self, "stages", valid)
        whole_number("the steps in all", self.steps, 0, MAX_EVALUATIONS)

    @classmethod
    def thesis(cls) -> "AdamSolver":
        """The schedule of the thesis's Table 3.1. Its rate of 5 suits only a decoder that was trained with it."""
        return cls([(100, 5.0)] * 3 + [(400, 1e-3)])

    @property
    def steps(self) -> int:
        return sum(steps for steps, _ in self.stages)

    def schedule(self) -> Tensor:
        """The (steps, 3) table that csrc/core/adam.h describes, in float64."""
        tables = []
        for steps, rate in self.stages:
            k = torch.arange(1, steps + 1, dtype=torch.float64, device="cpu")
            tables.append(torch.stack([rate / (1 - 0.9**k), (1 - 0.999**k).rsqrt(), (k > 1).double()], dim=1))
        return torch.cat(tables)


Solver = QuasiNewtonSolver | AdamSolver
