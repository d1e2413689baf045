"""Sentinel values, the choice of columns and repeated times: each has one rule, for files and DataFrames alike."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from thesis_ext.forecasting.history import read_history
from thesis_ext.io.frames import frame_numbers
from thesis_ext.io.report import Report
from thesis_ext.io.series import load_series
from thesis_ext.io.table import read_table

RNG = np.random.default_rng(0)


@pytest.fixture(params=["csv", "parquet", "DataFrame"])
def read(request, tmp_path):
    """Reads a frame's measurements, directly or by way of a file."""

    def read(frame, **options):
        if request.param == "DataFrame":
            return frame_numbers(frame, options, Report(), is_series=False)
        getattr(frame, f"to_{request.param}")(path := tmp_path / f"table.{request.param}", index=False)
        table = read_table(path, **options)
        return table.frame[table.numeric]

    return read


@pytest.mark.parametrize(
    ("data", "value", "count", "verdict"),
    [
        (RNG.normal(10, 8, 500), -200, 20, "missing"),
        (RNG.normal(10, 8, 500), -5555, 4, "missing"),
        (RNG.normal(10, 2, 500), -99.9, 3, "missing"),
        (RNG.normal(1013, 8, 500), 9999.9, 2, "missing"),
        (RNG.normal(0, 1, 500), 9.96921e36, 2, "missing"),
        (np.zeros(50), -999, 2, "missing"),
        (RNG.uniform(0, 360, 500), 999, 10, "doubt"),
        (RNG.uniform(10, 300, 500), 999, 2, "doubt"),
        (RNG.uniform(5, 1200, 500), -200, 300, "doubt"),
        (RNG.lognormal(5, 1, 500), -200, 30, "doubt"),
        (np.array([9, 19] * 9), 99, 9, "doubt"),
        (RNG.normal(10, 8, 500), -9999, 1, "data"),
        (RNG.uniform(10, 300, 500), 999, 1, "data"),
        (RNG.uniform(5, 900, 500), -200, 1, "data"),
        (RNG.uniform(-18, 33, 500), -99, 1, "data"),
        (RNG.normal(0, 100, 500), -200, 3, "data"),
        (RNG.uniform(-199, 500, 500), -200, 30, "data"),
        (RNG.uniform(0, 990, 500), 999, 3, "data"),
        (RNG.uniform(0, 2000, 500), 999, 30, "data"),
        (RNG.normal(0, 6000, 500), -9999, 1, "data"),
        (RNG.uniform(-10, 10, 500), -100, 4, "data"),
        (RNG.uniform(620, 810, 500), 999, 30, "data"),
        (RNG.uniform(1010, 1014, 500), 999, 1, "data"),
        (np.array([199, 299, 499] * 9), 999, 9, "data"),
        (np.array([0, 200] * 9), -200, 9, "data"),
        (np.array([0, 1] * 9), -1, 9, "data"),
        (np.ones(9), -1, 9, "data"),
        (np.zeros(50), 0, 5, "data"),
    ],
)
def test_sentinels_are_told_from_data(read, data, value, count, verdict):
    cells = [value] * count + data.round(1).tolist()
    frame, blanked = pd.DataFrame({"name": "row", "x": cells}), [np.nan] * count + cells[count:]
    if verdict == "doubt":
        with pytest.raises(ValueError, match=rf"'x' holds {value} {count} times.*--missing {value}.*--keep {value}"):
            read(frame)
    else:
        assert_array_equal(read(frame)["x"], blanked if verdict == "missing" else cells)
    assert_array_equal(read(frame, keep=value)["x"], cells)
    assert_array_equal(read(frame, missing={"X": value})["x"], np.where(np.equal(cells, value), np.nan, cells))


def test_a_sentinel_of_one_column_needs_less_evidence_in_another(read):
    frame = pd.DataFrame({"a": np.linspace(0, 8, 40), "b": np.linspace(5, 900, 40), "c": np.linspace(-400, 90, 40)})
    frame.iloc[[3, 20]] = -200
    assert read(frame).isna().sum().tolist() == [2, 2, 0]
    assert read(frame, keep="all").notna().all(axis=None)
    frame.loc[3, "b"] = 70
    with pytest.raises(ValueError, match="'b' holds -200 once"):
        read(frame)


@given(
    st.lists(st.sampled_from([-9999, -999, -200, -1, 99, 999, 1e20]) | st.floats(-1e4, 1e4), min_size=1, unique=True)
)
def test_a_number_that_does_not_recur_is_never_changed(values):
    assert frame_numbers(pd.DataFrame({"x": values}), {}, Report(), is_series=False)["x"].tolist() == values


def test_a_lone_number_that_looks_like_a_sentinel_is_pointed_out(file):
    report = read_table(file("x,y\n" + "".join(f"{n},{n}\n" for n in range(20)) + "-9999,5\n")).report
    assert "'x' holds -9999 once, far from its other values, and it was read as data" in report.warnings[0]


def test_the_same_columns_are_measurements(read):
    frame = pd.DataFrame(
        {
            "patient_id": [1001, None, 1010, 1013],
            "serial": np.arange(4) + 2**60,
            "code": ["007", "120", "033", "045"],
            "year": 2020,
            "month": [1, 2, 3, 4],
            "paid": [True, False, True, True],
            "site": ["north", "south", "north", "east"],
            "spare": np.nan,
            "weight": [61.5, 88.25, None, 79.5],
            "dose": ["2,5", "?", "3,25", "4"],
            "visits": ["2", "7", "?", "4"],
        }
    )
    expected = {"weight": [61.5, 88.25, np.nan, 79.5], "dose": [2.5, np.nan, 3.25, 4], "visits": [2, 7, np.nan, 4]}
    pd.testing.assert_frame_equal(read(frame), pd.DataFrame(expected), check_column_type=False)
    assert read(frame, columns=["Code", "paid"]).to_dict("list") == {"code": [7, 120, 33, 45], "paid": [1, 0, 1, 1]}


@pytest.mark.parametrize("conflicts", [0, 5, 6, 25])
def test_the_same_repeated_times_are_merged_or_refused(tmp_path, conflicts):
    frame = pd.DataFrame({"y": np.arange(100.0)}, pd.date_range("2020", periods=100, freq="h", name="time"))
    given = pd.concat([frame, frame.iloc[:conflicts] + 1, frame.iloc[-5:]])
    given.to_csv(tmp_path / "table.csv")
    for read in (lambda: load_series(tmp_path / "table.csv")[0]["y"], lambda: read_history(given, "y", [], {}).target):
        if conflicts > 5:
            with pytest.raises(ValueError, match=f"{conflicts} rows repeat the time of another"):
                read()
        else:
            assert_array_equal(read(), frame["y"] + 0.5 * (frame["y"] < conflicts))
