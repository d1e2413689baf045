"""The five attacks. Each lowers the label's margin, and reports what it tries to an `Attempt`."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from thesis_ext.robustness import toolbox
from thesis_ext.robustness.defence import Attempt, Defence, Function, margins, wrong_classes
from thesis_ext.robustness.latent import LatentSearch, find_projection

#: The attacks' names, and how a report shows them.
ATTACKS = {
    "transfer": "transfer PGD",
    "bpda": "BPDA",
    "implicit": "PGD through the layer",
    "latent": "latent search",
    "square": "Square (black box)",
}

Attack = Callable[[Attempt], None]

# How autograd says that an operation has no derivative. It has no exception type for that alone.
_NO_DERIVATIVE = re.compile(
    r"Can't call numpy\(\) on Tensor that requires grad"
    r"|derivative for .+ is not implemented"
    r"|must implement either the backward or vjp method"
    r"|don't support automatic differentiation"
)


class NotApplicableError(Exception):
    """The defence lacks something that the attack needs, and the message says what. It never stands for a failure."""


@dataclass(frozen=True)
class WorkLimits:
    """The arguments of `evaluate` that limit an attack's work."""

    steps: int
    restarts: int
    queries: int
    batch_size: int


def prepare(name: str, defence: Defence, examples: Tensor, limits: WorkLimits) -> Attack:
    """The attack `name`, ready for batches of the flat `examples`. Raises `NotApplicableError`."""
    if name == "square":
        return partial(_square, limits.queries)
    sample = examples[:4]
    if name == "implicit":
        _require_gradient("the defence", defence, sample)
        return partial(_pgd, defence, limits)
    if math.prod(defence.output_shape) != examples.shape[1]:
        raise NotApplicableError("the layer's output is not of its input's size")
    _require_gradient("the classifier", defence.classify, sample)
    if name == "transfer":
        return partial(_transfer, limits)
    if name == "bpda":
        return partial(_pgd, partial(_straight_through, defence), limits)
    projection = find_projection(defence, sample)
    if projection is None:
        raise NotApplicableError("the layer is not a ManifoldProjection, alone or between reshapes")
    search = LatentSearch(defence, projection, examples, limits.batch_size)
    return partial(search, steps=limits.steps, restarts=limits.restarts)


def _pgd(scores_of: Function, limits: WorkLimits, attempt: Attempt) -> None:
    """`scores_of` has the defence's values, and the gradient to follow."""

    def objective(targets: Tensor | None, rows: Tensor, inputs: Tensor) -> Tensor:
        scores = scores_of(inputs)
        attempt.record(rows, inputs, scores)
        return margins(scores, attempt.labels[rows], None if targets is None else targets[rows])

    for targets in _restart_targets(attempt.defence, attempt, limits.restarts):
        toolbox.auto_pgd(partial(objective, targets), attempt.ball, attempt.fooled, limits.steps)


def _straight_through(defence: Defence, x: Tensor) -> Tensor:
    """The defence's scores, with the gradient that they would have if the layer were the identity."""
    with torch.no_grad():
        purified = defence.purify(x.detach())
    return defence.classify(purified + (x - x.detach()))


def _transfer(limits: WorkLimits, attempt: Attempt) -> None:
    """The search sees only the bare classifier, and the defence only each restart's result."""

    def objective(targets: Tensor | None, rows: Tensor, inputs: Tensor) -> Tensor:
        scores = attempt.defence.classify(inputs)
        return margins(scores, attempt.labels[rows], None if targets is None else targets[rows])

    for targets in _restart_targets(attempt.defence.classify, attempt, limits.restarts):
        if len(rows := attempt.remaining()):
            inputs = toolbox.auto_pgd(partial(objective, targets), attempt.ball, attempt.fooled, limits.steps)[rows]
            attempt.record(rows, inputs, attempt.defence(inputs))


def _square(queries: int, attempt: Attempt) -> None:
    def objective(rows: Tensor, inputs: Tensor) -> Tensor:
        scores = attempt.defence(inputs)
        attempt.record(rows, inputs, scores)
        return margins(scores, attempt.labels[rows])

    toolbox.square(objective, attempt.ball, attempt.fooled, attempt.defence.input_shape, queries)


def _restart_targets(scores_of: Function, attempt: Attempt, restarts: int) -> list[Tensor | None]:
    """The first run aims at any wrong class, and later ones at each in turn, from the second likeliest on."""
    order = wrong_classes(scores_of(attempt.ball.centres), attempt.labels)
    return [None, *(order[:, restart % order.shape[1]] for restart in range(1, restarts))]


def _require_gradient(name: str, function: Function, sample: Tensor) -> None:
    """Raise `NotApplicableError` if autograd has no way from the function's output to its input."""
    sample = sample.clone().requires_grad_()
    try:
        with torch.enable_grad():
            total = function(sample).sum()
            connected = total.requires_grad and torch.autograd.grad(total, sample, allow_unused=True)[0] is not None
    except RuntimeError as error:
        if not _NO_DERIVATIVE.search(str(error)):
            raise
        raise NotApplicableError(f"{name} has no gradient ({str(error).splitlines()[0]})") from error
    if not connected:
        raise NotApplicableError(f"{name} has no gradient (its output is detached from its input)")
