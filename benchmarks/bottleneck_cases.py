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
        model = tx.CausalIB(*self[2:]).to(device)
        return model, *(torch.randn(self.batch, self.steps, width).to(device) for width in self[2:5])

    def check(self, answer):
        """Compares a loss and its gradients with those in float64."""
        errors = [
            np.abs(np.asarray(got.cpu() if torch.is_tensor(got) else got) - exact).max() / np.abs(exact).max()
            for got, exact in zip(answer, _exact(self), strict=True)
        ]
        # A ReLU within rounding of its kink switches in float32, which moves a gradient by one step's share.
        assert np.max(errors) < 5e-3
        return f"error {max(errors):.0e}"


@cache
def _exact(shape):
    model, *data = shape.build()
    step = torch_step(copy.deepcopy(model).double(), *(tensor.double() for tensor in data), ours=False)
    return [tensor.numpy() for tensor in step()]


THESIS = [Shape(500, 168, 14), Shape(200, 30, 1), Shape(200, 60, 1)]
