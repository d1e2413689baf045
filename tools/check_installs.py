"""Builds and installs the package as users do, and runs it outside the checkout: `make check-installs`.

It checks the last commit, on x86-64 Linux. It needs git, g++, clang++, nvcc, readelf, qemu-user and
aarch64-linux-gnu-g++, and a package index.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SYSTEM_LIBRARIES = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so|ld-linux")
STRICT = {"CMAKE_ARGS": "-DTX_WERROR=ON"}


class Site:
    """A clone of the repository, a fresh virtual environment, and a folder to run in that holds only the tests."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.clone, self.outside, self.bin = (folder / name for name in ("", "clone", "run", "venv/bin"))
        self.outside.mkdir()
        self.run("git", "clone", "--quiet", ROOT, self.clone)
        shutil.copytree(self.clone / "tests", self.outside / "tests")
        self.run(sys.executable, "-m", "venv", folder / "venv")
        self.pip("build", "cmake", "ninja", "pytest", "hypothesis")
        self.installed = False

    def run(self, *command: Any, **environment: str) -> str:
        ignored = ("PYTHONPATH", "THESIS_EXT_CUDA", "THESIS_EXT_ISA", "TORCH_CUDA_ARCH_LIST", "CMAKE_ARGS")
        inherited = {name: value for name, value in os.environ.items() if name not in ignored}
        inherited["PATH"] = f"{self.bin}{os.pathsep}{inherited['PATH']}"
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(command, cwd=self.outside, env=inherited | environment, check=True, **output).stdout

    def pip(self, *arguments: Any, **environment: str) -> None:
        self.run(self.bin / "pip", "install", "--constraint", self.clone / "constraints.txt", *arguments, **environment)

    def install(self, source: Any, **environment: str) -> None:
        self.run(self.bin / "pip", "uninstall", "--yes", "thesis-ext")
        # pip keeps the wheel that it builds from a commit, and would hand it to the next compiler's turn.
        self.pip(*["--no-cache-dir"] * self.installed, source, **environment)
        self.installed = True

    def install_from_git(self, **environment: str) -> None:
        self.install(f"git+{self.clone.as_uri()}", **STRICT, **environment)

    def expect(self, compiler: str, cuda: bool) -> None:
        """The installed modules are those asked for, need only the system's libraries, and work with an empty PATH."""
        modules = sorted(self.folder.glob("venv/lib/*/site-packages/thesis_ext/*.so"))
        require([module.name.split(".")[0] for module in modules] == ["_cuda"] * cuda + ["_native"], f"found {modules}")
        for module in modules:
            needs = re.findall(r"NEEDED.*\[(.*)\]", self.run("readelf", "--dynamic", module))
            require(all(map(SYSTEM_LIBRARIES.match, needs)), f"{module.name} needs {needs}")
        script = "from thesis_ext import _native" + ", _cuda" * cuda + "; print(_native.compiler)"
        built_by = self.run(self.bin / "python", "-c", script)
        require(built_by.startswith(compiler), f"it was built by {built_by}")
        self.run(self.bin / "thesis-ext", "demo", PATH="")

    def test_kernels(self, *options: str, emulator: tuple[str, ...] = ()) -> None:
        pytest = [self.bin / "python", "-m", "pytest", "-q", "-p", "tests.backends", "--import-mode=importlib"]
        self.run(*emulator, *pytest, "--backends=cpu", *options)


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise RuntimeError(otherwise)


def wheel(site: Site) -> None:
    """GCC with nvcc, for every default architecture: a wheel from the sdist, built with no torch present."""
    site.run(site.bin / "python", "-m", "build", "--outdir", site.folder / "dist", site.clone, CXX="g++", **STRICT)
    site.install(*site.folder.glob("dist/*.whl"))
    site.expect("GNU", cuda=True)


def git_gcc(site: Site) -> None:
    """GCC where no nvcc is found: pip install from a git URL."""
    site.install_from_git(CXX="g++", CUDACXX="no-such-nvcc")
    site.expect("GNU", cuda=False)


def old_cpu(site: Site) -> None:
    """The kernels' tests on an emulated CPU without AVX."""
    if not site.installed:
        site.install_from_git(THESIS_EXT_CUDA="0")
    emulator = ("qemu-x86_64", "-cpu", "Nehalem")
    found = site.run(
        *emulator, site.bin / "python", "-c", "from thesis_ext import _native as n; print(n.supported_isas)"
    )
    require("['baseline']" in found, f"the emulated CPU was found to support {found}")
    site.test_kernels("tests/cuda/test_kernels.py", "tests/bottleneck/test_predict.py", emulator=emulator)


def git_clang(site: Site) -> None:
    """Clang with CUDA turned off: pip install from a git URL, and the kernels' tests."""
    site.install_from_git(CXX="clang++", THESIS_EXT_CUDA="0")
    site.expect("Clang", cuda=False)
    site.test_kernels("tests/cuda", "tests/bottleneck")


def git_clang_cuda(site: Site) -> None:
    """Clang with nvcc, for the architecture in TORCH_CUDA_ARCH_LIST: pip install from a git URL."""
    site.install_from_git(CXX="clang++", CUDAHOSTCXX="clang++", THESIS_EXT_CUDA="1", TORCH_CUDA_ARCH_LIST="8.6")
    site.expect("Clang", cuda=True)
    built = site.run(site.bin / "python", "-c", "from thesis_ext import _cuda; print(_cuda.architectures)")
    require(built.strip() == "86-real", f"it was built for {built}")


def aarch64(site: Site) -> None:
    """The CPU kernels cross-compiled for AArch64, and the projection's run there under emulation."""
    folder, compiler = site.folder / "aarch64", "aarch64-linux-gnu-g++"
    options = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_CXX_COMPILER": compiler,
        "TX_WERROR": "ON",
        "TX_MODULES": "OFF",
    }
    defines = [f"-D{key}={value}" for key, value in options.items()]
    site.run(site.bin / "cmake", "-GNinja", "-S", site.clone, "-B", folder, *defines)
    site.run(site.bin / "cmake", "--build", folder)
    sources = [site.clone / "tests" / "without_python.cpp", folder / "libcpu.a"]
    site.run(compiler, "-std=c++17", "-O1", "-static", "-I", site.clone / "csrc", *sources, "-o", folder / "check")
    site.run("qemu-aarch64", folder / "check")


CHECKS = {check.__name__: check for check in (wheel, git_gcc, old_cpu, git_clang, git_clang_cuda, aarch64)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"some of {', '.join(CHECKS)}; by default all")
    names = parser.parse_args().checks or list(CHECKS)
    if unknown := set(names) - set(CHECKS):
        parser.error(f"there is no check named {', '.join(sorted(unknown))}")
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        site = Site(Path(folder))
        for name in names:
            start, outcome = time.monotonic(), "passed"
            try:
                CHECKS[name](site)
            except (subprocess.CalledProcessError, OSError, RuntimeError) as error:
                failures, outcome = failures + 1, f"FAILED: {error}\n{getattr(error, 'output', '')[-5000:]}"
            print(f"{name} ({time.monotonic() - start:.0f} s): {CHECKS[name].__doc__} {outcome}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
