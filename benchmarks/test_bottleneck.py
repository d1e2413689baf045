"""The fused loss beside the same model on `nn.LSTM` and as a JAX scan, and `predict` beside `nn.LSTM`."""

import pytest
import torch

from benchmarks.bottleneck_cases import THESIS, Shape
from benchmarks.bottleneck_peers import jax_step, torch_predict, torch_step
from thesis_ext.bottleneck.noise import path_noise

OURS, TORCH, JAX = "thesis-ext", "nn.LSTM", "JAX scan"
USUAL = [Shape(32, 168, 14), Shape(1, 168, 14), Shape(32, 168, 14, hidden=128), Shape(32, 168, 14, hidden=256)]
UNTUNED = [
    Shape(48, 168, 14, targets=96),
    Shape(7, 999, 3, targets=2, latent=2, hidden=17, head=19),
    Shape(5000, 3, 5),
    Shape(19, 40, 300, targets=7, latent=128, hidden=77, head=513),
    Shape(16, 24, 8, hidden=1024),
]


def time_loss(measure, case, shape, contender):
    problem = shape.build()
    step = jax_step(*problem) if contender == JAX else torch_step(*problem, ours=contender == OURS)
    measure(f"Bottleneck loss, forward and backward: {case}", contender, step, shape.check)


@pytest.mark.parametrize("contender", [OURS, TORCH, JAX])
@pytest.mark.parametrize("shape", THESIS + USUAL + UNTUNED, ids=str)
def test_loss(measure, shape, contender):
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
