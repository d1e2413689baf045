import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal

from tests.forecasting.helpers import daily_wave, framed, hasty, squared_driver
from thesis_ext import Forecaster
from thesis_ext.forecasting.intervals import half_widths


def test_the_network_learns_a_simulated_rule_that_no_linear_forecast_can(driven):
    frame, forecaster = driven
    scores = forecaster.evaluate(frame)
    assert scores.summary.loc["model", "mae"] < 0.5 * scores.summary["mae"].drop("model").min()
    assert "better than every baseline" in scores.verdict()
    assert "network's correction (β = 0.01)" in forecaster.describe()
    assert scores.by_lead.loc["model", "coverage"].between(0.84, 0.96).all()


@pytest.mark.parametrize("level", [0.5, 0.9])
def test_intervals_hold_their_share_at_every_lead_of_a_random_walk(level):
    frame = framed(np.random.RandomState(0).standard_normal(6000).cumsum())
    forecaster = hasty(6, level=level).fit(frame.iloc[:4000])
    scores = forecaster.evaluate(frame)
    np.testing.assert_allclose(scores.by_lead["coverage"], level, atol=0.06)
    np.testing.assert_allclose(scores.by_lead.loc["model", "mse"], np.arange(1, 7), rtol=0.15)
    width = forecaster.predict(frame).eval("upper - lower")
    assert width.iloc[3] / width.iloc[0] == pytest.approx(2, rel=0.12)


def test_intervals_follow_the_recent_volatility():
    steps = np.random.RandomState(0).standard_normal(900) * np.repeat([1, 1, 6], 300)
    frame = framed(steps.cumsum(), "D")
    assert hasty(3).backtest(frame, frame.index[600]).loc["model", "coverage"] > 0.8


def test_the_baselines_equal_a_direct_calculation():
    frame = daily_wave(400)
    y, origins, leads = frame["y"].to_numpy(), np.arange(299, 370)[:, None], np.arange(1, 31)
    scores = hasty(30).backtest(frame, start=frame.index[300])
    assert list(scores.index) == ["model", "last value", "seasonal", "ridge"]
    assert list(scores.columns) == ["mae", "mse", "coverage"]
    for name, read in {"last value": origins, "seasonal": origins + leads - np.where(leads > 24, 48, 24)}.items():
        errors = y[origins + leads] - y[read]
        np.testing.assert_allclose(scores.loc[name, ["mae", "mse"]], [np.abs(errors).mean(), np.mean(errors**2)])


def test_a_leading_column_is_found_among_many():
    others = np.random.RandomState(0).standard_normal((40, 1500))
    frame = framed(np.roll(others[37], 2), **{f"x{i}": column for i, column in enumerate(others)})
    forecaster = hasty(2).fit(frame)
    np.testing.assert_allclose(forecaster.predict(frame)["mean"], others[37, -2:], atol=0.05)
    assert len(forecaster.report_["columns"]) == 32


@pytest.mark.parametrize(
    ("freq", "horizon", "rows", "truth"),
    [
        ("MS", 12, 96, lambda t: 100 + 2 * t + 20 * np.sin(t * np.pi / 6)),
        ("ME", 12, 40, lambda t: 100 + 20 * np.sin(t * np.pi / 6)),
        ("QS", 4, 40, lambda t: 100 + 20 * (t % 4 == 3)),
        ("YS", 3, 40, lambda t: 1000 - 30.0 * t),
        ("B", 10, 200, lambda t: 100 + 20 * (t % 5 == 0)),
        ("W-SUN", 8, 160, lambda t: 100 + 20 * np.sin(t * np.pi / 26)),
        ("250ms", 150, 2000, lambda t: 100 + 20 * np.sin(t / 7)),
    ],
)
def test_plain_patterns_are_continued_at_any_step(freq, horizon, rows, truth):
    frame = framed(truth(np.arange(rows + horizon)).astype(float), freq, start="1980-01-01")
    past = frame.iloc[:rows] + 0.1 * np.random.RandomState(0).standard_normal((rows, 1))
    forecast = hasty(horizon).fit(past).predict(past.reset_index().set_index("index"))
    assert forecast.index.tolist() == frame.index[rows:].tolist()
    np.testing.assert_allclose(forecast["mean"], frame["y"].iloc[rows:], atol=2)


def test_rows_across_a_gap_are_not_neighbours():
    frame = daily_wave(1024, noise=0.1)
    past = frame.iloc[np.r_[0:300, 311:700, 707:985, 997:1000]]
    forecaster = hasty(24).fit(past)
    np.testing.assert_allclose(forecaster.predict(past)["mean"], frame["y"].iloc[1000:], atol=1)
    assert forecaster.report_["gaps"] == 3


