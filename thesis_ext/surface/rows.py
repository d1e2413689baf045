"""Training data, read a batch at a time so that an array on disk is never loaded whole."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thesis_ext._distributed import World

_BLOCK_CELLS = 2**21


class Indexable(Protocol):
    """A tensor, a NumPy array, or anything else that gives rows for an array of row numbers."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Any, /) -> Any: ...


def blocks(rows: int, width: int, at_least: int = 1) -> list[slice]:
    """Runs of rows that are small enough to hold several copies of; `at_least` so many, if there are the rows."""
    size = max(1, min(_BLOCK_CELLS // max(1, width), -(-rows // at_least)))
    return [slice(first, min(first + size, rows)) for first in range(0, rows, size)]


def as_floats(array: NDArray[Any]) -> NDArray[Any]:
    """In float32 or wider, with NaN for the hidden cells of a masked array."""
    return np.ma.filled(array.astype(np.result_type(array.dtype, np.float32), copy=False), np.nan)


def same_layout(shape: Sequence[int], other: Sequence[int]) -> bool:
    """Whether a reshape keeps every cell's meaning: (784,) and (1, 28, 28) agree, (3, 8, 8) and (8, 8, 3) do not."""
    ours, theirs = ([size for size in sizes if size != 1] for sizes in (shape, other))
    return math.prod(ours) == math.prod(theirs) and (ours == theirs or min(len(ours), len(theirs)) <= 1)


@dataclass(frozen=True)
class Rows:
    """The rows `numbers` of `data`, as tensors that a decoder can be compared with."""

    data: Indexable
    numbers: Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, positions: Tensor | slice) -> Tensor:
        rows = self.data[self.numbers[positions].numpy()]
        if isinstance(rows, np.ndarray):
            rows = torch.from_numpy(as_floats(rows))
        if not same_layout(rows.shape[1:], self.shape):
            found = tuple(rows.shape[1:])
            raise ValueError(f"expected rows of shape {self.shape}, like the decoder's output, got {found}")
        return rows.detach().to(self.device, self.dtype).reshape(-1, *self.shape)

    def __iter__(self) -> Iterator[Tensor]:
        """All rows, in blocks."""
        return (self[block] for block in blocks(len(self), math.prod(self.shape)))

    def usable(self, world: World) -> "Rows":
        """This process's shard, without the rows that have nothing observed. An infinity is an error."""
        world.require_same("rows", self)
        shard = replace(self, numbers=self.numbers[world.shard])
        flags = [(block.flatten(1).isinf().any(1), block.flatten(1).isnan().all(1)) for block in shard]
        infinite, empty = (torch.cat(column).cpu() for column in zip(*flags, strict=True))
        if bad := [row for rows in world.gather(shard.numbers[infinite][:1].tolist()) for row in rows]:
            raise ValueError(f"expected finite data, with NaN for a gap, but row {bad[0]} is infinite in {self.dtype}")
        return replace(self, numbers=shard.numbers[~empty])

    def sample(self, count: int) -> Tensor:
        """Up to `count` random rows; fewer if they are very wide."""
        count = min(count, max(64, 2 * _BLOCK_CELLS // math.prod(self.shape)))
        return self[torch.randperm(len(self), device="cpu")[:count]]
