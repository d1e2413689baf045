import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from pandas.testing import assert_frame_equal

from tests.forecasting.helpers import daily_wave, framed, hasty, squared_driver
from thesis_ext import Forecaster
from thesis_ext.forecasting import NothingToScore, Scores, layout
from thesis_ext.forecasting.history import read_history
from thesis_ext.forecasting.model import Model
from thesis_ext.io.model_file import load_model, save_model


def test_an_untidy_frame_gives_the_tidy_one_s_forecast():
    tidy = daily_wave(200)
    untidy = pd.concat([tidy, tidy.iloc[20:120]]).sample(frac=1, random_state=0).rename(columns={"y": " Y "})
    untidy = untidy.astype({" Y ": "Float64", "x": object}).assign(note="fine", kind=pd.Categorical(["a"] * 300))
    untidy = untidy.assign(empty=np.nan, wait=pd.Timedelta(1)).reset_index(names="when")
    untidy.loc[300, " Y "] = 5.0  # A row with no time.
    untidy.loc[301, "when"] = tidy.index[-1] + pd.Timedelta(hours=1)  # A row with no values.
    before = untidy.copy()
    with pytest.warns(UserWarning, match="skipped rows 300"):
        forecaster = hasty(4).fit(untidy)
        assert_frame_equal(forecaster.predict(untidy), hasty(4).fit(tidy).predict(tidy), check_names=False)
    assert forecaster.report_["duplicates"] == 100
    assert set(forecaster.report_["left_out"]) == {"note", "kind", "empty", "wait"}
    assert_frame_equal(untidy, before)


@pytest.mark.parametrize(
    "reshape",
    [
        lambda frame: frame["y"],
        lambda frame: frame["y"].rename(None),
        lambda frame: frame.to_period(),
        lambda frame: frame.set_axis(frame.index.astype(str)).reset_index(),
        lambda frame: frame.set_axis(frame.index.date),
        lambda frame: frame.set_axis(frame.index.as_unit("s")),
        lambda frame: pl.from_pandas(frame.reset_index()),
        lambda frame: pl.DataFrame({"day": frame.index.date.tolist(), "y": range(40)}),
    ],
)
def test_other_kinds_of_index_work(reshape):
    frame = framed(np.arange(40.0), "D")
    forecast = hasty(2).fit(reshape(frame)).predict(reshape(frame))
    assert forecast.index.tolist() == [pd.Timestamp("2021-02-10"), pd.Timestamp("2021-02-11")]
    np.testing.assert_allclose(forecast["mean"], [40, 41], atol=0.01)


def test_rows_between_the_target_s_steps_do_not_shift_its_seasons():
    frame = daily_wave(200)
    finer = frame.resample("15min").asfreq().assign(x=lambda finer: finer["x"].shift(-1))
    finer.iloc[401, 0] = 45.0
    frame.iloc[0, 1] = np.nan
    assert_frame_equal(hasty(4).fit(finer).predict(finer), hasty(4).fit(frame).predict(frame))


@pytest.mark.parametrize(
    ("freq", "row", "later"),
    [("D", -1, "9h"), ("D", -1, "21h"), ("MS", -1, "27D"), ("B", -1, "1D"), ("B", -6, "1D"), ("h", -2, "2min")],
)
def test_an_extra_row_neither_shifts_the_forecast_nor_displaces_its_neighbour(freq, row, later):
    frame = daily_wave(100, freq=freq, start="2021-01-04")
    untidy = pd.concat([frame, framed([45.0], start=frame.index[row] + pd.Timedelta(later), x=np.nan)])
    forecaster = hasty(3).fit(untidy)
    assert_frame_equal(forecaster.predict(untidy), hasty(3).fit(frame).predict(frame))
    assert forecaster.report_["off_step"] == 1


def test_a_model_of_working_days_refuses_rows_for_every_day():
    with pytest.raises(ValueError, match=r"1 working day.*these rows are 1 day apart"):
        hasty(3).fit(daily_wave(100, freq="B")).predict(daily_wave(100, freq="D"))


def test_time_zones_follow_elapsed_time_and_the_fitted_clock():
    frame = daily_wave(640, start="2021-03-01", tz="Europe/Berlin")
    forecaster = hasty(24).fit(frame)
    forecast = forecaster.predict(frame)
    assert forecast.index.equals(pd.date_range(frame.index[-1], periods=25, freq="h")[1:])
    assert_frame_equal(forecaster.predict(frame.tz_convert("UTC")), forecast.tz_convert("UTC"))
    assert_frame_equal(forecaster.backtest(frame, "2021-03-20"), forecaster.backtest(frame, "2021-03-19 23:00Z"))


def test_newer_data_may_have_other_order_case_and_extra_columns(driven):
    frame, forecaster = driven
    newer = frame.iloc[-900:, ::-1].rename(columns=str.upper).assign(extra=1.0)
    assert_frame_equal(forecaster.predict(newer), forecaster.predict(frame), rtol=1e-5)
    with pytest.warns(UserWarning, match="no recent values of 'x'"):
        assert np.isfinite(forecaster.predict(frame.iloc[-200:].assign(x=np.nan)).to_numpy()).all()


