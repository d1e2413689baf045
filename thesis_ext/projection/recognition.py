"""Recognising a decoder that is an MLP, by watching what it does to a probe.

The decoder runs at every call, with its matrix products skipped. So the answer describes the code and the weights as
they are now, however the module was written or changed.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from thesis_ext._hooks import has_global_hooks, hooks_of
from thesis_ext._ops.mlp import MAX_WIDTH, Activation

_ROWS = 2


class NotAnMlpError(Exception):
    """Its message says what the decoder does that the fused kernels do not."""


class Operation(NamedTuple):
    """A step of an MLP: "linear" (weight, bias), "norm" (mean, variance, weight, bias; eps), or an activation."""

    kind: str | Activation
    tensors: tuple[Tensor | None, ...] = ()
    parameter: float = 0.0


class Trace(NamedTuple):
    operations: list[Operation]
    output_shape: tuple[int, ...]


# Given the arguments of a call, a reader says what the call adds to the MLP. None stands for nothing.
Reader = Callable[..., Operation | None]


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Operation:
    if weight.dim() != 2 or not input.shape[-1] == input.numel() // _ROWS == weight.shape[1]:
        raise NotAnMlpError("it applies a Linear to part of a row")
    if not 0 < len(weight) <= MAX_WIDTH or (bias is not None and bias.shape != weight.shape[:1]):
        raise NotAnMlpError("it has a Linear of an unusual shape")
    return Operation("linear", (weight, bias))


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Operation:
    if training:
        raise ValueError(
            "the decoder's BatchNorm uses batch statistics even in eval mode, so it has no fixed manifold; "
            "it needs track_running_stats=True, or .eval() if the decoder reaches it through a closure"
        )
    if input.shape[1] != input.numel() // _ROWS:
        raise NotAnMlpError("its BatchNorm spans more than one feature")
    return Operation("norm", (running_mean, running_var, weight, bias), eps)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> None:
    if training and p > 0:
        raise NotAnMlpError("it applies dropout in eval mode")


def _softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Operation:
    if threshold < 15 or beta == 0:  # From 15 on, the switch to a straight line is lost in float32's rounding.
        raise NotAnMlpError("its softplus has a low threshold")
    return Operation(Activation.SOFTPLUS, (), beta)


def _fixed(kind: Activation) -> Reader:
    return lambda input, inplace=False: Operation(kind)


def _reads(reader: Reader, *names: str) -> dict[Any, Reader]:
    """`reader` for each function, method and in-place form that goes by one of these names."""
    places = (torch, Tensor, functional)
    found = (getattr(place, name + suffix, None) for place in places for name in names for suffix in ("", "_"))
    return {function: reader for function in found if callable(function)}


def _gelu(input: Tensor, approximate: str = "none") -> Operation:
    return Operation(Activation.GELU_TANH if approximate == "tanh" else Activation.GELU)


def _leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Operation:
    return Operation(Activation.LEAKY_RELU, (), negative_slope)


def _elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Operation:
    return Operation(Activation.ELU, (), alpha)


def _nothing(*args: Any, **kwargs: Any) -> None:
    """For functions that keep the values and their order, as long as the shape and dtype pass the watcher's checks."""


_READERS: dict[Any, Reader] = {
    functional.linear: _linear,
    functional.batch_norm: _batch_norm,
    **dict.fromkeys([functional.dropout, functional.dropout1d, functional.dropout2d], _dropout),
    **_reads(_fixed(Activation.LEAKY_RELU), "relu"),
    **_reads(_fixed(Activation.SIGMOID), "sigmoid"),
    **_reads(_fixed(Activation.TANH), "tanh"),
    **_reads(_fixed(Activation.SILU), "silu"),
    **_reads(_softplus, "softplus"),
    **_reads(_leaky_relu, "leaky_relu"),
    **_reads(_elu, "elu"),
    **_reads(_gelu, "gelu"),
    **_reads(_nothing, "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone"),
    **dict.fromkeys([Tensor.float, Tensor.to, Tensor.type_as], _nothing),
}

# These tell nothing about a tensor's values.
_QUERIES = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")
}


