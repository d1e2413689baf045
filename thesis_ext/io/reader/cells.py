"""From a file to the named columns that its table holds, indexed by line."""

import csv
import io
import re
from pathlib import Path
from statistics import multimode

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from thesis_ext.io.atomic import StrPath
from thesis_ext.io.columns import find_column, fold, listing
from thesis_ext.io.options import TableOptions, missing_words, option, separator_of
from thesis_ext.io.reader import sources
from thesis_ext.io.reader.layout import ONE_COLUMN, Layout, extent, find_separator, is_comment, kind_of
from thesis_ext.io.reader.numbers import as_text
from thesis_ext.io.reader.rows import find_data
from thesis_ext.io.reader.split import split_cells, without_padding
from thesis_ext.io.report import Report

_SAMPLE_LINES, _SAMPLE_BYTES = 400, 4 << 20


def read_cells(path: StrPath, options: TableOptions, keep_empty_rows: bool) -> tuple[pd.DataFrame, Report, set[str]]:
    """Read the table in a file, without the titles, units, remarks and totals around it.

    With `keep_empty_rows`, a row of empty cells within a table of nothing but numbers is a row of missing values.
    The set holds the cells that a workbook stores as numbers with three decimals, for `read_numbers`.
    """
    path = Path(path).expanduser()
    report = Report(path.name)
    decimals: set[str] = set()
    if path.suffix.lower() in (".parquet", ".pq"):
        cells, report.header_line = sources.read_parquet(path), 1
    elif path.suffix.lower() in (".xlsx", ".xlsm"):
        text, report.sheet, decimals = sources.read_workbook(path, options.get("sheet"), options.get("decimal") or ".")
        cells = _find_table(text, ",", options, keep_empty_rows, report)
    else:
        text, report.encoding = sources.read_text(path, options.get("encoding"))
        cells = _find_table(text, separator_of(options), options, keep_empty_rows, report)
    for name, value in (options.get("where") or {}).items():
        keys = as_text(cells[name := find_column(cells.columns, name)])
        if not (wanted := [key for key in keys.unique() if fold(key) == fold(value)]):
            raise ValueError(f"no row has {value!r} in column {name!r}, which holds {listing(keys.unique())}")
        cells, report.left_out[name] = cells[keys.isin(wanted)], f"it selects the rows with {value!r}"
    if cells.empty:
        raise ValueError("it has no rows of data")
    report.rows = len(cells)
    return cells, report, decimals


def _sample(text: bytes, header_line: int) -> list[str]:
    """The first lines: several hundred that are not remarks, or fewer of a very wide table."""
    head = re.match(rb"(?:.*\n){0,%d}(?:(?:#.*\n)*+.*\n?){0,%d}" % (header_line, _SAMPLE_LINES), text[:_SAMPLE_BYTES])
    return list(io.StringIO(head[0].decode(errors="ignore") if head else "", newline="\n"))


