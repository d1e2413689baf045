"""The attacks against answers known in closed form, and the checks that any evaluation must pass."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize
from torch import nn

import thesis_ext as tx
from thesis_ext.robustness import evaluate
from thesis_ext.robustness.ball import Ball


def run(problem, epsilon, **options):
    options = {"steps": 15, "restarts": 2, "queries": 100} | options
    return evaluate(problem.layer, problem.classifier, problem.x, problem.y, epsilon, **options)


@pytest.mark.parametrize(("norm", "epsilon"), [("inf", 0.2), (2, 0.7)])
def test_a_linear_defence_gets_its_exact_robust_accuracy(flat, norm, epsilon):
    report = run(flat, epsilon, norm=norm, value_range=None, restarts=3, queries=400)
    radius = flat.radius(norm)
    safe, unsafe = radius > epsilon, radius < 0.97 * epsilon
    assert 10 < safe.sum() < 50
    assert all(survived[safe].all() for survived in report.survived.values())
    assert not report.survived["implicit"][unsafe].any()
    assert not report.survived["latent"][unsafe].any()
    assert report.survived["square"][radius < 0.6 * epsilon].double().mean() < 0.15
    assert report.attacks["transfer"].value > report.worst_case.value + 0.1


class Parabola(nn.Module):
    def forward(self, t):
        return torch.cat([t, t**2], dim=1)


def test_the_latent_search_finds_a_jump_that_no_gradient_points_to():
    """Only the far left arm is misclassified, and the classifier is flat elsewhere. Crossing x = 0 jumps there."""

    def classifier(points):
        return torch.stack([torch.ones(len(points)), 10 * (-1 - points[:, 0]).relu()], dim=1)

    x = torch.tensor([[0.095, 3.0], [0.099, 2.5], [0.12, 3.0]])
    layer, y = tx.ManifoldProjection(Parabola(), 1), torch.zeros(3, dtype=torch.long)
    report = evaluate(
        layer, classifier, x, y, 0.1, value_range=None, attacks=["implicit", "latent"], steps=5, restarts=1
    )
    assert report.survived["implicit"].tolist() == [True, True, True]
    assert report.survived["latent"].tolist() == [False, False, True]


def test_masked_gradients_do_not_pass_for_robustness(flat):
    def rounded(x):
        return (x * 100).round() / 100

    y = flat.classifier(flat.x).argmax(1)
    report = evaluate(rounded, flat.classifier, flat.x, y, 0.4, value_range=None, steps=10, queries=100)
    assert report.attacks["implicit"].value > 0.25
    assert report.attacks["bpda"].value < 0.1
    assert report.attacks["square"].value < 0.15


@pytest.mark.parametrize(("norm", "epsilon"), [("inf", 0.12), (2, 0.6)])
def test_every_reported_failure_is_an_allowed_input_that_is_misclassified(digits, norm, epsilon):
    report = run(digits, epsilon, norm=norm, batch_size=32, steps=8, queries=50)
    assert set(report.survived) == set(tx.robustness.ATTACKS)
    assert 0.05 < report.worst_case.value < report.attacks["transfer"].value <= report.clean.value
    assert (report.adversarial - digits.x).norm(p=float(norm), dim=1).max() <= epsilon + 1e-6
    assert report.adversarial.min() >= 0 and report.adversarial.max() <= 1
    assert torch.equal(digits.classifier(digits.layer(report.adversarial)).argmax(1) == digits.y, report.robust)


def test_a_large_budget_leaves_nothing(digits):
    report = run(digits, 0.6, queries=300)
    assert report.clean.value > 0.8
    assert all(report.attacks[name].value == 0 for name in ("implicit", "latent", "square"))


def test_doubling_the_steps_changes_little(digits):
    usual, doubled = (run(digits, 0.12, steps=steps, attacks=["implicit", "latent"]).robust for steps in (20, 40))
    assert 5 < usual.sum() < 35
    assert (usual != doubled).sum() <= 2


@given(st.integers(0, 2**31), st.floats(0.01, 3), st.sampled_from([2, math.inf]))
def test_the_farthest_point_of_a_ball_is_scipys(seed, epsilon, norm):
    generator = torch.Generator().manual_seed(seed)
    centre = (1.4 * torch.rand(1, 6, generator=generator, dtype=torch.float64) - 0.2).clamp(0, 1)
    direction = torch.randn(1, 6, generator=generator, dtype=torch.float64).round(decimals=1)
    ball = Ball(centre, epsilon, norm, torch.zeros_like(centre[0]), torch.ones_like(centre[0]))
    move = ball.at(ball.farthest(direction)) - centre
    limits = [(max(-value, -epsilon), min(1 - value, epsilon)) for value in centre[0].tolist()]
    inside = [{"type": "ineq", "fun": lambda v: epsilon**2 - v @ v}] if norm == 2 else []
    best = optimize.minimize(lambda v: -direction[0].numpy() @ v, [0] * 6, bounds=limits, constraints=inside, tol=1e-12)
    assert move.norm(p=norm) <= epsilon + 1e-12
    assert (move * direction).sum().item() == pytest.approx(-best.fun, abs=1e-4)
