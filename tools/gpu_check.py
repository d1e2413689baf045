"""Builds the kernels for this GPU, and tests, times and sanitizes them: `make gpu-check`.

It writes a JSON report, and beside it the tables (.md) and every command's output (.log). It needs no network and no
file outside the checkout, and stops after eight minutes whatever happens.
"""

import argparse
import contextlib
import json
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import pybind11
import torch

from tools import gpu_report, journal
from tools.check_kernels import KERNEL_TESTS
from tools.gpu_report import Record

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 465
# Seconds that each stage leaves for those after it, so that a slow one cannot cost the whole answer.
LEFT_BY_TESTS, LEFT_BY_BENCHMARKS = 290, 70
LEAST_FOR_TESTS = 45  # After a slow build.
PATIENCE = 60  # For one test, and twice that under a sanitizer.
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_NO_TESTS = 5  # pytest's exit status.


class Finished(NamedTuple):
    status: int | None  # None if it ran out of time.
    output: str


class FileResult(NamedTuple):
    tests: dict[str, journal.Entry]
    fault: str | None  # What went wrong that no test accounts for.


def files(pattern: str) -> list[str]:
    return sorted(str(path.relative_to(ROOT)) for path in ROOT.glob(pattern))


def gpu_tests() -> list[str]:
    """Other files import packages that a GPU machine may lack. The kernels' own tests come first."""
    found = [*KERNEL_TESTS, *files("tests/cuda/test_*.py"), "tests/bottleneck/test_module.py", "tests/test_docs.py"]
    if find_spec("scipy") and find_spec("hypothesis"):
        found += files("tests/projection/test_*.py")
    return list(dict.fromkeys(found))


