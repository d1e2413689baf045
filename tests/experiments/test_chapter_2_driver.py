import json

import joblib
import numpy as np
import pytest
from sklearn.linear_model import RidgeClassifier

from thesis_ext.bounds import measure_estimator
from thesis_ext.experiments import bounds
from thesis_ext.experiments.harness import Run, run_experiment
from thesis_ext.io.mnist import Mnist, load_mnist


@pytest.fixture(autouse=True)
def _one_process():
    with joblib.parallel_config(backend="sequential"):
        yield


def test_the_driver_writes_everything_and_resumes(tmp_path, monkeypatch):
    labels = np.tile([4, 9], 4000)
    images = np.zeros((8000, 28, 28), np.uint8)
    images[labels == 4, 10], images[labels == 9, :, 10] = 255, 255
    monkeypatch.setattr(bounds, "load_mnist", lambda folder: Mnist(images, labels, images, labels))
    monkeypatch.setattr(bounds, "QUICK", bounds.Schedule(gaussian_runs=5, mnist_runs=2, swap_runs=2, supersamples=1))
    monkeypatch.setattr(bounds, "PUBLISHED_FCMI", {75: 0.243, 250: 0.107})
    report = run_experiment("bounds", Run(tmp_path, mode="quick"))

    results = json.loads((tmp_path / "results.json").read_text("utf-8"))["results"]
    deterministic = [row["exact"] for row in results["gaussian"]["deterministic"]]
    assert all(row["mi_bound"] == "inf" and row["gap"] < row["wasserstein"] <= 1.001 for row in deterministic)
    assert all(row["test_error"] == 0 and row["loss_space"]["certified"] for row in results["mnist"]["by_n"])
    assert {path.stem for path in tmp_path.glob("*.png")} == {"gaussian", "finite", "mnist"}

    lines = []
    monkeypatch.setattr(bounds.bounds_plots, "draw", lambda run, results: None)
    assert run_experiment("bounds", Run(tmp_path, mode="quick", log=lines.append)) == report
    assert lines and all("reused" in line for line in lines)


def test_four_versus_nine_beats_the_published_bound(data_dir):
    mnist = load_mnist(data_dir)
    chosen = np.isin(mnist.train_labels, (4, 9))
    data = bounds.edge_features(mnist.train_images[chosen]), mnist.train_labels[chosen]
    losses = measure_estimator(RidgeClassifier(), *data, 4000, runs=200, rng=0)
    assert losses.test.mean() <= 0.04
    assert losses.wasserstein().upper < bounds.PUBLISHED_FCMI[4000]
