import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from thesis_ext import Forecaster

from .series import daily_wave, framed, hasty

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def with_holes(value, dtype="float64"):
    frame = daily_wave(200).astype(dtype)
    frame.iloc[[30, 31, 90, 170, 195], 0] = frame.iloc[[50, 199], 1] = np.dtype(dtype).type(value)
    return frame


@pytest.mark.parametrize(("code", "dtype"), [(-9999, "float64"), (-999.9, "float32"), (9.96921e36, "float32")])
def test_a_code_is_read_as_missing_with_a_warning(code, dtype):
    coded, clean = with_holes(code, dtype), with_holes(np.nan, dtype)
    forecaster, expected = hasty(3), hasty(3).fit(clean)
    with pytest.warns(UserWarning, match="read as missing in 'y', 'x'") as warned:
        forecaster.fit(coded)
        assert_frame_equal(forecaster.predict(coded), expected.predict(clean))
        assert_frame_equal(forecaster.backtest(coded), expected.backtest(clean))
    assert len(warned) == 3 and warned[0].filename == __file__
    assert forecaster.report_["missing_codes"] == {"y": [code], "x": [code]}
    assert_frame_equal(coded, with_holes(code, dtype))


def test_a_code_that_only_newer_rows_have_is_not_averaged_with_a_repeated_row():
    frame = daily_wave(200)
    forecaster = hasty(3).fit(frame)
    with pytest.warns(UserWarning, match="-9999 was read as missing"):
        forecast = forecaster.predict(pd.concat([frame, frame.iloc[-1:].assign(y=-9999)]))
    assert_frame_equal(forecast, forecaster.predict(frame))


def test_a_saved_model_remembers_what_is_a_code_and_what_is_data(tmp_path):
    frame = framed(np.linspace(-20, 30, 200), x=with_holes(-200)["x"].to_numpy())
    with pytest.warns(UserWarning, match="-200"):
        hasty(3).fit(frame).save(tmp_path / "model")
    newer = framed(np.r_[np.linspace(20, 22, 99), -1], X=-200.0)
    observed = (saved := Forecaster.load(tmp_path / "model")).observed(newer)
    assert observed.iloc[-1] == -1
    with pytest.warns(UserWarning) as warned:
        saved.predict(newer)
    assert "-200 was read as missing in 'X'" in str(warned[0].message)


def test_keep_makes_a_code_data():
    frame = with_holes(-9999)
    assert hasty(3, keep=-9999).fit(frame).report_["missing"] == 0


def test_later_rows_have_no_say_in_which_earlier_numbers_are_codes():
    frame = with_holes(-200)[["y"]]
    frame.iloc[-1] = -210.0  # With this, -200 no longer lies apart.
    with pytest.warns(UserWarning, match="-200"):
        assert_frame_equal(
            hasty(3).backtest(frame, frame.index[150]), hasty(3).fit(frame[:150]).evaluate(frame).summary
        )
