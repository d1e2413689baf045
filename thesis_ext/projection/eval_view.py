"""Views of the user's functions: in eval mode, and with other tensors in place of their own.

Calling `.eval()` on the user's module and restoring it would race between threads, and `copy.deepcopy` costs more than
a small projection.
"""

import copy
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from thesis_ext._ops import cuda, cudnn
from thesis_ext.projection.recording import map_leaves

HALF_DTYPES = (torch.float16, torch.bfloat16)

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_BOOKKEEPING = vars(nn.Module()).keys() - _REGISTRIES


class Opaque(nn.Module):
    """A module that views leave as it is: a layer may be an attribute of the model whose method it inverts."""


class EvalView:
    """Makes views that compute what the originals would after `.eval()`, in at least float32, and share their tensors.

    It follows modules, their bound methods, partials and containers; other functions only with `copy`. The originals
    are left as they are. Use it outside inference mode.
    """

    def __init__(self, replacements: Mapping[int, Tensor] | None = None, copy: bool = False) -> None:
        """`replacements` gives tensors to use in place of others, by their ids. With `copy` no tensor is shared."""
        self.tensors: list[Tensor] = []  # The parameters and buffers of the views so far.
        self.modules: list[nn.Module] = []
        self._seen: dict[int, Any] = dict(replacements or {})
        self._copy = copy

    def __call__(self, value: Any, private: bool = False) -> Any:
        if id(value) in self._seen:
            return self._seen[id(value)]
        if isinstance(value, Tensor):
            return self._seen.setdefault(id(value), self._view_tensor(value, private))
        if isinstance(value, nn.Module) and not isinstance(value, Opaque):
            return self._view_module(value, private)
        if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            return MethodType(value.__func__, self(value.__self__, private))
        if isinstance(value, FunctionType):
            return self._copy_function(value) if self._copy else _view_function(value)
        if type(value) is partial:
            return partial(self(value.func, private), *self(value.args, private), **self(value.keywords, private))
        if type(value) in (list, tuple, dict):
            items = value.values() if type(value) is dict else value
            views = [self(item, private) for item in items]
            if not self._copy and all(map(operator.is_, views, items)):
                return value
            return dict(zip(value, views, strict=True)) if type(value) is dict else type(value)(views)
        return value

    def _view_tensor(self, tensor: Tensor, private: bool) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            raise ValueError("expected an initialised decoder, got one with lazy layers; call it once first")
        if self._copy or tensor.is_inference():  # Autograd cannot save an inference tensor.
            clone = tensor.detach().clone()
            tensor = nn.Parameter(clone, False) if isinstance(tensor, nn.Parameter) else clone
        if private or tensor.dtype in HALF_DTYPES:
            return tensor.to(torch.float32 if tensor.dtype in HALF_DTYPES else tensor.dtype, copy=True)
        return tensor

    def _view_module(self, module: nn.Module, private: bool) -> nn.Module:
        if "_orig_mod" in module._modules:  # torch.compile's wrapper calls the original, whatever its attributes say.
            return self(module._modules["_orig_mod"], private)
        if isinstance(module, torch.jit.ScriptModule):
            return self._use_script(module)
        kind = type(module)
        # A module's own `train` may change its tensors in place, as LoRA's does, so it gets copies.
        custom = module.training and (kind.train is not nn.Module.train or kind.eval is not nn.Module.eval)
        view = self._seen[id(module)] = object.__new__(kind)
        self.modules.append(view)
        state = vars(view)
        state.update(vars(module), training=custom)
        for name in sorted(state.keys() - _BOOKKEEPING):
            state[name] = self(dict(state[name]) if name in _REGISTRIES else state[name], private or custom)
        if self._copy:  # Hooks that are added later are not the copy's.
            state.update({name: copy.copy(state[name]) for name in _BOOKKEEPING & state.keys()})
        state.pop("_compiled_call_impl", None)
        if _is_cudnn_recurrence(view) and not self._copy:  # A copy may be moved or saved, and is viewed again to run.
            state["forward"] = partial(_without_cudnn, view.forward)
        if custom:
            view.eval()
        self.tensors += [
            tensor for tensor in (*view._parameters.values(), *view._buffers.values()) if tensor is not None
        ]
        return view

    def _copy_function(self, function: FunctionType) -> FunctionType:
        """With the variables of its closure, and the modules and tensors among its globals, as they are now."""
        used = names_in(function.__code__) & function.__globals__.keys()
        named = {
            name: self(value)
            for name in sorted(used)
            if isinstance(value := function.__globals__[name], Tensor | nn.Module)
        }
        if not (named or function.__closure__):
            return function
        cells = tuple(CellType() for _ in function.__closure__ or ())
        twin = self._seen[id(function)] = FunctionType(
            function.__code__, function.__globals__ | named, None, None, cells
        )
        twin.__defaults__, twin.__kwdefaults__ = self(function.__defaults__), self(function.__kwdefaults__)
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            if original != CellType():  # It may still be empty.
                cell.cell_contents = self(original.cell_contents)
        return twin

    def _use_script(self, module: torch.jit.ScriptModule) -> nn.Module:
        if module.training and 'name="training"' in str(module.inlined_graph):
            raise ValueError("expected a TorchScript decoder in eval mode, got one in training mode; call .eval()")
        view = self._seen[id(module)] = copy.deepcopy(module) if self._copy else module
        self.modules.append(view)
        self.tensors += [*view.parameters(), *view.buffers()]
        return view


def _is_cudnn_recurrence(module: nn.Module) -> bool:
    """cuDNN's recurrent layers have no derivative in eval mode, and no second one in any mode. Torch's own have."""
    return isinstance(module, nn.RNNBase) and any(cuda.is_gpu(weight.device) for weight in module.parameters())


def _without_cudnn(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with cudnn.disabled:
        return function(*args, **kwargs)


def _view_function(function: FunctionType) -> Callable[..., Any]:
    from thesis_ext.projection.closures import closure_modules  # It imports this module.

    return partial(_without_cudnn, function) if any(map(_is_cudnn_recurrence, closure_modules(function))) else function


def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that the code uses."""
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(code.co_names).union(*inner)


class Substituted:
    """A function that reads the second tensor of each pair wherever it would read the first, as through a closure."""

    def __init__(self, function: Callable[..., Tensor], pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        self.function, self.pairs = function, pairs  # Holding the originals keeps their ids from being reused.
        self.replacements = by_id(pairs)

    def __call__(self, *args: Tensor) -> Tensor:
        with _Substitution(self.replacements):
            return self.function(*args)


def by_id(pairs: Iterable[tuple[Tensor, Tensor]]) -> dict[int, Tensor]:
    return {id(original): replacement for original, replacement in pairs}


class _Substitution(TorchFunctionMode):
    def __init__(self, replacements: Mapping[int, Tensor]) -> None:
        super().__init__()
        self.replacements = replacements

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        args, named = map_leaves(self._replace, (tuple(args), kwargs or {}))
        return func(*args, **named)

    def _replace(self, value: Any) -> Any:
        return self.replacements.get(id(value), value)
