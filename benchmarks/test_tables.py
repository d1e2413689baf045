"""The table reader, which checks every cell, beside `pandas.read_csv` told the file's format."""

import numpy as np
import pandas as pd
import pytest

import thesis_ext as tx
from thesis_ext.io.table import read_table

ROWS = 1_000_000
# What `to_csv` writes, and what `read_csv` is told.
FORMATS = {
    "a time and five numbers": ({}, {"date_format": "ISO8601"}),
    "the same with decimal commas and dd.mm.yyyy": 2 * ({"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y %H:%M"},),
}
OURS, PANDAS = "thesis-ext", "pandas.read_csv, told the format"


@pytest.fixture(scope="module")
def frame():
    values = np.random.default_rng(0).normal(500, 100, (ROWS, 5)).round(2)
    return pd.DataFrame(values, pd.date_range("2020", periods=ROWS, freq="min", name="time"), list("abcde"))


@pytest.fixture(scope="module", params=FORMATS)
def export(request, frame, tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "minutes.csv"
    written, told = FORMATS[request.param]
    frame.to_csv(path, **written)
    return request.param, path, told


@pytest.mark.parametrize("contender", [OURS, PANDAS])
def test_series(measure, contender, export, frame):
    def check(result):
        assert result.index.equals(frame.index)
        np.testing.assert_array_equal(result, frame)

    def read():
        return tx.read_series(path) if contender == OURS else pd.read_csv(path, index_col=0, parse_dates=True, **told)

    name, path, told = export
    measure(f"Tables: {ROWS:,} rows of {name}", contender, read, check)


@pytest.mark.parametrize("contender", [OURS, PANDAS])
def test_table_of_short_cells(measure, contender, tmp_path):
    def read():
        return read_table(path).frame if contender == OURS else pd.read_csv(path)

    values, path = np.random.default_rng(0).integers(10, 99, (ROWS, 8)), tmp_path / "counts.csv"
    pd.DataFrame(values, columns=list("abcdefgh")).to_csv(path, index=False)
    case = f"Tables: {ROWS:,} rows of eight two-digit numbers"
    measure(case, contender, read, lambda result: np.testing.assert_array_equal(result, values))
