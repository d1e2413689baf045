"""Finding the table in a file's first lines: its separator, its header and where its data begin."""

import csv
import re
from collections.abc import Collection, Sequence
from enum import Enum
from functools import lru_cache
from itertools import pairwise
from statistics import mode

from thesis_ext.io.options import option
from thesis_ext.io.reader.numbers import is_missing, spelling_of
from thesis_ext.io.reader.stamps import is_clock, is_stamp

Kind = Enum("Kind", "MISSING TEXT NUMBER TIME")
ONE_COLUMN = "\x1f"  # A separator that no file uses.
_SEPARATORS = ("\t", ";", "|", ",", " ", ONE_COLUMN)
_JUDGED_COLUMNS = 256
_UNIT = re.compile(
    r"(?i)[(\[].*[)\]]|[^\s(\[]{0,3}[°%µ²³^$€£]\S{0,5}|\w{1,4}/\w{1,4}|(?:yy|dd|mm|hh)[-/.: ymdhs]+|deg.{0,8}"
    r"|units?|ts|utc|[kmg]?(?:wh?|v|g|m|pa|hz|l|s)|hpa|m?bar|pp[mb]|[acfk]|cm|in|ft|mph|psi|rpm|usd|eur|percent"
    r"|avg|min|max|smp|tot"
)
_TIME_NAME = re.compile(r"(?i)\s*(?:date|time|date.?time|timestamp|datum|#?yy)\s*")
_NAME = re.compile(rf"{_TIME_NAME.pattern}|\s*(?:name|id)\s*|.+[(\[](?:{_UNIT.pattern.removeprefix('(?i)')})[)\]]\s*")


@lru_cache(maxsize=1 << 12)
def kind_of(cell: str) -> Kind:
    """What a cell holds, judged by itself."""
    if spelling_of(cell) or is_missing(cell):
        return Kind.NUMBER if spelling_of(cell) else Kind.MISSING
    return Kind.TIME if re.search(r"(?i)\d\d|\d\s*[:ap]", cell) and (is_stamp(cell) or is_clock(cell)) else Kind.TEXT


def has_values(row: Sequence[str]) -> bool:
    return any(kind_of(cell) in (Kind.NUMBER, Kind.TIME) for cell in row[:_JUDGED_COLUMNS])


def extent(row: Sequence[str]) -> int:
    """The number of cells up to the last that is not empty."""
    return next((len(row) - back for back, cell in enumerate(reversed(row)) if cell.strip()), 0)


def is_comment(row: Sequence[str]) -> bool:
    """Whether the row is a remark, unlike one that begins with "#N/A", "#12" or a column named "#"."""
    return bool(row and (re.match(r"#\s|##+[^#]", row[0]) or (re.fullmatch("#+", row[0]) and extent(row) == 1)))


def find_separator(lines: list[str]) -> str:
    """The separator that frees a number or a time in most lines. Of rivals, the one rarest inside cells wins."""
    lines = [line[:4000].strip(" \n") for line in lines if line.strip() and not is_comment([line])]
    if lines and (match := re.fullmatch(r'"?sep=(.)"?', lines[0])):
        return match[1]
    rows = {
        s: [next(csv.reader([line], delimiter=s, skipinitialspace=s == " ")) for line in lines] for s in _SEPARATORS
    }
    scores = {s: sum(has_values(row) for row in rows[s] if len(row) > 1 or s == ONE_COLUMN) for s in _SEPARATORS}
    if not any(scores.values()):
        return max(_SEPARATORS[:4], key=lambda separator: sum(separator in line for line in lines))
    separator, *rivals = (each for each, score in scores.items() if score > 0.6 * max(scores.values()))
    # 1,5 is one number if the header is one name and all the rows are single values.
    text = [n for n, line in enumerate(lines) if kind_of(line.strip('"')) is Kind.TEXT]
    is_one_name = text and text[-1] == len(text) - 1 and len(rows[separator][text[-1]]) == 1
    return ONE_COLUMN if separator in ", " and ONE_COLUMN in rivals and is_one_name else separator


