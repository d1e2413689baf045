"""Builds the kernels for this GPU, tests, sanitizes and times them, and writes one JSON report: `make gpu-check`.

It needs no network and no file outside the checkout, and stops after eight minutes whatever happens.
"""

import argparse
import contextlib
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pybind11
import torch
from check_kernels import KERNEL_TESTS

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 470
# Named one by one, since other files import packages that a GPU machine may lack.
TESTS = ["tests/cuda", *KERNEL_TESTS[1:], "tests/bottleneck/test_module.py"]
if find_spec("scipy") and find_spec("hypothesis"):
    TESTS.append("tests/projection")
BENCHMARKS = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("benchmarks/test_gpu_*.py"))

Stage = dict[str, Any]


class Check:
    def __init__(self, scratch: Path, rehearse: bool) -> None:
        self.scratch, self.rehearse = scratch, rehearse
        self.deadline = time.monotonic() + SECONDS
        self.path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
        self.pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
        self.pytest.append(f"--backends={'shim' if rehearse else 'gpu'}")

    def run(self, command: list[Any], limit: float = SECONDS, **environment: str) -> Stage:
        start = time.monotonic()
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            options = {"cwd": ROOT, "env": os.environ | {"PATH": self.path} | environment, "start_new_session": True}
            process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **options)
            try:
                status = "failed" if process.wait(max(0, min(limit, self.deadline - start))) else "passed"
            except subprocess.TimeoutExpired:
                status = "out of time"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            log.seek(0)
            return {"status": status, "seconds": round(time.monotonic() - start, 1), "output": log.read()[-6000:]}

    def build(self) -> Stage:
        """Straight through CMake, which needs no particular setuptools; the modules land in the checkout."""
        if not shutil.which("cmake", path=self.path):
            return {"status": "failed", "output": "cmake was not found"}
        folder = ROOT / "build" / f"gpu-check-{sys.implementation.cache_tag}"
        gpus = {"{}.{}".format(*torch.cuda.get_device_capability(i)) for i in range(torch.cuda.device_count())}
        options = {
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": ROOT / "thesis_ext",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "CMAKE_CUDA_FLAGS": "-lineinfo",  # So that compute-sanitizer names source lines.
            "TX_SHIM": self.rehearse,
        }
        configured = self.run(
            ["cmake", "-GNinja", "-S", ROOT, "-B", folder, *(f"-D{key}={value}" for key, value in options.items())],
            THESIS_EXT_CUDA="1",
            TORCH_CUDA_ARCH_LIST=" ".join(sorted(gpus)) or "9.0",
        )
        return self.run(["cmake", "--build", folder]) if configured["status"] == "passed" else configured

    def tests(self) -> Stage:
        results = self.scratch / "tests.xml"
        stage = self.run([*self.pytest, f"--junitxml={results}", *TESTS], limit=150)
        if results.exists():
            cases = list(ElementTree.parse(results).iter("testcase"))
            failed = [case for case in cases if case.find("failure") is not None or case.find("error") is not None]
            skipped = sum(case.find("skipped") is not None for case in cases)
            stage |= {"tests": len(cases), "skipped": skipped, "failed": [case.get("name") for case in failed]}
        return stage

    def benchmarks(self) -> Stage:
        results = self.scratch / "benchmarks.json"
        stage = self.run([*self.pytest, f"--benchmark-json={results}", *BENCHMARKS], limit=180)
        if results.exists() and results.stat().st_size:
            stage["cases"] = compare(json.loads(results.read_text())["benchmarks"])
        return stage

    def sanitizer(self, tool: str) -> Stage:
        folders = [self.path, f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
        program = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
        if program is None or self.rehearse:
            return {
                "status": "not run",
                "output": "it needs a GPU" if self.rehearse else "compute-sanitizer is missing",
            }
        # Only this package's kernels are instrumented; their names are mangled from the namespace tx::cuda.
        options = ["--tool", tool, "--kernel-name", "kns=2tx4cuda", "--error-exitcode", "9"]
        options += ["--report-api-errors", "no", "--launch-timeout", "0"]
        # Without torch's caching, each tensor is an allocation of its own, whose edges memcheck can see.
        stage = self.run([program, *options, *self.pytest, *KERNEL_TESTS], PYTORCH_NO_CUDA_MEMORY_CACHING="1")
        # The tool can end with status 0 though the tests never started.
        ran = re.search(r"\d+ passed", stage["output"]) and "SUMMARY:" in stage["output"]
        return stage if ran or stage["status"] != "passed" else stage | {"status": "failed"}


def compare(benchmarks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each contender's median time; and for a peer, the speed-up over it of the plain layer on the same case."""
    cases = [
        {"case": case["group"], "milliseconds": 1000 * case["stats"]["median"], **case["extra_info"]}
        for case in benchmarks
    ]
    ours = {case["case"]: case["milliseconds"] for case in cases if case["ours"]}
    for case in cases:
        if not case["contender"].startswith("thesis-ext") and case["case"] in ours:
            case["speedup"] = case["milliseconds"] / ours[case["case"]]
            if case.get("target"):
                case["met"] = case["speedup"] >= case["target"]
    return cases


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU shim, at small sizes, with no GPU")
    parser.add_argument("--report", type=Path, default=ROOT / "results" / "gpu-check.json")
    arguments = parser.parse_args()
    if not arguments.rehearse and not torch.cuda.is_available():
        parser.exit(2, f"torch {torch.__version__} sees no GPU; `make gpu-check REHEARSE=1` runs on the CPU shim\n")

    stages: dict[str, Stage] = {}
    report = {
        "device": "CPU shim: its times mean nothing" if arguments.rehearse else torch.cuda.get_device_name(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "stages": stages,
    }
    arguments.report.parent.mkdir(parents=True, exist_ok=True)

    def record(name: str, stage: Stage) -> None:
        stages[name] = stage
        arguments.report.write_text(json.dumps(report, indent=2) + "\n")
        print(
            f"{name}: {stage['status']}" + ("" if stage["status"] == "passed" else f"\n{stage['output']}"), flush=True
        )

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        check, tools = Check(Path(scratch), arguments.rehearse), ["memcheck", "racecheck"]
        record("build", check.build())
        if stages["build"]["status"] == "passed":
            record("tests", check.tests())
            record("benchmarks", check.benchmarks())  # Alone on the GPU, and before the stages of unknown length.
            for tool, stage in zip(tools, pool.map(check.sanitizer, tools), strict=True):
                record(tool, stage)
    for case in stages.get("benchmarks", {}).get("cases", []):
        if "met" in case and not arguments.rehearse:
            print(f"{case['case']}, against {case['contender']}: {case['speedup']:.1f}×, target {case['target']}×")
    print(f"The report is in {arguments.report}")
    accepted = {"passed", "not run"} if arguments.rehearse else {"passed"}
    return 0 if all(stage["status"] in accepted for stage in stages.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
