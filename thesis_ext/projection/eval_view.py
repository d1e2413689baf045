"""An eval-mode view of a module that shares its tensors.

Calling `.eval()` on the user's module and restoring it would race between threads, and `copy.deepcopy` costs more than
a small projection.
"""

from collections.abc import Mapping
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

HALF_DTYPES = (torch.float16, torch.bfloat16)

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_BOOKKEEPING = vars(nn.Module()).keys() - _REGISTRIES


class EvalView:
    """`module` computes what the original would after `.eval()`, in at least float32. The original is left as it is.

    Make it outside inference mode. `tensors` are all that the view holds, registered or not. A gradient for one of them
    belongs to the tensor at the same place in `sources`, through which autograd reaches the original.
    """

    def __init__(self, original: nn.Module, replacements: Mapping[int, Tensor] | None = None) -> None:
        """`replacements` gives tensors to use in place of the original's, by their ids."""
        self.tensors: list[Tensor] = []
        self.sources: list[Tensor] = []
        self._seen: dict[int, Any] = dict(replacements or {})
        self.module: nn.Module = self._view(original, private=False)

    def _view(self, value: Any, private: bool) -> Any:
        if id(value) in self._seen:
            return self._seen[id(value)]
        if isinstance(value, Tensor):
            return self._view_tensor(value, private)
        if isinstance(value, nn.Module):
            return self._view_module(value, private)
        if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            return MethodType(value.__func__, self._view(value.__self__, private))
        if type(value) in (list, tuple):
            return type(value)(self._view(item, private) for item in value)
        if type(value) is dict:
            return {key: self._view(item, private) for key, item in value.items()}
        return value

    def _view_tensor(self, tensor: Tensor, private: bool) -> Tensor:
        source = tensor.detach().clone() if tensor.is_inference() else tensor  # Autograd cannot save those.
        if private or source.dtype in HALF_DTYPES:
            source = source.to(torch.float32 if source.dtype in HALF_DTYPES else source.dtype, copy=True)
        # The layer's backward pass differentiates the view. That must not run the user's hooks or enter their graph.
        own = source.detach().requires_grad_() if source.grad_fn or source._backward_hooks else source
        self._seen[id(tensor)] = own
        self.tensors.append(own)
        self.sources.append(source)
        return own

    def _view_module(self, module: nn.Module, private: bool) -> nn.Module:
        if isinstance(module, torch.jit.ScriptModule):
            return self._use_script(module)
        if "_orig_mod" in module._modules:  # torch.compile's wrapper calls the original, whatever its attributes say.
            return self._view(module._modules["_orig_mod"], private)
        kind = type(module)
        # A module's own `train` may change its tensors in place, as LoRA's does, so it gets copies.
        custom = module.training and (kind.train is not nn.Module.train or kind.eval is not nn.Module.eval)
        view = self._seen[id(module)] = object.__new__(kind)
        state = vars(view)
        state.update(vars(module), training=custom)
        for name in sorted(state.keys() - _BOOKKEEPING):
            state[name] = self._view(dict(state[name]) if name in _REGISTRIES else state[name], private or custom)
        state.pop("_compiled_call_impl", None)
        if custom:
            view.eval()
        return view

    def _use_script(self, module: torch.jit.ScriptModule) -> nn.Module:
        if module.training and 'name="training"' in str(module.inlined_graph):
            raise ValueError("expected a TorchScript decoder in eval mode, got one in training mode; call .eval()")
        self._seen[id(module)] = module
        for held in (self.tensors, self.sources):
            held += [*module.parameters(), *module.buffers()]
        return module
