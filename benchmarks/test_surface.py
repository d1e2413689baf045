"""Surface training beside the thesis's eager loop, and imputation and anomaly scores beside scikit-learn's."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import scale

import thesis_ext as tx
from thesis_ext.io.mnist import load_mnist
from thesis_ext.projection.reference import adam_reference
from thesis_ext.surface.network import make_decoder

OURS = "thesis-ext SurfaceModel"
EPOCH = "Surfaces: an epoch on 60,000 MNIST images"
THESIS_BATCH = 1000
LATENT_DIMS = {"digits": 10, "jena": 7}


def test_mnist_epoch(measure, data_dir):
    mnist, model = load_mnist(data_dir), tx.SurfaceModel(latent_dim=10, epochs=15)

    def check(model):
        distance = np.linalg.norm(model.residuals(mnist.test_images) / 255, axis=(1, 2)).mean()
        assert distance <= 2.7
        return f"test distance {distance:.3f} after 15"

    measure(EPOCH, OURS, lambda: model.fit(mnist.train_images), check, scale=1 / model.epochs, once=True)


def test_mnist_epoch_eager(measure, data_dir):
    """Every batch of the thesis's schedule costs the same, so one of the sixty is timed."""
    images = load_mnist(data_dir).train_images
    x = torch.tensor(images[:THESIS_BATCH]).flatten(1) / 255
    decoder = make_decoder((10, 300, 700, 784), "sigmoid", sigmoid_output=True)
    optimizer = torch.optim.Adam(decoder.parameters())
    init = torch.randn(THESIS_BATCH, 10, generator=torch.Generator().manual_seed(0))

    def distance(latents):
        return (decoder(latents) - x).norm(dim=1).mean()

    def step():
        latents = adam_reference(decoder, x, init, tx.AdamSolver.thesis().stages)
        distance(latents).backward()
        optimizer.step()
        return latents

    def check(latents):
        assert distance(latents) < before

    before = distance(init).item()
    measure(EPOCH, "eager PyTorch, the thesis's schedule", step, check, scale=len(images) / THESIS_BATCH, once=True)


@pytest.fixture(params=LATENT_DIMS)
def table(request):
    """Its name, and its rows."""
    if request.param == "digits":
        return request.param, load_digits().data / 16
    path = request.getfixturevalue("data_dir") / "weather" / "jena_2016_hourly_means_14var.csv.gz"
    return request.param, scale(pd.read_csv(path).select_dtypes("number"))


IMPUTERS = {
    OURS: lambda x, dim: tx.SurfaceModel(dim).fit(x).impute(x),
    "KNNImputer": lambda x, dim: KNNImputer().fit_transform(x),
    "IterativeImputer": lambda x, dim: IterativeImputer(random_state=0).fit_transform(x),
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("imputer", IMPUTERS)
def test_imputation(measure, table, imputer):
    name, x = table
    hidden = np.random.default_rng(0).random(x.shape) < 0.2
    gappy = np.where(hidden, np.nan, x)

    def check(filled):
        np.testing.assert_array_equal(filled[~hidden], x[~hidden])
        return f"RMSE {np.sqrt(np.square(filled - x)[hidden].mean()):.3f}"

    case = f"Surfaces: fit and impute, {name}, 20% hidden"
    measure(case, imputer, lambda: IMPUTERS[imputer](gappy, LATENT_DIMS[name]), check, once=True)


def pca_residual(train, dim):
    pca = PCA(dim).fit(train)
    return lambda x: -np.linalg.norm(pca.inverse_transform(pca.transform(x)) - x, axis=1)


DETECTORS = {
    OURS: lambda train, dim: tx.SurfaceModel(dim).fit(train).score_samples,
    "PCA": pca_residual,
    "IsolationForest": lambda train, dim: IsolationForest(random_state=0).fit(train).score_samples,
}


def anomaly_tasks(name, x):
    """Training rows, and for each kind of anomaly some normal rows and some odd ones."""
    rng = np.random.default_rng(0)
    if name == "digits":
        unseen = load_digits().target == 9
        kind = "unseen digit"
    else:
        unseen = x[:, 11] > np.quantile(x[:, 11], 0.97)  # The wind's speed.
        kind = "strong wind"
    normal = rng.permutation(x[~unseen])
    test, train = np.split(normal, [len(normal) // 4])
    swapped = test.copy()
    cells = rng.random(test.shape).argsort(1) < round(test.shape[1] / 10)
    swapped[cells] = np.roll(test, 1, axis=0)[cells]
    return train, test, {"swapped cells": swapped, kind: x[unseen]}


@pytest.mark.parametrize("detector", DETECTORS)
def test_anomalies(measure, table, detector):
    name, x = table
    train, normal, anomalies = anomaly_tasks(name, x)

    def check(score):
        areas = {
            kind: roc_auc_score([1] * len(normal) + [0] * len(odd), score(np.vstack([normal, odd])))
            for kind, odd in anomalies.items()
        }
        assert min(areas.values()) > 0.5
        return "AUC " + ", ".join(f"{area:.3f} ({kind})" for kind, area in areas.items())

    case = f"Surfaces: fit a detector of odd rows, {name}"
    measure(case, detector, lambda: DETECTORS[detector](train, LATENT_DIMS[name]), check, once=True)
