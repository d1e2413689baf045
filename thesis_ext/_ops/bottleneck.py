"""Calls the bottleneck's kernels, after checking everything that they take on trust.

`weights` is always the encoder's eight parameters and then the decoder's, each in state-dict order.
"""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import cuda
from .native import address, checked, native, workspace

# On a GPU, every block reads a larger LSTM's weights from memory at every step, where cuDNN shares them out.
_MOST_GPU_HIDDEN = 128

# The last CPU workspace is kept for the next call. A fresh one each time costs page faults and fragments the heap.
_spare_workspace: deque[Tensor] = deque(maxlen=1)
_MOST_SPARE_BYTES = 128 << 20


class Sizes(NamedTuple):
    """The widths of the encoder and of the decoder."""

    inputs: int
    encoder_hidden: int
    encoder_head: int
    latent: int
    decoder_inputs: int
    decoder_hidden: int
    decoder_head: int
    targets: int


def can_fuse(weights: Sequence[Tensor]) -> bool:
    """Whether the kernels can run a model with these weights."""
    device = weights[0].device
    if not _are_float32_on(device, weights):
        return False
    if cuda.is_gpu(device):
        return _gpu_can_run(device, tuple([weight.shape for weight in weights]))
    return device.type == "cpu"


def _gpu_can_run(device: torch.device, shapes: tuple[torch.Size, ...]) -> bool:
    sizes = _sizes_of_shapes(shapes)
    if max(sizes.encoder_hidden, sizes.decoder_hidden) > _MOST_GPU_HIDDEN or not cuda.usable(device):
        return False
    return cuda.runtime.module.bottleneck_fits({"sizes": sizes, "weights": [0] * 16}, cuda.runtime.index(device))


# What `torch.compiler.assume_constant_result` does, without its second of importing the compiler.
_gpu_can_run._dynamo_marked_constant = True  # type: ignore[attr-defined]


def run_loss(
    x: Tensor,
    y: Tensor,
    noise: Tensor,
    mask: Tensor | None,
    side: Tensor | None,
    weights: Sequence[Tensor],
    beta: float,
    wanted: Sequence[bool],
    term_weights: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The tensors of `loss_outputs`, filled in. The gradients are of the loss, or of `term_weights · (nll, kl)`."""
    sizes, leading = _sizes(weights), x.shape[:2]
    inputs = _sequences(sizes, x, side) | {
        "y": _dense("y", y, (*leading, sizes.targets), x),
        "noise": _dense("noise", noise, (*leading, sizes.latent), x),
        "mask": None if mask is None else _dense("mask", mask, leading, x, torch.bool),
        "term_weights": None if term_weights is None else _dense("term_weights", term_weights, (2,), x),
    }
    outputs = loss_outputs(x, y, side, weights, wanted)
    names = "loss", "nll", "kl", "weight_grads", "x_grad", "y_grad", "side_grad"
    _launch("bottleneck_loss", sizes, weights, inputs | dict(zip(names, outputs, strict=True)), beta=beta)
    return outputs


def loss_outputs(
    x: Tensor, y: Tensor, side: Tensor | None, weights: Sequence[Tensor], wanted: Sequence[bool]
) -> tuple[Tensor, ...]:
    """Room for the loss, nll, kl, and the gradients of the weights (end to end), x, y and side.

    `wanted` says which of the four gradients to compute; the others are empty. The weights' come with any other.
    """
    shapes = (
        (),
        (),
        (),
        (sum(weight.numel() for weight in weights) if any(wanted) else 0,),
        x.shape if wanted[1] else (0,),
        y.shape if wanted[2] else (0,),
        side.shape if wanted[3] and side is not None else (0,),
    )
    return tuple([x.new_empty(shape) for shape in shapes])


def bottleneck_predict(
    weights: Sequence[Tensor],
    x: Tensor,
    side: Tensor | None,
    noise: Tensor,
    encoder_state: Tensor,
    decoder_state: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The mean and standard deviation over all paths, and both new states; `noise` is (steps, paths, latent)."""
    sizes, (batch, steps, _), paths = _sizes(weights), x.shape, noise.shape[1]
    if batch == 0 or paths == 0:
        raise ValueError(f"there must be at least one sequence and one path, got {batch} and {paths}")
    encoder_state = _dense("encoder_state", encoder_state, (batch, 2, sizes.encoder_hidden), x)
    decoder_state = _dense("decoder_state", decoder_state, (batch, paths, 2, sizes.decoder_hidden), x)
    mean = x.new_empty((batch, steps, sizes.targets))
    std, next_encoder, next_decoder = map(torch.empty_like, (mean, encoder_state, decoder_state))
    tensors = _sequences(sizes, x, side) | {
        "noise": _dense("noise", noise, (steps, paths, sizes.latent), x),
        "encoder_state": encoder_state,
        "decoder_state": decoder_state,
        "mean": mean,
        "std": std,
        "next_encoder_state": next_encoder,
        "next_decoder_state": next_decoder,
    }
    _launch("bottleneck_predict", sizes, weights, tensors, paths=paths)
    return mean, std, next_encoder, next_decoder


def _launch(name: str, sizes: Sizes, weights: Sequence[Tensor], tensors: dict[str, Any], **fields: Any) -> None:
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


def _sequences(sizes: Sizes, x: Tensor, side: Tensor | None) -> dict[str, Tensor | None]:
    leading, sides = x.shape[:2], sizes.decoder_inputs - sizes.latent
    x = _dense("x", x, (*leading, sizes.inputs), x)
    if leading[1] == 0:
        raise ValueError("x must have at least one step")
    if side is None and sides:
        raise ValueError(f"side is required, since the decoder reads {sides} columns beside the code")
    return {"x": x, "side": None if side is None else _dense("side", side, (*leading, sides), x)}


def _dense(name: str, tensor: Tensor, shape: Sequence[int], x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return checked(name, tensor, shape, dtype, x.device)


def _sizes(weights: Sequence[Tensor]) -> Sizes:
    return _sizes_of_shapes(tuple([weight.shape for weight in weights]))


@lru_cache(maxsize=64)
def _sizes_of_shapes(shapes: tuple[torch.Size, ...]) -> Sizes:
    widths, expected = [], []
    if [len(shape) for shape in shapes] == [2, 2, 1, 1, 2, 1, 2, 1] * 2:
        for net in shapes[:8], shapes[8:]:
            inputs, hidden, head, outputs = net[0][1], net[1][1], net[4][0], net[6][0] // 2
            widths += [inputs, hidden, head, outputs]
            expected += [(4 * hidden, inputs), (4 * hidden, hidden), (4 * hidden,), (4 * hidden,)]
            expected += [(head, hidden), (head,), (2 * outputs, head), (2 * outputs,)]
    if not widths or list(shapes) != expected or 0 in widths or widths[4] < widths[3]:
        raise ValueError(f"the weights' shapes do not fit together: {[tuple(shape) for shape in shapes]}")
    return Sizes(*widths)
