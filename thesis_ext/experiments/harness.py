"""What every experiment shares: its options, its resumable stages and its output folder.

A driver is the module `thesis_ext/experiments/NAME.py`, with one entry point:

    def reproduce(run: Run) -> Report:
        schedule = run.pick(quick=QUICK, default=DEFAULT, thesis=THESIS)
        data = load(run.data)
        run.depends_on(schedule, data)
        fit = run.stage("train", lambda: train(data, schedule, run.seed, run.device))
        with run.figure("loss") as figure:
            figure.subplots().plot(fit["losses"])
        table = Table("Test error", ["Model", "Ours", "Thesis"], [["surface", fit["error"], 0.35]])
        return Report([table], {"error": fit["error"]})
"""

import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from matplotlib.figure import Figure

from thesis_ext import __version__, _plotting
from thesis_ext.experiments.report import FILES, Report, is_result
from thesis_ext.experiments.stages import fingerprint, load_stage, save_stage
from thesis_ext.io.outputs import check_outputs

T = TypeVar("T")
Mode = Literal["quick", "default", "thesis"]


@dataclass
class Run:
    """One run of a driver. `log` receives a line when a stage starts, ends or is reused."""

    out: Path
    data: Path | None = None
    seed: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    mode: Mode = "default"
    log: Callable[[str], None] = lambda line: None
    _dependencies: str = field(default="", init=False, repr=False)

    def pick(self, *, quick: T, default: T, thesis: T) -> T:
        """The value for this run's mode."""
        return {"quick": quick, "default": default, "thesis": thesis}[self.mode]

    def settings(self) -> dict[str, Any]:
        """The options that every stage depends on."""
        return {"version": __version__, "mode": self.mode, "seed": self.seed, "device": str(self.device)}

    def depends_on(self, *inputs: Any) -> None:
        """Declare the data and schedules behind all later stages, which are reused only while these are the same."""
        self._dependencies = fingerprint([self._dependencies, inputs])

    def stage(self, name: str, compute: Callable[[], T], inputs: Any = None) -> T:
        """Return `compute()`, or its saved result if this stage was finished before under the same conditions.

        The conditions are `settings()`, all that `depends_on` has been given, and `inputs`: whatever else this one
        stage reads, such as an earlier stage's result. The result is nested dicts, lists and tuples of JSON values,
        arrays and tensors. It always comes from the file, with tensors on the CPU, and torch's global generator is
        seeded from the run's seed and `name`, so a resumed run equals one that was never stopped.
        """
        key = fingerprint([name, self.settings(), self._dependencies, inputs])
        path = self.out / "stages" / f"{re.sub(r'[^A-Za-z0-9.]+', '-', name)}-{key[:16]}.safetensors"
        with suppress(FileNotFoundError, ValueError):  # A damaged stage is simply made again.
            value = load_stage(path)
            self.log(f"{name}: reused from an earlier run")
            return value
        self.log(f"{name} ...")
        start = time.perf_counter()
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(int(fingerprint([self.seed, name])[:15], 16))
            save_stage(path, compute())
        self.log(f"{name}: done in {time.perf_counter() - start:.1f} s")
        return load_stage(path)

    def figure(self, name: str, size: tuple[float, float] = (7.0, 4.2)) -> AbstractContextManager[Figure]:
        """A figure of `size` inches in the common style, saved as NAME.png when its block ends."""
        check_outputs([path := self.out / f"{name}.png"], [self.data])
        return _plotting.figure(path, size)


def run_experiment(name: str, run: Run) -> Report:
    """Run the driver `name`, and write results.json and table.md beside its plots in `run.out`."""
    if run.data is not None and not run.data.exists():
        raise FileNotFoundError(f"there is no file or folder at {run.data}")
    check_outputs([run.out / name for name in FILES], [run.data], is_result)
    report: Report = import_module(f"thesis_ext.experiments.{name}").reproduce(run)
    report.write(run.out, {"experiment": name, **run.settings()})
    return report
