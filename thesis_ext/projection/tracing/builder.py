"""A program under construction, and where each cell of the decoder's tensors lies in its values.

Every cell of every value has an address, from 1 up; 0 stands for a zero. Reshaping, slicing, concatenating and the like
only move addresses about, and cost nothing until an operation needs its operand in a value of its own.
"""

import bisect
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from thesis_ext._ops import cuda
from thesis_ext._ops.program import Kind, Op
from thesis_ext.projection.tracing.contexts import ContextPart

_MOST_PARTS = 8  # More runs of channels than this are gathered at once.
_MOST_REPEATED = 16  # A product with a wider context or constant is made once, and not at each evaluation.

# Indices on the device, by their shape and contents. A CUDA graph cannot copy from the host, so it lowers a trace with
# those that an earlier lowering left.
Indices = dict[tuple[torch.Size, bytes], Tensor]


class NotFusedError(Exception):
    """Its message says what the decoder does that the fused kernels do not."""


@dataclass(frozen=True)
class Cells:
    """One of the decoder's tensors. Its first half, in row-major order, is for the first of the probe's two rows."""

    shape: tuple[int, ...]
    place: int | Tensor  # A value whose cells are that half's, in order; or their addresses, flat and on the CPU.

    @property
    def count(self) -> int:
        return math.prod(self.shape) // 2


class _Part(NamedTuple):
    columns: slice
    value: int  # It has one site if all sites are the same.


