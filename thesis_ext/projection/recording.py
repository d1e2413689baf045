"""Recording the torch calls that the user's functions make: which tensors they read, and what they do to them."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# These tell nothing about a tensor's values.
_QUERIES = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda")
}
# These read only the shape, dtype or device of their operands after so many.
_OPERANDS_READ = {
    **dict.fromkeys([Tensor.to, Tensor.type_as, Tensor.expand_as, Tensor.view_as, Tensor.reshape_as], 1),
    **dict.fromkeys([Tensor.new_zeros, Tensor.new_ones, Tensor.new_full], 0),
    **dict.fromkeys([torch.zeros_like, torch.ones_like, torch.full_like], 0),
}
_PLAIN = (int, float, str, slice, range, np.number, np.ndarray)


def is_query(function: Any) -> bool:
    return function in _QUERIES


class Call(NamedTuple):
    function: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any

    @property
    def name(self) -> str:
        name = getattr(self.function, "__name__", str(self.function))
        return getattr(self.function.__self__, "__name__", name) if name == "__get__" else name

    def operands(self) -> Iterator[Any]:
        return leaves([*self.args, *self.kwargs.values()])

    def inputs(self) -> Iterator[Any]:
        """The operands whose values it reads."""
        if self.function is Tensor.new_tensor:
            return itertools.islice(self.operands(), 1, None)
        return itertools.islice(self.operands(), _OPERANDS_READ.get(self.function))

    def is_in_place(self) -> bool:
        name = self.name
        is_augmented = name.startswith("__i") and name not in ("__invert__", "__int__", "__index__", "__iter__")
        is_named = is_augmented or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        return is_named or bool(self.kwargs.get("inplace")) or "out" in self.kwargs


class Lineage:
    """The tensors that descend from one, through the calls so far."""

    def __init__(self, origin: Tensor) -> None:
        self._tensors, self.calls = {id(origin): origin}, 0  # Holding them keeps their ids from being reused.

    def __contains__(self, value: object) -> bool:
        return id(value) in self._tensors

    def is_read_by(self, call: Call) -> bool:
        return not self._tensors.keys().isdisjoint(map(id, call.inputs()))

    def add(self, result: Any) -> None:
        self._tensors.update({id(value): value for value in leaves([result]) if isinstance(value, Tensor)})
        self.calls += 1


def leaves(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from leaves(value)
        else:
            yield value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Plain lists, tuples and dicts like these, with `function` applied to all else in them."""
    if type(value) in (list, tuple):
        return type(value)([map_leaves(function, item) for item in value])
    if type(value) is dict:
        return {name: map_leaves(function, item) for name, item in value.items()}
    return function(value)


class Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.batch_norm and kwargs.get("training"):  # Stopped before it changes its statistics.
            raise ValueError(
                "a BatchNorm uses batch statistics even in eval mode, so there is no fixed manifold; it needs "
                "track_running_stats=True, or .eval() if a function reaches it through a closure"
            )
        result = func(*args, **kwargs)
        if not is_query(func):
            self.calls.append(Call(func, args, kwargs, result))
        return result

    def summarise(self, inputs: Iterable[Tensor]) -> "Summary":
        tensors, outside, wiring = list(inputs), [], list[object]()
        numbers = {id(tensor): number for number, tensor in enumerate(tensors)}

        def meet(tensor: Tensor) -> None:
            numbers[id(tensor)] = len(tensors)
            tensors.append(tensor)
            wiring.append((type(tensor), tensor.shape, tensor.dtype, tensor.device, tensor.layout))

        for call in self.calls:
            wiring += (call.function, *call.kwargs)
            for value in call.operands():
                if not isinstance(value, Tensor):
                    if isinstance(value, _PLAIN):
                        wiring.append(value.tobytes() if type(value) is np.ndarray else str(value))
                    else:
                        wiring.append(type(value))
                    continue
                if id(value) not in numbers:
                    meet(value)
                    # What `vmap` and its kin wrap does not outlive them.
                    if type(value) is not Tensor or not is_functorch_wrapped_tensor(value):
                        outside.append(value)
                wiring.append(numbers[id(value)])
            for value in leaves([call.result]):
                if isinstance(value, Tensor) and id(value) not in numbers:
                    meet(value)
        return Summary(wiring, tensors, outside)


class Summary(NamedTuple):
    # The functions, their plain arguments, and which tensors of what form pass between them. It differs if the code or
    # its constants have changed.
    signature: list[object]
    tensors: list[Tensor]  # All that the calls read or made, in the order of the numbers in the signature.
    outside: list[Tensor]  # Those that were neither inputs nor results.
