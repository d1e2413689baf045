"""Chapter 2: the gap beside every bound, where both are known exactly and for a classifier on MNIST's 4s and 9s."""

import math
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special
from sklearn.linear_model import RidgeClassifier

from thesis_ext import bounds
from thesis_ext.experiments import bounds_plots
from thesis_ext.experiments.harness import Run
from thesis_ext.experiments.report import Cell, Report, Table
from thesis_ext.io.mnist import load_mnist

Floats = NDArray[np.float64]
Row = dict[str, Any]


@dataclass(frozen=True)
class Schedule:
    """How many runs each estimate gets."""

    gaussian_runs: int
    mnist_runs: int
    swap_runs: int
    supersamples: int


QUICK, DEFAULT, THESIS = Schedule(500, 200, 30, 2), Schedule(5000, 1000, 300, 5), Schedule(30000, 5000, 2000, 20)

# Harutyunyan et al. (2021), for a four-layer CNN: the f-CMI bound at each n.
PUBLISHED_FCMI = {75: 0.243, 250: 0.107, 1000: 0.047, 4000: 0.026}
GAUSSIAN_SIZES, GAUSSIAN_NOISES = (2, 3, 5, 10, 20, 50, 100), (0.03, 0.06, 0.12, 0.25, 0.5, 1.0, 2.0, 4.0)
FINITE_SIZES, FINITE_TEMPERATURES = (1, 2, 3, 4, 5, 6), (0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
MNIST_NOISES = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8)


def reproduce(run: Run) -> Report:
    """Run the chapter's experiments on every core of the CPU, whatever `run.device`."""
    schedule = run.pick(quick=QUICK, default=DEFAULT, thesis=THESIS)
    mnist = load_mnist(run.data)
    run.depends_on(schedule)
    results = {
        "gaussian": run.stage("Gaussian mean", lambda: _gaussian_sweeps(schedule, run.seed)),
        "finite": run.stage("finite learner", _finite_sweeps),
    }
    chosen = np.isin(mnist.train_labels, (4, 9))
    results["mnist"] = _mnist_sweeps(
        run, schedule, edge_features(mnist.train_images[chosen]), mnist.train_labels[chosen]
    )
    bounds_plots.draw(run, results)
    tables = [_gaussian_table(), *_mnist_tables(results["mnist"], schedule)]
    return Report(tables, {"schedule": schedule, **results})


def edge_features(images: NDArray[np.uint8]) -> Floats:
    """Edge strength in 8 directions and 4 × 4 cells, (count, 128). Nothing is fitted, so nothing leaks between rows."""
    down, across = np.gradient(images.astype(np.float32) / 255, axis=(1, 2))
    strength, direction = np.hypot(down, across), np.round(np.arctan2(down, across) * 4 / np.pi) % 8
    cells = [(strength * (direction == k)).reshape(-1, 4, 7, 4, 7).mean(axis=(2, 4)) for k in range(8)]
    return np.sqrt(np.stack(cells, axis=-1).reshape(-1, 128), dtype=np.float64)


def _gaussian_sweeps(schedule: Schedule, seed: int) -> dict[str, list[Row]]:
    row = partial(_gaussian_row, runs=schedule.gaussian_runs, rng=np.random.default_rng(seed))
    return {
        "deterministic": [row(n, 0.0) for n in GAUSSIAN_SIZES],
        "by_n": [row(n, 0.5) for n in GAUSSIAN_SIZES],
        "by_noise": [row(10, noise) for noise in GAUSSIAN_NOISES],
    }


def _gaussian_row(n: int, noise: float, runs: int, rng: np.random.Generator) -> Row:
    def sample(size: int, generator: np.random.Generator) -> Floats:
        return generator.standard_normal(size)

    def distance(a: Floats, b: Floats) -> Floats:
        return np.abs(a - b)

    options: dict[str, Any] = {"runs": runs, "rng": rng, "n_jobs": -1, "progress": False}
    losses = bounds.measure(sample, lambda S, generator: generator.normal(S.mean(), noise), distance, n, **options)
    swap = bounds.swap_bound(sample, lambda S, _: S.mean(), n, lipschitz=1, metric=distance, noise=noise, **options)
    estimates = {"gap": losses.gap(), "loss_space": losses.wasserstein(), "swap_1": swap}
    return {
        "n": n,
        "noise": noise,
        "exact": asdict(bounds.gaussian_mean(n, noise=noise)),
        **{name: asdict(estimate) for name, estimate in estimates.items()},
    }


