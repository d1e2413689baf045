"""The modes of PyTorch that cannot see through a kernel, or in which a tensor's values cannot be read."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from thesis_ext._ops import cuda

_PROXY, _FAKE = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def is_transformed() -> bool:
    """Whether this call is inside a `torch.func` transform or forward-mode autograd."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_mapped() -> bool:
    """Whether this call is inside `torch.vmap`."""
    if not torch._C._are_functorch_transforms_active():
        return False
    functorch = torch._C._functorch
    return any(level.key() == functorch.TransformType.Vmap for level in functorch.get_interpreter_stack())


def is_traced() -> bool:
    """Whether `torch.jit.trace`, `make_fx`, `torch.export` or fake tensors run this call. `torch.compile` does not."""
    if torch.compiler.is_dynamo_compiling():
        return False
    if torch._C._len_torch_dispatch_stack() and any(map(torch._C._get_dispatch_mode, (_PROXY, _FAKE))):
        return True
    return torch._C._is_tracing() or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)


def can_read(tensor: Tensor) -> bool:
    """Whether the host can look at this tensor's values without failing, or breaking a compiled graph."""
    if torch.compiler.is_compiling() or is_traced() or is_mapped():
        return False
    return not (tensor.is_meta or cuda.is_capturing(tensor.device))