def test_a_backtest_scores_the_forecasts_that_predict_makes(driven):
    frame, forecaster = driven
    errors = forecaster.predict(frame.iloc[:1500])["mean"] - frame["y"].iloc[1500:1502]
    np.testing.assert_allclose(forecaster.evaluate(frame.iloc[:1502]).by_lead.loc["model", "mae"], errors.abs())


def test_later_rows_never_change_earlier_forecasts(driven, tmp_path):
    frame, forecaster = driven
    frame = frame.copy()
    frame.iloc[1590:1603] = np.nan
    changed = frame.copy()
    changed.iloc[1600:] = -1e3
    forecaster.save(tmp_path / "model")
    tensors, settings = load_model(tmp_path / "model", "forecaster")
    model = Model.from_parts(tensors, settings["model"], forecaster.level)
    bands = []
    for each in (frame, changed):
        (grid,) = model.grids(read_history(each, "y", [], {}))
        bands.append(model.bands(grid, grid.known[0] + np.arange(1500, 1700)))
    for ours, theirs in zip(bands[0].values(), bands[1].values(), strict=True):
        np.testing.assert_array_equal(np.array(ours)[:, :100], np.array(theirs)[:, :100])


@pytest.mark.parametrize(
    ("mae", "words"),
    [(1.25, "seasonal baseline is better than the model, by 20.0%"), (0.999, "as good as"), (0.9, "better than every")],
)
def test_the_verdict_says_plainly_who_won(mae, words):
    summary = pd.DataFrame({"mae": [mae, 3.0, 1.0, 2.0]}, ["model", "last value", "seasonal", "ridge"])
    assert words in Scores(summary, None, 1, None, None).verdict()


def test_a_backtest_refits_on_the_rows_before_its_start():
    frame = daily_wave(300)
    forecaster = hasty(4).fit(frame)
    before = forecaster.predict(frame)
    expected = hasty(4).fit(frame.iloc[:200]).evaluate(frame).summary
    assert_frame_equal(forecaster.backtest(frame, frame.index[200]), expected)
    assert_frame_equal(forecaster.predict(frame), before)
    with pytest.raises(NothingToScore):
        forecaster.evaluate(frame)


def test_a_seed_settles_the_fit_in_any_grad_mode_and_leaves_torch_s_generator_alone():
    frame, state = squared_driver(300), torch.get_rng_state()
    first = hasty(2, max_steps=10).fit(frame).report_
    with torch.inference_mode():
        assert hasty(2, max_steps=10).fit(frame).report_ == first
    assert hasty(2, max_steps=10, random_state=1).fit(frame).report_ != first
    assert torch.equal(torch.get_rng_state(), state)


def test_a_fit_reads_neither_a_stray_date_nor_all_of_a_very_long_series(monkeypatch):
    frame = daily_wave(300, freq="s")
    stray = pd.concat([framed([50.0], start="1970-01-01", x=0.0), frame])
    assert hasty(2).fit(stray).predict(stray).index[0] == frame.index[-1] + pd.Timedelta(seconds=1)
    monkeypatch.setattr(layout, "MOST_STEPS", 100)
    assert hasty(2).fit(frame).report_["rows"] == 100


def test_saving_and_pickling_keep_everything(driven, tmp_path):
    frame, forecaster = driven
    forecaster.save(tmp_path / "model")
    for restored in (Forecaster.load(tmp_path / "model"), pickle.loads(pickle.dumps(forecaster))):
        assert_frame_equal(restored.predict(frame), forecaster.predict(frame), check_exact=True)
        assert (restored.report_, restored.beta, repr(restored)) == (forecaster.report_, 0.01, repr(forecaster))


def test_a_model_saved_by_the_first_release_still_forecasts_the_same():
    """The file uses every group of regressors, and the network's mean and spread."""
    frame = squared_driver(3200, "6h")
    frame.iloc[-5:-2] = np.nan
    forecast = Forecaster.load(Path(__file__).with_name("forecaster-0.1.safetensors")).predict(frame)
    expected = [[0.6715, 0.08469, 1.25831], [1.93659, 1.4329, 2.44028], [1.46661, -0.99239, 3.9256]]
    np.testing.assert_allclose(forecast, expected, atol=1e-4)


def test_a_new_model_file_keeps_the_keys_of_the_first_release(driven, tmp_path):
    driven[1].save(tmp_path / "model")
    paths = Path(__file__).with_name("forecaster-0.1.safetensors"), tmp_path / "model"
    old, new = (load_model(path, "forecaster")[1]["model"] for path in paths)
    assert old.keys() <= new.keys() and old["layout"].keys() <= new["layout"].keys()


def test_a_model_saved_by_the_first_release_still_falls_back_on_a_baseline():
    frame = squared_driver(600, "6h")
    frame.iloc[-100:, 0] += 500
    with pytest.warns(UserWarning, match="baseline has done far better"):
        forecast = Forecaster.load(Path(__file__).with_name("forecaster-0.1.safetensors")).predict(frame)
    np.testing.assert_allclose(forecast["mean"], frame["y"].iloc[-4:].mean(), atol=3)