def _finite_sweeps() -> dict[str, list[Row]]:
    distances = np.abs(np.subtract.outer(np.arange(3), np.arange(3)))

    def row(n: int, temperature: float) -> Row:
        def gibbs(S: NDArray[np.int64]) -> Floats:
            return special.softmax(-distances[S].sum(axis=0) / temperature)

        exact = bounds.finite_learner([0.5, 0.3, 0.2], gibbs, distances, distances, n)
        return {"n": n, "noise": temperature, "exact": asdict(exact)}

    return {"by_n": [row(n, 1.0) for n in FINITE_SIZES], "by_noise": [row(5, t) for t in FINITE_TEMPERATURES]}


def _mnist_sweeps(run: Run, schedule: Schedule, X: Floats, y: NDArray[np.int64]) -> dict[str, list[Row]]:
    run.depends_on(X, y)
    classifier = RidgeClassifier()

    def options(name: str) -> dict[str, Any]:
        return {"rng": np.random.default_rng([run.seed, *name.encode()]), "n_jobs": -1}

    def by_n(n: int, **shared: Any) -> Row:
        losses = bounds.measure_estimator(classifier, X, y, n, runs=schedule.mnist_runs, **shared)
        fcmi = bounds.fcmi(classifier, X, y, n, supersamples=schedule.supersamples, **shared)
        return {"n": n, **_summary(losses), "fcmi": asdict(fcmi), "published_fcmi": PUBLISHED_FCMI[n]}

    def by_noise(noise: float, **shared: Any) -> Row:
        problem = (bounds.NoisyLinearClassifier(classifier, noise), X, y, 1000)
        losses = bounds.measure_estimator(*problem, runs=schedule.swap_runs, **shared)
        swap = bounds.swap_estimator(*problem, runs=schedule.swap_runs, **shared)
        return {"n": 1000, "noise": noise, **_summary(losses), "swap_1": asdict(swap)}

    def stage(name: str, compute: partial[Row]) -> Row:
        return run.stage(name, partial(compute, **options(name)))

    return {
        "by_n": [stage(f"4-vs-9, n = {n}", partial(by_n, n)) for n in PUBLISHED_FCMI],
        "by_noise": [stage(f"4-vs-9, noise = {noise}", partial(by_noise, noise)) for noise in MNIST_NOISES],
    }


def _summary(losses: bounds.Losses) -> Row:
    return {
        "train_error": losses.train.mean(),
        "test_error": losses.test.mean(),
        "gap": asdict(losses.gap()),
        "loss_space": asdict(losses.wasserstein()),
        "loss_space_betting": asdict(losses.wasserstein(method="betting")),
    }


def _gaussian_table() -> Table:
    cells: list[list[Cell]] = []
    for noise in (0.0, 0.5, 2.0):
        exact = bounds.gaussian_mean(10, noise=noise)
        misprint = math.sqrt(2 / 10) * exact.mi
        cells.append(
            [noise, exact.gap, exact.per_sample, exact.wasserstein, exact.mi_bound, exact.transport_bound, misprint]
        )
    return Table(
        "Mean of 10 Gaussian samples, loss |x − w|: exact values",
        ["Noise", "Gap", "Per sample", "Thm 2.10", "Thm 2.8", "Thm 2.12", "Thesis's (2.8)"],
        cells,
        [
            "Without noise the information is infinite, and the Wasserstein bound of Theorem 2.10 is not.",
            "Equation (2.8) as printed has the information outside the root, and can fall below the gap.",
        ],
    )


def _mnist_tables(sweeps: dict[str, list[Row]], schedule: Schedule) -> list[Table]:
    def rounded(*values: float) -> list[Cell]:
        return [f"{value:.4f}" for value in values]

    def measured(row: Row) -> list[Cell]:
        return rounded(row["test_error"], row["gap"]["value"], row["loss_space"]["upper"])

    by_n = Table(
        "MNIST 4-vs-9: ridge classifier on edge features, 0-1 loss",
        ["n", "Test error", "Gap", "Certified limit", "Our f-CMI", "Published f-CMI"],
        [[row["n"], *measured(row), *rounded(row["fcmi"]["value"]), row["published_fcmi"]] for row in sweeps["by_n"]],
        [
            f"Limits are Hoeffding's, at 95%, on the loss-space Wasserstein bound, from {schedule.mnist_runs:,} runs. "
            "Training and test rows are disjoint.",
            "The thesis has no experiment here. The published f-CMI (Harutyunyan et al. 2021) is for a CNN; ours is "
            "for this classifier. Neither is certified.",
        ],
    )
    by_noise = Table(
        "The same classifier with noise on its weights, n = 1,000",
        ["Noise", "Test error", "Gap", "Certified limit", "Swap bound", "Its certified limit"],
        [
            [row["noise"], *measured(row), *rounded(row["swap_1"]["value"], row["swap_1"]["upper"])]
            for row in sweeps["by_noise"]
        ],
        [
            f"From {schedule.swap_runs:,} runs on disjoint rows. Averaged over data sets like this one, the swap bound "
            "is at least Theorem 2.10's."
        ],
    )
    return [by_n, by_noise]
