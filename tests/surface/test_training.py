"""`fit_surface` on users' own modules."""

import copy

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits, make_circles, make_moons
from sklearn.decomposition import PCA
from torch import nn

import thesis_ext as tx
from thesis_ext.projection.reference import adam_reference
from thesis_ext.surface.curve import Polyline
from thesis_ext.surface.network import make_decoder
from thesis_ext.surface.start import untouched_layers


def saddle(rows, seed=0):
    a, b = torch.rand(2, rows, generator=torch.Generator().manual_seed(seed)) * 2 - 1
    return torch.stack([a, b, a * b, a**2 - b**2, a + b**2], dim=1)


def small(seed=0):
    return make_decoder((2, 32, 32, 5), "tanh", False, seed)


def distance(layer, x):
    with torch.no_grad():
        return float(layer.solve(torch.as_tensor(x, dtype=torch.float32)).distance.mean())


def pca_distance(train, test, dim):
    pca = PCA(dim).fit(train)
    return np.linalg.norm(pca.inverse_transform(pca.transform(test)) - np.asarray(test), axis=1).mean()


@pytest.mark.parametrize(
    ("make", "unit", "offset"),
    [(make_moons, 1, 0), (lambda *a, **k: make_circles(*a, factor=0.4, **k), 100, -5000)],
    ids=["moons", "circles in other units"],
)
def test_a_curve_runs_once_through_the_data(make, unit, offset):
    train, clean = (make(400, noise=noise, random_state=0)[0] * unit + offset for noise in (0.04, 0.0))
    decoder = make_decoder((1, 75, 75, 75, 2), "relu", False)
    layer = tx.fit_surface(decoder, train, epochs=8)
    assert distance(layer, clean) < 0.025 * unit
    with torch.no_grad():
        curve = decoder(torch.linspace(layer.anchors.min(), layer.anchors.max(), 1000)[:, None])
    true_length = 2 * np.pi * (1 if make is make_moons else 1.4)
    assert curve.diff(dim=0).norm(dim=1).sum() < 1.3 * true_length * unit


def test_the_starting_path_orders_a_spiral_and_leaves_a_blob_straight():
    torch.manual_seed(0)
    angle = torch.linspace(3, 15, 800).sqrt() * 4
    spiral = torch.stack([angle * angle.cos(), angle * angle.sin()], 1) + 0.1 * torch.randn(800, 2)
    places = Polyline.through(spiral).locate(spiral)[0]
    assert abs(np.corrcoef(places, angle)[0, 1]) > 0.99
    assert len(Polyline.through(torch.randn(800, 2) * torch.tensor([3.0, 1.0])).lengths) <= 3


def test_a_convolutional_decoder_with_batch_norm_and_dropout():
    torch.manual_seed(0)
    decoder = nn.Sequential(
        nn.ConvTranspose2d(6, 24, 4), nn.BatchNorm2d(24), nn.ReLU(), nn.Dropout2d(0.05),
        nn.ConvTranspose2d(24, 1, 4, 2, 1), nn.Sigmoid(),
    )  # fmt: skip
    digits = np.random.default_rng(0).permutation(load_digits().data / 16)
    train, test = digits[:900], digits[900:1100]
    state = torch.get_rng_state()
    layer = tx.fit_surface(decoder, train.reshape(-1, 8, 8), epochs=4, latent_shape=(6, 1, 1), learning_rate=0.02)
    assert distance(layer, test.reshape(-1, 1, 8, 8)) < 0.9 * pca_distance(train, test, 6)
    assert all(module.training for module in decoder.modules())
    assert all(parameter.grad is None for parameter in decoder.parameters())
    assert torch.equal(torch.get_rng_state(), state)


def test_missing_cells_are_left_out_of_the_fit():
    x = saddle(500)
    x[torch.rand(x.shape, generator=torch.Generator().manual_seed(1)) < 0.15] = torch.nan
    x[7] = torch.nan
    layer = tx.fit_surface(small(), x, epochs=5)
    assert len(layer.anchors) == 499
    assert distance(layer, saddle(200, 1)) < 0.2 * pca_distance(saddle(500), saddle(200, 1), 2)


def test_the_hidden_cells_of_a_masked_array_are_gaps():
    x = saddle(64).numpy()
    x[::3, 1] = -9999
    masked = np.ma.masked_equal(x, -9999)
    first, second = (tx.fit_surface(small(), data, epochs=1) for data in (masked, masked.filled(np.nan)))
    assert torch.equal(first.decoder[0].weight, second.decoder[0].weight)


def test_a_trained_decoder_keeps_its_latents_and_frozen_layers_stay():
    x, decoder = saddle(300), small()
    first = tx.fit_surface(decoder, x, epochs=3)
    before, latents = distance(first, x), first.solve(x).latents.detach()
    decoder[0].requires_grad_(False)
    frozen = decoder[0].weight.clone()
    second = tx.fit_surface(decoder, x, epochs=2, seed=1)
    assert distance(second, x) < before
    assert (second.solve(x).latents - latents).norm(dim=1).median() < 0.1
    assert torch.equal(decoder[0].weight, frozen)


@pytest.fixture(scope="module")
def pretrained():
    return tx.fit_surface(small(), saddle(200), epochs=1).decoder


def rescaled(decoder, data, **options):
    """Which Linear layers a fit changes, when its steps are too short to."""
    before = copy.deepcopy(decoder)
    tx.fit_surface(decoder, data, epochs=1, batch_size=32, learning_rate=1e-12, **options)
    return [index for index in (0, 2, 4) if not torch.allclose(decoder[index].weight, before[index].weight)]


