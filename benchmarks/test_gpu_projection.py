"""The projection on a GPU against Adam in PyTorch, eager and replayed as a CUDA graph. `make gpu-check` runs these.

With `--backends=shim` they run on the CPU at toy sizes, which only rehearses the code.
"""

import copy
from dataclasses import dataclass
from functools import cache

import pytest
import torch

import thesis_ext as tx
from tests.cuda.graphs import capture
from thesis_ext.surface.network import make_decoder

THESIS = (10, 300, 700, 784)


@pytest.fixture(params=["gpu", "shim"])
def backend(request):
    if request.param == "shim" and not request.config.getoption("backends"):
        pytest.skip("only a rehearsal")
    return request.param


@dataclass(frozen=True)
class Bench:
    """Times one contender, which the test's parameter `runner` names."""

    benchmark: object
    device: torch.device

    @property
    def toy(self):
        return self.device.type == "cpu"

    def rows(self, batch):
        return 3 if self.toy else batch

    def prepare(self, function, graph, inputs):
        """The function's answer, and what to time: the function itself, or the replay of its graph."""
        answer = function()
        if not graph:
            return answer, function
        answer, replay = capture(function, self.device, inputs)
        replay()
        return answer, replay

    def time(self, function, case, *, ours, target, quality):
        """`ours` marks the contender that the others are compared with, which should be `target` times faster."""

        def finished():
            function()
            if not self.toy:
                torch.cuda.synchronize()

        contender = self.benchmark.params["runner"].replace("ours", "thesis-ext").replace("_", " ")
        self.benchmark.group = f"GPU: {case}"
        self.benchmark.extra_info.update(
            contender=contender, ours=ours, target=target, quality=quality, scale=1.0, peak_mb=None
        )
        self.benchmark.pedantic(finished, rounds=1 if self.toy else 9, warmup_rounds=0 if self.toy else 2)


@pytest.fixture
def bench(benchmark, device):
    with torch.no_grad():
        yield Bench(benchmark, device)


def strokes(count, seed):
    """Images of 28 × 28 pixels, each a pen stroke of its own width along a random cubic Bézier curve."""
    generator = torch.Generator().manual_seed(seed)
    corners = torch.tensor([[7.0, 7.0], [10.0, 24.0], [18.0, 4.0], [21.0, 21.0]])
    controls = corners + 2.5 * torch.randn(count, 4, 2, generator=generator)
    widths = 1 + torch.rand(count, 1, generator=generator) / 2
    s = torch.linspace(0, 1, 24)[:, None]
    curves = torch.cat([(1 - s) ** 3, 3 * s * (1 - s) ** 2, 3 * s**2 * (1 - s), s**3], dim=1) @ controls
    pixels = torch.cartesian_prod(torch.arange(28.0), torch.arange(28.0))
    distances = torch.cat([torch.cdist(pixels[None], part).amin(2) for part in curves.split(500)])
    return (3 * (widths - distances)).sigmoid()


@cache
def _trained(toy):
    decoder = make_decoder(THESIS, "sigmoid", sigmoid_output=True)
    with pytest.MonkeyPatch.context() as patch, torch.enable_grad():
        patch.setattr("thesis_ext._ops.cuda.runtime.device_type", "cuda")  # Trained by the CPU kernels in any case.
        layer = tx.fit_surface(decoder, strokes(1000 if toy else 12_000, 0), epochs=2 if toy else 10, progress=False)
    # Latents of unit deviation are what the peer's rate and random starts are tuned for.
    mean, deviation = layer.anchors.mean(0), layer.anchors.std(0)
    decoder[0].bias.data += decoder[0].weight.data @ mean
    decoder[0].weight.data *= deviation
    return tx.ManifoldProjection(decoder, anchors=(layer.anchors - mean) / deviation)


def adam(decoder, x, init, steps, rate):
    """The distances after Adam in PyTorch at its fastest: the fused optimiser, and no read by the host."""
    latents = init.clone().requires_grad_()
    optimizer = torch.optim.Adam([latents], lr=rate, fused=True, capturable=x.is_cuda)
    for _ in range(steps):
        with torch.enable_grad():
            (latents.grad,) = torch.autograd.grad((decoder(latents) - x).norm(dim=1).sum(), latents)
        optimizer.step()
    return (decoder(latents) - x).norm(dim=1)


def normal(*shape, device):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.parametrize("batch", [100, 1000, 10_000])
@pytest.mark.parametrize("runner", ["ours", "ours_graph", "tuned_adam_graph"])
def test_default_solver(bench, batch, runner):
    if bench.toy and batch != 1000:
        pytest.skip("one size is rehearsal enough")
    layer = copy.deepcopy(_trained(bench.toy)).requires_grad_(False).to(bench.device)
    x = strokes(bench.rows(batch), 1).to(bench.device)
    init = normal(4 * len(x), THESIS[0], device=bench.device)

    def tuned_adam():
        return adam(layer.decoder, x.repeat_interleave(4, dim=0), init, 100, 0.3).view(-1, 4).amin(1)

    peer = not runner.startswith("ours")
    distances, timed = bench.prepare(tuned_adam if peer else lambda: layer.solve(x).distance, "graph" in runner, [x])
    quality = f"distance {distances.mean():.4f}"
    if not peer:
        result = layer.solve(x)
        assert result.fused
        assert distances.mean() <= (1.1 if bench.toy else 1.005) * tuned_adam().mean()
        quality += f", {result.evaluations.float().mean():.1f} evaluations, at most {result.evaluations.max()}"
    target = 15 if peer and batch >= 1000 else None
    bench.time(timed, f"thesis decoder, batch {batch:,}", ours=runner == "ours", target=target, quality=quality)


@pytest.mark.parametrize(
    ("sizes", "targets"),
    [
        ((1, 75, 75, 75, 2), {"eager": 20, "graph": 3}),
        ((8, 128, 128, 64), {"eager": 20, "graph": 3}),
        (THESIS, {"eager": 2}),
    ],
    ids=["1-75-75-75-2", "8-128-128-64", "thesis"],
)
@pytest.mark.parametrize("runner", ["ours", "eager", "graph"])
def test_adam_solver(bench, sizes, targets, runner):
    decoder = make_decoder(sizes, "tanh", sigmoid_output=sizes == THESIS).requires_grad_(False).to(bench.device)
    rows, steps, rate = bench.rows(1000), 5 if bench.toy else 100, 0.05
    init = normal(rows, sizes[0], device=bench.device)
    x = decoder(init.flip(0)) + normal(rows, sizes[-1], device=bench.device) / 10
    layer = tx.ManifoldProjection(decoder, solver=tx.AdamSolver([(steps, rate)]))
    result = layer.solve(x, init=init)
    assert result.fused

    def function():
        return layer.solve(x, init=init).distance if runner == "ours" else adam(decoder, x, init, steps, rate)

    distances, timed = bench.prepare(function, runner == "graph", [x, init])
    assert distances.mean().item() == pytest.approx(result.distance.mean().item(), rel=5e-3)
    case, quality = f"100 Adam steps on {'-'.join(map(str, sizes))}, batch 1,000", f"distance {distances.mean():.4f}"
    bench.time(timed, case, ours=runner == "ours", target=targets.get(runner), quality=quality)
