"""A frozen layer begins on a low-rank stand-in, and still ends at the decoder's own minimum."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import thesis_ext as tx
from tests.projection.decoders import mlp, near, normal
from thesis_ext._ops.program import Activation, Dense, chain, count_products
from thesis_ext.projection.interpreter import interpret
from thesis_ext.projection.low_rank import stand_in


def layers(dim, middle):
    return [Dense(normal(400, dim) / dim**0.5, normal(400, seed=2)), Dense(middle, normal(500, seed=3))]


def test_a_matrix_that_acts_on_few_directions_is_reproduced():
    program, latents = chain(layers(6, normal(500, 400) / 20)), normal(1024, 6, seed=4)
    cheap = stand_in(program, latents, torch.Generator())
    assert count_products(cheap) < count_products(program) / 2
    assert_close(
        interpret(cheap, 3 * latents[:9].flip(1)), interpret(program, 3 * latents[:9].flip(1)), atol=1e-3, rtol=0
    )


def test_a_matrix_that_needs_its_rank_keeps_it():
    first, second = layers(6, normal(500, 400) / 20)
    program = chain([first._replace(weight=30 * first.weight, activation=Activation.SINE), second])
    assert stand_in(program, normal(1024, 6, seed=4), torch.Generator()) is None


@pytest.mark.parametrize("options", [{}, {"starts": 3}, {"loss": "l1", "prior": 0.1}, {"bounds": (-0.5, 0.5)}], ids=str)
@pytest.mark.parametrize("noise", [0, 0.05])
def test_the_answers_are_those_of_the_layer(options, noise):
    decoder = mlp(5, 400, 500, activation=nn.ReLU).append(nn.Tanh()).requires_grad_(False)
    layer, (x, _) = tx.ManifoldProjection(decoder, **options), near(decoder, 30, 5, noise=noise)
    x[0, ::2], x[1, 0] = torch.nan, torch.inf
    frozen = layer.freeze()
    found, expected = frozen.solve(x), layer.solve(x)
    assert frozen._ready[0]._stand_in is not None and torch.equal(found.status, expected.status)
    assert_close(found.objective, expected.objective, atol=2e-4, rtol=5e-3, equal_nan=True)
    assert_close(found.points, decoder(found.latents), equal_nan=True)
    assert torch.equal(frozen(x[7]), found.points[7])
