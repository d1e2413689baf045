import math
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, special

from thesis_ext import bounds


def normal(n, rng):
    return rng.normal(size=n)


def mean(S, rng):
    return S.mean()


def distance(a, b):
    return abs(a - b)


def swap(sample=normal, learn=mean, **options):
    defaults = {"lipschitz": 1, "metric": distance, "runs": 20, "rng": 0, "progress": False}
    return bounds.swap_bound(sample, learn, options.pop("n", 10), **defaults | options)


def assert_near(estimate, truth):
    assert abs(estimate.value - truth) < 3.5 * estimate.stderr < 0.25 * truth


def test_measured_gap_matches_the_gaussian_oracle():
    losses = bounds.measure(normal, mean, distance, 10, runs=4000, rng=0)
    gap, bound = losses.gap(), losses.wasserstein()
    assert_near(gap, 0.079889)
    assert_near(bound, 0.079889)
    assert (gap.certified, bound.certified, bound.lower) == (False, False, None)
    assert "uncertified 95% upper limit" in str(bound) and bound.bias.startswith("high")


@given(
    st.integers(0, 2**32), st.integers(1, 25), st.integers(1, 9), st.integers(1, 9), st.sampled_from([None, (-1, 2)])
)
def test_loss_space_bound_pairs_sorted_differences_and_is_above_the_gap(seed, runs, n, n_test, loss_range):
    train, test = np.split(np.random.default_rng(seed).random((runs, n + n_test)), [n], axis=1)
    losses = bounds.Losses(train, test, loss_range)
    bound = losses.wasserstein()
    assert bound.upper >= bound.value >= abs(losses.gap().value) - 1e-12
    assert losses.gap().value == pytest.approx(bound.test_error - bound.train_error)
    if loss_range or runs <= 10:
        G = test.repeat(n, axis=1) - train.repeat(n_test, axis=1)
        assert bound.value == pytest.approx(np.abs(np.sort(G) - np.sort(-G)).mean() / 2)


def test_a_learner_that_changes_its_input_does_not_change_the_losses():
    def destructive(S, rng):
        result = S.mean()
        S[:] = 0
        return result

    expected, found = (bounds.measure(normal, learn, distance, 5, rng=0).gap() for learn in (mean, destructive))
    assert found == expected
    assert swap(learn=destructive, noise=1) == swap(noise=1)


@pytest.mark.parametrize("p", [1, 2])
def test_swap_matches_the_gaussian_oracle(p):
    exact = bounds.gaussian_mean(100, 5, 2, 0.5)
    problem = (lambda n, rng: rng.normal(0, 2, (n, 5)), lambda S, rng: S.mean(axis=0))
    estimate = swap(*problem, n=100, metric=math.dist, noise=0.5, p=p, runs=600)
    assert_near(estimate, exact.swap if p == 2 else exact.swap_1)


@pytest.mark.parametrize(
    ("learn", "tv", "truth"),
    [
        (lambda S, rng: np.median(S), None, 0.318372),
        (lambda S, rng: special.softmax(-abs(S[:, None] - np.arange(3)).sum(axis=0)), "probabilities", 0.243227),
    ],
)
def test_swap_matches_the_finite_oracle(learn, tv, truth):
    def sample(n, rng):
        return rng.choice(3, n, p=[0.5, 0.3, 0.2])

    estimate = swap(sample, learn, n=5, tv=tv, diameter=2, loss=None if tv else distance, runs=1500)
    assert_near(estimate, truth)
    assert estimate.certified and estimate.upper > truth


def test_both_fits_share_a_seed():
    assert swap(learn=lambda S, rng: {"weights": rng.normal(size=3)}).value == 0


