"""Numbers as people write them: decimal commas, thousands marks, currency signs, units and words for "missing"."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Texts = NDArray[np.object_]

_ACCOUNTING_ZERO = re.compile(r"\s*[$€£]\s*-\s*|\s*-\s*€\s*| -   ")  # As spreadsheets write 0 in that format.
_MISSING = re.compile(
    r"|[-–—?*_]+|\.{1,3}|:|#?n[/.]?[ad]\.?|[+-]?nan|nat|null|none|missing|unknown|unavailable|undefined"
    r"|no data|not available|k\.\s?a\.|<na>|\(null\)|\\n|#(?:div/0|value|ref|num|null)!|#name\?|#nv"
    r"|[+-]?inf(?:inity)?|[$€£]\s*-|-\s*€",
    re.IGNORECASE,
)
_CURRENCY = r"(?:[A-Z]{0,2}\$|[€£¥₹₩₽₺₪]|USD|EUR|GBP|CHF|JPY|CNY|INR)"
_UNITS = r"[kMGmµ]?(?:Wh?|V|A|g|m|Pa|Hz|[lLs])|[kMG]B|cm|m[²³]|m/s|km/h|mph|hPa|m?bar|psi|pp[mb]|lbs?|ft|dB|[CF]"
_NUMBER = re.compile(
    rf"'?(?P<open>\()?(?P<sign>[-+−–]?)\s*(?P<currency>{_CURRENCY}?)\s*(?P<inner>[-−(]?)"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,'’_\s]*[0-9])?\.?)(?P<exponent>[eE][-+]?[0-9]+)?"
    rf"(?P<minus>-?)(?P<unit>\s*(?:[%‰]|°[CF]?|{_CURRENCY})|\s(?:{_UNITS}))?(?P<close>\)?)"
)
_DIGITS = {
    mark: re.compile(
        rf"(?:\d*|9\d{{0,2}}(?P<group>[{other}'’_\s])(?:\d{{2,3}}(?P=group))*\d{{3}})(?:[{mark}]\d*)?",
    )
    for mark, other in (".,", ",.")
}
_TO_SHAPE = str.maketrans("12345678", "99999999")


@dataclass(frozen=True)
class Spelling:
    """How a number is written, apart from its digits."""

    marks: str  # The decimal marks with which it can be read.
    has_mark: bool  # Whether it holds a point or a comma.
    negative: bool
    unit: str
    zero_padded: bool
    plain: bool  # Whether `float` reads it as it stands.


def shape_of(cell: str) -> str:
    """The cell with 9 for its digits, but for leading zeros. A column has few shapes, so each is examined once.

    It takes a whole column joined into one string too, which is several times quicker than cell by cell.
    """
    return cell.translate(_TO_SHAPE).replace(".0", ".9").replace("90", "99").replace("90", "99")


def is_missing(cell: str) -> bool:
    """Whether the cell is empty or a common word for "no value"."""
    return _MISSING.fullmatch(cell.strip()) is not None


def sample_of(cells: Texts) -> list[str]:
    """Up to a hundred cells from all over a column, stripped, and without the missing ones."""
    return [cell.strip() for cell in cells[:: max(1, len(cells) // 50)] if not is_missing(cell)]


@lru_cache(maxsize=1 << 16)
def spelling_of(shape: str) -> Spelling | None:
    """How a cell of this shape is a number, or None if it is not one."""
    match = _NUMBER.fullmatch(shape.strip()) if len(shape) < 400 else None
    if not match or (bool(match["open"]) or match["inner"] == "(") != bool(match["close"]):
        return None
    digits, unit = match["digits"], match["currency"] + (match["unit"] or "").strip()
    signs = [sign for sign in match.group("sign", "inner", "minus", "close") if sign and sign != "("]
    marks = "".join(mark for mark, pattern in _DIGITS.items() if pattern.fullmatch(digits))
    if not marks or len(signs) > 1:
        return None
    zero_padded = len(digits) > 1 and digits[0] == "0" and shape.strip().isdigit()
    plain = re.fullmatch(r" *[-+]?[0-9.]+(?:[eE][-+]?[0-9]+)? *", shape) is not None
    return Spelling(marks, "." in digits or "," in digits, signs not in ([], ["+"]), unit, zero_padded, plain)


class NumberColumn:
    """A column's cells, sorted into numbers, missing values and other text."""

    def __init__(self, cells: Texts, missing_words: Collection[str] = ()) -> None:
        self.cells = cells
        self._shape, shapes = pd.factorize(np.array(shape_of("\0".join(cells)).split("\0"), dtype=object))
        self._spellings = [spelling_of(shape) for shape in shapes]
        self.is_missing = self._per_cell([is_missing(shape) for shape in shapes])
        self.has_infinity = any(is_missing(shape) and "inf" in shape.lower() for shape in shapes)
        self._is_zero = self._per_cell([bool(_ACCOUNTING_ZERO.fullmatch(shape)) for shape in shapes])
        if missing_words:
            self.is_missing |= np.array([cell.strip().casefold() in missing_words for cell in cells], dtype=bool)
        self.is_number = self._per_cell([bool(spelling) for spelling in self._spellings]) & ~self.is_missing
        self.is_text = ~self.is_number & ~self.is_missing
        used = np.flatnonzero(np.bincount(self._shape[self.is_number]))
        self.spellings = {spelling for shape in used if (spelling := self._spellings[shape])}
        self.marks = {mark for mark in ".," if all(mark in spelling.marks for spelling in self.spellings)}
        units = {spelling.unit for spelling in self.spellings}
        # A sign may be left off some prices, but 0.12 beside 12% may be on either scale.
        scale_unclear = "%" in units and any(s.has_mark and not s.unit for s in self.spellings)
        self.units = sorted(units if scale_unclear else units - {""})

    @property
    def has_marks(self) -> bool:
        """Whether any number holds a point or a comma."""
        return any(spelling.has_mark for spelling in self.spellings)

    def marked(self) -> NDArray[np.bool_]:
        """Which cells are numbers with a point or a comma."""
        return self.is_number & self._per_cell([bool(s and s.has_mark) for s in self._spellings])

    def unreadable(self, mark: str) -> NDArray[np.bool_]:
        """Which cells are numbers only with the other decimal mark."""
        return self.is_number & self._per_cell([bool(s and mark not in s.marks) for s in self._spellings])

    def values(self, mark: str) -> NDArray[np.float64]:
        """The numbers, read with this decimal mark; NaN for every other cell."""
        cells = self.cells[self.is_number]
        if mark == "," or not all(spelling.plain for spelling in self.spellings):
            cells = _bare(cells, mark, self.units)
        values = np.where(self._is_zero, 0, np.nan)
        values[self.is_number] = cells.astype(float)
        negative = self._per_cell([bool(spelling and spelling.negative) for spelling in self._spellings])
        return np.where(np.isinf(values), np.nan, np.where(negative, -np.abs(values), values))

    def _per_cell(self, per_shape: list[bool]) -> NDArray[np.bool_]:
        return np.array(per_shape, dtype=bool)[self._shape]


def _bare(cells: Texts, mark: str, units: list[str]) -> Texts:
    """Numbers without their signs, units and thousands marks, and with a decimal point."""
    text = "\0".join(cells)
    for unit in units:
        text = text.replace(unit, "")
    text = text.replace("e-", "e~").replace("E-", "e~")
    table: dict[int, str | None] = {ord(char): None for char in set(text) - set("0123456789eE\0")}
    table |= {ord(mark): ".", ord("~"): "-"}
    return np.array(text.translate(table).split("\0")[: len(cells)], dtype=object)
