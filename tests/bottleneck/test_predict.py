import math

import numpy as np
import pytest
import torch

from tests.bottleneck.helpers import MANY_PATHS, assert_agree, make_problem
from thesis_ext.bottleneck.noise import path_noise


def tensors_of(prediction):
    mean, std, (_, encoder, decoder) = prediction
    return {"mean": mean, "std": std, "encoder": encoder, "decoder": decoder}


@pytest.mark.parametrize(
    ("sizes", "samples"),
    [
        ((1, 1, 1, 1, 1, 1, 1, 0), 1),
        ((2, 9, 14, 1, 10, 50, 100, 0), 32),
        ((29, 7, 2, 3, 2, 5, 6, 1), 0),
        ((11, 70, 2, 3, 2, 5, 6, 1), 5),
        ((2, 4, 70, 97, 17, 15, 33, 21), 37),
        ((1, 3, 3, 2, 4, 122, 257, 0), 3),
    ],
)
def test_matches_the_reference(device, sizes, samples):
    problem = make_problem(*sizes, device=device)
    expected = problem.to("cpu").to(torch.float64).predict(samples=samples)
    assert_agree(tensors_of(problem.predict(samples=samples)), tensors_of(expected))


@pytest.mark.parametrize(("layers", "categorical"), [(1, True), (2, False), (3, True)])
@pytest.mark.parametrize(("sizes", "samples"), [((5, 9, 2, 1, 2, 5, 6, 1), 0), ((2, 4, 7, 40, 17, 35, 33, 2), 19)])
def test_layers_and_classes_match_the_reference(device, sizes, samples, layers, categorical):
    problem = make_problem(*sizes, layers=layers, categorical=categorical, device=device)
    expected = problem.to("cpu").to(torch.float64).predict(samples=samples)
    assert_agree(tensors_of(problem.predict(samples=samples)), tensors_of(expected))


def test_probabilities_are_those_of_simulated_labels():
    problem = make_problem(1, 4, sides=0, categorical=True)
    model, draws = problem.model, 20_000
    with torch.no_grad():
        model.decoder.head[2].weight *= 20
        z_mean, z_std, _ = model.encoder(problem.inputs["x"])
        logits, _ = model.decoder(z_mean + z_std * torch.randn(draws, 4, 4))
        y = torch.distributions.OneHotCategorical(logits=logits).sample()
    mean, std, _ = problem.predict(samples=4000)
    torch.testing.assert_close((mean[0], std[0]), (y.mean(0), y.std(0)), rtol=0, atol=0.02)
    assert (mean - problem.predict(samples=0).mean).abs().max() > 0.05


@pytest.mark.parametrize(("samples", "categorical"), [(0, False), (19, False), (3, True)])
def test_streaming_equals_feeding_whole(device, backend, samples, categorical):
    layers = 2 if categorical and backend == "cpu" else 1
    problem = make_problem(2, 140, layers=layers, categorical=categorical, device=device)
    whole, state = problem.predict(samples=samples, seed=3), None
    for steps in slice(0, 1), slice(1, 63), slice(63, 63), slice(63, 65), slice(65, 140):
        mean, std, state = problem.predict(steps, state=state, samples=samples, seed=3)
        assert torch.equal(mean, whole.mean[:, steps]) and torch.equal(std, whole.std[:, steps])
    assert state.step == 140 and torch.equal(state.decoder, whole.state.decoder)


def test_cutting_a_series_into_pieces_to_bound_the_memory_changes_nothing():
    problem = make_problem(steps=20)
    whole, state = problem.predict(samples=MANY_PATHS), None
    for step in range(20):
        mean, std, state = problem.predict(slice(step, step + 1), state=state, samples=MANY_PATHS)
        assert torch.equal(mean[:, 0], whole.mean[:, step]) and torch.equal(std[:, 0], whole.std[:, step])
    assert_agree(tensors_of((whole.mean, whole.std, state)), tensors_of(whole), 0)

    pieces = []
    problem.model.encoder.register_forward_hook(lambda _, inputs, __: pieces.append(inputs[0].shape[1]))
    problem.predict(samples=MANY_PATHS)
    assert sum(pieces) == 20 and max(pieces) < 12


def test_a_state_can_be_used_twice(device):
    problem = make_problem(device=device)
    state = problem.predict(samples=2).state
    assert torch.equal(problem.predict(state=state, samples=2).mean, problem.predict(state=state, samples=2).mean)


def test_a_sequence_does_not_depend_on_its_batch(device):
    problem = make_problem(27, device=device)
    alone = problem.model.predict(problem.inputs["x"][-1:], problem.inputs["side"][-1:], samples=4)
    assert torch.equal(alone.std, problem.predict(samples=4).std[-1:])


def test_paths_depend_on_the_seed_and_on_nothing_else():
    problem = make_problem()
    generator = torch.get_rng_state()
    few, many, other = (
        problem.predict(samples=3),
        problem.predict(samples=20),
        problem.predict(samples=3, seed=np.int64(-1)),
    )
    assert torch.equal(few.state.decoder, many.state.decoder[:, :3]) and not torch.equal(few.mean, other.mean)
    assert torch.equal(torch.get_rng_state(), generator)


def test_the_noise_is_that_of_the_first_release():
    noise = path_noise(7, 63, 2, 2, 1, torch.zeros(()))
    assert noise.flatten().tolist() == pytest.approx([-0.23410661, 0.23410661, 1.2831679, -1.2831679])


def test_moments_are_those_of_simulated_targets():
    problem = make_problem(1, 4, sides=0)
    model, draws = problem.model, 20_000
    with torch.no_grad():
        model.decoder.head[2].weight[:2] *= 10
        model.decoder.head[2].bias[2:] = -3
        z_mean, z_std, _ = model.encoder(problem.inputs["x"])
        y_mean, y_std, _ = model.decoder(z_mean + z_std * torch.randn(draws, 4, 4))
        y = y_mean + y_std * torch.randn_like(y_mean)
    mean, std, _ = problem.predict(samples=4000)
    assert ((mean - y.mean(0)).abs() < 0.05 * std).all()
    torch.testing.assert_close(std[0], y.std(0), rtol=0.05, atol=0)
    assert (std > 2 * problem.predict(samples=0).std).all()


def test_a_small_spread_survives_a_large_mean(device):
    problem = make_problem(device=device)
    near = problem.predict()
    problem.model.decoder.head[2].bias.data[:2] += 1e4
    torch.testing.assert_close(problem.predict().std, near.std, rtol=5e-3, atol=0)


@pytest.mark.parametrize("value", [100.0, math.nan, math.inf])
@pytest.mark.parametrize("name", ["x", "side"])
def test_a_change_reaches_only_its_own_sequences_future(device, name, value):
    problem = make_problem(3, 8, device=device)
    before = problem.predict(samples=2)
    problem.inputs[name].data[1, 5, 0] = value
    reached = torch.zeros(3, 8, 2, dtype=torch.bool, device=device)
    reached[1, 5:] = True
    for old, new in zip(before[:2], problem.predict(samples=2)[:2], strict=True):
        assert torch.equal(old != new, reached)
        assert torch.equal(new.isnan(), reached & (not math.isfinite(value)))


def test_an_empty_batch():
    mean, std, state = make_problem(0).predict()
    assert mean.shape == std.shape == (0, 5, 2) and state.step == 5
