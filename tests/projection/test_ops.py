"""The native ops against the plain PyTorch reference."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.projection.decoders import normal
from thesis_ext._ops import decode as kernels
from thesis_ext._ops.decode import Observations, Prior
from thesis_ext._ops.descent import Descent, Method
from thesis_ext._ops.program import Activation, Dense, chain, pack, quantize
from thesis_ext.projection.anchors import AnchorSearch
from thesis_ext.projection.interpreter import interpret
from thesis_ext.projection.reference import nearest_reference


def random_layers(sizes, activation=Activation.TANH):
    return [
        Dense(normal(outputs, inputs, seed=i) / inputs**0.5, normal(outputs, seed=i + 9), activation, 0.7)
        for i, (inputs, outputs) in enumerate(itertools.pairwise(sizes))
    ]


def in_float64(layers):
    return [layer._replace(weight=layer.weight.double(), bias=layer.bias.double()) for layer in layers]


@pytest.mark.parametrize("activation", Activation)
def test_activations_are_accurate_over_their_whole_range(activation):
    magnitudes = torch.cat([torch.logspace(-20, 4, 500), torch.linspace(0, 12, 500)])
    x = torch.cat([magnitudes, -magnitudes, torch.tensor([math.nan])])[:, None]
    layers = [Dense(torch.ones(1, 1), torch.zeros(1), activation, 0.7)]
    actual = kernels.decode(pack(chain(layers)), x)
    floor = 1e-6 if activation in (Activation.GELU, Activation.GELU_TANH, Activation.SINE) else 1e-30
    assert_close(
        actual, interpret(chain(in_float64(layers)), x.double()).float(), atol=floor, rtol=1e-5, equal_nan=True
    )


@given(st.lists(st.integers(1, 140), min_size=2, max_size=5), st.integers(0, 110), st.sampled_from(Activation))
def test_decode(sizes, rows, activation):
    layers, latents, targets = random_layers(sizes, activation), normal(rows, sizes[0]), normal(rows, sizes[-1], seed=2)
    targets[targets > 1] = math.nan
    points, _, squares = kernels.measure(pack(chain(layers)), latents, Observations(targets), Prior())
    expected = interpret(chain(in_float64(layers)), latents.double())
    assert_close(points, expected.float(), atol=1e-5, rtol=1e-5)
    assert_close(squares, (expected - targets).square().nansum(1).float(), atol=1e-5, rtol=1e-4)


@given(st.lists(st.integers(1, 70), min_size=1, max_size=2), st.integers(1, 9), st.integers(1, 90), st.integers(0, 60))
def test_nearest(sizes, groups, size, rows):
    mlp = pack(chain(random_layers([*sizes, groups * size], Activation.IDENTITY)), backward=False)
    queries = normal(rows, sizes[0])
    scores = kernels.decode(mlp, queries).view(rows, groups, size)
    assert torch.equal(kernels.nearest(mlp, queries, groups), scores.argmin(2) + size * torch.arange(groups))


@given(st.integers(1, 5), st.integers(1, 40), st.integers(1, 30))
def test_the_anchor_search_follows_its_reference(groups, size, rows):
    anchors, x = normal(groups * size, 6), normal(rows, 6, seed=2)
    search = AnchorSearch(anchors, [Dense(-2 * anchors, anchors.square().sum(1))], groups, torch.tensor(0.3))
    assert torch.equal(search(x), nearest_reference(lambda t: t, anchors, x, groups, prior=0.3))


def descend(mlp, observed, starts, **settings):
    method = Method("quasi_newton", starts.shape[1], torch.float32, starts.device, **settings)
    descent = Descent(method, starts[:, None], Prior())
    descent.search(mlp, observed)
    descent.keep_best()
    return descent.latents


@given(st.lists(st.integers(64, 200), min_size=2, max_size=3), st.integers(1, 20), st.sampled_from([1e-6, 1.0, 1e6]))
def test_quantised_values_and_gradients_are_close(sizes, rows, scale):
    layers = random_layers(sizes, Activation.LEAKY_RELU)
    layers[-1] = Dense(scale * layers[-1].weight, scale * layers[-1].bias)
    mlp = pack(chain(layers))
    if (quantized := quantize(mlp)) is None:
        pytest.skip("this CPU multiplies integers no faster than floats")
    observed, starts = Observations(scale * normal(rows, sizes[-1], seed=5)), normal(rows, sizes[0], seed=6)
    short_step = {"max_evaluations": 2, "preconditioner": 0.005 / scale**2 * torch.eye(sizes[0])}
    exact, rough = (descend(each, observed, starts, **short_step) for each in (mlp, quantized))
    values = [kernels.measure(each, starts, observed, Prior())[2] for each in (quantized, mlp)]
    assert_close(*values, atol=0, rtol=1e-3)
    assert 0 < (rough - exact).norm() < 0.02 * (exact - starts).norm()


def test_ops_refuse_what_they_cannot_read_safely():
    mlp = pack(chain(random_layers([3, 7, 6])))
    with pytest.raises(ValueError, match=r"expected latents of shape \(4, 3\)"):
        kernels.decode(mlp, normal(4, 2))
    with pytest.raises(ValueError, match="6 outputs fall into equal groups"):
        kernels.nearest(mlp, normal(4, 3), 4)
    with pytest.raises(ValueError, match=r"expected preconditioner of shape \(3, 3\)"):
        descend(mlp, Observations(normal(4, 6)), normal(4, 3), max_evaluations=2, preconditioner=torch.eye(2))
    with pytest.raises(ValueError, match=r"expected weights of shape \(4, 6\)"):
        descend(mlp, Observations(normal(4, 6), normal(2, 6)), normal(4, 3), max_evaluations=2)
