"""Turns pytest-benchmark's JSON into the tables of docs/benchmarks.md and the README's plot.

Usage: python -m benchmarks.report RESULTS.json [MORE.json ...]; a later file's measurements replace an earlier one's.
"""

import json
import sys
from collections import defaultdict
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from thesis_ext.io.atomic import atomic_path

DOCS = Path(__file__).parents[1] / "docs"
MARKER = "<!-- make bench writes everything below this line. -->"
POINT_PEERS = ("best loop", "best loop in JAX")


class Timing(NamedTuple):
    contender: str
    seconds: float
    quality: str | None
    peak_mb: float | None

    @property
    def ours(self):
        return self.contender.startswith("thesis-ext")


def read_timings(runs):
    """{section: {case: [Timing]}}, in the order of the run."""
    sections = defaultdict(lambda: defaultdict(dict))
    for entry in (entry for run in runs for entry in run["benchmarks"] if "contender" in entry["extra_info"]):
        (section, case), info = entry["group"].split(": ", 1), entry["extra_info"]
        seconds = entry["stats"]["median"] * info["scale"]
        sections[section][case][entry["fullname"]] = Timing(
            info["contender"], seconds, info["quality"], info["peak_mb"]
        )
    return {name: {case: list(found.values()) for case, found in cases.items()} for name, cases in sections.items()}


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size or unit == "µs":
            return f"{float(f'{seconds / size:.3g}'):g} {unit}"
    raise AssertionError


def ratio(value):
    return (
        f"{value:.0f}×"
        if value >= 10
        else f"{value:.1f}×"
        if value >= 1.2
        else f"{value:.2f}×"
        if value >= 0.1
        else f"1/{1 / value:,.0f}"
    )


def table(cases):
    lines = [
        "| Case | Contender | Time | Against ours | Quality | Peak memory |",
        "| --- | --- | ---: | ---: | --- | ---: |",
    ]
    for case, timings in cases.items():
        timings = sorted(timings, key=lambda timing: not timing.ours)
        for index, timing in enumerate(timings):
            cells = [
                "" if index else case,
                f"**{timing.contender}**" if timing.ours else timing.contender,
                duration(timing.seconds),
                ratio(timing.seconds / timings[0].seconds) if index and timings[0].ours else "",
                timing.quality or "",
                "" if timing.peak_mb is None else f"{timing.peak_mb:.0f} MB",
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def summary(batches, points):
    """For each trained decoder that has both, how many times as long the best loop takes."""

    def seconds(timings, name):
        return next(timing.seconds for timing in timings if name in timing.contender.split(", "))

    def against(timings, peer):
        return " / ".join(ratio(seconds(timings, peer) / seconds(timings, ours)) for ours in ("frozen", "not frozen"))

    lines = ["| Decoder | Batch | Frozen, the batch takes | Best loop | On one point | The same loop in JAX |"]
    lines.append("| --- | ---: | ---: | ---: | ---: | ---: |")
    for case, timings in batches.items():
        title, _, rows = case.rpartition(", batch ")
        if title in points:
            ratios = [against(timings, "best loop"), *(against(points[title], peer) for peer in POINT_PEERS)]
            cells = [title, rows, duration(seconds(timings, "frozen")), *ratios]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(
        ["Each pair is the peer's time over that of the frozen layer, and of the layer itself.", "", *lines]
    )


def environment(run):
    cpu, packages = (
        run["machine_info"]["cpu"],
        {found.name.lower(): found.version for found in metadata.distributions()},
    )
    versions = ", ".join(f"{name} {packages[name]}" for name in ("torch", "jax", "optimistix") if name in packages)
    vectors = next((name for name in ("avx512f", "avx2") if name in cpu.get("flags", ())), "baseline")
    processor = f"{cpu['brand_raw']} (family {cpu.get('family')}, {vectors})"
    return f"Measured on {cpu['count']} cores of an {processor}, with {versions}."


def plot(case, timings):
    figure = Figure(figsize=(7, 3.6), dpi=130, layout="constrained")
    axes = figure.subplots()
    for ours, label, colour in ((True, "thesis-ext", "#0072b2"), (False, "Adam in eager PyTorch", "#d55e00")):
        line = [timing for timing in timings if timing.ours == ours]
        points = [(1000 * timing.seconds, float(timing.quality.split()[-1])) for timing in line]
        axes.plot(*zip(*points, strict=True), "o-", color=colour, label=label)
        axes.plot(*points[-1], "*", color=colour, markersize=15)
        axes.annotate("default" if ours else "tuned", points[-1], (0, 12), textcoords="offset points", ha="center")
    axes.set(
        xscale="log",
        xlabel="time (ms)",
        ylabel="mean distance to the manifold",
        title=case.capitalize().replace("mnist", "MNIST"),
    )
    axes.margins(x=0.12)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with atomic_path(DOCS / "images" / "distance-against-time.png") as path:
        figure.savefig(path)


def main(paths):
    runs = [json.loads(Path(path).read_text()) for path in paths]
    sections = read_timings(runs)
    for case, timings in sections.pop("Plot", {}).items():
        plot(case, timings)
    page = DOCS / "benchmarks.md"
    introduction, _, before = page.read_text(encoding="utf-8").partition(MARKER)
    # A section that these runs lack stays as it is.
    texts = {text.partition("\n")[0]: text.strip() for text in before.split("\n### ")[1:]}
    texts |= {name: f"{name}\n\n{environment(runs[0])}\n\n{table(cases)}" for name, cases in sections.items()}
    if {"Trained decoders", "One point"} <= sections.keys():
        texts.pop("At a glance", None)
        texts = {
            "At a glance": f"At a glance\n\n{summary(sections['Trained decoders'], sections['One point'])}"
        } | texts
    figures = "\n\n".join(f"### {text}" for text in texts.values())
    with atomic_path(page) as path:
        path.write_text(f"{introduction}{MARKER}\n\n{figures}\n", encoding="utf-8")
    print(figures)


if __name__ == "__main__":
    main(sys.argv[1:])
