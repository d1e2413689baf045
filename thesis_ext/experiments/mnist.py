"""Section 3.4.2: the surface and autoencoders as defences on MNIST, under the thesis's attacks and adaptive ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thesis_ext.experiments import mnist_models as models
from thesis_ext.experiments import mnist_plots, mnist_tables
from thesis_ext.experiments.harness import Run
from thesis_ext.experiments.mnist_measures import NOISE, STRENGTH, STRENGTHS, accuracies, adaptive, pgd, score
from thesis_ext.experiments.mnist_models import Training
from thesis_ext.experiments.report import Report
from thesis_ext.io.mnist import load_mnist
from thesis_ext.projection import AdamSolver

ADAPTIVE_STRENGTHS = (0.1, 0.3, 0.5)  # Besides STRENGTH. At the last, any image can be made plain grey.
_WHITE_BOX = ("transfer", "bpda", "implicit", "latent")


@dataclass(frozen=True)
class Schedule:
    """The training, and how many images each measurement takes from the start of the test set."""

    classifier: Training
    surface: Training
    training_images: int = 60_000
    solver: AdamSolver | None = None
    depths: tuple[int, ...] = (3,)
    ae: Training | None = None  # None matches the surface's work.
    dae: Training | None = None
    table_images: int = 10_000
    curve_images: int = 1000
    on_manifold_images: int = 300
    adaptive_images: int = 300
    check_images: int = 100
    steps: int = 50
    restarts: int = 3
    queries: int = 500


DEFAULT = Schedule(classifier=Training(100, 500, 0.08), surface=Training(15, 250, 5e-3))
QUICK = Schedule(
    training_images=10_000,
    classifier=Training(20, 100, 0.08),
    surface=Training(5, 100, 5e-3),
    table_images=1000,
    curve_images=300,
    on_manifold_images=60,
    adaptive_images=40,
    check_images=20,
    steps=10,
    restarts=2,
    queries=50,
)
# Table 3.1's epochs, batch sizes and rates: several petaFLOP of work. The initialisation is this package's, and the
# rates of the surface and the autoencoders are the peaks of one cycle.
THESIS = Schedule(
    classifier=DEFAULT.classifier,
    surface=Training(15, 1000, 1e-3),
    solver=AdamSolver.thesis(),
    depths=(2, 3, 4, 5, 6, 7, 8),
    ae=Training(300, 500, 1e-3),
    dae=Training(1000, 1000, 1e-3),
    curve_images=10_000,
    on_manifold_images=10_000,
    queries=1000,
)


@dataclass(frozen=True)
class Bench:
    """The trained classifier and the test set, on which every defence is measured alike."""

    run: Run
    schedule: Schedule
    classifier: nn.Module
    images: Tensor
    labels: Tensor

    def first(self, count: int) -> tuple[Tensor, Tensor]:
        return self.images[:count], self.labels[:count]

    def noisy(self, count: int, deviation: float) -> Tensor:
        """The same draw for every defence."""
        draw = torch.randn(count, 784, generator=torch.Generator().manual_seed(self.run.seed))
        return self.images[:count] + deviation * draw[: len(self.images)].to(self.images)

    def attacked(self, count: int, strength: float, layer: nn.Module | None = None) -> Tensor:
        return pgd(self.classifier, *self.first(count), strength, layer)


def reproduce(run: Run) -> Report:
    """Train every network, then write Table 3.2, Figures 3.2 and 3.3, and the adaptive attacks' results."""
    schedule = run.pick(quick=QUICK, default=DEFAULT, thesis=THESIS)
    mnist = load_mnist(run.data)
    run.depends_on(mnist)
    images, test_images = (
        _rows(part, run) for part in (mnist.train_images[: schedule.training_images], mnist.test_images)
    )
    labels, test_labels = (
        torch.tensor(y, device=run.device) for y in (mnist.train_labels[: len(images)], mnist.test_labels)
    )
    classifier, defences, training = _train(run, schedule, images, labels)

    run.depends_on(classifier.state_dict())
    bench = Bench(run, schedule, classifier, test_images, test_labels)
    with torch.no_grad():
        results = {"schedule": schedule, "training": training, **_measure(bench, defences)}
        shown = {family: defences[name] for family, name in mnist_tables.best_depths(results).items()}
        examples = run.stage("examples", partial(_examples, bench, shown), _weights(shown))
    mnist_plots.draw(run, results, examples)
    return Report(mnist_tables.tables(results, len(test_images)), results)


def _rows(images: Any, run: Run) -> Tensor:
    return torch.tensor(images, device=run.device).flatten(1) / 255


def _weights(defences: dict[str, nn.Module]) -> dict[str, Any]:
    return {name: layer.state_dict() for name, layer in defences.items()}


