"""The call itself: what it accepts, what it refuses, and what it leaves alone."""

import copy
import itertools
import random
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import thesis_ext as tx
from thesis_ext.robustness import Accuracy, evaluate

BRIEF = {"value_range": None, "steps": 4, "restarts": 1, "queries": 10}


def test_the_interval_is_clopper_and_pearsons():
    none = Accuracy.of(torch.zeros(20, dtype=torch.bool))
    assert (none.value, none.low, none.high) == pytest.approx((0, 0, 1 - 0.025 ** (1 / 20)))
    assert str(Accuracy.of(torch.arange(10) < 5)) == "0.500 [0.187, 0.813]"


def test_models_and_generators_are_left_alone_and_the_seed_decides(flat):
    layer, classifier = copy.deepcopy(flat.layer), nn.Sequential(nn.Dropout(), copy.deepcopy(flat.classifier))
    layer.gradient = "identity"
    draws = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    report = evaluate(layer, classifier, flat.x, flat.y, 0.7, norm=2, **BRIEF)
    assert torch.equal(draws[0], torch.get_rng_state())
    assert (draws[1] == np.random.get_state()[1]).all() and draws[2] == random.getstate()
    assert layer.gradient == "identity" and layer.training and classifier.training
    assert all(p.requires_grad and p.grad is None for p in (*layer.parameters(), *classifier.parameters()))
    with torch.inference_mode():
        again = evaluate(flat.layer, flat.classifier, flat.x.clone(), flat.y.clone(), 0.7, norm="L2", **BRIEF)
    assert torch.equal(report.adversarial, again.adversarial)
    assert str(report).splitlines()[1].split()[:3] == ["worst", "case", f"{report.robust.double().mean():.3f}"]


def test_a_frozen_layer_meets_every_attack_and_its_true_gradient(flat):
    options = BRIEF | {"attacks": ["implicit", "latent"]}
    frozen = tx.ManifoldProjection(flat.layer.decoder, gradient="identity").freeze()
    found, plain = (evaluate(layer, flat.classifier, flat.x, flat.y, 0.2, **options) for layer in (frozen, flat.layer))
    assert found.attacks == plain.attacks and not found.skipped


def test_a_warning_that_comes_at_every_step_is_shown_once(flat):
    calls = itertools.count()

    def layer(x):
        warnings.warn(f"call {next(calls)}", RuntimeWarning, stacklevel=1)
        return x

    with pytest.warns(RuntimeWarning) as caught:
        evaluate(layer, flat.classifier, flat.x, flat.y, 0.2, attacks="implicit", **BRIEF)
    assert [str(each.message) for each in caught if each.category is RuntimeWarning] == ["call 0"]
    assert next(calls) > 4


def test_probabilities_arrays_and_reshapes_change_nothing(flat):
    options = BRIEF | {"attacks": ["implicit", "latent"], "steps": 10, "restarts": 2}
    plain = evaluate(flat.layer, flat.classifier, flat.x, flat.y, 0.2, **options)
    layer = nn.Sequential(nn.Flatten(), flat.layer, nn.Unflatten(1, (1, 4, 4)))
    classifier = nn.Sequential(nn.Flatten(), flat.classifier, nn.Softmax(1))
    dressed = evaluate(layer, classifier, flat.x.view(-1, 1, 4, 4).numpy(), flat.y.tolist(), 0.2, **options)
    assert not dressed.skipped and dressed.adversarial.shape == (60, 1, 4, 4)
    assert torch.equal(plain.robust, dressed.robust)


@pytest.mark.parametrize("shape", [(1,), (2,), (11,), (3, 20), (3, 11, 11), (2, 2, 3, 3)])
@pytest.mark.parametrize("norm", ["inf", 2])
def test_one_example_of_any_shape_with_limits_on_each_cell(shape, norm):
    def classifier(x):
        total = x.flatten(1).sum(1)
        return torch.stack([torch.full_like(total, 0.2), total], dim=1)

    high = torch.zeros(shape, dtype=torch.float64)
    high.view(-1)[-1] = 1
    options = {"norm": norm, "value_range": (0, high), "steps": 5, "queries": 300}
    report = evaluate(nn.Identity(), classifier, torch.zeros(1, *shape, dtype=torch.float64), [0], 0.5, **options)
    assert [accuracy.value for accuracy in report.attacks.values()] == [0] * 4
    assert (report.adversarial <= high).all()


class NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()


WITHOUT_GRADIENT = {
    "NumPy": lambda x: torch.from_numpy(np.tanh(x.numpy())),
    "detached": lambda x: x.detach(),
    "detached, with a parameter": lambda x: x.detach() * torch.ones(1, requires_grad=True),
    "no derivative": lambda x: x // 0.01 * 0.01,
    "no backward": NoBackward.apply,
    "out=": lambda x: torch.tanh(x, out=torch.empty_like(x)),
}


@pytest.mark.parametrize("step", WITHOUT_GRADIENT.values(), ids=WITHOUT_GRADIENT)
def test_only_attacks_that_need_a_missing_gradient_are_skipped(flat, step):
    report = evaluate(step, flat.classifier, flat.x, flat.y, 0.2, **BRIEF)
    assert set(report.skipped) == {"implicit", "latent"} and "skipped: the defence has no gradient" in str(report)
    report = evaluate(flat.layer, lambda x: flat.classifier(step(x)), flat.x, flat.y, 0.2, **BRIEF)
    assert set(report.survived) == {"square"} and "the classifier has no gradient" in report.skipped["bpda"]


