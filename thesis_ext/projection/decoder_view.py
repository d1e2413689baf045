"""The user's decoder as it is at one call."""

import itertools
import operator
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from thesis_ext._hooks import has_global_hooks, hooks_of
from thesis_ext._ops import cuda
from thesis_ext._ops.mlp import gpu_obstacle, layer_sizes
from thesis_ext.projection.engines import FlatDecoder
from thesis_ext.projection.eval_view import EvalView
from thesis_ext.projection.folding import dense_layers
from thesis_ext.projection.recognition import NotAnMlpError, Trace, trace_mlp


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Turns autocast off: a line search needs more digits than half precision has."""
    active = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if active else nullcontext()


class DecoderView:
    """The decoder in eval mode, with its dtype, its device and, if it is an MLP, its trace."""

    def __init__(
        self,
        decoder: nn.Module,
        latent_shape: tuple[int, ...],
        like: Tensor,
        replacements: Mapping[int, Tensor] | None = None,
    ) -> None:
        """A decoder with no parameters or buffers takes its dtype and device from `like`. See also `EvalView`."""
        view = EvalView(decoder, replacements)
        module, self.tensors, self.sources = view.module, view.tensors, view.sources
        self.flat = FlatDecoder(module, latent_shape)
        self.buffers = list(module.buffers())
        registered = itertools.chain(module.parameters(), self.buffers)
        first = next((tensor for tensor in registered if tensor.is_floating_point()), like)
        self.dtype = torch.float64 if first.dtype == torch.float64 else torch.float32
        self.device = first.device
        self.trace: Trace | None = None
        self.obstacle: str | None = None  # Why the fused kernels cannot run it.
        try:
            with torch.no_grad():
                self.trace = trace_mlp(module, latent_shape, self.dtype, self.device)
        except NotAnMlpError as error:
            self.obstacle = str(error)
        if self.obstacle is None and self.dtype != torch.float32:
            self.obstacle = f"it is in {self.dtype}"
        if self.obstacle is None and self.trace is not None:
            self.obstacle = _device_obstacle(self.trace, self.device)

        # Only a view that shares every tensor, of a module with no code of the user's, can outlive the call.
        fingerprint = _fingerprint(decoder) if self.obstacle is None else []
        self.lasts = bool(fingerprint) and {*map(id, self.tensors)} <= {*map(id, fingerprint)}
        self._fingerprint, self._forms = fingerprint, _forms(self.tensors)

    def still_describes(self, decoder: nn.Module) -> bool:
        """Whether a new view would equal this one, which `lasts`. Asking is quicker than making one."""
        before, now = self._fingerprint, _fingerprint(decoder)
        if len(before) != len(now) or has_global_hooks():
            return False
        return all(map(operator.is_, before, now)) and self._forms == _forms(self.tensors)


def _device_obstacle(trace: Trace, device: torch.device) -> str | None:
    if not cuda.is_gpu(device):
        return None if device.type == "cpu" else f"it is on {device}"
    with torch.no_grad():
        return gpu_obstacle("solve", layer_sizes(dense_layers(trace.operations)), device)


def _fingerprint(decoder: nn.Module) -> list[object]:
    """The objects that decide what a tree of torch's own modules computes; empty for any other module."""
    found: list[object] = []
    modules: list[Any] = [decoder]
    for module in modules:
        kind, state = type(module), vars(module)
        if not kind.__module__.startswith("torch.nn.modules.") or "forward" in state:
            return []
        found += (kind, kind.forward, *state.values(), *module._parameters.values(), *module._buffers.values())
        for hooks in hooks_of(module):
            found += hooks.values()
        modules += [child for child in module._modules.values() if child is not None]
    return found


def _forms(tensors: list[Tensor]) -> list[object]:
    """What `.to()`, `.data =` and `register_hook` change without replacing a tensor."""
    return [(tensor.dtype, tensor.device, tensor.shape, bool(tensor._backward_hooks)) for tensor in tensors]
