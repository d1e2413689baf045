"""Choosing the columns that hold measurements, and reading them as numbers."""

import re

import numpy as np
from numpy.typing import NDArray

from thesis_ext.io.columns import find_column, listing, words_of
from thesis_ext.io.options import TableOptions, as_list, option
from thesis_ext.io.reader.cells import Cells
from thesis_ext.io.reader.layout import Kind, kind_of
from thesis_ext.io.reader.missing_codes import find_missing_codes
from thesis_ext.io.reader.numbers import NumberColumn

_IDENTIFIER = re.compile(r"(?:.* )?(?:id|uuid|zip|zip ?code|post(?:al)? ?code|phone (?:no|number)|sku|fips)|id .*")
_COUNTER = re.compile(r"nr|num|number|index|idx|row|row number|record|instant|(?:.* )?no")
_TRUTHS = {"true": "1", "false": "0"}


def read_numbers(cells: Cells, options: TableOptions, is_series: bool) -> dict[str, NDArray[np.float64]]:
    """Read the columns of measurements, and enter in the report why each other one is left out.

    In a series, a column of True and False is an input, such as a holiday. Elsewhere it is a label, as is 007.
    """
    report = cells.report
    missing = as_list(options.get("missing"))
    columns = _measurements(cells, options, is_series)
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
    if infinite := [name for name, column in columns.items() if column.has_infinity]:
        report.warnings.append(f"infinite values were read as missing in {listing(infinite)}")
    return numbers


def _measurements(cells: Cells, options: TableOptions, is_series: bool) -> dict[str, NumberColumn]:
    left_out = cells.report.left_out
    forced = [find_column(cells.columns, name) for name in as_list(options.get("numeric"))]
    left_out |= {find_column(cells.columns, name): "ignored on request" for name in as_list(options.get("ignore"))}
    words = {word.strip().casefold() for word in as_list(options.get("missing"))}
    columns = {}
    for name, text in cells.columns.items():
        if name in left_out and name not in forced:
            continue
        column = NumberColumn(text, words)
        if (is_series or name in forced) and {c.strip().lower() for c in set(text[column.is_text])} & _TRUTHS.keys():
            column = NumberColumn(np.array([_TRUTHS.get(c.strip().lower(), c) for c in text], dtype=object), words)
        reason = None if name in forced else _why_not_numbers(cells, name, column, is_series)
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


def _why_not_numbers(cells: Cells, name: str, column: NumberColumn, is_series: bool) -> str | None:
    """Why a column holds no measurements. One that is numbers but for a few stray cells does hold them."""
    numbers, text = column.cells[column.is_number], column.cells[column.is_text]
    if not len(numbers):
        return "empty" if not len(text) else "times" if kind_of(text[0]) is Kind.TIME else "text"
    if _is_identifier(name, column) or (not is_series and any(s.zero_padded for s in column.spellings)):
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
    if words == "unnamed 0":  # The index of a pandas frame, in any order.
        return len(set(column.cells)) == len(column.cells)
    if not _COUNTER.fullmatch(words) and name != "#":
        return False
    steps = np.diff(column.values("."))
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
    seen, separator = "." if "." in column.cells[row] else ",", cells.report.separator
    usual = "," if separator == ";" else "."
    # 987 beside 1,234 speaks for a thousands mark, unless so few have one that they may be 1,234 by chance.
    bare = np.abs(column.values(seen)[column.is_number & ~marked])
    hundreds = np.any(bare >= 100) and not np.any(bare >= 1000)
    if seen != usual and hundreds and (separator == "," or marked.sum() >= 5):
        return usual
    if seen == "," and column.units in (["$"], ["£"]):
        return "."
    dotted_dates = any(re.match(r"\d\d?\.\d\d?\.\d\d", text[row]) for text in cells.columns.values())
    if seen == usual == "." and not (hundreds or dotted_dates or "€" in column.units):
        return "."
    raise ValueError(
        f"{cells.locate(name, row)} could have a decimal mark or a thousands mark; "
        f"pass {option('decimal', '.')} or {option('decimal', ',')}"
    )
