"""Decoders trained on MNIST for the benchmarks. Their weights are kept in pytest's cache between runs."""

import torch
from torch import nn
from torch.nn import functional

import thesis_ext as tx
from tests.projection.decoders import mlp


def thesis_decoder():
    return mlp(10, 300, 700, 784, activation=nn.Sigmoid).append(nn.Sigmoid())


def vae_decoder():
    return mlp(20, 400, 784, activation=nn.ReLU).append(nn.Sigmoid())


def dcgan_decoder():
    def block(inputs, outputs, *geometry):
        return nn.ConvTranspose2d(inputs, outputs, *geometry, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    return nn.Sequential(
        nn.Unflatten(1, (16, 1, 1)),
        *block(16, 64, 7),
        *block(64, 32, 4, 2, 1),
        nn.ConvTranspose2d(32, 1, 4, 2, 1),
        nn.Flatten(),
        nn.Sigmoid(),
    )


class Conditional(nn.Module):
    """A VAE's decoder that is told the digit."""

    def __init__(self):
        super().__init__()
        self.body = mlp(30, 400, 784, activation=nn.ReLU)

    def logits(self, t, label):
        return self.body(torch.cat([t, functional.one_hot(label, 10).to(t)], dim=1))

    def forward(self, t, label):
        return self.logits(t, label).sigmoid()


class DeepSdf(nn.Module):
    """The signed distance from a digit's outline, at query points of shape (batch, points, 2)."""

    def __init__(self):
        super().__init__()
        self.body = mlp(18, 96, 96, 96, 1, activation=nn.ReLU)

    def forward(self, t, points):
        return self.body(torch.cat([t[:, None].expand(-1, points.shape[1], -1), 3 * points], dim=2))[..., 0]


def signed_distances(images):
    """(images, 1, 28, 28), in units of half the image's width."""
    from scipy.ndimage import distance_transform_edt as distance  # The GPU's benchmarks do without SciPy.

    fields = [torch.tensor(distance(~inside) - distance(inside)) for inside in (images.view(-1, 28, 28) > 0.5).numpy()]
    return torch.stack(fields).float()[:, None] / 14


def sample_field(fields, count):
    """Each shape's own random query points, and its signed distances there."""
    points = 1.6 * torch.rand(len(fields), count, 2) - 0.8
    return points, functional.grid_sample(fields, points[:, None], align_corners=False)[:, 0, 0]


def spatial_decoder():
    """From a 4 × 8 × 8 latent to a 32 × 32 image, as in a latent diffusion model's autoencoder."""
    blocks = [(nn.Conv2d(width, 32, 3, padding=1), nn.SiLU(), nn.Upsample(scale_factor=2)) for width in (4, 32)]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Conv2d(32, 1, 3, padding=1), nn.Sigmoid())


def padded(images):
    return functional.pad(images.view(-1, 1, 28, 28), (2, 2, 2, 2))


def _minimise(loss, modules, rows, epochs, rate=1e-3, batch=128):
    optimizer = torch.optim.Adam(nn.ModuleList(modules).parameters(), rate, fused=True)
    for _ in range(epochs):
        for chosen in torch.randperm(rows).split(batch):
            optimizer.zero_grad()
            loss(chosen).backward()
            optimizer.step()


def _train_as_vae(decoder, logits, encoder, images, epochs):
    def loss(rows):
        mean, log_variance = encoder(images[rows]).chunk(2, dim=1)
        found = logits(mean + torch.randn_like(mean) * (log_variance / 2).exp(), rows)
        kl = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return functional.binary_cross_entropy_with_logits(found, images[rows], reduction="sum") + kl

    _minimise(loss, [encoder.to(images.device), decoder], len(images), epochs)


def train_as_surface(decoder, images, labels):
    return tx.fit_surface(decoder, images, progress=False).anchors


def train_as_vae(decoder, images, dim, epochs):
    _train_as_vae(decoder, lambda t, _: decoder[:-1](t), mlp(784, 400, 2 * dim, activation=nn.ReLU), images, epochs)


def train_conditional(decoder, images, labels):
    encoder = mlp(784, 400, 40, activation=nn.ReLU)
    _train_as_vae(decoder, lambda t, rows: decoder.logits(t, labels[rows]), encoder, images, epochs=6)


def train_spatial(decoder, images, labels):
    encoder = nn.Sequential(nn.Conv2d(1, 16, 4, 2, 1), nn.SiLU(), nn.Conv2d(16, 8, 4, 2, 1))
    _train_as_vae(decoder, lambda t, _: decoder[:-1](t), encoder, padded(images[:40_000]), epochs=1)


def train_deep_sdf(decoder, images, labels):
    fields, codes = signed_distances(images[:2000]), nn.Embedding(2000, 16)
    nn.init.normal_(codes.weight, std=0.05)

    def loss(rows):
        points, distances = sample_field(fields[rows], 128)
        return (decoder(codes(rows), points) - distances).abs().mean() + 1e-4 * codes(rows).square().sum(1).mean()

    _minimise(loss, [decoder, codes], len(fields), epochs=40, rate=3e-3, batch=32)


RECIPES = {
    "thesis": (thesis_decoder, train_as_surface),
    "vae": (vae_decoder, lambda decoder, images, _: train_as_vae(decoder, images, 20, epochs=8)),
    "dcgan": (dcgan_decoder, lambda decoder, images, _: train_as_vae(decoder, images[:30_000], 16, epochs=1)),
    "conditional": (Conditional, train_conditional),
    "spatial": (spatial_decoder, train_spatial),
    "sdf": (DeepSdf, train_deep_sdf),
}


def trained(name, images, labels, folder):
    """The decoder, frozen and in eval mode, and its training codes if it has any."""
    build, train = RECIPES[name]
    torch.manual_seed(0)
    decoder, path = build(), folder / f"{name}.pt"
    if not path.exists():
        with torch.enable_grad():
            codes = train(decoder, images, labels)
        torch.save((decoder.state_dict(), codes), path)
    weights, codes = torch.load(path)
    decoder.load_state_dict(weights)
    return decoder.eval().requires_grad_(False), codes
