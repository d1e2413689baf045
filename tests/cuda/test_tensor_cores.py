"""The search in fp16: its products, and that its answers are float32's."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.cuda.problems import Problem, normal
from tests.projection.decoders import mlp, near
from tests.projection.test_programs import Case
from thesis_ext._ops import decode as kernels
from thesis_ext._ops import gpu_solve
from thesis_ext._ops.decode import Observations, Prior
from thesis_ext._ops.descent import Method
from thesis_ext._ops.program import Dense, chain, pack, quantize
from thesis_ext.projection.interpreter import converted
from thesis_ext.projection.layer import ManifoldProjection
from thesis_ext.projection.result import Status
from thesis_ext.projection.solvers import QuasiNewtonSolver

CPU = torch.device("cpu")


@pytest.fixture(params=["shim", "gpu"])
def backend(request):
    return request.param


def one_matrix(weight, device):
    """The latent's own layer would stay in float32, so one that changes nothing comes first."""
    width, depth = weight.shape
    layers = [Dense(torch.ones(depth), torch.zeros(depth)), Dense(weight, torch.zeros(width))]
    return quantize(pack(converted(chain(layers), device)))


@pytest.mark.parametrize(("depth", "width", "rows"), [(64, 64, 1), (33, 130, 9), (290, 35, 41)])
def test_a_product_rounds_its_operands_as_torch_does(device, depth, width, rows):
    weight, x = normal(width, depth), normal(rows, depth, seed=1)
    x[0, :2] = torch.tensor([1 + 2**-11, 1 + 3 * 2**-11])  # Ties.
    found = kernels.decode(one_matrix(weight, device), x.to(device)).cpu()
    rounded = [(1024 * operand).half().double() / 1024 for operand in (x, weight)]
    assert_close(found.double(), rounded[0] @ rounded[1].T, atol=2e-6 * depth**0.5, rtol=2e-6)
    assert (found - x @ weight.T).abs().max() > 1e-4 * depth**0.5


def test_no_scale_of_a_row_an_input_or_an_output_costs_digits(device):
    weight, x = normal(70, 90), normal(9, 90, seed=1)
    weight[3] = weight[:, 5] = x[2] = 0
    rows, inputs, outputs = (10 ** torch.linspace(-10, 10, count) for count in (9, 90, 70))
    packed = one_matrix(outputs[:, None] * weight / inputs, device)
    found = kernels.decode(packed, (rows[:, None] * x * inputs).to(device)).cpu()
    assert_close(found / outputs / rows[:, None], x @ weight.T, atol=2e-2, rtol=0)


