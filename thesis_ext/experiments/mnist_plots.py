"""The plots of `thesis-ext reproduce mnist`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from thesis_ext.experiments.harness import Run
from thesis_ext.experiments.mnist_measures import STRENGTH, STRENGTHS
from thesis_ext.experiments.mnist_tables import FAMILIES, best_of, worst_case

EXAMPLES = 6  # Rows in each panel of Figure 3.3.
_STYLES = {"surface": "C0o-", "DAE": "C1s-", "AE": "C2^-", "none": "C6:"}
_PANELS = {
    "noise": ("(a) Gaussian noise", "standard deviation"),
    "pgd": ("(b) PGD on the bare classifier", "strength"),
    "on_manifold": ("(c) On-manifold PGD", "strength"),
}


def draw(run: Run, results: Mapping[str, Any], examples: Mapping[str, Mapping[str, Any]]) -> None:
    """Write figure-3-2.png and figure-3-3.png."""
    with run.figure("figure-3-2", (12, 4.2)) as figure:
        _strengths(figure, results)
    with run.figure("figure-3-3", (12, 4.8)) as figure:
        parts: Any = figure.subfigures(
            1, len(examples), width_ratios=[len(panel) for panel in examples.values()], wspace=0.06
        )
        for part, (title, panel) in zip(parts, examples.items(), strict=True):
            _examples(part, title, panel)
        figure.supxlabel("Each corner holds the classifier's answer, in orange where it is wrong.", fontsize=9)


def _strengths(figure: Figure, results: Mapping[str, Any]) -> None:
    panels = figure.subplots(1, len(_PANELS), sharey=True)
    for axes, (kind, (title, label)) in zip(panels, _PANELS.items(), strict=True):
        curves = results["curves"][kind]
        means = {name: float(np.mean(curve)) for name, curve in curves.items()}
        for family in (*FAMILIES, "none") if "none" in curves else FAMILIES:
            name = best_of(family, curves, means.__getitem__)
            axes.plot(STRENGTHS, curves[name], _STYLES[family], label=name.replace("none", "no defence"))
        axes.set(title=title, xlabel=label, xticks=STRENGTHS, ylim=(-0.02, 1.02))
    _adaptive(panels[1], results)
    panels[0].set_ylabel("accuracy")
    for axes, corner in zip(panels, ("lower left", "upper right", "best"), strict=True):
        axes.legend(loc=corner)


def _adaptive(axes: Axes, results: Mapping[str, Any]) -> None:
    found = {**results["other_strengths"], STRENGTH: results["adaptive"]["surface"]}
    worst = {strength: worst_case(found[strength]) for strength in sorted(found)}
    values, lows, highs = np.array([(each.value, each.low, each.high) for each in worst.values()]).T
    label = "surface, adaptive\nworst case"
    axes.errorbar(list(worst), values, (values - lows, highs - values), fmt="C3D--", capsize=3, label=label)


def _examples(part: SubFigure, title: str, panel: Mapping[str, Mapping[str, Any]]) -> None:
    part.suptitle(title, fontsize=11)
    grid = part.subplots(EXAMPLES, len(panel))
    for cells, (name, column) in zip(grid.T, panel.items(), strict=True):
        cells[0].set_title(name, fontsize=9)
        for axes in cells:
            axes.set_axis_off()
        for axes, image, answer, label in zip(
            cells, column["images"], column["answers"], column["labels"], strict=False
        ):
            axes.imshow(image.view(28, 28).numpy(), cmap="gray", vmin=0, vmax=1)
            box = {"facecolor": "white" if answer == label else "C4", "linewidth": 0, "pad": 1}
            axes.text(0.04, 0.96, int(answer), transform=axes.transAxes, va="top", fontsize=7, bbox=box)
