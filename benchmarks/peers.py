"""Projection as people write it with other tools. Each peer returns a function that gives every row's distance."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

from benchmarks import in_jax
from thesis_ext.projection.reference import adam_reference


class Adam(NamedTuple):
    steps: int
    rate: float
    restarts: int

    def __str__(self):
        return f"{self.steps} steps at {self.rate}" + (f" × {self.restarts}" if self.restarts > 1 else "")

    def spread(self, x, dim):
        """The rows, each repeated for its restarts, and a random start for each."""
        targets = x.repeat_interleave(self.restarts, dim=0)
        return targets, torch.randn(len(targets), dim, generator=torch.Generator().manual_seed(0))

    def best(self, distances):
        return distances.view(-1, self.restarts).amin(1)


TUNED = Adam(100, 0.3, 4)


def distances(decoder, latents, targets):
    return (decoder(latents) - targets).masked_fill(targets.isnan(), 0).norm(dim=1)


def cheapest_adam(decoder, x, dim, goal, most_steps=200):
    """The cheapest setting that gets within 0.5% of the mean distance `goal`, or else the one that gets nearest."""
    tried = []
    targets, starts = TUNED.spread(x, dim)
    for rate in (0.03, 0.1, 0.3):
        latents = starts.clone().requires_grad_()
        optimizer = torch.optim.Adam([latents], lr=rate)
        for steps in range(most_steps + 1):
            found = distances(decoder, latents, targets)
            for restarts in (1, 2, 4):
                mean = found.detach().view(len(x), -1, restarts).amin(2).mean().item()
                tried.append((max(mean, 1.005 * goal), steps * restarts, Adam(steps, rate, restarts)))
            (latents.grad,) = torch.autograd.grad(found.sum(), latents)
            optimizer.step()
    return min(tried)[2]


def eager(decoder, targets, starts, adam):
    return lambda: adam.best(distances(decoder, adam_reference(decoder, targets, starts, [adam[:2]]), targets))


def compiled(decoder, targets, starts, adam):
    """The forward and backward passes under torch.compile, with the fused optimiser."""
    torch.compiler.reset()
    loss = torch.compile(lambda latents: distances(decoder, latents, targets).sum(), dynamic=False)

    def run():
        latents = starts.clone().requires_grad_()
        optimizer = torch.optim.Adam([latents], lr=adam.rate, fused=True)
        for _ in range(adam.steps):
            (latents.grad,) = torch.autograd.grad(loss(latents), latents)
            optimizer.step()
        return adam.best(distances(decoder, latents.detach(), targets))

    loss(starts.clone().requires_grad_()).backward()
    return run


def _in_jax(decoder):
    """JAX, the decoder's weights, and its squared distance as a function of (weights, latents, targets)."""
    jax, weights = in_jax.require_jax(), in_jax.weights_of(decoder)

    def squares(weights, latents, targets):
        points = in_jax.apply(decoder, weights, latents)
        return (jax.numpy.where(jax.numpy.isnan(targets), 0, points - targets) ** 2).sum(-1)

    return jax, weights, squares


def _compile_jax(jax, function, weights, targets, starts, adam):
    arguments = weights, jax.numpy.asarray(starts.numpy()), jax.numpy.asarray(targets.numpy())
    ready = jax.jit(function).lower(*arguments).compile()
    return lambda: adam.best(torch.from_numpy(np.array(ready(*arguments))))


def jax_scan(decoder, targets, starts, adam):
    """The whole Adam loop as one jitted scan."""
    jax, weights, squares = _in_jax(decoder)

    def solve(weights, starts, targets):
        gradient = jax.grad(lambda latents: jax.numpy.sqrt(squares(weights, latents, targets)).sum())

        def step(state, k):
            latents, mean, square = state
            g = gradient(latents)
            mean, square = 0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g * g
            move = mean / (1 - 0.9**k) / (jax.numpy.sqrt(square / (1 - 0.999**k)) + 1e-8)
            return (latents - adam.rate * move, mean, square), None

        (latents, *_), _ = jax.lax.scan(step, (starts, 0 * starts, 0 * starts), jax.numpy.arange(1.0, adam.steps + 1))
        return jax.numpy.sqrt(squares(weights, latents, targets))

    return _compile_jax(jax, solve, weights, targets, starts, adam)


def optimistix_bfgs(decoder, targets, starts, adam):
    """BFGS under vmap, from as many random starts as `adam` has, for at most `adam.steps` steps."""
    jax, weights, squares = _in_jax(decoder)
    optimistix = pytest.importorskip("optimistix", reason="the peers beyond torch are in the `peers` extra")

    def solve_one(weights, start, target):
        solver = optimistix.BFGS(rtol=1e-3, atol=1e-3)
        found = optimistix.minimise(
            lambda latent, _: squares(weights, latent, target) / 2, solver, start, max_steps=adam.steps, throw=False
        )
        return jax.numpy.sqrt(squares(weights, found.value, target))

    return _compile_jax(jax, jax.vmap(solve_one, (None, 0, 0)), weights, targets, starts, adam)


PEERS = {"eager": eager, "torch.compile": compiled, "JAX": jax_scan, "optimistix": optimistix_bfgs}
