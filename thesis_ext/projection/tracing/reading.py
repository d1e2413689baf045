"""What a reader is: the tracer's entry for one torch function, which adds that function to a program.

It takes a `Reading` and then the function's own arguments, in which a tensor that depends on the latent or the context
is `Cells`. It returns the result's cells.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from thesis_ext.projection.tracing.builder import Builder, Cells, NotFusedError


class Reading(NamedTuple):
    builder: Builder
    function: Any
    shape: tuple[int, ...]  # Of the result.


Reader = Callable[..., Cells | list[Cells]]
Operand = Cells | Tensor | float


def require_fixed(*tensors: Any) -> None:
    if any(isinstance(tensor, Cells) for tensor in tensors):
        raise NotFusedError("its weights depend on the latent or the context")
