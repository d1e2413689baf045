"""How often `CONVERGED` is false, and how right the default implicit gradients are."""

import copy

import pytest
import torch

import thesis_ext as tx
from tests.projection.decoders import normal
from tests.projection.sweep import random_mlp, random_model


@pytest.mark.parametrize(
    ("name", "make", "count"), [("random MLPs", random_mlp, 1000), ("models in mixed units", random_model, 210)]
)
def test_false_convergence(measure, threads, name, make, count):
    threads(1)
    trials = [make(seed, rows=10) for seed in range(1000, 1000 + count)]  # The solver was tuned on other seeds.

    def check(results):
        counts = [trial.false_convergences(result) for trial, result in zip(trials, results, strict=True)]
        false, converged = map(sum, zip(*counts, strict=True))
        assert false <= converged / 500
        return f"SciPy gains over 10% on {false} of {converged:,} converged rows"

    case = f"Trust: 10 rows on each of {count} {name}, one thread"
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
