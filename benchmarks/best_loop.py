"""The best loop that an expert can tune: Adam on the objective's root, with a cosine rate and the fewest steps."""

import functools
import itertools
import math
import time
from typing import NamedTuple

import torch

STEPS = [round(4 * 2 ** (rung / 2)) for rung in range(15)]  # From 4 to 512.
RATES = (0.01, 0.03, 0.1, 0.2, 0.4, 0.8, 1.6)
BETAS = ((0.6, 0.9), (0.8, 0.95))
MARGIN = 1.01


class Loop(NamedTuple):
    steps: int
    rate: float
    betas: tuple[float, float]

    def __str__(self):
        return f"{self.steps} steps at {self.rate}"

    def run(self, objective, start):
        """Each row's objective at the end."""
        latents = start.clone().requires_grad_()
        optimizer = torch.optim.Adam([latents], betas=self.betas, fused=True)
        with torch.enable_grad():
            for step in range(self.steps):
                optimizer.param_groups[0]["lr"] = self.rate * (1 + math.cos(math.pi * step / self.steps)) / 2
                optimizer.zero_grad()
                objective(latents).sqrt().sum().backward()
                optimizer.step()
        return objective(latents.detach())


def tune(objective, start, goal, sample=None):
    """The fewest steps, and their best rate and betas, that come within 1% of the mean objective `goal` on the very
    rows that are timed; or else the longest loop. Also returns the seconds that this search took.

    The settings are first narrowed on a `sample` of the rows, if its (objective, start, goal) is given.
    """
    began = time.perf_counter()
    coarse, loops = _climb(*(sample or (objective, start, goal)))

    @functools.cache
    def best(steps):
        return _best([loop._replace(steps=steps) for loop in loops[:3]], objective, start)[0]

    def reaches(steps):
        return best(steps)[0] <= MARGIN * goal

    low, high = round(coarse / 2**0.5), coarse
    while high < STEPS[-1] and not reaches(high):
        low, high = high, min(STEPS[-1], round(high * 2**0.5))
    while low > 1 and reaches(low):
        low, high = int(low / 2**0.5), low
    while high - low > max(1, high // 20):
        middle = (low + high) // 2
        low, high = (low, middle) if reaches(middle) else (middle, high)
    return best(high)[1], time.perf_counter() - began


def with_steps(steps, objective, start):
    """The best loop of this length."""
    return _best([Loop(steps, *setting) for setting in itertools.product(RATES, BETAS)], objective, start)[0][1]


def _best(loops, objective, start):
    """(mean objective, loop) for each, the best first."""
    return sorted((loop.run(objective, start).mean().nan_to_num(math.inf).item(), loop) for loop in loops)


def _climb(objective, start, goal):
    """The first of STEPS that is enough, and the loops that were tried with it, the best first."""
    rates = RATES
    for steps in STEPS:
        ranked = _best([Loop(steps, *setting) for setting in itertools.product(rates, BETAS)], objective, start)
        if ranked[0][0] <= MARGIN * goal:
            break
        place = RATES.index(ranked[0][1].rate)  # The best rate moves slowly with the steps.
        rates = RATES[max(0, place - 1) : place + 2]
    return steps, [loop for _, loop in ranked]
