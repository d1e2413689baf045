"""How often `CONVERGED` is false, and how right the default implicit gradients are."""

import copy

import pytest
import torch

import thesis_ext as tx
from tests.projection.decoders import normal
from tests.projection.sweep import random_mlp, random_model


def is_narrow(trial):
    """Whether a hidden layer is under three times the latent's width. Its Jacobian is then often singular."""
    return any(layer.out_features < 3 * trial.dim for layer in trial.decoder[:-1:2])


SEEDS = range(1000, 2000)  # The solver was tuned on others.
SWEEPS = {
    "random MLPs": lambda: [trial for seed in SEEDS if not is_narrow(trial := random_mlp(seed, 10))],
    "MLPs with a narrow layer": lambda: [trial for seed in SEEDS if is_narrow(trial := random_mlp(seed, 10))],
    "physical models in mixed units": lambda: [random_model(seed, 10) for seed in SEEDS[:210]],
}


@pytest.mark.parametrize("name", SWEEPS)
def test_false_convergence(measure, threads, name):
    threads(1)
    trials = SWEEPS[name]()

    def check(results):
        counts = [trial.false_convergences(result) for trial, result in zip(trials, results, strict=True)]
        false, converged = map(sum, zip(*counts, strict=True))
        assert false <= converged / (100 if "narrow" in name else 500)
        return f"SciPy gains over 10% on {false} of {converged:,} converged rows"

    case = f"Trust: 10 rows on each of {len(trials)} {name}, one thread"
    measure(case, "thesis-ext", lambda: [trial.solve() for trial in trials], check, once=True)


def test_implicit_gradients(measure, trained, mnist):
    (decoder, codes), x, seed = trained("thesis"), mnist[1][:200].clone().requires_grad_(), normal(200, 784)
    result = tx.ManifoldProjection(decoder, anchors=codes).solve(x)
    exact = tx.ManifoldProjection(copy.deepcopy(decoder).double())(x.double(), init=result.latents.detach())
    (expected,) = torch.autograd.grad(exact, x, seed.double())

    def check(found):
        errors = (found[0] - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.quantile(0.9) <= 0.01
        return f"within 1% of float64 on {(errors <= 0.01).float().mean():.0%} of rows; median {errors.median():.2%}"

    case = "Trust: the default implicit gradient, thesis decoder, 200 MNIST images"
    measure(case, "thesis-ext", lambda: torch.autograd.grad(result.points, x, seed, retain_graph=True), check)