def test_a_lasting_change_of_level_moves_the_model_over_to_smoothing():
    reverting = signal.lfilter([1], [1, -0.6], np.random.RandomState(0).standard_normal(7000))
    frame = framed(reverting + np.repeat([0, 20], [6000, 1000]), "D")
    forecaster = hasty(4).fit(frame.iloc[:6000])
    scores = forecaster.evaluate(frame).summary
    assert scores.loc["ridge", "mae"] > 2 * scores.loc["last value", "mae"]
    assert scores.loc["model", "mae"] < 1.25 * scores.loc["last value", "mae"]
    with pytest.warns(UserWarning, match="leans on it"):
        forecaster.predict(frame.iloc[:6100])


def test_a_wild_value_does_not_spoil_later_forecasts():
    frame = daily_wave(1500)
    frame.iloc[[200, 500], [0, 1]] = 1e9
    assert hasty(24).backtest(frame).loc["model", "mae"] < 1.1


@pytest.mark.parametrize("value", [0.0, 0.1, -3e12])
def test_a_constant_is_forecast_exactly(value):
    forecaster = hasty(3)
    frame = framed(np.full(60, value), x=1.0)
    np.testing.assert_array_equal(forecaster.fit(frame).predict(frame), value)
    np.testing.assert_array_equal(forecaster.backtest(frame), [[0, 0, 1]] * 4)


@pytest.mark.parametrize(
    ("pattern", "scale"),
    [(np.full(900, 5.0), 1e-3), (np.zeros(900), 100.0), (np.arange(900.0), 1.0), (np.arange(900) % 7 * 3.0, 1.0)],
)
def test_intervals_open_when_a_series_that_was_exact_starts_to_move(pattern, scale):
    moves = np.random.RandomState(0).standard_normal(900) * (np.arange(900) >= 200)
    frame = framed(pattern + scale * moves.cumsum(), "D")
    forecaster = hasty(4).fit(frame.iloc[:200])
    np.testing.assert_allclose(forecaster.evaluate(frame).by_lead.loc["model", "coverage"], 0.9, atol=0.05)
    with pytest.warns(UserWarning, match="rest on the latest errors"):
        assert forecaster.predict(frame.iloc[:201]).eval("lower < upper").all()
    assert forecaster.evaluate(frame.iloc[:204]).summary.loc["model", "coverage"] == 0  # Nothing gave the move away.


def test_a_forecast_goes_below_zero_only_if_its_series_has():
    counts = framed(np.random.RandomState(0).poisson(0.1, 300), "D")
    forecast = hasty(5).fit(counts).predict(counts)
    assert (forecast["lower"] == 0).all() and (forecast["upper"] > 0).all()
    cooling = framed(np.linspace(20, 0.1, 200), "D")
    forecaster = hasty(5).fit(cooling)
    assert forecaster.predict(cooling).min().min() == 0
    np.testing.assert_allclose(forecaster.predict(cooling - 0.2)["mean"], -0.1 * np.arange(2, 7), atol=0.01)


def test_an_interval_is_stretched_to_zero_only_if_its_series_has_been_there():
    frame = framed(np.random.RandomState(0).uniform(1, 100, 2000), "D")
    assert hasty(3, level=0.85).fit(frame).predict(frame)["lower"].between(1, 10).all()
    frame.iloc[500] = 0
    assert (hasty(3, level=0.85).fit(frame).predict(frame)["lower"] == 0).all()


def test_calibration_errors_that_are_many_outweigh_the_training_rows():
    calm, wild = np.random.RandomState(0).standard_normal((2, 5000, 1)) * [[[1]], [[2]]]
    assert half_widths(calm, wild, 5000, 0.9) == pytest.approx(1.645, rel=0.03)
    assert half_widths(calm[:10], wild, 10, 0.9) > 3


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=15)
@given(
    seed=st.integers(0, 1000),
    rows=st.integers(60, 150),
    horizon=st.integers(1, 6),
    freq=st.sampled_from(["min", "h", "D", "B", "MS"]),
    scale=st.sampled_from([1e-9, 1.0, 1e12]),
    zeros=st.sampled_from([0.0, 0.97]),
)
def test_forecasts_are_finite_and_ordered_whatever_is_missing(seed, rows, horizon, freq, scale, zeros):
    rng = np.random.RandomState(seed)
    values = scale * rng.standard_t(2, (2, rows)).cumsum(axis=1) * (rng.rand(2, rows) >= zeros)
    values[rng.rand(2, rows) < 0.15] = rng.choice([np.nan, np.inf])
    frame = framed(values[0], freq, x=values[1])[rng.rand(rows) > 0.05]
    forecast = hasty(horizon, max_steps=1).fit(frame).predict(frame)
    assert len(forecast) == horizon and np.isfinite(forecast.to_numpy()).all()
    assert forecast.eval("lower <= mean <= upper").all()


def test_a_beta_that_collapses_the_latent_is_refused_or_reported():
    frame = squared_driver(500)
    with pytest.raises(ValueError, match="collapses the latent"):
        Forecaster("y", 2, beta=100).fit(frame)
    forecaster = Forecaster("y", 2, beta=[100]).fit(frame)
    assert "collapsed" in forecaster.describe() and forecaster.report_["beta"] is None
