import math

import numpy as np
import ot
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from thesis_ext import bounds


def test_values_worked_by_hand():
    assert bounds.mi_bound(math.log(2), 3, sigma=0.5) == pytest.approx(0.339889, abs=1e-6)
    assert bounds.wasserstein_bound(32, 4, lipschitz=5, p=3) == pytest.approx(10)
    assert bounds.transport_bound(4, 8, lipschitz=3, c=4) == pytest.approx(6)
    assert [bounds.tensorize(2, 16, p) for p in (1, 4 / 3, 2)] == pytest.approx([32, 8, 2])
    assert bounds.excess_risk_bound(0.25, 0.5) == 0.75


@pytest.mark.parametrize("scale", [0, 1])
def test_infinite_information_gives_an_infinite_bound(scale):
    assert bounds.mi_bound(math.inf, 10, sigma=scale) == math.inf
    assert bounds.transport_bound(math.inf, 10, lipschitz=scale, c=1) == math.inf
    assert bounds.wasserstein_bound(math.inf, 10, lipschitz=scale, p=2) == math.inf


@given(st.floats(0, 50), st.integers(1, 10**6), st.floats(1, 2), st.floats(0.01, 10))
def test_theorem_2_12_is_theorem_2_10_under_the_tensorised_inequality(mi, n, p, c):
    cost = bounds.transport_inequality(mi, c=bounds.tensorize(c, n, p)) ** p
    expected = bounds.transport_bound(mi, n, lipschitz=3, c=c)
    assert bounds.wasserstein_bound(cost, n, lipschitz=3, p=p) == pytest.approx(expected)


@given(st.integers(0, 2**32))
def test_bounded_laws_satisfy_t1(seed):
    rng = np.random.default_rng(seed)
    points, (mu, nu) = rng.normal(size=(4, 2)), rng.dirichlet(np.ones(4), 2)
    distances = ot.dist(points, metric="euclidean")
    c = bounds.bounded_transport_constant(distances.max())
    assert ot.emd2(mu, nu, distances) <= bounds.transport_inequality(special.rel_entr(nu, mu).sum(), c=c)


def test_a_shifted_gaussian_attains_t2():
    kl = 1.5**2 / (2 * 3**2)
    assert bounds.transport_inequality(kl, c=bounds.gaussian_transport_constant(3)) == pytest.approx(1.5)


@pytest.mark.parametrize(
    ("name", "options", "loss", "predictions"),
    [
        ("absolute", {}, lambda f, y: abs(f - y), (-3, 3)),
        ("Huber", {"delta": 0.7}, lambda f, y: special.huber(0.7, f - y), (-3, 3)),
        ("squared", {"max_residual": 3}, lambda f, y: (f - y) ** 2, (-2, 3)),
        ("binary cross-entropy", {"eps": 0.1}, lambda f, y: -y * np.log(f) - (1 - y) * np.log(1 - f), (0.1, 0.9)),
    ],
)
def test_lipschitz_constants_are_the_steepest_slopes(name, options, loss, predictions):
    f, y = np.meshgrid(np.linspace(*predictions, 51), np.linspace(0, 1, 11))
    step = 1e-7
    slopes = np.hypot(loss(f + 2 * step, y) - loss(f - 2 * step, y), loss(f, y + step) - loss(f, y - step)) / (2 * step)
    assert bounds.lipschitz_constant(name, model_lipschitz=2, **options) == pytest.approx(slopes.max(), rel=1e-5)


def test_noisy_descent_is_a_sum_of_gaussian_channel_capacities():
    one_step = bounds.sgld_information([1], 0.5, grad_bound=math.sqrt(5 * 4 / 100), dim=5)
    assert one_step == pytest.approx(bounds.gaussian_mean(100, 5, 2, 0.5).mi)
    assert bounds.sgld_information([1, 0, 3], [1, 0, 1], grad_bound=1, dim=1) == pytest.approx(math.log(20) / 2)
    assert bounds.sgld_information([1, 1], [1, 0], grad_bound=1, dim=1) == math.inf


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bounds.mi_bound(math.nan, 1, sigma=1), "mi must be"),
        (lambda: bounds.mi_bound(1, 2.5, sigma=1), "whole number"),
        (lambda: bounds.mi_bound("1", 2, sigma=1), "one number"),
        (lambda: bounds.wasserstein_bound(1, 1, lipschitz=-1, p=1), "lipschitz must be"),
        (lambda: bounds.tensorize(1, 2, 3), "between 1 and 2"),
        (lambda: bounds.lipschitz_constant("squared", model_lipschitz=1), "without max_residual"),
        (lambda: bounds.lipschitz_constant("hinge", model_lipschitz=1), "not 'hinge'"),
        (lambda: bounds.sgld_information(500, 0.1, grad_bound=1, dim=1), "every update's step size"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
