"""Any callable is a decoder; whatever it reads gets a gradient, and any change to that is noticed."""

import copy
import functools
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.testing import assert_close

import thesis_ext as tx
from tests.projection.decoders import mlp, near, normal
from thesis_ext.projection import plan


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.body = mlp(6, 9, 2), mlp(2, 9, 6).append(nn.Dropout())
        self.project = tx.ManifoldProjection(self.decode)

    def decode(self, t, gain=1):
        return self.body(t) if gain == 1 else gain * self.body(t)


@pytest.mark.parametrize("form", ["method", "partial", "lambda", "own attribute"])
def test_a_function_is_fused_and_trains_like_its_module(form):
    model, x = Autoencoder(), normal(5, 6) / 9
    functions = {
        "method": model.decode,
        "partial": functools.partial(model.decode, gain=1),
        "lambda": lambda t: model.body[:3](t),
    }
    layer = tx.ManifoldProjection(functions[form]) if form in functions else model.project
    found, expected = layer.solve(x), tx.ManifoldProjection(model.body).solve(x)
    assert found.fused and model.training and layer.freeze().solve(x).fused
    assert torch.equal(found.points, expected.points)
    weights = list(model.body.parameters())
    assert_close(*(torch.autograd.grad(result.points.sum(), weights) for result in (found, expected)))
    with mock.patch.object(plan.Planner, "__init__", side_effect=AssertionError("nothing has changed")):
        layer(x)


def least_squares(matrix, x):
    return x @ matrix @ torch.linalg.inv(matrix.T @ matrix) @ matrix.T


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t, matrix):
        ctx.save_for_backward(t, matrix)
        return t @ matrix.T

    @staticmethod
    def backward(ctx, gradient):
        t, matrix = ctx.saved_tensors
        return gradient @ matrix, gradient.T @ t


@pytest.mark.parametrize("product", [functional.linear, lambda t, m: t @ m.T, Product.apply])
def test_a_closure_gets_its_gradient_although_it_is_bound_again_before_the_backward_pass(product):
    base, x = normal(5, 2).requires_grad_(), normal(3, 5, seed=2)
    layer, found, expected = tx.ManifoldProjection(lambda t: product(t, matrix), 2), 0, 0
    for power in (1, 3, 3) if product != Product.apply else (3,):
        matrix = base**power
        found, expected = found + layer(x).sin().sum(), expected + least_squares(base**power, x).sin().sum()
    assert_close(torch.autograd.grad(found, base), torch.autograd.grad(expected, base), atol=2e-3, rtol=2e-3)


def test_a_tensor_and_one_made_from_it_are_not_counted_twice():
    base, x = normal(5, 2).requires_grad_(), normal(3, 5, seed=2)
    cubed = base**3
    found = tx.ManifoldProjection(lambda t: t @ (base + cubed).T, 2)(x)
    gradients = [torch.autograd.grad(points.sum(), base) for points in (found, least_squares(base + base**3, x))]
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_tensors_that_only_some_rows_read_get_their_gradients():
    experts, labels = [mlp(2, 5, seed=seed) for seed in range(3)], torch.tensor([0, 1, 2, 0])

    def decoder(t, label):
        return torch.stack([experts[int(which)](row) for row, which in zip(t, label, strict=True)])

    result = tx.ManifoldProjection(decoder, 2).solve(x := normal(4, 5), context=labels)
    weights, expected = (
        [expert[0].weight for expert in experts],
        (decoder(result.latents.detach(), labels) - x).square(),
    )
    assert_close(*(torch.autograd.grad(total.sum(), weights) for total in (result.objective, expected)))


def test_a_loss_s_parameter_gets_its_gradient_under_an_operator_for_each_row():
    gain = torch.tensor(2.0, requires_grad=True)
    layer = tx.ManifoldProjection(mlp(2, 9), loss=lambda prediction, x: gain * (prediction - x) ** 2)
    result = layer.solve(normal(3, 6), operator=normal(3, 6, 9))
    assert_close(torch.autograd.grad(result.objective.sum(), gain)[0], result.objective.sum() / 2)


@pytest.mark.parametrize("wrap", [torch.autograd.function.once_differentiable, torch.no_grad()])
def test_a_backward_pass_that_autograd_cannot_follow_is_an_error(wrap):
    class Double(torch.autograd.Function):
        forward, backward = staticmethod(lambda ctx, t: 2 * t), staticmethod(wrap(lambda ctx, gradient: 2 * gradient))

    layer, x = tx.ManifoldProjection(lambda t: torch.cat([Double.apply(t), t], dim=1), 1), normal(3, 2).requires_grad_()
    layer.solve(x).distance.sum().backward()
    with pytest.raises(RuntimeError, match="backward pass is not differentiable"):
        layer(x).sum().backward()


def test_a_loss_that_has_changed_before_the_backward_pass_is_an_error():
    power, x = 2, normal(3, 5).requires_grad_()
    objective = tx.ManifoldProjection(mlp(2, 5), loss=lambda p, x: (p - x) ** power).solve(x).objective
    power = 4
    with pytest.raises(RuntimeError, match="has changed between"):
        objective.sum().backward()


