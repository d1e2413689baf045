"""Sharing work among the processes of a torch.distributed group. With one process, nothing is sent anywhere."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class World:
    """This process's place among those that share a job. All of them must make the same calls in the same order."""

    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, distributed: bool) -> "World":
        """The default process group if `distributed`, or else this process alone."""
        if not distributed:
            return cls()
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError("distributed=True needs a process group; call torch.distributed.init_process_group first")
        return cls(dist.get_rank(), dist.get_world_size())

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the process that prints and writes files."""
        return self.rank == 0

    @property
    def shard(self) -> slice:
        """This process's items. They are interleaved, so each shard of sorted data is a fair sample."""
        return slice(self.rank, None, self.size)

    def share(self, value: T) -> T:
        """The leader's `value`, which must be picklable."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, in order of rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def require_same(self, what: str, parts: Iterable[Any]) -> None:
        """Raise ValueError in every process unless all have the same `parts`: tensors, arrays or plain values."""
        if self.size == 1:
            return
        digest = hashlib.sha256()
        for part in parts:
            if isinstance(part, Tensor):
                part = part.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            if isinstance(part, np.ndarray):
                digest.update(repr((part.shape, part.dtype.str)).encode())
                digest.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
            else:
                digest.update(repr(part).encode())
        digests = self.gather(digest.digest())
        if odd := [str(rank) for rank, each in enumerate(digests) if each != digests[0]]:
            raise ValueError(
                f"every process must be given the same {what}, but rank {', '.join(odd)} differs from rank 0"
            )

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with the leader's."""
        if self.size > 1:
            for tensor in tensors:
                dist.broadcast(tensor.detach(), 0)

    def average_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Replace each `.grad` by its mean over the processes, in one message."""
        if self.size == 1:
            return
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        flat = torch.cat([gradient.flatten() for gradient in gradients]) / self.size
        dist.all_reduce(flat)
        for gradient, mean in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
            gradient.copy_(mean.view(gradient.shape))

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """Deal the items out in turn. The leader gets every result, in order; the others must iterate, and get none."""
        if self.size == 1:
            yield from map(function, items)
            return
        for first in range(0, len(items), self.size):
            turn = items[first : first + self.size]
            results: list[Any] = [None] * self.size
            dist.gather_object(
                function(turn[self.rank]) if self.rank < len(turn) else None, results if self.is_rank_zero else None
            )
            if self.is_rank_zero:
                yield from results[: len(turn)]


@contextmanager
def torchrun_world(device: str) -> Iterator[World]:
    """Join the processes that `torchrun` started, for the length of the block. Without torchrun, work alone.

    `device` is where the work will run. "cuda" then means this process's own GPU, or a shared one if they are few.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "LOCAL_RANK" not in os.environ:
        yield World()
        return
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    # An optimiser imports this module, whose default arguments hold any group that exists by then. Gloo's threads would
    # outlive `destroy_process_group`, and one that frees a tensor while Python is exiting aborts the process.
    import_module("torch.distributed.nn.functional")
    # NCCL refuses ranks that share a GPU. Gloo takes CUDA tensors too, through the host.
    has_own_gpu = gpus >= int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_own_gpu else "gloo")
    try:
        world = World.of(True)
        yield world
        world.gather(None)  # A barrier that needs no GPU: no process closes its connections while another reads.
    finally:
        dist.destroy_process_group()
