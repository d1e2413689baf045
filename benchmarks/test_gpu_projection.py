"""The projection onto the thesis's decoder on a GPU, against Adam in PyTorch. `make gpu-check` runs these."""

import copy
from functools import cache
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import thesis_ext as tx
from benchmarks.gpu import OURS
from benchmarks.gpu_loops import Case, adam, describe, distances_to, peers
from benchmarks.scribbles import scribbles
from tests.projection.decoders import normal
from thesis_ext.surface.network import make_decoder

THESIS = (10, 300, 700, 784)
# How many times faster than the usual loop an ordinary call should be, on an H100 or H200.
TARGETS = {
    100: {},
    1000: {"float32": 14, "bf16": 5},
    10_000: {"float32": 50, "bf16": 20},
    100_000: {"float32": 50, "bf16": 20},
}


@cache
def _trained(toy):
    decoder = make_decoder((10, 30, 70, 784) if toy else THESIS, "sigmoid", sigmoid_output=True)
    # It is trained by the CPU's kernels in any case, and so is the same on every GPU.
    with mock.patch("thesis_ext._ops.cuda.runtime.device_type", "cuda"), torch.enable_grad():
        layer = tx.fit_surface(decoder, scribbles(500 if toy else 12_000, 0)[0], epochs=10, progress=False)
    # Latents of unit deviation are what the usual loop's rate and random starts are tuned for.
    mean, deviation = layer.anchors.mean(0), layer.anchors.std(0)
    decoder[0].bias.data += decoder[0].weight.data @ mean
    decoder[0].weight.data *= deviation
    return tx.ManifoldProjection(decoder, anchors=(layer.anchors - mean) / deviation).requires_grad_(False)


@cache
def _case(batch, rows, device):
    layer = copy.deepcopy(_trained(device.type == "cpu")).to(device)
    return Case(f"thesis decoder, batch {batch:,}", layer, scribbles(rows, 1, device)[0])


def case_of(bench, batch):
    return _case(batch, bench.rows(batch), bench.device)


@pytest.mark.parametrize("batch", TARGETS, scope="class")
class TestDefaultSolver:
    @pytest.mark.parametrize("contender", [OURS, f"{OURS}, frozen", f"{OURS}, frozen, graph"])
    def test_ours(self, bench, batch, contender):
        case = case_of(bench, batch)
        layer = case.layer.freeze() if "frozen" in contender else case.layer
        result, timed = bench.prepare(lambda: layer.solve(case.x), "graph" in contender)
        bench.time(timed, case.title, contender, describe(result))
        assert result.fused and result.distance.isfinite().all()
        assert_close(result.distance, distances_to(case.x, case.layer.decoder)(result.latents), atol=0, rtol=1e-4)
        assert result.distance[: len(case.usual_distances)].mean() <= 1.005 * case.usual_distances.mean()

    @peers
    def test_peer(self, bench, batch, loop, precision):
        target = TARGETS[batch].get(precision) if loop == "usual" else None
        case_of(bench, batch).time_peer(bench, loop, precision, target)


@pytest.mark.parametrize("batch", [1000, 70_000])
@pytest.mark.filterwarnings("ignore:.*not at a minimum")
def test_backward_pass(bench, batch):
    case = case_of(bench, batch)
    layer = copy.deepcopy(case.layer).requires_grad_()

    def gradients(x):
        with torch.enable_grad():
            return torch.autograd.grad(layer(x.requires_grad_()).square().sum(), [x, *layer.parameters()])

    found, timed = bench.prepare(lambda: gradients(case.x.detach()))
    bench.time(timed, case.title, f"{OURS}, and the backward pass", "gradients for x and the weights")
    assert all(gradient.isfinite().all() and gradient.any() for gradient in found)
    alone = gradients(case.x[-100:].clone())[0]
    assert ((found[0][-100:] - alone).norm(dim=1) / alone.norm(dim=1)).median() < 1e-2


def test_a_call_after_a_change_of_weights(bench):
    case = case_of(bench, 1000)
    layer = copy.deepcopy(case.layer)

    def step():
        layer.decoder[0].bias.add_(1e-4)
        return layer.solve(case.x)

    bench.time(step, case.title, f"{OURS}, after a change of weights", describe(step()))
    assert_close(step().distance, copy.deepcopy(layer).solve(case.x).distance)


@pytest.mark.parametrize("contender", [OURS, "eager", "graph"])
@pytest.mark.parametrize(
    ("sizes", "targets"),
    [
        ((1, 75, 75, 75, 2), {"eager": 20, "graph": 3}),
        ((8, 128, 128, 64), {"eager": 20, "graph": 3}),
        (THESIS, {"eager": 2}),
    ],
    ids=["1-75-75-75-2", "8-128-128-64", "thesis"],
)
def test_adam_solver(bench, sizes, targets, contender):
    decoder = make_decoder(sizes, "tanh", sigmoid_output=sizes == THESIS).requires_grad_(False).to(bench.device)
    rows, steps, rate = bench.rows(1000), 5 if bench.toy else 100, 0.05
    init = normal(rows, sizes[0]).to(bench.device)
    x = decoder(init.flip(0)) + normal(rows, sizes[-1], seed=2).to(bench.device) / 10
    layer, distances = tx.ManifoldProjection(decoder, solver=tx.AdamSolver([(steps, rate)])), distances_to(x, decoder)
    result = layer.solve(x, init=init)

    def function():
        return (
            layer.solve(x, init=init).distance if contender == OURS else distances(adam(distances, init, steps, rate))
        )

    found, timed = bench.prepare(function, contender == "graph")
    case, quality = f"100 Adam steps on {'-'.join(map(str, sizes))}, batch 1,000", f"distance {found.mean():.4f}"
    bench.time(timed, case, contender, quality, None if contender == OURS else OURS, targets.get(contender))
    assert result.fused and found.mean().item() == pytest.approx(result.distance.mean().item(), rel=5e-3)
