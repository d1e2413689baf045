"""Edge cases on which differentiable solvers commonly fail, each on both paths where it can occur on both."""

import copy
import gc
import io
import math
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import thesis_ext as tx
from tests.projection.decoders import Formula, linear, mlp, near, normal


def close(actual, expected, atol=1e-4):
    assert_close(actual.detach().float(), torch.tensor(expected), atol=atol, rtol=0)


def finite_gradients(result, x, decoder):
    loss = result.points.nansum() + result.latents.nansum() + result.distance.nansum() + result.objective.nansum()
    gradients = torch.autograd.grad(loss, [x, *decoder.parameters()])
    assert all(gradient.isfinite().all() for gradient in gradients)
    return gradients


def test_the_input_gradient_is_that_of_the_projection():
    layer = tx.ManifoldProjection(Formula(lambda t: (t.cos(), t.sin())), 1)
    x = torch.tensor([2.0, 0.0])
    close(layer(x), [1.0, 0.0])
    close(torch.autograd.functional.jacobian(layer, x), [[0.0, 0.0], [0.0, 0.5]])


@pytest.mark.parametrize("built_in", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("called_in", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_every_grad_mode_gives_the_answer(path, built_in, called_in):
    with built_in():
        layer = tx.ManifoldProjection(path(linear([1.0], [2.0])))
        x = torch.tensor([[1.0, 0.0]])
    with called_in():
        result = layer.solve(x)
    assert result.fused == path.fused
    close(result.points, [[0.2, 0.4]])
    x = x.clone().requires_grad_()
    close(torch.autograd.grad(layer(x)[0, 0], x)[0], [[0.2, 0.4]])


def test_a_decoder_in_training_mode_is_used_in_eval_mode_and_left_alone(path):
    decoder = nn.Sequential(nn.Linear(2, 9), nn.BatchNorm1d(9), nn.Tanh(), nn.Dropout(0.5), nn.Linear(9, 5))
    decoder(3 * normal(32, 2) + 1)
    decoder[2].eval()
    before, modes = copy.deepcopy(decoder.state_dict()), [module.training for module in decoder.modules()]
    reference = copy.deepcopy(decoder).eval()
    x, _ = near(reference, 8, 2, noise=0)
    result = tx.ManifoldProjection(path(decoder)).solve(x)
    result.points.sum().backward()
    assert result.fused == path.fused
    assert_close(result.points, reference(result.latents))
    assert result.distance.max() < 1e-4
    assert_close(decoder.state_dict(), before, atol=0, rtol=0)
    assert [module.training for module in decoder.modules()] == modes


@pytest.mark.parametrize("solver", [tx.QuasiNewtonSolver(), tx.AdamSolver([(20, 0.1)])])
@pytest.mark.parametrize("sizes", [(3, 33, 17), (9, 200, 300, 150)])
def test_a_row_does_not_depend_on_its_batch(path, solver, sizes):
    decoder = mlp(*sizes)
    x, _ = near(decoder, 257, sizes[0])
    x[5:20, 1] = math.nan
    layer = tx.ManifoldProjection(path(decoder), solver=solver, starts=2)
    batch = layer.solve(x)
    for row in (0, 7, 256):
        alone = layer.solve(x[row : row + 1])
        assert_close(alone.points[0], batch.points[row], atol=0 if path.fused else 2e-3, rtol=0)
        assert_close(alone.distance[0], batch.distance[row], atol=0 if path.fused else 1e-4, rtol=0)


def test_the_global_minimum_is_found():
    result = tx.ManifoldProjection(Formula(lambda t: (t, t**2)), 1).solve(torch.tensor([[0.1, 2.0], [-0.1, 2.0]]))
    close(result.latents, [[1.241], [-1.241]], atol=1e-3)


def off_the_manifold():
    decoder = mlp(3, 20, 9)
    x, _ = near(decoder, 40, 3, noise=0.1)
    return decoder, x, tx.ManifoldProjection(copy.deepcopy(decoder).double()).solve(x.double()).latents.float()


def one_ulp_off_the_manifold():
    """Multiples of 1/32 decode without rounding, so the residuals are the same whatever the order of the sums."""
    decoder, latents = mlp(3, 20, 9, activation=nn.ReLU), (32 * normal(40, 3)).round() / 32
    decoder.load_state_dict({name: (32 * value).round() / 32 for name, value in decoder.state_dict().items()})
    points = decoder(latents).detach()
    return decoder, points.nextafter(2 * points), latents


@pytest.mark.parametrize("problem", [off_the_manifold, one_ulp_off_the_manifold])
def test_a_row_that_starts_at_its_answer_stops_at_once(path, problem):
    decoder, x, init = problem()
    init[0] += 1
    result = tx.ManifoldProjection(path(decoder)).solve(x, init=init)
    assert result.converged.all()
    assert result.evaluations[1:].max() <= 2 < result.evaluations[0]


@pytest.mark.parametrize("solver", [tx.QuasiNewtonSolver(), tx.AdamSolver([(20, 0.1)])])
def test_bad_rows_are_flagged_and_harm_nothing_else(path, solver):
    decoder = mlp(2, 12, 5)
    layer = tx.ManifoldProjection(path(decoder), solver=solver)
    good, _ = near(decoder, 4, 2)
    bad = torch.tensor([[0, math.inf, 0, 0, 0], [math.nan] * 5, [1e30] * 5])
    x = torch.cat([bad, good]).requires_grad_()
    result, clean = layer.solve(x), layer.solve(good.requires_grad_())
    assert result.status[:3].tolist() == [tx.Status.INVALID_INPUT, tx.Status.INVALID_INPUT, tx.Status.NOT_FINITE]
    assert all(tensor[:3].isnan().all() for tensor in result[:4])
    assert_close(result.points[3:], clean.points, atol=1e-4, rtol=0)
    actual, expected = finite_gradients(result, x, decoder), finite_gradients(clean, good, decoder)
    assert_close(actual[1:], expected[1:], atol=1e-2, rtol=1e-3)
    assert not actual[0][:3].any()


def test_a_singular_system_is_solved(path):
    decoder, x = linear([1.0, 1.0], [1.0, 1.0]), torch.tensor([[1.0, 3.0]], requires_grad=True)
    result = tx.ManifoldProjection(path(decoder)).solve(x)
    close(result.points, [[2.0, 2.0]])
    close(torch.autograd.grad(result.points[0, 0], x, retain_graph=True)[0], [[0.5, 0.5]])
    finite_gradients(result, x, decoder)


@pytest.mark.parametrize("solver", [tx.QuasiNewtonSolver(), tx.AdamSolver([(20, 0.1)])])
def test_distance_zero_has_finite_gradients(path, solver):
    decoder, x = linear([1.0], [2.0]), torch.tensor([[0.5, 1.0]], requires_grad=True)
    result = tx.ManifoldProjection(path(decoder), solver=solver).solve(x, init=torch.tensor([[0.5]]))
    assert result.distance.item() == 0
    finite_gradients(result, x, decoder)


@pytest.mark.parametrize(("hidden", "mask"), [(math.nan, None), (math.inf, [True, False, True])])
def test_an_unobserved_cell_poisons_nothing(path, hidden, mask):
    decoder, x = linear([1.0], [2.0], [3.0]), torch.tensor([[1.0, hidden, 3.0]], requires_grad=True)
    result = tx.ManifoldProjection(path(decoder)).solve(x, mask=mask and torch.tensor(mask))
    close(result.points, [[1.0, 2.0, 3.0]])
    assert finite_gradients(result, x, decoder)[0][0, 1] == 0


@pytest.mark.parametrize("how", ["half input", "half decoder", "autocast"])
def test_half_precision_does_not_overflow(path, how):
    layer = tx.ManifoldProjection(path(linear([1.0], [1.0]))).to(torch.half if how == "half decoder" else torch.float)
    x = torch.tensor([[300.0, -300.0]], dtype=torch.float if how == "autocast" else torch.half, requires_grad=True)
    with torch.autocast(x.device.type, torch.half, enabled=how == "autocast"):
        result = layer.solve(x)
        finite_gradients(result, x, layer)
    assert result.points.dtype == x.dtype
    close(result.distance, [424.264], atol=1e-2)


@pytest.mark.parametrize("rows", [0, 1, 127, 257])
def test_odd_sizes_and_strides(path, rows):
    decoder = mlp(3, 7, 785)
    layer = tx.ManifoldProjection(path(decoder))
    x, _ = near(decoder, rows, 3)
    result = layer.solve(x)
    assert (result.points.shape, result.latents.shape, result.status.shape) == ((rows, 785), (rows, 3), (rows,))
    result.points.sum().backward()
    assert_close(layer(x.T.contiguous().T), result.points)
    if rows:
        assert_close(layer(x[:1].expand(3, -1)), layer(x[:1].repeat(3, 1)))


def save_and_load(layer):
    buffer = io.BytesIO()
    torch.save(layer, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


def first_linear(layer):
    return next(module for module in layer.modules() if isinstance(module, nn.Linear))


def fill_behind_autograd_s_back(layer):
    weight = next(layer.parameters())
    (weight.detach().numpy() if weight.is_cpu else weight.data)[:] = 0.3


def optimizer_step(layer):
    layer.solve(normal(4, 6)).distance.sum().backward()
    torch.optim.SGD(layer.parameters(), lr=0.1).step()


@pytest.mark.parametrize(
    "change",
    [
        optimizer_step,
        lambda layer: layer.load_state_dict({name: 0.9 * value for name, value in layer.state_dict().items()}),
        lambda layer: next(layer.parameters()).data[0].mul_(2),
        fill_behind_autograd_s_back,
        lambda layer: layer.double(),
        lambda layer: setattr(next(m for m in layer.modules() if isinstance(m, nn.ELU)), "alpha", 0.2),
        lambda layer: next(m for m in layer.modules() if isinstance(m, nn.Sequential)).append(nn.Tanh()),
        lambda layer: setattr(layer, "prior", 0.5),
        lambda layer: setattr(first_linear(layer), "weight", nn.Parameter(normal(11, 2))),
        lambda layer: setattr(first_linear(layer).bias, "data", normal(11)),
        lambda layer: first_linear(layer).register_forward_hook(lambda module, args, output: output + 1),
        lambda layer: layer.half(),
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
        save_and_load,
    ],
)
def test_a_changed_or_copied_layer_answers_like_a_fresh_one(path, change):
    layer, x = tx.ManifoldProjection(path(mlp(2, 11, 6, activation=nn.ELU))), normal(9, 6) / 4
    layer(x)
    changed = change(layer)
    layer = changed if isinstance(changed, tx.ManifoldProjection) else layer
    x = x.to(next(layer.parameters()).dtype)
    fresh = tx.ManifoldProjection(copy.deepcopy(layer.decoder), prior=layer.prior)
    assert torch.equal(layer(x), fresh(x))


def test_caches_stay_out_of_state_dicts_and_pickles(path):
    layer = tx.ManifoldProjection(path(mlp(2, 11, 6)), anchors=normal(20, 2))
    size = len(pickle.dumps(layer))
    layer(normal(3, 6))
    assert abs(len(pickle.dumps(layer)) - size) < 100
    assert [name for name in layer.state_dict() if not name.startswith("decoder.")] == ["anchors"]


@pytest.mark.parametrize("solver", [tx.QuasiNewtonSolver(), tx.AdamSolver([(5, 0.1)])])
def test_a_call_leaves_no_trace(path, solver):
    decoder, x = mlp(2, 11, 6), normal(9, 6)
    decoder[0].bias.requires_grad_(False)
    generator = torch.get_rng_state()
    tx.ManifoldProjection(path(decoder), solver=solver)(x)
    assert [(p.grad, p.requires_grad) for p in decoder.parameters()] == [(None, r) for r in (True, False, True, True)]
    assert torch.equal(torch.get_rng_state(), generator)
    assert torch.equal(x, normal(9, 6))


def test_memory_stays_flat_over_calls(path):
    layer, x = tx.ManifoldProjection(path(linear([1.0], [2.0]))), normal(2, 2)

    def live_tensors(calls):
        for _ in range(calls):
            layer(x)
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    gc.disable()  # A reference cycle would hold tensors until the collector next ran.
    try:
        assert live_tensors(2) >= live_tensors(1000)
    finally:
        gc.enable()
