"""Builds and installs the package as users do, and runs it outside the checkout: `make check-installs`.

It checks the last commit, on x86-64 Debian. It needs a package index, nvcc, and the Debian packages git, g++, clang,
qemu-user and g++-aarch64-linux-gnu. It works in a temporary folder, and does not need root.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SYSTEM_LIBRARIES = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so|ld-linux")
IGNORED_VARIABLES = re.compile(r"PYTHON|THESIS_EXT_(CUDA|ISA)|TORCH_CUDA_ARCH_LIST|CMAKE_ARGS|OPENBLAS_CORETYPE")
STRICT = {"CMAKE_ARGS": "-DTX_WERROR=ON"}


class Site:
    """A clone of the repository, a fresh virtual environment, and a folder to run in that has all but the package."""

    def __init__(self, folder: Path, python: Path | str = sys.executable) -> None:
        self.folder, self.clone, self.outside, self.bin = (folder / name for name in ("", "clone", "run", "venv/bin"))
        self.outside.mkdir(parents=True)
        for copy in (self.clone, self.outside):
            self.run("git", "clone", "--quiet", ROOT, copy)
        shutil.rmtree(self.outside / "thesis_ext")
        self.run(python, "-m", "venv", "--without-pip", folder / "venv")
        self.constraints = self.clone / "constraints.txt"
        self.installed = False

    def run(self, *command: Any, cwd: Path | None = None, **environment: str) -> str:
        inherited = {name: value for name, value in os.environ.items() if not IGNORED_VARIABLES.match(name)}
        inherited["PATH"] = f"{self.bin}{os.pathsep}{inherited['PATH']}"
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(command, cwd=cwd or self.outside, env=inherited | environment, check=True, **output)
        return done.stdout

    def pip(self, *arguments: Any, **environment: str) -> None:
        self.run(sys.executable, "-m", "pip", "--python", self.bin / "python", *arguments, **environment)

    def add(self, *arguments: Any, **environment: str) -> None:
        self.pip("install", "--no-compile", "--constraint", self.constraints, *arguments, **environment)

    def use_lowest_versions(self) -> None:
        """Constrain every dependency to the lowest version that pyproject.toml allows."""
        dependencies = tomllib.loads((self.clone / "pyproject.toml").read_text())["project"]["dependencies"]
        require(all(">=" in line for line in dependencies), "a dependency declares no lowest version")
        self.constraints = self.folder / "lowest.txt"
        self.constraints.write_text("\n".join(line.split(",")[0].replace(">=", "==") for line in dependencies))

    def install(self, source: Any, **environment: str) -> None:
        self.pip("uninstall", "--yes", "thesis-ext")
        # pip keeps the wheel that it builds from a commit, and would hand it to the next compiler's turn.
        self.add(*["--no-cache-dir"] * self.installed, source, "pytest", "hypothesis", **environment)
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

    def test(self, *options: str, emulator: tuple[str, ...] = ()) -> None:
        summary = self.run(*emulator, self.bin / "python", "-m", "pytest", "-q", "--tb=short", *options)
        print(summary.splitlines()[-1], flush=True)


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise RuntimeError(otherwise)


def wheel(site: Site) -> None:
    """GCC with nvcc, for every default architecture: a wheel from the sdist, built with no torch present."""
    site.add("build")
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
    site.test("--backends=cpu", "tests/cuda/test_kernels.py", "tests/bottleneck/test_predict.py", emulator=emulator)


def git_clang(site: Site) -> None:
    """Clang with CUDA turned off: pip install from a git URL, and the kernels' tests."""
    site.install_from_git(CXX="clang++", THESIS_EXT_CUDA="0")
    site.expect("Clang", cuda=False)
    site.test("--backends=cpu", "tests/cuda", "tests/bottleneck")


def git_clang_cuda(site: Site) -> None:
    """Clang with nvcc, for the architecture in TORCH_CUDA_ARCH_LIST: pip install from a git URL."""
    site.install_from_git(CXX="clang++", CUDAHOSTCXX="clang++", THESIS_EXT_CUDA="1", TORCH_CUDA_ARCH_LIST="8.6")
    site.expect("Clang", cuda=True)
    built = site.run(site.bin / "python", "-c", "from thesis_ext import _cuda; print(_cuda.architectures)")
    require(built.strip() == "86-real", f"it was built for {built}")


