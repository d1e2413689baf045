"""Workbooks and Parquet files."""

import datetime as dt

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet

import thesis_ext as tx
from thesis_ext.io.reader import sources
from thesis_ext.io.table import read_table

DAYS = [dt.date(2024, 1, day) for day in (1, 2, 3)]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("decimal", [None, ".", ","])
def test_a_sheet_s_table_is_found_and_its_numbers_are_never_in_doubt(tmp_path, decimal):
    rows = [[None, day, x, y] for day, x, y in zip(DAYS, [1.234, 987, 2.505], [0.1 + 0.7, "n/a", 1e-7], strict=True)]
    rows = [["Sales, by day"], [], [None, "day", "x", "y"], *rows, [], ["Source: ACME"]]
    frame = tx.read_series(workbook(tmp_path / "a.XLSX", Notes=[["Read me"]], Sales=rows), decimal=decimal)
    assert frame.index.date.tolist() == DAYS
    np.testing.assert_array_equal(frame, [[1.234, 0.1 + 0.7], [987, np.nan], [2.505, 1e-7]])


def test_one_of_several_sheets_must_be_named(tmp_path):
    path = workbook(tmp_path / "a.xlsx", North=[["x", "y"], [1, 2]], South=[["x", "y"], [3, 4], [5, "ERR"], [6, 7]])
    with pytest.raises(ValueError, match=r"'North', 'South'.*--sheet North"):
        read_table(path)
    assert read_table(path, sheet="north").frame.to_numpy().tolist() == [[1, 2]]
    with pytest.raises(ValueError, match="line 3, column 'y'"):
        read_table(path, sheet="South")
    with pytest.raises(ValueError, match="no sheet 'East'"):
        read_table(path, sheet="East")


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2021-03-27", periods=40, freq="h", tz="Europe/Berlin"),
        pd.date_range("2021-03-27", periods=40, name="day"),
        pd.period_range("2021", periods=40, freq="Q"),
    ],
)
def test_parquet_keeps_its_times_and_numbers(tmp_path, index):
    frame = pd.DataFrame({"x": np.random.default_rng(0).normal(size=40), "n": range(40), "site": "north"}, index)
    frame.to_parquet(tmp_path / "a.parquet")
    read = tx.read_series(tmp_path / "a.parquet")
    times = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
    assert (read.index.tolist(), str(read.index.tz)) == (times.tolist(), str(times.tz))
    np.testing.assert_array_equal(read, frame[["x", "n"]])


def test_parquet_from_polars_passes_other_columns_through(tmp_path):
    columns = {"day": DAYS, "serial": [2**60 + 1, None, 2**60 + 3], "x": [1.5, None, 3], "tags": [[1], [], [2, 3]]}
    pl.DataFrame(columns).write_parquet(tmp_path / "a.parquet")
    table = read_table(tmp_path / "a.parquet")
    assert table.numeric == ["x"] and table.frame["serial"][0] == 2**60 + 1
    assert tx.read_series(tmp_path / "a.parquet").index.date.tolist() == DAYS


@pytest.mark.parametrize(("name", "limit"), [("a.xlsx", "MAX_BYTES"), ("a.parquet", "MAX_CELLS")])
def test_damaged_and_huge_files_are_refused(tmp_path, monkeypatch, name, limit):
    frame, path = pd.DataFrame({"x": range(9), "y": 1.5}), tmp_path / name
    frame.to_excel(path) if name.endswith("xlsx") else frame.to_parquet(path)
    monkeypatch.setattr(sources, limit, 10)
    with pytest.raises(ValueError, match="past the limit of 10"):
        read_table(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="damaged"):
        read_table(path)


def test_a_sheet_of_one_column_of_numbers_is_a_table(tmp_path):
    data = [["y"], [1], [2.5], [3]]
    assert read_table(workbook(tmp_path / "a.xlsx", Data=data)).frame["y"].tolist() == [1, 2.5, 3]
    with pytest.raises(ValueError, match="the sheets 'Data', 'About'"):
        read_table(workbook(tmp_path / "b.xlsx", Data=data, About=[["key", "value"], ["version", 2]]))


def test_parquet_column_names_of_several_levels_are_joined(tmp_path):
    names = pd.MultiIndex.from_tuples([("price", "min"), ("price", "max"), ("sold", "")])
    pd.DataFrame([[1, 2, 3], [4, 6, 5], [7, 9, 8]], pd.DatetimeIndex(DAYS), names).to_parquet(tmp_path / "a.parquet")
    read = tx.read_series(tmp_path / "a.parquet")
    assert read.to_dict("list") == {"price min": [1, 4, 7], "price max": [2, 6, 9], "sold": [3, 5, 8]}


def test_parquet_with_a_damaged_page_or_schema_is_refused_by_name(tmp_path):
    path = tmp_path / "a.parquet"
    with pytest.raises(FileNotFoundError):
        read_table(path)
    table = pa.Table.from_pandas(pd.DataFrame({"x": [1.5, 2.5]}))
    parquet.write_table(table, path)
    path.write_bytes(b"PAR1" + b"\xff" * 8 + path.read_bytes()[12:])
    with pytest.raises(ValueError, match=r"a\.parquet.*damaged"):
        read_table(path)
    schema = table.schema.metadata[b"pandas"].replace(b"pandas_type", b"pandas_typo")
    parquet.write_table(table.replace_schema_metadata({"pandas": schema}), path)
    with pytest.raises(ValueError, match=r"a\.parquet.*damaged"):
        read_table(path)


@pytest.mark.parametrize("index", [[1990, 1991, 1993, 1997], range(1990, 1994), [2, 0, 3, 1], range(4), [1, 2, 3, 4]])
def test_an_unnamed_parquet_index_is_kept_unless_it_counts_the_rows(tmp_path, index):
    pd.DataFrame({"y": [1.5, 2, 4, 3]}, index).to_parquet(tmp_path / "a.parquet")
    table = read_table(tmp_path / "a.parquet")
    kept = {} if index[0] in (0, 1) else {"Unnamed: 0": list(index)}
    assert (table.frame.to_dict("list"), table.numeric) == ({**kept, "y": [1.5, 2, 4, 3]}, ["y"])


def test_infinities_in_parquet_are_missing_as_in_text(tmp_path):
    pd.DataFrame({"day": DAYS, "x": [np.inf, 2.5, -np.inf]}).to_parquet(tmp_path / "a.parquet")
    table = read_table(tmp_path / "a.parquet")
    np.testing.assert_array_equal(table.frame["x"], [np.nan, 2.5, np.nan])
    assert table.report.missing == {"x": 2}
    with pytest.warns(UserWarning, match="infinite values were read as missing in 'x'"):
        np.testing.assert_array_equal(tx.read_series(tmp_path / "a.parquet")["x"], table.frame["x"])


def test_a_sheet_s_decimals_keep_their_digits_as_names_and_labels(tmp_path):
    rows = [["size", 0.125, "0.1250"], [1.125, 1.234, 1], [1.125, 987, 2], [2.5, 3, 4]]
    table = read_table(workbook(tmp_path / "a.xlsx", Data=rows), header=1, where={"size": "1.125"})
    assert table.frame.to_dict("list") == {"size": ["1.125"] * 2, "0.125": [1.234, 987], "0.1250": [1, 2]}


def test_a_formula_without_a_saved_result_is_missing(tmp_path):
    table = read_table(workbook(tmp_path / "a.xlsx", Data=[["x", "y"], [1, 2], [3, "=A3+1"], [5, 6]]))
    assert table.report.missing == {"y": 1}
