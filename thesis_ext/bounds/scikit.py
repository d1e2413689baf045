"""The estimators for a scikit-learn model and a data set.

X is whatever the model takes: an array, a DataFrame, a sparse matrix or a list of texts. Each run fits a clone with
every `random_state` drawn afresh, so results average over the model's own randomness. A classifier that draws one
class only is taken to predict that class. `rng` is a seed or a Generator, and no result depends on `n_jobs`.
"""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import clone

from thesis_ext._checks import whole_number
from thesis_ext.bounds._checks import Floats, positive
from thesis_ext.bounds._pool import LOSS_RANGES, Pool, PredictionLoss
from thesis_ext.bounds._runs import Seed, map_runs
from thesis_ext.bounds.estimate import Estimate, Method, risk_of, standard_error, upper_limit
from thesis_ext.bounds.losses import Losses, Range, collect_losses
from thesis_ext.bounds.noisy import NoisyLinearClassifier
from thesis_ext.bounds.swap import gaussian_variation, swap_bound


def measure_estimator(
    estimator: Any,
    X: Any,
    y: Any,
    n: int,
    *,
    loss: str | PredictionLoss = "zero_one",
    loss_range: Range | None = None,
    replace: bool = True,
    runs: int = 40,
    rng: Seed = None,
    n_jobs: int = 1,
    progress: bool = True,
) -> Losses:
    """Fit the estimator `runs` times, each on n sampled rows, and record its losses on those and on n more.

    Args:
        loss: "zero_one", or "log_loss" with probabilities raised to at least 0.001, whose ranges are known; or
            "absolute", "squared" or `loss(y_true, y_predicted)` with one value for each row, whose limits are
            certified only if you declare `loss_range`.
        replace: by default the data set is the population, so a test row may also be a training row. For n near
            the data set's size, that makes the gap smaller than on new data. False draws 2n distinct rows for
            each run.

    Raises `ValueError` for a loss that does not suit the estimator, is non-finite or leaves its range.
    """
    pool = Pool(estimator, X, y, n, replace)
    if not callable(loss):
        if loss not in LOSS_RANGES:
            raise ValueError(f"loss must be {', '.join(LOSS_RANGES)} or a function, not {loss!r}")
        if LOSS_RANGES[loss]:
            pool.require_classifier(f"loss={loss!r}, unlike 'absolute' and 'squared',")
        if loss == "log_loss" and not (hasattr(estimator, "predict_proba") and pool.y.ndim == 1):
            raise ValueError("loss='log_loss' needs a classifier with predict_proba, and one label for each row")
        loss_range = LOSS_RANGES[loss] if loss_range is None else loss_range

    def losses(generator: np.random.Generator) -> tuple[ArrayLike, ArrayLike]:
        train, test = pool.sample(2 * pool.n, generator).reshape(2, -1)
        model = pool.learn(train, generator)
        return pool.loss(loss, train, model), pool.loss(loss, test, model)

    return collect_losses(losses, pool.n, runs, loss_range, rng, n_jobs, progress, pool.scope())


def swap_estimator(
    estimator: NoisyLinearClassifier,
    X: Any,
    y: Any,
    n: int,
    *,
    runs: int = 500,
    level: float = 0.95,
    method: Method | None = None,
    rng: Seed = None,
    n_jobs: int = 1,
    progress: bool = True,
) -> Estimate:
    """The swap bound on B_1 for a `NoisyLinearClassifier`, with a certified limit. Each run fits twice.

    It holds for 0-1 loss and any other within [0, 1], under the metric that puts distinct rows 1 apart. Rows are
    drawn with replacement. Raises `ValueError` for any other estimator, or for no noise.
    """
    if not isinstance(estimator, NoisyLinearClassifier):
        raise ValueError(
            "the swap bound says nothing about a model without noise: wrap a linear classifier in "
            "NoisyLinearClassifier, use swap_bound with your own learner, or use measure_estimator"
        )
    noise = positive("noise", estimator.noise)
    pool = Pool(clone(estimator).set_params(noise=0), X, y, n)

    def variation(first: Any, second: Any) -> float:
        if not np.array_equal(first.classes_, second.classes_):
            return 1.0
        return gaussian_variation(first.weights_, second.weights_, noise) if len(first.classes_) > 1 else 0.0

    estimate = swap_bound(
        pool.sample,
        pool.learn,
        n,
        lipschitz=1,
        metric=np.not_equal,
        tv=variation,
        diameter=1,
        runs=runs,
        level=level,
        method=method,
        rng=rng,
        n_jobs=n_jobs,
        progress=progress,
    )
    return dataclasses.replace(estimate, target=estimate.target + pool.scope())


