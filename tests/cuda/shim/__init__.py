"""Runs the package's CUDA code paths, kernels included, on CPU tensors."""

import ctypes
import importlib.util
import sysconfig
from functools import cache
from pathlib import Path
from unittest import mock

from thesis_ext._ops import cuda

BUILD = Path(__file__).parents[3] / "build"
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
TURING_SHARED_BYTES, HOPPER_SHARED_BYTES = 64 * 1024, 227 * 1024


class Controls(ctypes.Structure):
    """`Controls` in scheduler.h."""

    _fields_ = [
        (name, ctypes.c_int64)
        for names in (
            ("multiprocessors", "shared_bytes", "load_error", "seed", "skipped_barrier", "absent_lane"),
            ("current_device", "launches", "waits", "registers"),
            ("device", "stream", "blocks", "threads", "shared_used", "barriers"),
        )
        for name in names
    ]


@cache
def load(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class ShimRuntime(cuda.Runtime):
    """A small GPU with an H100's shared memory. Set `controls` to make it another."""

    device_type = "cpu"
    needs_proof = False  # A test of a kernel must see its faults, and not the path that is taken in its place.

    def __init__(self, path):
        super().__init__()
        self.module = load("shim._cuda", path)
        self.device_index, self.current_stream, self.capturing, self.compute_capability = 0, 0, False, (9, 0)
        self.selected_index = None
        self.controls = Controls.in_dll(ctypes.CDLL(str(path)), "shim_controls")
        self.controls.__init__(2, HOPPER_SHARED_BYTES, 0, 0, -1, -1, 0, 0, 0, 128)

    def index(self, device):
        return self.device_index

    def selected(self, index):
        return mock.patch.object(self, "selected_index", index)

    def stream(self, device):
        return self.current_stream

    def is_capturing(self, device):
        return self.capturing

    def finish(self, device):
        assert not self.capturing

    def finish_all(self, device):
        assert not self.capturing

    def capability(self, device):
        return self.compute_capability

    def workspace(self, size, device):
        return super().workspace(size, device).fill_(0xFF)  # NaN, wherever it is read before it is written.
