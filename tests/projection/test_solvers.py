import copy
import math
from unittest import mock

import numpy as np
import pytest
import scipy.optimize
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import thesis_ext as tx
from tests.projection.decoders import ACTIVATIONS, Formula, Unfused, convolutional, linear, mlp, near, normal
from thesis_ext._ops.descent import Descent
from thesis_ext._ops.program import Dense, chain, pack, quantize
from thesis_ext.projection.backends import Fused
from thesis_ext.projection.reference import adam_reference, nearest_reference, tuned_adam


def objective(decoder, x, latents, prior=0.0):
    return (decoder(latents) - x).square().nansum(1) + prior * latents.square().sum(1)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("options", [{}, {"prior": 0.1, "bounds": (-0.5, 0.8)}])
def test_adam_follows_torch_optim(path, activation, options):
    decoder, stages = mlp(3, 37, 21, 9, activation=ACTIVATIONS[activation]), [(12, 0.05), (8, 0.01)]
    x, init = normal(13, 9), normal(13, 3, seed=5).clamp(-0.5, 0.8)
    x[::3, 2] = math.nan
    result = tx.ManifoldProjection(path(decoder), solver=tx.AdamSolver(stages), **options).solve(x, init=init)
    assert result.fused == path.fused
    assert_close(result.latents, adam_reference(decoder, x, init, stages, **options), atol=1e-4, rtol=0)
    assert (result.evaluations == 21).all()


def test_adam_in_float64_follows_the_thesis_schedule_of_resets():
    assert tx.AdamSolver.thesis() == tx.AdamSolver([(100, 5), (100, 5), (100, 5), (400, 1e-3)])
    decoder, stages = mlp(2, 9, 4).double(), [(30, 0.5), (30, 0.5), (40, 1e-3)]
    x, init = normal(5, 4).double(), normal(5, 2).double()
    result = tx.ManifoldProjection(decoder, solver=tx.AdamSolver(stages)).solve(x, init=init)
    assert_close(result.latents, adam_reference(decoder, x, init, stages), atol=1e-8, rtol=0)


@pytest.mark.parametrize(("steps", "status"), [(3, tx.Status.OUT_OF_STEPS), (500, tx.Status.CONVERGED)])
def test_adam_says_whether_it_settled(path, steps, status):
    layer = tx.ManifoldProjection(path(linear([1.0], [2.0])), solver=tx.AdamSolver([(steps, 0.05)]))
    assert layer.solve(torch.tensor([1.0, 0.0])).status == status