def lowest(shared: Site) -> None:
    """All the tests, with every dependency at the lowest version that pyproject.toml allows."""
    site = Site(shared.folder / "lowest")
    site.use_lowest_versions()
    site.install(f"{site.clone}[dev]", THESIS_EXT_CUDA="0", CMAKE_ARGS="-DTX_SHIM=ON")
    shutil.copytree(site.clone / "build" / "shim", site.outside / "build" / "shim")
    site.test()


def unpack_aarch64_python(site: Site, root: Path) -> Path:
    """Unpack Debian's Python for AArch64 into `root`, and return a script that runs it under qemu-user."""
    apt = root / "apt"
    for name in ("lists", "archives"):
        (apt / name / "partial").mkdir(parents=True)
    (apt / "status").touch()
    # apt reads the system's sources, but keeps its state here, where nothing counts as installed.
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::Cache": apt,
        "Dir::State": apt,
        "Dir::State::status": apt / "status",
    }
    apt_get = ["apt-get", "--yes", *(f"-o{key}={value}" for key, value in settings.items())]
    site.run(*apt_get, "update")
    packages = ["python3-minimal", "libpython3-dev", "libstdc++6"]
    site.run(*apt_get, "install", "--download-only", "--no-install-recommends", *packages)
    for package in apt.glob("archives/*.deb"):
        site.run("dpkg-deb", "--extract", package, root)
    if not (root / "lib").exists():  # From Debian 13 on, the packages leave this link to the installer.
        (root / "lib").symlink_to("usr/lib")

    # With -0 the script becomes sys.executable, so that virtual environments and subprocesses are emulated too.
    # On qemu's default CPU, torch's transposed convolution ends in an illegal instruction.
    python, quoted = root / "usr/bin/python", shlex.quote(str(root))
    emulator = f'qemu-aarch64 -cpu neoverse-n1 -L {quoted} -0 "$0"'
    python.write_text(f'#!/bin/sh\nexec {emulator} {quoted}/usr/bin/python3 "$@"\n')
    python.chmod(0o755)
    return python


def add_aarch64_wheels(site: Site, packages: Path) -> None:
    """Install what the layer and its tests import. pip runs natively, as it takes minutes under emulation."""
    pip = [sys.executable, "-m", "pip", "install", "--constraint", site.constraints, "--target", packages]
    pip += ["--only-binary=:all:", "--python-version", packages.parent.name.removeprefix("python")]
    pip += ["--platform=manylinux2014_aarch64", *(f"--platform=manylinux_2_{minor}_aarch64" for minor in range(24, 29))]
    # pip evaluates environment markers for this machine, and would look for the CUDA libraries of torch on x86-64.
    site.run(*pip, "--no-deps", "torch")
    (torch,) = distributions(name="torch", path=[str(packages)])
    unconditional = [line for line in torch.requires or () if ";" not in line]
    site.run(*pip, *unconditional, "numpy", "scipy", "pytest", "hypothesis", "setuptools", "pybind11")


def aarch64(shared: Site) -> None:
    """The layer's tests on an emulated AArch64 CPU, with a cross-compiled module."""
    root = shared.folder / "arm64"
    site = Site(shared.folder / "aarch64", unpack_aarch64_python(shared, root))
    (packages,) = site.folder.glob("venv/lib/*/site-packages")
    site.use_lowest_versions()  # Later versions of torch need gigabytes of CUDA libraries on AArch64 too.
    add_aarch64_wheels(site, packages)
    shared.add("cmake", "ninja")
    (headers,) = root.glob("usr/include/python3*")
    target = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", f"-DPython_INCLUDE_DIR={headers}"]
    site.run(
        *(site.bin / "python", "setup.py", "--quiet", "build", "--build-lib", packages),
        cwd=site.clone,
        PATH=f"{shared.bin}{os.pathsep}{os.environ['PATH']}",
        CXX="aarch64-linux-gnu-g++",
        CXXFLAGS=shlex.join(["-idirafter", str(headers.parent)]),
        CMAKE_ARGS=shlex.join(["-DTX_WERROR=ON", *target]),
        THESIS_EXT_CUDA="0",
    )
    # Emulated, each of the eight cases of that test takes about a minute.
    site.test("tests/projection", "--deselect", "tests/projection/test_low_rank.py::test_the_answers")


CHECKS = {check.__name__: check for check in (wheel, git_gcc, old_cpu, git_clang, git_clang_cuda, lowest, aarch64)}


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
