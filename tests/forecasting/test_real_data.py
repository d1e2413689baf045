"""Accuracy on real series, against published figures and against the same fit with a stage left out."""

import pandas as pd
import pytest

import thesis_ext as tx
from tests.test_docs import ROOT, examples
from thesis_ext import Forecaster, read_series

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_the_manual_s_etth1_example_reaches_the_published_error_and_ridge_alone_does_not(data_dir):
    """Zeng et al. (2023) report 0.053 for their better linear model, and 0.069 for the last value."""
    (example,) = (each for each in examples(ROOT / "docs" / "forecasting.md") if "def backtest_etth1" in each)
    exec(example, names := {"tx": tx})
    mse = names["backtest_etth1"](data_dir / "ett" / "ETTh1.csv")["mse"]
    assert mse["last value"] == pytest.approx(0.069, abs=5e-4)
    assert mse["model"] < 0.0535 < mse["ridge"]  # The blend without the network has 0.0539.


def test_the_network_lowers_the_error_on_jena_s_temperature(data_dir):
    frame = read_series(data_dir / "weather" / "jena_2009_2016_hourly_6var.csv.gz").iloc[:20_000]
    ours, without = (
        Forecaster("T (degC)", 6, beta=0.01, max_steps=steps).backtest(frame).loc["model", "mae"] for steps in (200, 0)
    )
    assert ours < 0.95 * without


@pytest.mark.parametrize(
    ("name", "target", "horizon", "first", "share_of_naive"),
    [
        ("fred_wti.csv", "DCOILWTICO", 10, "2018-09-18", 1.01),  # A price: nothing beats its last value.
        ("montreal_bikes.csv", "Côte-Sainte-Catherine", 7, "2012-11-06", 0.85),
        ("smard_load.csv", "Netzlast [MWh] Originalauflösungen", 96, "2025-05-12 16:00", 0.82),
        ("uci_air_quality.csv", "CO(GT)", 24, "2004-06-02 01:00", 0.88),
        ("uci_seoul_bikes.csv", "Rented Bike Count", 24, "2018-03-01", 0.98),
    ],
)
def test_the_blend_keeps_its_lead_on_the_naive_baselines_and_is_within_2_percent_of_ridge(
    data_dir, name, target, horizon, first, share_of_naive
):
    frame = read_series(data_dir / "wild" / name)
    forecaster = Forecaster(target, horizon, max_steps=0)
    mae = forecaster.backtest(frame)["mae"]
    assert mae["model"] < share_of_naive * mae[["last value", "seasonal"]].min()
    assert mae["model"] < 1.02 * mae["ridge"]
    assert forecaster.fit(frame).predict(frame).index[0] == pd.Timestamp(first)


def test_the_pedestrians_of_a_lockdown_stay_near_their_new_level(data_dir):
    frame = read_series(data_dir / "series" / "example_pedestrians_covid.csv").loc[:"2020-04-20"]
    assert Forecaster("y", 28, max_steps=0).fit(frame).predict(frame)["mean"].between(2500, 10_000).all()
