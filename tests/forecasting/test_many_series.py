import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from thesis_ext import Forecaster
from thesis_ext.forecasting import layout

pytestmark = pytest.mark.filterwarnings("ignore:the level has changed")
MONTHS = pd.date_range("2010", periods=126, freq="MS", name="month")


def shops(count=12):
    """Series of different scales, seasons, starts and ends; and the six months after each, without the noise of 2%."""
    rng, pasts, truths = np.random.RandomState(0), [], []
    for n in range(count):
        steps = np.arange(rng.randint(60), 126 - n % 3)
        truth = 10.0 ** (n % 6 - 1) * (1 + steps / 200) * (1 + 0.3 * np.sin((steps + n) * np.pi / 6))
        table = pd.DataFrame({"town": "ab"[n % 2], "shop": n // 2, "month": MONTHS[steps], "y": truth})
        pasts.append(table.iloc[:-6].assign(y=truth[:-6] * (1 + 0.02 * rng.standard_normal(len(steps) - 6))))
        truths.append(table.iloc[-6:])
    return pd.concat(pasts, ignore_index=True), pd.concat(truths).set_index(["town", "shop", "month"]).sort_index()


def pooled(**options):
    return Forecaster("y", 6, **{"series": ["town", "shop"], "max_steps": 0, **options})


@pytest.fixture(scope="module")
def fitted():
    return pooled().fit(shops()[0])


def test_each_series_is_forecast_on_its_own_scale_from_its_own_end(fitted, tmp_path):
    table, truth = shops()
    forecast = fitted.predict(table)
    assert forecast.index.equals(truth.index) and forecast.index.names == ["town", "shop", "month"]
    np.testing.assert_allclose(forecast["mean"], truth["y"], rtol=0.06)
    assert forecast.eval("(upper - lower) / mean").between(0.03, 0.2).all()
    fitted.save(tmp_path / "model")
    assert_frame_equal(Forecaster.load(tmp_path / "model").predict(table), forecast, check_exact=True)


@pytest.mark.parametrize(
    "reshape",
    [
        lambda table: table.sample(frac=1, random_state=0),
        lambda table: table.set_index(["town", "shop", "month"]),
        lambda table: table.set_index(["month", "town"]),
        lambda table: table.set_index("month").astype({"town": pd.CategoricalDtype(list("abc"))}),
        pl.from_pandas,
    ],
)
def test_the_keys_may_be_columns_or_levels_in_any_order_of_rows(fitted, reshape):
    table, _ = shops()
    np.testing.assert_allclose(fitted.predict(reshape(table)), fitted.predict(table))


def test_a_series_forecast_does_not_depend_on_the_others_nor_on_the_batches():
    """Each series follows a rule that is not linear, and that only all of them together are long enough to show."""
    rng = np.random.RandomState(0)
    values = [rng.uniform(0.1, 0.9, 60)]
    for _ in range(59):
        values.append(3.9 * values[-1] * (1 - values[-1]))
    index = pd.MultiIndex.from_product([pd.date_range("1960", periods=60, freq="YS"), range(60)], names=["t", "n"])
    table = pd.DataFrame({"y": (np.array(values) * 10.0 ** (np.arange(60) % 4)).ravel()}, index)
    forecaster = Forecaster("y", 1, series="n", beta=0.01, max_steps=150).fit(table.iloc[: 50 * 60])
    mase = forecaster.evaluate(table).summary["mase"]
    assert mase["model"] < 0.7 * mase["ridge"]
    together = forecaster.predict(table)
    assert_frame_equal(forecaster.predict(table.query("n == 7")), together.loc[[7]], rtol=1e-4)
    # So many series are forecast in several batches. Those that the fit never saw take their scale from these rows.
    seen = table.iloc[: 50 * 60].reset_index()
    copies = pd.concat([seen.assign(n=seen["n"] + 60 * copy) for copy in range(40)])
    np.testing.assert_allclose(forecaster.predict(copies), np.tile(forecaster.predict(seen), (40, 1)), rtol=1e-4)


def test_the_shared_network_corrects_towards_the_median_of_skewed_errors():
    """One value in five is a peak that nothing foretells, so the mean, which the blend forecasts, is never right."""
    rng = np.random.RandomState(0)
    index = pd.MultiIndex.from_product([pd.date_range("1960", periods=60, freq="YS"), range(60)], names=["t", "n"])
    table = pd.DataFrame({"y": 10 + 5 * (rng.rand(3600) < 0.2) + 0.3 * rng.standard_normal(3600)}, index)
    past = table.iloc[: 50 * 60]
    ours, without = (
        Forecaster("y", 1, series="n", beta=[0.001], max_steps=steps).fit(past).evaluate(table).summary["mase"]["model"]
        for steps in (100, 0)
    )
    assert ours < 0.99 * without  # On plain errors the network gains nothing.


def test_new_and_tiny_series_are_forecast_beside_the_others(fitted):
    table, truth = shops()
    twin = table.query("town == 'a' and shop == 0").assign(town="new", y=lambda twin: 7 * twin["y"])
    tiny = pd.DataFrame({"town": "tiny", "shop": [1, 2, 2, 3], "month": MONTHS[[5, 5, 6, 5]], "y": [4, 9, 9, np.nan]})
    with pytest.warns(UserWarning, match="no values of 'y', and were left out: 'tiny / 3'"):
        forecast = fitted.predict(pd.concat([table, twin, tiny]))
    np.testing.assert_allclose(forecast.loc["new", "mean"], 7 * truth.loc[("a", 0), "y"], rtol=0.06)
    np.testing.assert_allclose(forecast.loc["tiny", "mean"], np.repeat([4, 9], 6), rtol=0.3)


def widths(table):
    return pooled().fit(table).predict(table).eval("upper - lower")


def test_a_spike_does_not_widen_its_series_intervals():
    table, _ = shops()
    spiked = table.copy()
    spiked.loc[table.query("town == 'a' and shop == 0").index[-8], "y"] *= 1e4
    np.testing.assert_allclose(widths(spiked), widths(table), rtol=0.2)


@pytest.mark.parametrize(("count", "start"), [(1, 112), (24, 120)], ids=["one starts to move", "most never do"])
def test_series_that_stand_still_do_not_change_the_others_intervals(count, start):
    table, _ = shops()
    still = pd.DataFrame({"town": "c", "month": MONTHS[:120], "y": 50.0 * (np.arange(120) > start)})
    both = pd.concat([table, *(still.assign(shop=shop) for shop in range(count))])
    np.testing.assert_allclose(widths(both).drop("c"), widths(table), rtol=0.35)


def test_two_values_that_lie_close_by_chance_do_not_give_a_narrow_interval(fitted):
    new = pd.DataFrame({"town": "c", "shop": 0, "month": MONTHS[:2], "y": [100, 100.01]})
    assert (fitted.predict(new).eval("upper - lower") > 20).all()


def test_a_fit_reads_a_bounded_sample_and_still_serves_every_series(monkeypatch):
    monkeypatch.setattr(layout, "MOST_STEPS", 2000)
    table, truth = shops(60)
    forecaster = pooled().fit(table)
    assert forecaster.report_["rows"] < 2000 and forecaster.report_["series"] == 60
    np.testing.assert_allclose(forecaster.predict(table)["mean"], truth["y"], rtol=0.08)


def test_a_fit_does_not_pad_thousands_of_tiny_series_to_the_seasons_of_a_few_long_ones():
    lengths = np.repeat([3, 4000], [3000, 3])
    hours = np.concatenate([np.arange(length) for length in lengths])
    y = 50 + 10 * np.sin(hours * np.pi / 12) + 0.1 * np.random.RandomState(0).standard_normal(len(hours))
    table = pd.DataFrame({"n": np.repeat(np.arange(3003), lengths), "y": y}, pd.to_datetime(hours, unit="h"))
    forecaster = pooled(series="n").fit(table)
    assert 12_000 < forecaster.report_["rows"] < 12_000 + 3 * 1500 and forecaster.report_["series"] == 3003
    forecast = forecaster.predict(table.query("n >= 2999"))["mean"]
    np.testing.assert_allclose(forecast[3002], 50 + 10 * np.sin(np.arange(4000, 4006) * np.pi / 12), atol=0.3)
    assert forecast[2999].between(40, 60).all()


def test_scores_equal_a_direct_calculation(fitted):
    table, truth = shops()
    errors = (fitted.predict(table)["mean"] - truth["y"]).abs().groupby(["town", "shop"]).mean()
    scales = table.groupby(["town", "shop"])["y"].apply(lambda values: values.diff(12).abs().mean())
    scores = fitted.evaluate(pd.concat([table, truth.reset_index()]))
    np.testing.assert_allclose(scores.by_series[["mae", "mase"]], np.column_stack([errors, errors / scales]))
    assert scores.summary.loc["model", "mase"] == pytest.approx((errors / scales).mean())
    assert scores.forecasts == 12 and "MASE" in scores.verdict()


def test_a_backtest_cuts_every_series_at_its_start():
    table, _ = shops()
    expected = pooled().fit(table[table["month"] < "2018"]).evaluate(table).summary
    assert_frame_equal(pooled().backtest(table, "2018"), expected)
    assert pooled().backtest(table).loc["model", "coverage"] == pytest.approx(0.9, abs=0.06)


def test_each_series_responds_to_its_own_plans_in_its_own_way():
    rng, days = np.random.RandomState(0), pd.date_range("2024", periods=157, name="day")
    promo = (rng.rand(6, 157) < 0.25).astype(float)
    truth = 10.0 ** np.arange(6)[:, None] * (1 + np.array([0, 0.2, 0.5, 0.5, 1, 2])[:, None] * promo)
    sales = np.where(np.arange(157) < 150, truth * (1 + 0.02 * rng.standard_normal(truth.shape)), np.nan)
    index = pd.MultiIndex.from_product([range(6), days], names=["item", "day"])
    table = pd.DataFrame({"y": sales.ravel(), "promo": promo.ravel()}, index)
    forecast = Forecaster("y", 7, series="item").fit(table).predict(table)
    np.testing.assert_allclose(forecast["mean"], truth[:, 150:].ravel(), rtol=0.04)


@pytest.mark.parametrize(
    ("series", "message"),
    [
        (None, r"pass series=\['town', 'shop'\]"),
        ("town", "'shop' tells them apart"),
        ("village", "no column 'village'"),
    ],
)
def test_keys_that_do_not_tell_the_series_apart_are_named(series, message):
    with pytest.raises(ValueError, match=message):
        pooled(series=series).fit(shops()[0])


@pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")
@settings(max_examples=12)
@given(
    seed=st.integers(0, 1000),
    lengths=st.lists(st.integers(1, 120), max_size=4),
    longest=st.sampled_from([14, 30, 150]),
    horizon=st.sampled_from([1, 5, 40]),
    freq=st.sampled_from(["h", "D", "B", "QS", "SMS"]),
    zeros=st.sampled_from([0.0, 0.9]),
)
def test_every_series_gets_a_finite_forecast_whatever_is_missing(seed, lengths, longest, horizon, freq, zeros):
    rng, parts = np.random.RandomState(seed), {}
    for name, rows in enumerate([longest, *lengths]):
        values = 10.0 ** rng.randint(-6, 9) * rng.standard_t(2, (rows, 2)).cumsum(axis=0) * (rng.rand(rows, 2) >= zeros)
        values[1:-1][rng.rand(rows, 2)[1:-1] < 0.1] = np.nan
        times = pd.date_range("2021-03-26", periods=rows, freq=freq, tz="Europe/Berlin")
        parts[name] = pd.DataFrame(values, times, ["y", "x"])
    table = pd.concat(parts, names=["n", "time"])
    forecast = Forecaster("y", horizon, series="n", beta=[0.1], max_steps=1).fit(table).predict(table)
    assert len(forecast) == horizon * len(parts) and np.isfinite(forecast.to_numpy()).all()
    assert forecast.eval("lower <= mean <= upper").all()
