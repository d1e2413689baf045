"""From a file to the named columns of text that its table holds."""

import csv
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thesis_ext.io.atomic import StrPath
from thesis_ext.io.columns import find_column, fold, listing
from thesis_ext.io.options import TableOptions
from thesis_ext.io.reader.layout import (
    ONE_COLUMN,
    Kind,
    Layout,
    find_layout,
    find_separator,
    is_comment,
    kind_of,
    split_rows,
)
from thesis_ext.io.reader.numbers import Texts, is_missing
from thesis_ext.io.reader.text_file import read_text
from thesis_ext.io.report import Report

_SAMPLE_LINES = 400
_FOOTER_ROWS = 50
_SUMMARY = re.compile(r"(?:grand |sub)?(?:totals?|sum|summe|gesamt|average|mean)(?: \(.*\))?:?", re.IGNORECASE)


@dataclass
class Cells:
    """A table as text: each column's cells by name, and the file's line number for each row."""

    columns: dict[str, Texts]
    lines: NDArray[np.int64]
    report: Report

    def select(self, rows: NDArray[np.bool_]) -> None:
        """Keep only these rows."""
        self.columns = {name: cells[rows] for name, cells in self.columns.items()}
        self.lines = self.lines[rows]

    def locate(self, name: str, row: int | np.integer) -> str:
        """Where a cell is and what it holds, to begin an error message."""
        return f"line {self.lines[row]}, column {name!r}: {self.columns[name][row][:60]!r}"


class _Rows:
    """Rows of any widths, kept as one run of cells: a million lists would keep the garbage collector busy."""

    def __init__(self, reader: Any) -> None:
        cells: list[str] = []
        ends, lines = array("q", [0]), array("q", [0])
        try:
            for row in reader:
                cells += row
                ends.append(len(cells))
                lines.append(reader.line_num)
        except csv.Error as error:
            raise ValueError(f"line {lines[-1] + 1} cannot be split, perhaps for an unclosed quote: {error}") from None
        cells.append("")
        self._cells = np.array(cells, dtype=object)
        self._starts, self.widths = np.array(ends[:-1]), np.diff(ends)
        self.lines, self.spans = np.array(lines[:-1]) + 1, np.diff(lines)

    def __getitem__(self, row: int | np.integer) -> list[str]:
        return list(self._cells[self._starts[row] :][: self.widths[row]])

    def column(self, column: int, rows: NDArray[np.intp]) -> Texts:
        """A column's cells, empty where a row is too short."""
        return self._cells[np.where(self.widths[rows] > column, self._starts[rows] + column, -1)]


def read_cells(path: StrPath, options: TableOptions, keep_empty_rows: bool) -> Cells:
    """Read the table in a file, without the titles, units, remarks and totals around it.

    With `keep_empty_rows`, a row of empty cells within a table of nothing but numbers is a row of missing values.
    """
    text, encoding = read_text(Path(path).expanduser(), options.get("encoding"))
    if not text or text.isspace():
        raise ValueError("it is empty")
    sample = _sample(text, options.get("header") or 0)
    separator = _given_separator(options.get("separator")) or find_separator(sample)
    padded = any(re.search(rf'{re.escape(separator)} +"[\w.$+-]', line) for line in sample)
    rows = _Rows(split_rows(_lines(text), separator, padded))
    header_line = options.get("header")
    if header_line and header_line not in rows.lines:
        raise ValueError(f"header={header_line} (--header), but no row begins on that line")
    first = [rows[row] for row in range(min(len(sample), len(rows.lines)))]
    layout = find_layout(first, int(np.argmax(rows.lines == header_line)) if header_line else None, header_line == 0)
    header_line = 0 if layout.header is None else int(rows.lines[layout.header])
    report = Report(Path(path).name, encoding, "" if separator == ONE_COLUMN else separator, header_line)
    _check_quotes(rows, layout, separator)
    body = _body(rows, layout, report, keep_empty_rows)
    if not text.endswith(("\n", "\r")) and _is_cut_short(rows, body):
        report.warnings.append(f"line {rows.lines[-1]} is cut short, so it was skipped")
        body = body[:-1]
    cells = Cells(_columns(rows, body, layout, report), rows.lines[body], report)
    for name, value in (options.get("where") or {}).items():
        _keep_matching(cells, find_column(cells.columns, name), value)
    report.rows = len(cells.lines)
    return cells


