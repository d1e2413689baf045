"""Calls the bottleneck's kernels, after checking everything that they take on trust.

`weights` is always the encoder's parameters and then the decoder's, each in state-dict order.
"""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import cuda
from .native import address, checked, native, workspace

MISSING_LABEL = -100  # As `kMissingLabel` in csrc/core/categorical.h.
MOST_LAYERS = 8  # As `kMaxLstmLayers` in csrc/core/bottleneck.h.
# On a GPU, every block reads a larger LSTM's weights from memory at every step, where cuDNN shares them out.
_MOST_GPU_HIDDEN = 128

# The last CPU workspace is kept for the next call. A fresh one each time costs page faults and fragments the heap.
_spare_workspace: deque[Tensor] = deque(maxlen=1)
_MOST_SPARE_BYTES = 128 << 20

# The kernel's names for the results of `run_loss`.
_LOSS_RESULTS = "loss", "nll", "kl", "encoder_state.end", "decoder_state.end"
_LOSS_GRADS = "weight_grads", "x_grad", "y_grad", "side_grad", "encoder_state.start_grad", "decoder_state.start_grad"


# These two have methods and no properties, since torch 2.10 cannot compile a named tuple's property.
class Sizes(NamedTuple):
    """The sizes of the encoder or of the decoder."""

    inputs: int
    hidden: int
    layers: int
    head: int
    outputs: int  # Means and raw standard deviations together, or logits.

    def state(self) -> tuple[int, int]:
        """The shape of one sequence's state: h and c of each layer in turn."""
        return 2 * self.layers, self.hidden


class LossInputs(NamedTuple):
    """The tensors that the loss reads. Those that it can differentiate come first."""

    x: Tensor
    y: Tensor  # Class labels if it is int64.
    side: Tensor | None
    encoder_state: Tensor | None  # (batch, *Sizes.state())
    decoder_state: Tensor | None  # (batch, 1, *Sizes.state())
    noise: Tensor
    mask: Tensor | None

    def differentiable(self) -> tuple[Tensor | None, ...]:
        return self.x, self.y, self.side, self.encoder_state, self.decoder_state


def kernel_obstacle(weights: Sequence[Tensor]) -> str | None:
    """Why the kernels cannot run a model with these weights; None if they can."""
    device = weights[0].device
    if not _are_float32_on(device, weights):
        return "the weights are not all float32, on one device"
    if cuda.is_gpu(device):
        return _gpu_obstacle(device, tuple([weight.shape for weight in weights]))
    return None if device.type == "cpu" else f"there are no kernels for {device.type}"


def _gpu_obstacle(device: torch.device, shapes: tuple[torch.Size, ...]) -> str | None:
    sizes = _checked_sizes(shapes)
    if any(network.layers > 1 or network.hidden > _MOST_GPU_HIDDEN for network in sizes):
        return f"on a GPU, cuDNN runs stacked layers and hidden sizes over {_MOST_GPU_HIDDEN}"
    if not cuda.usable(device, "bottleneck"):
        return cuda.obstacle(device, "bottleneck")
    fields = {"sizes": sizes, "weights": [0] * len(shapes), "categorical": False}
    fits = cuda.runtime.module.bottleneck_fits(fields, cuda.runtime.index(device))
    return None if fits else "the layers are too wide for the GPU's shared memory"


# What `torch.compiler.assume_constant_result` does, without its second of importing the compiler.
_gpu_obstacle._dynamo_marked_constant = True  # type: ignore[attr-defined]


