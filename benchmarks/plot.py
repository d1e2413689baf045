"""The plot of the objective against time, for the layer and both Adam loops."""

from matplotlib.figure import Figure

from thesis_ext.io.atomic import atomic_path

CURVES = {
    "thesis-ext": ("thesis-ext, by tolerance (★ is the default)", "#0072b2"),
    "best loop": ("best loop, tuned anew for each number of steps", "#009e73"),
    "usual loop": ("usual loop, by steps and restarts", "#d55e00"),
}


def plot(case, timings, destination):
    figure = Figure(figsize=(7, 3.6), dpi=130, layout="constrained")
    axes = figure.subplots()
    for name, (label, colour) in CURVES.items():
        curve = [timing for timing in timings if timing.contender.startswith(name)]
        points = [(1000 * timing.seconds, float(timing.quality.split()[-1])) for timing in curve]
        axes.plot(*zip(*points, strict=True), "o-", color=colour, label=label)
        if curve[-1].ours:
            axes.plot(*points[-1], "*", color=colour, markersize=15)
            axes.axhline(points[-1][1], color=colour, linewidth=0.6, linestyle=":")
            axes.set_ylim(0.97 * points[-1][1], 1.5 * points[-1][1])
    axes.set(xscale="log", xlabel="time (ms)", ylabel="mean squared distance", title=case[0].upper() + case[1:])
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=2, fontsize="small")
    with atomic_path(destination) as path:
        figure.savefig(path)
