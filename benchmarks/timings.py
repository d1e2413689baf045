"""Reads pytest-benchmark's JSON, and words its numbers."""

from collections import defaultdict
from importlib import metadata
from typing import NamedTuple


class Timing(NamedTuple):
    contender: str
    seconds: float
    quality: str | None
    peak_mb: float | None

    @property
    def ours(self):
        return self.contender.startswith("thesis-ext")


def read_timings(runs):
    """{section: {case: [Timing]}}, in the order of the run but with ours first. A later run replaces an earlier one."""
    sections = defaultdict(lambda: defaultdict(dict))
    for entry in (entry for run in runs for entry in run["benchmarks"] if "contender" in entry["extra_info"]):
        (section, case), info = entry["group"].split(": ", 1), entry["extra_info"]
        seconds = entry["stats"]["median"] * info["scale"]
        sections[section][case][entry["fullname"]] = Timing(
            info["contender"], seconds, info["quality"], info["peak_mb"]
        )
    return {
        name: {case: sorted(found.values(), key=lambda timing: not timing.ours) for case, found in cases.items()}
        for name, cases in sections.items()
    }


def environment(run):
    cpu = run["machine_info"]["cpu"]
    packages = {found.name.lower(): found.version for found in metadata.distributions()}
    versions = ", ".join(f"{name} {packages[name]}" for name in ("torch", "jax", "optimistix") if name in packages)
    vectors = next((name for name in ("avx512f", "avx2") if name in cpu.get("flags", ())), "baseline")
    processor = f"{cpu['brand_raw']} (family {cpu.get('family')}, {vectors})"
    return f"Measured on {cpu['count']} cores of an {processor}, with {versions}."


def duration(seconds):
    rounded = float(f"{seconds:.3g}")
    unit, size = ("s", 1) if rounded >= 1 else ("ms", 1e-3) if rounded >= 1e-3 else ("µs", 1e-6)
    return f"{rounded / size:g} {unit}"


def ratio(value):
    if value < 0.1:
        return f"1/{1 / value:,.0f}"
    return f"{value:,.{0 if value >= 10 else 1 if value >= 1.2 else 2}f}×"
