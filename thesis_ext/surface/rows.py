"""Training data, read a batch at a time so that an array on disk is never loaded whole."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

_BLOCK_CELLS = 2**21


class Indexable(Protocol):
    """A tensor, a NumPy array, or anything else that gives rows for an array of row numbers."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Any, /) -> Any: ...


def blocks(rows: int, width: int) -> list[slice]:
    """Runs of rows that are small enough to hold several copies of."""
    size = max(1, _BLOCK_CELLS // max(1, width))
    return [slice(first, min(first + size, rows)) for first in range(0, rows, size)]


def same_layout(shape: Sequence[int], other: Sequence[int]) -> bool:
    """Whether a reshape keeps every cell's meaning: (784,) and (1, 28, 28) agree, (3, 8, 8) and (8, 8, 3) do not."""
    ours, theirs = ([size for size in sizes if size != 1] for sizes in (shape, other))
    return math.prod(ours) == math.prod(theirs) and (ours == theirs or min(len(ours), len(theirs)) <= 1)


class Rows:
    """The rows `numbers` of `data`, as tensors that a decoder can be compared with."""

    def __init__(self, data: Indexable, numbers: Tensor, shape: tuple[int, ...], like: Tensor) -> None:
        self.data, self.numbers, self.shape = data, numbers, shape
        self.dtype, self.device = like.dtype, like.device

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, positions: Tensor | slice) -> Tensor:
        rows = self.data[self.numbers[positions].numpy()]
        if isinstance(rows, np.ndarray):
            rows = torch.from_numpy(rows.astype(np.result_type(rows.dtype, np.float32), copy=False))
        if not same_layout(rows.shape[1:], self.shape):
            found = tuple(rows.shape[1:])
            raise ValueError(f"expected rows of shape {self.shape}, like the decoder's output, got {found}")
        return rows.detach().to(self.device, self.dtype).reshape(-1, *self.shape)

    def __iter__(self) -> Iterator[Tensor]:
        """All rows, in blocks."""
        return (self[block] for block in blocks(len(self), math.prod(self.shape)))

    def usable(self) -> "Rows":
        """Without the rows that have nothing observed. An infinity is an error."""
        flags = [(block.flatten(1).isinf().any(1), block.flatten(1).isnan().all(1)) for block in self]
        infinite, empty = (torch.cat(column).cpu() for column in zip(*flags, strict=True))
        if infinite.any():
            row = int(self.numbers[infinite][0])
            raise ValueError(
                f"expected finite data, with NaN for a missing cell, but row {row} is infinite in {self.dtype}"
            )
        if empty.all():
            raise ValueError("expected some observed cells, but the data are all NaN")
        return self.select(~empty)

    def select(self, positions: Tensor | slice) -> "Rows":
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        return Rows(self.data, self.numbers[positions], self.shape, like)

    def sample(self, count: int) -> Tensor:
        """Up to `count` random rows; fewer if they are very wide."""
        count = min(count, max(64, 2 * _BLOCK_CELLS // math.prod(self.shape)))
        return self[torch.randperm(len(self), device="cpu")[:count].sort().values]
