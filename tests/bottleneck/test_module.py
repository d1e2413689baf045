"""`CausalIB` as a citizen of PyTorch."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from tests.bottleneck.helpers import assert_agree, assert_matches_reference, make_problem
from thesis_ext import CausalIB
from thesis_ext._ops import bottleneck as ops
from thesis_ext._ops import bottleneck_autograd


@pytest.fixture
def kernel_calls(monkeypatch):
    """The gradients that each run of the kernel was asked for."""
    calls = []

    def spy(*arguments):
        calls.append(list(arguments[7]))
        return ops.run_loss(*arguments)

    monkeypatch.setattr(bottleneck_autograd, "run_loss", spy)
    return calls


def patch_forward(module):
    forward = module.forward
    module.forward = lambda inputs, *rest: forward(2 * inputs, *rest)


def test_no_more_work_is_done_than_is_wanted(kernel_calls):
    problem = make_problem()
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert not problem().loss.requires_grad
    assert kernel_calls == [[False] * 4] * 2
    kernel_calls.clear()
    problem.results(lambda out: 7 * (out.nll + 0.3 * out.kl) + out.loss)
    assert kernel_calls == [[True] * 4]


def test_training_follows_plain_pytorch():
    fused = make_problem(ragged=True)
    plain = fused.to(torch.float64)
    start = fused().loss.item()
    for problem in fused, plain:
        optimizer = torch.optim.SGD(problem.model.parameters(), lr=0.05, momentum=0.9)
        for _ in range(20):
            optimizer.zero_grad()
            problem().loss.backward()
            nn.utils.clip_grad_norm_(problem.model.parameters(), 1.0)
            optimizer.step()
    assert_agree(fused.model.state_dict(), plain.model.state_dict())
    assert fused().loss < start - 0.1


def test_copies_and_state_dicts_give_the_same_loss():
    problem, other = make_problem(), make_problem(seed=1).model
    assert other(**problem.inputs).loss != problem().loss
    other.load_state_dict(problem.model.state_dict())
    for model in other, copy.deepcopy(problem.model), pickle.loads(pickle.dumps(problem.model)):
        assert model(**problem.inputs).loss == problem().loss


def test_beta_and_noise_can_be_learned():
    problem = make_problem()
    problem.inputs["beta"] = torch.tensor(0.7, requires_grad=True)
    assert_matches_reference(problem)
    problem.inputs["noise"].requires_grad_()
    assert_matches_reference(problem)


@pytest.mark.parametrize(
    "alter",
    [
        lambda model: model.decoder.head.__setitem__(1, nn.Tanh()),
        lambda model: model.encoder.head.append(nn.Tanh()),
        lambda model: model.encoder.head[0].register_forward_hook(lambda module, inputs, output: 2 * output),
        lambda model: setattr(model.encoder, "lstm", nn.LSTM(3, 7, num_layers=2, batch_first=True)),
        lambda model: setattr(model.encoder, "lstm", nn.LSTM(3, 7, bias=False, batch_first=True)),
        lambda model: parametrizations.orthogonal(model.decoder.lstm, "weight_hh_l0"),
        lambda model: prune.l1_unstructured(model.decoder.head[0], "weight", 0.5),
        lambda model: patch_forward(model.decoder.head[0]),
        lambda model: patch_forward(model.encoder.lstm),
    ],
    ids=["activation", "longer head", "hook", "two layers", "no bias", "parametrized", "pruned", "patch", "lstm patch"],
)
def test_an_altered_model_is_obeyed(alter):
    problem = make_problem()
    before = problem().loss
    alter(problem.model)
    altered = problem.results()
    problem.model.fused = False
    assert altered["loss"] != before
    assert_agree(altered, problem.results(), 0)


def test_a_global_hook_is_obeyed():
    problem = make_problem()
    before = problem().loss
    with nn.modules.module.register_module_forward_hook(lambda m, _, out: 2 * out if type(m) is nn.Linear else None):
        assert problem().loss != before
        assert_matches_reference(problem)
    assert problem().loss == before


def test_a_compiled_copy_notices_a_patched_lstm():
    problem = make_problem().to("cpu")
    compiled = torch.compile(problem.model, backend="eager")
    with torch.no_grad():
        before = compiled(**problem.inputs).loss.item()
        patch_forward(problem.model.encoder.lstm)
        assert before != compiled(**problem.inputs).loss.item() == pytest.approx(problem().loss.item())
    torch.compiler.reset()


def test_encoder_and_decoder_may_differ_in_width(device):
    problem = make_problem(ragged=True)
    problem.model.decoder = make_problem(hidden=21, head=4).model.decoder
    problem = problem.to(device)
    assert_matches_reference(problem)
    state = problem.predict(slice(1), samples=2).state
    assert problem.predict(slice(1), state=state, samples=2).state.decoder.shape == (3, 2, 2, 21)


def test_autocast_and_other_dtypes_of_input_change_nothing():
    problem = make_problem(ragged=True)
    expected = problem().loss
    with torch.autocast("cpu", torch.bfloat16):
        assert problem().loss == expected
    assert problem(x=problem.inputs["x"].double(), mask=problem.inputs["mask"].long()).loss == expected


def test_a_bfloat16_model_runs_on_the_reference():
    problem = make_problem()
    narrow = problem.to(torch.bfloat16)
    assert narrow().loss.item() == pytest.approx(problem().loss.item(), rel=0.02)
    torch.testing.assert_close(narrow.predict().std.float(), problem.predict().std, rtol=0.03, atol=0)


def test_checkpointing_and_torch_func():
    problem = make_problem()
    expected = problem.results()
    parameters = dict(problem.model.named_parameters())
    checkpoint(lambda: problem().loss, use_reentrant=False).backward()
    assert_agree({name: p.grad for name, p in parameters.items()}, {name: expected[name] for name in parameters})
    grads = torch.func.grad(lambda p: torch.func.functional_call(problem.model, p, (), problem.inputs).loss)(parameters)
    assert_agree(grads, {name: expected[name] for name in parameters})


def test_a_second_derivative_is_refused_with_a_remedy_that_works():
    problem = make_problem()
    x = problem.inputs["x"]
    with pytest.raises(RuntimeError, match="fused=False"):
        torch.autograd.grad(problem().loss, x, create_graph=True)
    problem.model.fused = False
    (grad,) = torch.autograd.grad(problem().loss, x, create_graph=True)
    assert torch.autograd.grad(grad.square().sum(), x)[0].ne(0).any()


def test_opcheck(device):
    problem = make_problem(device=device)
    mask = torch.ones(3, 5, dtype=torch.bool, device=device)
    x, y, noise, side = (problem.inputs[name] for name in ("x", "y", "noise", "side"))
    arguments = x, y, noise, mask, side, list(problem.model.parameters()), x.new_tensor(0.3), [True] * 4
    assert set(torch.library.opcheck(torch.ops.thesis_ext.bottleneck_loss.default, arguments).values()) == {"SUCCESS"}


def test_compiles_to_one_graph(device):
    problem = make_problem(ragged=True, device=device)
    objectives = (lambda out: out.loss), (lambda out: out.nll - out.kl)
    expected = [problem.results(objective) for objective in objectives]
    problem.model.compile(fullgraph=True, backend="aot_eager")
    for objective, results in zip(objectives, expected, strict=True):
        assert_agree(problem.results(objective), results, 1e-6)


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_annealing_beta_does_not_compile_again(kernel_calls, kind):
    torch.compiler.reset()
    problem, compiled = make_problem(), make_problem()
    compiled.model.compile(fullgraph=True, backend="aot_eager")
    for step in range(5):
        problem.inputs["beta"] = compiled.inputs["beta"] = kind(0.07 * step)
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            assert_agree(compiled.results(), problem.results(), 1e-6)
    assert len(kernel_calls) == 2 * 5
    with pytest.raises(RuntimeError, match="beta must be finite"):
        compiled(beta=kind(-1.0))
    torch.compiler.reset()


def test_a_compiled_model_follows_a_replaced_lstm_and_can_predict():
    problem = make_problem()
    compiled = torch.compile(problem.model, fullgraph=True, backend="eager")
    before = compiled(**problem.inputs).loss
    problem.model.encoder.lstm = nn.LSTM(3, 7, batch_first=True)
    assert before.item() != compiled(**problem.inputs).loss.item() == pytest.approx(problem().loss.item())
    assert torch.equal(torch.compile(problem.predict, backend="eager")().mean, problem.predict().mean)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.zeros(5, 3)}, r"x must have shape \(batch, steps, 3\), got \(5, 3\)"),
        ({"x": torch.zeros(3, 0, 3)}, "at least one step"),
        ({"x": torch.zeros(3, 5, 3, device="meta")}, "x is on meta but the model is on cpu"),
        ({"y": torch.zeros(3, 5, 1)}, r"y must have shape \(3, 5, 2\)"),
        ({"noise": torch.zeros(1, 5, 4)}, r"noise must have shape \(3, 5, 4\)"),
        ({"side": None}, "side is required"),
        ({"mask": torch.ones(5, 3, dtype=torch.bool)}, r"mask must have shape \(3, 5\)"),
        ({"mask": torch.full((3, 5), 0.5)}, "does not weight"),
        ({"beta": -0.1}, "beta must be finite and not negative"),
        ({"beta": math.nan}, "beta must be finite and not negative"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        make_problem()(**changes)


def test_bad_sizes_and_states_are_named():
    with pytest.raises(ValueError, match="expected hidden_size to be a whole number of at least 1"):
        CausalIB(1, 1, hidden_size=0)
    problem = make_problem()
    with pytest.raises(ValueError, match="expected samples to be a whole number"):
        problem.predict(samples=-1)
    with pytest.raises(ValueError, match="`samples` the same"):
        problem.predict(state=problem.predict(samples=4).state, samples=5)
    problem.model.encoder.head[2] = nn.Linear(8, 8)
    with pytest.raises(ValueError, match="shapes do not fit together"):
        problem()
