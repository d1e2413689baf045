"""The networks of the MNIST experiment, and their training. Images are rows of 784 values in [0, 1]."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from thesis_ext._progress import progress_bar
from thesis_ext.projection import AdamSolver, ManifoldProjection
from thesis_ext.surface.network import make_decoder
from thesis_ext.surface.start import PrincipalComponents, rescale_weights
from thesis_ext.surface.training import fit_surface

DECODER_SIZES = (10, 300, 700, 784)
DAE_NOISE = 0.5
_SURFACE_PASSES = 9  # Products with the weights for one image: two in each of three evaluations, three in the update.
_BASELINE_SURPLUS = 1.25


@dataclass(frozen=True)
class Training:
    """One network's schedule. `rate` is the optimiser's peak rate."""

    epochs: int
    batch_size: int
    rate: float


def make_classifier(seed: int = 0) -> nn.Sequential:
    return make_decoder((784, 200, 200, 10), "relu", False, seed)


def make_surface(solver: AdamSolver | None, weights: dict[str, Tensor]) -> ManifoldProjection:
    """The layer whose state dict is `weights`."""
    layer = ManifoldProjection(
        make_decoder(DECODER_SIZES, "sigmoid", True), solver=solver, anchors=weights.get("anchors")
    )
    layer.load_state_dict(weights)
    return layer


def make_autoencoder(depth: int, seed: int = 0) -> nn.Sequential:
    """The surface's decoder, behind an encoder of `depth` Linear layers that narrow from 700 units to 300 and 10."""
    widths = np.linspace(700, 300, depth - 1).round().astype(int).tolist()
    encoder = make_decoder((784, *widths, DECODER_SIZES[0]), "sigmoid", False, seed + 1)
    return nn.Sequential(encoder, make_decoder(DECODER_SIZES, "sigmoid", True, seed))


def matching_epochs(surface_epochs: int, depth: int) -> int:
    """The epochs in which an autoencoder does a quarter more multiplications than the surface's training.

    Unlike a time limit, a count of multiplications keeps a run repeatable.
    """
    model = make_autoencoder(depth)
    whole, decoder = (sum(weight.numel() for weight in part.parameters()) for part in (model, model[1]))
    return math.ceil(_BASELINE_SURPLUS * surface_epochs * _SURFACE_PASSES * decoder / (3 * whole))


def timed(train: Callable[[], nn.Module]) -> dict[str, Any]:
    """The trained weights, with the seconds they took by the clock and on all CPU threads together."""
    wall, cpu = time.perf_counter(), time.process_time()
    weights = {name: tensor.cpu() for name, tensor in train().state_dict().items()}
    return {"weights": weights, "seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}


def train_classifier(images: Tensor, labels: Tensor, training: Training, seed: int) -> nn.Module:
    """Plain SGD on the cross-entropy."""
    model = make_classifier(seed).to(images.device)
    optimiser = torch.optim.SGD(model.parameters(), training.rate)
    for rows in _batches("Training the classifier", len(images), training):
        optimiser.zero_grad()
        functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimiser.step()
    return model


def train_surface(images: Tensor, training: Training, solver: AdamSolver | None, seed: int) -> nn.Module:
    decoder = make_decoder(DECODER_SIZES, "sigmoid", True, seed).to(images.device)
    options: dict[str, Any] = {"batch_size": training.batch_size, "learning_rate": training.rate, "seed": seed}
    return fit_surface(decoder, images, training.epochs, solver=solver, **options)


def train_autoencoder(images: Tensor, depth: int, noise: float, training: Training, seed: int) -> nn.Module:
    """Minimise ‖x − f(x + noise)‖, with the surface's initialisation, its rate for each layer, and one cycle."""
    model = make_autoencoder(depth, seed).to(images.device)
    sample = images[torch.randperm(len(images))[:4096]]
    with torch.no_grad():
        factors = rescale_weights(model, with_noise(sample, noise), PrincipalComponents(sample, DECODER_SIZES[0]))
    optimiser = torch.optim.Adam([{"params": [part]} for part in model.parameters()], betas=(0.9, 0.99), fused=True)
    peaks = [training.rate * factors.get(part, 1.0) for part in model.parameters()]
    steps = training.epochs * math.ceil(len(images) / training.batch_size)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimiser, peaks, steps, pct_start=0.15, cycle_momentum=False)
    for rows in _batches("Training the autoencoder", len(images), training):
        optimiser.zero_grad()
        clean = images[rows]
        (model(with_noise(clean, noise)) - clean).norm(dim=1).mean().backward()
        optimiser.step()
        rates.step()
    return model


def with_noise(images: Tensor, deviation: float) -> Tensor:
    """Gaussian noise on every pixel, not clipped."""
    return images + deviation * torch.randn_like(images) if deviation else images


def _batches(description: str, count: int, training: Training) -> Iterable[Tensor]:
    with progress_bar(description, training.epochs) as advance:
        for _ in range(training.epochs):
            yield from torch.randperm(count).split(training.batch_size)
            advance()
