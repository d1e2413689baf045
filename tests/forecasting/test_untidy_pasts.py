"""Pasts that mislead: changes of level, spikes, changes of the clocks, mistyped times, and very few rows."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from tests.forecasting.helpers import daily_wave, framed, hasty, squared_driver
from thesis_ext import Forecaster
from thesis_ext.forecasting.smoothing import Smoother


def linear(horizon, target="y", **options):
    return Forecaster(target, horizon, max_steps=0, **options)


@pytest.mark.parametrize(("after", "falling", "flat"), [(5e3, 12, 25), (5e3, 1, 10), (15e3, 30, 60), (9e4, 12, 25)])
def test_a_change_of_level_neither_runs_on_nor_is_undone(after, falling, flat):
    level = np.r_[np.full(900, 35e3), np.linspace(35e3, after, falling), np.full(flat, after)]
    noise = 1 + 0.08 * np.random.RandomState(0).standard_normal(len(level))
    frame = framed(level * noise * (1 + 0.15 * (np.arange(len(level)) % 7 > 3)), "D")
    with pytest.warns(UserWarning, match="level has changed"):
        assert linear(28).fit(frame).predict(frame)["mean"].between(0.7 * after, 1.5 * after).all()


def jumped(ago, factor=0.4, offset=0.0, back=0):
    """Eight years of months whose level moved `ago` rows before the end and came `back`; and the next year's truth."""
    steps = np.arange(108)
    moved = (steps >= 96 - ago) & (steps < (96 - back if back else 108))
    truth = 100 * (1 + 0.2 * np.sin(steps * np.pi / 6)) * np.where(moved, factor, 1) + offset * moved
    return framed(truth[:96] * (1 + 0.02 * np.random.RandomState(0).standard_normal(96)), "MS"), truth[96:]


@pytest.mark.parametrize(("ago", "factor", "offset"), [(5, 0.4, 0), (8, 3, 0), (14, 0.1, 0), (6, 0, 0), (6, 1, -200)])
def test_a_jump_of_under_two_seasons_is_followed_with_its_pattern(ago, factor, offset):
    frame, truth = jumped(ago, factor, offset)
    with pytest.warns(UserWarning, match="level has changed"):
        np.testing.assert_allclose(linear(12).fit(frame).predict(frame)["mean"], truth, rtol=0.06, atol=1e-6)


def test_the_interval_spans_both_levels_until_a_jump_is_sure_to_last():
    (frame, truth), (_, before) = jumped(3), jumped(3, factor=1)
    with pytest.warns(UserWarning, match="level has changed"):
        forecast = linear(12).fit(frame).predict(frame)
    assert (forecast["lower"] < truth).all() and (forecast["upper"] > before).all()


@pytest.mark.filterwarnings("ignore:the level has changed")
def test_a_jump_that_has_been_undone_is_not_followed():
    frame, truth = jumped(9, back=5)
    assert linear(12).fit(frame).predict(frame)["mean"].mean() == pytest.approx(truth.mean(), rel=0.15)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_forecasts_around_a_jump_read_no_later_row():
    frame, _ = jumped(8)
    forecaster = linear(1).fit(frame.iloc[:84])
    means = [forecaster.predict(frame.iloc[:rows])["mean"].item() for rows in range(84, 96)]
    expected = (frame["y"].iloc[84:] - means).abs().mean()
    assert forecaster.evaluate(frame).summary.loc["model", "mae"] == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:the last value lies far")
@settings(max_examples=5)
@given(
    row=st.sampled_from([0, 3, 300, 490, 576, 597, 599]), size=st.sampled_from([-60, 60, 1e9]), rows=st.integers(1, 2)
)
def test_a_spike_is_not_echoed(row, size, rows):
    frame = daily_wave(600)
    expected = linear(24).fit(frame).predict(frame)
    frame.iloc[row : row + rows, 0] += size
    np.testing.assert_allclose(linear(24).fit(frame).predict(frame), expected, atol=1)


