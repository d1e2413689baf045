"""The native ops against the plain PyTorch reference."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.projection.decoders import normal
from thesis_ext._ops import mlp as mlp_ops
from thesis_ext._ops import solve as solve_ops
from thesis_ext._ops.mlp import Activation, Dense, pack_mlp, quantize_mlp
from thesis_ext._ops.solve import RUNNING, Method, Solution
from thesis_ext.projection import AdamSolver
from thesis_ext.projection.reference import decode_reference


def random_layers(sizes, activation=Activation.TANH):
    return [
        Dense(normal(outputs, inputs, seed=i) / inputs**0.5, normal(outputs, seed=i + 9), activation, 0.7)
        for i, (inputs, outputs) in enumerate(itertools.pairwise(sizes))
    ]


def in_float64(layers):
    return [layer._replace(weight=layer.weight.double(), bias=layer.bias.double()) for layer in layers]


def methods(dim):
    bounds = torch.tensor([[-2.0] * dim, [2.0] * dim])
    return [
        Method("adam", AdamSolver([(4, 0.1)]).schedule().float(), 5, 0.0, 0.1, bounds),
        Method("quasi_newton", torch.eye(dim), 5, 1e-4, 0.0, None),
    ]


@pytest.mark.parametrize("activation", Activation)
def test_activations_are_accurate_over_their_whole_range(activation):
    magnitudes = torch.cat([torch.logspace(-20, 4, 500), torch.linspace(0, 12, 500)])
    x = torch.cat([magnitudes, -magnitudes, torch.tensor([math.nan])])[:, None]
    layers = [Dense(torch.ones(1, 1), torch.zeros(1), activation, 0.7)]
    actual, _ = mlp_ops.decode(*pack_mlp(layers), x, None)
    floor = 1e-6 if activation in (Activation.GELU, Activation.GELU_TANH) else 1e-30
    assert_close(
        actual.double(), decode_reference(in_float64(layers), x.double()), atol=floor, rtol=1e-5, equal_nan=True
    )


@given(st.lists(st.integers(1, 140), min_size=2, max_size=5), st.integers(0, 110), st.sampled_from(Activation))
def test_decode(sizes, rows, activation):
    layers, latents, targets = random_layers(sizes, activation), normal(rows, sizes[0]), normal(rows, sizes[-1], seed=2)
    targets[targets > 1] = math.nan
    points, squares = mlp_ops.decode(*pack_mlp(layers), latents, targets)
    expected = decode_reference(in_float64(layers), latents.double())
    assert_close(points, expected.float(), atol=1e-5, rtol=1e-5)
    assert_close(squares, (expected - targets).square().nansum(1).float(), atol=1e-5, rtol=1e-4)


@given(st.lists(st.integers(1, 70), min_size=1, max_size=2), st.integers(1, 9), st.integers(1, 90), st.integers(0, 60))
def test_nearest(sizes, groups, size, rows):
    mlp = pack_mlp(random_layers([*sizes, groups * size], Activation.IDENTITY), backward=False)
    queries = normal(rows, sizes[0])
    scores = mlp_ops.decode(*mlp, queries, None)[0].view(rows, groups, size)
    assert torch.equal(mlp_ops.nearest(*mlp, queries, groups), scores.argmin(2) + size * torch.arange(groups))


@given(st.lists(st.integers(64, 200), min_size=2, max_size=3), st.integers(1, 20), st.sampled_from([1e-6, 1.0, 1e6]))
def test_quantised_values_and_gradients_are_close(sizes, rows, scale):
    layers = random_layers(sizes, Activation.LEAKY_RELU)
    layers[-1] = Dense(scale * layers[-1].weight, scale * layers[-1].bias)
    mlp = pack_mlp(layers)
    if (quantized := quantize_mlp(mlp)) is None:
        pytest.skip("this CPU multiplies integers no faster than floats")
    targets, starts = scale * normal(rows, sizes[-1], seed=5), normal(rows, 1, sizes[0], seed=6)
    method = Method("quasi_newton", torch.tensor(0.01 / scale**2), 2, 0.0, 0.0, None)  # One short step of descent.
    exact, rough = (Solution(*solve_ops.solve(*mlp, *method, q, targets, starts)) for q in (None, quantized))
    assert_close(rough.values, exact.values, atol=0, rtol=1e-3)
    assert 0 < (rough.latents - exact.latents).norm() < 0.02 * (exact.latents - starts).norm()


def test_opcheck():
    mlp = pack_mlp(random_layers([3, 7, 6]))
    torch.library.opcheck(mlp_ops.decode, (*mlp, normal(4, 3), normal(4, 6)))
    torch.library.opcheck(mlp_ops.decode, (*mlp, normal(4, 3), None))
    torch.library.opcheck(mlp_ops.nearest, (*mlp, normal(4, 3), 2))
    for method in methods(3):
        torch.library.opcheck(solve_ops.solve, (*mlp, *method, None, normal(4, 6), normal(4, 2, 3)))
        states, counts = torch.zeros(4, method.state_size(3)), torch.zeros(4, dtype=torch.int32)
        results = (torch.zeros(4), counts, counts + RUNNING)
        torch.library.opcheck(
            solve_ops.step, (*method, 3, torch.arange(4), torch.ones(4), normal(4, 3), states, *results)
        )


def test_ops_refuse_what_they_cannot_read_safely():
    mlp, method = pack_mlp(random_layers([3, 7, 6])), methods(3)[0]
    with pytest.raises(ValueError, match=r"expected latents of shape \(4, 3\)"):
        mlp_ops.decode(*mlp, normal(4, 2), None)
    with pytest.raises(ValueError, match="packed weights"):
        mlp_ops.decode(*mlp._replace(sizes=[3, 70, 6]), normal(4, 3), None)
    with pytest.raises(ValueError, match="groups that divides 6"):
        mlp_ops.nearest(*mlp, normal(4, 3), 4)
    with pytest.raises(ValueError, match=r"expected table of shape \(8, 3\)"):
        solve_ops.solve(*mlp, *method._replace(max_evaluations=9), None, normal(4, 6), normal(4, 1, 3))
