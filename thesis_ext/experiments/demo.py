"""The demo: scikit-learn's handwritten digits (Alpaydin and Kaynak), denoised by projection."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from sklearn import datasets
from torch import Tensor

from thesis_ext._plotting import figure
from thesis_ext.io.atomic import StrPath
from thesis_ext.projection import ManifoldProjection
from thesis_ext.projection.reference import tuned_adam
from thesis_ext.surface.network import make_decoder
from thesis_ext.surface.training import fit_surface

SIZES = (6, 128, 128, 64)
_NOISE = 0.25
_TEST_ROWS = 300
_SHOWN = 12
_RATES = (0.03, 0.1, 0.3, 1.0)
# Steps and restarts, from the cheapest up.
_BUDGETS = ((25, 1), (50, 1), (25, 2), (100, 1), (50, 2), (25, 4), (50, 4), (25, 8), (100, 4), (50, 8), (100, 8))
_CLOSE_ENOUGH = 1.005


class Timing(NamedTuple):
    name: str
    seconds: float
    distance: float


def load_digits() -> tuple[Tensor, Tensor, Tensor]:
    """The training digits, and the test digits without and with noise."""
    generator = torch.Generator().manual_seed(0)
    digits = torch.tensor(datasets.load_digits().data / 16, dtype=torch.float32)
    clean, train = digits[torch.randperm(len(digits), generator=generator)].tensor_split([_TEST_ROWS])
    return train, clean, clean + _NOISE * torch.randn(clean.shape, generator=generator)


def learn(train: Tensor) -> ManifoldProjection:
    return fit_surface(make_decoder(SIZES, "silu", sigmoid_output=True), train, epochs=10).requires_grad_(False)


def compare_with_adam(layer: ManifoldProjection, x: Tensor) -> tuple[Timing, Timing]:
    """The layer, and the cheapest Adam loop that gets within 0.5% of its distance, or else the closest one.

    Adam is tuned on the very points that it is timed on, and the tuning is not charged to it.
    """
    result = layer.solve(x)
    ours = _timed(f"thesis-ext, {'fused kernels' if result.fused else 'autograd'}", lambda: layer.solve(x).distance)
    adam = partial(tuned_adam, layer.decoder, x, layer.latent_shape)
    distances: dict[tuple[int, float, int], float] = {}
    rates = list(_RATES)
    for steps, restarts in _BUDGETS:
        distances |= {(steps, rate, restarts): float(adam(steps, rate, restarts).mean()) for rate in rates}
        if min(distances.values()) <= _CLOSE_ENOUGH * ours.distance:
            break
        if steps >= 100:  # By now even a low rate has had its chance.
            rates = sorted(rates, key=lambda rate: distances[steps, rate, restarts])[:2]
    steps, rate, restarts = min(distances, key=distances.__getitem__)
    name = f"PyTorch Adam, {restarts} × {steps} steps at rate {rate:g}"
    return ours, _timed(name, lambda: adam(steps, rate, restarts))


def _timed(name: str, distances: Callable[[], Tensor]) -> Timing:
    """The best of three runs."""
    timings = []
    for _ in range(3):
        start = time.perf_counter()
        distance = float(distances().mean())
        timings.append(Timing(name, time.perf_counter() - start, distance))
    return min(timings)


def draw(layer: ManifoldProjection, clean: Tensor, noisy: Tensor, path: StrPath) -> tuple[float, float]:
    """Save a picture of the first few digits. Returns the mean distance to the clean ones, before and after."""
    projected = layer(noisy)
    with figure(path, (9.0, 2.5)) as canvas:
        rows = {"noisy": noisy, "projected": projected, "clean": clean}
        for axes, (label, digits) in zip(canvas.subplots(len(rows), _SHOWN), rows.items(), strict=True):
            for axis, digit in zip(axes, digits, strict=False):
                axis.imshow(digit.view(8, 8).numpy(), cmap="gray_r", vmin=0, vmax=1)
                axis.set(xticks=[], yticks=[], frame_on=False)
            axes[0].set_ylabel(label, rotation=0, ha="right", va="center")
    return float((noisy - clean).norm(dim=1).mean()), float((projected - clean).norm(dim=1).mean())
