"""The best loop that an expert can tune: Adam on the objective's root, with a cosine rate and the fewest steps."""

import itertools
import math
import time
from typing import NamedTuple

import torch

STEPS = [round(4 * 2 ** (rung / 2)) for rung in range(15)]  # From 4 to 512.
RATES = (0.01, 0.03, 0.1, 0.2, 0.4, 0.8)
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


def tune(objective, start, goal):
    """The fewest steps, and their best rate and betas, that come within 1% of the mean objective `goal` on the very
    rows that are timed; or else the longest loop. Also returns the seconds that this search took.
    """
    began, rates = time.perf_counter(), RATES
    for steps in STEPS:
        loops = [Loop(steps, *setting) for setting in itertools.product(rates, BETAS)]
        value, best = min((loop.run(objective, start).mean().nan_to_num(math.inf).item(), loop) for loop in loops)
        if value <= MARGIN * goal:
            break
        place = RATES.index(best.rate)  # The best rate moves slowly with the steps.
        rates = RATES[max(0, place - 1) : place + 2]
    return best, time.perf_counter() - began
