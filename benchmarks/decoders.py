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


class Residual(nn.Module):
    """A block as in a transformer's MLP."""

    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, h):
        return h + self.body(h)


def residual_decoder():
    return nn.Sequential(nn.Linear(16, 192), Residual(192), Residual(192), nn.Linear(192, 784), nn.Sigmoid())


class Rescaled(nn.Module):
    """A decoder's output, standardised pixel by pixel."""

    def __init__(self, decoder, images):
        super().__init__()
        self.decoder = decoder
        self.register_buffer("scale", 1 / (images.std(0) + 0.2))
        self.register_buffer("shift", -images.mean(0) * self.scale)

    def forward(self, t):
        return self.decoder(t) * self.scale + self.shift


class Siren(nn.Module):
    """An image as a field of sines, whose layers a latent shifts (Dupont et al., 2022)."""

    FREQUENCY = 10

    def __init__(self):
        super().__init__()
        self.layers, self.shifts, self.out = mlp(2, 64, 64, 64)[::2], nn.Linear(16, 3 * 64), nn.Linear(64, 1)
        for layer in self.layers[1:]:
            nn.init.uniform_(layer.weight, -(bound := (6 / 64) ** 0.5 / self.FREQUENCY), bound)
        self.shifts.weight.data /= self.FREQUENCY
        self.register_buffer("grid", torch.cartesian_prod(*[torch.linspace(-1, 1, 28)] * 2))

    def forward(self, t, pixels=slice(None)):
        h = self.grid[pixels]
        for layer, shift in zip(self.layers, self.shifts(t)[:, None].chunk(3, dim=2), strict=True):
            h = torch.sin(self.FREQUENCY * (layer(h) + shift))
        return self.out(h)[..., 0]


def upsampling_decoder():
    def block(inputs, outputs):
        return (
            nn.Upsample(scale_factor=2),
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.GroupNorm(4, outputs),
            nn.SiLU(),
        )

    stem = nn.Linear(12, 32 * 49), nn.Unflatten(1, (32, 7, 7)), nn.SiLU()
    return nn.Sequential(
        *stem, *block(32, 32), *block(32, 16), nn.Conv2d(16, 1, 3, padding=1), nn.Flatten(), nn.Sigmoid()
    )


def enlarged(images):
    """To 6,000 pixels."""
    return functional.interpolate(images.view(-1, 1, 28, 28), (75, 80), mode="bilinear").flatten(1)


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


def _sample(encoder, images):
    """A VAE's latents, and their divergence from N(0, I)."""
    mean, log_variance = encoder(images).chunk(2, dim=1)
    kl = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
    return mean + torch.randn_like(mean) * (log_variance / 2).exp(), kl


def _train_as_vae(decoder, logits, encoder, images, epochs):
    def loss(rows):
        latents, kl = _sample(encoder, images[rows])
        return functional.binary_cross_entropy_with_logits(logits(latents, rows), images[rows], reduction="sum") + kl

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


def train_wide(decoder, images, labels):
    encoder = mlp(784, 200, 24, activation=nn.ReLU)

    def loss(rows):
        latents, kl = _sample(encoder, images[rows])
        return 0.7 * (decoder(latents) - enlarged(images[rows])).square().sum() + kl

    _minimise(loss, [encoder, decoder], len(images), epochs=2)


def train_siren(decoder, images, labels):
    encoder = mlp(784, 200, 32, activation=nn.ReLU)

    def loss(rows):
        (latents, kl), pixels = _sample(encoder, images[rows]), torch.randperm(784)[:112]
        return 70 * (decoder(latents, pixels) - images[rows][:, pixels]).square().sum() + kl

    _minimise(loss, [encoder, decoder], len(images), epochs=2, batch=32)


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
    "residual": (residual_decoder, lambda decoder, images, _: train_as_vae(decoder, images, 16, epochs=4)),
    "upsampling": (upsampling_decoder, lambda decoder, images, _: train_as_vae(decoder, images[:20_000], 12, epochs=1)),
    "wide": (lambda: mlp(12, 96, 96, 6000, activation=nn.SiLU), train_wide),
    "siren": (Siren, train_siren),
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
