"""The threat model: the inputs that an attacker may put in place of each example."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Ball:
    """The points within `epsilon` of each row of `centres` in the `norm` (2 or inf), and within [low, high]."""

    centres: Tensor  # (rows, size)
    epsilon: float
    norm: float
    low: Tensor  # (size,), and may be infinite
    high: Tensor

    def __getitem__(self, rows: Tensor) -> "Ball":
        return replace(self, centres=self.centres[rows])

    def at(self, offsets: Tensor) -> Tensor:
        """centres + epsilon·offsets, pulled back into the ball if that lies outside."""
        if self.norm == math.inf:
            offsets = offsets.clamp(-1, 1)
        else:
            offsets = offsets / offsets.norm(dim=1, keepdim=True).clamp(min=1)
        return (self.centres + self.epsilon * offsets).clamp(self.low, self.high)

    def offset_limits(self) -> tuple[Tensor, Tensor]:
        """The least and greatest offset of each cell, in units of epsilon."""
        below, above = ((limit - self.centres) / self.epsilon for limit in (self.low, self.high))
        return below.clamp(min=-1), above.clamp(max=1)

    def farthest(self, directions: Tensor) -> Tensor:
        """The offsets that go as far as the ball allows along `directions`: they maximise the inner product."""
        below, above = self.offset_limits()
        if self.norm == math.inf:
            return directions.sign().clamp(below, above)
        # Cells that meet the range stay there, and leave the rest of the budget to the others.
        room, sizes = above.where(directions > 0, -below), unit_rows(directions).abs()
        stops, order = (room / sizes).nan_to_num(math.inf).sort(dim=1)
        spent, weights = room.gather(1, order).square(), sizes.gather(1, order).square()
        budgets = (1 - spent.cumsum(1) + spent).clamp(min=0)
        scales = (budgets / weights.flip(1).cumsum(1).flip(1)).sqrt().nan_to_num(0, 0)
        scale = scales.minimum(stops).amax(1, keepdim=True)
        return (scale * sizes).minimum(room) * directions.sign()


def unit_rows(rows: Tensor) -> Tensor:
    """Each row at length one. Zero rows stay zero, and NaN counts as zero."""
    rows = rows.nan_to_num(0.0)
    rows = rows / rows.abs().amax(1, keepdim=True).clamp(min=torch.finfo(rows.dtype).tiny)
    return rows / rows.norm(dim=1, keepdim=True).clamp(min=1)
