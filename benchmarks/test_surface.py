"""Surface training beside the thesis's eager loop, and imputation and anomaly scores beside scikit-learn's."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits, make_friedman1
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import scale

import thesis_ext as tx
from benchmarks import surface_tables as tables
from thesis_ext.io.mnist import load_mnist
from thesis_ext.projection.reference import adam_reference
from thesis_ext.surface.network import make_decoder

OURS = "thesis-ext SurfaceModel"
EPOCH = "Surfaces: an epoch on 60,000 MNIST images"
THESIS_BATCH = 1000
PCA_DIMS = {"digits": 10, "jena": 7}
SEEDS = range(3)


def test_mnist_epoch(measure, data_dir):
    mnist, model = load_mnist(data_dir), tx.SurfaceModel(epochs=15)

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


@pytest.fixture(params=PCA_DIMS)
def table(request):
    """Its name, and its rows."""
    if request.param == "digits":
        return request.param, load_digits().data / 16
    path = request.getfixturevalue("data_dir") / "weather" / "jena_2016_hourly_means_14var.csv.gz"
    return request.param, scale(pd.read_csv(path).select_dtypes("number"))


IMPUTERS = {
    OURS: lambda x: tx.SurfaceModel().fit(x).impute(x),
    "KNNImputer": lambda x: KNNImputer().fit_transform(x),
    "IterativeImputer": lambda x: IterativeImputer(random_state=0).fit_transform(x),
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
    measure(case, imputer, lambda: IMPUTERS[imputer](gappy), check, once=True)


def pca_residual(train, dim):
    pca = PCA(dim).fit(train)
    return lambda x: -np.linalg.norm(pca.inverse_transform(pca.transform(x)) - x, axis=1)


DETECTORS = {
    OURS: lambda train, dim: tx.SurfaceModel().fit(train).score_samples,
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
    measure(case, detector, lambda: DETECTORS[detector](train, PCA_DIMS[name]), check, once=True)


def our_fills(gappy, seed):
    return tx.SurfaceModel(random_state=seed, keep="all").fit(gappy).impute(gappy)


def our_report(table, seed):
    return tx.SurfaceModel(random_state=seed, keep="all").fit(table).explain(table)


TABLE_IMPUTERS = {OURS: our_fills} | tables.IMPUTERS
TABLE_DETECTORS = {OURS: our_report} | tables.DETECTORS
GAP_CASES = {  # The tables, the most rows of each, and the seeds.
    "seven tables": (tables.GAP_TABLES, 2000, SEEDS),
    "four other tables": (tables.UNTUNED_TABLES, 2000, SEEDS),
    "2,000 diamonds": (["diamonds"], 2000, [0]),
}


def measure_fills(measure, case, imputer, jobs):
    def check(fills):
        errors = [tables.standardised_rmse(*job[:2], filled) for job, filled in zip(jobs, fills, strict=True)]
        assert np.isfinite(errors).all()
        return f"standardised RMSE {np.mean(errors):.3f}"

    def fill():
        return [TABLE_IMPUTERS[imputer](gappy, seed) for _, gappy, seed in jobs]

    measure(f"Surfaces: fit and impute, {case}, 20% hidden", imputer, fill, check, scale=1 / len(jobs), once=True)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("imputer", TABLE_IMPUTERS)
@pytest.mark.parametrize("case", GAP_CASES)
def test_gaps_in_tables(measure, data_dir, case, imputer):
    names, rows, seeds = GAP_CASES[case]
    jobs = []
    for name, seed in product(names, seeds):
        table = tables.complete_rows(data_dir / "tables", name, rng := np.random.default_rng(seed), rows)
        jobs.append((table, tables.with_gaps(table, rng), seed))
    measure_fills(measure, case, imputer, jobs)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("imputer", [OURS, tables.FOREST])
def test_gaps_in_a_long_table(measure, imputer):
    """Drawn, since repeating a real table's rows would let the forest copy them."""
    table = pd.DataFrame(np.column_stack(make_friedman1(100_000, 5, noise=0.5, random_state=0))).rename(columns=str)
    table = table.assign(sum=table["0"] + table["1"], product=table["2"] * table["3"])
    measure_fills(measure, "100,000 rows", imputer, [(table, tables.with_gaps(table, np.random.default_rng(0)), 0)])


@pytest.mark.parametrize("detector", TABLE_DETECTORS)
@pytest.mark.parametrize("case", ["seven tables", "four other tables"])
def test_odd_rows_in_the_fitted_table(measure, data_dir, case, detector):
    names = tables.ODD_TABLES if case == "seven tables" else tables.UNTUNED_TABLES
    jobs = [
        (*tables.with_odd_rows(data_dir / "tables", name, np.random.default_rng(seed)), seed)
        for name, seed in product(names, SEEDS)
    ]

    def check(answers):
        areas, named = [], []
        for (_, odd, columns, _), answer in zip(jobs, answers, strict=True):
            areas.append(roc_auc_score(~odd, answer["score"] if detector == OURS else answer))
            if detector == OURS and columns is not None:
                named += list(answer["column"][odd] == columns)
        assert np.mean(areas) > 0.5
        return f"AUC {np.mean(areas):.3f}" + (f", {np.mean(named):.0%} of typos named" if named else "")

    def score():
        return [TABLE_DETECTORS[detector](table, seed) for table, *_, seed in jobs]

    measure(f"Surfaces: fit and score the same rows, {case}", detector, score, check, scale=1 / len(jobs), once=True)
