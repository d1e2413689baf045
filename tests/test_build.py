"""The quick checks of the build. `make check-installs` has the slow ones."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CMAKE = shutil.which("cmake", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
CUDA_12_0, CUDA_13 = "50;70;75;80;86;89;90", "75;80;86;89;90;100;121;120"


def architectures(folder, wanted, supported):
    script = folder / "script.cmake"
    script.write_text(
        f'cmake_minimum_required(VERSION 3.24)\ninclude("{ROOT}/cmake/cuda_architectures.cmake")\n'
        f'tx_cuda_architectures(found "{wanted}" "{supported}")\nmessage(STATUS "${{found}}")'
    )
    return subprocess.run([CMAKE, "-P", script], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("wanted", "supported", "expected"),
    [
        ("", CUDA_12_0, "75-real;80-real;90-real;90-virtual"),
        ("", CUDA_13, "75-real;80-real;90-real;90-virtual;100-real;120-real"),
        ("8.6", CUDA_13, "86-real"),
        ("8.0;9.0a+PTX 8.0", CUDA_13, "80-real;90a-real;90a-virtual"),
        ("Turing;Ampere+PTX", CUDA_13, "75-real;80-real;80-virtual"),
        ("5.0 7.0 7.5", CUDA_12_0, "75-real"),
        ("12.0", CUDA_12_0, "90-virtual"),
    ],
)
def test_torch_cuda_arch_list_is_honoured(tmp_path, wanted, supported, expected):
    assert architectures(tmp_path, wanted, supported).stdout.strip() == f"-- {expected}"


def test_a_misspelt_architecture_stops_the_build(tmp_path):
    done = architectures(tmp_path, "sm_90", CUDA_13)
    assert done.returncode != 0
    assert "TORCH_CUDA_ARCH_LIST holds 'sm_90'" in done.stderr


def test_the_compiled_module_loads_without_torch():
    script = (
        "import sys, thesis_ext._native; print('torch' in sys.modules, 'libtorch' in open('/proc/self/maps').read())"
    )
    if not Path("/proc/self/maps").exists():
        pytest.skip("this system does not list a process's libraries")
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split() == ["False", "False"]


def test_the_kernels_run_with_no_compiler_on_path():
    script = (
        "import torch, thesis_ext as tx\n"
        "assert tx.ManifoldProjection(torch.nn.Linear(2, 5)).solve(torch.ones(3, 5)).fused\n"
        "tx.CausalIB(2, 1)(torch.ones(3, 4, 2), torch.ones(3, 4, 1)).loss.backward()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=os.environ | {"PATH": ""}, check=True)
