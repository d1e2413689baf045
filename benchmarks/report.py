"""Prints a suite's tables. If its run was whole, it also writes them into docs/benchmarks.md.

Usage: python -m benchmarks.report SUITE RESULTS.json [MORE.json ...]; later measurements replace earlier ones.
"""

import json
import re
import sys
from pathlib import Path

from benchmarks.plot import plot
from benchmarks.timings import duration, environment, ratio, read_timings
from thesis_ext.io.atomic import atomic_path

DOCS = Path(__file__).parents[1] / "docs"
NARROWED = "Trained decoders, with AVX2 alone"  # Only a CPU with AVX-512 runs it.
#: The sections of each make target.
SUITES = {
    "bench": [
        "Trained decoders",
        NARROWED,
        "Untuned problems",
        "One point",
        "Training through the layer",
        "Other peers and shapes",
        "AdamSolver",
        "Bottleneck loss, forward and backward",
        "Bottleneck predictions",
        "Tables",
        "Forecasting",
        "Bounds",
        "Commands",
    ],
    "studies": ["Trust", "Surfaces"],
}
#: The rows of the first table: their titles, and the section and case of each.
SUMMARY = {
    "Project 1,000 images, thesis decoder": (
        "Trained decoders",
        "thesis decoder with its training latents, batch 1,000",
    ),
    "Project 1,000 images, VAE": ("Trained decoders", "VAE 20-400-784, batch 1,000"),
    "Project 1,000 images, conditional VAE": ("Trained decoders", "conditional VAE, batch 1,000"),
    "Project 100 images, DCGAN": ("Trained decoders", "DCGAN, batch 100"),
    "Fit 100 shapes, DeepSDF": ("Trained decoders", "DeepSDF under L1, 500 points, batch 100"),
    "Project one image, VAE": ("One point", "VAE 20-400-784"),
    "A training step through the layer": ("Training through the layer", "10-300-700-784, a step of 128"),
    "The bottleneck loss at the thesis's size": ("Bottleneck loss, forward and backward", "500 × 168 × 14"),
}
YARDSTICKS = ("torch.mm", "15 eager Adam steps")  # These do another job than ours, so they cannot win.


def markdown(columns, rows):
    """A column whose name ends in a colon holds numbers."""
    rule = ["---:" if name.endswith(":") else "---" for name in columns]
    return "\n".join(f"| {' | '.join(row)} |" for row in [[name.rstrip(":") for name in columns], rule, *rows])


def peers(timings):
    """The fastest first."""
    rivals = (timing for timing in timings if not timing.ours and not any(y in timing.contender for y in YARDSTICKS))
    return sorted(rivals, key=lambda timing: timing.seconds)


def summary(sections):
    rows = []
    for title, (section, case) in SUMMARY.items():
        ours, peer = sections[section][case][0], peers(sections[section][case])[0]
        name, speed_up = peer.contender.partition(",")[0], ratio(peer.seconds / ours.seconds)
        rows.append([title, duration(ours.seconds), name, duration(peer.seconds), f"**{speed_up}**"])
    return markdown(["Job", "thesis-ext:", "Fastest peer", "Its time:", "Speed-up:"], rows)


def losses(sections):
    """Every case in which a peer is faster than one of our contenders, with the fastest peer and our slowest."""
    rows = []
    for section, cases in sections.items():
        for case, timings in cases.items():
            ours = max((timing for timing in timings if timing.ours), key=lambda timing: timing.seconds)
            if (found := peers(timings)) and (peer := found[0]).seconds < ours.seconds:
                variant = ours.contender.partition(",")[1:]
                name, factor = peer.contender.partition(",")[0], ratio(ours.seconds / peer.seconds)
                rows.append([f"{section}: {case}{''.join(variant)}", name, factor])
    return markdown(["Case", "Fastest peer", "Our time over its:"], rows)


def table(cases):
    rows = [
        [
            "" if index else case,
            f"**{timing.contender}**" if timing.ours else timing.contender,
            duration(timing.seconds),
            ratio(timing.seconds / timings[0].seconds) if index and timings[0].ours else "",
            timing.quality or "",
            "" if timing.peak_mb is None else f"{timing.peak_mb:.0f} MB",
        ]
        for case, timings in cases.items()
        for index, timing in enumerate(timings)
    ]
    return markdown(["Case", "Contender", "Time:", "Against ours:", "Quality", "Peak memory:"], rows)


def rewrite_page(suite, blocks):
    page = DOCS / "benchmarks.md"
    text = re.sub(
        rf"(<!-- make {suite}: (\w+) -->\n).*?(<!-- end -->)",
        lambda block: f"{block[1]}\n{blocks[block[2]]}\n\n{block[3]}",
        page.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )
    with atomic_path(page) as path:
        path.write_text(text, encoding="utf-8")


def main(suite, *paths):
    runs = [json.loads(Path(path).read_text()) for path in paths]
    timings, machine = read_timings(runs), environment(runs[0])
    sections = {name: timings[name] for name in SUITES[suite] if name in timings}
    tables = "\n\n".join([machine, *(f"### {name}\n\n{table(cases)}" for name, cases in sections.items())])
    print(tables)
    if missing := [name for name in SUITES[suite] if name not in [*sections, NARROWED]]:
        print(f"\nThe docs are left as they were, since this run lacks: {'; '.join(missing)}.")
        return
    blocks = {"losses": losses(sections), "tables": tables}
    if suite == "bench":
        blocks["summary"] = f"{summary(sections)}\n\n{machine}"
        plot(*timings["Plot"].popitem(), DOCS / "images" / "distance-against-time.png")
    rewrite_page(suite, blocks)


if __name__ == "__main__":
    main(*sys.argv[1:])
