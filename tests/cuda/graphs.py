"""Capturing a function in a CUDA graph; and for the shim, doing the same on the CPU."""

import gc
import weakref
from contextlib import contextmanager, suppress
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from thesis_ext._ops import cuda

# Each of these makes the host wait for the device's values, which a capture forbids.
_HOST_READS = {"_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select", "_unique2"}


def capture(function, device, inputs):
    """Record `function()`, which has been called before. Returns its result, and a function that refills the result.

    `inputs` are the tensors whose contents may change between replays. They must stay where they are.
    """
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        recording = torch.cuda.graph(graph)
    else:
        graph = _Recorder()
        recording = graph.capturing()
    with recording:
        result = function()
    addresses = [tensor.data_ptr() for tensor in _tensors(inputs)]

    def replay():
        assert addresses == [tensor.data_ptr() for tensor in _tensors(inputs)], "a graph reads the old memory"
        graph.replay()

    return result, replay


@contextmanager
def cuda_api_on_the_shim():
    """`.cuda()` leaves things on the CPU, where the shim runs them, and `torch.cuda.graph` records them there."""
    with (
        mock.patch.object(torch.Tensor, "cuda", lambda tensor, device=None: tensor),
        mock.patch.multiple(torch.cuda, CUDAGraph=_Recorder, graph=_Recorder.capturing),
    ):
        yield


def _storages_at(addresses):
    """Weak references to the live storages that hold any of these addresses."""
    found = []
    for tensor in gc.get_objects():
        if type(tensor) in (torch.Tensor, torch.nn.Parameter):
            with suppress(RuntimeError):  # It has no memory of its own.
                storage = tensor.untyped_storage()
                first, size = storage.data_ptr(), storage.nbytes()
                if first and any(first <= address < first + size for address in addresses):
                    found.append(weakref.ref(storage))
    return found


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _storages(*values):
    return {tensor.untyped_storage()._cdata for tensor in _tensors(*values)}


def _copies_from_host(function, args, place):
    is_literal = function in (torch.tensor, torch.as_tensor) and not isinstance(args[0], torch.Tensor)
    return function is torch.Tensor.new_tensor or (is_literal and isinstance(place, torch.device))


class _Recorder(TorchDispatchMode):
    """As in a CUDA graph, a replay runs the same ops and launches on the same memory, and no Python between them.

    Every tensor counts as the device's, other than those that the capture makes with device="cpu" spelled out. A graph
    does not keep alive the older memory that its launches read, so a replay fails if any has been freed.
    """

    def __init__(self):
        super().__init__()
        self.steps, self.on_host, self.inside_op = [], set(), False
        self.pool = []  # Launches hold bare pointers, so whatever the capture allocates must stay.
        self.read = []

    def refuse(self, name, *values):
        if _storages(*values) - self.on_host:
            raise RuntimeError(f"{name} reads a result on the host, which is not permitted while capturing")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if name in _HOST_READS:
            self.refuse(name, args)
        if name in ("index", "index_put", "index_put_"):
            self.refuse("a Boolean index", [index for index in _tensors(args[1]) if index.dtype == torch.bool])
        with mock.patch.object(self, "inside_op", True):
            result = op(*args, **kwargs)
        if (read := _storages(args, kwargs)) and read <= self.on_host:
            self.on_host |= _storages(result)
        self.pool.append(result)
        if "empty" not in name:
            self.steps.append((op, args, kwargs, _tensors(result)))
        return result

    @contextmanager
    def capturing(self):
        recorder, launch = self, cuda.launch

        class Reads(TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                if function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu):
                    recorder.refuse(function.__name__, args)
                place = (kwargs or {}).get("device")
                if _copies_from_host(function, args, place):
                    raise RuntimeError(
                        f"{function.__name__} copies from the host, which is not permitted while capturing"
                    )
                result = function(*args, **(kwargs or {}))
                if isinstance(place, str) and place == "cpu":
                    recorder.on_host |= _storages(result)
                return result

        def recorded_launch(*args):
            if not self.inside_op:
                self.steps.append((launch, args, {}, []))
            launch(*args)

        flagged = mock.patch.object(cuda.runtime, "capturing", True)
        with mock.patch.object(cuda, "launch", recorded_launch), flagged, self, Reads():
            yield
        fields = [args[2] for op, args, _, _ in self.steps if op is launch]
        self.read = _storages_at({leaf for leaf in tree_leaves(fields) if type(leaf) is int and leaf > 2**16})

    def replay(self):
        assert all(storage() is not None for storage in self.read), "a graph reads memory that has been freed"
        with torch.no_grad():
            for op, args, kwargs, outputs in self.steps:
                for kept, new in zip(outputs, _tensors(op(*args, **kwargs)), strict=False):
                    if kept.data_ptr() != new.data_ptr():
                        kept.copy_(new)
