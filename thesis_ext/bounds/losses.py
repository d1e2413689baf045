"""Training and test losses over many runs: the measured gap, and the Wasserstein bound in the space of losses."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from thesis_ext._checks import whole_number
from thesis_ext.bounds import _checks
from thesis_ext.bounds._checks import Floats
from thesis_ext.bounds._runs import Seed, map_runs
from thesis_ext.bounds.estimate import Estimate, Method, choose_method, risk_of, standard_error, upper_limit

Sample = Callable[[int, np.random.Generator], Any]
Learn = Callable[[Any, np.random.Generator], Any]
Loss = Callable[[Any, Any], ArrayLike]
Range = tuple[float, float]

_BATCHES = 10


class Losses:
    """The losses of independent runs, each of which trained on n samples and was tested on n fresh ones.

    `measure` and `measure_estimator` make these, and you can too, from a training loop of your own.

    Attributes:
        train, test: float64 arrays (runs, n). A non-finite loss, or one outside `loss_range`, is a `ValueError`.
        loss_range: (low, high), known to hold for every sample and model; it makes the limits certified.
        scope: appended to each estimate's `target`, to say which population was sampled.
    """

    def __init__(self, train: ArrayLike, test: ArrayLike, loss_range: Range | None = None, scope: str = "") -> None:
        self.loss_range = _checked_range(loss_range)
        self.train = _within(_checks.finite("the training losses", train), self.loss_range)
        self.test = _within(_checks.finite("the test losses", test), self.loss_range)
        self.scope = scope
        if self.train.ndim != 2 or self.train.shape != self.test.shape or not self.train.size:
            raise ValueError(f"train and test must share a shape (runs, n), not {self.train.shape}, {self.test.shape}")

    def __repr__(self) -> str:
        runs, n = self.train.shape
        return f"<Losses of {runs} runs at n = {n}: train {self.train.mean():.4g}, test {self.test.mean():.4g}>"

    def gap(self, level: float = 0.95, *, method: Method | None = None) -> Estimate:
        """The mean test loss minus the mean training loss, with a two-sided interval.

        With a `loss_range` the interval is certified, by "betting" unless `method` says otherwise. A run's gap lies
        in the middle of its range, not at an end, and there Hoeffding's interval is about four times as wide.
        """
        method = choose_method(method, "betting", "loss_range", self.loss_range is not None)
        gaps, risk, width = (self.test - self.train).mean(axis=1), risk_of(level) / 2, self._width()
        return Estimate(
            value=float(gaps.mean()),
            stderr=standard_error(gaps),
            lower=-upper_limit(-gaps, risk, method, -width, width),
            upper=upper_limit(gaps, risk, method, -width, width),
            target=f"the gap{self.scope}",
            bias="none",
            certified=method != "student",
            level=level,
        )

    def wasserstein(self, level: float = 0.95, *, method: Method | None = None) -> Estimate:
        """The bound |gap| ≤ W_1(law of G, law of −G) / 2, where G is a test loss minus a training loss.

        It needs no Lipschitz constant, and bounds the gap, not Theorem 2.10's B_p. With a `loss_range`, every run is
        a batch of its own and the limit is certified, by "hoeffding" unless `method` says otherwise. Without one,
        runs are pooled into ten batches, which lessens the bias.
        """
        method = choose_method(method, "hoeffding", "loss_range", self.loss_range is not None)
        differences = self.test - self.train
        runs = len(differences)
        batches = np.array_split(differences, min(runs, _BATCHES) if method == "student" else runs)
        # Weighting batches by size keeps the estimate at or above the measured |gap|.
        values = np.array([_asymmetry(batch) * len(batch) for batch in batches]) * (len(batches) / runs)
        return Estimate(
            value=float(values.mean()),
            stderr=standard_error(values),
            lower=None,
            upper=upper_limit(values, risk_of(level), method, high=self._width()),
            target=f"an upper bound on |gap|{self.scope}",
            bias="high: it is never below the measured |gap|, and stays above 0 when the gap is 0",
            certified=method != "student",
            level=level,
        )

    def _width(self) -> float:
        return math.inf if self.loss_range is None else self.loss_range[1] - self.loss_range[0]


def measure(
    sample: Sample,
    learn: Learn,
    loss: Loss,
    n: int,
    *,
    runs: int = 40,
    loss_range: Range | None = None,
    rng: Seed = None,
    n_jobs: int = 1,
    progress: bool = True,
) -> Losses:
    """Train `runs` times, each on n new samples, and record the losses on those and on n more.

    Args:
        sample: `sample(n, rng)` returns n independent samples, in any form that `learn` and `loss` take.
        learn: `learn(S, rng)` returns a model, and draws any randomness from `rng`.
        loss: `loss(S, w)` returns one loss for each sample.
        loss_range: (low, high), known in advance to hold for every sample and model. Never take it from the data.
        rng: a seed or a Generator. The result does not depend on `n_jobs`, joblib's number of workers.

    Raises `ValueError` as soon as a loss is non-finite or outside `loss_range`.
    """
    n = whole_number("n", n, 1)

    def losses(generator: np.random.Generator) -> tuple[ArrayLike, ArrayLike]:
        train = sample(n, generator)
        model = learn(copy.deepcopy(train), generator)  # A learner may scale or shuffle its input in place.
        return _checks.row_losses(loss(train, model), n), loss(sample(n, generator), model)

    return collect_losses(losses, n, runs, loss_range, rng, n_jobs, progress)


def collect_losses(
    losses: Callable[[np.random.Generator], tuple[ArrayLike, ArrayLike]],
    n: int,
    runs: int,
    loss_range: Range | None,
    rng: Seed,
    n_jobs: int,
    progress: bool,
    scope: str = "",
) -> Losses:
    """Gather the n training and n test losses of each run, checking them as they come."""
    loss_range = _checked_range(loss_range)

    def run(_: int, generator: np.random.Generator) -> list[Floats]:
        return [_within(_checks.row_losses(part, n), loss_range) for part in losses(generator)]

    train, test = zip(*map_runs(run, runs, rng, n_jobs, f"Measuring, n = {n}", progress), strict=True)
    return Losses(train, test, loss_range, scope)


def _asymmetry(differences: Floats) -> float:
    """Half the distance W_1 between the empirical laws of G and −G, which on a line pairs them in sorted order."""
    ordered = np.sort(differences, axis=None)
    return float(np.abs(ordered + ordered[::-1]).mean()) / 2


def _checked_range(loss_range: Range | None) -> Range | None:
    if loss_range is None:
        return None
    ends = _checks.finite("loss_range", loss_range)
    if ends.shape != (2,) or ends[0] >= ends[1]:
        raise ValueError(f"loss_range must be (low, high) with low < high, not {loss_range}")
    return float(ends[0]), float(ends[1])


def _within(losses: Floats, loss_range: Range | None) -> Floats:
    if loss_range is None:
        return losses
    clipped = np.clip(losses, *loss_range)
    outside = losses[np.abs(losses - clipped) > _checks.ROUNDING * (loss_range[1] - loss_range[0])]
    if outside.size:
        raise ValueError(f"a loss of {outside[0]:g} lies outside the declared loss_range {loss_range}")
    return clipped
