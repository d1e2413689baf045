"""A device that is not the CPU, though the CPU holds its numbers. It refuses to mix the two, as a GPU does.

The shim's tensors are ordinary CPU tensors, so it cannot show a tensor left on the wrong device. This does.
"""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from thesis_ext._ops import cuda

DEVICE = torch.device("meta")  # The one other device that every build of torch can name.


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=DEVICE, **layout)
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})

    def data_ptr(self):
        return self.inner.data_ptr()

    def tolist(self):
        return self.inner.tolist()

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __repr__(self):
        return f"Elsewhere({self.inner})"


def _run(op, args, kwargs):
    name, tensors = op.overloadpacket.__name__, [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    here = [tensor for tensor in tensors if isinstance(tensor, Elsewhere)]
    if not here and kwargs.get("device") != DEVICE:
        return op(*args, **kwargs)
    # CUDA takes CPU tensors as scalars, as indices, and in copies.
    operands = [args[0], *args[2:3]] if name in ("index", "index_put", "index_put_") else tensors
    stray = [tensor for tensor in operands if not isinstance(tensor, Elsewhere) and tensor.dim()]
    if (stray and here and name != "copy_") or kwargs.get("generator") is not None:
        raise RuntimeError(f"{op} expected all its tensors and its generator to be on one device")

    stays = kwargs.get("device") in (None, DEVICE)
    crosses = (name == "_to_copy" and not (here and stays)) or (name == "copy_" and len(here) == 1)
    if cuda.runtime.capturing and (crosses or stray):
        raise RuntimeError(f"{op} copies between the host and the device, which is not permitted while capturing")
    if kwargs.get("device") == DEVICE:
        kwargs = kwargs | {"device": torch.device("cpu")}
    inner_args, inner_kwargs = tree_map_only(Elsewhere, lambda tensor: tensor.inner, (args, kwargs))
    with mock.patch.object(cuda.runtime, "device_type", "cpu"):  # The package's own ops now see CPU tensors.
        result = op(*inner_args, **inner_kwargs)
    if name in ("resize_", "squeeze_", "unsqueeze_", "t_", "transpose_", "as_strided_"):
        with torch._C._DisableTorchDispatch():
            args[0].resize_(result.untyped_storage().nbytes() // result.itemsize)
            args[0].as_strided_(result.shape, result.stride(), result.storage_offset())
    originals = {id(getattr(tensor, "inner", tensor)): tensor for tensor in tensors}

    def wrap(value):
        if not isinstance(value, torch.Tensor) or not stays:
            return value
        return originals[id(value)] if op._schema.is_mutable and id(value) in originals else Elsewhere(value)

    return tree_map(wrap, result)


class _Ops(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})


class _Literals(TorchFunctionMode):
    """Torch would drop the numbers of a literal made on the meta device before any op saw them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": None}).to(DEVICE)
        if function is torch.Tensor.new_tensor and args[0].device == DEVICE:
            return torch.tensor(args[1], dtype=args[0].dtype).to(DEVICE)
        if function is torch.Tensor.__setitem__ and not isinstance(args[2], torch.Tensor):
            args = *args[:2], torch.tensor(args[2], dtype=args[0].dtype)
        return function(*args, **kwargs)


@contextmanager
def other_device(shim):
    """Yields the device. The shim's kernels run its tensors, and the CPU's kernels run the CPU's."""
    plain = mock.patch("thesis_ext.projection.tracing.steps.Tensor", Elsewhere)  # Other subclasses are not fused.
    with mock.patch.object(shim, "device_type", DEVICE.type), plain, _Ops(), _Literals():
        yield DEVICE