def _lines(text: str) -> Iterator[str]:
    return (match[0] for match in re.finditer(r"[^\r\n]*(?:\r?\r?\n|\r)|[^\r\n]+", text))


def _sample(text: str, header_line: int) -> list[str]:
    """The first lines: several hundred, or fewer of a very wide table."""
    sample, size = [], 0
    for line in islice(_lines(text), header_line + 10 * _SAMPLE_LINES):
        sample.append(line)
        size += 0 if line.startswith("#") else max(len(line), 250)
        if size > 250 * _SAMPLE_LINES and len(sample) > header_line + 30:
            break
    return sample


def _given_separator(separator: str | None) -> str | None:
    separator = {"tab": "\t", "\\t": "\t", "space": " "}.get((separator or "").lower(), separator)
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise ValueError(f"separator (--separator) must be one character, 'tab' or 'space', not {separator!r}")
    return separator


def _check_quotes(rows: _Rows, layout: Layout, separator: str) -> None:
    """Refuse a quote that swallows rows of data, which is not a line break within a cell."""
    for row in np.flatnonzero(rows.spans > 1):
        inner = (line.split(separator) for cell in rows[row] for line in cell.splitlines()[1:])
        width = max(layout.kinds, default=0) + 1
        if any(len(cells) >= width and layout.is_data(cells) for cells in inner) or (
            row == len(rows.spans) - 1 and rows[row][-1].endswith("\n")
        ):
            raise ValueError(f"line {rows.lines[row]} opens a quote that is not closed")


def _body(rows: _Rows, layout: Layout, report: Report, keep_empty_rows: bool) -> NDArray[np.intp]:
    """The rows of data."""
    body = np.arange(layout.start, len(rows.lines))
    empty, remarks, headers = _interruptions(rows, body, layout)
    body = np.setdiff1d(body, empty + remarks + headers, assume_unique=True)
    footer = _footer(rows, body, layout)
    body = body[: len(body) - len(footer)]
    if not len(body):
        raise ValueError("it has no rows of data")
    empty = [row for row in empty if row < body[-1]]
    width = rows.widths[body[0]]
    if keep_empty_rows and list(layout.kinds.values()) == [Kind.NUMBER] * width:
        body = np.union1d(body, np.array([row for row in empty if rows.widths[row] == width], dtype=np.intp))
        empty = [row for row in empty if rows.widths[row] != width]
    above = [row for row in range(layout.start) if row != layout.header and any(rows[row])]
    if above:
        has_data = any(kind_of(rows[row][0]) is layout.kinds.get(0) and layout.is_data(rows[row]) for row in above)
        messages = report.warnings if has_data else report.notes
        messages.append(f"skipped lines above the data: {listing(rows.lines[above].tolist())}")
    skipped = {"that are empty": empty, "of remarks": remarks, "that repeat the header": headers}
    report.notes += [f"skipped lines {what}: {listing(rows.lines[n].tolist())}" for what, n in skipped.items() if n]
    if footer:
        has_values = any(kind_of(cell) is Kind.NUMBER for row in footer for cell in rows[row])
        messages = report.warnings if has_values else report.notes
        messages.append(f"skipped lines below the data: {listing(rows.lines[footer].tolist())}")
    return body