@pytest.mark.parametrize(("initialize", "expected"), [(None, []), (False, []), (True, [0, 2, 4])])
def test_a_trained_decoder_is_rescaled_only_when_asked_even_on_other_data(pretrained, initialize, expected):
    assert rescaled(copy.deepcopy(pretrained), 3 * saddle(64).flip(1), initialize=initialize) == expected


def test_by_default_only_new_layers_are_rescaled(pretrained):
    torch.manual_seed(0)
    decoder = copy.deepcopy(pretrained)
    decoder[4] = nn.Linear(32, 5)
    assert rescaled(decoder, saddle(64)) == [4]
    assert rescaled(small(), saddle(64)) == [0, 2, 4]
    assert rescaled(small(), saddle(64), initialize=False) == []


@pytest.mark.parametrize("seed", range(5))
def test_pytorch_s_own_layers_are_recognised_until_they_change(seed):
    torch.manual_seed(seed)
    layers = nn.ModuleList(
        [nn.Linear(1, 2), nn.Linear(300, 700), nn.Conv2d(4, 8, 3, groups=2), nn.ConvTranspose1d(9, 4, 3)]
    )
    assert untouched_layers(layers) == list(layers)
    with torch.no_grad():
        layers[1].weight *= 0.95  # As weight decay would.
        layers[2].weight += 0.05 * torch.randn_like(layers[2].weight)
    assert untouched_layers(layers) == [layers[3]]


def test_the_seed_alone_decides_the_weights(tmp_path):
    np.save(tmp_path / "x.npy", saddle(64).numpy())

    def weights(data, seed):
        torch.rand(1)
        return tx.fit_surface(small(), data, epochs=1, seed=seed).decoder[0].weight

    with torch.no_grad():
        mapped = weights(np.load(tmp_path / "x.npy", mmap_mode="r"), 3)
    assert torch.equal(weights(saddle(64), 3), mapped)
    assert not torch.equal(weights(saddle(64), 4), mapped)


def test_a_solver_gives_algorithm_2_as_printed():
    """Adam's first step moves each weight against the sign of Danskin's gradient at the cold projections."""
    x, stages = saddle(40).double(), [(30, 0.1)]
    decoder = tx.fit_surface(small().double(), x, epochs=20).decoder
    expected, solver = copy.deepcopy(decoder), tx.AdamSolver(stages)
    start = tx.ManifoldProjection(expected, solver=tx.AdamSolver([(0, 0.1)])).solve(x).latents
    (expected(adam_reference(expected, x, start, stages)) - x).norm(dim=1).mean().backward()
    layer = tx.fit_surface(decoder, x, epochs=1, solver=solver, batch_size=40)
    assert layer.solver == solver and layer.anchors is None
    for after, before in zip(decoder.parameters(), expected.parameters(), strict=True):
        assert torch.equal((before - after).sign(), before.grad.sign())


def test_a_decoder_that_cannot_reach_the_data_is_refused_unless_the_epochs_were_fixed():
    decoder = make_decoder((2, 8, 5), "tanh", True)
    before = decoder[0].weight.clone()
    with pytest.raises(ValueError, match="reach the data's range"):
        tx.fit_surface(decoder, saddle(64) + 200, batch_size=64)
    assert decoder[0].weight.equal(before)
    with pytest.warns(UserWarning, match="reach the data's range"):
        tx.fit_surface(decoder, saddle(64) + 200, epochs=1)
    assert not decoder[0].weight.equal(before)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (saddle(9)[:, :4], {}, r"rows of shape \(5,\).*got \(4,\)"),
        (saddle(9).index_fill(0, torch.tensor(6), torch.inf), {}, "row 6 is infinite"),
        (saddle(9) * torch.nan, {}, "at least 2 rows with an observed cell"),
        (saddle(0), {}, "at least 2 rows"),
        (saddle(9), {"epochs": 0}, "epochs"),
        (saddle(9), {"batch_size": 2.5}, "batch_size"),
        (saddle(9), {"learning_rate": 0}, "learning_rate"),
        (saddle(9), {"initialize": "auto"}, "initialize"),
        (saddle(9), {"distributed": True}, "init_process_group"),
    ],
)
def test_bad_input_is_refused_before_any_weight_changes(data, options, message):
    decoder = small()
    with pytest.raises(ValueError, match=message):
        tx.fit_surface(decoder, data, **options)
    assert torch.equal(decoder[0].weight, small()[0].weight)


def test_a_fit_that_diverges_puts_the_weights_back():
    decoder = make_decoder((2, 16, 16, 5), "relu", False)
    before = copy.deepcopy(decoder.state_dict())
    with pytest.raises(ValueError, match="diverged"):
        tx.fit_surface(decoder, saddle(64), epochs=1, learning_rate=1e20)
    torch.testing.assert_close(decoder.state_dict(), before, rtol=0, atol=0)


def test_a_data_set_object_is_refused():
    with pytest.raises(TypeError, match="one tensor or array"):
        tx.fit_surface(small(), torch.utils.data.TensorDataset(saddle(9)))


def test_a_model_trains_under_inference_mode():
    model = tx.SurfaceModel(hidden_sizes=(8,), epochs=1)
    with torch.inference_mode():
        inside = model.fit(saddle(20)).project(saddle(5))
    np.testing.assert_array_equal(inside, model.fit(saddle(20)).project(saddle(5)))
