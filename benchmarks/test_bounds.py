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
    return bounds.measure_estimator(RidgeClassifier(), X, Y, N, runs=RUNS, rng=0, progress=False).gap()


def scikit_learn():
    splits = ShuffleSplit(RUNS, train_size=N, test_size=N, random_state=0)
    scores = cross_validate(RidgeClassifier(), X, Y, cv=splits, return_train_score=True)
    return np.mean(scores["train_score"] - scores["test_score"])


CONTENDERS = {"thesis-ext": lambda: ours().value, "scikit-learn's cross_validate": scikit_learn}


@pytest.fixture(scope="module")
def reference():
    return ours()


@pytest.mark.parametrize("contender", CONTENDERS)
def test_gap(measure, reference, contender):
    def check(gap):
        assert abs(gap - reference.value) < 5 * reference.stderr
        return f"gap {gap:.4f}"

    measure(f"Bounds: the gap of a ridge classifier on digits, {RUNS} runs", contender, CONTENDERS[contender], check)


def test_median_of_five(measure):
    distances = np.abs(np.subtract.outer(range(3), range(3)))
    problem = ([0.5, 0.3, 0.2], lambda S: np.eye(3)[np.sort(S)[2]], distances, distances, 5)

    def check(exact):
        assert exact.wasserstein == pytest.approx(0.273987, abs=1e-6)

    measure("Bounds: exact, for the median of five", "thesis-ext", lambda: bounds.finite_learner(*problem), check)
