"""`make gpu-check` keeps its answer through failures, crashes and hangs. `make test` also rehearses the whole of it."""

import sys
import time

import pytest

from tools import gpu_check, gpu_report
from tools.journal import DIED

TROUBLES = """
import ctypes, os, sys, types
import pytest

pytestmark = pytest.mark.parametrize("backend", ["cpu"])

def test_timed(backend, record_property):
    record_property("timing", {"milliseconds": 2})
def test_wrong(backend):
    assert 1 == 2, "the first failure"
def test_crash(backend):
    os._exit(134)
def test_hang(backend):
    ctypes.PyDLL(None).sleep(600)  # It keeps the GIL.
def test_sticky(backend):
    def rand(*args, **kwargs):
        raise RuntimeError("an illegal memory access")
    sys.modules["torch"] = types.SimpleNamespace(cuda=types.SimpleNamespace(is_initialized=lambda: True), rand=rand)
    rand()
def test_after_them(backend):
    assert "torch" not in sys.modules
"""

# It runs the tests, and then reports an error if it is memcheck.
SANITIZER = f"""#!{sys.executable}
import subprocess, sys
status = subprocess.call(sys.argv[sys.argv.index("--tool") + 2:])
if "memcheck" in sys.argv:
    print("========= Invalid __global__ write of size 4 bytes")
sys.exit(9 if "memcheck" in sys.argv else status)
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    """It runs files in a folder of their own, with none of the slow imports of tests/conftest.py."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p tests.backends")
    (tmp_path / "pytest.ini").touch()
    return gpu_check.Check(tmp_path / "log", "cpu")


def write(folder, text):
    (path := folder / "test_it.py").write_text(text)
    return str(path)


def outcomes(result):
    return {name.partition("::test_")[2].removesuffix("[cpu]"): test["outcome"] for name, test in result.tests.items()}


def test_every_test_of_a_file_runs_whatever_those_before_it_do(check, tmp_path):
    result = check.run_file(write(tmp_path, TROUBLES), check.deadline, patience=3)
    assert outcomes(result) == {
        "timed": "passed",
        "wrong": "failed",
        "crash": DIED,
        "hang": DIED,
        "sticky": "failed",
        "after_them": "passed",
    }
    assert result.fault is None and next(iter(result.tests.values()))["timing"] == {"milliseconds": 2}
    log = check.log.read_text()
    assert "AssertionError: the first failure" in log and "in test_hang" in log and "CUDA no longer works" in log


def test_the_deadline_ends_a_process_and_keeps_its_output(check):
    script = "import time; print('a' * 50_000); time.sleep(600)"
    assert check.run(["sh", "-c", f'{sys.executable} -c "{script}"'], time.monotonic() + 3).status is None
    assert "a" * 50_000 in check.log.read_text()
    assert check.run_file("tests/none.py", time.monotonic()) == ({}, "out of time")


def test_a_file_that_cannot_be_imported_is_a_fault(check, tmp_path):
    (fault,) = check.tests([write(tmp_path, "import an_absent_package")])["faults"].values()
    assert "No module named 'an_absent_package'" in fault


def test_a_sanitizers_error_is_a_fault_and_racecheck_skips_heavy_tests(check, tmp_path):
    (program := tmp_path / "compute-sanitizer").write_text(SANITIZER)
    program.chmod(0o755)
    check.path = str(tmp_path)
    light = TROUBLES.partition("def test_wrong")[0]
    file = write(tmp_path, f"{light}@pytest.mark.heavy\ndef test_heavy(backend): pass")
    stage = check.sanitizers([file])
    assert stage["faults"] == {f"memcheck {file}": "status 9: ========= Invalid __global__ write of size 4 bytes"}
    assert stage["counts"] == {"passed": 3}
    program.write_text("#!/bin/sh\n")
    assert [fault.startswith("no test ran") for fault in check.sanitizers([file])["faults"].values()] == [True] * 2


def test_a_target_is_met_only_by_a_right_answer_in_time():
    def timing(case, contender, milliseconds, against=None, target=None, checked=True):
        return {**locals(), "quality": ""}

    timings = [timing("a", "ours", 2), timing("a", "graph", 1), timing("b", "ours", 1, checked=False)]
    timings += [timing("a", "slow", 10, "ours", 5), timing("a", "quick", 4, "graph", 5)]
    timings += [timing("b", "slow", 10, "ours", 5), timing("c", "slow", 10, "ours", 5)]
    targets = gpu_report.targets(timings := gpu_report.with_speedups(timings))
    assert [(row["speedup"], row["verdict"]) for row in targets] == [
        (5, "met"),
        (4, "missed"),
        (10, "wrong answer"),
        (None, "not measured"),
    ]
    assert "| a | quick | 5× | 4.00× | missed |" in gpu_report.tables({"timings": timings, "targets": targets})
