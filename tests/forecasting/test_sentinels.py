from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from tests.forecasting.helpers import daily_wave, framed, hasty
from thesis_ext import Forecaster
from thesis_ext.io.model_file import load_model, save_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def with_holes(value, dtype="float64"):
    frame = daily_wave(200).astype(dtype)
    frame.iloc[[30, 31, 90, 170, 195], 0] = frame.iloc[[50, 199], 1] = np.dtype(dtype).type(value)
    return frame


@pytest.mark.parametrize(("sentinel", "dtype"), [(-9999, "float64"), (-999.9, "float32"), (9.96921e36, "float32")])
def test_a_sentinel_is_read_as_missing_with_a_warning(sentinel, dtype):
    marked, clean = with_holes(sentinel, dtype), with_holes(np.nan, dtype)
    forecaster, expected = hasty(3), hasty(3).fit(clean)
    with pytest.warns(UserWarning, match="read as missing in 'y', 'x'") as warned:
        forecaster.fit(marked)
        assert_frame_equal(forecaster.predict(marked), expected.predict(clean))
        assert_frame_equal(forecaster.backtest(marked), expected.backtest(clean))
    assert len(warned) == 2 and warned[0].filename == __file__
    assert forecaster.report_["markers"] == {"y": [sentinel], "x": [sentinel]}
    assert_frame_equal(marked, with_holes(sentinel, dtype))


def test_a_sentinel_is_not_averaged_with_a_repeated_row():
    frame = daily_wave(200)
    forecaster = hasty(3, missing=-9999).fit(frame)
    forecast = forecaster.predict(pd.concat([frame, frame.iloc[-1:].assign(y=-9999)]))
    assert_frame_equal(forecast, forecaster.predict(frame))


def test_a_saved_model_reads_its_own_sentinels_and_no_others(tmp_path):
    frame = framed(np.linspace(-20, 30, 200), x=with_holes(-200)["x"].to_numpy())
    with pytest.warns(UserWarning, match="-200"):
        hasty(3).fit(frame).save(tmp_path / "model")
    newer = framed(np.r_[np.linspace(20, 22, 96), -9999, -9999, -200, -1], X=-200.0)
    saved = Forecaster.load(tmp_path / "model")
    assert saved.observed(newer).tolist() == newer["y"].tolist()
    with pytest.warns(UserWarning, match="read as data|no recent values|leans on it|spike|exact in the fit") as warned:
        saved.predict(newer)
    assert "'y' holds -9999 2 times" in str(warned[0].message)
    assert any("no recent values of 'x'" in str(each.message) for each in warned)


def test_a_model_of_the_first_release_keeps_its_sentinels(tmp_path):
    tensors, settings = load_model(Path(__file__).with_name("forecaster-0.1.safetensors"), "forecaster")
    settings["report"]["missing_codes"] = {"y": [-200.0]}
    save_model(tmp_path / "model", "forecaster", tensors, settings)
    assert Forecaster.load(tmp_path / "model").observed(with_holes(-200)).isna().sum() == 5


def test_a_number_can_be_missing_in_one_column_and_data_in_another():
    frame = with_holes(-200)
    forecaster = hasty(3, missing={"Y": -200}, keep=-200).fit(frame)
    assert forecaster.report_["markers"] == {"y": [-200]}
    assert forecaster.observed(frame).isna().sum() == 5


def test_keep_makes_a_sentinel_data():
    frame = with_holes(-9999)
    assert hasty(3, keep=-9999).fit(frame).report_["missing"] == 0


def test_later_rows_do_not_turn_an_earlier_sentinel_into_data():
    frame = with_holes(-200)[["y"]]
    frame.iloc[-1] = -210.0  # With this, -200 no longer lies apart.
    with pytest.warns(UserWarning, match="-200"):
        expected = hasty(3).fit(frame[:150]).evaluate(frame).summary
    assert_frame_equal(hasty(3).backtest(frame, frame.index[150]), expected)


def test_a_backtest_does_not_score_sentinels_that_only_its_last_rows_have():
    frame, clean = daily_wave(200), daily_wave(200)
    frame.iloc[[170, 180], 0], clean.iloc[[170, 180], 0] = -9999, np.nan
    with pytest.warns(UserWarning, match="-9999"):
        assert_frame_equal(hasty(3).backtest(frame), hasty(3).backtest(clean))
