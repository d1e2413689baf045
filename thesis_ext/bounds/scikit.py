"""The estimators for a scikit-learn model and a data set."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import clone

from thesis_ext._checks import whole_number
from thesis_ext.bounds._checks import Floats, positive
from thesis_ext.bounds._pool import LOSS_RANGES, Pool, PredictionLoss
from thesis_ext.bounds._runs import Seed, map_runs
from thesis_ext.bounds._source import Rows, Source
from thesis_ext.bounds.estimate import Estimate, Method, choose_method, significance, standard_error, upper_limit
from thesis_ext.bounds.losses import Losses, Range, collect_losses
from thesis_ext.bounds.noisy import NoisyLinearClassifier
from thesis_ext.bounds.swap import fit_twice, gaussian_variation, swap_estimate


def measure_estimator(
    estimator: Any,
    X: Any,
    y: Any,
    n: int,
    *,
    n_test: int | None = None,
    loss: str | PredictionLoss = "zero_one",
    loss_range: Range | None = None,
    replace: bool = False,
    runs: int = 40,
    rng: Seed = None,
    n_jobs: int = 1,
    progress: bool = True,
) -> Losses:
    """Fit the estimator `runs` times, each on n random rows, and record its losses on those and on `n_test` others.

    Each run fits a clone with every `random_state` drawn afresh, so results average over the model's own randomness.
    A classifier whose sample holds one class is taken to predict that class.

    Args:
        X: whatever the estimator takes: an array, a DataFrame, a sparse matrix or a list of texts.
        n_test: by default n, or all the other rows if those are fewer. It changes the runs' spread, not the gap.
        loss: "zero_one", or "log_loss" with probabilities raised to at least 0.001, whose ranges are known; or
            "absolute", "squared" or `loss(y_true, y_predicted)` with one value for each row, whose limits are
            certified only if you declare `loss_range`.
        replace: draw with replacement, which takes the data set itself for the population. Of N rows, a share
            1 − (1 − 1/N)ⁿ of the test rows were then trained on, so the gap is smaller than on new data.

    Raises `ValueError` if no row is left to test on, and for a loss that does not suit the estimator, is non-finite
    or leaves its range.
    """
    pool = Pool(estimator, X, y)
    source = Source(pool.rows, n, n_test, replace)
    if not callable(loss):
        if loss not in LOSS_RANGES:
            raise ValueError(f"loss must be {', '.join(LOSS_RANGES)} or a function, not {loss!r}")
        if LOSS_RANGES[loss]:
            pool.require_classifier(f"loss={loss!r}, unlike 'absolute' and 'squared',")
        if loss == "log_loss" and not (hasattr(estimator, "predict_proba") and pool.y.ndim == 1):
            raise ValueError("loss='log_loss' needs a classifier with predict_proba, and one label for each row")
        loss_range = LOSS_RANGES[loss] if loss_range is None else loss_range

    def losses(generator: np.random.Generator) -> tuple[ArrayLike, ArrayLike]:
        train, test = source.split(generator)
        model = pool.learn(train, generator)
        return pool.loss(loss, train, model), pool.loss(loss, test, model)

    return collect_losses(losses, source, runs, loss_range, rng, n_jobs, progress)


def swap_estimator(
    estimator: NoisyLinearClassifier,
    X: Any,
    y: Any,
    n: int,
    *,
    n_test: int | None = None,
    replace: bool = False,
    runs: int = 500,
    level: float = 0.95,
    method: Method | None = None,
    rng: Seed = None,
    n_jobs: int = 1,
    progress: bool = True,
) -> Estimate:
    """The swap bound on |gap| for a `NoisyLinearClassifier`, with a certified limit. Each run fits twice.

    It holds for 0-1 loss and any other within [0, 1]. The row swapped in is a test row, and the errors reported are the
    noisy model's, in 0-1 loss. `n_test` and `replace` are as in `measure_estimator`; with `replace`, the rows are
    independent and it bounds B_1 too. Raises `ValueError` for any other estimator, or for no noise.
    """
    if not isinstance(estimator, NoisyLinearClassifier):
        raise ValueError(
            "the swap bound says nothing about a model without noise: wrap a linear classifier in "
            "NoisyLinearClassifier, use swap_bound with your own learner, or use measure_estimator"
        )
    noise = positive("noise", estimator.noise)
    pool = Pool(clone(estimator).set_params(noise=0), X, y)
    source = Source(pool.rows, n, n_test, replace)
    method = choose_method(method, "hoeffding", "diameter", declared=True)
    significance(level)  # A bad level is refused before the runs, not after.

    def variation(first: Any, second: Any) -> float:
        if not np.array_equal(first.classes_, second.classes_):
            return 1.0
        return gaussian_variation(first.weights_, second.weights_, noise) if len(first.classes_) > 1 else 0.0

    def run(_: int, generator: np.random.Generator) -> list[float]:
        train, test = source.split(generator)
        position, model, swapped = fit_twice(pool.learn, train, test[0], generator)
        cost = variation(model, swapped) if train[position] != test[0] else 0.0
        if len(model.classes_) > 1:
            model.weights_ = generator.normal(model.weights_, noise)
        return [cost, *_error_rates(pool, model, train, test)]

    results = np.array(map_runs(run, runs, rng, n_jobs, f"Swapping, n = {n}", progress))
    estimate = swap_estimate(results[:, 0], source, level, method, lipschitz=1, p=1, diameter=1, noisy=True)
    train_error, test_error = results[:, 1:].mean(axis=0).tolist()
    return dataclasses.replace(estimate, train_error=train_error, test_error=test_error)


def fcmi(
    estimator: Any,
    X: Any,
    y: Any,
    n: int,
    *,
    n_test: int | None = None,
    supersamples: int = 5,
    splits: int = 30,
    replace: bool = False,
    level: float = 0.95,
    rng: Seed = None,
    n_jobs: int = 1,
    progress: bool = True,
) -> Estimate:
    """Harutyunyan et al.'s f-CMI bound on a classifier's gap in 0-1 loss, for comparison. It is never certified.

    A supersample is `n_test` pairs of rows, and a split trains on a random row U_i of each pair, with n − n_test more
    rows that stay the same. The bound is the mean of √(2·I(predictions on pair i; U_i)), with each information
    estimated from its frequencies over the splits. It takes supersamples × splits fits. `n_test`, which cannot exceed
    n, and `replace` are as in `measure_estimator`.

    The inequality holds pair by pair, and each pair is a random training row with a random other row, so it covers
    a data set's gap for any `n_test`.
    """
    pool, alpha = Pool(estimator, X, y), significance(level)
    pool.require_classifier("f-CMI")
    source = Source(pool.rows, n, n_test, replace)
    pairs = whole_number("n_test", source.n_test, 1, source.n)
    supersamples, splits = whole_number("supersamples", supersamples, 1), whole_number("splits", splits, 2)
    rng = np.random.default_rng(rng)
    # The pairs lie at random positions in the training set, since a learner may mind the order of its rows.
    drawn = [(*source.split(rng), rng.choice(source.n, pairs, replace=False)) for _ in range(supersamples)]

    def run(index: int, generator: np.random.Generator) -> tuple[NDArray[Any], NDArray[Any], list[float]]:
        train, others, positions = drawn[index // splits]
        rows, choice = np.column_stack([train[positions], others]), generator.integers(2, size=pairs)
        train, test = train.copy(), rows[np.arange(pairs), 1 - choice]
        train[positions] = rows[np.arange(pairs), choice]
        model = pool.learn(train, generator)
        return choice, pool.predict(rows.ravel(), model).reshape(pairs, -1), _error_rates(pool, model, train, test)

    fits = map_runs(run, supersamples * splits, rng, n_jobs, f"f-CMI, n = {n}", progress)
    choices, predictions, errors = map(np.array, zip(*fits, strict=True))
    informations = map(_pair_information, np.split(choices, supersamples), np.split(predictions, supersamples))
    values = np.array([np.sqrt(2 * information).mean() for information in informations])
    train_error, test_error = errors.mean(axis=0).tolist()
    return Estimate(
        value=float(values.mean()),
        stderr=standard_error(values),
        lower=None,
        upper=upper_limit(values, alpha, "student"),
        target=f"the f-CMI upper bound on |gap| in 0-1 loss{source.scope}",
        bias="mixed: information from frequencies is biased high, and its root low",
        certified=False,
        level=level,
        train_error=train_error,
        test_error=test_error,
    )


def _error_rates(pool: Pool, model: Any, train: Rows, test: Rows) -> list[float]:
    return [float(np.asarray(pool.loss("zero_one", rows, model)).mean()) for rows in (train, test)]


def _pair_information(choices: NDArray[Any], predictions: NDArray[Any]) -> Floats:
    """The plug-in information (pairs,) between choices (splits, pairs) and predictions (splits, pairs, labels)."""
    outcomes = np.zeros(choices.shape, dtype=np.int64)
    for labels in np.moveaxis(predictions, 2, 0):
        ranks = _dense_ranks(labels)
        outcomes = _dense_ranks(outcomes * (ranks.max() + 1) + ranks)
    ratio = len(choices) * _counts(2 * outcomes + choices) / (_counts(outcomes) * _counts(choices))
    return np.log(ratio).mean(axis=0).clip(min=0)


def _dense_ranks(values: NDArray[Any]) -> NDArray[np.int64]:
    """Number the distinct values from 0."""
    return np.unique(values, return_inverse=True)[1].reshape(values.shape)


def _counts(ranks: NDArray[np.int64]) -> NDArray[np.int64]:
    """How often each entry's value occurs in its column."""
    cells = _dense_ranks(ranks * ranks.shape[1] + np.arange(ranks.shape[1]))
    return np.bincount(cells.ravel())[cells]
