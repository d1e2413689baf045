"""Finding the table in a file's first lines: its separator, its header and where its data begin."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import pairwise
from typing import Any

from thesis_ext.io.options import option
from thesis_ext.io.reader.numbers import is_missing, shape_of, spelling_of
from thesis_ext.io.reader.stamps import is_clock, is_stamp

ONE_COLUMN = "\x1f"  # A separator that no file uses.
_SEPARATORS = ("\t", ";", "|", ",", " ", ONE_COLUMN)
_UNIT = re.compile(
    r"[(\[].*[)\]]|[^\s(\[]{0,3}[°%µ²³^$€£]\S{0,5}|\w{1,4}/\w{1,4}"
    r"|(?:yy|dd|mm|hh)[-/.: ymdhs]+|deg.{0,8}|units?|-|ts|utc"
    r"|[kmg]?(?:wh?|v|g|m|pa|hz|l|s)|hpa|m?bar|pp[mb]|[acfk]|cm|in|ft|mph|psi|rpm|usd|eur|percent|avg|min|max|smp|tot",
    re.IGNORECASE,
)
_BAD_VALUE = re.compile(r"[<>~?]\s*\d|(?:err(?:or)?|fail(?:ed)?|fault|bad)$", re.IGNORECASE)
_TIME_NAME = re.compile(r"\s*(?:date|time|date.?time|timestamp|datum|#?yy)\s*", re.IGNORECASE)


class Kind(Enum):
    """What a cell holds."""

    MISSING = 0
    TEXT = 1
    NUMBER = 2
    TIME = 3


@dataclass(frozen=True)
class Layout:
    """Where the table lies among a file's rows, which are counted from 0."""

    header: int | None
    start: int  # The first row of data.
    kinds: dict[int, Kind]  # The columns that hold numbers or times.

    def is_data(self, row: Sequence[str]) -> bool:
        """Whether the row has values where the table has them, and not more text than values there."""
        found = [(kind_of(row[column]), kind) for column, kind in self.kinds.items() if column < len(row)]
        fitting = sum(kind is expected for kind, expected in found)
        return fitting > 0 and fitting >= sum(kind not in (expected, Kind.MISSING) for kind, expected in found)


def kind_of(cell: str) -> Kind:
    """What a cell holds, judged by itself."""
    if spelling_of(shape_of(cell)):
        return Kind.NUMBER
    if is_missing(cell):
        return Kind.MISSING
    return Kind.TIME if re.search(r"\d\d|\d\s*[:ap]", cell, re.I) and (is_stamp(cell) or is_clock(cell)) else Kind.TEXT


def is_comment(row: Sequence[str]) -> bool:
    """Whether the row is a remark that begins with #, unlike "#N/A", an order number "#12" or a column named "#"."""
    return bool(row) and re.match(r"#[\s#]|#$", row[0]) is not None and (row[0] != "#" or not any(row[1:]))


def split_rows(lines: Iterable[str], separator: str, padded: bool = False) -> Any:
    """A `csv.reader`. With `padded`, spaces after a separator are dropped, so that a quote may follow them."""
    if separator == " ":
        # "# x y" is the header x, y behind a remark sign, so that sign stays with the first cell.
        lines = (re.sub(r"^# +", "#\t", line.strip(" \r\n")) + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=padded or separator == " ")


def find_separator(lines: list[str]) -> str:
    """The separator that frees a number or a time in most lines. Of rivals, the one rarest inside cells wins."""
    lines = [line[:4000] for line in lines if line.strip() and not is_comment([line])]
    if lines and (match := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):
        return match[1]
    scores = {}
    for separator in _SEPARATORS:
        rows = [row for line in lines for row in split_rows([line], separator)]
        rows = [row for row in rows if len(row) > 1 or separator == ONE_COLUMN]
        scores[separator] = sum(any(kind_of(cell) in (Kind.NUMBER, Kind.TIME) for cell in row) for row in rows)
    best = max(scores.values())
    if not best:
        return max(_SEPARATORS[:4], key=lambda separator: sum(separator in line for line in lines))
    separator = next(separator for separator, score in scores.items() if score > 0.6 * best)
    if separator in ", " and scores[ONE_COLUMN] > 0.6 * best:
        # 1,5 is one number if the header is one name and all the rows are single values.
        text = [n for n, line in enumerate(lines) if kind_of(line.strip(' "\r\n')) is Kind.TEXT]
        if text and text[-1] == len(text) - 1 and len(next(split_rows([lines[text[-1]]], separator))) == 1:
            return ONE_COLUMN
    return separator


