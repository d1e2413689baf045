"""Small decoders with known answers, and a way to run any of them on either path."""

import itertools

import torch
from torch import nn

ACTIVATIONS = {
    "relu": nn.ReLU,
    "leaky_relu": lambda: nn.LeakyReLU(0.2),
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "gelu_tanh": lambda: nn.GELU("tanh"),
    "elu": lambda: nn.ELU(0.7),
    "softplus": lambda: nn.Softplus(2.0),
}


class Formula(nn.Module):
    """A decoder given by a function of the latent's coordinates, which returns the output's coordinates."""

    def __init__(self, formula):
        super().__init__()
        self.formula = formula

    def forward(self, t):
        return torch.stack(self.formula(*t.unbind(1)), dim=1)


class Unfused(nn.Module):
    """The same function, in a form that the layer evaluates through autograd."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, t):
        return self.inner(t).clamp(min=-torch.inf)


def linear(*rows):
    layer = nn.Linear(len(rows[0]), len(rows))
    layer.load_state_dict({"weight": torch.tensor(rows), "bias": torch.zeros(len(rows))})
    return layer


def mlp(*sizes, activation=nn.Tanh, seed=0):
    with torch.random.fork_rng([]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        layers = [module for pair in itertools.pairwise(sizes) for module in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1]).to(torch.get_default_device())


def convolutional(seed=0):
    """From (3, 1, 1) to (2, 8, 8)."""
    with torch.random.fork_rng([]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        decoder = nn.Sequential(
            nn.ConvTranspose2d(3, 6, 4), nn.BatchNorm2d(6), nn.SiLU(), nn.ConvTranspose2d(6, 2, 4, 2, 1), nn.Tanh()
        )
    return decoder.to(torch.get_default_device())


def normal(*shape, seed=1, dtype=torch.float32):
    draw = torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=dtype, device="cpu")
    return draw.to(torch.get_default_device())


def near(decoder, rows, *latent_shape, noise=0.05, seed=1):
    """Points close to the decoder's manifold, and the latents that they came from."""
    dtype = next(decoder.parameters()).dtype
    latents = normal(rows, *latent_shape, seed=seed, dtype=dtype)
    with torch.no_grad():
        points = decoder(latents)
    return points + noise * normal(*points.shape, seed=seed + 1, dtype=dtype), latents