@pytest.mark.parametrize(
    "damage",
    [
        lambda t, s: s.clear(),
        lambda t, s: t["ridge"].fill_(np.nan),
        lambda t, s: t.update(ridge=t["ridge"][1:]),
        lambda t, s: t.update(half_widths=t["half_widths"][:, :1]),
        lambda t, s: s["forecaster"].update(horizon=5),
        lambda t, s: s["model"]["layout"].update(horizon=10**9),
        lambda t, s: s["model"]["layout"].update(reach=10**10),
        lambda t, s: s["model"]["layout"].update(seasons=[10**10]),
        lambda t, s: s["model"]["layout"].update(centres=[np.nan, 0]),
        lambda t, s: s["model"]["seasonal"].update(count=10**10),
        lambda t, s: s["model"]["correction"]["sizes"].update(input_size=10**10),
        lambda t, s: s["report"].pop("end"),
    ],
)
def test_a_damaged_model_file_is_refused_in_one_line(tmp_path, damage):
    tensors, settings = load_model(Path(__file__).with_name("forecaster-0.1.safetensors"), "forecaster")
    damage(tensors, settings)
    save_model(tmp_path / "model", "forecaster", tensors, settings)
    with pytest.raises(ValueError, match=r"model is damaged: .{10,300}\Z"):
        Forecaster.load(tmp_path / "model")


def floats_in(value):
    """The container and the key of every float among nested settings."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, dict | list):
            yield from floats_in(item)
        elif isinstance(item, float):
            yield value, key


@pytest.mark.parametrize("damage", [np.nan, np.inf])
def test_no_number_in_the_settings_may_be_nan_even_under_a_fresh_checksum(tmp_path, damage):
    table = pd.concat({"a": squared_driver(90), "b": squared_driver(80)}, names=["n", "time"])
    hasty(2, series="n", future="x", max_steps=2).fit(table).save(tmp_path / "model")
    tensors, settings = load_model(tmp_path / "model", "forecaster")
    numbers = list(floats_in(settings))
    assert any(owner is settings["model"]["layout"]["changes"] for owner, _ in numbers)
    for owner, key in numbers:
        kept, owner[key] = owner[key], damage
        save_model(tmp_path / "damaged", "forecaster", tensors, settings)
        owner[key] = kept
        with pytest.raises(ValueError, match="is damaged"):
            Forecaster.load(tmp_path / "damaged")


def test_a_model_of_noise_keeps_its_latest_lags_and_may_name_nan_as_missing(tmp_path):
    noise = framed(np.random.RandomState(0).standard_normal(200))
    hasty(6, missing=np.nan).fit(noise).save(tmp_path / "model")
    assert Forecaster.load(tmp_path / "model").report_["ridge_inputs"] == ["latest lags"]
    assert load_model(tmp_path / "model", "forecaster")[0]["ridge"].shape == (3, 6)


@pytest.mark.parametrize(
    "options",
    [
        {"horizon": 0},
        {"horizon": 2.5},
        {"horizon": 2001},
        {"level": 90},
        {"level": [0.8, 0.95]},
        {"keep": "some"},
        {"beta": "high"},
        {"beta": -1},
        {"beta": []},
        {"max_steps": -1},
        {"device": "abacus"},
        {"device": "cuda:99"},
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Forecaster(**{"target": "y", "horizon": 1, **options})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda frame: frame.iloc[:7], "at least 8 rows with a value of 'y', but there are 7"),
        (lambda frame: frame.iloc[:0], "has no values"),
        (lambda frame: frame.assign(y=np.nan), "has no values"),
        (lambda frame: frame.assign(y="high"), "'high' is not a number"),
        (lambda frame: frame.rename(columns={"y": "yield"}), "did you mean 'yield'"),
        (lambda frame: frame.reset_index(drop=True), "no times"),
        (lambda frame: pd.concat([frame, frame + 1]), "select one series"),
    ],
)
def test_bad_frames_are_named(spoil, message):
    with pytest.raises(ValueError, match=message):
        hasty(12).fit(spoil(daily_wave(100)))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda frame: frame.drop(columns="x"), "no column 'x'"),
        (lambda frame: frame.assign(x="high"), "column 'x': 'high' is not a number"),
        (lambda frame: frame.iloc[-5:], r"needs at least \d+ rows"),
        (lambda frame: frame.iloc[::6], "step is 1 hour, but these rows are 6 hours apart"),
        (lambda frame: frame.resample("15min").ffill(), "15 minutes apart"),
    ],
)
def test_data_that_do_not_suit_the_model_are_named(driven, spoil, message):
    frame, forecaster = driven
    with pytest.raises(ValueError, match=message):
        forecaster.predict(spoil(frame))


def test_misuse_is_named():
    frame = daily_wave(100)
    with pytest.raises(ValueError, match="not fitted"):
        hasty(2).predict(frame)
    for start in ("2020-01-01", "2022-01-01"):
        with pytest.raises(ValueError, match="at least 8 rows to fit on and one to score"):
            hasty(2).backtest(frame, start)
