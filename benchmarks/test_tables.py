"""`read_series`, which checks every cell, beside `pandas.read_csv` told the file's format."""

import numpy as np
import pandas as pd
import pytest

import thesis_ext as tx

ROWS = 1_000_000


def pandas_told_the_format(path):
    return pd.read_csv(path, index_col=0, parse_dates=True, date_format="ISO8601")


@pytest.fixture(scope="module")
def frame():
    values = np.random.default_rng(0).normal(500, 100, (ROWS, 5)).round(2)
    return pd.DataFrame(values, pd.date_range("2020", periods=ROWS, freq="min", name="time"), list("abcde"))


@pytest.fixture(scope="module")
def path(frame, tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "minutes.csv"
    frame.to_csv(path)
    return path


READERS = {"thesis-ext": tx.read_series, "pandas.read_csv, told the format": pandas_told_the_format}


@pytest.mark.parametrize("contender", READERS)
def test_read(measure, contender, path, frame):
    def check(result):
        assert result.index.equals(frame.index)
        np.testing.assert_array_equal(result, frame)

    read = READERS[contender]
    measure(f"Tables: {ROWS:,} rows of a time and five numbers", contender, lambda: read(path), check, once=True)
