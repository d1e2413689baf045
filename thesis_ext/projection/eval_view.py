"""An eval-mode view of a module that shares its tensors.

Calling `.eval()` on the user's module and restoring it would race between threads, and `copy.deepcopy` costs more than
a small projection.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

HALF_DTYPES = (torch.float16, torch.bfloat16)


def eval_view(module: nn.Module) -> nn.Module:
    """Return a module that computes what `module.eval()` would, in at least float32, and leave `module` as it is.

    Call it outside inference mode. Gradients with respect to the view's parameters flow on to the module's.
    """
    return _view(module, {})


def _view(value: Any, seen: dict[int, Any]) -> Any:
    if id(value) in seen:
        return seen[id(value)]
    if isinstance(value, Tensor):
        return seen.setdefault(id(value), _usable(value))
    if isinstance(value, nn.Module):
        return _view_module(value, seen)
    if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
        return MethodType(value.__func__, _view(value.__self__, seen))
    if type(value) in (list, tuple):
        return type(value)(_view(item, seen) for item in value)
    if type(value) is dict:
        return {key: _view(item, seen) for key, item in value.items()}
    return value


_BOOKKEEPING = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}


def _view_module(module: nn.Module, seen: dict[int, Any]) -> nn.Module:
    if isinstance(module, torch.jit.ScriptModule):
        if module.training and 'name="training"' in str(module.inlined_graph):
            raise ValueError(
                "expected a TorchScript decoder to be in eval mode, got one in training mode; call .eval()"
            )
        return module
    if "_orig_mod" in module._modules:  # torch.compile's wrapper calls the original, whatever its own attributes say.
        return _view(module._modules["_orig_mod"], seen)
    view = seen[id(module)] = object.__new__(type(module))
    state = vars(view)
    state.update(vars(module), training=False)
    for name in state.keys() - _BOOKKEEPING:
        value = state[name]
        is_registry = name in ("_parameters", "_buffers", "_modules")
        state[name] = _view(dict(value) if is_registry else value, seen)
    state.pop("_compiled_call_impl", None)
    return view


def _usable(tensor: Tensor) -> Tensor:
    if tensor.is_inference():  # Autograd cannot save these.
        tensor = tensor.detach().clone()
    if tensor.dtype in HALF_DTYPES:
        return tensor.float()
    # The layer's backward pass differentiates the view itself, which would run the tensor's hooks a second time.
    return tensor.view_as(tensor) if tensor._backward_hooks else tensor
