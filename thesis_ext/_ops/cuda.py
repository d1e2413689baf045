"""The CUDA kernels' module: whether it can run on a device, and launching its kernels there."""

import warnings
from functools import cached_property
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from thesis_ext._ops.native import workspace

_REINSTALL = "reinstall thesis-ext (pip install --force-reinstall --no-deps --no-cache-dir ...)"
_OLD_DRIVER = ("cudaErrorInsufficientDriver", "cudaErrorUnsupportedPtxVersion", "cudaErrorCallRequiresNewerDriver")
_NOT_BUILT_FOR = ("cudaErrorNoKernelImageForDevice", "cudaErrorInvalidDeviceFunction")


class Runtime:
    """The compiled module, and what it asks of torch. The tests replace it with one that runs on the CPU."""

    device_type = "cuda"

    def __init__(self) -> None:
        self.obstacles: dict[int, str | None] = {}
        self.warned: set[str] = set()

    @cached_property
    def module(self) -> Any:
        """`thesis_ext._cuda`, or None if the build had no CUDA."""
        try:
            return import_module("thesis_ext._cuda")
        except ModuleNotFoundError:
            return None

    def index(self, device: torch.device) -> int:
        return torch.cuda.current_device() if device.index is None else device.index

    def stream(self, device: torch.device) -> int:
        return torch.cuda.current_stream(device).cuda_stream

    def is_capturing(self, device: torch.device) -> bool:
        with torch.cuda.device(device):
            return torch.cuda.is_current_stream_capturing()

    def finish(self, device: torch.device) -> None:
        """Wait for the work on the current stream."""
        torch.cuda.current_stream(device).synchronize()

    def finish_all(self, device: torch.device) -> None:
        """Wait for the work on every stream."""
        torch.cuda.synchronize(device)

    def capability(self, device: torch.device) -> tuple[int, int]:
        return torch.cuda.get_device_capability(device)

    def workspace(self, size: int, device: torch.device) -> Tensor:
        return workspace(size, device)


runtime = Runtime()


def is_gpu(device: torch.device) -> bool:
    """Whether tensors on `device` are for the CUDA kernels. Ask this before asking whether they are on the CPU."""
    return device.type == runtime.device_type


def is_capturing(device: torch.device) -> bool:
    """Whether work for `device` is being recorded into a CUDA graph, so that no result can be read."""
    return is_gpu(device) and runtime.is_capturing(device)


def obstacle(device: torch.device) -> str | None:
    """Why the CUDA kernels cannot run on this GPU, and what to do about it; None if they can."""
    index = runtime.index(device)
    if index not in runtime.obstacles:
        runtime.obstacles[index] = _diagnose(device, index)
    return runtime.obstacles[index]


def usable(device: torch.device) -> bool:
    """Whether `device` is a GPU that can run the kernels. Each reason why one cannot is given in one warning."""
    if not is_gpu(device):
        return False
    reason = obstacle(device)
    if reason is not None and reason not in runtime.warned:
        runtime.warned.add(reason)
        warnings.warn(f"thesis-ext is using its slower autograd path on {device}, because {reason}", stacklevel=2)
    return reason is None


def kernels(device: torch.device) -> Any:
    """The compiled module, for a GPU that can run it."""
    if (reason := obstacle(device)) is not None:
        raise RuntimeError(f"thesis-ext cannot use its CUDA kernels on {device}, because {reason}")
    return runtime.module


def shared_bytes(device: torch.device) -> int:
    """The most shared memory that one block can have."""
    return kernels(device).shared_bytes(runtime.index(device))


def launch(kernel: str, device: torch.device, fields: dict[str, Any]) -> None:
    """Queue a kernel on the device's current stream, with the workspace that it asks for."""
    module, index = kernels(device), runtime.index(device)
    run = getattr(module, kernel)
    # Torch hands freed memory only to later work on the same stream, so the workspace need not outlive this call.
    scratch = runtime.workspace(max(1, run(fields, module.Launch(index, 0, 0))), device)
    run(fields, module.Launch(index, runtime.stream(device), scratch.data_ptr()))


def _diagnose(device: torch.device, index: int) -> str | None:
    module = runtime.module
    if torch.version.hip:
        return "the kernels need an NVIDIA GPU, and this PyTorch is for ROCm"
    if module is None:
        return f"the package was built without CUDA; put nvcc 12+ on PATH, set THESIS_EXT_CUDA=1 and {_REINSTALL}"
    error = module.probe(index)
    if error in _OLD_DRIVER:
        return (
            f"the NVIDIA driver is too old for CUDA {module.toolkit}, which built the kernels; update the driver, or "
            f"put an nvcc no newer than the CUDA version that nvidia-smi shows on PATH and {_REINSTALL}"
        )
    if error in _NOT_BUILT_FOR:
        major, minor = runtime.capability(device)
        if (major, minor) < (7, 5):
            return f"the kernels need compute capability 7.5 or later, and this GPU has {major}.{minor}"
        return (
            f"the kernels were built for '{module.architectures}', and this GPU is sm_{major}{minor}; "
            f"set TORCH_CUDA_ARCH_LIST={major}.{minor} and {_REINSTALL}"
        )
    return f"loading the kernels failed with {error}; check the driver with nvidia-smi" if error else None
