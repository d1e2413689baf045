"""Every activation, loss and operation, in each place that defines or uses it. A new one is tested here unasked."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import thesis_ext as tx
from tests.cuda.problems import Problem
from tests.projection.decoders import mlp, near
from tests.projection.programs import first_gradients, random_program
from tests.projection.test_gradients import check_by_finite_differences
from thesis_ext._ops import decode as kernels
from thesis_ext._ops.decode import LossKind, Observations, Prior
from thesis_ext._ops.descent import Phase
from thesis_ext._ops.program import Activation, Dense, Kind, chain, pack
from thesis_ext.projection.archive import unpack_archive
from thesis_ext.projection.interpreter import ACTIVATIONS, converted
from thesis_ext.projection.losses import make_loss

CORE = Path(__file__).parents[2] / "csrc" / "core"
PARAMETER = 0.7
activations = pytest.mark.parametrize("activation", Activation, ids=lambda member: member.name)
losses = pytest.mark.parametrize("kind", LossKind, ids=lambda member: member.name)


@pytest.mark.skipif(not CORE.is_dir(), reason="the tests have been copied out of the checkout")
@pytest.mark.parametrize(
    ("enum", "name", "header"),
    [
        (Activation, "Activation", "activations.h"),
        (LossKind, "LossKind", "loss.h"),
        (Kind, "OpKind", "program.h"),
        (Phase, "Phase", "descent.h"),
        (tx.Status, "Status", "solver.h"),
    ],
)
def test_an_enum_has_the_members_and_values_of_its_header(enum, name, header):
    source = re.sub("//.*", "", (CORE / header).read_text(encoding="utf-8"))
    body = re.search(rf"enum class {name} : int32_t {{(.*?)}}", source, re.DOTALL)[1]
    members = [member.lower() for member in re.findall(r"\bk(\w+)", body) if member not in ("Count", "Running")]
    assert {member.value: member.name.replace("_", "").lower() for member in enum} == dict(enumerate(members))


def arguments():
    """A column of small, ordinary and large numbers of both signs. None is a round one, where a kink may lie."""
    magnitudes = torch.cat([torch.logspace(-20, 4, 200), torch.linspace(0.01, 12, 200)]) * 1.0001
    return torch.cat([magnitudes, -magnitudes])[:, None]


def cells(loss):
    """Columns of predictions and targets, with the ends of a limited domain, and predictions beyond them."""
    if loss.domain is None:
        return arguments(), torch.zeros_like(arguments())
    numbers = torch.tensor([0, 1e-9, 1e-3, 0.3, 0.301, 0.5, 0.999, 1, 7, 1e6, 1.001e6])
    targets = numbers[numbers <= loss.domain[1]]
    return torch.cartesian_prod(torch.cat([targets, torch.tensor([-1e-8, -2, 1.5])]), targets).split(1, dim=1)


def with_derivative(function, x):
    x = x.double().requires_grad_()
    y = function(x)
    return y.detach(), torch.autograd.grad(y.sum(), x)[0] if y.requires_grad else torch.zeros_like(y)


def alone(activation, device):
    return pack(converted(chain([Dense(torch.ones(1, 1), torch.zeros(1), activation, PARAMETER)]), device))


@activations
def test_an_activation_and_its_derivative_are_torchs(device, activation):
    x, packed = arguments(), alone(activation, device)
    x = x[ACTIVATIONS[activation](x, PARAMETER)[:, 0] < 1e15]  # The squared distance must not overflow.
    values, derivatives = with_derivative(lambda x: ACTIVATIONS[activation](x, PARAMETER), x)
    assert_close(kernels.decode(packed, x.to(device)).cpu().double(), values, atol=1e-6, rtol=1e-5)
    # Under L1, with the target below the output, the objective's gradient is the activation's derivative.
    below = Observations((values - values.abs() - 1).float().to(device), kind=LossKind.L1)
    assert_close(first_gradients(packed, x.to(device), below).cpu().double(), derivatives, atol=2e-6, rtol=1e-5)


@pytest.mark.parametrize("activation", list(Activation)[1:], ids=lambda member: member.name)
def test_an_activation_is_traced_differentiated_and_exported(activation):
    class Activate(nn.Module):
        def forward(self, x):
            return ACTIVATIONS[activation](x, PARAMETER)

    decoder = mlp(3, 12, 20, activation=Activate)
    x = near(decoder, 4, 3, noise=0.01)[0]
    frozen = tx.ManifoldProjection(decoder, backend="fused").freeze()
    loaded = unpack_archive(frozen.archive)
    assert [op.activation for op in loaded.decoder.program[1:]] == [activation, Activation.IDENTITY]
    assert torch.equal(loaded.freeze()(x), frozen(x))
    check_by_finite_differences(tx.ManifoldProjection(decoder.double()), x.double())


@losses
def test_a_loss_s_derivatives_are_autograd_s(kind):
    loss = make_loss(kind, PARAMETER)
    predictions, targets = (column.double() for column in cells(loss))
    values, slopes = with_derivative(partial(loss.value, target=targets), predictions)
    assert (values >= 0).all() and not loss.value(targets, targets).any() and not loss.slope(targets, targets).any()
    assert_close(loss.slope(predictions, targets), slopes)
    curvatures = with_derivative(partial(loss.slope, target=targets), predictions)[1]
    assert_close(loss.curvature(predictions, targets), curvatures)


@losses
def test_a_loss_in_the_kernels_is_its_class_s(device, kind):
    loss, packed = make_loss(kind, PARAMETER), alone(Activation.IDENTITY, device)
    pair = predictions, targets = [column.to(device).contiguous() for column in cells(loss)]
    observed = Observations(targets, kind=kind, parameter=loss.parameter)
    errors = kernels.measure(packed, predictions, observed, Prior())[2][:, None] - loss.value(*pair)
    assert (errors.abs() <= 1e-6 + 1e-5 * loss.value(*pair) + 1e-6 * (predictions - targets).abs()).all()
    assert_close(first_gradients(packed, predictions, observed), loss.slope(*pair), atol=1e-6, rtol=1e-5)


@losses
def test_a_loss_is_exported(kind):
    decoder, loss = mlp(3, 12, 20).append(nn.Sigmoid()), make_loss(kind, PARAMETER)
    frozen, x = tx.ManifoldProjection(decoder, loss=loss).freeze(), near(decoder, 4, 3, noise=1)[0].clamp(0, 1)
    loaded = unpack_archive(frozen.archive)
    assert loaded.loss == loss and torch.equal(loaded.freeze()(x), frozen(x))


def test_a_subclass_of_a_loss_is_not_taken_for_its_parent():
    class Quartic(tx.Huber):
        def value(self, prediction, target):
            return (prediction - target) ** 4

    with pytest.raises(TypeError, match=r"the subclass Quartic.*pass a function"):
        tx.ManifoldProjection(mlp(2, 5), loss=Quartic())


def test_kernels_that_were_built_without_a_member_say_so(device):
    with pytest.raises(RuntimeError, match="built without this activation"):
        alone(len(Activation), device)
    problem = Problem((2, 3), 1, device)
    observed = problem.observed()._replace(kind=len(LossKind))
    with pytest.raises(RuntimeError, match="built without this loss"):
        kernels.measure(problem.packed, problem.starts.to(device), observed, Prior())


def test_the_random_programs_have_every_operation():
    """test_programs.py compares these with the interpreter. Only the CPU's have SPARSE."""
    programs = [random_program(seed, length=seed % 9, sites=5)[0] for seed in range(16)]
    assert {op.kind for program in programs for op in program} == set(Kind) - {Kind.SPARSE}
