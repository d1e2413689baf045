"""`CONVERGED` means it, and no gradient is wrong in silence. benchmarks/test_convergence.py has the full sweep."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import thesis_ext as tx
from tests.projection.decoders import Formula, linear, mlp, near, normal
from tests.projection.sweep import MODELS, Trial, random_mlp, random_model

SOLVERS = [tx.QuasiNewtonSolver(), tx.AdamSolver([(300, 0.05)])]


@pytest.mark.parametrize("seed", range(8))
def test_scipy_gains_little_on_an_mlp(path, seed):
    trial = random_mlp(seed, rows=3)
    assert trial.false_convergences(trial.solve(path))[0] == 0


@pytest.mark.parametrize("seed", range(3 * len(MODELS)))
def test_scipy_gains_little_on_a_model_in_mixed_units(seed):
    trial = random_model(seed, rows=3)
    assert trial.false_convergences(trial.solve()) == (0, 3)


@pytest.mark.parametrize(("activation", "width"), [(nn.ReLU, 32), (nn.Tanh, 16)])
def test_a_nearly_singular_decoder_does_not_stop_on_a_plateau(activation, width):
    decoder = mlp(16, width, width, 784, activation=activation, seed=1)
    trial = Trial(decoder, near(decoder, 60, 16, noise=3e-4)[0], 16)
    first = trial.solve()
    more = tx.ManifoldProjection(decoder, solver=tx.QuasiNewtonSolver(1e-7)).solve(trial.x, init=first.latents)
    assert first.converged.sum() > 40
    assert (first.objective <= 1.1 * more.objective)[first.converged].all()


def test_a_latent_in_mixed_units_from_zero(path):
    layer = tx.ManifoldProjection(path(linear([1.0, 1e5], [1.0, 0.0], [0.0, 1e5])))
    result = layer.solve(torch.tensor([5.0, 3.0, 2.0]), init=torch.zeros(2))
    assert_close(result.latents, torch.tensor([3.0, 2e-5]), atol=0, rtol=1e-3)


def test_one_large_output_does_not_hide_the_others(path):
    decoder = mlp(4, 64, 20)
    decoder[2].weight.data[0] = 0
    x, _ = near(decoder, 20, 4, noise=0.01)
    distances = []
    for offset in (0.0, 1e7):
        decoder[2].bias.data[0] = x[:, 0] = offset
        distances.append(tx.ManifoldProjection(path(decoder)).solve(x).distance)
    assert_close(*distances, atol=0, rtol=1e-3)


@pytest.mark.parametrize("prior", [None, 1e-3])
@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b: (a.round(), b.round(), (a + b).round()),
        lambda a, b: (a, b.detach(), a + b.detach()),
        lambda a, b: (a.sign(), b, b),
        lambda a, b: (a, b, 0.1 * (a + b) - 9 * (a + b).detach()),
    ],
    ids=["rounded", "one detached", "sign", "wrong slope"],
)
def test_a_gradient_that_misleads_is_not_convergence(formula, prior):
    layer = tx.ManifoldProjection(Formula(formula), 2, prior=prior)
    result = layer.solve(torch.tensor([3.0, 2.0, 4.0]), init=torch.tensor([-0.2, 0.1]))
    assert result.status == tx.Status.STALLED
    assert result.points.isfinite().all()


def test_adam_without_a_gradient_has_not_converged():
    layer = tx.ManifoldProjection(Formula(lambda t: (t.round(), t.round())), 1, solver=SOLVERS[1])
    assert layer.solve(torch.tensor([3.0, 2.0]), init=torch.ones(1)).status == tx.Status.STALLED


def test_a_wall_of_nan_is_not_convergence():
    layer = tx.ManifoldProjection(Formula(lambda t: (t.where(t < 1, math.nan), t)), 1)
    result = layer.solve(torch.tensor([3.0, 3.0]), init=torch.zeros(1))
    assert result.status == tx.Status.STALLED
    assert 0.99 < result.latents.item() < 1


def test_an_ignored_coordinate_and_a_symmetric_start_are_no_obstacle():
    result = tx.ManifoldProjection(Formula(lambda a, b: (a, 2 * a)), 2).solve(torch.tensor([1.0, 0.0]))
    assert result.converged
    result = tx.ManifoldProjection(Formula(lambda t: (t**2, t**2)), 1).solve(
        torch.tensor([4.0, 5.0]), init=torch.zeros(1)
    )
    assert result.converged and result.latents.abs().item() == pytest.approx(4.5**0.5, rel=1e-3)


@pytest.mark.filterwarnings("error")
def test_default_implicit_gradients_are_those_of_float64(path):
    """Wide outputs and large residuals give the loosest default tolerance."""
    decoder = mlp(10, 40, 784).append(nn.Sigmoid()).requires_grad_(False)
    for module in decoder[::2]:
        module.weight *= 3
    x, seed = near(decoder, 12, 10, noise=0.2)[0].requires_grad_(), normal(12, 784, seed=5)
    result = tx.ManifoldProjection(path(decoder)).solve(x)
    exact = tx.ManifoldProjection(copy.deepcopy(decoder).double())(x.double(), init=result.latents.detach())
    found, expected = (torch.autograd.grad(points, x, seed.to(points))[0] for points in (result.points, exact))
    assert ((found - expected).norm(dim=1) < 0.01 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("solver", [tx.QuasiNewtonSolver(max_evaluations=2), tx.AdamSolver([(2, 0.01)])], ids=str)
def test_an_unconverged_row_s_gradient_comes_with_a_warning(path, solver):
    decoder = mlp(3, 20, 9)
    x, latents = near(decoder, 5, 3, noise=0.01)
    (expected,) = torch.autograd.grad(tx.ManifoldProjection(decoder)(x.requires_grad_()).sum(), x)
    points = tx.ManifoldProjection(path(decoder), solver=solver)(x, init=latents + 0.5)
    with pytest.warns(RuntimeWarning, match="5 of 5 projected points are not at a minimum"):
        assert_close(torch.autograd.grad(points.sum(), x)[0], expected, atol=1e-2, rtol=0)


@pytest.mark.parametrize("dim", [1, 70])
def test_a_hessian_that_cannot_be_solved_gives_a_warning_and_no_gradient(dim):
    def cusp(t):
        return torch.cat([t, t.abs() ** 1.5], dim=1)  # Its second derivative is infinite at zero.

    x = torch.tensor([[0.0, -1.0], [1.0, 1.0]]).repeat_interleave(dim, dim=1).requires_grad_()
    points = tx.ManifoldProjection(cusp, dim)(x, init=x[:, :dim])
    with pytest.warns(RuntimeWarning, match="1 of 2"):
        points.sum().backward()
    assert not x.grad[0].any() and x.grad[1].all() and x.grad.isfinite().all()
