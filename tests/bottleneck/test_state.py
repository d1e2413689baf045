"""Carrying state through the loss and through `predict`, with the kernels and with other recurrent layers."""

import pytest
import torch
from torch import nn

from tests.bottleneck.helpers import MANY_PATHS, assert_agree, assert_matches_reference, make_problem, states_of
from thesis_ext import CausalIB


class LeakyLayer(nn.Module):
    """Has none of the attributes of torch's layers, and a state in a form of its own."""

    def __init__(self, inputs):
        super().__init__()
        self.linear = nn.Linear(inputs, 7)

    def forward(self, inputs, state=None):
        levels = [0 if state is None else state["level"]]
        for step in self.linear(inputs).unbind(1):
            levels.append(0.8 * levels[-1] + step.tanh())
        return torch.stack(levels[1:], 1), {"level": levels[-1]}


class LearnedStart(nn.GRU):
    def __init__(self, inputs):
        super().__init__(inputs, 7, batch_first=True)
        self.start = nn.Parameter(torch.randn(7))

    def forward(self, inputs, state=None):
        return super().forward(inputs, self.start.expand(1, len(inputs), 7) if state is None else state)


TORCH_LAYERS = {
    "stacked LSTM": lambda inputs: nn.LSTM(inputs, 7, 2, batch_first=True),
    "projected LSTM": lambda inputs: nn.LSTM(inputs, 11, 2, proj_size=7, batch_first=True),
    "GRU": lambda inputs: nn.GRU(inputs, 7, 2, batch_first=True),
    "RNN": lambda inputs: nn.RNN(inputs, 7, batch_first=True),
    "time first": lambda inputs: nn.GRU(inputs, 7),
}
LAYERS = TORCH_LAYERS | {"subclass": LearnedStart, "custom": LeakyLayer}
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def with_layers(make, steps=12):
    problem = make_problem(steps=steps)
    problem.model.encoder.lstm, problem.model.decoder.lstm = make(3), make(6)
    return problem


def test_the_state_is_that_of_torchs_lstm(device):
    problem = make_problem(layers=2, state=True, device=device)
    start = problem.inputs["encoder_state"].transpose(0, 1)
    _, (h, c) = problem.model.encoder.lstm(problem.inputs["x"], (start[::2].contiguous(), start[1::2].contiguous()))
    torch.testing.assert_close(problem().state.encoder, torch.stack([h[0], c[0], h[1], c[1]], dim=1))


@pytest.mark.parametrize("fused", [True, False])
def test_backpropagation_stops_at_the_start_of_a_call(device, fused):
    problem = make_problem(steps=12, device=device)
    problem.model.fused = fused
    first = problem.cut(slice(7))()
    first.loss.backward()
    kept = first.state.decoder.clone()
    second = problem.cut(slice(7, None))(state=first.state)
    (grad,) = torch.autograd.grad(second.loss, problem.inputs["x"])
    assert grad[:, :7].eq(0).all() and grad[:, 7:].ne(0).all()
    assert second.state.step == 12 and torch.equal(first.state.decoder, kept)


def test_carried_state_learns_what_one_chunk_cannot_see():
    torch.manual_seed(0)
    bits = torch.randint(2, (64, 81))
    x, y = 2.0 * bits[:, 1:, None] - 1, bits[:, :-1]  # The label is the previous input.
    model = CausalIB(1, 2, 4, 16, 16, num_layers=2, likelihood="categorical")
    optimizer, state = torch.optim.Adam(model.parameters(), lr=0.02), None
    for start in 4 * list(range(0, 80, 2)):
        out = model(x[:, start : start + 2], y[:, start : start + 2], 0.001, state=state if start else None)
        optimizer.zero_grad()
        out.loss.backward()
        optimizer.step()
        state = out.state
    assert (model.predict(x).mean.argmax(-1) == y)[:, 1:].float().mean() > 0.99


def test_the_state_of_an_ended_sequence_is_handed_on_and_never_read(device):
    problem = make_problem(state=True, device=device)
    problem.inputs["mask"] = (torch.arange(5) < torch.tensor([[5], [0], [2]])).to(device)
    expected = problem.results()
    assert torch.equal(expected["encoder"][1], problem.inputs["encoder_state"][1])
    for name in "encoder", "decoder":
        problem.inputs[f"{name}_state"].data[1] = expected[name].data[1] = torch.nan
    for candidate in problem, problem.to(torch.float64):
        torch.testing.assert_close(candidate.results(), expected, equal_nan=True, check_dtype=False)


