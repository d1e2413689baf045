"""Builds the compiled modules with CMake and Ninja. The build needs no torch; `CMAKE_ARGS` passes options on."""

import os
import shlex
import subprocess
import sys
import zlib
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).parent.resolve()
CPU = Extension("thesis_ext._native", sources=[])
CUDA = Extension("thesis_ext._cuda", sources=[], optional=True)


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        options = [
            "-GNinja",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={Path(self.get_ext_fullpath(CPU.name)).parent.resolve()}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        # A build folder left by an isolated build names tools that are gone, so each environment gets its own.
        folder = ROOT / "build" / f"cmake-{zlib.crc32(pybind11.get_cmake_dir().encode()):08x}"
        for arguments in (["-S", ROOT, "-B", folder, *options], ["--build", folder]):
            if subprocess.run(["cmake", *arguments]).returncode:
                raise CompileError("CMake failed; its output above says why")  # A traceback would bury that output.

    def copy_extensions_to_source(self) -> None:
        """An in-place build without CUDA must not leave the CUDA module of an earlier one."""
        Path(self.get_ext_fullpath(CUDA.name)).unlink(missing_ok=True)
        super().copy_extensions_to_source()


setup(ext_modules=[CPU, CUDA], cmdclass={"build_ext": CMakeBuild})
