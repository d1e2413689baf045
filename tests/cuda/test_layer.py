"""The layer's CUDA paths, on a GPU and on the shim, against the same layer on the CPU kernels."""

import copy
import gc
import math
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import thesis_ext as tx
from tests.cuda.fixtures import backend, few_anchors  # noqa: F401
from tests.cuda.graphs import capture
from tests.cuda.other_device import other_device
from tests.cuda.shim import TURING_SHARED_BYTES
from tests.projection.decoders import Unfused, convolutional, mlp, near, normal
from thesis_ext._ops import cuda

ADAM = tx.AdamSolver([(6, 0.1)])
OPTIONS = {
    "default": {},
    "adam": {"solver": ADAM},
    "anchors": {"anchors": normal(50, 8), "starts": 3, "prior": 0.01, "bounds": (-1, 1)},
}
options = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def on_cpu(layer, x, **arguments):
    """The result and the gradients of its points' squares, from the CPU kernels."""
    layer, x = copy.deepcopy(layer).cpu(), x.cpu()
    with mock.patch.object(cuda.runtime, "device_type", "cuda"):
        return solved(layer, x, **arguments)


def solved(layer, x, **arguments):
    x = x.detach().requires_grad_()
    result = layer.solve(x, **arguments)
    gradients = torch.autograd.grad(result.points.nan_to_num().square().sum(), [x, *layer.parameters()])
    return result, gradients


def assert_agree(layer, x):
    (result, gradients), (expected, expected_gradients) = solved(layer, x), on_cpu(layer, x)
    assert {tensor.device for tensor in (*result[:-1], *gradients)} == {x.device}
    result, gradients = tree_map_only(torch.Tensor, torch.Tensor.cpu, (result, gradients))
    close = {"equal_nan": True}
    assert_close(result.status, expected.status, **close)
    assert_close(result.distance, expected.distance, atol=2e-6, rtol=1e-4, **close)
    assert_close(result.points, expected.points, atol=2e-3, rtol=0, **close)
    assert_close(gradients, expected_gradients, atol=3e-2, rtol=1e-2, **close)
    return result


def spoiled(x):
    """With hidden cells, a row that holds an infinity and one with nothing observed."""
    x = x.clone()
    x[::2, 1::3], x[1, 0], x[2] = math.nan, math.inf, math.nan
    return x


@options
@pytest.mark.parametrize("fused", [True, False])
def test_the_answer_is_the_cpus(device, options, fused):
    decoder = mlp(8, 30, 41)
    x, _ = near(decoder, 6, 8)
    layer = tx.ManifoldProjection(decoder if fused else Unfused(decoder), **options).to(device)
    for points in (x, spoiled(x)):
        assert assert_agree(layer, points.to(device)).fused == fused


def test_a_convolutional_decoder_in_float64(device):
    decoder = convolutional().eval().double()
    x, _ = near(decoder, 3, 3, 1, 1)
    assert not assert_agree(tx.ManifoldProjection(decoder, (3, 1, 1)).to(device), x.to(device)).fused


@options
@pytest.mark.parametrize("path", ["fused", "autograd", "no kernels"])
@pytest.mark.filterwarnings("ignore:thesis-ext is using")
def test_no_tensor_is_left_on_the_cpu(shim, options, path):
    decoder = mlp(8, 30, 141)
    x = spoiled(near(decoder, 5, 8)[0])
    layer = tx.ManifoldProjection(Unfused(decoder) if path == "autograd" else decoder, **options)
    shim.controls.load_error = 35 * (path == "no kernels")
    with other_device(shim) as device:
        assert assert_agree(layer.to(device), x.to(device)).fused == (path == "fused")
        with pytest.raises(RuntimeError, match="on one device"):
            x.to(device) + x


def test_nothing_is_made_on_the_default_device(device):
    x = spoiled(normal(4, 9)).to(device)
    for decoder in (mlp(2, 7, 9), Unfused(mlp(2, 7, 9))):
        layer = tx.ManifoldProjection(decoder, bounds=(-2, 2)).to(device)
        with torch.device("meta"):
            result, _ = solved(layer, x)
        assert result.converged.tolist() == [True, False, False, True]


@pytest.mark.parametrize(("solver", "most_looks"), [(ADAM, 2), (tx.QuasiNewtonSolver(0, 12), 4)])
def test_the_host_does_not_wait_for_each_autograd_step(device, solver, most_looks):
    decoder = mlp(8, 30, 41)
    x, init = (tensor.to(device) for tensor in near(decoder, 5, 8))
    layer = tx.ManifoldProjection(Unfused(decoder), solver=solver).to(device)
    layer.solve(x, init=init)
    looks = mock.Mock(side_effect=torch.nonzero)
    with mock.patch.object(torch.Tensor, "nonzero", lambda tensor: looks(tensor)):
        result = layer.solve(x, init=init)
    assert 0 < looks.call_count <= most_looks < result.evaluations.max()


