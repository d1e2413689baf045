"""The package's one table reader."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Unpack

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from thesis_ext.io.atomic import StrPath
from thesis_ext.io.cells import Cells, read_cells
from thesis_ext.io.columns import find_column, listing, words_of
from thesis_ext.io.layout import Kind, kind_of
from thesis_ext.io.missing_codes import find_missing_codes
from thesis_ext.io.numbers import NumberColumn
from thesis_ext.io.options import TableOptions, as_list, check_options, option
from thesis_ext.io.report import Report
from thesis_ext.io.time_columns import numeric_time_columns

_IDENTIFIER = re.compile(r"(?:.* )?(?:id|uuid|zip|zip ?code|post(?:al)? ?code|phone|sku|fips)|id .*")
_COUNTER = re.compile(r"|no|nr|num|number|index|idx|row|row (?:no|number)|record|instant|(?:.* )no")


@dataclass
class Table:
    """A file's rows and columns, in the file's order.

    `frame` holds the columns named in `numeric` as float64, with NaN for a missing value, and every other column
    (text, identifiers, times) as the file's own text. Without a header the columns are "column 1", "column 2", ...
    """

    frame: pd.DataFrame
    numeric: list[str]
    has_header: bool
    report: Report


def read_table(path: StrPath, **options: Unpack[TableOptions]) -> Table:
    """Read a delimited text file, which may be compressed; docs/reading-tables.md gives the rules and options.

    Raises ValueError, naming the line and the option that settles it, if the file is ambiguous or damaged.
    """
    check_options(options, TableOptions)
    with naming_file(path):
        cells = read_cells(path, options, keep_empty_rows=True)
        cells.report.left_out |= dict.fromkeys(numeric_time_columns(cells), "times")
        numbers = read_numbers(cells, options, padded_are_labels=True)
    frame = pd.DataFrame({name: numbers.get(name, text) for name, text in cells.columns.items()})
    return Table(frame, list(numbers), cells.report.header_line > 0, cells.report)


@contextmanager
def naming_file(path: StrPath) -> Iterator[None]:
    """Put the file's name before the message of any ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def read_numbers(cells: Cells, options: TableOptions, padded_are_labels: bool) -> dict[str, NDArray[np.float64]]:
    """Read the columns of measurements, and enter in the report why each other one is left out."""
    report = cells.report
    missing = as_list(options.get("missing"))
    columns = _measurements(cells, options, padded_are_labels)
    marks = _decimal_marks(cells, columns, options.get("decimal"))
    numbers = {name: column.values(marks[name]) for name, column in columns.items()}
    given = [float(word) for word in missing if re.fullmatch(r"[-+]?\d+\.?\d*(?:e[-+]?\d+)?", word)]
    for values in numbers.values():
        values[np.isin(values, given)] = np.nan
    report.missing_codes = find_missing_codes(numbers, [float(value) for value in as_list(options.get("keep"))])
    for name, codes in report.missing_codes.items():
        numbers[name][np.isin(numbers[name], codes)] = np.nan
    report.missing = {name: count for name, values in numbers.items() if (count := int(np.isnan(values).sum()))}
    report.columns = list(numbers)
    report.notes += [f"{name!r} is in {column.units[0]}" for name, column in columns.items() if column.units]
    return numbers


def _measurements(cells: Cells, options: TableOptions, padded_are_labels: bool) -> dict[str, NumberColumn]:
    left_out = cells.report.left_out
    forced = [find_column(cells.columns, name) for name in as_list(options.get("numeric"))]
    left_out |= {find_column(cells.columns, name): "ignored on request" for name in as_list(options.get("ignore"))}
    words = {word.strip().casefold() for word in as_list(options.get("missing"))}
    columns = {}
    for name, text in cells.columns.items():
        if name in left_out and name not in forced:
            continue
        column = NumberColumn(text, words)
        reason = None if name in forced else _why_not_numbers(cells, name, column, padded_are_labels)
        if reason:
            left_out[name] = reason
            continue
        if column.is_text.any():
            row = column.is_text.argmax()
            raise ValueError(
                f"{cells.locate(name, row)} is not a number; if it means 'no value', pass "
                f"{option('missing', text[row].strip()[:60])}, or leave the column out with {option('ignore', name)}"
            )
        left_out.pop(name, None)
        columns[name] = column
    return columns


