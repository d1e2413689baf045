import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from tests.forecasting.helpers import framed
from thesis_ext import Forecaster, read_series


def promoted(rows=400, share=0.3, lift=80):
    """A frame whose last seven rows are plans, and what will then be sold, without the noise of 3."""
    rng = np.random.RandomState(0)
    promo = (rng.rand(rows + 7) < share).astype(float)
    promo[[-2, -5, -9]] = 1
    truth = 100 + 20 * (np.arange(rows + 7) % 7 == 0) + lift * promo
    sales = np.where(np.arange(rows + 7) < rows, truth + 3 * rng.standard_normal(rows + 7), np.nan)
    return framed(sales, "D", promo=promo, noise=rng.standard_normal(rows + 7)), truth[rows:]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("future", [None, "PROMO"])
@pytest.mark.parametrize(("rows", "share", "lift"), [(400, 0.3, 80), (28, 0.3, 80), (400, 0.01, 400)])
def test_planned_promotions_are_used_and_past_ones_are_not_repeated(future, rows, share, lift):
    frame, truth = promoted(rows, share, lift)
    forecaster = Forecaster("y", 7, future=future).fit(frame)
    np.testing.assert_allclose(forecaster.predict(frame)["mean"], truth, atol=7)
    assert "'promo'" in forecaster.describe()


def test_a_backtest_gives_the_plans_to_the_model_and_not_to_the_naive_baselines():
    frame, _ = promoted()
    scores = Forecaster("y", 7).backtest(frame)
    assert scores.loc["model", "mae"] < 3 and scores.loc["model", "coverage"] == pytest.approx(0.9, abs=0.06)
    assert_frame_equal(Forecaster("y", 7, future=["promo", "noise"]).backtest(frame.dropna()), scores, rtol=0.02)
    blind = Forecaster("y", 7, future=[]).backtest(frame)
    assert blind.loc["model", "mae"] > 25
    assert blind.loc["last value", "mae"] == pytest.approx(scores.loc["last value", "mae"])


def test_an_effect_may_bend_and_depend_on_the_hour():
    heat, noise = np.random.RandomState(0).standard_normal((2, 924))
    truth = 50 + 10 * np.abs(heat) * (1 + np.sin(np.arange(924) * np.pi / 12))
    frame = framed(np.r_[(truth + 0.3 * noise)[:900], np.full(24, np.nan)], heat=heat)
    assert np.abs(Forecaster("y", 24).fit(frame).predict(frame)["mean"] - truth[900:]).mean() < 0.7


def test_an_effect_may_grow_with_the_series():
    rng = np.random.RandomState(0)
    promo = (rng.rand(314) < 0.3).astype(float)
    truth = np.linspace(30, 200, 314) * (1 + 0.5 * promo)
    frame = framed(np.r_[truth[:300] + rng.standard_normal(300), np.full(14, np.nan)], "D", promo=promo)
    forecaster = Forecaster("y", 14).fit(frame)
    np.testing.assert_allclose(forecaster.predict(frame)["mean"], truth[300:], rtol=0.04)


def test_a_growing_effect_reads_no_later_value_of_the_target():
    promo = np.random.RandomState(0).rand(307) < 0.3
    frame = framed(np.linspace(30, 200, 307) * (1 + 0.5 * promo), "D", promo=promo)
    forecaster = Forecaster("y", 7, future="promo").fit(frame.iloc[:300])
    forecast = forecaster.predict(frame.assign(y=frame["y"].iloc[:300]))
    frame.iloc[300:, 0] = 0.0
    assert forecaster.evaluate(frame).summary.loc["model", "mae"] == pytest.approx(forecast["mean"].mean())


@pytest.mark.parametrize(
    ("on", "off", "future", "message"),
    [(1.0, np.nan, "promo", "if an empty cell means 0"), ("radio", "leaflet", None, "'promo' holds text")],
)
def test_plans_that_cannot_be_used_are_warned_of(on, off, future, message):
    frame, _ = promoted()
    with pytest.warns(UserWarning, match=message):
        Forecaster("y", 7, future=future).fit(frame[["y"]].assign(promo=np.where(frame["promo"], on, off)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("future", [None, "promo"])
@pytest.mark.parametrize(("on", "off"), [("yes", "no"), (" Yes", "NO"), ("True", "False")])
def test_plans_in_words_give_the_forecast_of_ones_and_zeros(on, off, future, tmp_path):
    numbers = promoted(60)[0][["y", "promo"]].rename_axis("day")
    words = numbers.assign(promo=np.where(numbers["promo"], on, off))
    words.to_csv(tmp_path / "words.csv")
    expected = Forecaster("y", 7).fit(numbers).predict(numbers)
    for frame in (words, read_series(tmp_path / "words.csv", numeric=future)):
        np.testing.assert_allclose(Forecaster("y", 7, future=future).fit(frame).predict(frame), expected)


def test_a_named_input_of_other_words_is_refused_with_advice_that_works():
    frame = promoted(60)[0][["y"]].assign(promo=np.resize(["yes", "no", "maybe"], 67))
    with pytest.raises(ValueError, match="one column of yes and no, or of 1 and 0, for each of its values"):
        Forecaster("y", 7, future="promo").fit(frame)
    assert "promo" in Forecaster("y", 7, future=[]).fit(frame).report_["left_out"]
    dummies = pd.get_dummies(frame, prefix="", prefix_sep="")
    assert Forecaster("y", 7, future=["yes", "maybe"]).fit(dummies).report_["future"] == ["yes", "maybe"]


def test_the_network_reads_the_inputs_as_side_information(tmp_path):
    """No sum of one function of each input gives their product."""
    a, b, noise = np.random.RandomState(0).standard_normal((3, 1500))
    frame = framed(np.sign(a) * np.sign(b) + 0.1 * noise, "D", a=np.sign(a), b=np.sign(b))
    forecaster = Forecaster("y", 1, future=["a", "b"], beta=[0.001], max_steps=150).fit(frame.iloc[:1300])
    forecaster.save(tmp_path / "model")
    mae = Forecaster.load(tmp_path / "model").evaluate(frame).summary["mae"]
    assert mae["model"] < 0.5 * mae["ridge"]


def test_plans_that_are_lacking_are_named():
    frame, _ = promoted()
    with pytest.raises(ValueError, match="not 7 values of 'promo' after the target's last value"):
        Forecaster("y", 7, future="promo").fit(frame).predict(frame.iloc[:-1])
    with pytest.warns(UserWarning, match="recent mean stands in"):
        assert Forecaster("y", 7).fit(frame).predict(frame.dropna())["mean"].between(100, 170).all()
    with pytest.warns(UserWarning, match="'promo', 'noise' after the target's last one are not used"):
        Forecaster("y", 7).fit(frame.iloc[:-1])
    with pytest.raises(ValueError, match="no input 'y'"):
        Forecaster("y", 7, future="y").fit(frame)
