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


def train_as_surface(decoder, images):
    return tx.fit_surface(decoder, images, progress=False).anchors


def train_as_vae(decoder, images, dim, epochs):
    encoder = mlp(784, 400, 2 * dim, activation=nn.ReLU)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 1e-3, fused=True)
    for _ in range(epochs):
        for rows in torch.randperm(len(images)).split(128):
            mean, log_variance = encoder(images[rows]).chunk(2, dim=1)
            logits = decoder[:-1](mean + torch.randn_like(mean) * (log_variance / 2).exp())
            kl = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
            optimizer.zero_grad()
            (functional.binary_cross_entropy_with_logits(logits, images[rows], reduction="sum") + kl).backward()
            optimizer.step()


RECIPES = {
    "thesis": (thesis_decoder, train_as_surface),
    "vae": (vae_decoder, lambda decoder, images: train_as_vae(decoder, images, 20, epochs=8)),
    "dcgan": (dcgan_decoder, lambda decoder, images: train_as_vae(decoder, images[:30_000], 16, epochs=1)),
}


def trained(name, images, folder):
    """The decoder, frozen and in eval mode, and its training codes if it has any."""
    build, train = RECIPES[name]
    torch.manual_seed(0)
    decoder, path = build(), folder / f"{name}.pt"
    if not path.exists():
        codes = train(decoder, images)
        torch.save((decoder.state_dict(), codes), path)
    weights, codes = torch.load(path)
    decoder.load_state_dict(weights)
    return decoder.eval().requires_grad_(False), codes
