"""Loads the compiled module and lends it torch's threads."""

import ctypes
import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

try:
    native: Any = import_module("thesis_ext._native")
except ModuleNotFoundError as error:
    raise ImportError("thesis-ext's kernels are not built; run `pip install .` or `make install`") from error

# A look-up in torch's own module also searches the libraries that it links, wherever they were installed.
native.set_parallel_for(ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value)

# OpenMP's threads do not survive a fork: a child that opens a parallel region would wait for them for ever.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def address(tensor: Tensor | None) -> int:
    """The pointer to pass for an optional tensor."""
    return 0 if tensor is None else tensor.data_ptr()


def workspace(size: int, device: torch.device | str = "cpu") -> Tensor:
    """Uninitialised scratch memory of `size` bytes, aligned to a cache line."""
    return torch.empty(size, dtype=torch.uint8, device=device)


_library = torch.library.Library("thesis_ext", "FRAGMENT")


def define_op(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register `kernel` as `torch.ops.thesis_ext.<name>` for CPU and CUDA tensors, and return the op.

    `torch.library.custom_op` would do too, but its first call imports `torch._dynamo`, which takes over a second.
    """
    name = _library.define(schema)
    for device in ("CPU", "CUDA"):
        _library.impl(name, kernel, device)
    torch.library.register_fake(f"thesis_ext::{name}", fake, lib=_library)
    return getattr(torch.ops.thesis_ext, name).default


def checked(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return `tensor`, made contiguous, if a kernel can safely read it as described."""
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        raise ValueError(
            f"expected {name} of shape {tuple(shape)} and dtype {dtype} on {device}, "
            f"got {tuple(tensor.shape)} and {tensor.dtype} on {tensor.device}"
        )
    return tensor.contiguous()


def pointer(name: str, tensor: Tensor | None, like: Tensor, *shape: int) -> int:
    """The address of an optional, contiguous tensor of `like`'s dtype and device, and by default of its shape."""
    if tensor is None:
        return 0
    if checked(name, tensor, shape or like.shape, like.dtype, like.device) is not tensor:
        raise ValueError(f"expected {name} to be contiguous")
    return tensor.data_ptr()


def same_contents(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors hold the same numbers. On the CPU this runs at memory speed, and NaN equals NaN."""
    if a.shape != b.shape or a.dtype != b.dtype or a.device != b.device:
        return False
    if a.is_cpu and a.is_contiguous() and b.is_contiguous():
        return native.same_bytes(a.data_ptr(), b.data_ptr(), a.nbytes)
    return torch.equal(a, b)
