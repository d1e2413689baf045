"""The fused loss beside the same model on `nn.LSTM` and as a JAX scan, and `predict` beside `nn.LSTM`."""

from functools import partial

import pytest
import torch

from benchmarks.bottleneck_cases import THESIS, Shape
from benchmarks.bottleneck_peers import jax_step, torch_predict, torch_step
from tests.bottleneck.helpers import matmul_precision
from thesis_ext.bottleneck.noise import path_noise

LOSS = "Bottleneck loss, forward and backward"
OURS, TORCH, JAX = "thesis-ext", "nn.LSTM", "JAX scan"
USUAL = [Shape(32, 168, 14), Shape(1, 168, 14), Shape(32, 168, 14, hidden=128), Shape(32, 168, 14, hidden=256)]
UNTUNED = [
    Shape(48, 168, 14, targets=96),
    Shape(7, 999, 3, targets=2, latent=2, hidden=17, head=19),
    Shape(5000, 3, 5),
    Shape(19, 40, 300, targets=7, latent=128, hidden=77, head=513),
]
WIDE = [Shape(16, 24, 8, hidden=1024), Shape(32, 50, 8, hidden=512)]
OPTIONS = [Shape(32, 168, 14, layers=2), Shape(32, 168, 14, targets=65, likelihood="categorical")]


def time_loss(measure, case, shape, contender):
    problem = shape.build()
    step = jax_step(*problem) if contender == JAX else torch_step(*problem, ours=contender == OURS)
    measure(f"{LOSS}: {case}", contender, step, shape.check)


@pytest.mark.parametrize("contender", [OURS, TORCH, JAX])
@pytest.mark.parametrize("shape", THESIS + USUAL + UNTUNED + WIDE, ids=str)
def test_loss(measure, shape, contender):
    time_loss(measure, shape, shape, contender)


@pytest.mark.parametrize("precision", ["high", "medium"])
@pytest.mark.parametrize("shape", THESIS + WIDE, ids=str)
def test_loss_in_16_bits(measure, shape, precision):
    step = torch_step(*shape.build(), ours=True)
    check = partial(shape.check, tolerance=1e-3 if precision == "high" else 3e-2)
    with matmul_precision(precision):
        measure(f"{LOSS}: {shape}", f'{OURS}, precision "{precision}"', step, check)


@pytest.mark.parametrize("shape", THESIS + WIDE, ids=str)
def test_the_rate_of_a_large_product(measure, shape):
    """Its time over ours is our share of its rate."""
    a = torch.randn(1024, 1024)
    check = partial(torch.testing.assert_close, (a.double() @ a.double()).float(), rtol=0, atol=1e-2)
    scale = shape.operations() / (2 * 1024**3)
    measure(f"{LOSS}: {shape}", "as many operations in torch.mm", lambda: a @ a, check, scale, memory=False)


@pytest.mark.parametrize("contender", [OURS, TORCH])
@pytest.mark.parametrize("shape", OPTIONS, ids=str)
def test_loss_with_options(measure, shape, contender):
    time_loss(measure, shape, shape, contender)


@pytest.mark.parametrize("contender", [OURS, TORCH])
def test_loss_on_one_thread(measure, threads, contender):
    threads(1)
    time_loss(measure, f"{USUAL[0]}, one thread", USUAL[0], contender)


@pytest.mark.parametrize("contender", [OURS, TORCH])
@pytest.mark.parametrize(
    ("shape", "samples", "streamed"),
    [
        (Shape(1, 100, 14), 32, True),
        (Shape(1, 100, 14), 0, True),
        (Shape(1, 100, 14, hidden=256), 0, True),
        (Shape(1, 2000, 14), 32, False),
        (Shape(16, 168, 14, targets=96), 32, False),
        (Shape(500, 168, 14), 0, False),
    ],
    ids=str,
)
def test_predict(measure, shape, samples, streamed, contender):
    model, x, *_ = shape.build()
    noise = path_noise(0, 0, shape.steps, samples, shape.latent, x)
    pieces = list(zip(x.split(1, dim=1), noise.split(1), strict=True)) if streamed else [(x, noise)]

    def run():
        state = None if contender == OURS else (None, None)
        for piece, its_noise in pieces:
            if contender == OURS:
                mean, std, state = model.predict(piece, state=state, samples=samples)
            else:
                mean, std, state = torch_predict(model, piece, its_noise, state)
        return mean[:, -1], std[:, -1]

    def check(answer):
        mean, std, _ = torch_predict(model, x, noise)
        torch.testing.assert_close(answer, (mean[:, -1], std[:, -1]))

    case = f"{shape}, {samples} samples" + (", one step at a time" if streamed else "")
    measure(f"Bottleneck predictions: {case}", contender, run, check)
