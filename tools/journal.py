"""A pytest plugin that lets a run go on in a new process after a hang, a crash or a sticky CUDA error.

It appends a line of JSON to `--journal` as each test starts and ends, and leaves out the tests that are already there.
"""

import faulthandler
import json
import os
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

Entry = dict[str, Any]
DIED = "hung or crashed"


def read(path: Path) -> dict[str, Entry]:
    """Each test's last entry: its "outcome", and if it has them an "error" and a "timing"."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return {entry.pop("test"): entry for entry in map(json.loads, lines)}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path, help="where to record each test")
    parser.addoption("--patience", type=float, default=60, help="seconds after which a test is taken to hang")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Journal(config.getoption("journal"), config.getoption("patience")))


class Journal:
    def __init__(self, path: Path, patience: float) -> None:
        self.path, self.patience, self.entry = path, patience, Entry()
        self.stderr = os.dup(2)  # pytest captures the descriptor itself while a test runs.

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        done = read(self.path)
        items[:] = [item for item in items if item.nodeid not in done]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self.entry = {"outcome": "passed"}
        self._write(item, {"outcome": DIED})
        # This watchdog needs no GIL. It prints every thread's stack, and ends the process.
        faulthandler.dump_traceback_later(self.patience, exit=True, file=self.stderr)
        result = yield
        self._write(item, self.entry)
        if self.entry["outcome"] == "failed" and not _gpu_still_works():
            item.session.shouldfail = "CUDA no longer works in this process"
        faulthandler.cancel_dump_traceback_later()
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.outcome != "passed" and self.entry["outcome"] != "failed":
            self.entry["outcome"] = report.outcome
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            self.entry.setdefault("error", crash.message if crash else report.longreprtext)
            print(f"\n{report.longreprtext}", flush=True)  # pytest's own summary dies with the process.
        self.entry.update(report.user_properties)

    def _write(self, item: pytest.Item, entry: Entry) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps({"test": item.nodeid, **entry}) + "\n")


def _gpu_still_works() -> bool:
    torch = sys.modules.get("torch")
    try:
        if torch is not None and torch.cuda.is_initialized():
            torch.rand(1, device="cuda").item()  # A capture that failed can leave the generator unusable too.
    except RuntimeError:
        return False
    return True