def find_layout(rows: list[list[str]], header: int | None, headless: bool) -> Layout:
    """Find the header and the data among the first rows, unless `header` gives its row or `headless` denies it."""
    body = Layout(None, 0, _value_columns(rows[0 if header is None else header + 1 :]))
    filled = [n for n, row in enumerate(rows) if any(cell.strip() for cell in row)]
    if not filled:
        raise ValueError("it has no rows of data")
    if not body.kinds:
        header = filled[0] if header is None and not headless else header
        return Layout(header, 0 if header is None else header + 1, {})
    data = [n for n in filled if body.is_data(rows[n]) and not is_comment(rows[n])]
    top = _last_table(rows, filled, data, body) if header is None else header
    start = next((n for n in data if n >= top and n != header), len(rows))
    above = [n for n in filled if top <= n < start]
    if header is None and not headless:
        header = _header_among(rows, above, body)
        if start < len(rows) and _has_numbers_for_names(rows, start, header, body):
            return Layout(start, start + 1, body.kinds)
    # Rows of missing or bad values may come before the first good one.
    below = [n for n in above if (n > header if header is not None else _is_valueless(rows[n], body))]
    below = [n for n in below if not _is_subheading(rows[n], body) and not _is_names(rows[n], body, distinct=2)]
    return Layout(header, min(below, default=start), body.kinds)


def _value_columns(rows: list[list[str]]) -> dict[int, Kind]:
    kinds = [[kind_of(cell) for cell in row] for row in rows if not is_comment(row)]
    kinds = [row for row in kinds if Kind.NUMBER in row or Kind.TIME in row]
    columns: dict[int, Kind] = {}
    for column in range(max(map(len, kinds), default=0)):
        cells = [row[column] for row in kinds if column < len(row)]
        # Later rows go first so that they win a tie: they are less likely to be a preamble.
        common = Counter(kind for kind in reversed(cells) if kind is not Kind.MISSING).most_common(1)
        if common and common[0][0] is not Kind.TEXT and 2 * len(cells) >= len(kinds):
            columns[column] = common[0][0]
    return columns


def _extent(row: list[str]) -> int:
    return max((column + 1 for column, cell in enumerate(row) if cell.strip()), default=0)


def _is_names(row: list[str], body: Layout, distinct: int = 1) -> bool:
    """Whether the row has text over most columns of values, with at least `distinct` different words."""
    text = [row[column] for column in body.kinds if column < len(row) and kind_of(row[column]) is Kind.TEXT]
    return 2 * len(text) + (not row[0].strip()) > len(body.kinds) and len(set(text)) >= distinct


def _is_valueless(row: list[str], body: Layout) -> bool:
    return len(row) > max(body.kinds) and all(is_missing(row[column]) for column in body.kinds)


def _last_table(rows: list[list[str]], filled: list[int], data: list[int], body: Layout) -> int:
    """The row at which the main table begins, below any block of metadata that itself looks like data."""
    top = 0
    for n in filled:
        before = [m for m in data if top <= m < n]
        if 2 * len(before) > len(data):
            break
        if before and _is_names(rows[n], body) and _extent(rows[n]) > max(body.kinds) and rows[n] not in rows[:n]:
            after_blank = len(before) < 4 and not _extent(rows[n - 1])
            other_width = all(_extent(rows[m]) != _extent(rows[n]) for m in before)
            labelled = 0 in body.kinds and all(kind_of(rows[m][0]) is Kind.TEXT for m in before)
            if after_blank or other_width or labelled:
                top = n
    return top


