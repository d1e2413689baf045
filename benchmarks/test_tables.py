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


@pytest.mark.benchmark(group="a million rows of a time and five numbers")
@pytest.mark.parametrize("read", [tx.read_series, pandas_told_the_format])
def test_read(benchmark, read, path, frame):
    result = benchmark.pedantic(read, (path,), rounds=2)
    assert result.index.equals(frame.index)
    np.testing.assert_array_equal(result, frame)
