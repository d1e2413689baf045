import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import thesis_ext as tx
from tests.projection.decoders import ACTIVATIONS, Formula, Unfused, convolutional, linear, mlp, near, normal

SMOOTH = [name for name in ACTIVATIONS if "relu" not in name]


def check_by_finite_differences(layer, x, mask=None):
    """Compares each result's derivative along a random direction in x, and along one in the weights."""
    x = x.clone().requires_grad_()
    result = layer.solve(x, mask)
    assert result.converged.all()
    weights = [normal(*tensor.shape, seed=7, dtype=x.dtype) for tensor in result[:4]]
    for inputs in ([x], list(layer.parameters())):
        directions = [normal(*tensor.shape, seed=i, dtype=x.dtype) for i, tensor in enumerate(inputs)]
        gradients = [
            torch.autograd.grad(output, inputs, weight, retain_graph=True)
            for output, weight in zip(result[:4], weights, strict=True)
        ]
        exact = [sum((g * d).sum() for g, d in zip(gradient, directions, strict=True)) for gradient in gradients]
        sides = []
        for step in (1e-6, -2e-6, 1e-6):
            for tensor, direction in zip(inputs, directions, strict=True):
                tensor.data += step * direction
            with torch.no_grad():
                moved = layer.solve(x, mask, result.latents)
            sides.append(torch.stack([(a * b).sum() for a, b in zip(moved[:4], weights, strict=True)]))
        assert_close(torch.stack(exact), (sides[0] - sides[1]) / 2e-6, atol=1e-4, rtol=1e-4)
    return result


@pytest.mark.parametrize("wrap", [lambda decoder: decoder, Unfused], ids=["mlp hessian", "autograd hessian"])
@pytest.mark.parametrize("activation", SMOOTH)
@pytest.mark.parametrize("case", ["plain", "prior", "mask", "bounds", "all"])
def test_gradients_agree_with_finite_differences(wrap, activation, case):
    decoder = mlp(3, 12, 10, 8, activation=ACTIVATIONS[activation]).append(ACTIVATIONS[activation]()).double()
    for module in decoder[::2]:
        module.weight.data *= 2
    x, _ = near(decoder, 5, 3, noise=0.003)
    bounds = (-0.6, 0.7) if case in ("bounds", "all") else None
    layer = tx.ManifoldProjection(wrap(decoder), prior=0.02 * (case in ("prior", "all")), bounds=bounds)
    result = check_by_finite_differences(layer, x, normal(5, 8) < 1 if case in ("mask", "all") else None)
    assert case != "bounds" or ((result.latents == -0.6) | (result.latents == 0.7)).any()


def test_gradients_of_a_convolutional_decoder():
    decoder = convolutional().double().eval()
    check_by_finite_differences(tx.ManifoldProjection(decoder, (3, 1, 1)), near(decoder, 3, 3, 1, 1)[0])


def test_gradients_through_batch_norm():
    decoder = nn.Sequential(nn.Linear(2, 7), nn.Tanh(), nn.BatchNorm1d(7), nn.Linear(7, 5), nn.BatchNorm1d(5)).double()
    decoder(normal(20, 2).double())
    check_by_finite_differences(tx.ManifoldProjection(decoder), near(decoder.eval(), 3, 2)[0])


def test_gradients_of_a_wide_latent():
    decoder = mlp(70, 90, 120).double()
    check_by_finite_differences(tx.ManifoldProjection(decoder, prior=0.01), near(decoder, 2, 70)[0])


def test_gradcheck():
    decoder = mlp(2, 8, 4).double()
    assert torch.autograd.gradcheck(tx.ManifoldProjection(decoder), near(decoder, 2, 2)[0].requires_grad_())


@pytest.mark.parametrize("rows", [5, 600])
def test_float32_gradients_are_those_of_float64(path, rows):
    decoder = mlp(3, 20, 9)
    x, _ = near(decoder, rows, 3, noise=0.02)
    found = []
    for layer in (tx.ManifoldProjection(path(decoder)), tx.ManifoldProjection(copy.deepcopy(decoder).double())):
        inputs = [x.to(next(layer.parameters()).dtype).requires_grad_(), *layer.parameters()]
        gradients = torch.autograd.grad((layer(inputs[0]) * normal(rows, 9)).sum(), inputs)
        found.append(torch.cat([gradient.flatten() for gradient in gradients]).double())
    assert (found[0] - found[1]).norm() < 2e-3 * found[1].norm()


def test_a_relu_decoder_gets_the_gradient_of_its_linear_piece(path):
    decoder = nn.Sequential(linear([1.0], [-1.0]), nn.ReLU(), linear([1.0, -1.0], [1.0, 1.0]))  # (t, |t|)
    jacobian = torch.autograd.functional.jacobian(tx.ManifoldProjection(path(decoder)), torch.tensor([-2.0, 1.0]))
    assert_close(jacobian, torch.tensor([[0.5, -0.5], [-0.5, 0.5]]))


def test_the_identity_gradient_passes_through_observed_cells(path):
    decoder, x = mlp(2, 8, 3), torch.tensor([[0.1, math.nan, 0.3], [0.2, 0.1, 0.0]], requires_grad=True)
    result = tx.ManifoldProjection(path(decoder), gradient="identity").solve(x)
    result.points.backward(normal(2, 3), retain_graph=True)
    assert torch.equal(x.grad, normal(2, 3) * ~x.isnan())
    assert all(parameter.grad is None for parameter in decoder.parameters())
    (danskin,) = torch.autograd.grad(result.objective.sum(), x)
    assert_close(danskin, 2 * (x - result.points).nan_to_num())


