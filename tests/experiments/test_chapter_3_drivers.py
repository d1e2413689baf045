import json
from dataclasses import replace
from unittest import mock

import foolbox
import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits, make_moons

from thesis_ext.experiments import curves, mnist, mnist_measures, mnist_models, mnist_plots, mnist_tables
from thesis_ext.experiments.harness import Run, run_experiment
from thesis_ext.experiments.mnist_models import Training
from thesis_ext.io.mnist import Mnist
from thesis_ext.projection import AdamSolver, ManifoldProjection

TINY = mnist.Schedule(
    classifier=Training(8, 50, 0.2),
    surface=Training(2, 25, 5e-3),
    table_images=100,
    curve_images=4,
    on_manifold_images=2,
    adaptive_images=6,
    check_images=4,
    steps=2,
    restarts=1,
    queries=3,
)


@pytest.fixture
def stand_in(monkeypatch):
    """scikit-learn's digits, enlarged to MNIST's size, with a narrow decoder and a short PGD."""
    small, labels = load_digits(return_X_y=True)
    images = np.pad(np.kron(15 * small.reshape(-1, 8, 8), np.ones((3, 3))), ((0, 0), (2, 2), (2, 2))).astype(np.uint8)
    data = Mnist(images[100:700], labels[100:700], images[:100], labels[:100])
    monkeypatch.setattr(mnist, "load_mnist", lambda folder: data)
    monkeypatch.setattr(mnist_models, "DECODER_SIZES", (10, 32, 784))
    monkeypatch.setattr(mnist_measures, "_PGD_STEPS", 2)
    monkeypatch.setattr(mnist_plots, "EXAMPLES", 2)


def test_mnist_writes_everything_and_resumes(tmp_path, monkeypatch, stand_in):
    monkeypatch.setattr(mnist, "QUICK", TINY)
    report = run_experiment("mnist", Run(tmp_path, mode="quick"))
    results = json.loads((tmp_path / "results.json").read_text("utf-8"))["results"]
    clean, noise = results["table"]["clean"], results["table"]["noise"]
    assert clean["none"]["accuracy"] > 0.7 and clean["none"]["distance"] == 0
    assert noise["none"]["distance"] == pytest.approx(0.5 * 28, rel=0.01)
    assert noise["surface"]["distance"] < 8
    assert set(results["adaptive"]["surface"]) == {"transfer", "bpda", "implicit", "latent", "square"}
    assert report.tables[0].rows[0][0] == "worst case"
    assert {path.stem for path in tmp_path.glob("*.png")} == {"figure-3-2", "figure-3-3"}

    lines = []
    monkeypatch.setattr(mnist_plots, "draw", lambda *arguments: None)
    assert run_experiment("mnist", Run(tmp_path, mode="quick", log=lines.append)).tables == report.tables
    assert lines and all("reused" in line for line in lines)


def test_the_thesis_mode_uses_adam_and_every_depth(tmp_path, monkeypatch, stand_in):
    once = Training(1, 300, 1e-3)
    short = replace(TINY, surface=once, solver=AdamSolver([(3, 0.3)]), depths=(2, 4), ae=once, dae=once)
    monkeypatch.setattr(mnist, "THESIS", short)
    monkeypatch.setattr(mnist_plots, "draw", lambda *arguments: None)
    for module, name in ((mnist_models, "fit_surface"), (mnist, "score")):
        monkeypatch.setattr(module, name, mock.Mock(wraps=getattr(module, name)))
    results = run_experiment("mnist", Run(tmp_path, mode="thesis")).results
    assert mnist_models.fit_surface.call_args.kwargs["solver"] == short.solver
    scored = (call.args[0] for call in mnist.score.call_args_list)
    assert {layer.solver for layer in scored if isinstance(layer, ManifoldProjection)} == {short.solver}
    assert list(results["training"]) == ["classifier", "surface", "DAE (2)", "DAE (4)", "AE (2)", "AE (4)"]
    scores = {name: score["accuracy"] for name, score in results["table"]["pgd"].items()}
    assert scores[mnist_tables.best_depths(results)["AE"]] == max(scores["AE (2)"], scores["AE (4)"])


def test_the_thesis_pgd_is_foolboxs():
    generator, classifier = torch.Generator().manual_seed(0), mnist_models.make_classifier().eval()
    x, y = torch.rand(8, 784, generator=generator).round(), torch.arange(8)
    attack = foolbox.attacks.LinfPGD(abs_stepsize=0.3, steps=20, random_start=False)
    expected = attack.run(foolbox.PyTorchModel(classifier, (0, 1), "cpu"), x, y, epsilon=0.25)
    torch.testing.assert_close(mnist_measures.pgd(classifier, x, y, 0.25), expected)


def test_the_moons_are_scikit_learns_five_times_as_large():
    points, floor = curves.moons(2000, np.random.default_rng(0))
    distances = torch.cdist(torch.tensor(points).double(), 5 * torch.tensor(make_moons(2000)[0])).amin(1)
    assert distances.mean().item() == pytest.approx(floor, abs=0.005)
    assert floor == pytest.approx(0.5 * (2 / np.pi) ** 0.5, abs=0.02)


def test_the_curves_follow_their_data(tmp_path):
    distances = run_experiment("curves", Run(tmp_path, mode="quick")).results["distances"]
    assert all(found["test"] < 0.8 * found["line"] for found in distances.values())
    assert distances["Moons"]["test"] < 0.7
    assert (tmp_path / "figure-3-1.png").stat().st_size > 0