def fcmi(
    estimator: Any,
    X: Any,
    y: Any,
    n: int,
    *,
    supersamples: int = 5,
    splits: int = 30,
    replace: bool = True,
    level: float = 0.95,
    rng: Seed = None,
    n_jobs: int = 1,
    progress: bool = True,
) -> Estimate:
    """Harutyunyan et al.'s f-CMI bound on a classifier's gap in 0-1 loss, for comparison. It is never certified.

    A supersample is n pairs of rows, and a split trains on a random row U_i of each pair. The bound is the mean of
    √(2·I(predictions on pair i; U_i)), with each information estimated from its frequencies over the splits. It takes
    supersamples × splits fits. `replace` is as in `measure_estimator`.
    """
    pool, risk = Pool(estimator, X, y, n, replace), risk_of(level)
    pool.require_classifier("f-CMI")
    supersamples, splits = whole_number("supersamples", supersamples, 1), whole_number("splits", splits, 2)
    rng = np.random.default_rng(rng)
    pairs = [pool.sample(2 * pool.n, rng).reshape(-1, 2) for _ in range(supersamples)]

    def run(index: int, generator: np.random.Generator) -> tuple[NDArray[Any], NDArray[Any]]:
        rows, choice = pairs[index // splits], generator.integers(2, size=pool.n)
        model = pool.learn(rows[np.arange(pool.n), choice], generator)
        return choice, pool.predict(rows.ravel(), model).reshape(pool.n, -1)

    fits = map_runs(run, supersamples * splits, rng, n_jobs, f"f-CMI, n = {pool.n}", progress)
    groups = (map(np.array, zip(*fits[at : at + splits], strict=True)) for at in range(0, len(fits), splits))
    values = np.array([np.sqrt(2 * _pair_information(*group)).mean() for group in groups])
    return Estimate(
        value=float(values.mean()),
        stderr=standard_error(values),
        lower=None,
        upper=upper_limit(values, risk, "student"),
        target=f"the f-CMI upper bound on |gap| in 0-1 loss{pool.scope()}",
        bias="mixed: information from frequencies is biased high, and its root low",
        certified=False,
        level=level,
    )


def _pair_information(choices: NDArray[Any], predictions: NDArray[Any]) -> Floats:
    """The plug-in information (pairs,) between choices (splits, pairs) and predictions (splits, pairs, labels)."""
    outcomes = np.zeros(choices.shape, dtype=np.int64)
    for labels in np.moveaxis(predictions, 2, 0):
        codes = _codes(labels)
        outcomes = _codes(outcomes * (codes.max() + 1) + codes)
    ratio = len(choices) * _counts(2 * outcomes + choices) / (_counts(outcomes) * _counts(choices))
    return np.log(ratio).mean(axis=0).clip(min=0)


def _codes(values: NDArray[Any]) -> NDArray[np.int64]:
    """Number the distinct values from 0."""
    return np.unique(values, return_inverse=True)[1].reshape(values.shape)


def _counts(codes: NDArray[np.int64]) -> NDArray[np.int64]:
    """How often each entry's value occurs in its column."""
    cells = _codes(codes * codes.shape[1] + np.arange(codes.shape[1]))
    return np.bincount(cells.ravel())[cells]
