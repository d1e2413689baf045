"""A wide, linear last layer is folded away, and the answers stay those of the whole problem."""

import math

import pytest
import torch
from torch.testing import assert_close

import thesis_ext as tx
from tests.projection.decoders import mlp, near, normal


def is_folded(layer):
    return all(plan.folded is not None for plan in layer._planner._plans.values())


@pytest.mark.parametrize(("noise", "offset", "prior"), [(0, 0, None), (0.5, 0, None), (0.05, 300, None), (0.5, 0, 2.0)])
def test_the_answer_is_that_of_the_whole_problem(noise, offset, prior):
    decoder = mlp(4, 24, 700)
    decoder[2].bias.data += offset
    x, latents = near(decoder, 20, 4, noise=noise)
    layer = tx.ManifoldProjection(decoder, prior=prior)
    found = layer.solve(x)
    assert is_folded(layer) and found.converged.all()
    assert_close(found.points, decoder(found.latents))
    assert_close(found.distance, (found.points - x).norm(dim=1))
    exact = tx.ManifoldProjection(decoder.double(), prior=prior).solve(x.double(), init=latents.double())
    assert_close(found.objective.double(), exact.objective, atol=1e-6, rtol=1e-3)


def test_a_last_layer_of_low_rank_under_a_context():
    network, context = mlp(6, 24, 700), normal(9, 2)
    network[2].weight.data[:, 12:] = network[2].weight.data[:, :12]
    layer = tx.ManifoldProjection(lambda t, c: network(torch.cat([t, c], dim=1)), 4)
    x = network(torch.cat([normal(9, 4, seed=2), context], dim=1)).detach()
    assert layer.solve(x, context=context).distance.max() < 1e-3
    assert is_folded(layer)


def test_a_whole_row_does_not_depend_on_gaps_in_the_others():
    decoder = mlp(4, 24, 700)
    layer, (x, _) = tx.ManifoldProjection(decoder), near(decoder, 6, 4)
    damaged = x.clone()
    damaged[1, 100:], damaged[2, 2:], damaged[3, 0] = math.nan, math.nan, math.inf
    together = layer.solve(damaged)
    for row in range(6):
        assert_close(
            layer.solve(damaged[row])[:6], [field[row] for field in together[:6]], atol=0, rtol=0, equal_nan=True
        )
    assert torch.equal(together.points[[0, 4, 5]], layer(x)[[0, 4, 5]])
    assert together.status[3] == tx.Status.INVALID_INPUT


def test_a_few_outputs_that_dwarf_the_rest_are_not_folded_into_them():
    decoder = mlp(4, 24, 700)
    decoder[2].weight.data[:2] *= 1000
    layer = tx.ManifoldProjection(decoder)
    assert layer.solve(near(decoder, 9, 4, noise=0)[0]).distance.max() < 1e-2
    assert not is_folded(layer)
