"""On a finite data set, no test row is trained on, and the limits cover the gap found by trying every split."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import ShuffleSplit, cross_validate
from sklearn.tree import DecisionTreeClassifier

from thesis_ext import bounds

X = np.random.default_rng(0).normal(size=(12, 1))
Y = np.arange(12) % 2
N = 9  # Drawn with replacement, 54% of test rows would have been trained on.


class Nearest(ClassifierMixin, BaseEstimator):
    """Memorises its rows, and answers with the label of the nearest."""

    def fit(self, X, y):
        self.x_, self.y_ = X[:, 0], y
        return self

    def predict(self, X):
        return self.y_[abs(X - self.x_).argmin(axis=1)]


def memorise(S, rng):
    return Nearest().fit(*S)


def missed(S, model):
    return model.predict(S[0]) != S[1]


@pytest.fixture(scope="module")
def exact_gap():
    gaps = []
    for rows in itertools.combinations(range(len(X)), N):
        train = np.isin(range(len(X)), rows)
        errors = missed((X, Y), Nearest().fit(X[train], Y[train]))
        gaps.append(errors[~train].mean() - errors[train].mean())
    return np.mean(gaps)


@given(st.integers(0, 2**32), st.integers(1, 20), st.integers(1, 20), st.booleans())
def test_training_and_test_rows_are_distinct(seed, n, unused, as_function):
    def learn(S, rng):
        assert len(set(S)) == n
        return S

    rows, n_test = np.arange(n + unused), min(n, unused)
    if as_function:
        problem = {"sample": lambda size, rng: rng.permutation(rows)[:size], "n_test": n_test}
    else:
        problem = {"sample": rows}
    losses = bounds.measure(learn=learn, loss=np.isin, n=n, runs=3, rng=seed, progress=False, **problem)
    assert losses.train.all() and not losses.test.any() and losses.test.shape == (3, n_test)


def test_a_function_with_too_few_rows_for_both_sets_is_refused():
    with pytest.raises(ValueError, match="pass the data set itself"):
        bounds.measure(lambda size, rng: rng.permutation(12)[:size], lambda S, rng: S, np.isin, N)


@pytest.mark.parametrize("n_test", [None, 1])
def test_simulated_coverage_for_a_memoriser(exact_gap, n_test):
    repeats, runs = 50, 60
    losses = bounds.measure((X, Y), memorise, missed, N, n_test=n_test, runs=repeats * runs, rng=0)
    assert abs(losses.gap().value - exact_gap) < 3.5 * losses.gap().stderr < 0.04
    covered = []
    for train, test in zip(np.split(losses.train, repeats), np.split(losses.test, repeats), strict=True):
        part = bounds.Losses(train, test, (0, 1))
        gap, bound = part.gap(), part.wasserstein()
        assert gap.upper - gap.lower < 0.6 and bound.upper < 1
        covered.append((gap.lower <= exact_gap <= gap.upper, exact_gap <= bound.upper))
    assert np.mean(covered, axis=0).min() >= 0.95


def test_simulated_coverage_for_a_memorising_estimator_needs_disjoint_rows(exact_gap):
    def coverage(**options):
        results = (bounds.measure_estimator(Nearest(), X, Y, N, rng=seed, **options) for seed in range(20))
        return np.mean([exact_gap <= losses.wasserstein().upper for losses in results])

    assert coverage() >= 0.95
    assert coverage(replace=True) < 0.5


def test_averaged_over_data_sets_it_is_the_gap_on_new_data():
    """Labels that are coin flips give a memoriser a gap of 1/2, from which one data set's own gap strays."""
    rng = np.random.default_rng(0)
    data_sets = ((rng.normal(size=(12, 1)), rng.integers(2, size=12)) for _ in range(100))
    losses = [bounds.measure(data, memorise, missed, N, runs=5, rng=rng, progress=False) for data in data_sets]
    gaps = [each.gap().value for each in losses]
    assert abs(np.mean(gaps) - 0.5) < 3 * stats.sem(gaps) < 0.07


@pytest.mark.parametrize("n_test", [None, 1])
def test_fcmi_with_fewer_pairs_than_training_rows(exact_gap, n_test):
    bound = bounds.fcmi(Nearest(), X, Y, N, n_test=n_test, supersamples=40, splits=10, rng=0)
    assert exact_gap < bound.value < np.sqrt(2 * np.log(2))
    assert bound.train_error == 0 and bound.test_error == pytest.approx(exact_gap, abs=0.15)


def test_swap_matches_the_hypergeometric_answer():
    """The majority of nine labels changes if the other eight tie, and the two rows exchanged differ."""
    exact = stats.hypergeom.pmf(4, 12, 6, 8) * 2 / 3
    options = {"lipschitz": 1, "metric": np.not_equal, "diameter": 1, "runs": 1500, "rng": 0}
    swap = bounds.swap_bound(Y, lambda S, rng: 2 * S.sum() > N, N, **options)
    gap = bounds.measure(Y, lambda S, rng: 2 * S.sum() > N, np.not_equal, N, runs=1500, rng=0).gap()
    for estimate in (swap, gap):  # For the majority, the bound is the gap.
        assert abs(estimate.value - exact) < 3.5 * estimate.stderr < 0.05 and estimate.upper > exact
    assert "B_1" not in swap.target


def test_the_swapped_row_is_new_to_a_memorising_estimator():
    """Each row has a weight of its own, so a swap always shows. An unseen row gets the training majority's label."""
    problem = (bounds.NoisyLinearClassifier(RidgeClassifier(0.01), noise=1e-3), np.eye(12), Y, N)
    swap = bounds.swap_estimator(*problem, runs=60, rng=0)
    minority = np.arange(3, 5)
    exact = 2 * stats.hypergeom.pmf(minority, 12, 6, N) @ (6 - minority) / 3
    assert swap.value == 1 and swap.train_error == 0 and swap.test_error == pytest.approx(exact, abs=0.06)
    pooled = bounds.swap_estimator(*problem, replace=True, runs=60, rng=0)
    assert pooled.test_error < 0.4 and "B_1" in pooled.target and "B_1" not in swap.target


def assert_a_tree_is_certified_above_its_cross_validated_gap(X, y, n):
    splits = ShuffleSplit(100, train_size=n, test_size=len(y) - n, random_state=0)
    scores = cross_validate(DecisionTreeClassifier(random_state=0), X, y, cv=splits, return_train_score=True)
    gap = np.mean(scores["train_score"] - scores["test_score"])
    bound = bounds.measure_estimator(DecisionTreeClassifier(), X, y, n, runs=100, rng=0).wasserstein()
    assert bound.value == pytest.approx(gap, abs=0.015) and bound.upper > gap


def test_a_tree_on_titanic(data_dir):
    table = pd.read_csv(data_dir / "tables" / "titanic.csv")
    X = pd.get_dummies(table[["pclass", "sex", "age", "sibsp", "parch", "fare"]]).to_numpy(float)
    assert_a_tree_is_certified_above_its_cross_validated_gap(X, table["survived"], 700)


def test_a_tree_on_breast_cancer():
    assert_a_tree_is_certified_above_its_cross_validated_gap(*load_breast_cancer(return_X_y=True), 450)