@pytest.mark.parametrize("kind", [RuntimeError, NotImplementedError, torch.OutOfMemoryError, KeyError])
@pytest.mark.parametrize("good_passes", [0, 1], ids=["in the probe", "in the attack"])
def test_an_attack_that_fails_gives_no_report(flat, kind, good_passes):
    passes = itertools.count()

    def backward(gradient):
        if next(passes) >= good_passes:
            raise kind("the kernel failed")

    def layer(x):
        if x.requires_grad:
            x.register_hook(backward)
        return x

    with pytest.raises(kind, match=r"(?s)the kernel failed.*The attack 'implicit' failed"):
        evaluate(layer, flat.classifier, flat.x, flat.y, 0.2, **BRIEF)


def test_a_gradient_spoilt_in_place_is_a_failure(flat):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        evaluate(lambda x: x.tanh().mul_(2), flat.classifier, flat.x, flat.y, 0.2, **BRIEF)


def test_a_nan_gradient_is_a_failure_unless_other_cells_show_the_way(flat):
    def identity_with_nan_gradient(x):
        return x.where(x < 100, (x - 100).sqrt())

    def in_one_cell(x):
        return torch.cat([identity_with_nan_gradient(x[:, :1]), x[:, 1:]], dim=1)

    with pytest.raises(ValueError, match="gradient is NaN around"):
        evaluate(identity_with_nan_gradient, flat.classifier, flat.x, flat.y, 0.2, **BRIEF)
    assert evaluate(in_one_cell, flat.classifier, flat.x, flat.y, 2.0, **BRIEF).attacks["implicit"].value == 0


def test_it_is_an_error_if_no_attack_applies(flat):
    scaled = nn.Sequential(nn.Tanh(), flat.layer)
    with pytest.raises(ValueError, match="no attack could run: latent: the layer is not a ManifoldProjection"):
        evaluate(scaled, flat.classifier, flat.x, flat.y, 0.2, attacks="latent", **BRIEF)


def test_no_budget_and_no_correct_example(flat):
    assert evaluate(flat.layer, flat.classifier, flat.x, flat.y, 0, **BRIEF).worst_case.value == 1
    report = evaluate(flat.layer, flat.classifier, flat.x, (flat.y + 1) % 3, 0.2, **BRIEF)
    assert report.worst_case.value == 0 and torch.equal(report.adversarial, flat.x)


def test_a_nan_answer_is_an_error_of_the_defence():
    def classifier(x):
        return torch.cat([2 + x.sqrt(), -x], dim=1)

    report = evaluate(nn.Identity(), classifier, torch.tensor([[0.05], [0.5]]), [0, 0], 0.1, **BRIEF)
    assert report.robust.tolist() == [False, True]


def test_bounds_on_the_latent_protect_as_they_should():
    decoder = nn.Linear(1, 2, bias=False)
    nn.init.ones_(decoder.weight)

    def classifier(x):
        return torch.stack([x.sum(1), -x.sum(1)], dim=1)

    layers = (tx.ManifoldProjection(decoder, bounds=bounds) for bounds in (None, (0.1, None)))
    reports = (evaluate(layer, classifier, torch.ones(1, 2), [0], 2.0, **BRIEF) for layer in layers)
    assert [report.attacks["latent"].value for report in reports] == [0, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value_range": (0, 1)}, "outside value_range"),
        ({"value_range": (0, 1, 2)}, r"value_range as \(low, high\)"),
        ({"value_range": (9, -9)}, "with low <= high"),
        ({"epsilon": -1}, "epsilon"),
        ({"norm": 1}, "norm"),
        ({"attacks": ["fgsm"]}, "attacks from transfer"),
        ({"steps": 0}, "steps"),
        ({"level": 95}, "level"),
        ({"x": torch.zeros(60, 16, dtype=torch.uint8)}, "float32 or float64"),
        ({"x": torch.zeros(0, 16)}, "batch of examples"),
        ({"x": torch.full((60, 16), torch.nan)}, "finite"),
        ({"y": torch.zeros(60, 3)}, "60 whole class numbers"),
        ({"y": torch.full((60,), 3)}, "labels from 0 to 2"),
        ({"classifier": lambda x: x.sum(1)}, "single logit"),
        ({"layer": lambda x: (x, x)}, "expected the layer to map"),
        ({"layer": lambda x: x + torch.randn_like(x)}, "random defence"),
    ],
)
def test_bad_arguments_are_named(flat, change, message):
    arguments = {"layer": flat.layer, "classifier": flat.classifier, "x": flat.x, "y": flat.y, "epsilon": 0.2}
    with pytest.raises(ValueError, match=message):
        evaluate(**arguments | BRIEF | change)


def test_importing_keeps_the_programs_log_file_open(tmp_path):
    program = (
        "import logging, sys; logging.basicConfig(filename=sys.argv[1], filemode='w'); "
        "import thesis_ext.robustness; logging.error('still here')"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "log"], check=True)
    assert "still here" in (tmp_path / "log").read_text()