@pytest.mark.parametrize(("seed", "sites"), [(0, 1), (3, 1), (5, 1), (7, 3), (8, 19)])
def test_programs_and_their_gradients_in_any_batch(device, seed, sites):
    case = Case(seed, 20 // sites + 1, device, length=8, widest=150, sites=sites)
    packed = quantize(case.packed)
    case.check(packed, 5e-3)
    for alone, together in zip(case.in_kernels(packed, slice(1, 2)), case.in_kernels(packed), strict=True):
        assert torch.equal(alone, together[1:2])


def test_small_matrices_and_the_latent_s_own_stay_in_float32(device):
    assert quantize(Problem((70, 90, 31, 200), 1, device).packed) is None


def decoder_of(kind):
    decoder = mlp(4, 64, 72, 200, activation=nn.Sigmoid if kind == "sigmoid" else nn.ReLU).requires_grad_(False)
    first, second, last = decoder[::2]
    for layer in (first, second, last):
        layer.weight.mul_(5 if kind == "sigmoid" else 2)
    if kind == "badly scaled":  # The same function, with hidden units and weights far outside fp16's range.
        for before, after in ((first, second), (second, last)):
            units = 10 ** torch.linspace(-7, 7, len(before.bias))
            before.weight.mul_(units[:, None]), before.bias.mul_(units), after.weight.div_(units)
    if kind == "huge":
        last.weight.mul_(1e9), last.bias.mul_(1e9)
    return decoder.append(nn.Sigmoid()) if kind == "sigmoid" else decoder


@pytest.mark.parametrize("kind", ["sigmoid", "relu", "badly scaled", "huge"])
def test_the_layer_s_distances_are_those_of_float32(device, kind, monkeypatch):
    decoder = decoder_of(kind)
    x = near(decoder, 12, 4, noise=0.2 * (1e9 if kind == "huge" else 1))[0].to(device)
    layer = ManifoldProjection(decoder, anchors=normal(40, 4)).to(device)
    used, solve = [], gpu_solve.solve
    monkeypatch.setattr(gpu_solve, "solve", lambda packed, *a, **k: used.append(packed) or solve(packed, *a, **k))
    found = layer.solve(x)
    monkeypatch.setattr("thesis_ext.projection.backends.quantize", lambda packed: None)
    exact = ManifoldProjection(decoder, anchors=layer.anchors).solve(x)
    assert [packed.quantized is not None for packed in used] == [True, False]
    assert found.converged.all()
    # Two searches stop at different places near a minimum, so each is judged by how far above it they end.
    least = ManifoldProjection(decoder, solver=QuasiNewtonSolver(1e-7)).solve(x, init=exact.latents).distance
    excess, usual, tolerance = found.distance / least - 1, exact.distance / least - 1, 2e-4  # The solver's.
    assert excess.mean() <= usual.mean() + tolerance / 2 and excess.max() <= usual.max() + tolerance
    assert (found.evaluations - exact.evaluations).float().mean() < 3  # The finish is short, so fp16 did the work.
    points = decoder.double()(found.latents.double())
    assert_close(found.distance.double(), (points - x).norm(dim=1), atol=0, rtol=2e-6)


@pytest.mark.parametrize("fault", ["overflow", "wrong weights"])
def test_float32_finishes_what_fp16_gets_wrong(device, fault):
    problem = Problem((3, 64, 80), 6, device)
    spoiled = quantize(problem.packed)
    if fault == "overflow":
        spoiled.quantized.view(torch.float16).fill_(torch.inf)
    else:
        problem.layers[1].weight.add_(normal(80, 64) / 20)
        spoiled.quantized.copy_(quantize(pack(converted(chain(problem.layers), device))).quantized)
    problem.targets[5, 0] = torch.inf
    method = Method("quasi_newton", 3, torch.float32, device, max_evaluations=100, tolerance=1e-4)
    starts, observed = problem.starts[:, None].to(device), Observations(problem.targets.to(device))
    options = {"race": 0, "most_approximate": 60}
    found, exact = (gpu_solve.solve(p, method, starts, observed, Prior(), **options) for p in (spoiled, problem.packed))
    assert found.statuses.tolist() == [Status.CONVERGED] * 5 + [Status.INVALID_INPUT]
    assert_close(found.distances, exact.distances, atol=0, rtol=0 if fault == "overflow" else 2e-4, equal_nan=True)
    assert_close(found.points[:5], kernels.decode(problem.packed, found.latents[:5]), atol=1e-6, rtol=0)
    assert fault == "overflow" or (found.evaluations > exact.evaluations)[:5].all()


def test_the_shim_refuses_a_misaligned_fragment_and_an_absent_lane(shim):
    packed = one_matrix(normal(64, 64), CPU)
    shifted = packed.holding(packed.weights, torch.empty(len(packed.quantized) + 16, dtype=torch.uint8)[16:])
    with pytest.raises(RuntimeError, match=r"a misaligned fragment at .*quantize\.cu"):
        shifted.launch("quantize_program", shifted.fields)
    shim.controls.absent_lane = 5
    with pytest.raises(RuntimeError, match=r"not every thread reaches .*half_product\.cuh"):
        kernels.decode(packed, normal(2, 64))
