"""The layer beside Adam in eager PyTorch, under torch.compile and in JAX, and beside optimistix's BFGS."""

import copy
import functools
import math
from typing import NamedTuple

import pytest
import torch
from torch import nn

import thesis_ext as tx
from benchmarks import peers
from benchmarks.peers import PEERS, TUNED, Adam
from tests.projection.decoders import mlp, near, normal
from thesis_ext.projection.reference import adam_reference

OURS = "thesis-ext"


class Problem(NamedTuple):
    """Rows to project, and the setting of Adam that the layer is measured against."""

    case: str
    decoder: nn.Module
    x: torch.Tensor
    dim: int
    adam: Adam

    def time_peer(self, measure, peer):
        adam = self.adam._replace(steps=60) if peer == "optimistix" else self.adam
        name = f"optimistix BFGS × {adam.restarts}" if peer == "optimistix" else f"{peer} Adam, {adam}"
        found = measure(self.case, name, PEERS[peer](self.decoder, *adam.spread(self.x, self.dim), adam), describe)
        if peer == "eager":
            _eager_distances[self.case] = found.mean()

    def time_layer(self, measure, name, project):
        def check(found):
            if self.case not in _eager_distances:
                run = peers.eager(self.decoder, *self.adam.spread(self.x, self.dim), self.adam)
                _eager_distances[self.case] = run().mean()
            assert found.mean() <= 1.005 * _eager_distances[self.case]
            return describe(found)

        measure(self.case, name, project, check)

    def time(self, measure, contender, **options):
        if contender in PEERS:
            return self.time_peer(measure, contender)
        layer = tx.ManifoldProjection(self.decoder, self.dim, **options)
        return self.time_layer(measure, contender, lambda: layer.solve(self.x).distance)


_eager_distances = {}


def describe(distances):
    assert distances.isfinite().all()
    return f"distance {distances.mean():.4g}"


def thesis_problem(trained, images, note=""):
    case = f"Other peers and shapes: thesis decoder, {len(images):,} MNIST image{'s' * (len(images) > 1)}{note}"
    return Problem(case, trained("thesis")[0], images, 10, TUNED)


@pytest.mark.parametrize("contender", ["eager", "torch.compile", "JAX", "codes", "bare", "first call"])
def test_thesis_decoder(measure, trained, mnist, contender):
    problem = thesis_problem(trained, mnist[1][:1000])
    if contender == "codes":
        problem.time(measure, f"{OURS}, training latents as anchors", anchors=trained("thesis")[1])
    elif contender == "first call":
        cold = f"{OURS}, bare decoder, first call"
        problem.time_layer(measure, cold, lambda: tx.ManifoldProjection(problem.decoder).solve(problem.x).distance)
    else:
        problem.time(measure, f"{OURS}, bare decoder" if contender == "bare" else contender)


@pytest.mark.parametrize("contender", ["eager", "JAX", "optimistix", OURS])
@pytest.mark.parametrize("rows", [1, 100])
def test_small_batches(measure, trained, mnist, rows, contender):
    thesis_problem(trained, mnist[1][:rows]).time(measure, contender)


@pytest.mark.parametrize("contender", ["eager", "JAX", OURS])
def test_masked(measure, trained, mnist, contender):
    images = mnist[1][:200].masked_fill(normal(200, 784) > 0, math.nan)
    thesis_problem(trained, images, ", half the pixels hidden").time(measure, contender)


@pytest.mark.parametrize("contender", ["eager", OURS])
def test_one_thread(measure, threads, trained, mnist, contender):
    problem = thesis_problem(trained, mnist[1][:100], ", one thread")
    threads(1)
    problem.time(measure, contender)


@functools.cache
def random_problem(sizes, activation, rows):
    decoder = mlp(*sizes, activation=activation).requires_grad_(False)
    for module in decoder[::2]:
        module.weight *= 2  # As in a trained network, the signal keeps its size from layer to layer.
    case = f"Other peers and shapes: {'-'.join(map(str, sizes))} {activation.__name__}, batch {rows:,}"
    return case, decoder, near(decoder, rows, sizes[0], noise=0.1)[0], sizes[0]


@pytest.mark.parametrize("contender", ["eager", "JAX", OURS])
@pytest.mark.parametrize(
    ("sizes", "activation", "rows"),
    [
        ((2, 17, 5), nn.Tanh, 100_000),
        ((5, 93, 61, 23), nn.ReLU, 1),
        ((5, 93, 61, 23), nn.ReLU, 3000),
        ((32, 257, 513, 1025), nn.Tanh, 100),
        ((128, 512, 784), nn.ReLU, 100),
        ((16, 2048, 2048, 300), nn.ReLU, 8),
    ],
)
def test_other_shapes(measure, remember, sizes, activation, rows, contender):
    case, decoder, x, dim = random_problem(sizes, activation, rows)
    sample = x[: 100 if x.shape[1] > 100 else 256]
    goal = tx.ManifoldProjection(decoder, dim).solve(sample).distance.mean().item()
    adam = remember((case, goal), lambda: peers.cheapest_adam(decoder, sample, dim, goal, most_steps=150))
    Problem(case, decoder, x, dim, adam).time(measure, contender)


