"""Telling a table's rows of data from the empty rows, remarks, repeated headers and footers among them."""

import re

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from thesis_ext.io.reader.layout import Kind, Layout, has_values, is_comment, kind_of
from thesis_ext.io.reader.numbers import NumberColumn, is_missing
from thesis_ext.io.report import Report

_FOOTER_ROWS = 50
_ROUNDING = 5e-3  # Totals are often taken before the cells are rounded.
_SUMMARY = re.compile(r"(?i)\s*(?:grand |sub)?(?:totals?|sum|summe|gesamt|average|mean)(?: \(.*\))?:?\s*")
_CREDIT = re.compile(r"(?i)(?:sources?|quellen?|notes?): ")


def find_data(
    cells: pd.DataFrame, widths: NDArray[np.int32], layout: Layout, report: Report
) -> tuple[NDArray[np.bool_], NDArray[np.intp]]:
    """Which rows are data, and the places of the empty rows among those. Other rows are entered in the report."""
    first = cells[0].str.strip(" \t\xa0\ufeff")
    empty, headers = (_rows_like(cells, first, row) for row in ([""] * cells.shape[1], layout.names))
    empty = empty[widths[empty] <= cells.shape[1]]
    hashed = np.flatnonzero(first.str.startswith("#").to_numpy(bool))
    hashed = hashed[(widths[hashed] == 1) | first.iloc[hashed].str.contains(r"^#(?:[\s#]|$)").to_numpy(bool)]
    remarks = [
        n
        for n, row in zip(hashed, cells.iloc[hashed].to_numpy().tolist(), strict=True)
        if (is_comment(row) or (widths[n] == 1 and not is_missing(row[0])))
        and (0 in layout.kinds or not layout.is_data(row))
    ]
    data = np.ones(len(cells), bool)
    data[empty] = data[headers] = data[remarks] = False
    footer = _footer(cells, widths, data, empty, layout)
    data[footer] = False
    report.skipped("of remarks", cells.index[remarks].tolist())
    report.skipped("that repeat the header", cells.index[headers].tolist())
    report.skipped("below the data", cells.index[footer].tolist(), any(has_values(list(cells.iloc[n])) for n in footer))
    return data, empty[empty < np.flatnonzero(data).max(initial=0)]


def _rows_like(cells: pd.DataFrame, first: pd.Series, row: list[str]) -> NDArray[np.intp]:
    places = np.flatnonzero((first == row[0]).to_numpy(bool) if row else [])
    for column in range(1, len(row) if len(places) else 0):
        places = places[(cells[column].iloc[places].str.strip() == row[column]).to_numpy(bool)]
    return places


def _footer(
    cells: pd.DataFrame, widths: NDArray[np.int32], data: NDArray[np.bool_], empty: NDArray[np.intp], layout: Layout
) -> list[int]:
    """The last rows that cannot be data: prose, a word where a number or a time must stand, or the columns' totals."""
    places = np.flatnonzero(data)[-_FOOTER_ROWS:]
    last = cells.iloc[places, :256].to_numpy().tolist()
    rows = dict(zip(places.tolist(), map(layout.with_missing, last), strict=True))
    last_valued = max((n for n, row in rows.items() if has_values(row)), default=-1)
    footer: list[int] = []
    for n, row in reversed(rows.items()):
        label, is_apart = row[0].strip(), bool(np.any((last_valued < empty) & (empty < n)))
        is_one_cell, is_phrase = widths[n] == 1 < cells.shape[1], " " in label or not re.search(r"\w", label)
        if has_values(row[1:]):
            is_prose = layout.kinds.get(0) is Kind.TIME and not re.search(r"\d", label)
        elif 0 in layout.kinds:
            is_line = not any(row[1:]) or widths[n] != cells.shape[1]
            is_prose = layout.kinds[0] is Kind.TIME or is_apart or (is_line and is_phrase)
        else:  # The first cell may be any text, so only the row's place or form, or a heading, can tell.
            is_prose = not any(row[1:]) and (is_apart or bool(_CREDIT.match(label)) or (is_one_cell and is_phrase))
        is_summary = any(map(_SUMMARY.fullmatch, layout.values(row)))
        is_summary = is_summary or (
            bool(_SUMMARY.fullmatch(label)) and _sums_up(cells[data].loc[: cells.index[n]], layout)
        )
        if not (is_summary or (is_prose and kind_of(label) is Kind.TEXT)):
            break
        footer.insert(0, n)
    return footer


def _sums_up(cells: pd.DataFrame, layout: Layout) -> bool:
    """Whether no other row has the last one's label, and it holds a column's sum, or else nothing but their means."""
    plain = ~cells[0].isin([label for label in cells[0].unique() if _SUMMARY.fullmatch(label)]).to_numpy(bool)
    is_sum, is_mean = [], []
    for column in (NumberColumn(cells[n]) for n, kind in layout.kinds.items() if kind is Kind.NUMBER):
        readings = [(values[-1], values[plain & ~np.isnan(values)]) for values in map(column.values, column.marks)]
        if readings := [(last, above) for last, above in readings if np.isfinite(last) and np.count_nonzero(above) > 1]:
            is_sum.append(any(np.isclose(last, above.sum(), _ROUNDING) for last, above in readings))
            is_mean.append(any(np.isclose(last, above.mean(), _ROUNDING) for last, above in readings))
    label = cells[0].iloc[-1]
    is_total = any(is_sum) and not re.match(r"(?i)\s*(?:average|mean)", label)  # An average is a sum only by chance.
    return (cells[0] == label).sum() == 1 and (is_total or all(is_mean or [False]))
