"""Seeded decoders that are hard to converge on, and a float64 polish by SciPy that shows a false `CONVERGED`."""

import copy
import random
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import torch
from torch import nn

import thesis_ext as tx
from tests.projection.decoders import ACTIVATIONS, mlp, normal


def _grid(p, low, high, count):
    return torch.linspace(low, high, count, dtype=p.dtype)


def _circuit(p):
    phase = 10 ** _grid(p, 0, 5, 20) * p[:, 1:2] * p[:, 2:]
    return torch.cat([p[:, :1] + p[:, 1:2] / (1 + phase**2), -p[:, 1:2] * phase / (1 + phase**2)], dim=1)


#: Physical models, and typical parameters in SI units.
MODELS = {
    "decay": (lambda p: p[:, :1] * (-_grid(p, 0, 0.01, 50) / p[:, 1:2]).exp() + p[:, 2:], [5e3, 2e-3, 100]),
    "circuit": (_circuit, [20, 800, 4e-6]),
    "enzyme": (lambda p: p[:, :1] / (1 + p[:, 1:] / _grid(p, 1e-6, 1e-3, 15)), [250, 1e-4]),
    "Arrhenius": (lambda p: p[:, :1] * (p[:, 1:] / 8.314 * (1 / 350 - 1 / _grid(p, 300, 400, 25))).exp(), [1e-3, 5e4]),
    "cubic": (lambda p: p @ _grid(p, 0, 1e3, 30) ** torch.arange(4)[:, None], [2, 1e-2, 1e-5, 1e-8]),
    "growth": (lambda p: p[:, :1] * (p[:, 1:2] * (_grid(p, 0, 200, 400) - p[:, 2:])).sigmoid(), [1e6, 0.08, 90]),
    "two decays": (
        lambda p: sum(p[:, i : i + 1] * (-_grid(p, 0, 3600, 60) * p[:, i + 1 : i + 2]).exp() for i in (0, 2)),
        [80, 5e-3, 20, 4e-4],
    ),
}


class Trial(NamedTuple):
    decoder: Any
    x: torch.Tensor
    dim: int
    init: torch.Tensor | None = None
    bounds: Any = None

    def solve(self, wrap=lambda decoder: decoder):
        with torch.no_grad():
            return tx.ManifoldProjection(wrap(self.decoder), self.dim, bounds=self.bounds).solve(self.x, init=self.init)

    def false_convergences(self, result):
        """Of the converged rows above float32's floor, how many SciPy lowers by over 10%, and how many there are."""
        rows = result.converged & (result.distance > 1e-5 * self.x.norm(dim=1))
        with torch.device("cpu"):
            pairs = zip(result.latents[rows].cpu().double(), self.x[rows].cpu().double(), strict=True)
            return sum(self._falls(*pair) for pair in pairs), int(rows.sum())

    def _falls(self, latent, x):
        is_network = isinstance(self.decoder, nn.Module)
        decoder = copy.deepcopy(self.decoder).cpu().double().requires_grad_(False) if is_network else self.decoder
        units = np.ones(self.dim) if is_network else latent.abs().clamp(min=1e-12).numpy()

        def residuals(scaled):
            return (decoder(torch.from_numpy(np.atleast_2d(scaled) * units)) - x).numpy()

        def jacobian(scaled):
            moved = residuals(scaled + 1e-7 * np.eye(self.dim + 1, self.dim))
            return (moved[:-1] - moved[-1]).T / 1e-7

        box = (-np.inf, np.inf) if self.bounds is None else [bound.double().numpy() / units for bound in self.bounds]
        start = np.clip(latent.numpy() / units, *box)
        found = scipy.optimize.least_squares(
            lambda t: residuals(t)[0], start, jacobian, box, ftol=1e-6, gtol=None, max_nfev=100
        )
        return bool(2 * found.cost < 0.9 * (residuals(start) ** 2).sum())


def random_mlp(seed, rows):
    draw = random.Random(seed)
    dim = draw.choice([1, 2, 3, 4, 6, 8, 12, 16, 24, 32])
    hidden = [draw.choice([16, 32, 64, 128]) for _ in range(draw.randint(1, 3))]
    outputs = draw.choice([size for size in (5, 20, 50, 200, 784) if size > dim])
    decoder = mlp(dim, *hidden, outputs, activation=ACTIVATIONS[draw.choice(["relu", *ACTIVATIONS])], seed=seed)
    gain = draw.choice([1, 1, 2, 3])
    for module in decoder.requires_grad_(False)[::2]:
        module.weight *= gain
    clean = decoder(normal(rows, dim, seed=seed))
    noise = draw.choice([0.001, 0.01, 0.1, 0.5]) * clean.std(0).mean()
    return Trial(decoder, clean + noise * normal(rows, outputs, seed=seed + 1), dim)


def random_model(seed, rows):
    draw = random.Random(seed)
    model, typical = list(MODELS.values())[seed % len(MODELS)]
    typical, given = torch.tensor(typical, dtype=torch.float32), draw.choice(["init", "bounds", "init and bounds"])
    truth = typical * (normal(rows, len(typical), seed=seed) / 5).exp()
    clean = model(truth)
    x = clean + draw.choice([0.001, 0.01, 0.1]) * clean.std() * normal(*clean.shape, seed=seed + 1)
    init = truth * (normal(*truth.shape, seed=seed + 2) / 2).exp() if "init" in given else None
    bounds = (typical * draw.choice([1e-3, 0.1]), typical * draw.choice([5, 100])) if "bounds" in given else None
    return Trial(model, x, len(typical), init, bounds)
