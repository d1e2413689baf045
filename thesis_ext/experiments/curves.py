"""Section 3.4.1: a curve through each of three sets of points in the plane (Figure 3.1)."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from numpy.typing import NDArray
from sklearn.decomposition import PCA

from thesis_ext.experiments.harness import Run
from thesis_ext.experiments.report import Report, Table
from thesis_ext.surface.network import make_decoder
from thesis_ext.surface.training import fit_surface

Points = NDArray[np.float32]
_NOISE = 0.5  # The standard deviation across the moons and circles.
_MOON_RADIUS = 5.0
_CURVE_POINTS = 2000


@dataclass(frozen=True)
class Schedule:
    """`points` counts the training points, and also the test points."""

    points: int
    epochs: int


QUICK, THESIS = Schedule(500, 40), Schedule(1000, 50)


def gaussians(count: int, rng: np.random.Generator) -> tuple[Points, None]:
    """N((−5, −5), I) and N((−10, −10), 2I). No curve lies behind them."""
    second = rng.integers(2, size=(count, 1))
    return (-5 - 5 * second + np.sqrt(1 + second) * rng.standard_normal((count, 2))).astype(np.float32), None


def moons(count: int, rng: np.random.Generator) -> tuple[Points, float]:
    """Two interlocking half circles, and the points' mean distance from their own."""
    second = rng.integers(2, size=count)
    centres = _MOON_RADIUS * np.outer(second, (1, 0.5))
    return _arcs(centres, _MOON_RADIUS, np.pi * (second + rng.random(count)), rng)


def circles(count: int, rng: np.random.Generator) -> tuple[Points, float]:
    """Circles of radius 2 and 5 about (−5, −5), and the points' mean distance from their own."""
    return _arcs((-5, -5), rng.choice((2.0, 5.0), count), 2 * np.pi * rng.random(count), rng)


DATA_SETS = {"Two Gaussians": gaussians, "Moons": moons, "Circles": circles}


def reproduce(run: Run) -> Report:
    """Fit the thesis's 1-75-75-75-2 ReLU network to each data set, and measure it on fresh points."""
    schedule = run.pick(quick=QUICK, default=THESIS, thesis=THESIS)
    run.depends_on(schedule)
    fits = {name: run.stage(name, partial(_fit, name, schedule, run)) for name in DATA_SETS}
    with run.figure("figure-3-1", (12, 4.2)) as figure:
        for axes, letter, (name, fit) in zip(figure.subplots(1, len(fits)), "abc", fits.items(), strict=True):
            _draw(axes, f"({letter}) {name}", fit)
    distances = {name: fit["distances"] for name, fit in fits.items()}
    table = Table(
        f"Mean distance to the curve, from {schedule.points:,} training points and as many fresh ones",
        ["Data", "Training points", "Fresh points", "Best straight line", "True curves", "Thesis"],
        [[name, *found.values(), None] for name, found in distances.items()],
        ["The thesis shows these fits in Figure 3.1, and gives no distances."],
    )
    return Report([table], {"schedule": schedule, "distances": distances})


def _arcs(centres: Any, radii: Any, angles: Any, rng: np.random.Generator) -> tuple[Points, float]:
    across = _NOISE * rng.standard_normal(len(angles))
    points = centres + ((radii + across) * np.stack([np.cos(angles), np.sin(angles)])).T
    return points.astype(np.float32), float(np.abs(across).mean())


def _fit(name: str, schedule: Schedule, run: Run) -> dict[str, Any]:
    rng = np.random.default_rng([run.seed, *name.encode()])
    (train, _), (test, floor) = (DATA_SETS[name](schedule.points, rng) for _ in range(2))
    decoder = make_decoder((1, 75, 75, 75, 2), "relu", False, run.seed).to(run.device)
    layer = fit_surface(decoder, train, schedule.epochs, batch_size=100, learning_rate=1e-3, seed=run.seed)
    line = PCA(1).fit(train)
    with torch.no_grad():
        seen, fresh = (layer.solve(torch.tensor(points, device=run.device)) for points in (train, test))
        latents = torch.linspace(seen.latents.min(), seen.latents.max(), _CURVE_POINTS, device=run.device)
        curve = decoder(latents[:, None]).numpy(force=True)
    distances = {
        "train": seen.distance.mean().item(),
        "test": fresh.distance.mean().item(),
        "line": np.linalg.norm(line.inverse_transform(line.transform(test)) - test, axis=1).mean(),
        "true_curves": floor,
    }
    return {"points": train, "curve": curve, "distances": distances}


def _draw(axes: Axes, title: str, fit: dict[str, Any]) -> None:
    axes.plot(*fit["points"].T, "C0o", markersize=3, alpha=0.5, markeredgewidth=0)
    axes.plot(*fit["curve"].T, color="C1", linewidth=2)
    axes.set_title(title)
    axes.set_aspect("equal", "datalim")
