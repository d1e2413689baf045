"""The projection on a GPU against Adam in PyTorch, eager and replayed as a CUDA graph. `make gpu-check` runs these.

With `--backends=shim` they run on the CPU at toy sizes, which only rehearses the code.
"""

import copy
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


@pytest.fixture
def measure_on_device(measure, benchmark, device):
    """Like `measure`, for a function that returns distances; "graph" in the contender's name replays it as one.

    `target` is the speed-up over this contender that the plain layer should reach on an H100.
    """

    def run(case, contender, function, check, inputs, target=None):
        replay = None
        with torch.no_grad():
            if "graph" in contender:
                function()
                captured, replay = capture(function, device, inputs)

            def finished():
                distances = function() if replay is None else replay() or captured
                if device.type == "cuda":
                    torch.cuda.synchronize()
                return distances

            benchmark.extra_info["target"] = target
            measure(f"GPU: {case}", contender, finished, lambda distances: check(distances.mean().item()))

    return run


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
@pytest.mark.parametrize("contender", ["thesis-ext", "thesis-ext, graph", "tuned Adam, graph"])
def test_default_solver(measure_on_device, device, batch, contender):
    toy, ours = device.type == "cpu", contender.startswith("thesis-ext")
    if toy and batch != 1000:
        pytest.skip("one size is rehearsal enough")
    layer = copy.deepcopy(_trained(toy)).requires_grad_(False).to(device)
    x = strokes(3 if toy else batch, 1).to(device)
    init = normal(4 * len(x), THESIS[0], device=device)

    def tuned_adam():
        return adam(layer.decoder, x.repeat_interleave(4, dim=0), init, 100, 0.3).view(-1, 4).amin(1)

    def check(distance):
        if not ours:
            return f"distance {distance:.4f}"
        result = layer.solve(x)
        assert result.fused
        assert distance <= (1.1 if toy else 1.005) * tuned_adam().mean()
        counts = result.evaluations
        return f"distance {distance:.4f}, {counts.float().mean():.1f} evaluations, at most {counts.max()}"

    function = (lambda: layer.solve(x).distance) if ours else tuned_adam
    target = 15 if batch >= 1000 and not ours else None
    measure_on_device(f"thesis decoder, batch {batch:,}", contender, function, check, [x], target)


@pytest.mark.parametrize(
    ("sizes", "targets"),
    [
        ((1, 75, 75, 75, 2), {"eager": 20, "graph": 3}),
        ((8, 128, 128, 64), {"eager": 20, "graph": 3}),
        (THESIS, {"eager": 2}),
    ],
    ids=["1-75-75-75-2", "8-128-128-64", "thesis"],
)
@pytest.mark.parametrize("contender", ["thesis-ext", "eager", "graph"])
def test_adam_solver(measure_on_device, device, sizes, targets, contender):
    decoder = make_decoder(sizes, "tanh", sigmoid_output=sizes == THESIS).requires_grad_(False).to(device)
    rows, steps, rate = (3, 5, 0.05) if device.type == "cpu" else (1000, 100, 0.05)
    init = normal(rows, sizes[0], device=device)
    x = decoder(init.flip(0)) + normal(rows, sizes[-1], device=device) / 10
    layer = tx.ManifoldProjection(decoder, solver=tx.AdamSolver([(steps, rate)]))
    result = layer.solve(x, init=init)
    assert result.fused

    def function():
        return layer.solve(x, init=init).distance if contender == "thesis-ext" else adam(decoder, x, init, steps, rate)

    def check(distance):
        assert distance == pytest.approx(result.distance.mean().item(), rel=5e-3)
        return f"distance {distance:.4f}"

    case = f"100 Adam steps on {'-'.join(map(str, sizes))}, batch 1,000"
    measure_on_device(case, contender, function, check, [x, init], targets.get(contender))
