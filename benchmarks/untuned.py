"""Problems on small random decoders, of sizes and kinds that the layer's heuristics were not chosen on."""

import functools

import torch
from torch import nn
from torch.nn import functional

from benchmarks.cases import Case
from tests.projection.decoders import mlp, normal

ROWS = 300


class Applied(nn.Module):
    """`function(*modules, *inputs)`."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def network(*sizes):
    """An MLP whose signal keeps its size from layer to layer, as a trained one's does."""
    decoder = mlp(*sizes, activation=nn.SiLU).requires_grad_(False)
    for layer in decoder[::2]:
        layer.weight *= 2.25
    return decoder


def case(title, decoder, dim, options=None, draw=None, dtype=torch.float32, **arguments):
    """By default, x is a point of the decoder's with 10% noise."""
    decoder, options = decoder.requires_grad_(False).eval().to(dtype), options or {}
    points = decoder(normal(ROWS, dim, dtype=dtype), *arguments.get("context", ()))
    clean = options.get("operator", lambda points: points)(points)
    x = clean + 0.1 * clean.std(0).mean() * normal(*clean.shape, seed=2, dtype=dtype) if draw is None else draw(clean)
    return Case(title, decoder, (dim,), x, options, arguments)


def plain():
    return case("7-150-90-333", network(7, 150, 90, 333), 7)


def wide_latent():
    return case("200-400-900", network(200, 400, 900), 200)


def masked():
    return case("7-150-333, half the cells hidden", network(7, 150, 333), 7, mask=normal(ROWS, 333, seed=3) > 0)


def labelled():
    decoder = Applied(lambda f, embed, t, c: f(torch.cat([t, embed(c)], 1)), network(12, 150, 333), nn.Embedding(9, 5))
    return case("7-150-333 with a label", decoder, 7, context=(torch.randint(9, (ROWS,)),))


def rates():
    return Applied(lambda f, t: f(t).exp(), network(7, 150, 333))


def exponential():
    return case("7-150-333 and exp", rates(), 7)


def counts():
    return case("7-150-333 and exp, Poisson counts", rates(), 7, {"loss": "poisson", "prior": 0.5}, torch.poisson)


def fourier():
    kept = normal(18, 10, seed=3) > 0.25

    def measure(points):
        return torch.view_as_real(torch.fft.rfft2(points.view(-1, 18, 18), norm="ortho")[:, kept])

    return case("7-150-324, some Fourier coefficients", network(7, 150, 324), 7, {"operator": measure})


def signals():
    layers = nn.ConvTranspose1d(24, 12, 4, 2, 1), nn.GELU(), nn.ConvTranspose1d(12, 3, 4, 2, 1)
    return case("1-D convolutions", nn.Sequential(nn.Linear(9, 312), nn.Unflatten(1, (24, 13)), nn.GELU(), *layers), 9)


def own_loss():
    loss = functools.partial(functional.smooth_l1_loss, reduction="none", beta=0.1)
    return case("7-150-333, a loss of your own (autograd)", network(7, 150, 333), 7, {"loss": loss})


def double():
    return case("7-150-333 in float64 (autograd)", network(7, 150, 333), 7, dtype=torch.float64)


def grouped():
    layers = nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.GELU(), nn.Conv2d(16, 3, 1)
    decoder = nn.Sequential(nn.Linear(9, 576), nn.Unflatten(1, (16, 6, 6)), nn.GELU(), *layers)
    return case("a depthwise convolution (autograd)", decoder, 9)


def attention():
    layers = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.Linear(16, 5)
    return case("attention (autograd)", nn.Sequential(nn.Linear(9, 176), nn.Unflatten(1, (11, 16)), *layers), 9)


def recurrent():
    parts = nn.GRU(5, 24, batch_first=True), nn.Linear(24, 3)
    decoder = Applied(lambda gru, head, t: head(gru(t[:, None].expand(-1, 15, -1))[0]), *parts)
    return case("a GRU (autograd)", decoder, 5)


CASES = [plain, wide_latent, masked, labelled, exponential, counts, fourier, signals]
CASES += [own_loss, double, grouped, attention, recurrent]