def _interruptions(rows: _Rows, body: NDArray[np.intp], layout: Layout) -> tuple[list[int], list[int], list[int]]:
    """The rows that are empty, that are remarks, and that repeat the header."""
    header = [] if layout.header is None else [cell.strip() for cell in rows[layout.header]]
    empty, remarks, headers = [], [], []
    for row, cell in enumerate(rows.column(0, body).tolist(), layout.start):
        cell = cell.lstrip("\ufeff").strip()
        if not cell and not any(other.strip() for other in rows[row]):
            empty.append(row)
        elif header and cell == header[0] and [other.strip() for other in rows[row][1:]] == header[1:]:
            headers.append(row)
        elif cell[:1] == "#" and not is_missing(cell) and (is_comment(rows[row]) or len(rows[row]) == 1):
            remarks += [row] if 0 in layout.kinds or not layout.is_data(rows[row]) else []
    return empty, remarks, headers


def _is_cut_short(rows: _Rows, body: NDArray[np.intp]) -> bool:
    """Whether the file's last line is a row of data with fewer cells than any other."""
    return len(body) > 2 and body[-1] == len(rows.lines) - 1 and rows.widths[body[-1]] < rows.widths[body[:-1]].min()


def _footer(rows: _Rows, body: NDArray[np.intp], layout: Layout) -> list[int]:
    """The last rows, if they are totals or prose."""
    footer: list[int] = []
    width = float(np.median(rows.widths[body])) if len(body) else 0
    for row in body[::-1][:_FOOTER_ROWS].tolist():
        first, *others = (cell.strip() for cell in rows[row])
        apart = row > 0 and not any(rows[row - 1])
        prose = not any(kind_of(cell) in (Kind.NUMBER, Kind.TIME) for cell in others)
        if layout.kinds.get(0) is Kind.TIME:
            is_footer = kind_of(first) is Kind.TEXT and (prose or not re.match(r"\d", first))
        elif 0 in layout.kinds:
            is_footer = kind_of(first) is Kind.TEXT and prose and (width > 1 or apart or " " in first)
        else:
            is_footer = prose and not any(others) and (apart or len(others) + 1 < width or ": " in first)
        labels = [cell for column, cell in enumerate(rows[row]) if column == 0 or column in layout.kinds]
        if not is_footer and not any(_SUMMARY.fullmatch(label.strip()) for label in labels):
            break
        footer.insert(0, row)
    return footer


def _columns(rows: _Rows, body: NDArray[np.intp], layout: Layout, report: Report) -> dict[str, Texts]:
    """The columns by name, after checking that the rows fit them."""
    widths = rows.widths[body]
    names = [] if layout.header is None else [" ".join(name.split()) for name in rows[layout.header]]
    if names and is_comment(names[:1]):
        names[0] = names[0].lstrip("# ")
    width = len(names) or int(np.bincount(widths).argmax())
    for row in body[(widths != width) if report.separator == " " else (widths > width)]:
        if rows.widths[row] < width or any(cell.strip() for cell in rows[row][width:]):
            raise ValueError(
                f"line {rows.lines[row]} has {rows.widths[row]} cells, but the table has {width} columns; quote cells "
                "that hold the separator, or name the separator= (--separator) or the header= line (--header)"
            )
    if short := int(np.sum(widths < width)):
        report.notes.append(f"rows with fewer cells than columns were filled with missing ones at the end: {short:,}")
    columns: dict[str, Texts] = {}
    taken = set(names)
    for column, given in enumerate(names or [""] * width):
        cells = rows.column(column, body)
        if not given and names and not any(names[column:]) and not any(cell.strip() for cell in cells):
            continue
        name = given or ("Unnamed: 0" if names and not column else f"column {column + 1}")
        while name in columns or (name != given and name in taken):
            name = f"{name} (column {column + 1})"
        if given and name != given:
            report.notes.append(f"the name {given!r} is repeated, so one column is called {name!r}")
        columns[name] = cells
    return columns


def _keep_matching(cells: Cells, name: str, value: object) -> None:
    distinct = dict.fromkeys(cells.columns[name])
    wanted = {cell for cell in distinct if fold(cell) == fold(value)}
    if not wanted:
        raise ValueError(f"no row has {value!r} in column {name!r}, which holds {listing(distinct)}")
    cells.select(np.array([cell in wanted for cell in cells.columns[name]]))
    cells.report.left_out[name] = f"it selects the rows with {value!r}"
