"""The tensors that a function can be seen to reach without running it. Only running it shows all that it reads."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from thesis_ext.projection.eval_view import Opaque, Substituted, names_in

_DEPTH = 6
_MOST_ITEMS = 1024  # A longer container is taken for a data set.


def closure_tensors(*functions: object) -> list[Tensor]:
    """Those of the modules, tensors and attributes that the functions name; the modules' come first."""
    seen: set[int] = set()
    found = [value for function in functions for value in _reach(function, frozenset(), seen, _DEPTH)]
    held = [t for value in found if isinstance(value, nn.Module) for t in (*value.parameters(), *value.buffers())]
    return [*held, *(value for value in found if isinstance(value, Tensor))]


def closure_modules(function: object) -> list[nn.Module]:
    """The modules that the function names, and their submodules."""
    found = _reach(function, frozenset(), set(), _DEPTH)
    return [module for value in found if isinstance(value, nn.Module) for module in value.modules()]


def _reach(value: Any, names: frozenset[str], seen: set[int], depth: int) -> Iterator[Tensor | nn.Module]:
    """`names` are the attributes that the code in question uses."""
    if id(value) in seen or depth < 0 or isinstance(value, type | ModuleType | Opaque):
        return
    if isinstance(value, Tensor | nn.Module):
        seen.add(id(value))
        yield value
        return
    children: list[Any] = []
    if isinstance(value, Substituted):
        children = [replacement for _, replacement in value.pairs]
    elif isinstance(value, FunctionType):
        seen.add(id(value))
        names = names_in(value.__code__)
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The cell is still empty.
                children.append(cell.cell_contents)
        children += [*(value.__defaults__ or ()), *map(value.__globals__.get, sorted(names))]
    elif isinstance(value, MethodType):
        names = names_in(value.__func__.__code__) if isinstance(value.__func__, FunctionType) else names
        children = [value.__self__, value.__func__]
    elif isinstance(value, partial):
        children = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, list | tuple | dict):
        children = list(value.values() if isinstance(value, dict) else value) if len(value) <= _MOST_ITEMS else []
    else:
        if isinstance(call := getattr(type(value), "__call__", None), FunctionType):  # noqa: B004
            names |= names_in(call.__code__)
        attributes = getattr(value, "__dict__", {})
        children = [attributes[name] for name in sorted(names) if name in attributes]
    for child in children:
        yield from _reach(child, names, seen, depth - 1)