def _why_not_numbers(cells: Cells, name: str, column: NumberColumn, padded_are_labels: bool) -> str | None:
    """Why a column holds no measurements. One that is numbers but for a few stray cells does hold them."""
    numbers, text = column.cells[column.is_number], column.cells[column.is_text]
    if not len(numbers):
        return "empty" if not len(text) else "times" if kind_of(text[0]) is Kind.TIME else "text"
    if _is_identifier(name, column) or (padded_are_labels and any(s.zero_padded for s in column.spellings)):
        return "identifiers"
    if len(column.units) > 1:
        return f"mixed units: {listing(column.units)}"
    strays = len(set(text))
    if len(numbers) >= 19 * len(text) or strays < min(4, len(set(numbers))):
        return None
    return f"text such as {text[0][:30]!r} on line {cells.lines[column.is_text.argmax()]}"


def _is_identifier(name: str, column: NumberColumn) -> bool:
    """Whether whole numbers are labels: by their name, by being too long for a float, or by counting the rows."""
    words = words_of(name)
    if column.has_marks or column.units:
        return False
    if _IDENTIFIER.fullmatch(words) or all(re.fullmatch(r"\d{16,}", cell) for cell in column.cells[column.is_number]):
        return True
    if not _COUNTER.fullmatch(words) and words != "unnamed 0":
        return False
    values = column.values(".")
    if words == "unnamed 0":  # The index of a pandas frame, in any order.
        return len(np.unique(values)) == len(values)
    steps = np.diff(values)
    if words in ("index", "number"):  # These may also name a price index or a count that only grows.
        return bool(np.all(steps == 1))
    return bool(np.all(steps > 0) or np.all(steps < 0))


def _decimal_marks(cells: Cells, columns: dict[str, NumberColumn], given: str | None) -> dict[str, str]:
    """Each column's decimal mark. Where its own cells allow both, as 1,234 does, the other columns decide."""
    for name, column in columns.items():
        if given not in column.marks if given else not column.marks:
            mark = given or min(".,", key=lambda mark: column.unreadable(mark).sum())
            reason = "decimal (--decimal) says" if given else "in the column's other cells"
            where = cells.locate(name, column.unreadable(mark).argmax())
            raise ValueError(f"{where} is not a number if the decimal mark is {mark!r}, as {reason}")
    marks = {name: given or min(column.marks) for name, column in columns.items() if given or len(column.marks) == 1}
    evidence = set(marks.values())
    for name, column in columns.items():
        if name not in marks and column.has_marks:
            marks[name] = min(evidence) if len(evidence) == 1 else _likely_mark(cells, name, column)
    if "," in marks.values():
        cells.report.notes.append("the decimal mark is a comma")
    return dict.fromkeys(columns, ".") | marks


def _likely_mark(cells: Cells, name: str, column: NumberColumn) -> str:
    """The decimal mark of a column in which each mark has three digits after it, with no help from other columns."""
    marked = column.marked()
    row = int(marked.argmax())
    seen, other = ".," if "." in column.cells[row] else ",."
    separator = cells.report.separator
    if seen == "." and separator == ",":
        return "."
    # 987 beside 1,234 makes the mark a thousands mark, unless few enough have one that they may be 1,234 by chance.
    bare = np.abs(column.values(seen)[column.is_number & ~marked])
    if np.any((bare >= 100) & (bare < 1000)) and not np.any(bare >= 1000) and (separator == "," or marked.sum() >= 5):
        return other
    if seen == "." and separator != ";" and not len(bare):
        return "."
    if seen == "," and column.units in (["$"], ["£"]):
        return "."
    raise ValueError(
        f"{cells.locate(name, row)} could have a decimal mark or a thousands mark; "
        f"pass {option('decimal', '.')} or {option('decimal', ',')}"
    )
