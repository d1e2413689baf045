"""Checks of the tensors that `CausalIB` is called with. `like` has the model's dtype and device."""

import sys
from typing import Any

import torch
from torch import Tensor

from thesis_ext._ops import cuda
from thesis_ext._ops.bottleneck import MISSING_LABEL
from thesis_ext.bottleneck.modes import can_read, is_mapped


def checked(name: str, tensor: Tensor, leading: torch.Size | None, width: int, like: Tensor) -> Tensor:
    """A (batch, steps, width) tensor, in the model's dtype."""
    _check_placement(name, tensor, like)
    shape = tensor.shape
    if len(shape) != 3 or shape[2] != width or (leading is not None and shape[:2] != leading):
        expected = "batch, steps" if leading is None else f"{leading[0]}, {leading[1]}"
        raise ValueError(f"{name} must have shape ({expected}, {width}), got {tuple(shape)}")
    return tensor if tensor.dtype == like.dtype else tensor.to(like.dtype)


def checked_targets(y: Tensor, leading: torch.Size, width: int, like: Tensor) -> Tensor:
    if isinstance(y, Tensor) and not y.is_floating_point():
        raise ValueError(
            f"y must be floating point under the Gaussian likelihood, got {y.dtype}; for class labels build the model "
            'with likelihood="categorical", and for counts pass y.float()'
        )
    return checked("y", y, leading, width, like)


def checked_labels(y: Tensor, leading: torch.Size, classes: int, mask: Tensor | None, like: Tensor) -> Tensor:
    _check_per_step("y", y, leading, like)
    if y.is_floating_point() or y.is_complex():
        raise ValueError(f"y must hold integer class labels under the categorical likelihood, got {y.dtype}")
    y = y.long()
    is_wrong = ((y < 0) | (y >= classes)) & (y != MISSING_LABEL)
    message = f"y must hold classes from 0 to {classes - 1}, or {MISSING_LABEL} for a missing label"
    # As in `cross_entropy`, a GPU checks by itself, so that a training step never waits for it.
    _refuse_any(y, is_wrong if mask is None else is_wrong & mask, message, may_wait=not cuda.is_gpu(y.device))
    return y


def checked_mask(mask: Tensor, leading: torch.Size, like: Tensor) -> Tensor:
    _check_per_step("mask", mask, leading, like)
    if mask.dtype != torch.bool:
        message = "mask must hold only True and False, or 1 and 0, since it keeps steps and does not weight them"
        _refuse_any(mask, (mask != 0) & (mask != 1), message)
    return mask.bool()


def checked_beta(beta: float | Tensor) -> float | Tensor:
    """A float, or a scalar tensor if its value cannot be read."""
    message = "beta must be finite and not negative"
    if isinstance(beta, Tensor) and not can_read(beta):
        _refuse_any(beta, ~((beta >= 0) & beta.isfinite()), message)
        return beta.detach().reshape(())
    value = float(beta.detach() if isinstance(beta, Tensor) else beta)
    if not 0 <= value <= sys.float_info.max:  # The compiler takes `< inf` for granted.
        raise ValueError(f"{message}, got {value}")
    return value


def checked_state(name: str, state: Any, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """One network's state. A decoder's single path, as the loss returns it, is the start of every path."""
    if not isinstance(state, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(state).__name__}; pass the state that this model returned")
    if state.shape != shape:
        if len(shape) != 4 or state.shape != (shape[0], 1, *shape[2:]):
            raise ValueError(
                f"{name} must have shape {shape}, got {tuple(state.shape)}; keep the model, the batch size and "
                "`samples` the same along a stream, where the loss has one sample"
            )
        state = state.expand(shape)
    return state.to(like)


def _check_placement(name: str, tensor: Tensor, like: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}; convert it with torch.as_tensor")
    if tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device} but the model is on {like.device}; move one with .to()")


def _check_per_step(name: str, tensor: Tensor, leading: torch.Size, like: Tensor) -> None:
    _check_placement(name, tensor, like)
    if tensor.shape != leading:
        raise ValueError(f"{name} must have shape {tuple(leading)}, that is (batch, steps), got {tuple(tensor.shape)}")


def _refuse_any(values: Tensor, is_wrong: Tensor, message: str, may_wait: bool = True) -> None:
    """Raises now if the values can be read, and otherwise when they are computed. `vmap` allows neither."""
    if may_wait and can_read(values):
        if is_wrong.any():
            raise ValueError(f"{message}, got {values[is_wrong][0].item()}")
    elif not is_mapped():
        torch._assert_async(~is_wrong.any(), message)
