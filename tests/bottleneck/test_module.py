"""`CausalIB` as a citizen of PyTorch."""

import copy
import math
import pickle
import re

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from tests.bottleneck.helpers import assert_agree, assert_matches_reference, is_fused, make_problem, states_of
from thesis_ext import CausalIB
from thesis_ext._ops import bottleneck as ops
from thesis_ext._ops import bottleneck_autograd


@pytest.fixture
def kernel_calls(monkeypatch):
    """The gradients that each run of the kernel was asked for."""
    calls = []

    def spy(*arguments):
        calls.append(list(arguments[3]))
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
    assert kernel_calls == [[False] * 6] * 2
    kernel_calls.clear()
    problem.results(lambda out: 7 * (out.nll + 0.3 * out.kl) + out.loss)
    assert kernel_calls == [[True] * 4 + [False] * 2]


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
        lambda model: setattr(model.encoder, "lstm", nn.LSTM(3, 7, num_layers=9, batch_first=True)),
        lambda model: setattr(model.encoder, "lstm", nn.LSTM(3, 7, bias=False, batch_first=True)),
        lambda model: parametrizations.orthogonal(model.decoder.lstm, "weight_hh_l0"),
        lambda model: prune.l1_unstructured(model.decoder.head[0], "weight", 0.5),
        lambda model: patch_forward(model.decoder.head[0]),
        lambda model: patch_forward(model.encoder.lstm),
    ],
    ids=[
        "activation",
        "longer head",
        "hook",
        "nine layers",
        "no bias",
        "parametrized",
        "pruned",
        "patch",
        "lstm patch",
    ],
)
def test_an_altered_model_is_obeyed(alter):
    problem = make_problem()
    before = problem().loss
    alter(problem.model)
    assert re.search(r"path: plain PyTorch, because (en|de)coder", repr(problem.model))
    altered = problem.results()
    problem.model.fused = False
    assert altered["loss"] != before
    assert_agree(altered, problem.results(), 0)


def test_the_repr_names_the_path_and_the_reason():
    model = CausalIB(3, 2, num_layers=2, likelihood="categorical")
    assert "likelihood='categorical', path: fused" in repr(model)
    assert "because the weights are not all float32" in repr(model.double())
    assert "because there are no kernels for meta" in repr(model.float().to("meta"))
    model.encoder.lstm = nn.LSTM(3, 50, 2, dropout=0.5, batch_first=True)
    assert "because encoder.lstm applies dropout" in repr(model.to_empty(device="cpu"))
    assert "path: fused" in repr(model.eval())
    model.fused = False
    assert "because fused is False" in repr(model)


def test_the_result_unpacks_as_three_terms_and_copies_with_its_state():
    with torch.no_grad():
        out = make_problem()()
    loss, nll, kl = out
    assert (loss, nll, kl) == (out.loss, out.nll, out.kl) and loss.item() == pytest.approx((nll + 0.3 * kl).item())
    for other in copy.deepcopy(out), pickle.loads(pickle.dumps(out)):
        assert other.kl == kl and torch.equal(other.state.decoder, out.state.decoder)


def test_a_global_hook_is_obeyed():
    problem = make_problem()
    before = problem().loss
    with nn.modules.module.register_module_forward_hook(lambda m, _, out: 2 * out if type(m) is nn.Linear else None):
        assert problem().loss != before and "because a global module hook" in repr(problem.model)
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


def test_encoder_and_decoder_may_differ_in_depth():
    problem = make_problem(ragged=True)
    problem.model.decoder = make_problem(layers=3).model.decoder
    assert is_fused(problem)
    assert_matches_reference(problem)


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


@pytest.mark.parametrize("categorical", [False, True])
def test_opcheck(device, categorical):
    problem = make_problem(categorical=categorical, state=True, device=device)
    mask = torch.ones(3, 5, dtype=torch.bool, device=device)
    tensors = [problem.inputs[name] for name in ("x", "y", "side", "encoder_state", "decoder_state", "noise")]
    wanted = [True, *(tensor.requires_grad for tensor in tensors[:5])]
    arguments = *tensors, mask, list(problem.model.parameters()), tensors[0].new_tensor(0.3), wanted
    assert set(torch.library.opcheck(torch.ops.thesis_ext.bottleneck_loss.default, arguments).values()) == {"SUCCESS"}


