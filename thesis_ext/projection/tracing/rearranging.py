"""Readers of the functions that only move cells about."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from thesis_ext._ops import cuda
from thesis_ext.projection.recording import map_leaves
from thesis_ext.projection.tracing.builder import Cells, NotFusedError
from thesis_ext.projection.tracing.reading import Reading, require_fixed


def reshape(r: Reading, input: Cells, *args: Any, **kwargs: Any) -> Cells:
    """For functions that keep the cells and their order."""
    return Cells(r.shape, input.place)


def move(r: Reading, *args: Any, **kwargs: Any) -> Cells | list[Cells]:
    """For functions that only copy cells of their first argument, which do the same to their addresses."""

    def addresses(value: Any) -> Any:
        cells = r.builder.constant(value, tuple(value.shape)) if isinstance(value, Tensor) else value
        return r.builder.both_rows(cells).double()

    def plain(value: Any) -> Any:
        require_fixed(value)
        if isinstance(value, Tensor) and cuda.is_capturing(value.device):
            raise NotFusedError("a CUDA graph cannot read the tensor by which it indexes; capture layer.freeze()")
        return value.cpu() if isinstance(value, Tensor) else value

    result = r.function(map_leaves(addresses, args[0]), *map_leaves(plain, args[1:]), **map_leaves(plain, kwargs))
    return r.builder.moved(result) if isinstance(result, Tensor) else [r.builder.moved(part) for part in result]


def moved_by(r: Reading, function: Callable[..., Any], *args: Any) -> Any:
    return move(r._replace(function=function), *args)


def expand(r: Reading, input: Cells, *args: Any, **kwargs: Any) -> Cells:
    return r.builder.broadcast(input, r.shape)


def pad(r: Reading, input: Cells, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    if value:
        raise NotFusedError("it pads with a number other than 0")
    return move(r, input, pad, mode)


def dropout(r: Reading, input: Cells, p: float = 0.5, training: bool = True, inplace: bool = False) -> Cells:
    if training and p > 0:
        raise NotFusedError("it applies dropout in eval mode")
    return input
