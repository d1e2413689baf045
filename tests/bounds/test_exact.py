import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from thesis_ext import bounds


def distance(a, b):
    return abs(a - b)


def median(symbols):
    return lambda S: np.eye(symbols)[int(np.median(S))]


def gibbs(S):
    return special.softmax(-abs(S[:, None] - np.arange(3)).sum(axis=0))


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        ((10, 1, 1, 0), (0.079889, 0.252313, 0.255614, 0.447214, math.inf, math.inf)),
        ((10, 1, 1, 0.5), (0.071422, 0.134867, 0.135355, 0.175981, 0.168236, 0.183432)),
        ((10, 1, 1, 2), (0.035684, 0.039405, 0.039417, 0.049539, 0.012346, 0.049692)),
        ((100, 5, 2, 0.5), (0.041284, 0.158041, 0.158068, 0.169143, 0.371050, 0.172290)),
    ],
)
def test_gaussian_table(problem, expected):
    exact, linear = bounds.gaussian_mean(*problem), bounds.gaussian_mean(*problem, loss="linear")
    found = (exact.gap, linear.gap, exact.per_sample, exact.wasserstein, exact.mi, exact.mi_bound)
    assert found == pytest.approx(expected, abs=1e-6)
    assert exact.transport_bound == exact.mi_bound


def test_other_gaussian_answers():
    assert bounds.gaussian_mean(10).per_sample_mi_bound == pytest.approx(0.324593, abs=1e-6)
    assert bounds.gaussian_mean(10, sigma=2, noise=0.5).swap_1 == pytest.approx(8 / math.sqrt(math.pi * 54))
    squared = bounds.gaussian_mean(10, 3, 2, 1, "squared")
    assert (squared.gap, squared.wasserstein, squared.mi_bound) == (pytest.approx(2.4), math.inf, math.inf)
    cost = stats.chi(5, scale=2 * math.sqrt(2)).expect(lambda d: d**2 * math.erf(d / 100 / (2 * math.sqrt(2) * 0.5)))
    assert bounds.gaussian_mean(100, 5, 2, 0.5).swap == pytest.approx(math.sqrt(cost))


@settings(max_examples=200)
@given(st.integers(1, 10**9), st.integers(1, 10**6), st.floats(1e-3, 1e3), st.just(0) | st.floats(1e-9, 1e6))
def test_gaussian_ordering_at_any_scale(n, dim, sigma, noise):
    exact = bounds.gaussian_mean(n, dim, sigma, noise)
    chain = [exact.gap, exact.per_sample, exact.wasserstein, min(exact.swap, exact.transport_bound)]
    assert all(0 < low <= high * (1 + 1e-6) for low, high in itertools.pairwise(chain))


@pytest.mark.parametrize(
    ("px", "n", "kernel", "expected"),
    [
        ([0.5, 0.5], 3, median(2), (0.25, 0.25, 0.25, 0.25, 0.5, math.log(2), 0.339889)),
        ([0.5, 0.3, 0.2], 5, median(3), (0.236652, 0.2625, 0.273987, 0.318372, 0.551027, 0.872424, 0.590737)),
        ([0.5, 0.3, 0.2], 5, gibbs, (0.199071, 0.211800, 0.217289, 0.243227, 0.470108, 0.364204, 0.381682)),
    ],
)
def test_finite_table(px, n, kernel, expected):
    first, second = (bounds.finite_learner(px, kernel, distance, distance, n, p=p) for p in (1, 2))
    found = (first.gap, first.per_sample, first.wasserstein, first.swap, second.wasserstein, first.mi, first.mi_bound)
    assert found == pytest.approx(expected, abs=1e-6)
    assert (second.swap_1, second.transport_bound) == (first.swap, math.inf)


@settings(max_examples=150)
@given(st.integers(0, 2**32), st.integers(1, 4), st.integers(1, 3), st.integers(1, 4), st.booleans())
def test_ordering_on_random_finite_learners(seed, symbols, n, outputs, deterministic):
    rng = np.random.default_rng(seed)
    px, points = rng.dirichlet(np.ones(symbols)), rng.normal(size=(symbols, 2))
    kernel = rng.dirichlet(np.full(outputs, 0.3), symbols**n)
    if deterministic:
        kernel = np.eye(outputs)[kernel.argmax(axis=1)]
    loss, metric = rng.normal(size=(symbols, outputs)), np.linalg.norm(points[:, None] - points, axis=2)
    one, two = (bounds.finite_learner(px, kernel, loss, metric, n, p=p) for p in (1, 2))

    datasets = map(list, itertools.product(range(symbols), repeat=n))
    gap = sum(px[S].prod() * row @ (px @ loss - loss[S].mean(axis=0)) for S, row in zip(datasets, kernel, strict=True))
    assert one.gap == pytest.approx(gap, abs=1e-12)
    for chain in (
        [abs(gap), one.per_sample, one.wasserstein, two.wasserstein, two.swap],
        [one.wasserstein, min(one.swap, one.transport_bound)],
        [abs(gap), one.per_sample_mi_bound, one.mi_bound],
    ):
        assert all(low <= high + 1e-6 for low, high in itertools.pairwise(chain))


def test_symbols_that_never_occur_change_nothing():
    padded = bounds.finite_learner([0.5, 0.5, 0], median(3), distance, distance, 3)
    assert (padded.gap, padded.wasserstein, padded.swap, padded.mi) == pytest.approx((0.25, 0.25, 0.25, math.log(2)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n": 11}, r"too large: 2\^11"),
        ({"n": 10**12}, "too large"),
        ({"max_states": 8, "kernel": lambda S: np.full(1000, 0.001)}, "too large: 1000 outputs"),
        ({"px": [0.5, 0.6]}, "px must be probabilities"),
        ({"kernel": np.median}, "one-hot"),
        ({"kernel": lambda S: [1, 1]}, "must be probabilities"),
        ({"loss": [[0, math.inf], [1, 0]]}, "loss must be finite"),
        ({"loss": np.eye(3)}, "loss must have the shape"),
        ({"metric": lambda a, b: a - b}, "metric must be symmetric"),
        ({"metric": np.zeros((2, 2))}, "no Lipschitz constant"),
        ({"lipschitz": 0.5}, "broken: the least that holds is 1"),
    ],
)
def test_bad_finite_problems_are_named(change, message):
    problem = {"px": [0.5, 0.5], "kernel": median(2), "loss": distance, "metric": distance, "n": 3}
    with pytest.raises(ValueError, match=message):
        bounds.finite_learner(**problem | change)