@pytest.mark.parametrize("contender", ["eager", "JAX", OURS])
def test_small_latent_at_large_batch(measure, contender):
    Problem(*random_problem((2, 19, 3), nn.ReLU, 20_000), Adam(100, 0.1, 1)).time(measure, contender)


@pytest.mark.parametrize("contender", ["eager", "torch.compile", "JAX", OURS])
@pytest.mark.parametrize("rows", [1, 16, 100, 1000])
@pytest.mark.parametrize("sizes", [(1, 75, 75, 75, 2), (8, 128, 128, 64), (10, 300, 700, 784)])
def test_adam_solver(measure, request, sizes, rows, contender):
    if contender == "torch.compile" and rows != 1000:
        pytest.skip("compiling takes long, and JAX is faster at small batches")
    thesis = sizes[0] == 10
    decoder = request.getfixturevalue("trained")("thesis")[0] if thesis else random_problem(sizes, nn.ReLU, 1)[1]
    adam, x, starts = (
        Adam(40 if thesis else 100, 0.05, 1),
        near(decoder, rows, sizes[0])[0],
        normal(rows, sizes[0], seed=5),
    )
    layer = tx.ManifoldProjection(decoder, solver=tx.AdamSolver([adam[:2]]))
    run = (
        PEERS[contender](decoder, x, starts, adam)
        if contender in PEERS
        else lambda: layer.solve(x, init=starts).distance
    )

    def check(found):
        assert found.mean().item() == pytest.approx(
            peers.eager(decoder, x, starts, adam)().mean().item(), rel=0.02, abs=5e-3
        )
        return describe(found)

    measure(f"AdamSolver: {'-'.join(map(str, sizes))}, {adam.steps} steps, batch {rows:,}", contender, run, check)


@pytest.mark.parametrize("contender", ["torch.mm", OURS])
def test_adam_solver_against_the_machines_matrix_product(measure, trained, contender):
    decoder, steps, square = trained("thesis")[0], 20, normal(2048, 2048)
    flops = 4 * 1000 * steps * sum(module.weight.numel() for module in decoder[::2])
    case = f"AdamSolver: the {flops / 1e9:.0f} GFLOP of {steps} steps on the thesis decoder at batch 1,000"
    if contender == OURS:
        layer, x = tx.ManifoldProjection(decoder, solver=tx.AdamSolver([(steps, 0.05)])), near(decoder, 1000, 10)[0]
        measure(case, contender, lambda: layer.solve(x).distance, describe)
    else:
        product = torch.empty_like(square)
        run = functools.partial(torch.mm, square, square, out=product)
        measure(case, "torch.mm on 2,048² matrices", run, lambda _: None, scale=flops / (2 * 2048**3))


@pytest.mark.parametrize("contender", ["15 eager Adam steps", OURS])
def test_backward(measure, trained, mnist, contender):
    (decoder, codes), x = trained("thesis"), mnist[1][:1000].clone()
    case = "Other peers and shapes: backward pass to the input and weights, thesis decoder, batch 1,000"
    if contender == OURS:
        layer = tx.ManifoldProjection(copy.deepcopy(decoder).requires_grad_(), anchors=codes)
        inputs = [x.requires_grad_(), *layer.parameters()]
        run = functools.partial(torch.autograd.grad, layer(x), inputs, normal(1000, 784), retain_graph=True)
    else:
        run = functools.partial(adam_reference, decoder, x, codes[:1000], [(15, 0.3)])

    def check(tensors):
        assert all(tensor.isfinite().all() for tensor in tensors)

    measure(case, contender, run, check)


@pytest.mark.parametrize("contender", ["frozen", "not frozen"])
@pytest.mark.parametrize("start", ["anchors", "init"])
def test_the_overhead_of_a_call(measure, start, contender):
    """So small a job takes the kernels only a few microseconds."""
    layer = tx.ManifoldProjection(mlp(8, 16, 20).requires_grad_(False), solver=tx.QuasiNewtonSolver(max_evaluations=1))
    layer, x, init = layer.freeze() if contender == "frozen" else layer, normal(1, 20), normal(1, 8)
    run = functools.partial(layer.solve, x, init=init if start == "init" else None)
    case = f"Other peers and shapes: one evaluation of 8-16-20 on one point, from {start}"
    measure(case, f"{OURS}, {contender}", run, lambda result: describe(result.distance), memory=False)


def test_a_million_points(measure, benchmark):
    decoder = random_problem((4, 64, 64), nn.Tanh, 1)[1]
    x, layer = near(decoder, 1_000_000, 4)[0], tx.ManifoldProjection(decoder)
    result = measure(
        "Other peers and shapes: 4-64-64 Tanh, a million points",
        OURS,
        lambda: layer.solve(x),
        lambda r: describe(r.distance),
    )
    working = (benchmark.extra_info["peak_mb"] or 0) - sum(tensor.nbytes for tensor in result[:-1]) / 2**20
    benchmark.extra_info["quality"] += f"; {working:.0f} MB beyond the output"
    assert working < 300