def _header_among(rows: list[list[str]], above: list[int], body: Layout) -> int | None:
    """The lowest row of names that is not a row of units under another."""
    wide = [n for n in above if _extent(rows[n]) > min(1, max(body.kinds)) and not _is_valueless(rows[n], body)]
    full = [n for n in wide if _extent(rows[n]) > max(body.kinds)]
    remarks = [n for n in full if is_comment(rows[n])]
    if remarks and remarks == full:  # NumPy, among others, writes the header as a remark.
        wide = [n for n in remarks if _is_names(rows[n], body) and _extent(rows[n]) == max(body.kinds) + 1]
    else:
        wide = [n for n in wide if not is_comment(rows[n])]
    while len(wide) > 1 and _is_under_names(rows[wide[-1]], rows[wide[-2]], wide[-1] - wide[-2] == 1, body):
        wide.pop()
    return wide[-1] if wide else None


def _is_under_names(row: list[str], upper: list[str], adjacent: bool, body: Layout) -> bool:
    """Whether a row of text belongs under `upper`, as its units or as data in which every value is bad."""
    if is_comment(row) or is_comment(upper) or _extent(upper) < _extent(row):
        return False
    if adjacent and any(map(_TIME_NAME.fullmatch, upper)) and not any(map(_TIME_NAME.fullmatch, row)):
        return Kind.TIME not in map(kind_of, upper) and Kind.NUMBER not in map(kind_of, upper)
    values = [row[column].strip() for column in body.kinds if column < len(row)]
    bad_data = adjacent and _extent(upper) == _extent(row) > 1 and all(map(_BAD_VALUE.match, values))
    return bad_data or _is_subheading(row, body)


def _is_subheading(row: list[str], body: Layout) -> bool:
    """Whether a row under the header holds units, a rule, a remark, or the labels of a pandas column index."""
    cells = [cell.strip() for cell in row if cell.strip()]
    if is_comment(row) or cells[0].casefold() == "ticker" or all(re.fullmatch(r"[-=:]+", cell) for cell in cells):
        return True
    words = [cell for cell in cells if not is_missing(cell)]
    if not words or Kind.TIME in map(kind_of, words):
        return False
    if body.kinds.get(0) is Kind.TIME and (len(cells) == 1 or is_missing(row[0])):
        return True
    over_values = any(kind_of(row[column]) is Kind.TEXT for column in body.kinds if column < len(row))
    return over_values and 2 * sum(bool(_UNIT.fullmatch(word)) for word in words) > len(words)


def _has_numbers_for_names(rows: list[list[str]], first: int, header: int | None, body: Layout) -> bool:
    """Whether the first row that looks like data is the header: 0, 1, 2, ..., years, or numbers beside a name."""
    if header is not None and _extent(rows[header]) >= _extent(rows[first]):
        return False
    row, *below = ([row[column].strip() for column in body.kinds if column < len(row)] for row in rows[first:])
    if Kind.TEXT in map(kind_of, row):
        return True
    numbers = _rising(row)
    if not numbers:
        return False
    consecutive = numbers == [numbers[0] + n for n in range(len(numbers))]
    counts, years = consecutive and numbers[0] == 0, consecutive and 1800 < numbers[0] < 2200
    if (counts and (len(numbers) > 2 or not rows[first][0])) or (years and len(numbers) > 1):
        return True
    if (counts and len(numbers) == 2) or (len(numbers) > 5 and below and not any(map(_rising, below))):
        raise ValueError(
            f"line {first + 1} could be a header of numbers or data; "
            f"pass {option('header', first + 1)} or, if it is data, {option('header', 0)}"
        )
    return False


def _rising(cells: list[str]) -> list[float]:
    """The cells as numbers, if each is greater than the one before; one at the start may be empty."""
    try:
        numbers = [float(cell) for cell in (cells if cells and cells[0] else cells[1:])]
    except ValueError:
        return []
    return numbers if all(a < b for a, b in pairwise(numbers)) else []
