"""Keeping derived values for as long as what they were derived from is unchanged."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from thesis_ext._ops import cuda
from thesis_ext._ops.native import same_contents

T = TypeVar("T")

_CPU = torch.device("cpu")
_NOT_WARM = "call the layer once before capturing it in a CUDA graph, with the same options and the same use of `init`"


class Cache:
    """Values derived from some settings and tensors, with a copy of both.

    Tensors are compared by content, because a change through `.data` or NumPy bumps no version counter. Every value is
    a deterministic function of what is compared, so threads that race to fill an entry store the same thing.
    """

    def __init__(self, settings: object = None, tensors: Sequence[Tensor] = (), device: torch.device = _CPU) -> None:
        self.settings, self.device = settings, device
        self.tensors = [tensor.detach().clone() for tensor in tensors]
        self.values: dict[Hashable, Any] = {}
        # The values, by id, of this cache or earlier ones that a CUDA graph reads. They last as long as the layer.
        self.captured: dict[int, object] = {}

    def refreshed(self, settings: object, tensors: Sequence[Tensor], device: torch.device) -> "Cache":
        """This cache if it describes the arguments, or else an empty one that does.

        While a CUDA graph is captured no contents can be compared, so this cache must do, though it may be stale.
        """
        if cuda.is_gpu(device):
            settings = settings, [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
            if cuda.is_capturing(device):
                return self._for_graph(settings)
            tensors = _joined(tensors, device)
        same = settings == self.settings and len(tensors) == len(self.tensors)
        if same and all(map(same_contents, tensors, self.tensors)):
            return self
        return self.successor(settings, tensors, device)

    def successor(self, settings: object, tensors: Sequence[Tensor], device: torch.device) -> "Cache":
        """An empty cache to take this one's place."""
        cache = Cache(settings, tensors, device)
        cache.captured = self.captured
        return cache

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self.values:
            if cuda.is_capturing(self.device):
                raise RuntimeError(_NOT_WARM)
            value = make()
            if cuda.is_gpu(self.device):
                cuda.runtime.finish(self.device)  # The next call may come on another stream.
            self.values[key] = value
        return self.values[key]

    def _for_graph(self, settings: object) -> "Cache":
        if settings != self.settings:
            raise RuntimeError(_NOT_WARM)
        self.captured[id(self.values)] = self.values
        return self


def _joined(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """The tensors on a GPU as one, since each comparison there makes the host wait."""
    here = [tensor.flatten() for tensor in tensors if tensor.device == device]
    return [*([torch.cat(here)] if here else []), *(tensor for tensor in tensors if tensor.device != device)]
