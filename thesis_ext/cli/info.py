"""`thesis-ext info`: what was built, and what it can run on."""

import platform
from importlib import import_module
from typing import get_args

from thesis_ext.cli.printing import say


def info() -> None:
    """Report the build, the instruction set and the devices."""
    import torch

    from thesis_ext import __version__
    from thesis_ext._ops import cuda
    from thesis_ext._ops.native import native

    kernels = cuda.runtime.module
    lines = {
        "thesis-ext": __version__,
        "Python": f"{platform.python_version()}, on {platform.system()} {platform.machine()}",
        "PyTorch": torch.__version__,
        "compiler": native.compiler,
        "instruction set": f"{native.isa} (this CPU can run {', '.join(native.supported_isas)})",
        "CUDA kernels": f"CUDA {kernels.toolkit}, for {kernels.architectures}" if kernels else "not built",
        "device cpu": f"fused kernels; threads: {torch.get_num_threads()}",
    }
    for index in range(torch.cuda.device_count()):
        for feature in get_args(cuda.Feature):
            import_module(f"thesis_ext.{feature}")  # It brings its proof.
        obstacles = dict.fromkeys(cuda.obstacle(torch.device("cuda", index), feature) for feature in cuda.proofs)
        reasons = "; and because ".join(filter(None, obstacles))
        path = f"autograd, because {reasons}" if reasons else "fused kernels, checked against PyTorch"
        lines[f"device cuda:{index}"] = f"{torch.cuda.get_device_name(index)}; {path}"
    if not torch.cuda.device_count():
        lines["device cuda"] = "none found" if torch.backends.cuda.is_built() else "none; this PyTorch has no CUDA"
    for label, text in lines.items():
        say(f"{label:<16} {text}")
