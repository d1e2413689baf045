"""Certified limits hold at their stated level."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

from thesis_ext import bounds
from thesis_ext.bounds.estimate import upper_limit

CERTIFIED = ["hoeffding", "betting"]


def test_hoeffding_limit_solves_its_equation():
    limit = upper_limit(np.full(350, 0.016), 0.05, "hoeffding", high=2) / 2
    assert limit > 0.008
    assert 350 * stats.entropy([0.008, 0.992], [limit, 1 - limit]) == pytest.approx(np.log(20))
    assert upper_limit(np.zeros(20), 0.05, "hoeffding", high=1) == pytest.approx(1 - 0.05 ** (1 / 20))


def test_student_limit_is_scipys():
    values = np.random.default_rng(0).normal(size=9)
    expected = stats.ttest_1samp(values, 0, alternative="less").confidence_interval(0.9).high
    assert upper_limit(values, 0.1, "student") == pytest.approx(expected)


def test_students_limit_claims_nothing_from_runs_that_are_all_alike():
    assert upper_limit(np.zeros(50), 0.05, "student") == np.inf
    gap = bounds.Losses(np.zeros((50, 3)), np.full((50, 3), 0.1)).gap()
    assert (gap.lower, gap.upper) == (-np.inf, np.inf)


def test_betting_is_tighter_for_steady_runs():
    values = np.random.default_rng(0).normal(0.3, 0.01, 100)
    assert 0.3 < upper_limit(values, 0.05, "betting", high=1) < 0.34 < upper_limit(values, 0.05, "hoeffding", high=1)


@pytest.mark.parametrize("method", CERTIFIED)
@pytest.mark.parametrize(("runs", "usual"), list(itertools.product([1, 5, 40], [0, 0.3])))
def test_exact_coverage_for_rare_extremes(method, runs, usual):
    """Two-point laws with an atom at the top of the range are the hardest, and their coverage is a binomial sum."""
    hits = np.arange(runs + 1)
    limits = np.array([upper_limit(np.where(np.arange(runs) < k, 1.0, usual), 0.05, method, high=1) for k in hits])
    chances = np.linspace(0.001, 0.999, 999)[:, None]
    missed = (stats.binom.pmf(hits, runs, chances) * (limits < usual + chances * (1 - usual))).sum(axis=1)
    assert 0 < missed.max() <= 0.05  # A limit that never missed would be the top of the range.


@pytest.mark.parametrize("method", CERTIFIED)
def test_simulated_coverage_of_the_gap(method):
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(100):  # The median of three fair bits has gap 1/4.
        train, test = rng.integers(2, size=(2, 100, 3))
        model = np.median(train, axis=1, keepdims=True)
        losses = bounds.Losses(abs(train - model), abs(test - model), loss_range=(0, 1))
        gap, bound = losses.gap(method=method), losses.wasserstein(method=method)
        assert gap.certified and bound.certified and 0 < gap.upper - gap.lower < 0.6
        covered.append((gap.lower <= 0.25 <= gap.upper, bound.upper >= 0.25))
    assert np.mean(covered, axis=0).min() >= 0.95


def test_simulated_coverage_of_rare_swaps():
    n = 101
    truth = special.comb(n - 1, n // 2) / 2**n  # The others tie, and the fresh bit differs.

    def coverage(**options):
        problem = (lambda size, rng: rng.integers(2, size=size), lambda S, rng: 2 * S.sum() > n, n)
        options |= {"lipschitz": 1, "metric": np.not_equal, "runs": 20, "progress": False}
        return np.mean([bounds.swap_bound(*problem, rng=seed, **options).upper >= truth for seed in range(20)])

    assert coverage() >= 0.95
    assert coverage(diameter=1) >= 0.95
