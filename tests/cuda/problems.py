"""Small problems for the projection's ops, with their float64 references."""

import math
from itertools import cycle, pairwise
from typing import NamedTuple

import torch

from thesis_ext._ops import decode as kernels
from thesis_ext._ops.decode import Observations, Prior
from thesis_ext._ops.descent import Descent, Method
from thesis_ext._ops.program import Activation, Dense, chain, pack
from thesis_ext.projection.interpreter import converted, interpret
from thesis_ext.projection.losses import L2
from thesis_ext.projection.solvers import AdamSolver

SMOOTH = (Activation.TANH, Activation.SILU, Activation.SIGMOID, Activation.GELU)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Solver(NamedTuple):
    method: Method
    prior: Prior


class Solution(NamedTuple):
    latents: torch.Tensor
    values: torch.Tensor
    evaluations: torch.Tensor
    statuses: torch.Tensor


class Problem:
    """An MLP, targets near its manifold with a few cells hidden, and starts near the answers."""

    def __init__(self, sizes, rows, device, activations=SMOOTH, last=Activation.SIGMOID, diagonal=()):
        kinds = [*(kind for kind, _ in zip(cycle(activations), sizes[2:])), last]
        self.layers = [
            Dense(1.5 * normal(m, n, seed=i) / n**0.5, normal(m, seed=i + 99) / 4, kind, 0.7)
            for i, ((n, m), kind) in enumerate(zip(pairwise(sizes), kinds, strict=True))
        ]
        for index in diagonal:
            self.layers[index] = self.layers[index]._replace(weight=1 + normal(sizes[index], seed=index) / 3)
        self.device, self.dim, self.loss, self.weights, self.operators = device, sizes[0], L2(), None, None
        self.packed = pack(converted(chain(self.layers), device))
        latents = normal(rows, sizes[0], seed=7) / 2
        self.starts = latents + normal(rows, sizes[0], seed=8) / 8
        self.targets = self.decode(latents).float() + normal(rows, sizes[-1], seed=9) / 20
        self.targets[::2, 1::3] = math.nan

    def decode(self, latents):
        return interpret(converted(chain(self.layers), torch.float64), latents.double())

    def values(self, latents, prior=0.0):
        points = self.decode(latents)
        predictions = points if self.operators is None else (self.operators.double() @ points[..., None])[..., 0]
        pair = (tensor.masked_fill(self.targets.isnan(), 0) for tensor in (predictions, self.targets.double()))
        cells = self.loss.value(*pair) * (1 if self.weights is None else self.weights)
        return cells.sum(1) + prior * latents.square().sum(1)

    def observed(self, rows=slice(None)):
        weights = None if self.weights is None else self.weights[rows].to(self.device)
        return Observations(
            self.targets[rows].to(self.device), weights, self.loss.kind, self.loss.parameter, self.operators
        )

    def solver(self, name, prior=0.0, bounds=None, dtype=torch.float32, **settings):
        box = bounds and torch.tensor(bounds)[:, None].repeat(1, self.dim)
        strengths = torch.full((1, self.dim), prior, dtype=dtype, device=self.device) if prior else None
        return Solver(Method(name, self.dim, dtype, self.device, bounds=box, **settings), Prior(strengths))

    def adam(self, stages, **options):
        schedule = AdamSolver(stages).schedule()
        return self.solver("adam", schedule=schedule, max_evaluations=len(schedule) + 1, **options)

    def preconditioner(self):
        return (torch.eye(self.dim) + 0.1 / self.dim) / 2

    def quasi_newton(self, budget=100, dense=True, tolerance=1e-6, **options):
        matrix = self.preconditioner() if dense else None
        return self.solver(
            "quasi_newton", preconditioner=matrix, max_evaluations=budget, tolerance=tolerance, **options
        )

    def measure(self, latents, prior=None, rows=slice(None)):
        return kernels.measure(self.packed, latents.to(self.device), self.observed(rows), prior or Prior())

    def begin(self, solver, rows=slice(None)):
        starts = self.starts[rows].to(self.device, solver.method.dtype)
        return Descent(solver.method, starts if starts.dim() == 3 else starts[:, None], solver.prior)

    def finish(self, descent, rows=slice(None)):
        descent.keep_best()
        latents, evaluations, statuses = (t.clone() for t in (descent.latents, descent.evaluations, descent.statuses))
        values = self.measure(latents, descent.prior, rows)[2]
        return Solution(*(tensor.cpu() for tensor in (latents, values, evaluations, statuses)))

    def solve(self, solver, rows=slice(None)):
        descent = self.begin(solver, rows)
        descent.search(self.packed, self.observed(rows))
        return self.finish(descent, rows)

    def solve_in_steps(self, solver, steps):
        """Autograd evaluates, in float64. Jobs that have stopped are stepped too, and must stay as they are."""
        descent, jobs = self.begin(solver), torch.arange(len(self.starts), device=self.device).flip(0)
        for _ in range(steps):
            found = self.evaluate(descent.trials(jobs).cpu().flip(0))
            descent.step(jobs, *(tensor.flip(0).to(descent.states) for tensor in found), until=steps)
        descent.keep_best()
        return [tensor.cpu() for tensor in (descent.latents, descent.evaluations, descent.statuses)]

    def evaluate(self, latents):
        latents = latents.detach().double().requires_grad_()
        values, points = self.values(latents), self.decode(latents).detach()
        sensitivities = (2 * (points - self.targets) * points).abs().nansum(1)
        return values.detach(), sensitivities, torch.autograd.grad(values.sum(), latents)[0]
