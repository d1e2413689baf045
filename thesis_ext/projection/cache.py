"""Keeping derived values for as long as what they were derived from is unchanged."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from thesis_ext._ops.native import same_contents

T = TypeVar("T")


class Cache:
    """Values derived from some settings and tensors, with a copy of both.

    Tensors are compared by content, because a change through `.data` or NumPy bumps no version counter. Every value is
    a deterministic function of what is compared, so threads that race to fill an entry store the same thing.
    """

    def __init__(self, settings: object = None, tensors: Sequence[Tensor] = ()) -> None:
        self.settings = settings
        self.tensors = [tensor.detach().clone() for tensor in tensors]
        self.values: dict[Hashable, Any] = {}

    def refreshed(self, settings: object, tensors: Sequence[Tensor]) -> "Cache":
        """This cache if it describes the arguments, or else an empty one that does."""
        same = settings == self.settings and len(tensors) == len(self.tensors)
        return self if same and all(map(same_contents, tensors, self.tensors)) else Cache(settings, tensors)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self.values:
            self.values[key] = make()
        return self.values[key]
