"""The default solver on a decoder that was trained on real data. Those in tests/projection have random weights."""

import pytest
import torch

import thesis_ext as tx
from examples.models import LATENT, digits, trained_vae
from thesis_ext.projection.reference import tuned_adam


@pytest.mark.parametrize("hidden", [0.0, 0.3])
def test_the_default_is_as_near_as_adam_for_a_fraction_of_its_evaluations(hidden):
    decoder, x = trained_vae().decoder, digits()[1].images
    x = x.masked_fill(torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) < hidden, torch.nan)
    steps, restarts = 100, 4
    adam = tuned_adam(decoder, x, (LATENT,), steps, restarts=restarts)
    for backend in ("fused", "autograd"):
        results = [tx.ManifoldProjection(decoder, backend=backend, seed=seed).solve(x) for seed in range(3)]
        converged, distance, evaluations = (
            torch.cat([getattr(result, name) for result in results])
            for name in ("converged", "distance", "evaluations")
        )
        assert converged.all()
        assert distance.mean() <= 1.005 * adam.mean()
        assert evaluations.float().mean() < steps * restarts / 8