class Check:
    def __init__(self, log: Path, backend: str, seconds: float = SECONDS) -> None:
        self.log, self.backend, self.deadline = log, backend, time.monotonic() + seconds
        self.path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
        self._log_lock = threading.Lock()
        log.write_text("")

    def run(self, command: Sequence[Any], until: float, **environment: str) -> Finished:
        """Ends the command, and all that it started, by the time `until`."""
        words, status = list(map(str, command)), None
        if time.monotonic() >= until:
            return Finished(None, "")
        environment = os.environ | {"PATH": self.path, "PYTHONUNBUFFERED": "1"} | environment
        with tempfile.TemporaryFile("w+", errors="replace") as file:
            process = subprocess.Popen(words, stdout=file, stderr=file, cwd=ROOT, env=environment, process_group=0)
            with contextlib.suppress(subprocess.TimeoutExpired):
                try:
                    status = process.wait(until - time.monotonic())
                finally:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    process.wait(2)  # One that is stuck in the driver may never end.
            file.seek(0)
            output = file.read()
        with self._log_lock, self.log.open("a") as log:
            log.write(
                f"$ {shlex.join(words)}\n{output}\n[{'out of time' if status is None else f'status {status}'}]\n\n"
            )
        return Finished(status, output)

    def run_file(
        self,
        file: str,
        until: float,
        options: Sequence[str] = (),
        prefix: Sequence[str] = (),
        patience: float = PATIENCE,
        **environment: str,
    ) -> FileResult:
        """Runs a file's tests in a process of their own, and those that it did not reach in another."""
        command = [*prefix, sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
        command += ["-p", "tools.journal", f"--patience={patience}", f"--backends={self.backend}", *options, file]
        tests: dict[str, journal.Entry] = {}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "journal")
            while True:
                status, output = self.run([*command, f"--journal={path}"], until, **environment)
                before, tests = len(tests), journal.read(path)
                new = list(tests.values())[before:]
                if status is None:
                    if new and new[-1]["outcome"] == journal.DIED:
                        new[-1]["outcome"] = "out of time"
                    return FileResult(tests, "out of time")
                if status in (0, _NO_TESTS):
                    # A sanitizer can end with status 0 though the tests never started.
                    return FileResult(tests, None if tests or status else f"no test ran: {_errors(output)}")
                if not new or new[-1]["outcome"] in ("passed", "skipped"):  # So no test cut the process short.
                    is_explained = status == 1 and any(entry["outcome"] == "failed" for entry in new)
                    return FileResult(tests, None if is_explained else f"status {status}: {_errors(output)}")

    def build(self) -> Record:
        """Straight through CMake, which needs no particular setuptools; the modules land in the checkout."""
        if not shutil.which("cmake", path=self.path):
            return {"faults": {"cmake": "it was not found"}}
        folder = ROOT / "build" / f"gpu-check-{sys.implementation.cache_tag}"
        gpus = {"{}.{}".format(*torch.cuda.get_device_capability(i)) for i in range(torch.cuda.device_count())}
        options = {
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": ROOT / "thesis_ext",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "CMAKE_CUDA_FLAGS": "-lineinfo",  # So that compute-sanitizer names source lines.
            "TX_SHIM": self.backend == "shim",
        }
        configure = ["cmake", "-GNinja", "-S", ROOT, "-B", folder, *(f"-D{k}={value}" for k, value in options.items())]
        environment = {"THESIS_EXT_CUDA": "1", "TORCH_CUDA_ARCH_LIST": " ".join(sorted(gpus)) or "9.0"}
        for command in (configure, ["cmake", "--build", folder]):
            status, output = self.run(command, self.deadline, **environment)
            if status != 0:
                return {"faults": {"cmake": "out of time" if status is None else _errors(output)}}
        return {"faults": {}}

    def tests(self, names: Sequence[str]) -> Record:
        until = min(self.deadline, max(self.deadline - LEFT_BY_TESTS, time.monotonic() + LEAST_FOR_TESTS))
        return _side_by_side({name: partial(self.run_file, name, until, OMP_NUM_THREADS="1") for name in names})

    def benchmarks(self, names: Sequence[str]) -> Record:
        """One at a time, so that each is alone on the GPU."""
        return _summary({name: self.run_file(name, self.deadline - LEFT_BY_BENCHMARKS) for name in names})

    def sanitizers(self, names: Sequence[str]) -> Record:
        folders = [self.path, f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
        if (program := shutil.which("compute-sanitizer", path=os.pathsep.join(folders))) is None:
            return {"faults": {"compute-sanitizer": "it was not found"}}
        # Only this package's kernels are instrumented; their names are mangled from the namespace tx::cuda.
        prefix = [program, "--kernel-name", "kns=2tx4cuda", "--error-exitcode", "9"]
        prefix += ["--report-api-errors", "no", "--launch-timeout", "0"]
        # Without torch's caching, each tensor is an allocation of its own, whose edges memcheck can see.
        environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
        jobs = {
            f"{tool} {name}": partial(
                self.run_file, name, self.deadline, options, [*prefix, "--tool", tool], 2 * PATIENCE, **environment
            )
            for name in names
            for tool, options in {"memcheck": [], "racecheck": ["-m", "not heavy"]}.items()
        }
        return _side_by_side(jobs)


def _errors(output: str) -> str:
    """The lines that say what went wrong, or else the last ones."""
    lines = [line for line in output.splitlines() if line.strip()]
    marked = [line for line in lines if line.startswith(("========= ", "E ")) or "error:" in line.lower()]
    return "\n".join(marked[:20] or lines[-20:])


def _side_by_side(jobs: dict[str, Callable[[], FileResult]]) -> Record:
    with ThreadPoolExecutor(min(CORES, 12)) as pool:  # Each process takes a context's worth of the GPU's memory.
        return _summary(dict(zip(jobs, pool.map(lambda job: job(), jobs.values()), strict=True)))


def _summary(results: dict[str, FileResult]) -> Record:
    counts, faults, timings = Counter[str](), {}, []
    for name, (tests, fault) in results.items():
        for test, entry in tests.items():
            counts[entry["outcome"]] += 1
            if entry["outcome"] not in ("passed", "skipped"):
                faults[f"{name}::{test.partition('::')[2]}"] = entry.get("error", entry["outcome"])
            if "timing" in entry:
                timings.append(entry["timing"] | {"checked": entry["outcome"] == "passed"})
        if fault:
            faults[name] = fault
    return {"counts": dict(counts), "faults": faults, "timings": timings}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU shim, at small sizes, with no GPU")
    parser.add_argument("--brief", action="store_true", help="use the build at hand, and run one file of the tests")
    parser.add_argument("--report", type=Path, default=ROOT / "results" / "gpu-check.json")
    arguments = parser.parse_args()
    path, rehearse = arguments.report, arguments.rehearse
    if path.is_dir() or path.suffix in (".md", ".log"):
        parser.error(f"expected the report's path to name a JSON file, got {path}")
    if not rehearse and not torch.cuda.is_available():
        parser.exit(2, f"torch {torch.__version__} sees no GPU; `make gpu-check REHEARSE=1` runs on the CPU shim\n")

    path.parent.mkdir(parents=True, exist_ok=True)
    # A rehearsal builds the shim as well, and may have few cores.
    check = Check(path.with_suffix(".log"), "shim" if rehearse else "gpu", 4 * SECONDS if rehearse else SECONDS)
    stages: dict[str, Callable[[], Record]] = {} if arguments.brief else {"build": check.build}
    stages["tests"] = partial(check.tests, ["tests/cuda/test_availability.py"] if arguments.brief else gpu_tests())
    # The projection's come first, since the main targets are theirs.
    benchmarks = sorted(files("benchmarks/test_gpu_*.py"), key=lambda name: "projection" not in name)
    stages["benchmarks"] = partial(check.benchmarks, benchmarks)
    if not rehearse:
        stages["sanitizers"] = partial(check.sanitizers, KERNEL_TESTS)

    device = "CPU shim: its times mean nothing" if rehearse else torch.cuda.get_device_name()
    report: Record = {"device": device, "python": platform.python_version(), "torch": torch.__version__}
    report |= {"stages": {}, "targets": [], "timings": []}
    for name, run in stages.items():
        start, stage = time.monotonic(), run()
        report["timings"] += gpu_report.with_speedups(stage.pop("timings", []))
        report["targets"] = gpu_report.targets(report["timings"])
        status = "failed" if stage["faults"] else "passed"
        stage = report["stages"][name] = {"status": status, "seconds": round(time.monotonic() - start, 1), **stage}
        path.write_text(json.dumps(report, indent=2) + "\n")
        path.with_suffix(".md").write_text(f"{device}\n\n{gpu_report.tables(report)}\n", encoding="utf-8")
        print(gpu_report.describe_stage(name, stage), flush=True)
        if name == "build" and stage["faults"]:
            break
    if not rehearse:
        print(f"\n{gpu_report.tables(report)}\n")
    print(f"{device}. The report is {path}, with its tables (.md) and its log (.log) beside it.")
    return int(any(stage["faults"] for stage in report["stages"].values()))


if __name__ == "__main__":
    sys.exit(main())