def _find_table(
    text: bytes, separator: str | None, options: TableOptions, keep_empty: bool, report: Report
) -> pd.DataFrame:
    if not text or text.isspace():
        raise ValueError("it is empty")
    header = options.get("header")
    sample = _sample(text, header or 0)
    separator = separator or find_separator(sample)
    report.separator = separator.strip(ONE_COLUMN)
    if not separator.isascii():  # Arrow splits at one byte, so ASCII's record separator stands in.
        cells = _find_table(text.replace(separator.encode(), b"\x1e"), "\x1e", options, keep_empty, report)
        report.separator = separator
        return cells.apply(lambda column: column.str.replace("\x1e", separator))
    if separator == " " or re.search(rf'{re.escape(separator)} +"[\w.$+-]', "".join(sample)):
        sample = _sample(text := without_padding(text, separator), header or 0)
    layout, line, usual = _read_head(sample, separator, options, report)
    cells, widths = split_cells(text, line, separator, usual, layout)
    data, empty = find_data(cells, widths, layout, report)
    if not text.endswith(b"\n") and data[-1] and data.sum() > 2 and widths[-1] < widths[:-1][data[:-1]].min():
        report.warnings.append(f"line {cells.index[-1]} is cut short, so it was skipped")
        data[-1] = False
    if keep_empty and len(empty) and layout.is_all_numbers(usual):  # Arrow gives a blank line all its cells too.
        lengths = np.diff(np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")), prepend=-1) - 1
        data[empty] = (widths[empty] == usual) & (lengths[cells.index[empty] - 1] > 0)
    report.skipped("that are empty", cells.index[empty[~data[empty]]].tolist())
    return _named(cells if data.all() else cells[data], widths[data], layout.names or [""] * usual, report)


def _read_head(sample: list[str], separator: str, options: TableOptions, report: Report) -> tuple[Layout, int, int]:
    """The layout, the line on which the data begin, and their usual number of cells."""
    header = options.get("header")
    reader, rows, lines = csv.reader(sample, delimiter=separator), [], [1]
    for row in reader:
        sources.check_limit(len(row), sources.MAX_COLUMNS, "columns")
        rows.append(row)
        lines.append(reader.line_num + 1)
    if header and header not in lines[:-1]:
        raise ValueError(f"header={header} (--header), but no row begins on that line")
    layout = Layout(rows, lines.index(header) if header else None, header == 0, missing_words(options.get("missing")))
    if not (widths := [len(row) for row in rows[layout.start :] if extent(row)]):
        raise ValueError("it has no rows of data")
    report.header_line = 0 if layout.header is None else lines[layout.header]
    if layout.header is not None and layout.rival is not None:
        word = "".join(layout.words(layout.with_missing(rows[layout.header]))[:1])[:60]
        raise ValueError(
            f"line {report.header_line} could be the header, or data under the header on line {lines[layout.rival]}; "
            f"pass {option('header', report.header_line)} or, if it is data, {option('header', lines[layout.rival])} "
            f"and each word that means 'no value', as with {option('missing', word)}"
        )
    above = [n for n in range(layout.start) if n != layout.header and extent(rows[n])]
    has_data = any(kind_of(rows[n][0]) is layout.kinds.get(0) and layout.is_data(rows[n]) for n in above)
    report.skipped("above the data", [lines[n] for n in above], has_data)
    return layout, lines[layout.start], max(multimode(widths))


def _named(cells: pd.DataFrame, widths: NDArray[np.int32], names: list[str], report: Report) -> pd.DataFrame:
    """The columns by name, after checking that the rows fit them. Empty, nameless ones at the end are dropped."""
    width, named = len(names), extent(names)
    filled = [n for n in range(named, cells.shape[1]) if (cells[n].str.strip() != "").any()]
    misfits = widths != width if report.separator == " " else widths > cells.shape[1]
    for n in (n for n in filled if n >= width):
        misfits |= (cells[n].str.strip() != "").to_numpy(bool)
    for row in np.flatnonzero(misfits).tolist():
        raise ValueError(
            f"line {cells.index[row]} has {widths[row]} cells, but the table has {width} "
            "columns; quote cells that hold the separator, or name the separator= (--separator) or header= (--header)"
        )
    if short := np.count_nonzero(widths < width):
        report.notes.append(f"rows with fewer cells than columns were filled with missing ones at the end: {short:,}")
    columns, taken = {}, set(names)
    for n in [*range(named), *filled] if named else range(width):
        given = names[n].lstrip("# ") if n == 0 and is_comment(names[:1]) else names[n]
        name = given or ("Unnamed: 0" if named and not n else f"column {n + 1}")
        while name in columns or (name != given and name in taken):
            name = f"{name} (column {n + 1})"
        if given and name != given:
            report.notes.append(f"the name {given!r} is repeated, so one column is called {name!r}")
        columns[name] = cells[n].array
    return pd.DataFrame(columns, cells.index, copy=False)
