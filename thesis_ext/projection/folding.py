"""Turning a traced MLP into the dense layers that the kernels run."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from thesis_ext._ops.mlp import Activation, Dense
from thesis_ext.projection.recognition import Operation


def dense_layers(operations: Sequence[Operation]) -> list[Dense]:
    """Fold a traced MLP into dense layers. A BatchNorm joins the Linear before it, or else the one after."""
    first = next(operation.tensors[0] for operation in operations if operation.kind == "linear")
    assert first is not None
    layers: list[Dense] = []
    # An elementwise map, scale * h + shift, that no layer has taken in yet.
    pending: tuple[Tensor, Tensor] | None = None

    def is_open() -> bool:
        return bool(layers) and layers[-1].activation == Activation.IDENTITY

    def diagonal() -> Dense:
        zeros = first.new_zeros(len(layers[-1].bias) if layers else first.shape[1])
        scale, shift = pending or (zeros + 1, zeros)
        return Dense(scale.diag(), shift)

    for kind, tensors, parameter in operations:
        if isinstance(kind, Activation):
            layer = layers.pop() if is_open() else diagonal()
            layers.append(layer._replace(activation=kind, parameter=float(parameter)))
            pending = None
        elif kind == "linear":
            layers.append(_absorb(pending, *tensors))
            pending = None
        else:
            scale, shift = _norm_as_affine(parameter, *tensors)
            if is_open():
                layers[-1] = Dense(scale[:, None] * layers[-1].weight, scale * layers[-1].bias + shift)
            else:
                pending = (scale * pending[0], scale * pending[1] + shift) if pending else (scale, shift)
    return [*layers, diagonal()] if pending else layers


def _absorb(pending: tuple[Tensor, Tensor] | None, *tensors: Any) -> Dense:
    weight, bias = tensors
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    return Dense(weight * pending[0], bias + weight @ pending[1]) if pending else Dense(weight, bias)


def _norm_as_affine(eps: float, *tensors: Any) -> tuple[Tensor, Tensor]:
    mean, variance, weight, bias = tensors
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - mean * scale
