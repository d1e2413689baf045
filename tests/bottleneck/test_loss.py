"""The fused loss against the float64 reference, and the reference against torch.distributions."""

import math

import pytest
import torch
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F

from tests.bottleneck.helpers import assert_agree, assert_matches_reference, is_fused, make_problem, states_of

# batch, steps, inputs, targets, latent, hidden, head, sides
SIZES = {
    "ones": (1, 1, 1, 1, 1, 1, 1, 0),
    "thesis": (5, 21, 14, 1, 10, 50, 100, 0),
    "many tiles": (29, 9, 2, 3, 2, 5, 6, 1),
    "whole vectors": (4, 6, 16, 16, 16, 32, 16, 16),
    "wide ends": (3, 11, 70, 97, 17, 15, 33, 21),
    "wide middle": (2, 5, 3, 2, 4, 122, 257, 0),
    "short": (70, 2, 2, 1, 2, 64, 6, 0),
}


def test_reference_follows_the_definition():
    problem = make_problem().to(torch.float64)
    x, y, noise, side = (problem.inputs[name] for name in ("x", "y", "noise", "side"))

    def normal(network, inputs):
        mean, raw = network.head(network.lstm(inputs)[0]).chunk(2, -1)
        return Normal(mean, F.softplus(raw) + 1e-4)

    code = normal(problem.model.encoder, x)
    nll = -normal(problem.model.decoder, torch.cat([code.mean + code.stddev * noise, side], -1)).log_prob(y)
    nll, kl = nll.sum(-1).mean(), kl_divergence(code, Normal(0.0, 1.0)).sum(-1).mean()
    assert_agree(problem()._asdict(), {"loss": nll + 0.3 * kl, "nll": nll, "kl": kl}, 1e-12)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_loss_and_every_gradient(device, sizes, ragged):
    problem = make_problem(*sizes, ragged=ragged, device=device)
    assert is_fused(problem)
    assert_matches_reference(problem)
    with torch.no_grad():
        without_backward = problem()._asdict()
    assert_agree(without_backward, problem()._asdict(), 1e-6)


@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize("categorical", [False, True], ids=["gaussian", "categorical"])
@pytest.mark.parametrize("name", ["ones", "thesis", "many tiles", "wide ends"])
def test_layers_likelihoods_and_states(device, backend, name, categorical, layers):
    problem = make_problem(*SIZES[name], ragged=True, layers=layers, categorical=categorical, state=True, device=device)
    assert is_fused(problem) == (backend == "cpu" or layers == 1)
    assert_matches_reference(problem)
    with torch.no_grad():
        out = problem()
    assert_agree(out._asdict() | states_of(out), problem()._asdict() | states_of(problem()), 1e-6)


def test_the_categorical_reference_follows_the_definition():
    problem = make_problem(categorical=True, layers=2).to(torch.float64)
    x, y, noise, side = (problem.inputs[name] for name in ("x", "y", "noise", "side"))
    y[0, 1] = -100
    mean, std, _ = problem.model.encoder(x)
    logits = problem.model.decoder.head(problem.model.decoder.lstm(torch.cat([mean + std * noise, side], -1))[0])
    assert logits.shape == (3, 5, 3)
    torch.testing.assert_close(problem().nll, F.cross_entropy(logits.transpose(1, 2), y, reduction="none").mean())


def test_extreme_logits(device):
    problem = make_problem(targets=3, categorical=True, device=device)
    problem.model.decoder.head[2].bias.data[:] = torch.tensor([-math.inf, 300.0, -300.0, 299.0])
    problem.inputs["y"][problem.inputs["y"] == 0] = -100
    assert_matches_reference(problem)


# Threads share out the columns, where the sums of 272 need no copy. Five are too many for that, and take tiles.
@pytest.mark.parametrize(
    ("batch", "hidden", "layers", "count"), [(5, 261, 2, 3), (27, 272, 1, 1), (90, 272, 1, 2), (200, 261, 1, 5)]
)
@pytest.mark.parametrize("backend", ["cpu"])
def test_a_large_hidden_size(threads, backend, batch, hidden, layers, count):
    problem = make_problem(batch, 4, hidden=hidden, layers=layers, ragged=True, state=True)
    expected = problem.to(torch.float64).results()
    threads(count)
    assert_agree(problem.results(), expected)


@pytest.mark.heavy
def test_two_thousand_steps(device):
    assert_matches_reference(make_problem(2, 2000, device=device))


@pytest.mark.parametrize(
    "objective",
    [
        lambda out: -2.5 * out.loss,
        lambda out: out.nll,
        lambda out: out.kl,
        lambda out: 4 * (out.nll + 0.3 * out.kl),
        lambda out: out.loss.square() + out.nll - (out.kl - 1).abs(),
    ],
    ids=["scaled", "nll", "kl", "rebuilt", "mixed"],
)
def test_terms_can_be_weighted_in_any_way(device, objective):
    assert_matches_reference(make_problem(ragged=True, device=device), objective)
    assert_matches_reference(make_problem(categorical=True, state=True, device=device), objective)


@pytest.mark.parametrize("spoiled", ["y", "side", "noise", "decoder_state"])
@pytest.mark.parametrize("layers", [1, 2])
def test_kl_reaches_only_the_encoder_and_x(device, layers, spoiled):
    problem = make_problem(layers=layers, state=True, device=device)
    expected = problem.to("cpu").to(torch.float64).results(lambda out: out.kl)
    problem.inputs[spoiled].data[0, 0, 0] = torch.inf
    problem().kl.backward()
    grads = {name: leaf.grad for name, leaf in problem.leaves().items() if leaf.grad is not None}
    assert_agree(
        grads,
        {name: grad for name, grad in expected.items() if name == "x" or name.startswith(("encoder.", "encoder_"))},
    )


