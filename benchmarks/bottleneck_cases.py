"""Shapes of the bottleneck's benchmarks, and the check of their answers."""

import copy
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

import thesis_ext as tx
from benchmarks.bottleneck_peers import torch_step


class Shape(NamedTuple):
    batch: int
    steps: int
    inputs: int
    targets: int = 1
    latent: int = 10
    hidden: int = 50
    head: int = 100
    layers: int = 1
    likelihood: str = "gaussian"

    def __str__(self):
        changed = [
            f"{name} {getattr(self, name)}"
            for name, usual in self._field_defaults.items()
            if getattr(self, name) != usual
        ]
        return ", ".join([f"{self.batch} × {self.steps} × {self.inputs}", *changed])

    def build(self, device="cpu"):
        """A model, x, y and noise."""
        torch.manual_seed(0)
        model = tx.CausalIB(*self[2:7], num_layers=self.layers, likelihood=self.likelihood)
        x, y, noise = (torch.randn(self.batch, self.steps, width) for width in self[2:5])
        y = y.argmax(-1) if self.likelihood == "categorical" else y
        return model.to(device), x.to(device), y.to(device), noise.to(device)

    def operations(self):
        """The floating-point operations in the matrix products of a forward and backward pass."""
        weights = {name: weight.numel() for name, weight in self.build()[0].named_parameters() if weight.dim() == 2}
        return 2 * self.batch * self.steps * (3 * sum(weights.values()) - weights["encoder.lstm.weight_ih_l0"])

    def check(self, answer, tolerance=5e-3):
        """Compares a loss and its gradients with those in float64."""
        errors = [
            np.abs(np.asarray(got.cpu() if torch.is_tensor(got) else got) - exact).max() / np.abs(exact).max()
            for got, exact in zip(answer, _exact(self), strict=True)
        ]
        # A ReLU within rounding of its kink switches in float32, which moves a gradient by one step's share.
        assert np.max(errors) < tolerance
        return f"error {max(errors):.0e}"


@cache
def _exact(shape):
    model, *data = shape.build()
    step = torch_step(
        copy.deepcopy(model).double(),
        *(tensor.double() if tensor.is_floating_point() else tensor for tensor in data),
        ours=False,
    )
    return [tensor.numpy() for tensor in step()]


THESIS = [Shape(500, 168, 14), Shape(200, 30, 1), Shape(200, 60, 1)]