def run_loss(
    inputs: LossInputs,
    weights: Sequence[Tensor],
    beta: float,
    wanted: Sequence[bool],
    term_weights: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The tensors of `loss_outputs`, filled in. The gradients are of the loss, or of `term_weights · (nll, kl)`."""
    x, y, side, encoder_state, decoder_state, noise, mask = inputs
    sizes, leading, categorical = _sizes(weights), x.shape[:2], y.dtype == torch.int64
    y_shape = leading if categorical else (*leading, _targets(sizes[1], categorical))
    tensors = _sequences(sizes, x, side, encoder_state, decoder_state, 1) | {
        "y": _dense("y", y, y_shape, x, torch.int64 if categorical else torch.float32),
        "noise": _dense("noise", noise, (*leading, sizes[0].outputs // 2), x),
        "mask": _dense("mask", mask, leading, x, torch.bool),
        "term_weights": _dense("term_weights", term_weights, (2,), x),
    }
    outputs = loss_outputs(inputs, weights, wanted, sizes)
    tensors |= zip(_LOSS_RESULTS + _LOSS_GRADS, outputs, strict=True)
    # `torch.set_float32_matmul_precision` sets this, and its getter raises once a backend has been set by itself.
    precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    # Rounding in the forward pass moves ReLUs across their kinks, which changes gradients by far more than it does in
    # the backward pass. So "high" rounds the backward pass alone, and "medium" both.
    rounding = {"quantize_backward": precision in ("tf32", "bf16"), "quantize_forward": precision == "bf16"}
    _launch("bottleneck_loss", sizes, weights, tensors, categorical=categorical, beta=beta, **rounding)
    return outputs


def loss_outputs(
    inputs: LossInputs, weights: Sequence[Tensor], wanted: Sequence[bool], sizes: tuple[Sizes, Sizes]
) -> tuple[Tensor, ...]:
    """Room for the loss, nll, kl, both last states, and the gradients of the weights and of `inputs.differentiable()`.

    `wanted` says which gradients to compute; the others are empty. The weights', end to end, come with any other.
    """
    batch = inputs.x.shape[0]
    shapes = [(), (), (), (batch, *sizes[0].state()), (batch, 1, *sizes[1].state())]
    shapes.append((sum(weight.numel() for weight in weights) if any(wanted) else 0,))
    for tensor, used in zip(inputs.differentiable(), wanted[1:], strict=True):
        shapes.append(tensor.shape if used and tensor is not None and tensor.is_floating_point() else (0,))
    return tuple([inputs.x.new_empty(shape) for shape in shapes])


def bottleneck_predict(
    weights: Sequence[Tensor],
    categorical: bool,
    x: Tensor,
    side: Tensor | None,
    noise: Tensor,
    encoder_state: Tensor | None,
    decoder_state: Tensor | None,
) -> tuple[Tensor, ...]:
    """The mean and standard deviation over all paths, and both new states; `noise` is (steps, paths, latent)."""
    sizes, (batch, steps, _), paths = _sizes(weights), x.shape, noise.shape[1]
    if batch == 0 or paths == 0:
        raise ValueError(f"there must be at least one sequence and one path, got {batch} and {paths}")
    mean = x.new_empty((batch, steps, _targets(sizes[1], categorical)))
    outputs = {
        "mean": mean,
        "std": torch.empty_like(mean),
        "encoder_state.end": x.new_empty((batch, *sizes[0].state())),
        "decoder_state.end": x.new_empty((batch, paths, *sizes[1].state())),
    }
    tensors = _sequences(sizes, x, side, encoder_state, decoder_state, paths) | outputs
    tensors["noise"] = _dense("noise", noise, (steps, paths, sizes[0].outputs // 2), x)
    _launch("bottleneck_predict", sizes, weights, tensors, categorical=categorical, paths=paths)
    return tuple(outputs.values())


def _launch(
    name: str, sizes: tuple[Sizes, Sizes], weights: Sequence[Tensor], tensors: dict[str, Any], **fields: Any
) -> None:
    x = tensors["x"]
    device = x.device
    if not _are_float32_on(device, weights):
        raise ValueError(f"the weights must be float32 and on {device}")
    dense_weights = [weight.contiguous() for weight in weights]
    fields |= {key: address(tensor) for key, tensor in tensors.items()}
    fields |= {
        "sizes": sizes,
        "weights": [weight.data_ptr() for weight in dense_weights],
        "batch": x.shape[0],
        "steps": x.shape[1],
        "threads": torch.get_num_threads(),
    }
    if cuda.is_gpu(device):
        cuda.launch(name, device, fields)
    elif x.is_cpu:
        _launch_on_cpu(name, fields)
    else:
        raise ValueError(f"{name} has kernels for the CPU and for CUDA, but x is on {device}")


def _launch_on_cpu(name: str, fields: dict[str, Any]) -> None:
    try:
        scratch = _spare_workspace.pop()  # Atomic, so no two threads get the same one.
    except IndexError:
        scratch = workspace(0)

    def allocate(size: int) -> Tensor:
        nonlocal scratch
        if scratch.numel() < size:
            scratch = workspace(size)
        return scratch

    getattr(native, name)(fields, allocate)
    if scratch.numel() <= _MOST_SPARE_BYTES:
        _spare_workspace.append(scratch)


def _are_float32_on(device: torch.device, weights: Sequence[Tensor]) -> bool:
    return all(weight.dtype == torch.float32 and weight.device == device for weight in weights)


def _sequences(
    sizes: tuple[Sizes, Sizes],
    x: Tensor,
    side: Tensor | None,
    encoder_state: Tensor | None,
    decoder_state: Tensor | None,
    paths: int,
) -> dict[str, Tensor | None]:
    (encoder, decoder), (batch, steps) = sizes, x.shape[:2]
    sides = decoder.inputs - encoder.outputs // 2
    if steps == 0:
        raise ValueError("x must have at least one step")
    if side is None and sides:
        raise ValueError(f"side is required, since the decoder reads {sides} columns beside the code")
    return {
        "x": _dense("x", x, (batch, steps, encoder.inputs), x),
        "side": _dense("side", side, (batch, steps, sides), x),
        "encoder_state.start": _dense("encoder_state", encoder_state, (batch, *encoder.state()), x),
        "decoder_state.start": _dense("decoder_state", decoder_state, (batch, paths, *decoder.state()), x),
    }


def _dense(
    name: str, tensor: Tensor | None, shape: Sequence[int], x: Tensor, dtype: torch.dtype = torch.float32
) -> Tensor | None:
    return None if tensor is None else checked(name, tensor, tuple(shape), dtype, x.device)


def _targets(decoder: Sizes, categorical: bool) -> int:
    if not categorical and decoder.outputs % 2:
        raise ValueError(f"a Gaussian's head must have an even number of outputs, got {decoder.outputs}")
    return decoder.outputs if categorical else decoder.outputs // 2


def _sizes(weights: Sequence[Tensor]) -> tuple[Sizes, Sizes]:
    return _checked_sizes(tuple([weight.shape for weight in weights]))


def read_sizes(shapes: Sequence[Sequence[int]]) -> list[Sizes]:
    """The sizes of each network among the weights' shapes. They come in fours: an LSTM layer's, or a head's."""
    sizes, first = [], 0
    for at in range(4, len(shapes), 4):
        if len(shapes[at + 1]) == 1:  # A head's second is a bias.
            inputs, hidden = shapes[first][1], shapes[first + 1][1]
            sizes.append(Sizes(inputs, hidden, (at - first) // 4, shapes[at][0], shapes[at + 2][0]))
            first = at + 4
    return sizes


@lru_cache(maxsize=64)
def _checked_sizes(shapes: tuple[torch.Size, ...]) -> tuple[Sizes, Sizes]:
    try:
        encoder, decoder = read_sizes(shapes)
    except (IndexError, ValueError):
        pass
    else:
        is_whole = list(shapes) == _shapes_of(encoder) + _shapes_of(decoder) and 0 not in encoder + decoder
        if is_whole and encoder.outputs % 2 == 0 and decoder.inputs >= encoder.outputs // 2:
            return encoder, decoder
    raise ValueError(f"the weights' shapes do not fit together: {[tuple(shape) for shape in shapes]}")


def _shapes_of(sizes: Sizes) -> list[tuple[int, ...]]:
    inputs, hidden, layers, head, outputs = sizes
    shapes: list[tuple[int, ...]] = []
    for layer in range(layers):
        shapes += [(4 * hidden, hidden if layer else inputs), (4 * hidden, hidden), (4 * hidden,), (4 * hidden,)]
    return [*shapes, (head, hidden), (head,), (outputs, head), (outputs,)]
