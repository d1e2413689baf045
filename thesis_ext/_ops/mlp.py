"""Packed MLPs, and the ops that only run one forward."""

from collections.abc import Sequence
from enum import IntEnum
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from thesis_ext._ops import cuda
from thesis_ext._ops.native import address, checked, define_op, native, workspace

MAX_WIDTH = 2**24
Kernel = Literal["solve", "decode", "nearest"]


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


class Dense(NamedTuple):
    """One layer: `activation(weight @ input + bias)`."""

    weight: Tensor
    bias: Tensor
    activation: Activation = Activation.IDENTITY
    parameter: float = 0.0  # LeakyReLU's negative slope (0 gives ReLU), ELU's alpha or softplus's beta.


class Mlp(NamedTuple):
    """An MLP as the kernels read it. Ops take its fields as their first arguments."""

    packed: Tensor
    sizes: list[int]
    activations: list[int]
    parameters: list[float]
    backward: bool

    def layout(self) -> dict[str, Any]:
        layers = list(zip(self.sizes[:-1], self.sizes[1:], self.activations, self.parameters, strict=True))
        if not layers or not all(0 < size <= MAX_WIDTH for size in self.sizes):
            raise ValueError(f"expected at least one layer, and widths from 1 to {MAX_WIDTH}, got {self.sizes}")
        return {"layers": layers, "backward": self.backward, "packed": self.packed.data_ptr()}

    def packed_size(self, layout: dict[str, Any]) -> int:
        """The floats in `packed`. Each kind of device has its own layout."""
        device = self.packed.device
        return (cuda.kernels(device) if cuda.is_gpu(device) else native).packed_mlp_size(layout)

    def launch(self, kernel: str, **fields: Any) -> None:
        """Run a kernel on this MLP, with the workspace that it asks for."""
        fields |= self.layout()
        if self.packed.nbytes != 4 * self.packed_size(fields) or not self.packed.is_contiguous():
            raise ValueError(f"the packed weights are not those of an MLP of sizes {self.sizes}")
        if cuda.is_gpu(self.packed.device):
            cuda.launch(kernel, self.packed.device, fields)
        else:
            getattr(native, kernel)(fields, torch.get_num_threads(), workspace)

    def rows(self, name: str, tensor: Tensor, *shape: int) -> Tensor:
        return checked(name, tensor, shape, torch.float32, self.packed.device)


MLP_SCHEMA = "Tensor packed, int[] sizes, int[] activations, float[] parameters, bool backward"


def layer_sizes(layers: Sequence[Dense]) -> list[int]:
    """The width of the input, and then of each layer's output."""
    return [layers[0].weight.shape[1], *(len(layer.bias) for layer in layers)]


def gpu_obstacle(kernel: Kernel, sizes: Sequence[int], device: torch.device) -> str | None:
    """Why a CUDA kernel cannot run an MLP of these sizes on this GPU; None if it can."""
    if not cuda.usable(device):
        return cuda.obstacle(device)
    layers = [(inputs, outputs, 0, 0.0) for inputs, outputs in pairwise(sizes)]
    needed = getattr(cuda.kernels(device), f"{kernel}_row_bytes")({"layers": layers, "backward": True, "packed": 0})
    if needed > (limit := cuda.shared_bytes(device)):
        return (
            f"it is too wide for this GPU: one point needs {needed:,} bytes of shared memory, and there are {limit:,}"
        )
    return None


def can_run(kernel: Kernel, layers: Sequence[Dense]) -> bool:
    """Whether a kernel can run these layers on the device that holds them."""
    device = layers[0].weight.device
    return gpu_obstacle(kernel, layer_sizes(layers), device) is None if cuda.is_gpu(device) else device.type == "cpu"


def pack_mlp(layers: Sequence[Dense], backward: bool = True) -> Mlp:
    """Copy float32 layers into the kernels' layout. Without `backward` the result can only run forward."""
    sizes = layer_sizes(layers)
    activations, parameters = [int(layer.activation) for layer in layers], [layer.parameter for layer in layers]
    mlp = Mlp(layers[0].weight.new_empty(0, dtype=torch.float32), sizes, activations, parameters, backward)
    weights = [mlp.rows("a weight", layer.weight, sizes[i + 1], sizes[i]) for i, layer in enumerate(layers)]
    biases = [mlp.rows("a bias", layer.bias, sizes[i + 1]) for i, layer in enumerate(layers)]
    mlp.packed.resize_(mlp.packed_size(mlp.layout()))
    sources = {"weights": list(map(address, weights)), "biases": list(map(address, biases))}
    if cuda.is_gpu(mlp.packed.device):
        mlp.launch("pack_mlp", **sources)
    else:
        native.pack_mlp(mlp.layout() | sources, torch.get_num_threads())
    return mlp


def quantize_mlp(mlp: Mlp) -> Tensor | None:
    """The MLP's large matrices in 16-bit integers (see csrc/cpu/quantized.h), or None if that would gain nothing."""
    size = native.quantize_mlp(mlp.layout()) if mlp.packed.is_cpu and not cuda.is_gpu(mlp.packed.device) else 0
    if size < mlp.packed.nbytes // 4:  # Less than half of the weights.
        return None
    quantized = workspace(size)
    native.quantize_mlp(mlp.layout() | {"quantized": address(quantized)})
    return quantized


def _decode_outputs(*args: Any) -> tuple[Tensor, Tensor]:
    mlp, (latents, targets) = Mlp(*args[:5]), args[5:]
    rows = latents.shape[0]
    return latents.new_empty(rows, mlp.sizes[-1]), latents.new_empty(0 if targets is None else rows)


def _decode(*args: Any) -> tuple[Tensor, Tensor]:
    mlp, (latents, targets) = Mlp(*args[:5]), args[5:]
    rows = latents.shape[0]
    latents = mlp.rows("latents", latents, rows, mlp.sizes[0])
    targets = None if targets is None else mlp.rows("targets", targets, rows, mlp.sizes[-1])
    points, squares = _decode_outputs(*args)
    mlp.launch(
        "decode",
        rows=rows,
        latents=address(latents),
        targets=address(targets),
        points=address(points),
        squares=address(squares),
    )
    return points, squares


#: The points f(latents), and their squared distances from the targets' observed (not NaN) cells.
decode = define_op(
    f"decode({MLP_SCHEMA}, Tensor latents, Tensor? targets) -> (Tensor, Tensor)", _decode, _decode_outputs
)


def _nearest_outputs(*args: Any) -> Tensor:
    queries, groups = args[5:]
    return queries.new_empty(queries.shape[0], groups, dtype=torch.int64)


def _nearest(*args: Any) -> Tensor:
    mlp, (queries, groups) = Mlp(*args[:5]), args[5:]
    if groups < 1 or mlp.sizes[-1] % groups:
        raise ValueError(f"expected a number of groups that divides {mlp.sizes[-1]}, got {groups}")
    queries = mlp.rows("queries", queries, queries.shape[0], mlp.sizes[0])
    indices = _nearest_outputs(*args)
    mlp.launch("nearest", rows=len(queries), groups=groups, queries=address(queries), indices=address(indices))
    return indices


#: For each query, the index of the smallest output in each of `groups` equal runs of outputs.
nearest = define_op(f"nearest({MLP_SCHEMA}, Tensor queries, int groups) -> Tensor", _nearest, _nearest_outputs)
