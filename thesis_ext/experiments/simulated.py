"""Chapter 4, Figure 4.2: a noisy linear filter, for which the best possible error is known."""

import numpy as np
from scipy import signal

from thesis_ext.experiments import beta_sweeps as sweeps
from thesis_ext.experiments.beta_sweeps import Fit, Floats, Schedule, Task, nmae
from thesis_ext.experiments.harness import Run
from thesis_ext.experiments.report import Cell, Report, Table

STEPS, DECAY, LENGTH = 10_000, 0.8, 30
BETAS, QUICK_BETAS, THESIS_BEST = (0.001, 0.01, 0.1, 0.3, 0.6, 1.0, 10.0), (0.01, 0.1, 1.0), 0.1


def simulate(seed: int) -> tuple[Task, Floats]:
    """The task y_t = Σ 0.8^k x_{t−k} + N(0, 1), and y's true conditional mean."""
    x, noise = np.random.default_rng(seed).standard_normal((2, STEPS))
    mean = signal.lfilter([1.0], [1.0, -DECAY], x)
    return Task(x[:, None], mean + noise, LENGTH), mean


def reproduce(run: Run) -> Report:
    """Train at each β, and compare with the conditional mean on the same draw."""
    task, mean = simulate(run.seed)
    schedule = run.pick(quick=Schedule(300, 32, 1e-2), default=Schedule(1000, 100), thesis=task.epochs(2000, 200))
    betas = run.pick(quick=QUICK_BETAS, default=BETAS, thesis=BETAS)
    fits = [sweeps.fit_stage(run, task, beta, schedule) for beta in betas]
    parts = {"train": slice(task.split), "test": slice(task.split, None)}
    floor = {name: nmae(task.y[part], mean[part]) for name, part in parts.items()}
    for fit in fits:
        fit |= {f"whole_{name}_nmae": nmae(task.y[part], fit["whole"][part]) for name, part in parts.items()}
    _draw(run, task, fits, floor["test"])
    best = fits[betas.index(THESIS_BEST)]
    results = {"schedule": schedule, "floor": floor, "above_floor": best["whole_test_nmae"] - floor["test"]}
    return Report([_table(fits, floor)], results | {"sweep": [sweeps.scalars(fit) for fit in fits]})


def _table(fits: list[Fit], floor: dict[str, float]) -> Table:
    rows: list[list[Cell]] = [
        ["thesis, at its β = 1", 0.292, 0.349, None, None],
        ["floor: the true mean", floor["train"], floor["test"], None, None],
    ]
    keys = "whole_train_nmae", "whole_test_nmae", "test_nmae", "kl"
    rows += [[sweeps.beta_label(fit), *(round(fit[key], 4) for key in keys)] for fit in fits]
    notes = [
        "No predictor can be expected to beat the floor, which knows the filter. The thesis's figures lie below it.",
        "Our models read the whole series. In windows of 30 they start each window without its past, and do worse.",
        sweeps.BETA_NOTE,
    ]
    return Table("Simulated series: NMAE", ["Predictor", "Train", "Test", "Test, in windows", "KL"], rows, notes)


def _draw(run: Run, task: Task, fits: list[Fit], floor: float) -> None:
    steps = np.arange(task.split, task.split + 2 * LENGTH)
    shown = {sweeps.beta_label(fit): fit["whole"][steps] for fit in fits if fit["beta"] in (0.1, 0.6, 1.0)}
    with run.figure("figure-4.2", (14, 4.6)) as figure:
        series, *others = figure.subplots(1, 3, width_ratios=(3, 2, 2))
        sweeps.draw_predictions(series, steps, task.y[steps], shown)
        series.set(title="The first test steps", xlabel="step", ylabel="y")
        curves = {"train": "whole_train_nmae", "test": "whole_test_nmae"}
        sweeps.draw_sweep(others, fits, curves, ("floor, on the test rows", floor))
