"""The decoder that `SurfaceModel` trains."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

ACTIVATIONS = {"sigmoid": nn.Sigmoid, "tanh": nn.Tanh, "relu": nn.ReLU, "silu": nn.SiLU, "gelu": nn.GELU}


def make_decoder(sizes: Sequence[int], activation: str, sigmoid_output: bool, seed: int = 0) -> nn.Sequential:
    """An MLP through the widths `sizes`, initialised as PyTorch does, but from a generator of its own."""
    if activation not in ACTIVATIONS:
        raise ValueError(f"expected activation to be one of {', '.join(map(repr, ACTIVATIONS))}, got {activation!r}")
    generator = torch.Generator().manual_seed(seed)
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        linear = nn.Linear(inputs, outputs, device="meta")
        for name, shape in (("weight", (outputs, inputs)), ("bias", (outputs,))):
            draw = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
            setattr(linear, name, nn.Parameter((2 * draw - 1) / inputs**0.5))
        layers += [linear, ACTIVATIONS[activation]()]
    return nn.Sequential(*layers[:-1], *[nn.Sigmoid()] * sigmoid_output)
