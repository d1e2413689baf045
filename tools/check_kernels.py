"""The checks of the kernels that need a process of their own, or the object files. `make test` calls it.

It runs their tests under ASan and UBSan and on each instruction set of this CPU, and checks that no code is shared
between instruction sets.
"""

import os
import re
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[1]
KERNEL_TESTS = [
    *(f"tests/cuda/test_{name}.py" for name in ("kernels", "tensor_cores", "whole_calls")),
    *(f"tests/projection/test_{name}.py" for name in ("programs", "definitions")),
    *(f"tests/bottleneck/test_{name}.py" for name in ("loss", "predict", "state", "precision")),
]


def sanitizer_environment() -> dict[str, str]:
    """Python itself is not instrumented, so ASan has to be preloaded, and with it the C++ library that it hooks."""
    compiler = os.environ.get("CXX", "c++")
    libraries = [
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}


def run_tests(name: str, environment: dict[str, str], *options: str) -> bool:
    # A sanitizer ends the process, and would take with it a report that pytest had captured from the descriptor.
    command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", "-p", "no:cacheprovider", *options, *KERNEL_TESTS]
    # The runs share the cores, so a thread that spins while it waits for work would take another run's time.
    environment = environment | {"OMP_WAIT_POLICY": "passive"}
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    print(f"{name}: {done.stdout if done.returncode else done.stdout.splitlines()[-1]}", flush=True)
    return done.returncode == 0


def shared_symbols() -> list[str]:
    """Symbols through which code built for one instruction set could run on a CPU that has only another."""
    build = max(ROOT.glob("build/cmake-*/.ninja_log"), key=os.path.getmtime).parent / "CMakeFiles"
    owners, initialisers = defaultdict(set), []
    for target in [*build.glob("cpu*.dir"), build / "bindings.dir"]:
        isa = target.stem.removeprefix("cpu_") if target.stem.startswith("cpu_") else "baseline"
        listing = subprocess.check_output(["nm", "--defined-only", "--demangle", *target.rglob("*.o")], text=True)
        for kind, name in re.findall(r"^\w+ ([TWt]) (.*)$", listing, re.MULTILINE):
            if kind != "t" and name != "__clang_call_terminate":
                owners[name].add(isa)
            elif isa != "baseline" and name.startswith("_GLOBAL__sub_I"):
                initialisers.append(name)
    assert any("search_adam" in name for name in owners), f"no kernels were found in {build}"
    return initialisers + [name for name, isas in owners.items() if len(isas) > 1]


def main() -> int:
    if shared := shared_symbols():
        print("Shared between instruction sets:", *shared, sep="\n  ")
        return 1
    native, sanitized = import_module("thesis_ext._native"), sanitizer_environment()
    runs = [("shim, sanitized", sanitized, "--sanitized", "--backends=shim")]
    for isa in native.supported_isas:
        runs.append((f"{isa}, sanitized", sanitized | {"THESIS_EXT_ISA": isa}, "--sanitized", "--backends=cpu"))
        if isa != native.isa:  # The main run of the tests has covered that one.
            runs.append((isa, {"THESIS_EXT_ISA": isa}, "--backends=cpu"))
    with ThreadPoolExecutor(int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count() or 1)) as pool:
        return 0 if all(list(pool.map(lambda run: run_tests(*run), runs))) else 1


if __name__ == "__main__":
    sys.exit(main())
