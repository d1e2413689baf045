"""The data and the trained networks that the examples share. The networks are plain PyTorch.

The handwritten digits are E. Alpaydin and C. Kaynak's, from the UCI repository, as scikit-learn ships them.
"""

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch
from scipy.ndimage import distance_transform_edt
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

LATENT = 8
NOISE = 0.15  # The deviation of a pixel about the decoder's output, under the VAE's likelihood.
SIDE = 32  # Of a signed distance field.


class Digits(NamedTuple):
    images: torch.Tensor  # (rows, 64), within [0, 1]
    labels: torch.Tensor


def digits():
    """1,497 digits to train on, and 300 that no network sees."""
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    images, labels = torch.tensor(images / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]
    return Digits(images[300:], labels[300:]), Digits(images[:300], labels[:300])


def rmse(found, truth):
    return (found.detach() - truth).square().mean().sqrt()


def minimise(loss, parameters, rows, steps, rate=0.01, batch=128):
    """Adam on `loss(indices)`, for random batches of the rows, at a rate that falls to zero."""
    optimizer = torch.optim.Adam(parameters, rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(torch.randint(rows, (batch,))).backward()
        optimizer.step()
        schedule.step()


def mlp(*sizes):
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.SiLU())]
    return nn.Sequential(*layers[:-1])


class Vae(nn.Module):
    """With `classes`, a conditional VAE: both halves are told the label."""

    def __init__(self, classes=0):
        super().__init__()
        self.classes = classes
        self.encoder = mlp(64 + classes, 128, 2 * LATENT)
        self.decoder = mlp(LATENT + classes, 128, 128, 64).append(nn.Sigmoid())

    def encode(self, x, label=None):
        """The latent's mean and log-variance."""
        return self.encoder(self.with_label(x, label)).chunk(2, dim=1)

    def decode(self, t, label=None):
        return self.decoder(self.with_label(t, label))

    def with_label(self, rows, label):
        return torch.cat([rows, functional.one_hot(label, self.classes).to(rows)], dim=1) if self.classes else rows

    def loss(self, x, label):
        mean, log_variance = self.encode(x, label)
        t = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        kl = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return (self.decode(t, label) - x).square().sum() / (2 * NOISE**2) + kl


@cache
@torch.random.fork_rng(devices=[])
def trained_vae(classes=0):
    torch.manual_seed(0)
    vae, (images, labels) = Vae(classes), digits()[0]
    minimise(lambda rows: vae.loss(images[rows], labels[rows]), vae.parameters(), len(images), steps=800)
    return vae.requires_grad_(False)


class DeepSdf(nn.Module):
    """A shape's signed distance at query points (batch, points, 2), from its latent (Park et al., 2019)."""

    def __init__(self):
        super().__init__()
        self.body = mlp(LATENT + 2, 64, 64, 64, 1)

    def forward(self, t, points):
        return self.body(torch.cat([t[:, None].expand(-1, points.shape[1], -1), 4 * points], dim=2))[..., 0]


def signed_distances(images):
    """(rows, SIDE, SIDE): the distance from each digit's outline, negative inside, on the square [−1, 1]²."""
    ink = functional.interpolate(images.view(-1, 1, 8, 8), SIDE, mode="bicubic")[:, 0] > 0.45
    fields = [torch.tensor(distance_transform_edt(~each) - distance_transform_edt(each)) for each in ink.numpy()]
    return torch.stack(fields).float() * 2 / SIDE


def sample_fields(fields, count):
    """Random query points for each shape, and its signed distances there."""
    points = 2 * torch.rand(len(fields), count, 2) - 1
    return points, functional.grid_sample(fields[:, None], points[:, None], align_corners=True)[:, 0, 0]


@cache
@torch.random.fork_rng(devices=[])
def trained_deepsdf():
    """The network, and the latents that were learnt with it: one for each training shape."""
    torch.manual_seed(0)
    fields = signed_distances(digits()[0].images[:400])
    network, latents = DeepSdf(), nn.Parameter(0.1 * torch.randn(len(fields), LATENT))

    def loss(rows):
        points, distances = sample_fields(fields[rows], 32)
        return (network(latents[rows], points) - distances).square().mean() + 1e-4 * latents[rows].square().mean()

    minimise(loss, [*network.parameters(), latents], len(fields), steps=1200, rate=0.02, batch=48)
    return network.requires_grad_(False), latents.detach()