@pytest.mark.parametrize(
    ("values", "freq"),
    [
        (100 + 20 * (np.arange(10) % 4 == 1) + np.random.RandomState(0).standard_normal(10), "QS"),
        (100 + np.random.RandomState(0).standard_normal(9), "YS"),
        (np.random.RandomState(0).poisson(0.05, 300), "D"),
        (np.full(100, 5.0), "D"),
        (100 + 30 * (np.arange(100) % 7 > 4), "D"),
    ],
    ids=["ten quarters", "nine years", "sparse", "constant", "exact"],
)
def test_a_spike_is_not_echoed_where_the_series_is_short_or_hardly_moves(values, freq):
    frame = framed(np.where(np.arange(len(values)) == len(values) - 3, 5000.0, values), freq)
    forecaster = linear(8).fit(frame)
    assert forecaster.report_["spikes"] == 1 and forecaster.predict(frame)["upper"].max() < 1.5 * values.max()


def test_a_spike_in_the_last_row_is_warned_of_and_scored():
    frame = daily_wave(300)
    forecaster = linear(1).fit(frame.iloc[:-1])
    frame.iloc[-1, 0] = 1050
    with pytest.warns(UserWarning, match="taken for a spike"):
        forecaster.predict(frame)
    assert forecaster.evaluate(frame).summary.loc["model", "mae"] == pytest.approx(1000, abs=15)


@pytest.mark.parametrize("rows", [24, 120])
def test_a_peak_that_recurs_is_no_spike(rows):
    truth = 100.0 + 900 * (np.arange(rows + 12) % 12 == 11)
    frame = framed(truth[:rows] + np.random.RandomState(0).standard_normal(rows), "MS")
    np.testing.assert_allclose(linear(12).fit(frame).predict(frame)["mean"], truth[rows:], rtol=0.05)


@pytest.mark.parametrize("freq", ["h", "30min"])
@pytest.mark.parametrize("end", ["2024-03-30 19:00", "2024-04-01 03:00", "2024-10-26 12:00", "2024-10-27 09:00"])
def test_the_daily_peak_keeps_its_hour_when_the_clocks_change(freq, end):
    times = pd.date_range("2024", "2025", freq=freq, tz="Europe/Berlin")
    truth = pd.Series(2 + 10.0 * (times.hour == 18), times, name="y")
    past = truth.loc[:end].iloc[-900:] + 0.1 * np.random.RandomState(0).standard_normal(900)
    forecast = linear(46).fit(past).predict(past)["mean"]
    assert forecast.index.equals(times[times > past.index[-1]][:46])
    np.testing.assert_allclose(forecast, truth[forecast.index], atol=0.5)


def test_a_series_that_has_ignored_one_change_of_the_clocks_ignores_the_next():
    times = pd.date_range("2024-03-20", "2024-10-28", freq="h", tz="Europe/Berlin")
    truth = pd.Series(2 + 10.0 * (times.tz_convert("UTC").hour == 11), times, name="y")
    past = truth.iloc[:-30] + 0.1 * np.random.RandomState(0).standard_normal(len(times) - 30)
    np.testing.assert_allclose(linear(30).fit(past).predict(past)["mean"], truth.iloc[-30:], atol=0.5)


@pytest.mark.parametrize(
    ("freq", "years"),
    [("h", [2202]), ("h", [2022]), ("D", [2031, 2201]), ("MS", [2201]), ("h", [1921]), ("h", [2202] * 24)],
)
def test_mistyped_years_do_not_move_the_forecast(freq, years):
    frame = daily_wave(300, freq=freq)
    rows = 100 + np.arange(len(years))
    times = frame.index.tolist()
    for row, year in zip(rows, years, strict=True):
        times[row] = times[row].replace(year=year)
    mistyped, without = frame.set_axis(pd.DatetimeIndex(times)), frame.drop(frame.index[rows])
    with pytest.warns(UserWarning, match=f"mistyped, and left out: '{years[0]}"):
        forecast = linear(3).fit(mistyped).predict(mistyped)
    assert_frame_equal(forecast, linear(3).fit(without).predict(without))


