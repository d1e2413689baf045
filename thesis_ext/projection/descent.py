"""From a row's starts to its answer, spending as few exact evaluations as will do."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from thesis_ext._ops.solve import Method, Solution
from thesis_ext.projection.engines import Engine
from thesis_ext.projection.result import Status

_AMPLE_BUDGET = 100  # A smaller budget of evaluations goes whole into one exact run.
GUESS_FROM_DIM = 8
_SPARSE_FROM_DIM = 16


class Answer(NamedTuple):
    latents: Tensor
    points: Tensor
    squares: Tensor  # ‖x − f(t)‖²
    evaluations: Tensor
    statuses: Tensor


def has_room(method: Method) -> bool:
    """Whether the budget allows for more than one plain run."""
    return method.name == "quasi_newton" and method.max_evaluations >= _AMPLE_BUDGET


def default_starts(method: Method, dim: int, has_anchors: bool) -> int:
    """Sampled anchors lie farther from the data than training codes do, so a few starts are raced.

    A second anchor helps while the sample is dense, and the linear guess once it is sparse.
    """
    return 1 + (dim < _SPARSE_FROM_DIM) + (dim >= GUESS_FROM_DIM) if has_room(method) and not has_anchors else 1


def may_approximate(method: Method) -> bool:
    """Whether the tolerance is loose enough for `Engine.approximate` to reach it on most rows."""
    return has_room(method) and method.tolerance >= 1e-4


@dataclass(frozen=True)
class Descent:
    engine: Engine
    method: Method
    approximation: Engine | None = None  # Does the search, if given; its answers are checked on `engine`.
    race: bool = False  # Give every start a few evaluations, and finish only the best.

    def run(self, targets: Tensor, starts: Tensor) -> Answer:
        """Each row's best answer from its starts, (rows, starts, dim), with the evaluations of them all."""
        search, budget, spent = self.approximation or self.engine, self.method.max_evaluations, None
        if self.race and starts.shape[1] > 1:
            # Between an anchor and the linear guess, their first values decide as well as a few steps do.
            length = 3 if starts.shape[2] < _SPARSE_FROM_DIM else 1
            heat = _best(search.solve(self.method._replace(max_evaluations=length), targets, starts))
            starts, spent, budget = heat.latents[:, None], heat.evaluations, budget - length
        share = budget if self.approximation is None else budget // 2
        found = _best(search.solve(self.method._replace(max_evaluations=share), targets, starts))
        evaluations = found.evaluations if spent is None else found.evaluations + spent
        answer = Answer(found.latents, *self.engine.measure(found.latents, targets), evaluations, found.statuses)
        if self.approximation is not None:
            self._finish_exactly(answer, found.values, targets, budget - share)
        return answer

    def _finish_exactly(self, answer: Answer, approximate_values: Tensor, targets: Tensor, budget: int) -> None:
        """Go on in full precision with the rows whose objective the approximation missed by half the tolerance.

        These are the rows very close to the manifold, and every row of a decoder that quantises badly.
        """
        values = (answer.squares + self.method.prior * answer.latents.square().sum(1)) / 2
        agrees = (values - approximate_values).abs() <= self.method.tolerance / 2 * values
        rows = (~agrees | (answer.statuses != Status.CONVERGED)).nonzero()[:, 0]
        if len(rows):
            exact = Descent(self.engine, self.method._replace(max_evaluations=budget))
            better = exact.run(targets[rows], answer.latents[rows, None])
            better.evaluations.add_(answer.evaluations[rows])
            for into, values in zip(answer, better, strict=True):
                into[rows] = values


def _best(solution: Solution) -> Solution:
    """Each row's best start, with the evaluations of all its starts."""
    latents, values, evaluations, statuses = solution
    if values.shape[1] == 1:
        return Solution(*(tensor[:, 0] for tensor in solution))
    best = values.masked_fill(statuses == Status.NOT_FINITE, torch.inf).argmin(1)
    rows = torch.arange(len(best), device=best.device)
    total = evaluations.sum(1, dtype=torch.int32)
    return Solution(latents[rows, best], values[rows, best], total, statuses[rows, best])