def cpu_range(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


class Builder:
    """A program under construction. A value is known by the index of the operation that makes it.

    A SCALE without weights stands for ones and zeros until the program is simplified.
    """

    def __init__(self, dim: int, like: Tensor, indices: Indices) -> None:
        self._indices = indices
        self.like, self.ops, self._bases = like, [Op(Kind.LATENT, 1, dim)], [1, 1 + dim]
        self.contexts: dict[int, ContextPart] = {}  # For each CONTEXT.

    def emit(self, kind: Kind, sites: int, width: int, **fields: Any) -> int:
        return self.append(Op(kind, sites, width, **fields))

    def append(self, op: Op) -> int:
        if not op.is_within_limits():
            raise NotFusedError(f"it makes a tensor of {op.cells:,} cells for each point")
        self.ops.append(op)
        self._bases.append(self._bases[-1] + op.cells)
        return len(self.ops) - 1

    def apply(self, value: int, kind: Kind = Kind.SCALE, **fields: Any) -> int:
        """An operation on `value` that keeps its shape."""
        return self.emit(kind, self.ops[value].sites, self.ops[value].width, input=value, **fields)

    def constant(self, tensor: Tensor, shape: tuple[int, ...]) -> Cells:
        """A tensor that depends on neither the latent nor the context, broadcast to `shape`."""
        if tensor.device != self.like.device and tensor.numel() == 1:  # A CUDA graph could not copy it from the host.
            tensor = self.like.new_full(tensor.shape, tensor.item())
        value = self.emit(Kind.CONSTANT, 1, tensor.numel(), weight=tensor.to(self.like).reshape(1, -1))
        return Cells(shape, self._addresses_of(value).view(tensor.shape).expand(shape).reshape(2, -1)[0])

    def context(self, part: ContextPart, sites: int, width: int) -> int:
        self.contexts[value := self.emit(Kind.CONTEXT, sites, width)] = part
        return value

    def _addresses_of(self, value: int) -> Tensor:
        return torch.arange(self._bases[value], self._bases[value + 1], device="cpu")

    def addresses(self, cells: Cells) -> Tensor:
        return cells.place if isinstance(cells.place, Tensor) else self._addresses_of(cells.place)

    def both_rows(self, cells: Cells) -> Tensor:
        """Addresses in the tensor's own shape, for torch to move about. The second row's are negated."""
        addresses = self.addresses(cells)
        return torch.stack([addresses, -addresses]).view(cells.shape)

    @staticmethod
    def moved(both_rows: Tensor) -> Cells:
        first, *rest = both_rows.flatten().chunk(2)
        if not first.numel() or not rest or not torch.equal(first, -rest[0]) or first.min() < 0:
            raise NotFusedError("it moves cells across the batch")
        return Cells(tuple(both_rows.shape), first.long())

    def broadcast(self, cells: Cells, shape: tuple[int, ...]) -> Cells:
        return cells if cells.shape == shape else self.moved(self.both_rows(cells).expand(shape))

    def rows(self, cells: Cells, width: int) -> int:
        """A value that holds the cells in order, `width` to a site."""
        if isinstance(cells.place, int) and self.ops[cells.place].width == width:
            return cells.place
        return self.arrange(self._table(cells, width))

    def along(self, cells: Cells, dim: int) -> int:
        """A value whose channels are this dimension."""
        if dim % len(cells.shape) == len(cells.shape) - 1:
            return self.rows(cells, cells.shape[dim])
        return self.rows(self.moved(self.both_rows(cells).movedim(dim, -1)), cells.shape[dim])

    def from_along(self, value: int, shape: tuple[int, ...], dim: int) -> Cells:
        """The tensor of this shape whose dimension `dim` is the value's channels."""
        dim %= len(shape)
        last = Cells((*shape[:dim], *shape[dim + 1 :], shape[dim]), value)
        return last if dim == len(shape) - 1 else self.moved(self.both_rows(last).movedim(-1, dim))

    def in_order(self, cells: Cells) -> int:
        """A value that holds the cells in order, with whatever sites cost least."""
        if isinstance(cells.place, int):
            return cells.place
        sites = max(self.ops[value].sites for value in self._owners(cells.place).unique().tolist())
        if len(cells.shape) < 4 and sites > 1 and not cells.count % sites:
            return self.rows(cells, cells.count // sites)
        repeats = not cells.count % cells.shape[-1] and _repeats(self._table(cells, cells.shape[-1]))
        return self.rows(cells, cells.shape[-1] if repeats else cells.count)

    def materialise(self, cells: Cells) -> tuple[int, Tensor | None]:
        """A value with just these cells, for an operation on each, and their places in it unless they are in order."""
        if isinstance(cells.place, int):
            return cells.place, None
        value = bisect.bisect_right(self._bases, int(cells.place[0])) - 1
        if value >= 0 and cells.count == self.ops[value].cells and self.ops[value].kind not in _LEAVES:
            order = cells.place - self._bases[value]
            if torch.equal(order.sort().values, cpu_range(cells.count)):
                return value, order
        if len(cells.shape) < 4:
            return self.in_order(cells), None
        return self.materialise(self.from_along(self.along(cells, 1), cells.shape, 1))

    def as_cells(self, value: int, order: Tensor | None, shape: tuple[int, ...]) -> Cells:
        return Cells(shape, value if order is None else order + self._bases[value])

    def aligned_with(self, cells: Cells, value: int, order: Tensor | None) -> int:
        """The cells laid out like those that `materialise` gave, or as one site that serves for all."""
        like = self.ops[value]
        if order is None and isinstance(cells.place, int) and self.ops[cells.place].width == like.width:
            return cells.place
        addresses = self.addresses(cells)
        if order is not None:
            addresses = torch.empty_like(addresses).index_copy_(0, order, addresses)
        table = addresses.view(like.sites, like.width)
        return self.arrange(table[:1] if _repeats(table) else table)

    def dense(self, cells: Cells, weight: Tensor, bias: Tensor | None) -> int:
        """A Linear on the last dimension. Each part of a concatenation gets a product of its own."""
        depth = weight.shape[1]
        if isinstance(cells.place, int) and self.ops[cells.place].width == depth:
            return self.product(cells.place, weight, bias)
        table, total = self._table(cells, depth), -1
        for columns, value in self._parts(table):
            total = self.product(value, weight[:, columns], bias if total < 0 else None, total)
        return self._broadcast_sites(total, len(table))

    def product(self, value: int, weight: Tensor, bias: Tensor | None, addend: int = -1) -> int:
        op, width = self.ops[value], len(weight)
        bias = weight.new_zeros(width) if bias is None else bias
        if op.kind not in _LEAVES or op.width <= _MOST_REPEATED:
            return self.emit(Kind.DENSE, op.sites, width, input=value, addend=addend, weight=weight, bias=bias)
        if op.weight is not None:
            value = self.emit(Kind.CONSTANT, op.sites, width, weight=op.weight @ weight.T + bias)
        else:
            value = self.context(self.contexts[value]._replace(weight=weight, bias=bias), op.sites, width)
        return value if addend < 0 else self.apply(value, addend=addend)

    def sparse(
        self, value: int, shape: tuple[int, int], block: int, blocks: Tensor, weight: Tensor | None = None
    ) -> int:
        """A value of `shape`, whose block `blocks[0]` gets `weight` times the block `blocks[1]` of this one."""
        op, entries = self.ops[value], blocks.shape[1]
        is_whole = weight is None and shape == (op.sites, op.width) and entries * block == op.cells
        if is_whole and bool((blocks == cpu_range(entries)).all()):
            return value
        weight = self.like.new_ones(entries) if weight is None else weight.to(self.like)
        return self.emit(Kind.SPARSE, *shape, input=value, count=block, blocks=blocks.int(), weight=weight)

    def arrange(self, table: Tensor) -> int:
        """A value that holds the cells at these addresses, (sites, width)."""
        total, width = -1, table.shape[1]
        for columns, value in self._parts(table):
            op = self.ops[value]
            if op.width == width:
                total = value
            else:
                total = self.emit(
                    Kind.SLICE, op.sites, width, input=value, addend=total, target=columns.start, count=op.width
                )
        return self._broadcast_sites(total, len(table))

    def _broadcast_sites(self, value: int, sites: int) -> int:
        op = self.ops[value]
        return value if op.sites == sites else self.emit(Kind.SCALE, sites, op.width, input=value)

    def _table(self, cells: Cells, width: int) -> Tensor:
        if cells.count % width:
            raise NotFusedError("it reshapes across the batch")
        return self.addresses(cells).view(-1, width)

    def _owners(self, addresses: Tensor) -> Tensor:
        """The values that hold them; -1 for a zero."""
        return torch.bucketize(addresses.contiguous(), torch.tensor(self._bases, device="cpu"), right=True) - 1

    def _parts(self, table: Tensor) -> list[_Part]:
        """The runs of columns that come from one value each, those with one site first. Zeros are left out."""
        owners = self._owners(table)
        of_columns = owners.amax(0)
        values, counts = (found.tolist() for found in of_columns.unique_consecutive(return_counts=True))
        if max(values) < 0:
            raise NotFusedError("it uses a tensor of zeros")
        if len(values) <= _MOST_PARTS and bool(((owners == of_columns) | (owners < 0)).all()):
            runs = zip(values, itertools.pairwise([0, *itertools.accumulate(counts)]), strict=True)
            parts = [_Part(slice(a, b), self._take(value, table[:, a:b])) for value, (a, b) in runs if value >= 0]
            return sorted(parts, key=lambda part: self.ops[part.value].sites)
        return [_Part(slice(0, table.shape[1]), self._merge(table, owners))]

    def _merge(self, table: Tensor, owners: Tensor) -> int:
        """Cells of any values. Each term of the sum is as large as the table, so many are first merged in groups."""
        total = -1
        for group in owners[owners >= 0].unique().chunk(_MOST_PARTS):
            inside = (owners >= group[0]) & (owners <= group[-1])
            if len(group) == 1:
                value = int(group[0])
                places = table - self._bases[value]
            else:
                value = self._merge(table[inside][None], owners[inside][None])
                places = inside.flatten().cumsum(0).view(table.shape) - 1
            own = self._gather(value, places.where(inside, -1))
            total = own if total < 0 else self.apply(own, addend=total)
        return total

    def _take(self, value: int, table: Tensor) -> int:
        """Cells of one value, and perhaps zeros, by the cheapest means."""
        op, places = self.ops[value], (table[:1] if _repeats(table) else table) - self._bases[value]
        if places.min() < 0:
            return self._gather(value, places.clamp(min=-1))
        in_order = places.numel() == op.cells and torch.equal(places.flatten(), cpu_range(op.cells))
        if in_order and len(places) == op.sites:
            return value
        if op.kind == Kind.CONSTANT and op.weight is not None:
            weight = op.weight.reshape(places.shape) if in_order else op.weight.flatten()[self._index(places)]
            return self.emit(Kind.CONSTANT, *places.shape, weight=weight)
        if op.kind == Kind.CONTEXT and self.contexts[value][-3:] == (None,) * 3:
            order = None if in_order else self._index(places.flatten())
            return self.context(self.contexts[value]._replace(order=order), *places.shape)
        channels = places[0]
        if len(places) == op.sites and torch.equal(places, channels + op.width * cpu_range(op.sites)[:, None]):
            first, count = int(channels[0]), len(channels)
            is_run = torch.equal(channels, first + cpu_range(count))
            if (found := self._select(value, slice(first, first + count) if is_run else channels, count)) is not None:
                return found
            if is_run:
                return self.emit(Kind.SLICE, op.sites, count, input=value, source=first, count=count)
        # A Linear's outputs, seen as an image, are made in the order in which they are needed.
        elif op.sites == 1 and not in_order and (found := self._select(value, places.flatten(), places.numel())):
            value, places = found, cpu_range(places.numel()).view(places.shape)
        return self._gather(value, places)

    def _select(self, value: int, channels: slice | Tensor, count: int) -> int | None:
        """Just these channels, from the rows of the Linear that makes them; None if none does, or it gains nothing."""
        op = self.ops[value]
        if op.kind not in (Kind.DENSE, Kind.SCALE) or op.addend >= 0 or count > op.width:
            return None
        source = op.input if op.kind == Kind.DENSE else self._select(op.input, channels, count)
        if source is None:
            return None
        index = channels if isinstance(channels, slice) else self._index(channels)
        weight, bias = (None if tensor is None else tensor[index] for tensor in (op.weight, op.bias))
        return self.append(op._replace(width=count, input=source, weight=weight, bias=bias))

    def _gather(self, value: int, places: Tensor) -> int:
        """The cells at these places, or zeros for -1, in blocks as long as they allow."""
        flat = places.flatten()
        breaks = ((flat[1:] != flat[:-1] + 1) | (flat[:-1] < 0)) & ((flat[1:] >= 0) | (flat[:-1] >= 0))
        starts = torch.cat([flat.new_zeros(1), breaks.nonzero()[:, 0] + 1])
        edges = np.r_[starts.numpy(), flat[starts].clamp(min=0).numpy(), places.shape[1], self.ops[value].width]
        block = int(np.gcd.reduce(edges))
        targets = (flat[::block] >= 0).nonzero()[:, 0]
        shape = len(places), places.shape[1]
        return self.sparse(value, shape, block, torch.stack([targets, flat[::block][targets] // block]))

    def _index(self, places: Tensor) -> Tensor:
        if not cuda.is_gpu(self.like.device):
            return places.to(self.like.device)
        if (key := (places.shape, places.numpy().tobytes())) not in self._indices:
            self._indices[key] = places.to(self.like.device)
        return self._indices[key]


_LEAVES = (Kind.CONTEXT, Kind.CONSTANT)


def _repeats(table: Tensor) -> bool:
    """Whether all sites have the same addresses."""
    return torch.equal(table[0], table[-1]) and bool((table == table[0]).all())
