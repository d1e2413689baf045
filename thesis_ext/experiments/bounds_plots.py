"""The plots of `thesis-ext reproduce bounds`."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from thesis_ext.experiments.harness import Run

Rows = Sequence[dict[str, Any]]

# The label, colour and dashes of each exact quantity.
_CURVES = {
    "gap": ("gap", "C6", "-"),
    "per_sample": ("per-sample Wasserstein", "C5", "-"),
    "wasserstein": ("Wasserstein, Theorem 2.10", "C0", "-"),
    "swap_1": ("swap, p = 1", "C2", "--"),
    "per_sample_mi_bound": ("per-sample information", "C4", "--"),
    "mi_bound": ("information, Theorem 2.8", "C1", "-"),
    "transport_bound": ("transport, Theorem 2.12", "C3", ":"),
}


def draw(run: Run, results: dict[str, dict[str, Any]]) -> None:
    """Write gaussian.png, finite.png and mnist.png."""
    with run.figure("gaussian", (12, 5.2)) as figure:
        _gaussian(figure, results["gaussian"])
    with run.figure("finite", (9, 4.8)) as figure:
        _finite(figure, results["finite"])
    with run.figure("mnist", (11, 5.2)) as figure:
        _mnist(figure, results["mnist"])


def _gaussian(figure: Figure, sweeps: dict[str, Rows]) -> None:
    panels = [
        ("deterministic", "n", "samples, n", "No noise"),
        ("by_n", "n", "samples, n", f"Noise {sweeps['by_n'][0]['noise']:g}"),
        ("by_noise", "noise", "noise on the mean", f"n = {sweeps['by_noise'][0]['n']}"),
    ]
    for axes, (sweep, key, label, title) in zip(figure.subplots(1, 3, sharey=True), panels, strict=True):
        rows = sweeps[sweep]
        x = _exact_curves(axes, rows, key, label, title)
        _measured_gap(axes, x, rows)
        for name, text, style in (("loss_space", "loss-space Wasserstein", "C3x"), ("swap_1", "swap", "C2+")):
            axes.plot(x, [row[name]["value"] for row in rows], style, markersize=9, label=f"{text}, estimated")
    _finish(figure, "The mean of n draws from N(0, 1), with loss |x − w|. Lines are exact; Theorem 2.10 has p = 2", 4)


def _finite(figure: Figure, sweeps: dict[str, Rows]) -> None:
    left, right = figure.subplots(1, 2, sharey=True)
    _exact_curves(left, sweeps["by_n"], "n", "samples, n", f"Temperature {sweeps['by_n'][0]['noise']:g}")
    _exact_curves(right, sweeps["by_noise"], "noise", "temperature", f"n = {sweeps['by_noise'][0]['n']}")
    _finish(figure, "A Gibbs learner on three symbols, with loss |x − w|. All values are exact, with p = 1", 4)


def _mnist(figure: Figure, sweeps: dict[str, Rows]) -> None:
    left, right = figure.subplots(1, 2)
    rows = sweeps["by_n"]
    x = _measured_curves(left, rows, "n", "training samples, n", "No noise")
    left.plot(x, [row["fcmi"]["value"] for row in rows], "C1o-", label="f-CMI, this classifier")
    left.plot(x, [row["published_fcmi"] for row in rows], "C1^:", label="f-CMI, published for a CNN")
    rows = sweeps["by_noise"]
    x = _measured_curves(right, rows, "noise", "noise on the weights", f"n = {rows[0]['n']:,}")
    right.plot(x, [row["swap_1"]["upper"] for row in rows], "C2s-", label="swap, certified 95% limit")
    right.plot(x, [row["swap_1"]["value"] for row in rows], "C2s--", label="swap, estimated", fillstyle="none")
    _finish(figure, "MNIST 4-vs-9: a ridge classifier on edge features, with 0-1 loss", 3)


def _exact_curves(axes: Axes, rows: Rows, key: str, label: str, title: str) -> list[float]:
    x = _frame(axes, rows, key, label, title)
    infinite = []
    for name, (text, color, dashes) in _CURVES.items():
        values = [row["exact"][name] for row in rows]
        if all(map(math.isinf, values)):
            infinite.append(f"{text}: ∞")
        else:
            axes.plot(x, values, dashes, color=color, label=text, linewidth=2.5 if dashes == ":" else 1.5)
    axes.text(0.03, 0.03, "\n".join(infinite), color="C1", fontweight="bold", transform=axes.transAxes)
    return x


def _measured_curves(axes: Axes, rows: Rows, key: str, label: str, title: str) -> list[float]:
    x = _frame(axes, rows, key, label, title)
    axes.plot(x, [row["test_error"] for row in rows], ".:", color="grey", label="test error")
    _measured_gap(axes, x, rows)
    for name, text, style in (("loss_space", "Hoeffding", "C0o-"), ("loss_space_betting", "betting", "C5o--")):
        limits = [row[name]["upper"] for row in rows]
        axes.plot(x, limits, style, label=f"loss-space Wasserstein, certified 95% limit ({text})")
    return x


def _measured_gap(axes: Axes, x: list[float], rows: Rows) -> None:
    gaps, errors = ([row["gap"][name] for row in rows] for name in ("value", "stderr"))
    axes.errorbar(x, gaps, errors, fmt="C6o", linewidth=1, label="gap, measured (± standard error)")


def _frame(axes: Axes, rows: Rows, key: str, label: str, title: str) -> list[float]:
    x = [row[key] for row in rows]
    axes.set(xscale="log", yscale="log", xlabel=label, title=title)
    axes.set_xticks(x, [f"{value:,g}" for value in x])
    axes.set_xticks([], minor=True)
    axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
    axes.yaxis.set_major_formatter("{x:g}")
    return x


def _finish(figure: Figure, title: str, columns: int) -> None:
    entries = {
        label: handle
        for axes in reversed(figure.axes)
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.axes[0].set_ylabel("loss")
    figure.legend(list(entries.values()), list(entries), loc="outside lower center", ncols=columns)
    figure.suptitle(title)