def test_compiles_to_one_graph(device):
    problem = make_problem(ragged=True, device=device)
    objectives = (lambda out: out.loss), (lambda out: out.nll - out.kl)
    expected = [problem.results(objective) for objective in objectives]
    problem.model.compile(fullgraph=True, backend="aot_eager")
    for objective, results in zip(objectives, expected, strict=True):
        assert_agree(problem.results(objective), results, 1e-6)


def test_truncated_backpropagation_compiles_once_for_all_later_chunks():
    torch.compiler.reset()
    problem = make_problem(layers=2, categorical=True)
    compiled, state = torch.compile(problem.model, fullgraph=True, backend="aot_eager"), None
    for chunk in range(6):
        with torch.compiler.set_stance("fail_on_recompile" if chunk > 2 else "default"):
            out = compiled(**problem.inputs, state=state)
        expected = problem(state=state)
        assert_agree(out._asdict() | states_of(out), expected._asdict() | states_of(expected), 1e-6)
        out.loss.backward()
        state = out.state
    assert state.step == 30
    with pytest.raises(RuntimeError, match="classes from 0 to 2"):
        compiled(**problem.inputs | {"y": problem.inputs["y"] + 3}, state=state)
    torch.compiler.reset()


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
        (
            {"y": torch.zeros(3, 5, 2, dtype=torch.int64)},
            'got torch.int64; for class labels .* likelihood="categorical"',
        ),
        ({"y": torch.zeros(3, 5, dtype=torch.bool)}, "y must be floating point"),
        ({"state": (0, torch.zeros(2, 2, 7), None)}, r"state.encoder must have shape \(3, 2, 7\)"),
        ({"state": (0, None, torch.zeros(3, 4, 2, 7))}, "the loss has one sample"),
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


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (torch.zeros(3, 5), "y must hold integer class labels"),
        (torch.zeros(3, 5, 3, dtype=torch.int64), r"y must have shape \(3, 5\)"),
        (torch.full((3, 5), 3), "classes from 0 to 2, or -100 for a missing label, got 3"),
        (torch.full((3, 5), -1), "got -1"),
    ],
)
def test_bad_labels_are_named(y, message):
    with pytest.raises(ValueError, match=message):
        make_problem(categorical=True)(y=y)


def test_labels_may_have_any_integer_dtype():
    problem = make_problem(targets=1, categorical=True)
    for dtype in torch.bool, torch.uint8, torch.int32:
        assert problem(y=problem.inputs["y"].to(dtype)).loss == problem().loss


def test_the_kernels_give_nan_for_a_label_that_is_no_class(device, monkeypatch):
    monkeypatch.setattr("thesis_ext.bottleneck.model.checked_labels", lambda y, *rest: y)
    problem = make_problem(categorical=True, device=device)
    for label in 3, -1, 2**32:
        problem.inputs["y"][1, 2] = label
        assert problem().loss.isnan() and problem.to(torch.float64)().loss.isnan()


def test_bad_sizes_and_states_are_named():
    with pytest.raises(ValueError, match='expected likelihood to be "gaussian" or "categorical", got \'poisson\''):
        CausalIB(1, 1, likelihood="poisson")
    with pytest.raises(ValueError, match="expected target_size to be a whole number of at least 2"):
        CausalIB(1, 1, likelihood="categorical")
    with pytest.raises(ValueError, match="expected num_layers to be a whole number of at least 1"):
        CausalIB(1, 1, num_layers=0)
    with pytest.raises(ValueError, match="expected hidden_size to be a whole number of at least 1"):
        CausalIB(1, 1, hidden_size=0)
    problem = make_problem()
    with pytest.raises(ValueError, match="expected samples to be a whole number"):
        problem.predict(samples=-1)
    with pytest.raises(ValueError, match="`samples` the same"):
        problem.predict(state=problem.predict(samples=4).state, samples=5)
    with pytest.raises(TypeError, match="`state` of an earlier result, got tuple"):
        problem(state=(torch.zeros(1, 3, 7), torch.zeros(1, 3, 7)))
    problem.model.encoder.head[2] = nn.Linear(8, 8)
    with pytest.raises(ValueError, match="shapes do not fit together"):
        problem()
