"""The mixture's shortcuts against dense algebra and SciPy's Student distribution."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_t, t

from thesis_ext.surface.mixture import DEGREES_OF_FREEDOM, Mixture


def problem(dim, seed=0, rows=2):
    rng = np.random.default_rng(seed)
    parts = rng.normal(size=(3, 5)), rng.normal(size=(3, dim, 5)), rng.uniform(0.1, 1, (3, 5))
    return Mixture(*map(torch.tensor, parts)), rng.normal(size=(rows, 5))


def dense(mixture, row):
    """For each patch, the log density of the observed cells less its constant, and the other cells' mean."""
    seen, densities, means = ~np.isnan(row), [], []
    peak = multivariate_t(np.zeros(seen.sum()), df=DEGREES_OF_FREEDOM).logpdf(np.zeros(seen.sum()))
    for centre, tangents, deviations in zip(*(part.numpy() for part in vars(mixture).values()), strict=True):
        scale = tangents.T @ tangents + np.diag(deviations**2)
        observed = scale[seen][:, seen]
        densities.append(multivariate_t(centre[seen], observed, DEGREES_OF_FREEDOM).logpdf(row[seen]) - peak)
        means.append(centre + scale[:, seen] @ np.linalg.solve(observed, (row - centre)[seen]))
    return np.array(densities), np.array(means)


@given(st.integers(1, 4), arrays.arrays(bool, st.tuples(st.integers(1, 6), st.just(3))), st.integers(0, 99))
def test_densities_fills_and_leaving_a_cell_out(dim, hidden, seed):
    mixture, x = problem(dim, seed, len(hidden))
    x[:, :3][hidden] = np.nan
    posterior = mixture.posterior(torch.tensor(x))
    without = mixture.likelihood(torch.tensor(x), leave_one_out=True).without_each
    for index, row in enumerate(x):
        (densities, means), gaps = dense(mixture, row), np.isnan(row)
        np.testing.assert_allclose(posterior.log_densities[:, index], densities, atol=1e-8)
        np.testing.assert_allclose(mixture.mean(posterior)[index][gaps], (softmax(densities) @ means)[gaps], atol=1e-8)
        assert without[index, 4] == pytest.approx(logsumexp(dense(mixture, np.r_[row[:4], np.nan])[0]))


@pytest.mark.parametrize("group_values", [1, 10**6], ids=["patch by patch", "all at once"])
def test_the_likelihood_ratio_of_one_unrelated_cell(monkeypatch, group_values):
    monkeypatch.setattr("thesis_ext.surface.mixture._CPU_GROUP_VALUES", group_values)
    mixture, x = problem(2)
    x[0, 1] = np.nan
    ratios = mixture.likelihood(torch.tensor(x), leave_one_out=True).outlier_log_ratio(torch.tensor(x))
    for row, ratio in zip(x, ratios, strict=True):
        apart = [
            logsumexp(dense(mixture, np.where(np.arange(5) == cell, np.nan, row))[0]) + t(4).logpdf(row[cell])
            for cell in np.flatnonzero(~np.isnan(row))
        ]
        expected = logsumexp(apart, b=1 / len(apart)) - t(4).logpdf(0) - logsumexp(dense(mixture, row)[0])
        assert ratio == pytest.approx(expected)


@pytest.mark.parametrize(("gaps", "rows"), [(False, 2), (True, 2), (True, 5)])
def test_the_gradient_agrees_with_finite_differences(gaps, rows):
    mixture, x = problem(3, rows=rows)
    x[0, 1] = np.nan if gaps else 0
    parts = [part.requires_grad_() for part in vars(mixture).values()]
    assert torch.autograd.gradcheck(lambda *parts: Mixture(*parts).posterior(torch.tensor(x)).log_densities, parts)