def test_a_module_without_weights_follows_x():
    layer = tx.ManifoldProjection(nn.Tanh(), 3)
    for dtype in (torch.float32, torch.float64):
        assert layer(torch.zeros(3, dtype=dtype)).dtype == dtype


def test_a_function_that_has_changed_before_the_backward_pass_is_an_error():
    gain, x = 1.0, normal(3, 2).requires_grad_()
    points = tx.ManifoldProjection(lambda t: torch.cat([t, gain * t], dim=1), 1)(x)
    gain = 2.0
    with pytest.raises(RuntimeError, match="has changed between"):
        points.sum().backward()


@pytest.mark.parametrize(
    "wrap", [nn.utils.weight_norm, nn.utils.spectral_norm, lambda m: prune.l1_unstructured(m, "weight", 0.2)]
)
def test_weights_that_hooks_compute_train(wrap):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        decoder, x = nn.Sequential(wrap(nn.Linear(2, 5, bias=False))).eval(), normal(6, 5)
    layer, weights = tx.ManifoldProjection(decoder), list(decoder.parameters())
    for _ in range(2):
        found = torch.autograd.grad(layer(x)[:, 0].sum(), weights)
        expected = torch.autograd.grad(least_squares(decoder(torch.eye(2)).T, x)[:, 0].sum(), weights)
        assert_close(found, expected, atol=1e-3, rtol=1e-3)
        weights[-1].data.mul_(1 + normal(5, 2) / 3)


@pytest.mark.parametrize("change", ["swapped weights", "far constant", "array"])
def test_a_change_that_few_latents_show_is_noticed(change):
    network, limit, array = mlp(3, 32, 12, activation=nn.ReLU).double(), [9.0], np.zeros(12)
    network[0].weight.data[0], network[0].bias.data[0] = torch.tensor([1.0, 0, 0]), -1.25

    def decoder(t):
        return network(t.clamp(max=limit[0])) + torch.from_numpy(array.copy())

    layer, x = tx.ManifoldProjection(decoder, 3), near(network, 30, 3)[0] * 2
    layer(x)
    if change == "swapped weights":
        network[2].weight.data[:2, 0] = network[2].weight.data[:2, 0].flip(0)
    limit[0] -= 7.5 * (change == "far constant")
    array += change == "array"
    assert torch.equal(layer(x), tx.ManifoldProjection(decoder, 3)(x))


def test_weights_that_another_thread_swaps_during_set_up_leave_no_trace(path):
    decoder, x = mlp(4, 30, 20), normal(3, 20) / 9
    own, layer, build = copy.deepcopy(decoder.state_dict()), tx.ManifoldProjection(path(decoder)), plan.Planner.__init__

    def swap_and_build(*arguments):
        decoder.load_state_dict(mlp(4, 30, 20, seed=1).state_dict())
        build(*arguments)

    with mock.patch.object(plan.Planner, "__init__", swap_and_build):
        layer(x)
    decoder.load_state_dict(own)
    assert torch.equal(layer(x), tx.ManifoldProjection(path(decoder))(x))


def test_random_weights_are_refused(path):
    class Bayesian(nn.Linear):
        def forward(self, t):
            return functional.linear(t, self.weight + 1e-3 * torch.randn_like(self.weight))

    with pytest.raises(ValueError, match="random"):
        tx.ManifoldProjection(path(Bayesian(2, 5)))(normal(3, 5))


def test_a_trace_that_does_not_reproduce_the_decoder_is_not_fused():
    network = mlp(2, 9, 5)

    def decoder(t):
        points = network(t)
        with torch._C.DisableTorchFunction():
            return points.mul_(2)

    result = tx.ManifoldProjection(decoder).solve(normal(3, 5) / 9)
    assert not result.fused
    assert_close(result.points, 2 * network(result.latents))


def test_lazy_layers_are_refused():
    with pytest.raises(ValueError, match="lazy layers; call it once"):
        tx.ManifoldProjection(nn.LazyLinear(5), 2)(normal(3, 5))


def test_one_image_with_init_needs_no_survey():
    network, rows = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.Tanh(), nn.Upsample(scale_factor=2)), []

    def decoder(t):
        rows.append(len(t))
        return network(t)

    x = near(network, 1, 4, 8, 8)[0]
    result = tx.ManifoldProjection(decoder, (4, 8, 8)).solve(x, init=torch.zeros(4, 8, 8))
    assert sum(rows) <= result.evaluations.item() + 12


def test_any_number_of_anchors_loads():
    source = tx.ManifoldProjection(mlp(2, 9, 5), anchors=normal(33, 2))
    for anchors in (None, normal(5, 2)):
        layer = tx.ManifoldProjection(mlp(2, 9, 5, seed=1), anchors=anchors)
        layer.load_state_dict(source.state_dict())
        assert torch.equal(layer(normal(4, 5)), source(normal(4, 5)))


def test_a_trailing_batch_norm_takes_no_square_matrix():
    decoder = nn.Sequential(*mlp(2, 8, 200_000), nn.Sigmoid(), nn.BatchNorm1d(200_000)).eval()
    x, latents = near(decoder, 2, 2, noise=0)
    result = tx.ManifoldProjection(decoder).solve(x, init=latents + 0.1)
    assert result.fused
    assert_close(result.latents, latents, atol=1e-3, rtol=0)
