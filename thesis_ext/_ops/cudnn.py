"""Changing cuDNN's settings for the length of a block.

The settings belong to the process, and autograd's threads read them during a backward pass. Torch's own `flags` would
not do: it resets those that it is not given, and two threads that overlap in it restore each other's values.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

import torch

from thesis_ext._ops import cuda

_cudnn: Any = torch.backends.cudnn


class _Switch:
    """A context manager that holds a change from the first entry, by any thread, to the last exit."""

    def __init__(self, change: Callable[[ExitStack], None]) -> None:
        self._change, self._undo, self._lock, self._entries = change, ExitStack(), threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._entries:
                self._change(self._undo)
            self._entries += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._entries -= 1
            if not self._entries:
                self._undo.close()


def _assign(owner: object, name: str, value: object) -> None:
    if getattr(owner, name) != value:  # A precision that is inherited should stay so.
        setattr(owner, name, value)


def _disable(undo: ExitStack) -> None:
    undo.callback(_assign, _cudnn, "enabled", _cudnn.enabled)
    _cudnn.enabled = False


def _make_exact(undo: ExitStack) -> None:
    undo.callback(_assign, _cudnn, "deterministic", _cudnn.deterministic)
    _cudnn.deterministic = True
    for operation in (_cudnn.conv, _cudnn.rnn):
        undo.callback(_assign, operation, "fp32_precision", operation.fp32_precision)
    # Reading this older flag raises whenever it disagrees with the precisions, so it changes with them.
    with suppress(RuntimeError):
        undo.callback(setattr, _cudnn, "allow_tf32", _cudnn.allow_tf32)
        _cudnn.allow_tf32 = False
    _cudnn.conv.fp32_precision = _cudnn.rnn.fp32_precision = "ieee"


disabled = _Switch(_disable)
_exact = _Switch(_make_exact)


def exact(device: torch.device) -> AbstractContextManager[None]:
    """On a GPU, cuDNN keeps all of float32's digits and repeats its results. By default it does neither."""
    return _exact if cuda.is_gpu(device) else nullcontext()
