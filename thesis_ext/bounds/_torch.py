"""What a PyTorch learner needs. Nothing here imports torch, which would add seconds to the start of every worker."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def is_module(value: Any) -> bool:
    """Whether `value` is a `torch.nn.Module`."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def detached(value: Any) -> Any:
    """`value` with its tensors out of the autograd graph."""
    return _map_tensors(lambda tensor: tensor.detach(), value)


def to_numpy(value: Any) -> Any:
    """`value` with its tensors as arrays. Floats become float64, since NumPy lacks some of torch's types."""
    return _map_tensors(
        lambda tensor: (tensor.cpu().double() if tensor.is_floating_point() else tensor).numpy(force=True), value
    )


@contextmanager
def eval_mode(model: Any) -> Iterator[None]:
    """Hold a module in eval mode, in which a row's loss does not depend on the rest of its batch."""
    modes = [(module, module.training) for module in model.modules()] if is_module(model) else []
    if modes:
        model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def one_thread() -> Iterator[None]:
    """Limit torch's own pools of threads, such as that of the MKL built into it, which threadpoolctl cannot see."""
    torch = sys.modules.get("torch")
    if torch is None:
        yield
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch is None:
        return value
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(function, part) for part in value)
    return function(value) if isinstance(value, torch.Tensor) else value