class _Watcher(TorchFunctionMode):
    """Follows the probe through a chain of functions, each of which takes the last one's result and nothing older."""

    def __init__(self, probe: Tensor) -> None:
        super().__init__()
        self.head = probe
        self.chain = {id(probe): probe}
        self.operations: list[Operation] = []
        self.objection: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        uses = 0 if func in _QUERIES else self._uses([*args, *kwargs.values()])
        if not uses:
            return func(*args, **kwargs)
        try:
            return self._extend(func, uses, args, kwargs)
        except NotAnMlpError as error:
            self.objection = self.objection or str(error)  # Kept in case the decoder swallows the exception.
            raise

    def _uses(self, values: Sequence[Any]) -> int:
        return sum(self._uses(v) if isinstance(v, list | tuple) else id(v) in self.chain for v in values)

    def _extend(self, func: Any, uses: int, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        name = getattr(func, "__name__", func)
        if func not in _READERS:
            raise NotAnMlpError(f"it calls {getattr(func.__self__, '__name__', name) if name == '__get__' else name}")
        if uses > 1 or not args or args[0] is not self.head:
            raise NotAnMlpError("it uses an activation more than once")
        try:
            operation = _READERS[func](*args, **kwargs)
        except TypeError:
            raise NotAnMlpError(f"it calls {name} with unusual arguments") from None
        tensors = [tensor for tensor in operation.tensors if tensor is not None] if operation else []
        if any(type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided for tensor in tensors):
            raise NotAnMlpError("its weights are not plain tensors")
        if operation and operation.kind == "linear":
            result = self.head.new_zeros(*self.head.shape[:-1], len(tensors[0]))
        else:
            result = func(*args, **kwargs)
        if any(tensor.dtype != self.head.dtype or tensor.device != self.head.device for tensor in (result, *tensors)):
            raise NotAnMlpError("it mixes dtypes or devices")
        if result.shape[:1] != (_ROWS,) or not result.is_contiguous():
            raise NotAnMlpError("it reshapes across the batch")
        if operation:
            self.operations.append(operation)
        self.head = self.chain[id(result)] = result
        return result


def _check_modules(decoder: nn.Module) -> None:
    """Hooks and customised layers must really run, and the kernels would not run them."""
    if has_global_hooks():
        raise NotAnMlpError("global module hooks are registered")
    for module in decoder.modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise NotAnMlpError("it is TorchScript")
        if any(hooks_of(module)):
            raise NotAnMlpError(f"its {type(module).__name__} has a hook")
        if isinstance(module, nn.Linear) and type(module).forward is not nn.Linear.forward:
            raise NotAnMlpError(f"{type(module).__name__} overrides Linear.forward")


def trace_mlp(decoder: nn.Module, latent_shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Trace:
    """Return what an eval-mode decoder computes, or raise `NotAnMlpError`."""
    _check_modules(decoder)
    probe = torch.zeros(_ROWS, *latent_shape, dtype=dtype, device=device)
    with _Watcher(probe) as watcher:
        output = decoder(probe)
    if watcher.objection or output is not watcher.head:
        raise NotAnMlpError(watcher.objection or "it does not return its last layer's output")
    if not any(operation.kind == "linear" for operation in watcher.operations):
        raise NotAnMlpError("it has no Linear")
    return Trace(watcher.operations, tuple(output.shape[1:]))


class _FirstLinear(TorchFunctionMode):
    """Stops a decoder at its first Linear, and notes whether that takes rows as wide as the probe's."""

    def __init__(self, probe: Tensor) -> None:
        super().__init__()
        self.probe, self.fits = probe, False

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) > 1:
            self.fits = args[0].numel() == self.probe.numel() and args[1].shape[-1] == self.probe.shape[1]
            raise NotAnMlpError
        return func(*args, **(kwargs or {}))


def begins_with_linear(decoder: nn.Module, probe: Tensor) -> bool:
    """Whether the first Linear that the decoder runs fits the rows of `probe`."""
    with _FirstLinear(probe) as watcher, suppress(NotAnMlpError, RuntimeError, ValueError, IndexError, AssertionError):
        decoder(probe)
    return watcher.fits