@pytest.mark.parametrize(("freq", "rows"), [("D", [150]), ("D", range(150, 157)), ("W", [280])])
def test_rows_that_fit_a_gap_in_an_earlier_year_are_mistyped(freq, rows):
    frame = daily_wave(300, freq=freq)
    without, moved = frame.drop(frame.index[rows]), frame.iloc[rows].shift(freq=pd.DateOffset(years=1))
    forecaster = linear(3).fit(without)
    with pytest.warns(UserWarning, match="mistyped"):
        assert_frame_equal(forecaster.predict(pd.concat([without, moved])), forecaster.predict(without))


@pytest.mark.filterwarnings("error")
def test_a_series_may_resume_after_a_break():
    frame = daily_wave(400, freq="D").iloc[np.r_[0:150, 151:300, 399]]
    assert linear(3).fit(frame).predict(frame).index[0] == frame.index[-1] + pd.Timedelta(days=1)


@pytest.mark.parametrize(("freq", "season"), [("QS", 4), ("D", 7), ("MS", 12), ("h", 24), ("W", 52)])
def test_two_seasons_are_enough(freq, season):
    steps = np.arange(4 * season)
    truth = 100 + 5 * steps / season + 20 * np.sin(2 * np.pi * steps / season)
    frame = framed(truth[: 2 * season] + 0.2 * np.random.RandomState(0).standard_normal(2 * season), freq)
    forecaster = Forecaster("y", 2 * season).fit(frame)
    forecast = forecaster.predict(frame)
    np.testing.assert_allclose(forecast["mean"], truth[2 * season :], atol=5)
    assert forecast.eval("lower < mean < upper").all() and "too few rows" in forecaster.describe()


def test_the_intervals_of_short_series_hold_their_share():
    inside = []
    for steps in np.random.RandomState(0).standard_normal((30, 36)):
        frame = framed(100 + 10 * np.sin(np.arange(36) * np.pi / 6) + steps.cumsum(), "MS")
        forecast = Forecaster("y", 12).fit(frame.iloc[:24]).predict(frame.iloc[:24])
        inside.append(frame["y"].iloc[24:].between(forecast["lower"], forecast["upper"]))
    assert 0.82 < np.mean(inside) < 0.98


def test_a_few_hundred_rows_train_no_network():
    assert Forecaster("y", 7).fit(daily_wave(900)).report_["trials"] == []


def test_the_calibration_rows_set_the_intervals_and_choose_nothing():
    frame = squared_driver(600)
    first = hasty(2, max_steps=20).fit(frame)
    changed = frame.copy()
    changed.loc[first.report_["calibration_start"] :, "y"] = 2 + 2 * (np.arange(150) % 5 == 0)
    second = hasty(2, max_steps=20).fit(changed)
    for choice in ("ridge_inputs", "ridge_share", "seasonal_steps", "trials", "network_weight"):
        assert second.report_[choice] == first.report_[choice]
    assert not np.allclose(*(each.predict(frame).eval("upper - lower") for each in (first, second)), rtol=0.02)


@settings(max_examples=20)
@given(
    seed=st.integers(0, 99), season=st.sampled_from([1, 4, 7]), origin=st.integers(0, 59), scale=st.floats(1e-6, 1e6)
)
def test_smoothing_reads_only_its_own_series_past_and_ignores_the_unit(seed, season, origin, scale):
    values, leads = 20 + np.random.RandomState(seed).standard_normal(60).cumsum(), np.arange(1, 9)
    alone = Smoother(values[: origin + 1], np.zeros(60, int), np.zeros(60), season)
    table = np.r_[np.full(30, 1e9), scale * values]
    among = Smoother(table, np.repeat([0, 30], [30, 60]), np.zeros(90), season)
    expected = scale * alone.forecast(np.array([origin]), leads, 1.0)[0]
    np.testing.assert_allclose(among.forecast(np.arange(90), leads, 1.0)[30 + origin], expected, rtol=1e-4)
