"""Fitting a surface to a table by maximum likelihood, together with the noise round it.

Latents are N(0, I), and no row has one of its own, so the surface has no cheap way to bend through an odd row. The
integral over the latent is a Gaussian sum: along each axis a learnt share of the variance is sampled, which places a
patch, and the rest is integrated exactly on the patch's tangent plane. Curved axes are sampled; flat ones are not.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from thesis_ext._checks import whole_number
from thesis_ext._distributed import World
from thesis_ext.surface.descent import Batching, check_learning_rate, descend
from thesis_ext.surface.mixture import Mixture
from thesis_ext.surface.scaling import ScaledRows

_TRAINING_PATCHES, _PATCHES = 32, 256
_BATCH, _ROWS_PER_BATCH_ROW = 128, 25
_RATE = 0.015
_DECAY = 80  # AdamW's, times the number of rows: a prior counts for less as the data grow.
_STEPS_PER_ROOT_CELL, _FEWEST_STEPS, _MOST_STEPS = 4, 100, 5000
_SAMPLED_AXES = 3
# The least deviation of a cell, in scaled units. Without one, a value that repeats would have an infinite density.
_LEAST_NOISE, _TIED_NOISE, _INDICATOR_NOISE = 0.01, 0.5, 0.2
_FIRST_NOISE = 0.1  # A floor that sinks to 0 during training, lest exact columns claim all the patches at the start.


class Normals:
    """Quasi-random draws from N(0, I), which cover it more evenly than random ones."""

    def __init__(self, dim: int, seed: int) -> None:
        self.engine = torch.quasirandom.SobolEngine(dim, scramble=True, seed=seed)

    def draw(self, count: int) -> Tensor:
        return torch.special.ndtri(self.engine.draw(count, dtype=torch.float32).clamp(1e-4, 1 - 1e-4))


class NoisySurface(nn.Module):
    """A decoder, a head on its last hidden layer for each cell's deviation, and the patches' widths."""

    def __init__(self, decoder: nn.Sequential) -> None:
        super().__init__()
        first, *_ = linears = [layer for layer in decoder if isinstance(layer, nn.Linear)]
        self.body, self.head, dim = decoder[:-1], linears[-1], first.in_features
        with torch.no_grad():  # PyTorch's weights leave the hidden units nearly linear over N(0, I).
            for layer in linears[:-1]:
                layer.weight *= 2
        self.noise_weight = nn.Parameter(torch.zeros_like(self.head.weight))
        self.noise_bias = nn.Parameter(torch.full_like(self.head.bias, math.log(0.5)))
        self.widths = nn.Parameter(torch.where(torch.arange(dim, device="cpu") < _SAMPLED_AXES, -1.0, 1.0).float())

    def forward(self, normals: Tensor, sides: Tensor, least_noise: Tensor) -> Mixture:
        """A patch for each draw. Its tangents are secants, to the side of each axis that `sides` gives as ±1."""
        angles = self.widths.sigmoid() * math.pi / 2
        anchors = (normals * angles.cos())[:, None]
        hidden = self.body(torch.cat([anchors, anchors + sides[..., None] * angles.sin().diag()], 1))
        points = self.head(hidden)
        noise = nn.functional.linear(hidden[:, 0], self.noise_weight, self.noise_bias).exp()
        return Mixture(points[:, 0], points[:, 1:] - points[:, :1], least_noise + noise)


def fit_mixture(
    decoder: nn.Sequential,
    rows: ScaledRows,
    epochs: int | None,
    batch_size: int | None,
    learning_rate: float | None,
    seed: int,
    world: World,
    progress: bool,
) -> Mixture:
    """Train an untrained `decoder` in place, and return the distribution of the rows round it, on the CPU."""
    check_learning_rate(learning_rate)
    if epochs is None:
        steps = math.ceil(_STEPS_PER_ROOT_CELL * math.sqrt(len(rows) * rows.scaling.columns))
        # With more steps than rows, a short, wide table would be learnt by heart.
        steps = max(_FEWEST_STEPS, min(steps, len(rows), _MOST_STEPS))
    else:
        steps = Batching.make([len(rows)], epochs, batch_size).steps
    batch = min(max(len(rows) // _ROWS_PER_BATCH_ROW, _BATCH), 2 * _BATCH) if batch_size is None else batch_size
    batch = min(len(rows), max(world.size, whole_number("batch_size", batch, 1, 2**31)))
    device = next(decoder.parameters()).device
    surface, least_noise = NoisySurface(decoder).to(device), _least_noise(rows).to(device)
    dim, rng = len(surface.widths), np.random.default_rng(seed)
    normals = Normals(dim, seed)

    def patches(count: int, floor: float = 0.0) -> Mixture:
        sides = torch.from_numpy(rng.choice(np.array([-1, 1], np.float32), (count, dim)))
        return surface(normals.draw(count).to(device), sides.to(device), least_noise.clamp(min=floor))

    def losses() -> Iterator[Tensor]:
        for step in range(steps):
            chosen = rng.choice(len(rows), batch, replace=False)
            x = torch.from_numpy(rows[chosen[world.shard]]).to(device)
            mixture = patches(_TRAINING_PATCHES, _FIRST_NOISE * (1 - step / steps))
            yield -mixture.posterior(x).log_densities.logsumexp(0).mean()

    rate, parameters = learning_rate or _RATE, list(surface.parameters())
    groups = [
        {"params": [each for each in parameters if each.ndim > 1], "lr": rate, "weight_decay": _DECAY / len(rows)},
        {"params": [each for each in parameters if each.ndim == 1], "lr": rate},
    ]
    with torch.enable_grad():
        descend(groups, losses(), steps, world, progress)
    with torch.no_grad():
        return Mixture(*(part.cpu().clone() for part in vars(patches(_PATCHES)).values()))


def _least_noise(rows: ScaledRows) -> Tensor:
    """More for a column in which two rows are likely to have the same value."""
    sample, least = (
        rows[:: len(rows) // 2000 + 1],
        np.full(len(rows.scaling.cell_columns), _INDICATOR_NOISE, np.float32),
    )
    for column, cells in enumerate(sample[:, : rows.scaling.width].T):
        counts = np.unique(cells[~np.isnan(cells)], return_counts=True)[1]
        tied = (counts * (counts - 1)).sum() / max(1, counts.sum()) ** 2
        least[column] = max(_LEAST_NOISE, _TIED_NOISE * math.sqrt(tied))
    return torch.from_numpy(least)
