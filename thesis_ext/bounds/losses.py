"""Training and test losses over many runs: the measured gap, and the Wasserstein bound in the space of losses."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from thesis_ext.bounds import _checks
from thesis_ext.bounds._checks import Floats
from thesis_ext.bounds._runs import Seed, map_runs
from thesis_ext.bounds._source import Rows, Source
from thesis_ext.bounds._torch import eval_mode
from thesis_ext.bounds.estimate import Estimate, Method, choose_method, significance, standard_error, upper_limit

Learn = Callable[[Any, np.random.Generator], Any]
Loss = Callable[[Any, Any], ArrayLike]
Range = tuple[float, float]

_BATCHES = 10


class Losses:
    """The losses of independent runs, each of which trained on n samples and was tested on n_test others.

    `measure` and `measure_estimator` make these, and you can too, from a training loop of your own.

    Attributes:
        train: a float64 array (runs, n). A non-finite loss, or one outside `loss_range`, is a `ValueError`.
        test: likewise, (runs, n_test).
        loss_range: (low, high), known to hold for every sample and model; it makes the limits certified.
        scope: appended to each estimate's `target`, to say which population was sampled.
    """

    def __init__(self, train: ArrayLike, test: ArrayLike, loss_range: Range | None = None, scope: str = "") -> None:
        self.loss_range = _checked_range(loss_range)
        self.train = _within(_checks.finite("the training losses", train), self.loss_range)
        self.test = _within(_checks.finite("the test losses", test), self.loss_range)
        self.scope = scope
        shapes = self.train.shape, self.test.shape
        if any(len(shape) != 2 or 0 in shape for shape in shapes) or len(self.train) != len(self.test):
            raise ValueError(f"train and test must have the shapes (runs, n) and (runs, n_test), not {shapes}")

    def __repr__(self) -> str:
        (runs, n), n_test = self.train.shape, self.test.shape[1]
        errors = f"training error {self.train.mean():.4g}, test error {self.test.mean():.4g}"
        return f"<Losses of {runs} runs at n = {n}, n_test = {n_test}: {errors}>"

    def gap(self, level: float = 0.95, *, method: Method | None = None) -> Estimate:
        """The mean test loss minus the mean training loss, with a two-sided interval.

        With a `loss_range` the interval is certified, by "betting" unless `method` says otherwise. A run's gap lies
        in the middle of its range, not at an end, and there Hoeffding's interval is about four times as wide.

        Every training row is a random row of S, and every test row a random row outside it, so a run is unbiased for
        any `n_test`.
        """
        method = choose_method(method, "betting", "loss_range", self.loss_range is not None)
        gaps, alpha, width = self.test.mean(axis=1) - self.train.mean(axis=1), significance(level) / 2, self._width()
        return Estimate(
            value=float(gaps.mean()),
            stderr=standard_error(gaps),
            lower=-upper_limit(-gaps, alpha, method, -width, width),
            upper=upper_limit(gaps, alpha, method, -width, width),
            target=f"the gap{self.scope}",
            bias="none",
            certified=method != "student",
            level=level,
            train_error=float(self.train.mean()),
            test_error=float(self.test.mean()),
        )

    def wasserstein(self, level: float = 0.95, *, method: Method | None = None) -> Estimate:
        """The bound |gap| ≤ W_1(law of G, law of −G) / 2, where G is a test loss minus a training loss.

        It needs no Lipschitz constant, and bounds the gap, not Theorem 2.10's B_p. With a `loss_range`, every run is
        a batch of its own and the limit is certified, by "hoeffding" unless `method` says otherwise. Without one,
        runs are pooled into ten batches, which lessens the bias.

        A run pairs its training and test losses so that all rows of either set weigh alike. The mean of G is then the
        run's gap, and the bound is never below its size. For 0-1 loss with a range, it is the mean of the runs' |gap|.
        """
        method = choose_method(method, "hoeffding", "loss_range", self.loss_range is not None)
        train_rows, test_rows, weights = _coupling(self.train.shape[1], self.test.shape[1])
        differences = self.test[:, test_rows] - self.train[:, train_rows]
        runs = len(differences)
        batches = np.array_split(differences, min(runs, _BATCHES) if method == "student" else runs)
        # Weighting batches by size keeps the estimate at or above the measured |gap|.
        values = np.array([_asymmetry(batch, weights) * len(batch) for batch in batches]) * (len(batches) / runs)
        return Estimate(
            value=float(values.mean()),
            stderr=standard_error(values),
            lower=None,
            upper=upper_limit(values, significance(level), method, high=self._width()),
            target=f"an upper bound on |gap|{self.scope}",
            bias="high: it is never below the measured |gap|, and stays above 0 when the gap is 0",
            certified=method != "student",
            level=level,
            train_error=float(self.train.mean()),
            test_error=float(self.test.mean()),
        )

    def _width(self) -> float:
        return math.inf if self.loss_range is None else self.loss_range[1] - self.loss_range[0]


def measure(
    sample: Any,
    learn: Learn,
    loss: Loss,
    n: int,
    *,
    n_test: int | None = None,
    runs: int = 40,
    loss_range: Range | None = None,
    rng: Seed = None,
    n_jobs: int = 1,
    progress: bool = True,
) -> Losses:
    """Train `runs` times, each on n samples, and record the losses on those and on `n_test` others.

    Args:
        sample: a data set, from which each run draws distinct rows: an array, tensor, list or DataFrame, or a tuple
            or dict of them such as (X, y). For a torch `Dataset`, pass `np.arange(len(dataset))`, and make a `Subset`
            of S in `learn` and `loss`. To simulate a population, pass a function: `sample(size, rng)` returns new,
            independent samples, and must not resample a data set. A run asks it for n + `n_test` rows, or for the two
            sets separately if its result has none of the forms above.
        learn: `learn(S, rng)` returns a model. It may draw from `rng`, or from the global generators of torch, NumPy
            and Python, which are seeded for each run and restored at the end.
        loss: `loss(S, w)` returns one loss for each sample, as an array or a tensor. A `w` that is a torch module is
            in eval mode meanwhile.
        n_test: by default n, or all the rows that a data set has left if those are fewer.
        loss_range: (low, high), known in advance to hold for every sample and model. Never take it from the data.

    Raises `ValueError` if no row is left to test on, and as soon as a loss is non-finite or outside `loss_range`.
    """
    source = Source(sample, n, n_test)

    def losses(generator: np.random.Generator) -> tuple[ArrayLike, ArrayLike]:
        train, test = source.split(generator)
        model = learn(copy.deepcopy(train), generator)  # A learner may scale or shuffle its input in place.
        with eval_mode(model):
            return _checks.row_losses(loss(train, model), source.n), loss(test, model)

    return collect_losses(losses, source, runs, loss_range, rng, n_jobs, progress)


def collect_losses(
    losses: Callable[[np.random.Generator], tuple[ArrayLike, ArrayLike]],
    source: Source,
    runs: int,
    loss_range: Range | None,
    rng: Seed,
    n_jobs: int,
    progress: bool,
) -> Losses:
    """Gather the training and test losses of each run, checking them as they come."""
    loss_range, sizes = _checked_range(loss_range), (source.n, source.n_test)

    def run(_: int, generator: np.random.Generator) -> list[Floats]:
        return [_within(part, loss_range) for part in map(_checks.row_losses, losses(generator), sizes)]

    train, test = zip(*map_runs(run, runs, rng, n_jobs, f"Measuring, n = {source.n}", progress), strict=True)
    return Losses(train, test, loss_range, source.scope)


def _coupling(n: int, n_test: int) -> tuple[Rows, Rows, Rows]:
    """Pairs of a training row and a test row, weighted so that all the rows of either set count alike.

    This is the north-west corner rule. For sets of one size, it pairs the rows in order.
    """
    starts = np.union1d(np.arange(n) * n_test, np.arange(n_test) * n)
    return starts // n_test, starts // n, np.diff(starts, append=n * n_test)


def _asymmetry(differences: Floats, weights: Rows) -> float:
    """Half the distance W_1 between the empirical laws of G and −G, for G in (runs, pairs) and weights (pairs,).

    By symmetry that is the integral of |P(G > t) − P(G < −t)| over t > 0, which takes one sort.
    """
    values, masses = differences.ravel(), np.tile(weights / weights.sum() / len(differences), len(differences))
    order = np.argsort(-np.abs(values))
    values, masses = values[order], masses[order]
    tails = np.cumsum(np.sign(values) * masses)
    return float((np.abs(tails) * -np.diff(np.abs(values), append=0)).sum())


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