class Layout:
    """Where the table lies among a file's first rows, counted from 0. `header` gives its row, `headless` denies it.

    `missing` holds more words for "no value", in lower case. `rival` is a higher row that could as well be the header.
    """

    def __init__(self, cells: list[list[str]], header: int | None, headless: bool, missing: Collection[str]) -> None:
        self._missing = missing
        self.rival: int | None = None
        rows = list(map(self.with_missing, cells))
        filled = [n for n, row in enumerate(rows) if extent(row)]
        if not filled:
            raise ValueError("it has no rows of data")
        valued = [row for row in rows[0 if header is None else header + 1 :] if has_values(row) and not is_comment(row)]
        self.kinds: dict[int, Kind] = {}  # The columns that hold numbers or times.
        for column in range(min(_JUDGED_COLUMNS, max(map(len, valued), default=0))):
            # Later rows go first so that they win a tie: they are less likely to be a preamble.
            kinds = [kind_of(row[column]) for row in reversed(valued) if column < len(row)]
            usual = mode([kind for kind in kinds if kind is not Kind.MISSING] or [Kind.MISSING])
            if usual in (Kind.NUMBER, Kind.TIME) and 2 * len(kinds) >= len(valued):
                self.kinds[column] = usual
        self.width = max(self.kinds, default=-1) + 1
        data = [n for n in filled if self.is_data(rows[n]) and not is_comment(rows[n])]
        top = self._below_metadata(rows, filled, data) if header is None else header
        start = next((n for n in data if n >= top and n != header), len(rows))
        above = [n for n in filled if top <= n < start]
        if header is None and not headless:
            header = self._header_among(rows, above) if self.kinds else filled[0]
            if start < len(rows) and self._has_numbers_for_names(rows, start, header):
                header, start = start, start + 1
            elif header is not None and self.kinds:
                self.rival = self._rival_of(rows, header)
        # Rows of missing or bad values may come before the first good one.
        if header is None:
            below = [n for n in above if self._is_valueless(rows[n]) or (headless and extent(rows[n]) >= self.width)]
        else:
            below = [n for n in above if n > header]
        names = [] if header is None else rows[header]
        below = [n for n in below if not self._is_subheading(rows[n]) and self._could_be_data(rows[n], names)]
        self.header, self.start = header, min(below, default=start)
        self.names = [] if header is None else [" ".join(name.split()) for name in cells[header]]

    def with_missing(self, row: list[str]) -> list[str]:
        """The row with "NA" for each word that the caller has named as missing."""
        return ["NA" if cell.strip().lower() in self._missing else cell for cell in row] if self._missing else row

    def is_all_numbers(self, width: int) -> bool:
        return list(self.kinds.values()) == [Kind.NUMBER] * min(width, _JUDGED_COLUMNS) and width > 1

    def values(self, row: Sequence[str]) -> list[str]:
        """The row's cells in the columns of numbers or times."""
        return [row[column].strip() for column in self.kinds if column < len(row)]

    def is_data(self, row: Sequence[str]) -> bool:
        """Whether the row has values where the table has them, and not more text than values there."""
        found = [kind_of(cell) for cell in self.values(row)]
        fitting = sum(kind is expected for kind, expected in zip(found, self.kinds.values(), strict=False))
        return fitting >= max(1, len(found) - found.count(Kind.MISSING) - fitting)

    def words(self, row: Sequence[str]) -> list[str]:
        """The row's text in the columns of numbers or times."""
        return [cell for cell in self.values(row) if kind_of(cell) is Kind.TEXT]

    def _is_names(self, row: list[str]) -> bool:
        """Whether the row has text over most columns of values."""
        return 2 * len(self.words(row)) + (not row[0].strip()) > len(self.kinds)

    def _repeats_one_word(self, row: list[str]) -> bool:
        return len(words := self.words(row)) > 1 and len(set(words)) == 1

    def _could_be_data(self, row: list[str], names: list[str]) -> bool:
        """Whether a row could be data under these names, with words for values: nothing shows it to be names."""
        if not self._is_names(row) or self._repeats_one_word(row):
            return row != names
        upper, lower = self.values(names), self.values(row)
        pairs = set(zip(upper, lower, strict=False))
        is_grouped = ("" in upper or len(set(upper)) < len(upper)) and len(pairs) == len(lower)
        has_times = self.kinds.get(0) is Kind.TIME or (0 in self.kinds and any(map(_TIME_NAME.fullmatch, names[:1])))
        is_timeless = has_times and kind_of(row[0]) is Kind.TEXT
        is_named = any(map(_NAME.fullmatch, row)) and not any(map(_NAME.fullmatch, names))
        return not (is_grouped or is_timeless or is_named or row == names)

    def _rival_of(self, rows: list[list[str]], header: int) -> int | None:
        """The first row that names all the header's columns, and under which the header could be a row of data."""
        row, rival = rows[header], None
        for n, upper in reversed(list(enumerate(rows[:header]))):
            if 0 in self.kinds and self.is_data(upper) and kind_of(upper[0]) is Kind.TEXT:
                break  # A label and its value, as in a block of metadata.
            fits = extent(upper) >= extent(row) and (n == header - 1 or len(upper) == len(row))
            is_remark = is_comment(upper) and not self._repeats_one_word(row)
            if fits and not is_remark and self._is_names(upper) and self._could_be_data(row, upper):
                rival = n
        return None if is_comment(row) else rival

    def _is_valueless(self, row: list[str]) -> bool:
        return len(row) >= self.width and all(map(is_missing, self.values(row)))

    def _below_metadata(self, rows: list[list[str]], filled: list[int], data: list[int]) -> int:
        """The row at which the main table begins, below any block of metadata that itself looks like data."""
        top = 0
        for n in (n for n in filled if self._is_names(rows[n]) and extent(rows[n]) >= self.width):
            before = [rows[m] for m in data if top <= m < n]
            after_blank = len(before) < 4 and not extent(rows[n - 1])
            other_width = all(extent(row) != extent(rows[n]) for row in before)
            labelled = 0 in self.kinds and all(kind_of(row[0]) is Kind.TEXT for row in before)
            if (
                0 < 2 * len(before) <= len(data)
                and rows[n] not in rows[:n]
                and (after_blank or other_width or labelled)
            ):
                top = n
        return top

    def _header_among(self, rows: list[list[str]], above: list[int]) -> int | None:
        """The lowest row of names that does not belong under another, as its units do."""
        wide = [n for n in above if extent(rows[n]) >= min(2, self.width) and not self._is_valueless(rows[n])]
        full = [n for n in wide if extent(rows[n]) >= self.width]
        if full and all(is_comment(rows[n]) for n in full):  # NumPy, among others, writes the header as a remark.
            return max((n for n in full if self._is_names(rows[n])), default=None)
        wide = [n for n in wide if not is_comment(rows[n])]
        for m, n in reversed(list(pairwise(wide))):
            row, upper, adjacent = rows[n], rows[m], n == m + 1
            if adjacent and any(map(_TIME_NAME.fullmatch, upper)) and not any(map(_TIME_NAME.fullmatch, row)):
                is_under = not has_values(upper)
            else:
                is_under = self._is_subheading(row)
            if not is_under or extent(upper) < extent(row):
                return n
        return min(wide, default=None)

    def _is_subheading(self, row: list[str]) -> bool:
        """Whether a row under the header holds units, a rule, a remark, or the labels of a pandas column index."""
        cells = [cell.strip() for cell in row[:_JUDGED_COLUMNS] if cell.strip()]
        words = [cell for cell in cells if not is_missing(cell)]
        if is_comment(row) or row[0].lower() == "ticker" or re.fullmatch(r"[-=:]+", "".join(cells)):
            return True
        if not words or Kind.TIME in map(kind_of, words):
            return False
        is_timeless = self.kinds.get(0) is Kind.TIME and (len(cells) == 1 or is_missing(row[0]))
        are_units = 2 * sum(bool(_UNIT.fullmatch(word)) for word in words) > len(words)
        return is_timeless or (are_units and bool(self.words(row)))

    def _has_numbers_for_names(self, rows: list[list[str]], first: int, header: int | None) -> bool:
        """Whether the first row that looks like data is the header: 0, 1, 2, ..., years, or numbers beside a name."""
        if header is not None and extent(rows[header]) >= extent(rows[first]):
            return False
        numbers, *below = (_rising(self.values(row)) for row in rows[first:])
        consecutive = bool(numbers) and numbers == [numbers[0] + n for n in range(len(numbers))]
        counts, years = consecutive and numbers[0] == 0, consecutive and len(numbers) > 1 and 1800 < numbers[0] < 2200
        if years or (counts and (len(numbers) > 2 or not rows[first][0])):
            return True
        if (counts and len(numbers) == 2) or (len(numbers) > 5 and below and not any(below)):
            choices = f"pass {option('header', first + 1)} or, if it is data, {option('header', 0)}"
            raise ValueError(f"line {first + 1} could be a header of numbers or data; {choices}")
        return bool(self.words(rows[first]))


def _rising(cells: list[str]) -> list[float]:
    """The cells as numbers, if each is greater than the one before; one at the start may be empty."""
    cells = cells[1:] if cells[:1] == [""] else cells
    numbers = [float(cell) for cell in cells if re.fullmatch(r"-?[0-9]+\.?[0-9]*", cell)]
    return numbers if len(numbers) == len(cells) and all(a < b for a, b in pairwise(numbers)) else []
