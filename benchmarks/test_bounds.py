"""`measure_estimator` beside scikit-learn's own way to repeat fits, and the exact enumeration."""

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import ShuffleSplit, cross_validate

from thesis_ext import bounds

X, Y = load_digits(return_X_y=True)
N, RUNS = 400, 100


def ours():
    return bounds.measure_estimator(RidgeClassifier(), X, Y, N, runs=RUNS, replace=False, rng=0, progress=False).gap()


def scikit_learn():
    splits = ShuffleSplit(RUNS, train_size=N, test_size=N, random_state=0)
    scores = cross_validate(RidgeClassifier(), X, Y, cv=splits, return_train_score=True)
    return np.mean(scores["train_score"] - scores["test_score"])


@pytest.mark.benchmark(group="gap of a ridge classifier on digits, 100 runs")
@pytest.mark.parametrize("measure", [ours, scikit_learn])
def test_gap(benchmark, measure):
    gap = ours()
    assert abs(gap.value - scikit_learn()) < 5 * gap.stderr
    benchmark.pedantic(measure, rounds=3)


@pytest.mark.benchmark(group="exact bounds")
def test_median_of_five(benchmark):
    distances = np.abs(np.subtract.outer(range(3), range(3)))
    problem = ([0.5, 0.3, 0.2], lambda S: np.eye(3)[np.sort(S)[2]], distances, distances, 5)
    exact = benchmark.pedantic(bounds.finite_learner, problem, rounds=5, warmup_rounds=1)
    assert exact.wasserstein == pytest.approx(0.273987, abs=1e-6)