@pytest.mark.parametrize(
    "leaf", ["x", "y", "side", "decoder.head.2.bias", "encoder.lstm.weight_hh_l0", "encoder_state", "decoder_state"]
)
def test_one_gradient_with_all_else_frozen(device, leaf):
    problem = make_problem(state=True, device=device)
    for name, tensor in problem.leaves().items():
        tensor.requires_grad_(name == leaf)
    assert_matches_reference(problem)


def test_gradients_accumulate_over_calls_and_over_a_retained_graph(device):
    problem = make_problem(device=device)
    problem.model.eval()
    once = problem.results()
    first, second = problem(), problem()
    first.loss.backward(retain_graph=True)
    (first.loss + second.loss).backward()
    leaves = problem.leaves()
    assert_agree({name: leaf.grad for name, leaf in leaves.items()}, {name: 3 * once[name] for name in leaves})


def test_a_batch_of_backward_passes():
    problem = make_problem()
    scales, x = torch.tensor([1.0, -3.0]), problem.inputs["x"]
    (grads,) = torch.autograd.grad(problem().loss, x, scales, is_grads_batched=True)
    torch.testing.assert_close(grads, scales.view(2, 1, 1, 1) * problem.results()["x"])


def test_padding_changes_nothing(device):
    problem = make_problem(2, 9, device=device)
    lengths = [9, 4]
    alone = [
        problem(**{name: problem.inputs[name][i : i + 1, :length] for name in ("x", "y", "noise", "side")}).loss
        for i, length in enumerate(lengths)
    ]
    with torch.no_grad():
        for name in "x", "y", "noise", "side":
            problem.inputs[name][1, 4:] = torch.inf if name == "y" else torch.nan
    padded = problem(mask=(torch.arange(9) < torch.tensor(lengths)[:, None]).to(device))
    assert padded.loss.item() == pytest.approx((9 * alone[0] + 4 * alone[1]).item() / 13, rel=1e-5)


def test_loss_is_causal(device):
    problem = make_problem(3, 12, device=device)
    problem.inputs["y"].data[:, 7:] = torch.nan
    before = problem.results(lambda out: out.nll)
    assert before["x"][:, :7].ne(0).all() and before["x"][:, 7:].eq(0).all()
    problem.inputs["x"].data[:, 7:] += 5
    assert problem().nll == before["nll"] and problem().kl != before["kl"]


@pytest.mark.parametrize("batch", [0, 2])
def test_no_kept_step_gives_zeros(device, batch):
    problem = make_problem(batch, device=device)
    problem.inputs["mask"] = torch.zeros(batch, 5, dtype=torch.bool, device=device)
    for candidate in problem, problem.to(torch.float64):
        assert all(tensor.eq(0).all() for tensor in candidate.results().values())


def test_saturated_gates_and_tiny_variances(device):
    problem = make_problem(device=device)
    with torch.no_grad():
        problem.inputs["x"] *= 1e6
        problem.inputs["side"] *= 1e30
        problem.model.encoder.head[2].bias[4:] = torch.tensor([-200.0, -20.0, 30.0, 200.0])
        problem.model.decoder.head[2].bias[2:] = torch.tensor([-200.0, -9.0])
    results, expected = problem.results(), problem.to("cpu").to(torch.float64).results()
    assert all(tensor.isfinite().all() for tensor in results.values())
    del results["decoder.lstm.weight_ih_l0"], results["encoder.lstm.weight_ih_l0"]  # Rounding times 1e30.
    assert_agree(results, {name: expected[name] for name in results}, 1e-4)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", ["x", "side", "noise"])
def test_a_bad_input_gives_a_nan_loss_even_where_the_target_is_missing(device, name, value):
    problem = make_problem(device=device)
    problem.inputs[name].data[1, -1, 0] = value
    problem.inputs["y"].data[1, -1] = torch.nan
    assert problem().loss.isnan() and problem.to(torch.float64)().loss.isnan()


@pytest.mark.parametrize("categorical", [False, True])
def test_a_nan_weight_gives_a_nan_loss(device, categorical):
    problem = make_problem(categorical=categorical, device=device)
    for parameter in problem.model.parameters():
        saved = parameter.data.clone()
        parameter.data.view(-1)[-1] = torch.nan
        assert problem().loss.isnan()
        parameter.data.copy_(saved)


def test_strided_inputs_and_weights(device):
    problem = make_problem(ragged=True, device=device)
    expected = problem.results()
    for tensor in *problem.leaves().values(), problem.inputs["noise"], problem.inputs["mask"]:
        tensor.data = torch.stack([tensor.data, tensor.data], -1)[..., 0]
    assert_agree(problem.results(), expected, 0)


def test_runs_repeat_bitwise(device):
    problem = make_problem(27, 7, ragged=True, device=device)
    first = problem.results()
    for _ in range(3):
        assert all(torch.equal(tensor, first[name]) for name, tensor in problem.results().items())


def test_noise_comes_from_torchs_generator(device):
    problem = make_problem(device=device)
    torch.manual_seed(5)
    drawn, next_drawn = problem(noise=None).loss, problem(noise=None).loss
    torch.manual_seed(5)
    assert drawn == problem(noise=torch.randn(3, 5, 4, device=device)).loss != next_drawn