def test_a_reused_output_buffer_still_shows_the_change():
    buffer = np.zeros(1)
    assert swap(learn=lambda S, rng: S.mean(keepdims=True, out=buffer), noise=1) == swap(noise=1)


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (list, np.array),
        (torch.from_numpy, torch.Tensor.numpy),
        (lambda x: (x, -x), lambda S: S[0]),
        (lambda x: namedtuple("Batch", "x y")(x, -x), lambda S: S.x),
        (lambda x: {"x": x}, lambda S: S["x"]),
        (lambda x: sparse.coo_matrix(x[:, None]), lambda S: S.toarray()[:, 0]),
        (lambda x: pd.DataFrame({"x": x}, index=-np.arange(len(x))), lambda S: S["x"]),
    ],
)
def test_samples_in_any_container(pack, unpack):
    found = swap(
        lambda n, rng: pack(normal(n, rng)),
        lambda S, rng: unpack(S).mean(),
        metric=lambda a, b: abs(unpack(a) - unpack(b)),
        noise=1,
    )
    assert found.value == pytest.approx(swap(noise=1).value)
    data = normal(12, np.random.default_rng(0))
    packed = bounds.measure(pack(data), lambda S, rng: unpack(S).mean(), lambda S, w: abs(unpack(S) - w), 10, rng=0)
    np.testing.assert_allclose(packed.test, bounds.measure(data, mean, distance, 10, rng=0).test)


def test_a_sparse_data_set_is_converted_once_for_all_runs():
    conversions = []

    class Counted(sparse.csc_matrix):
        def tocsr(self, copy=False):
            conversions.append(self.shape)
            return super().tocsr(copy)

    data = {"x": Counted(np.eye(30))}
    bounds.measure(data, lambda S, rng: 0, lambda S, w: S["x"].sum(axis=1), 10, runs=5, rng=0)
    assert conversions == [(30, 30)]


def test_samples_that_cannot_be_divided_are_drawn_apart():
    def sample(n, rng):
        return SimpleNamespace(x=normal(n, rng))

    losses = bounds.measure(
        sample, lambda S, rng: S.x.mean(), lambda S, w: (S.x - w) ** 2, 2, n_test=5, runs=900, rng=0
    )
    assert losses.test.shape == (900, 5)
    assert_near(losses.gap(), 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"diameter": 1}, "breaks the declared diameter"),
        ({"loss": lambda S, w: (S - w) ** 2}, "Lipschitz constant 1 is broken"),
        ({"lipschitz": math.inf}, "lipschitz must be finite"),
        ({"learn": lambda S, rng: math.nan, "noise": 1}, "outputs must be finite"),
        ({"metric": lambda a, b: a - b}, "metric's value"),
        ({"tv": lambda a, b: 2}, "total variation"),
        ({"tv": "probabilities"}, "must be probabilities"),
        ({"tv": "probabilities", "noise": 1}, "not both"),
        ({"sample": lambda n, rng: rng.normal(size=(3, n))}, "must return 11 rows"),
        ({"sample": lambda n, rng: iter(range(n))}, "sample must return rows in an array"),
        ({"sample": iter(range(20))}, "expected a function sample"),
        ({"sample": (np.zeros(20), np.zeros(21))}, "inconsistent numbers of rows"),
        ({"sample": np.zeros(10)}, "takes 11 rows, but the data set has 10"),
        ({"method": "betting"}, "needs diameter"),
        ({"learn": lambda S, rng: np.nan}, "outputs must be finite"),
        ({"learn": lambda S, rng: object(), "noise": 1}, "outputs must be numbers"),
        ({"level": 95}, "such as 0.95"),
    ],
)
def test_bad_swaps_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        swap(**options)


@pytest.mark.parametrize(
    ("loss", "loss_range", "message"),
    [
        (lambda S, w: np.where(S > 1, np.nan, 0), None, "must be finite"),
        (distance, (0, 1), "outside the declared loss_range"),
        (distance, (1, 0), "low < high"),
        (lambda S, w: distance(S, w).mean(), None, "one value for each of the 10 rows"),
    ],
)
def test_bad_losses_are_named(loss, loss_range, message):
    with pytest.raises(ValueError, match=message):
        bounds.measure(normal, mean, loss, 10, loss_range=loss_range, rng=0)
