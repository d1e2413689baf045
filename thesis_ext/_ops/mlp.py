"""Packed MLPs, and the kernels that only run one forward."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from thesis_ext._ops import cuda
from thesis_ext._ops.native import address, checked, native, workspace

MAX_WIDTH = 2**24
LayerShape = tuple[int, int, int, float, bool]  # The fields of `Layer` in csrc/core/projection.h.
Kernel = Literal["search", "decode", "nearest"]


class Activation(IntEnum):
    """The values are those of `Activation` in csrc/core/activations.h."""

    IDENTITY = 0
    LEAKY_RELU = 1
    SIGMOID = 2
    TANH = 3
    SILU = 4
    GELU = 5
    GELU_TANH = 6
    ELU = 7
    SOFTPLUS = 8


class LossKind(IntEnum):
    """The values are those of `LossKind` in csrc/core/loss.h."""

    L2 = 0
    L1 = 1
    HUBER = 2


class Dense(NamedTuple):
    """One layer: `activation(weight @ input + bias)`."""

    weight: Tensor  # (outputs, inputs), or the diagonal alone.
    bias: Tensor
    activation: Activation = Activation.IDENTITY
    parameter: float = 0.0  # LeakyReLU's negative slope (0 gives ReLU), ELU's alpha or softplus's beta.

    def multiply(self, rows: Tensor) -> Tensor:
        return rows * self.weight if self.weight.dim() == 1 else rows @ self.weight.T

    def multiply_transposed(self, rows: Tensor) -> Tensor:
        return rows * self.weight if self.weight.dim() == 1 else rows @ self.weight


class Prior(NamedTuple):
    """Σ strengths·(t − means)². Each is (rows, dim), or (1, dim) for all rows, or None for zeros."""

    strengths: Tensor | None = None
    means: Tensor | None = None

    def fields(self, rows: int, dim: int, like: Tensor) -> dict[str, Any]:
        if self.strengths is None:
            return _NO_PRIOR
        strengths, strength_stride = _broadcast("prior", self.strengths, rows, dim, like)
        means, mean_stride = _broadcast("prior_mean", self.means, rows, dim, like)
        return {"strengths": strengths, "strength_stride": strength_stride, "means": means, "mean_stride": mean_stride}


_NO_PRIOR = {"strengths": 0, "strength_stride": 0, "means": 0, "mean_stride": 0}


class Observations(NamedTuple):
    """What predictions are compared with. See csrc/core/loss.h."""

    targets: Tensor  # (rows, cells), NaN where not observed.
    weights: Tensor | None = None  # (rows, cells), or (1, cells) for all rows.
    kind: LossKind = LossKind.L2
    delta: float = 0.0
    operators: Tensor | None = None  # (rows, cells, outputs), or one for all rows. Only the CPU's kernels take these.

    def fields(self, rows: int, mlp: "Mlp") -> dict[str, Any]:
        if self.targets.shape[0] != rows:
            raise ValueError(f"expected targets for {rows} rows, got {tuple(self.targets.shape)}")
        cells, operators, operator_stride = mlp.outputs, 0, 0
        if self.operators is not None:
            if mlp.on_gpu:
                raise ValueError("expected no operators, which the CUDA kernels do not apply")
            cells = self.operators.shape[1]
            flat = self.operators.view(len(self.operators), -1)
            operators, operator_stride = _broadcast("operators", flat, rows, cells * mlp.outputs, mlp.packed)
        weights, weight_stride = _broadcast("weights", self.weights, rows, cells, mlp.packed)
        return {
            "kind": self.kind,
            "delta": self.delta,
            "cells": cells,
            "targets": _broadcast("targets", self.targets, rows, cells, mlp.packed)[0],
            "weights": weights,
            "weight_stride": weight_stride,
            "operators": operators,
            "operator_stride": operator_stride,
        }


def _broadcast(name: str, tensor: Tensor | None, rows: int, width: int, like: Tensor) -> tuple[int, int]:
    """The address and row stride of an optional, contiguous matrix whose one row may serve for all."""
    if tensor is None:
        return 0, 0
    shared = tensor.shape[0] == 1
    if checked(name, tensor, (1 if shared else rows, width), like.dtype, like.device) is not tensor:
        raise ValueError(f"expected {name} to be contiguous")
    return tensor.data_ptr(), 0 if shared else width


class Mlp:
    """An MLP as the kernels read it. Make one with `pack_mlp`."""

    def __init__(
        self, layers: list[LayerShape], packed: Tensor, backward: bool, quantized: Tensor | None = None
    ) -> None:
        """`quantized` is a close approximation, which the kernels then use in place of `packed`."""
        self.layers, self.packed, self.backward, self.quantized = layers, packed, backward, quantized
        self.inputs, self.outputs, self.on_gpu = layers[0][0], layers[-1][1], cuda.is_gpu(packed.device)
        self.fields = {
            "layers": layers,
            "packed": packed.data_ptr(),
            "backward": backward,
            "quantized": address(quantized),
        }

    def launch(self, kernel: str, fields: dict[str, Any]) -> None:
        """`fields` must hold this MLP's."""
        if self.on_gpu:
            cuda.launch(kernel, self.packed.device, fields)
        else:
            getattr(native, kernel)(fields, torch.get_num_threads())

    def rows(self, name: str, tensor: Tensor) -> Tensor:
        return checked(name, tensor, (tensor.shape[0], self.inputs), torch.float32, self.packed.device)

    def __reduce__(self) -> Any:
        raise TypeError("an Mlp holds addresses, and cannot be copied")