def test_a_decoder_too_wide_for_shared_memory_takes_autograd_and_says_why(device):
    decoder = mlp(2, cuda.shared_bytes(device) // 8, 3)
    x, _ = near(decoder, 3, 2)
    layer = tx.ManifoldProjection(decoder).to(device)
    assert "autograd, because it is too wide for this GPU: one point needs" in repr(layer)
    assert not assert_agree(layer, x.to(device)).fused


def test_outputs_too_wide_for_the_search_kernel(shim):
    shim.controls.shared_bytes = TURING_SHARED_BYTES
    decoder = mlp(8, TURING_SHARED_BYTES // 4)
    x, _ = near(decoder, 4, 8)
    result = tx.ManifoldProjection(decoder).solve(spoiled(x))
    assert_close(result.distance, on_cpu(tx.ManifoldProjection(decoder), spoiled(x))[0].distance, equal_nan=True)


def test_without_the_kernels_autograd_gives_the_answer_and_one_warning(device, monkeypatch):
    for name, value in {"module": None, "obstacles": {}, "warned": set()}.items():
        monkeypatch.setattr(cuda.runtime, name, value)
    decoder = mlp(8, 30, 41)
    x, _ = near(decoder, 5, 8)
    layer = tx.ManifoldProjection(decoder).to(device)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert not any(assert_agree(layer, points.to(device)).fused for points in (x, spoiled(x)))
    assert [str(warning.message).count("built without CUDA") for warning in caught] == [1]
    assert "autograd, because" in repr(layer)


def test_changed_weights_are_noticed(device):
    layer, x = tx.ManifoldProjection(mlp(2, 11, 6)).to(device), normal(3, 6).to(device)
    layer(x)
    layer.decoder[2].bias.data[3] += 1e-3
    assert torch.equal(layer(x), copy.deepcopy(layer)(x))


@options
def test_a_replayed_graph_projects_new_data(device, options):
    decoder = mlp(8, 30, 41)
    first, second = (near(decoder, 5, 8, seed=seed)[0].to(device) for seed in (1, 3))
    layer = tx.ManifoldProjection(decoder, **options).to(device)
    x, mask = first.clone(), torch.ones_like(first, dtype=torch.bool)
    layer(x)
    result, replay = capture(lambda: layer.solve(x, mask), device, [x, mask, *layer.parameters()])
    for new in (first, second, spoiled(second)):
        x.copy_(new)
        replay()
        assert_close(result, layer.solve(new, mask), atol=0, rtol=0, equal_nan=True)
        mask[-1, :5] = False


@options
@pytest.mark.parametrize("more", ["nothing", "init", "weight", "prior_mean"])
def test_a_frozen_layer_is_captured_without_a_warm_up(device, options, more):
    decoder, starts = mlp(8, 30, 41), options.get("starts", 1)
    x = near(decoder, 5, 8)[0].to(device)
    layer = tx.ManifoldProjection(decoder, **options | {"prior": 0.01} if more == "prior_mean" else options).to(device)
    tensors = {"init": normal(5, starts, 8), "weight": normal(5, 41).mul(4).exp(), "prior_mean": normal(5, 8)}
    arguments, frozen = {name: value.to(device) for name, value in tensors.items() if name == more}, layer.freeze()
    result, replay = capture(lambda: frozen.solve(x, **arguments), device, [x, *arguments.values()])
    x.copy_(spoiled(x))
    x[3, 12:] = math.nan  # Too few cells, so the layer chooses a prior.
    replay()
    assert_close(result, layer.solve(x, **arguments), atol=0, rtol=0, equal_nan=True)


@torch.no_grad()  # A result with a graph for autograd would itself keep the plan alive.
def test_a_replayed_graph_projects_onto_the_current_weights(device):
    decoder = nn.Sequential(nn.Linear(3, 20), nn.BatchNorm1d(20), nn.Tanh(), nn.Linear(20, 15)).eval()
    x = near(decoder, 5, 3)[0].to(device)
    layer = tx.ManifoldProjection(decoder).to(device)
    before = layer.solve(x).distance
    result, replay = capture(lambda: layer.solve(x), device, [x, *layer.state_dict().values()])
    decoder[3].weight.data.mul_(0.9)
    decoder[1].running_mean.add_(0.2)
    expected = layer.solve(x)  # This replaces the plan, whose anchors and preconditioner the graph still reads.
    gc.collect()
    replay()
    assert not torch.allclose(expected.distance, before, rtol=1e-2)
    assert_close(result.distance, expected.distance, atol=0, rtol=1e-4)
    assert_close(result.points, decoder(result.latents))


def test_a_replayed_graph_reads_the_current_operator(device):
    layer, x = tx.ManifoldProjection(mlp(2, 9, 8), operator=normal(6, 8)).to(device), normal(3, 6).to(device) / 5
    before = layer.solve(x).distance
    result, replay = capture(lambda: layer.solve(x), device, [x, layer.operator])
    layer.operator.data.mul_(1.3)
    replay()
    assert not torch.allclose(result.distance, before, rtol=1e-2)
    assert_close(result.distance, layer.solve(x).distance, atol=0, rtol=1e-3)


@pytest.mark.parametrize("case", ["cold", "other options", "warmed with init", "autograd"])
def test_a_capture_that_cannot_work_is_refused(shim, case):
    layer, x = tx.ManifoldProjection(Unfused(mlp(2, 5)) if case == "autograd" else mlp(2, 5)), normal(3, 5)
    if case != "cold":
        layer.solve(x, init=normal(3, 2) if case == "warmed with init" else None)
    if case == "other options":
        layer.prior = 0.1
    with pytest.raises(RuntimeError, match="it calls clamp" if case == "autograd" else "once before capturing"):
        capture(lambda: layer(x), x.device, [x])


class Scaled(nn.Module):
    """Lowering it takes indices that the host works out, and a number that is on the host."""

    def __init__(self):
        super().__init__()
        self.inner, self.gain = nn.Sequential(nn.Linear(3, 20), nn.PReLU(), nn.Linear(20, 15)), torch.tensor(1.5)

    def forward(self, t):
        return self.inner(t).flip(1) * self.gain


@pytest.mark.parametrize("frozen", [False, True])
def test_a_capture_copies_nothing_from_the_host(shim, frozen):
    decoder = Scaled()
    x, layer = near(decoder, 5, 3)[0], tx.ManifoldProjection(decoder, 3)
    with other_device(shim) as device, torch.no_grad():
        x, layer = x.to(device), layer.to(device).freeze() if frozen else layer.to(device)
        expected = layer.solve(x)
        with mock.patch.object(shim, "capturing", True):
            found = layer.solve(x)
            with pytest.raises(RuntimeError, match="not permitted while capturing"):
                x.cpu()
        assert found.fused and torch.equal(found.points.cpu(), expected.points.cpu())


def test_indices_on_the_gpu_are_captured_only_when_frozen(shim):
    inner, order, x = mlp(2, 7, 5), torch.tensor([3, 4, 0, 1, 2]), normal(3, 5)
    layer = tx.ManifoldProjection(lambda t: inner(t).index_select(1, order) * 2, 2)
    assert layer.solve(x).fused
    with pytest.raises(RuntimeError, match=r"by which it indexes; capture layer\.freeze"):
        capture(lambda: layer(x), x.device, [x])
    frozen = layer.freeze()
    assert_close(capture(lambda: frozen(x), x.device, [x])[0], layer(x))


def test_a_graph_outlives_the_reloading_of_its_frozen_layer(device):
    decoder = mlp(3, 20, 15)
    x, frozen = near(decoder, 5, 3)[0].to(device), tx.ManifoldProjection(decoder).to(device).freeze()
    expected, (result, replay) = frozen(x), capture(lambda: frozen(x), device, [x])
    with mock.patch.object(cuda.runtime, "finish_all", side_effect=cuda.runtime.finish_all) as finish_all:
        frozen.load_state_dict(frozen.state_dict())
    gc.collect()
    assert finish_all.call_count == 1
    replay()
    assert torch.equal(result, expected) and torch.equal(copy.deepcopy(frozen)(x), expected)


def test_the_stand_in_for_a_graph_refuses_reads_by_the_host(shim):
    x, constant = torch.ones(3), torch.ones(())
    copies = lambda: x.new_tensor([1.0]), lambda: torch.tensor([1.0], device=x.device)
    for read in (lambda: bool(x.sum()), lambda: (x + 1).tolist(), lambda: x[x > 0], constant.item, *copies):
        with pytest.raises(RuntimeError, match="not permitted while capturing"):
            capture(read, x.device, [x])


def test_the_stand_in_for_a_graph_notices_freed_memory(shim):
    frozen, x = tx.ManifoldProjection(mlp(2, 5)).freeze(), normal(3, 5)
    _, replay = capture(partial(frozen, x), x.device, [x])
    del frozen
    gc.collect()
    with pytest.raises(AssertionError, match="has been freed"):
        replay()


def test_a_side_stream(gpu):
    """Work queued on the default stream would not wait for x, which the side stream writes late."""
    decoder = mlp(8, 30, 41)
    new, init = (tensor.to(gpu) for tensor in near(decoder, 64, 8))
    layer = tx.ManifoldProjection(decoder, solver=ADAM).to(gpu)
    expected, x = layer.solve(new, init=init), torch.zeros_like(new)
    frozen = layer.freeze()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        results = [each.solve(x.copy_(new), init=init) for each in (frozen, layer)]
    torch.cuda.synchronize()
    assert_close(results, [expected] * 2, atol=0, rtol=0)


def test_a_second_device(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    other = torch.device("cuda", (gpu.index + 1) % torch.cuda.device_count())
    decoder = mlp(8, 30, 41)
    x, _ = near(decoder, 5, 8)
    assert assert_agree(tx.ManifoldProjection(decoder).to(other), x.to(other)).fused
    assert torch.cuda.current_device() == gpu.index
