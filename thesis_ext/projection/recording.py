"""Recording the torch calls that the user's functions make: which tensors they read, and what they do to them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# These tell nothing about a tensor's values.
_QUERIES = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")
}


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


def leaves(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from leaves(value)
        else:
            yield value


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
        if func not in _QUERIES:
            self.calls.append(Call(func, args, kwargs, result))
        return result

    def outside_tensors(self, inputs: Iterable[Tensor]) -> list[Tensor]:
        """The tensors that were read, other than `inputs` and the results of earlier calls."""
        known, found = set(map(id, inputs)), []
        for call in self.calls:
            for value in call.operands():
                if isinstance(value, Tensor) and id(value) not in known:
                    known.add(id(value))
                    found.append(value)
            known.update(map(id, leaves([call.result])))
        return found

    def signature(self) -> list[object]:
        """The functions called and their plain arguments, which differ if the code or its constants have changed."""
        return [
            (call.function, *(str(value) for value in call.operands() if isinstance(value, int | float | str)))
            for call in self.calls
        ]