def _unpacked(layers: Sequence[Dense], backward: bool = True) -> Mlp:
    sizes = [layers[0].weight.shape[-1], *(len(layer.bias) for layer in layers)]
    if not all(0 < size <= MAX_WIDTH for size in sizes):
        raise ValueError(f"expected widths from 1 to {MAX_WIDTH}, got {sizes}")
    shapes = [
        (inputs, len(bias), int(activation), parameter, weight.dim() == 1)
        for inputs, (weight, bias, activation, parameter) in zip(sizes, layers, strict=False)
    ]
    return Mlp(shapes, layers[0].weight.new_empty(0, dtype=torch.float32), backward)


def obstacle(kernel: Kernel, layers: Sequence[Dense]) -> str | None:
    """Why a kernel cannot run these layers on the device that holds them; None if it can."""
    device = layers[0].weight.device
    if not cuda.is_gpu(device):
        return None if device.type == "cpu" else f"it is on {device}"
    if not cuda.usable(device):
        return cuda.obstacle(device)
    needed = getattr(cuda.kernels(device), f"{kernel}_row_bytes")(_unpacked(layers).fields)
    if needed > (limit := cuda.shared_bytes(device)):
        return (
            f"it is too wide for this GPU: one point needs {needed:,} bytes of shared memory, and there are {limit:,}"
        )
    return None


def pack_mlp(layers: Sequence[Dense], backward: bool = True) -> Mlp:
    """Copy float32 layers into the kernels' layout. Without `backward` the result can only run forward."""
    mlp = _unpacked(layers, backward)
    device, weights, biases = mlp.packed.device, [], []
    for (inputs, outputs, *_, diagonal), layer in zip(mlp.layers, layers, strict=True):
        shape = (inputs,) if diagonal else (outputs, inputs)
        weights.append(checked("a weight", layer.weight, shape, torch.float32, device))
        biases.append(checked("a bias", layer.bias, shape[:1], torch.float32, device))
    size = (cuda.kernels(device) if mlp.on_gpu else native).packed_mlp_size(mlp.fields)
    mlp = Mlp(mlp.layers, mlp.packed.new_empty(size), backward)
    mlp.launch("pack_mlp", {"weights": list(map(address, weights)), "biases": list(map(address, biases)), **mlp.fields})
    return mlp


def quantize_mlp(mlp: Mlp) -> Mlp | None:
    """The MLP with its large matrices in 16-bit integers (see csrc/cpu/quantized.h); None if that gains nothing."""
    size = 0 if mlp.on_gpu else native.quantize_mlp(mlp.fields)
    if size < mlp.packed.nbytes // 4:  # Less than half of the weights.
        return None
    mlp = Mlp(mlp.layers, mlp.packed, mlp.backward, workspace(size))
    native.quantize_mlp(mlp.fields)
    return mlp


def decode(mlp: Mlp, latents: Tensor) -> Tensor:
    """The points f(latents)."""
    latents = mlp.rows("latents", latents)
    rows = latents.shape[0]
    points = latents.new_empty(rows, mlp.outputs)
    mlp.launch("decode", {"rows": rows, "latents": latents.data_ptr(), "points": points.data_ptr(), **mlp.fields})
    return points


def measure(mlp: Mlp, latents: Tensor, observed: Observations, prior: Prior) -> tuple[Tensor, Tensor, Tensor]:
    """The points f(latents), their distances from the targets, and their objectives."""
    latents = mlp.rows("latents", latents)
    rows = latents.shape[0]
    points, distances, objectives = (
        latents.new_empty(rows, mlp.outputs),
        latents.new_empty(rows),
        latents.new_empty(rows),
    )
    fields = {
        "rows": rows,
        "latents": latents.data_ptr(),
        "points": points.data_ptr(),
        "distances": distances.data_ptr(),
        "objectives": objectives.data_ptr(),
        **observed.fields(rows, mlp),
        **prior.fields(rows, mlp.inputs, latents),
        **mlp.fields,
    }
    mlp.launch("decode", fields)
    return points, distances, objectives


def nearest(mlp: Mlp, queries: Tensor, groups: int) -> Tensor:
    """For each query, the index of the smallest output in each of `groups` equal runs of outputs."""
    if groups < 1 or mlp.outputs % groups or mlp.layers[-1][-1]:
        raise ValueError(
            f"expected a last matrix whose {mlp.outputs} outputs fall into equal groups, got {groups} groups"
        )
    queries = mlp.rows("queries", queries)
    rows = queries.shape[0]
    indices = queries.new_empty(rows, groups, dtype=torch.int64)
    mlp.launch(
        "nearest",
        {"rows": rows, "groups": groups, "queries": queries.data_ptr(), "indices": indices.data_ptr(), **mlp.fields},
    )
    return indices