def test_a_hook_on_a_weight_runs_once(path):
    decoder, x = mlp(2, 8, 3), normal(4, 3) / 9
    layer = tx.ManifoldProjection(path(decoder))
    (plain,) = torch.autograd.grad(layer(x).sum(), decoder[0].weight)
    decoder[0].weight.register_hook(lambda gradient: 3 * gradient)
    layer(x).sum().backward()
    assert_close(decoder[0].weight.grad, 3 * plain)


def test_results_may_be_changed_in_place_but_weights_may_not(path):
    decoder, x = mlp(2, 8, 3), (normal(4, 3) / 9).requires_grad_()
    layer = tx.ManifoldProjection(path(decoder))
    assert_close(torch.autograd.grad(layer(x).mul_(2).sum(), x), torch.autograd.grad(2 * layer(x).sum(), x))
    points = layer(x)
    nn.init.zeros_(decoder[0].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        points.sum().backward()


def test_an_ill_conditioned_jacobian_in_float32(path):
    decoder = mlp(4, 20)
    decoder[0].weight.data[0] *= 1000
    weight = decoder[0].weight.double()
    jacobian = torch.autograd.functional.jacobian(tx.ManifoldProjection(path(decoder)), near(decoder, 1, 4)[0][0])
    assert_close(jacobian, (weight @ weight.pinverse()).float(), atol=2e-3, rtol=0)


def test_a_direction_that_the_decoder_ignores():
    sphere = Formula(lambda *t: nn.functional.normalize(torch.stack(t), dim=0).unbind())
    layer, x = tx.ManifoldProjection(sphere, 3, solver=tx.QuasiNewtonSolver(tol=1e-3)), torch.tensor([1.0, -2.0, 0.5])
    exact = torch.autograd.functional.jacobian(lambda x: x / x.norm(), x)
    assert_close(torch.autograd.functional.jacobian(layer, x), exact, atol=0.02, rtol=0)


def test_batch_norm_may_run_in_training_mode_before_the_backward_pass(path):
    decoder = nn.Sequential(nn.Linear(2, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 5))
    x = near(decoder.eval(), 3, 2)[0].requires_grad_()
    loss, inputs = tx.ManifoldProjection(path(decoder.train()))(x).square().sum(), [x, *decoder.parameters()]
    before = torch.autograd.grad(loss, inputs, retain_graph=True)
    decoder(5 * normal(9, 2))
    assert_close(torch.autograd.grad(loss, inputs), before)


def test_a_conditioning_tensor_gets_its_gradient():
    class Conditional(nn.Linear):
        def forward(self, t):
            return super().forward(t) + self.shift

    decoder, encoder, x = Conditional(1, 3), nn.Linear(2, 3), normal(4, 3).requires_grad_()
    decoder.shift = encoder(normal(2)) + decoder.bias
    tx.ManifoldProjection(decoder).solve(x).distance.sum().backward()
    assert_close(encoder.bias.grad, -x.grad.sum(0))
    assert_close(decoder.bias.grad, -2 * x.grad.sum(0))


def test_gradients_through_attention():
    attention = nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True)
    decoder = nn.Sequential(nn.Linear(2, 12), nn.Unflatten(1, (3, 4)), attention).double().eval()
    check_by_finite_differences(tx.ManifoldProjection(decoder), near(decoder, 2, 2, noise=0.01)[0])


def test_what_cannot_be_differentiated_says_so():
    decoder, x = mlp(2, 8, 3), normal(4, 3).requires_grad_()
    (gradient,) = torch.autograd.grad(tx.ManifoldProjection(decoder).solve(x).distance.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        gradient.square().sum().backward()
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.func.vmap(tx.ManifoldProjection(decoder))(x)
    with pytest.raises(RuntimeError, match="gradient='identity'"):
        tx.ManifoldProjection(decoder.append(nn.Hardsigmoid()))(x).sum().backward()


@pytest.mark.parametrize("case", ["plain", "mask", "weight", "clamped"])
def test_a_reconstruction_loss_needs_no_hessian_and_has_the_right_gradient(case, monkeypatch):
    decoder = mlp(3, 12, 8).double()
    x, mask = near(decoder, 5, 3)[0], torch.ones(5, 8).bool()
    mask[::2, 1:3] = case != "mask"
    weight = normal(8, dtype=x.dtype).exp() if case == "weight" else torch.ones(8, dtype=x.dtype)
    x = x.clamp(min=0) if case == "clamped" else x
    layer, direction = tx.ManifoldProjection(decoder), normal(12, 3, dtype=x.dtype)

    def loss():
        points = layer(x, mask, weight=weight)
        points = points.clamp_(min=0) if case == "clamped" else points
        return (weight * (points - x) ** 2 * mask).sum(1).sqrt().mean()

    if case != "clamped":
        monkeypatch.delattr("thesis_ext.projection.hessian.solve_directly")
    (gradient,), sides = torch.autograd.grad(loss(), decoder[0].weight), []
    for step in (1e-6, -2e-6):
        decoder[0].weight.data += step * direction
        sides.append(loss().detach())
    assert_close((gradient * direction).sum(), (sides[0] - sides[1]) / 2e-6, atol=1e-6, rtol=1e-4)
