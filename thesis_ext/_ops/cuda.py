"""The CUDA kernels' module: whether it runs on a device and gives right answers there, and launching its kernels."""

import threading
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cached_property
from importlib import import_module
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from thesis_ext._ops.native import workspace

_REINSTALL = "reinstall thesis-ext (pip install --force-reinstall --no-deps --no-cache-dir ...)"
_OLD_DRIVER = ("cudaErrorInsufficientDriver", "cudaErrorUnsupportedPtxVersion", "cudaErrorCallRequiresNewerDriver")
_NOT_BUILT_FOR = ("cudaErrorNoKernelImageForDevice", "cudaErrorInvalidDeviceFunction")

Feature = Literal["projection", "bottleneck"]


class Comparison(NamedTuple):
    """A result of the kernels, and what plain PyTorch gives for it."""

    name: str
    found: Tensor
    expected: Tensor
    tolerance: float  # Relative to the largest expected entry.


class ProofPostponedError(Exception):
    """A proof cannot run just now, which says nothing against the kernels."""


#: The check on first use: it runs a feature's kernels on small problems, in a thread of its own, where they count as
#: usable. Its verdict is None if they pass, and otherwise the reason why not.
Proof = Callable[[torch.device], Iterable[Comparison]]
proofs: dict[Feature, Proof] = {}  # Each feature's package adds its own.
_this_thread = threading.local()


class Runtime:
    """The compiled module, and what it asks of torch. The tests replace it with one that runs on the CPU."""

    device_type = "cuda"
    needs_proof = True

    def __init__(self) -> None:
        self.obstacles: dict[int, str | None] = {}
        self.verdicts: dict[tuple[Feature, int], str | None] = {}
        self.warned: set[str] = set()
        self.lock = threading.Lock()

    @cached_property
    def module(self) -> Any:
        """`thesis_ext._cuda`, or None if the build had no CUDA."""
        try:
            return import_module("thesis_ext._cuda")
        except ModuleNotFoundError:
            return None

    def index(self, device: torch.device) -> int:
        return torch.cuda.current_device() if device.index is None else device.index

    def selected(self, index: int) -> AbstractContextManager[Any]:
        """Makes the device current. Unlike the module's own guard, torch's leaves no context on the previous one."""
        return torch.cuda.device(index)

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


def torch_rounding(device: torch.device) -> float:
    """How far torch's outputs of a network may be from float32's, relative to the largest. A user may allow TF32."""
    return 2e-3 if is_gpu(device) and torch.backends.cuda.matmul.fp32_precision == "tf32" else 1e-4


def obstacle(device: torch.device, feature: Feature = "projection") -> str | None:
    """Why a feature's kernels cannot be used on this GPU, and what to do about it; None if they can.

    The first call for each GPU runs the feature's proof.
    """
    reason = _loading_obstacle(device)
    if reason is None and runtime.needs_proof and feature in proofs and not hasattr(_this_thread, "proves"):
        return _verdict(feature, device)
    return reason


def usable(device: torch.device, feature: Feature = "projection") -> bool:
    """Whether `device` is a GPU on which the kernels can be used. Each reason why not is given in one warning."""
    if not is_gpu(device):
        return False
    if (reason := obstacle(device, feature)) is None:
        return True
    with runtime.lock:
        is_new = reason not in runtime.warned
        runtime.warned.add(reason)
    if is_new:
        warnings.warn(f"thesis-ext is using its slower autograd path on {device}, because {reason}", stacklevel=2)
    return False


def kernels(device: torch.device) -> Any:
    """The compiled module, for a GPU that can run it."""
    if (reason := _loading_obstacle(device)) is not None:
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


def _verdict(feature: Feature, device: torch.device) -> str | None:
    key = feature, runtime.index(device)
    if key in runtime.verdicts:
        return runtime.verdicts[key]
    if runtime.is_capturing(device):
        raise RuntimeError(
            f"thesis-ext checks the {feature}'s kernels when they are first used on a GPU, which a CUDA graph cannot "
            "capture; make one ordinary call first"
        )
    # A new thread has none of the caller's modes: no_grad, inference, autocast, a default device, a checkpoint's hooks.
    with runtime.lock, ThreadPoolExecutor(1) as pool:
        if key not in runtime.verdicts:
            try:
                runtime.verdicts[key] = pool.submit(_prove, feature, device, key[1]).result()
            except ProofPostponedError as error:
                return f"the {feature}'s kernels cannot be checked on their first use {error}"
    return runtime.verdicts[key]


def _prove(feature: Feature, device: torch.device, index: int) -> str | None:
    _this_thread.proves = True
    # Autograd's own thread for the device may be among those that wait for this verdict.
    with runtime.selected(index), torch.autograd.set_multithreading_enabled(False):
        try:
            fault = next(filter(None, map(_difference, proofs[feature](device))), None)
        except (ProofPostponedError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # A launch that fails, or wrong numbers that a later step refuses.
            fault = f"it raised {type(error).__name__}: {error}"
    return fault and (
        f"the {feature}'s kernels failed their check against plain PyTorch on this GPU: {fault}; "
        "please report this, with the output of `thesis-ext info`"
    )


def _difference(comparison: Comparison) -> str | None:
    found, expected = (tensor.detach().cpu().double() for tensor in (comparison.found, comparison.expected))
    errors, limit = (found - expected).abs().flatten(), comparison.tolerance * expected.abs().max()
    if (errors <= limit).all():
        return None
    worst = errors.argmax()  # A NaN, if there is one.
    return f"for {comparison.name} they gave {found.flatten()[worst]:.7g} in place of {expected.flatten()[worst]:.7g}"


def _loading_obstacle(device: torch.device) -> str | None:
    index = runtime.index(device)
    if index not in runtime.obstacles:
        runtime.obstacles[index] = _diagnose(device, index)
    return runtime.obstacles[index]


def _diagnose(device: torch.device, index: int) -> str | None:
    module = runtime.module
    if torch.version.hip:
        return "the kernels need an NVIDIA GPU, and this PyTorch is for ROCm"
    if module is None:
        return f"the package was built without CUDA; put nvcc 12+ on PATH, set THESIS_EXT_CUDA=1 and {_REINSTALL}"
    with runtime.selected(index):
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
