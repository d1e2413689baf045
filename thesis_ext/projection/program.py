"""Turning the recorded calls of a decoder into the dense layers that the kernels run, if it is an MLP."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from thesis_ext._hooks import has_global_hooks, hooks_of
from thesis_ext._ops.mlp import MAX_WIDTH, Activation, Dense
from thesis_ext.projection.recording import Call, leaves


class NotFusedError(Exception):
    """Its message says what the decoder does that the fused kernels do not."""


ACTIVATIONS: dict[Activation, Callable[[Tensor, float], Tensor]] = {
    Activation.IDENTITY: lambda x, _: x,
    Activation.LEAKY_RELU: functional.leaky_relu,
    Activation.SIGMOID: lambda x, _: x.sigmoid(),
    Activation.TANH: lambda x, _: x.tanh(),
    Activation.SILU: lambda x, _: functional.silu(x),
    Activation.GELU: lambda x, _: functional.gelu(x),
    Activation.GELU_TANH: lambda x, _: functional.gelu(x, approximate="tanh"),
    Activation.ELU: functional.elu,
    Activation.SOFTPLUS: functional.softplus,
}


class Operation(NamedTuple):
    """A step of an MLP: "linear" (weight, bias), "norm" (mean, variance, weight, bias; eps), or an activation."""

    kind: str | Activation
    tensors: tuple[Tensor | None, ...] = ()
    parameter: float = 0.0


# Given the arguments of a call, a reader says what the call adds to the MLP. None stands for nothing.
Reader = Callable[..., Operation | None]


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Operation:
    if weight.dim() != 2 or input[0].numel() != weight.shape[1]:
        raise NotFusedError("it applies a Linear to part of a row")
    if not 0 < len(weight) <= MAX_WIDTH or (bias is not None and bias.shape != weight.shape[:1]):
        raise NotFusedError("it has a Linear of an unusual shape")
    return Operation("linear", (weight, bias))


def _batch_norm(
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Operation:
    if input.shape[1] != input[0].numel():
        raise NotFusedError("its BatchNorm spans more than one feature")
    return Operation("norm", (running_mean, running_var, weight, bias), eps)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> None:
    if training and p > 0:
        raise NotFusedError("it applies dropout in eval mode")


def _softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Operation:
    if threshold < 15 or beta == 0:  # From 15 on, the switch to a straight line is lost in float32's rounding.
        raise NotFusedError("its softplus has a low threshold")
    return Operation(Activation.SOFTPLUS, (), beta)


def _fixed(kind: Activation, input: Tensor, inplace: bool = False) -> Operation:
    return Operation(kind)


def _gelu(input: Tensor, approximate: str = "none") -> Operation:
    return Operation(Activation.GELU_TANH if approximate == "tanh" else Activation.GELU)


def _leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Operation:
    return Operation(Activation.LEAKY_RELU, (), negative_slope)


def _elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Operation:
    return Operation(Activation.ELU, (), alpha)


def _nothing(*args: Any, **kwargs: Any) -> None:
    """For functions that keep the values and their order, as long as the result's shape and dtype pass the checks."""


def _reads(reader: Reader, *names: str) -> dict[Any, Reader]:
    """`reader` for each function, method and in-place form that goes by one of these names."""
    places = (torch, Tensor, functional)
    found = (getattr(place, name + suffix, None) for place in places for name in names for suffix in ("", "_"))
    return {function: reader for function in found if callable(function)}


_READERS: dict[Any, Reader] = {
    functional.linear: _linear,
    functional.batch_norm: _batch_norm,
    **dict.fromkeys([functional.dropout, functional.dropout1d, functional.dropout2d], _dropout),
    **_reads(partial(_fixed, Activation.LEAKY_RELU), "relu"),
    **_reads(partial(_fixed, Activation.SIGMOID), "sigmoid"),
    **_reads(partial(_fixed, Activation.TANH), "tanh"),
    **_reads(partial(_fixed, Activation.SILU), "silu"),
    **_reads(_softplus, "softplus"),
    **_reads(_leaky_relu, "leaky_relu"),
    **_reads(_elu, "elu"),
    **_reads(_gelu, "gelu"),
    **_reads(_nothing, "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone"),
    **dict.fromkeys([Tensor.float, Tensor.to, Tensor.type_as], _nothing),
}


def trace(calls: Sequence[Call], latents: Tensor, points: Tensor) -> list[Operation]:
    """Follow `latents` through a chain of calls, each of which takes the last one's result and nothing older."""
    head, chain, operations = latents, {id(latents)}, []
    for call in calls:
        uses = sum(id(value) in chain for value in call.operands())
        if not uses:
            continue
        if call.function not in _READERS:
            raise NotFusedError(f"it calls {call.name}")
        if uses > 1 or not call.args or call.args[0] is not head:
            raise NotFusedError("it uses an activation more than once")
        try:
            operation = _READERS[call.function](*call.args, **call.kwargs)
        except TypeError:
            raise NotFusedError(f"it calls {call.name} with unusual arguments") from None
        _check_call(call.result, weights_of([operation] if operation else []), latents)
        if operation:
            operations.append(operation)
        head = call.result
        chain.add(id(head))
    if points is not head:
        raise NotFusedError("it does not return its last layer's output")
    if not any(operation.kind == "linear" for operation in operations):
        raise NotFusedError("it has no Linear")
    return operations


