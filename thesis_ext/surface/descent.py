"""The training loop: Adam under one cycle of the learning rate, with gradients averaged over the processes."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from thesis_ext._checks import whole_number
from thesis_ext._distributed import World
from thesis_ext._progress import progress_bar

_RATE_RISES = 0.15  # A share of the whole run.
_REMEMBERED_STEPS = 50


@dataclass(frozen=True)
class Batching:
    """How a run is cut into steps."""

    epochs: int
    passes: int  # Over the data, in each epoch.
    batches: int  # In each pass.

    @classmethod
    def make(cls, shards: list[int], epochs: int, batch_size: int | None) -> "Batching":
        """Small data get small batches and several passes, to give an epoch about a hundred steps."""
        rows = sum(shards)
        if min(shards) < 2:
            raise ValueError(f"expected at least 2 rows with an observed cell for each process, got {min(shards)}")
        size = (
            min(250, max(32, rows // 100)) if batch_size is None else whole_number("batch_size", batch_size, 1, 2**31)
        )
        batches = min(math.ceil(rows / size), min(shards))
        passes = min(8, max(1, round(100 / batches))) if batch_size is None else 1
        return cls(whole_number("epochs", epochs, 1, 10**6), passes, batches)

    @property
    def steps(self) -> int:
        return self.epochs * self.passes * self.batches


def check_learning_rate(rate: object) -> None:
    if rate is not None and not (isinstance(rate, Real) and 0 < float(rate) < math.inf):
        raise ValueError(f"expected learning_rate to be a positive number, got {rate!r}")


def reject_fit(message: str, epochs: int | None, stacklevel: int) -> None:
    """Raise ValueError, or only warn if the user fixed `epochs`: a short run may be just what they want."""
    if epochs is None:
        raise ValueError(message)
    warnings.warn(message, stacklevel=stacklevel + 1)


def descend(groups: list[dict[str, Any]], losses: Iterable[Tensor], steps: int, world: World, progress: bool) -> float:
    """Take a step down each of `losses` before the next is computed, and return their recent mean.

    `groups` are an optimiser's parameter groups, each with the peak of its rate as "lr".
    """
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0, fused=True)
    peaks = [group["lr"] for group in groups]
    parameters = [parameter for group in groups for parameter in group["params"]]
    running = 0.0
    optimizer.zero_grad()
    with progress_bar("Fitting the surface", steps, progress and world.is_rank_zero) as advance:
        for step, loss in enumerate(losses):
            if not math.isfinite(value := loss.item()):
                raise ValueError("training diverged: the loss is not finite; lower learning_rate, or scale the data")
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * _rate_shape((step + 0.5) / steps)
            loss.backward(inputs=parameters)
            world.average_gradients(parameters)
            optimizer.step()
            optimizer.zero_grad()
            running += (value - running) / min(step + 1, _REMEMBERED_STEPS)
            advance(note=f"loss {running:.4g}")
    return running


def _rate_shape(done: float) -> float:
    """Up along a line, then down along a cosine."""
    if done < _RATE_RISES:
        return done / _RATE_RISES
    return (1 + math.cos(math.pi * (done - _RATE_RISES) / (1 - _RATE_RISES))) / 2