def _train(
    run: Run, schedule: Schedule, images: Tensor, labels: Tensor
) -> tuple[nn.Module, dict[str, nn.Module], dict[str, Any]]:
    """The classifier, the defences by name, and what training each cost."""
    costs: dict[str, Any] = {}

    def weights(name: str, training: Training, train: Callable[..., nn.Module]) -> dict[str, Tensor]:
        compute = partial(models.timed, partial(train, training=training, seed=run.seed))
        result = run.stage(f"train {name}", compute, (training, len(images), schedule.solver))
        costs[name] = {"epochs": training.epochs, "seconds": result["seconds"], "cpu_seconds": result["cpu_seconds"]}
        return result["weights"]

    classifier = models.make_classifier()
    classifier.load_state_dict(
        weights("classifier", schedule.classifier, partial(models.train_classifier, images, labels))
    )
    surface = weights("surface", schedule.surface, partial(models.train_surface, images, solver=schedule.solver))
    defences: dict[str, nn.Module] = {"surface": models.make_surface(schedule.solver, surface)}
    for family, noise, fixed in (("DAE", models.DAE_NOISE, schedule.dae), ("AE", 0.0, schedule.ae)):
        for depth in schedule.depths:
            name = f"{family} ({depth})"
            training = fixed or replace(schedule.surface, epochs=models.matching_epochs(schedule.surface.epochs, depth))
            defences[name] = models.make_autoencoder(depth)
            defences[name].load_state_dict(
                weights(name, training, partial(models.train_autoencoder, images, depth, noise))
            )
    defences["none"] = nn.Identity()
    for network in (classifier, *defences.values()):
        network.to(run.device).requires_grad_(False)
    return classifier, defences, costs


def _measure(bench: Bench, defences: dict[str, nn.Module]) -> dict[str, Any]:
    run, schedule = bench.run, bench.schedule

    def attack(name: str, count: int, strength: float, steps: int = schedule.steps, **options: Any) -> Any:
        options |= {"steps": steps, "restarts": schedule.restarts, "queries": schedule.queries, "seed": run.seed}
        compute = partial(adaptive, defences[name], bench.classifier, *bench.first(count), strength, **options)
        inputs = count, options, defences[name].state_dict()
        return run.stage(f"adaptive attacks on {name}, strength {strength}, {steps} steps", compute, inputs)

    shared = schedule, _weights(defences)
    check = partial(attack, "surface", schedule.check_images, attacks=_WHITE_BOX)
    return {
        "table": run.stage("Table 3.2", partial(_table, bench, defences), shared),
        "curves": run.stage("Figure 3.2", partial(_curves, bench, defences), shared),
        "adaptive": {name: attack(name, schedule.adaptive_images, STRENGTH) for name in defences},
        "doubled_steps": check(STRENGTH, 2 * schedule.steps),
        "other_strengths": {strength: check(strength) for strength in ADAPTIVE_STRENGTHS},
    }


def _table(bench: Bench, defences: dict[str, nn.Module]) -> dict[str, dict[str, dict[str, float]]]:
    count = bench.schedule.table_images
    versions = {
        "clean": bench.images[:count],
        "noise": bench.noisy(count, NOISE),
        "variance": bench.noisy(count, NOISE**0.5),
        "pgd": bench.attacked(count, STRENGTH),
    }
    return {
        kind: {name: score(layer, bench.classifier, inputs, *bench.first(count)) for name, layer in defences.items()}
        for kind, inputs in versions.items()
    }


def _curves(bench: Bench, defences: dict[str, nn.Module]) -> dict[str, dict[str, list[float]]]:
    count, few = bench.schedule.curve_images, bench.schedule.on_manifold_images
    curves: dict[str, dict[str, list[float]]] = {"noise": {}, "pgd": {}, "on_manifold": {}}
    for kind, corrupt in (("noise", bench.noisy), ("pgd", bench.attacked)):
        sweep = [corrupt(count, strength) for strength in STRENGTHS]
        for name, layer in defences.items():
            curves[kind][name] = accuracies(layer, bench.classifier, sweep, *bench.first(count))
    for name, layer in defences.items():
        if name != "none":
            sweep = [bench.attacked(few, strength, layer) for strength in STRENGTHS]
            curves["on_manifold"][name] = accuracies(layer, bench.classifier, sweep, *bench.first(few))
    return curves


def _examples(bench: Bench, defences: dict[str, nn.Module], count: int = 60) -> dict[str, dict[str, Any]]:
    """Figure 3.3: for each panel its columns, as images with the classifier's answers.

    Rows are the first test images, but the last panel takes the first on which the surface fails.
    """

    def panel(rows: Tensor | slice, columns: dict[str, Tensor]) -> dict[str, Any]:
        columns = {"clean": bench.images[:count], **columns}
        return {
            name: {"images": x[rows], "answers": bench.classifier(x[rows]).argmax(1), "labels": labels[rows]}
            for name, x in columns.items()
        }

    def projected(inputs: Tensor) -> dict[str, Tensor]:
        return {"input": inputs, **{name: layer(inputs) for name, layer in defences.items()}}

    def on_manifold(strength: float) -> dict[str, Tensor]:
        return {name: bench.attacked(count, strength, layer) for name, layer in defences.items()}

    labels, shown, strong = bench.labels[:count], slice(mnist_plots.EXAMPLES), on_manifold(0.4)
    failures = (bench.classifier(strong["surface"]).argmax(1) != labels).nonzero()[shown, 0]
    return {
        "(a) Noise 0.5": panel(shown, projected(bench.noisy(count, NOISE))),
        "(b) Transfer PGD 0.2": panel(shown, projected(bench.attacked(count, STRENGTH))),
        "(c) On-manifold PGD 0.2": panel(shown, on_manifold(STRENGTH)),
        "(d) Surface failures at 0.4": panel(failures, strong),
    }
