"""The modes of PyTorch that must see every operation, and so cannot see through a kernel."""

import torch
from torch.autograd import forward_ad

_PROXY, _FAKE = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def is_transformed() -> bool:
    """Whether this call is inside a `torch.func` transform or forward-mode autograd."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether `torch.jit.trace`, `make_fx`, `torch.export` or fake tensors run this call. `torch.compile` does not."""
    if torch.compiler.is_dynamo_compiling():
        return False
    if torch._C._len_torch_dispatch_stack() and any(map(torch._C._get_dispatch_mode, (_PROXY, _FAKE))):
        return True
    return torch._C._is_tracing() or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