def test_predict_goes_on_from_the_loss(device):
    problem = make_problem(steps=9, device=device)
    state = problem.cut(slice(6))(noise=torch.zeros(3, 6, 4, device=device)).state
    whole = problem.predict(samples=0)
    torch.testing.assert_close(problem.predict(slice(6, None), state=state, samples=0).mean, whole.mean[:, 6:])
    copied = state._replace(decoder=state.decoder.repeat(1, 4, 1, 1))
    assert torch.equal(problem.predict(state=state, samples=4).std, problem.predict(state=copied, samples=4).std)


def test_a_state_passes_between_the_kernels_and_plain_pytorch():
    problem = make_problem(layers=2)
    plain = problem.to(torch.float64)
    assert_agree(states_of(problem(state=plain().state)), states_of(plain(state=problem().state)))


@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_any_recurrent_layer_streams_and_agrees_with_its_training(make):
    problem = with_layers(make)
    whole, first = problem.predict(samples=MANY_PATHS), problem.predict(slice(5), samples=MANY_PATHS)
    second = problem.predict(slice(5, None), samples=MANY_PATHS, state=first.state)
    torch.testing.assert_close(second[:2], (whole.mean[:, 5:], whole.std[:, 5:]))

    problem.inputs["noise"].zero_()
    mean, std, _ = problem.predict(samples=0)
    nll = -torch.distributions.Normal(mean, std).log_prob(problem.inputs["y"]).sum(-1)
    first = problem.cut(slice(5))()
    first.loss.backward()
    second = problem.cut(slice(5, None))(state=first.state)
    second.loss.backward()
    torch.testing.assert_close((first.nll, second.nll), (nll[:, :5].mean(), nll[:, 5:].mean()))


@pytest.mark.parametrize("make", TORCH_LAYERS.values(), ids=TORCH_LAYERS)
def test_a_padded_sequence_ends_in_the_state_that_it_has_alone(make):
    problem, lengths = with_layers(make), [4, 12, 9]
    padded = states_of(problem(mask=torch.arange(12) < torch.tensor(lengths)[:, None]))
    for i, length in enumerate(lengths):
        alone = states_of(problem.cut(slice(length), slice(i, i + 1))())
        assert_agree({name: state[i : i + 1] for name, state in padded.items()}, alone)


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_compiling_keeps_the_state_of_a_padded_sequence():
    problem = with_layers(TORCH_LAYERS["GRU"])
    problem.inputs["mask"] = torch.arange(12) < torch.tensor([[4], [12], [0]])
    assert_agree(states_of(torch.compile(problem.model, backend="eager")(**problem.inputs)), states_of(problem()), 0)
    torch.compiler.reset()


def test_a_state_that_cannot_be_had_before_the_padding_is_nan():
    state = with_layers(LearnedStart)(mask=torch.arange(12) < torch.tensor([[4], [12], [0]])).state
    assert state.encoder.isnan().all(2).flatten().tolist() == [True, False, False]


def test_a_bidirectional_layer_predicts_whole_series_only():
    problem = make_problem(steps=20, hidden=8)
    problem.model.encoder.lstm = nn.LSTM(3, 4, bidirectional=True, batch_first=True)
    assert_matches_reference(problem)
    whole = problem.predict(samples=MANY_PATHS)
    *_, (hidden, _) = problem.model.encoder(problem.inputs["x"])
    assert torch.allclose(whole.state.encoder[:, 0::2], hidden.transpose(0, 1), atol=1e-6)  # No piece ends so.
    with pytest.raises(ValueError, match="bidirectional layer reads later steps"):
        problem.predict(state=whole.state)


def test_a_checkpoint_may_hold_the_state(tmp_path):
    model, x = CausalIB(3, 3), torch.randn(2, 5, 3)
    state = model(x, x).state
    torch.save({"weights": model.state_dict(), "state": state}, tmp_path / "checkpoint")
    restored = torch.load(tmp_path / "checkpoint", weights_only=True)["state"]
    assert torch.equal(model.predict(x, state=restored).mean, model.predict(x, state=state).mean)