@given(st.integers(1, 12), st.integers(0, 20), st.sampled_from([0.0, 0.3]), st.booleans(), st.integers(0, 99))
def test_a_linear_decoder_gives_bounded_least_squares(dim, extra, prior, bounded, seed):
    decoder, x = mlp(dim, 2 * dim + extra, seed=seed), normal(2 * dim + extra, seed=seed)
    x[: extra // 2] = math.nan
    bounds = (-0.3, 0.4) if bounded else (-math.inf, math.inf)
    weight, bias = (parameter.detach().double().numpy() for parameter in decoder.parameters())
    seen = ~x.isnan().numpy()
    matrix = np.vstack([weight[seen], prior**0.5 * np.eye(dim)])
    exact = scipy.optimize.lsq_linear(matrix, np.r_[(x.numpy() - bias)[seen], np.zeros(dim)], bounds, method="bvls")
    for module, rtol in ((decoder, 1e-4), (Unfused(decoder), 1e-4), (copy.deepcopy(decoder).double(), 1e-12)):
        layer = tx.ManifoldProjection(module, prior=prior, bounds=bounds)
        result = layer.solve(x.to(next(module.parameters()).dtype))
        assert result.converged
        assert result.objective.item() == pytest.approx(2 * exact.cost, rel=rtol)


@given(
    st.lists(st.integers(1, 150), min_size=2, max_size=5),
    st.sampled_from(list(ACTIVATIONS)),
    st.integers(1, 40),
    st.sampled_from([0.0, 0.01]),
    st.booleans(),
)
def test_quasi_newton_never_ends_worse_than_it_began(sizes, activation, budget, prior, fused):
    decoder = mlp(*sizes, activation=ACTIVATIONS[activation])
    x, init = normal(7, sizes[-1]), 3 * normal(7, sizes[0], seed=2)
    solver = tx.QuasiNewtonSolver(max_evaluations=budget)
    result = tx.ManifoldProjection(decoder if fused else Unfused(decoder), solver=solver, prior=prior).solve(
        x, init=init
    )
    assert (result.objective <= objective(decoder, x, init, prior) * (1 + 1e-5) + 1e-9).all()
    assert_close(result.objective, objective(decoder, x, result.latents, prior), atol=1e-4, rtol=1e-3)
    assert (result.evaluations <= budget).all()
    assert (result.converged | (result.status == tx.Status.OUT_OF_STEPS)).all()


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_a_curve_agrees_with_a_grid_search(path, activation):
    decoder = mlp(1, 75, 75, 2, activation=ACTIVATIONS[activation])
    with torch.no_grad():
        for module in decoder[::2]:
            module.weight *= 3
        grid = decoder(torch.linspace(-6, 6, 20001)[:, None])
    x, _ = near(decoder, 200, 1, noise=0.3)
    result = tx.ManifoldProjection(path(decoder), bounds=(-6, 6)).solve(x)
    assert result.converged.all()
    assert (result.distance <= (x[:, None] - grid).norm(dim=2).amin(1) + 2e-3).all()


@pytest.mark.parametrize("units", [1e-4, 1e-2, 1e2, 1e4, (1e-2, 1.0, 1.0, 1e3)])
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_the_latent_scale_does_not_matter(path, units, activation):
    decoder = mlp(4, 40, 40, 30, activation=ACTIVATIONS[activation])
    x, _ = near(decoder, 480, 4, noise=0.02)  # So many that one point in another local minimum does not move the mean.
    default, thorough = (tx.ManifoldProjection(path(decoder), starts=starts) for starts in (None, 8))
    usual, usual_deepest = default.solve(x), thorough.solve(x[:60])
    decoder[0].weight.data /= torch.tensor(units)
    rescaled, rescaled_deepest = default.solve(x), thorough.solve(x[:60])
    assert (rescaled_deepest.distance <= 1.01 * usual_deepest.distance).all()  # No luck with local minima is needed.
    assert rescaled.distance.mean() <= 1.003 * usual.distance.mean()
    assert rescaled.evaluations.sum() <= 1.5 * usual.evaluations.sum()


@pytest.mark.parametrize("sizes", [(2, 19, 3), (8, 128, 128, 64), (16, 256, 300), (80, 100, 200)])
def test_the_default_is_as_near_as_tuned_adam(sizes):
    decoder = mlp(*sizes, activation=nn.ReLU)
    x, _ = near(decoder, 32, sizes[0])
    result = tx.ManifoldProjection(decoder).solve(x)
    assert result.distance.mean() <= 1.005 * tuned_adam(decoder, x, sizes[:1]).mean()


@pytest.mark.parametrize("chosen", ["auto", "autograd"])
def test_a_convolutional_decoder_recovers_its_latents(chosen):
    decoder = convolutional().eval()
    x, latents = near(decoder, 6, 3, 1, 1, noise=0)
    result = tx.ManifoldProjection(decoder, (3, 1, 1), backend=chosen).solve(x)
    assert result.fused == (chosen == "auto")
    assert_close(result.latents, latents, atol=1e-3, rtol=0)


def test_a_latent_too_wide_for_a_preconditioner(path):
    decoder, x = mlp(600, 1500), normal(3, 1500)
    weight, bias = decoder.parameters()
    exact = (decoder(torch.linalg.lstsq(weight, (x - bias).T).solution.T) - x).norm(dim=1)
    assert_close(tx.ManifoldProjection(path(decoder)).solve(x).distance, exact, atol=0, rtol=2e-3)


def test_steps_into_undefined_territory_are_taken_back():
    layer = tx.ManifoldProjection(Formula(lambda t: (t.log(), t.sqrt())), 1)
    x = torch.tensor([math.log(0.01), 0.1])
    assert layer.solve(x, init=torch.tensor([5.0])).latents.item() == pytest.approx(0.01, rel=1e-3)
    assert layer.solve(x).latents.item() == pytest.approx(0.01, rel=1e-3)
    assert layer.solve(x, init=torch.tensor([-1.0])).status == tx.Status.NOT_FINITE


@pytest.mark.parametrize("case", ["complete", "hidden", "weighted"])
def test_a_point_starts_at_its_nearest_given_anchor(path, case):
    decoder, anchors, x = mlp(3, 20, 11), normal(101, 3), normal(50, 11, seed=3) / 3
    if case != "complete":
        x[normal(50, 11, seed=4) > 0.5] = math.nan
    weight = normal(50, 11, seed=5).exp() if case == "weighted" else None
    options = {"solver": tx.QuasiNewtonSolver(max_evaluations=1), "anchors": anchors, "prior": 0.05}
    expected = nearest_reference(decoder, anchors, x, 1, 1.0 if weight is None else weight, 0.05)[:, 0]
    for starts in (1, 7):
        result = tx.ManifoldProjection(path(decoder), starts=starts, **options).solve(x, weight=weight)
        assert torch.equal(result.latents, expected)
        assert (result.evaluations == starts).all()


def test_more_starts_escape_more_local_minima(path):
    decoder = mlp(4, 30, 30, 12)
    for module in decoder[::2]:
        module.weight.data *= 6
    x, _ = near(decoder, 100, 4, noise=0.5)
    one, many = (tx.ManifoldProjection(path(decoder), starts=starts).solve(x).distance for starts in (1, 16))
    assert (many <= one + 1e-3).all()
    assert many.mean() < 0.99 * one.mean()


def test_chunks_change_nothing(monkeypatch):
    decoder = mlp(2, 9, 4)
    x, init = near(decoder, 101, 2)
    layer, mask = tx.ManifoldProjection(decoder), normal(101, 4) < 1
    whole = layer.solve(x, mask), layer.solve(x, init=init)
    monkeypatch.setattr(Fused, "chunk_jobs", lambda *_: 14)
    layer = tx.ManifoldProjection(decoder)
    with mock.patch.object(Descent, "search", autospec=True, side_effect=Descent.search) as search:
        assert_close((layer.solve(x, mask), layer.solve(x, init=init)), whole, atol=0, rtol=0, equal_nan=True)
    assert search.call_count >= 2 * len(x) / 14


@pytest.mark.parametrize("case", ["ordinary", "on the manifold", "a unit dwarfs the others", "masked, with a prior"])
def test_the_search_in_integers_loses_nothing(case):
    decoder, options = mlp(5, 130, 171, 601, activation=nn.LeakyReLU), {}
    if case == "a unit dwarfs the others":
        decoder[0].weight.data[0] *= 1e5
        decoder[0].bias.data[0] *= 1e5
        decoder[2].weight.data[:, 0] /= 1e5
    x, latents = near(decoder, 24, 5, noise=0 if case == "on the manifold" else 0.02)
    if case == "masked, with a prior":
        x[:, ::3], options = math.nan, {"prior": 0.01}
    with mock.patch.object(Descent, "search", autospec=True, side_effect=Descent.search) as search:
        result = tx.ManifoldProjection(decoder, **options).solve(x)
    if quantize(pack(chain([Dense(torch.ones(99, 99), torch.ones(99))]))) is not None:
        assert search.call_args_list[0].args[1].quantized is not None
    exact = tx.ManifoldProjection(copy.deepcopy(decoder).double(), **options).solve(x.double(), init=latents)
    assert result.converged.all()
    assert_close(result.points, decoder(result.latents), atol=1e-5, rtol=0)
    assert_close(result.objective, exact.objective.float(), atol=1e-8, rtol=3e-3)


def test_outputs_in_very_different_units(path):
    decoder = mlp(4, 64, 13)
    decoder[0].weight.data *= 3
    units = torch.logspace(3, -1, 13) ** torch.linspace(1, 0.5, 13)
    decoder[2].weight.data *= units[:, None]
    x, _ = near(decoder, 60, 4, noise=0)
    errors = (tx.ManifoldProjection(path(decoder))(x) - x).abs() / x.std(0)
    assert (errors < 0.02).all()


@pytest.mark.parametrize("case", ["two outputs dwarf the rest", "condition 10,000"])
def test_an_ill_conditioned_decoder_does_not_stop_early(path, case):
    decoder = mlp(6, 784)
    if case == "condition 10,000":
        decoder[0].weight.data = decoder[0].weight * torch.logspace(2, -2, 6) @ torch.linalg.qr(normal(6, 6)).Q
    else:
        decoder[0].weight.data[:2] *= 1000
    x, _ = near(decoder, 20, 6, noise=0.01)
    weight, bias = (parameter.double() for parameter in decoder.parameters())
    exact = (torch.linalg.lstsq(weight, (x - bias).T).solution.T @ weight.T + bias - x).norm(dim=1)
    assert_close(tx.ManifoldProjection(path(decoder)).solve(x).distance, exact.float(), atol=0, rtol=3e-3)


def test_a_decoder_is_asked_only_for_latents_that_it_accepts():
    def spread(t):
        return [torch.distributions.Normal(0, t).entropy(), t]

    x = torch.stack(spread(torch.tensor(0.7)))
    assert_close(tx.ManifoldProjection(Formula(spread), 1, bounds=(0.5, 1.5))(x), x)
    assert_close(tx.ManifoldProjection(Formula(lambda t: spread(t.tanh().mul(t).div(9).neg().exp())), 1)(x), x)


def test_wide_outputs():
    decoder = mlp(3, 16, 5000)
    x, latents = near(decoder, 4, 3, noise=0)
    assert_close(tx.ManifoldProjection(decoder).solve(x).latents, latents, atol=1e-3, rtol=0)
