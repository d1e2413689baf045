"""Finding module hooks, which must really run, and which the kernels would skip."""

from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module


def hooks_of(module: nn.Module) -> tuple[Any, ...]:
    """The module's own, live dictionaries of hooks."""
    return module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks


def has_global_hooks() -> bool:
    """Whether any hook is registered for all modules."""
    return bool(
        len(torch_module._global_forward_hooks)
        or len(torch_module._global_forward_pre_hooks)
        or len(torch_module._global_backward_hooks)
        or len(torch_module._global_backward_pre_hooks)
    )
