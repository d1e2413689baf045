"""Small problems for the projection's ops, with their float64 references."""

import math
from itertools import cycle, pairwise

import torch

from thesis_ext._ops import solve as solve_ops
from thesis_ext._ops.mlp import Activation, Dense, pack_mlp
from thesis_ext._ops.solve import Method, Solution
from thesis_ext.projection.reference import decode_reference
from thesis_ext.projection.solvers import AdamSolver

SMOOTH = (Activation.TANH, Activation.SILU, Activation.SIGMOID, Activation.GELU)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Problem:
    """An MLP, targets near its manifold with a few cells hidden, and starts near the answers."""

    def __init__(self, sizes, rows, device, activations=SMOOTH, last=Activation.SIGMOID):
        kinds = [*(kind for kind, _ in zip(cycle(activations), sizes[2:])), last]
        self.layers = [
            Dense(1.5 * normal(m, n, seed=i) / n**0.5, normal(m, seed=i + 99) / 4, kind, 0.7)
            for i, ((n, m), kind) in enumerate(zip(pairwise(sizes), kinds, strict=True))
        ]
        self.device, self.dim = device, sizes[0]
        self.mlp = pack_mlp([Dense(w.to(device), b.to(device), *rest) for w, b, *rest in self.layers])
        latents = normal(rows, sizes[0], seed=7) / 2
        self.starts = latents + normal(rows, sizes[0], seed=8) / 8
        self.targets = self.decode(latents).float() + normal(rows, sizes[-1], seed=9) / 20
        self.targets[::2, 1::3] = math.nan

    def decode(self, latents):
        return decode_reference([Dense(w.double(), b.double(), *rest) for w, b, *rest in self.layers], latents.double())

    def values(self, latents, prior=0.0):
        residual = (self.decode(latents) - self.targets).masked_fill(self.targets.isnan(), 0)
        return (residual.square().sum(1) + prior * latents.square().sum(1)) / 2

    def box(self, bounds):
        return bounds and torch.tensor(bounds)[:, None].repeat(1, self.dim).to(self.device)

    def adam(self, stages, prior=0.0, bounds=None):
        schedule = AdamSolver(stages).schedule().float().to(self.device)
        return Method("adam", schedule, len(schedule) + 1, 0.0, prior, self.box(bounds))

    def quasi_newton(self, budget=100, prior=0.0, bounds=None, dense=True):
        metric = torch.eye(self.dim) + 0.1 / self.dim if dense else torch.tensor(1.0)
        return Method("quasi_newton", metric.to(self.device), budget, 1e-6, prior, self.box(bounds))

    def solve(self, method, rows=slice(None)):
        targets, starts = self.targets[rows].to(self.device), self.starts[rows, None].to(self.device)
        return Solution(*(tensor[:, 0].cpu() for tensor in solve_ops.solve(*self.mlp, *method, None, targets, starts)))