# Each of these is affine in any one of its arguments.
_AFFINE_NAMES = (
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone", "permute", "transpose"),
    *(
        "__getitem__",
        "index_select",
        "flip",
        "roll",
        "pad",
        "sum",
        "mean",
        "cumsum",
        "diff",
        "add",
        "sub",
        "neg",
        "mul",
    ),
    *("matmul", "mm", "einsum", "linear", "conv1d", "conv2d", "conv3d", "interpolate"),
    *(f"{kind}avg_pool{dims}d" for kind in ("", "adaptive_") for dims in (1, 2, 3)),
)
_AFFINE = _reads(_nothing, *_AFFINE_NAMES).keys()


def check_affine(calls: Sequence[Call], points: Tensor) -> None:
    """An operator that only resamples, blurs, selects or mixes the cells of `points` can run as a matrix."""
    derived = {id(points)}
    for call in calls:
        if uses := sum(id(value) in derived for value in call.operands()):
            if uses > 1 or call.function not in _AFFINE:
                raise NotFusedError(f"its operator calls {call.name}")
            derived.add(id(call.result))


def as_matrix(operator: Callable[[Tensor], Tensor], point: Tensor) -> Operation:
    """The affine `operator` on points like this one."""
    basis = torch.cat([torch.zeros_like(point).view(1, -1), torch.ones_like(point).flatten().diag()])
    columns = operator(basis.view(-1, *point.shape)).reshape(len(basis), -1)
    return Operation("linear", ((columns[1:] - columns[0]).T.contiguous(), columns[0].clone()))


def weights_of(operations: Sequence[Operation]) -> list[Tensor]:
    return [tensor for tensor in leaves(operation.tensors for operation in operations) if tensor is not None]


def _check_call(result: Tensor, weights: list[Tensor], latents: Tensor) -> None:
    if any(type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided for tensor in weights):
        raise NotFusedError("its weights are not plain tensors")
    if any(tensor.dtype != latents.dtype or tensor.device != latents.device for tensor in (result, *weights)):
        raise NotFusedError("it mixes dtypes or devices")
    if result.shape[:1] != latents.shape[:1] or not result.is_contiguous():
        raise NotFusedError("it reshapes across the batch")


def check_modules(modules: Sequence[nn.Module]) -> None:
    """Hooks must really run, and the kernels would not run them."""
    if has_global_hooks():
        raise NotFusedError("global module hooks are registered")
    for module in modules:
        if isinstance(module, torch.jit.ScriptModule):
            raise NotFusedError("it is TorchScript")
        if any(hooks_of(module)):
            raise NotFusedError(f"its {type(module).__name__} has a hook")


def run_operations(operations: Sequence[Operation], rows: Tensor) -> Tensor:
    """The calls that `trace` would read as these operations."""
    for kind, tensors, parameter in operations:
        weights: Any = tensors
        if isinstance(kind, Activation):
            rows = ACTIVATIONS[kind](rows, parameter)
        elif kind == "linear":
            rows = functional.linear(rows, *weights)
        else:
            rows = functional.batch_norm(rows, weights[0], weights[1], weights[2], weights[3], eps=parameter)
    return rows


def dense_layers(operations: Sequence[Operation]) -> list[Dense]:
    """Fold the operations into layers. A BatchNorm joins the Linear before it, or else the one after."""
    first: Any = next(operation.tensors[0] for operation in operations if operation.kind == "linear")
    layers: list[Dense] = []
    for kind, tensors, parameter in operations:
        is_open = bool(layers) and layers[-1].activation == Activation.IDENTITY
        if isinstance(kind, Activation):
            zeros = first.new_zeros(len(layers[-1].bias) if layers else first.shape[1])
            layer = layers.pop() if is_open else Dense(zeros + 1, zeros)
            layers.append(layer._replace(activation=kind, parameter=float(parameter)))
            continue
        layer = _affine(*tensors) if kind == "linear" else _normalisation(parameter, *tensors)
        # Two matrices stay apart, since their product may be larger than both.
        joins = is_open and 1 in (layer.weight.dim(), layers[-1].weight.dim())
        layers.append(_compose(layers.pop(), layer) if joins else layer)
    return layers


def _affine(*tensors: Any) -> Dense:
    weight, bias = tensors
    return Dense(weight, weight.new_zeros(len(weight)) if bias is None else bias)


def _normalisation(eps: float, *tensors: Any) -> Dense:
    mean, variance, weight, bias = tensors
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    return Dense(scale, (0 if bias is None else bias) - mean * scale)


def _compose(first: Dense, second: Dense) -> Dense:
    """One layer for two without activations, of which one is diagonal."""
    scales = second.weight if first.weight.dim() == 1 else second.weight[:, None]
    return Dense(scales * first.weight, second.multiply(first.bias) + second.bias)
