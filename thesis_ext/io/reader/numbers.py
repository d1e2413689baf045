"""Numbers as people write them: decimal commas, thousands marks, currency signs, units and words for "missing"."""

import re
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

TEXT = pd.ArrowDtype(pa.string())
NUMBER_TYPES = ("integer", "floating", "mixed-integer-float", "decimal", "empty")  # As pandas infers them.
_ACCOUNTING_ZERO = re.compile(r"\s*[$€£]\s*-\s*|\s*-\s*€\s*| -   ")  # As spreadsheets write 0 in that format.
_MISSING = re.compile(
    r"|[-–—?*_]+|\.{1,3}|:|#?n[/.]?[ad]\.?|[+-]?nan|nat|null|none|missing|unknown|unavailable|undefined|no data|\\n"
    r"|not available|k\.\s?a\.|<na>|\(null\)|#(?:div/0|value|ref|num|null)!|#name\?|#nv|[+-]?inf(?:inity)?"
    r"|[$€£]\s*-|-\s*€"
)
_TRUTHS = {"true": 1, "false": 0}
_ANSWERS = _TRUTHS | {"yes": 1, "no": 0}  # Only in a column of nothing else: "NO" may be Norway, or mean no value.
_CURRENCY = r"(?:[A-Z]{0,2}\$|[€£¥₹₩₽₺₪]|USD|EUR|GBP|CHF|JPY|CNY|INR)"
_UNITS = r"[kMGmµ]?(?:Wh?|V|A|g|m|Pa|Hz|[lLs])|[kMG]B|cm|m[²³]|m/s|km/h|mph|hPa|m?bar|psi|pp[mb]|lbs?|ft|dB|[CF]"
_NUMBER = re.compile(
    rf"'?(?P<open>\()?(?P<sign>[-+−–]?)\s*(?P<currency>{_CURRENCY}?)\s*(?P<inner>[-−(]?)"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,'’_\s]*[0-9])?\.?)(?:[eE][-+]?[0-9]+)?"
    rf"(?P<minus>-?)(?P<unit>\s*(?:[%‰]|°[CF]?|{_CURRENCY})|\s(?:{_UNITS}))?(?P<close>\)?)"
)
_DIGITS = r"(?:\d*|[1-9]\d?\d?(?P<group>[%s'’_\s])(?:\d{2,3}(?P=group))*\d{3})(?:[%s]\d*)?"  # With each mark.


class Spelling(NamedTuple):
    """How a number is written, apart from its digits."""

    marks: str  # The decimal marks with which it can be read.
    negative: bool
    unit: str


def is_missing(cell: str) -> bool:
    return _MISSING.fullmatch(cell.strip().lower()) is not None


def has_mark(cell: str) -> bool:
    return "." in cell or "," in cell


def as_text(cells: pd.Series) -> pd.Series:
    """Cells of any type as Arrow strings, empty where there is no value."""
    return (cells if cells.dtype == TEXT else cells.astype("string[pyarrow]").astype(TEXT)).fillna("")


def sample_of(cells: pd.Series) -> list[str]:
    """Up to a hundred cells from all over a column, stripped, and without the missing ones."""
    return [text for cell in cells.iloc[:: max(1, len(cells) // 50)] if not is_missing(text := str(cell).strip())]


def as_arrow(cells: pd.Series) -> pa.ChunkedArray:
    text = pa.array(as_text(cells))
    return text if isinstance(text, pa.ChunkedArray) else pa.chunked_array([text])


def shapes_of(text: pa.ChunkedArray) -> tuple[NDArray[np.int32], list[str]]:
    """Factorize the cells, with 9 for every digit but a leading 0. There are few such shapes, so each is read once."""

    def shaped(chunk: pa.StringArray) -> pa.StringArray:
        _, offsets, buffer = chunk.buffers()
        data = np.frombuffer(buffer, np.uint8)
        digits = data - ord("0") < 10
        inner = np.append(False, digits | (data == ord(".")))
        inner[np.frombuffer(offsets, np.int32, len(chunk), 4 * chunk.offset)] = False
        nines = (digits & (inner[:-1] | (data != ord("0")))).view(np.uint8) * ord("9")
        return chunk.from_buffers(len(chunk), offsets, pa.py_buffer(np.maximum(data, nines)), offset=chunk.offset)

    encoded = pa.chunked_array(map(shaped, filter(len, text.chunks)), pa.string()).dictionary_encode().combine_chunks()
    return encoded.indices.to_numpy(), encoded.dictionary.to_pylist()


@lru_cache(maxsize=1 << 12)
def spelling_of(cell: str) -> Spelling | None:
    """How the cell is a number, or None if it is not one."""
    match = _NUMBER.fullmatch(cell.strip()) if len(cell) < 400 else None
    if not match or (bool(match["open"]) or match["inner"] == "(") != bool(match["close"]):
        return None
    signs = "".join(match.group("sign", "inner", "minus", "close")).replace("(", "")
    marks = "".join(mark for mark, other in (".,", ",.") if re.fullmatch(_DIGITS % (other, mark), match["digits"]))
    unit = match["currency"] + (match["unit"] or "").strip()
    return Spelling(marks, signs not in "+", unit) if marks and len(signs) < 2 else None


class NumberColumn:
    """A column's cells, sorted by shape into numbers, missing values and other text.

    With `truths`, True and yes are 1, and False and no are 0.
    """

    def __init__(self, cells: pd.Series, missing_words: Collection[str] = (), truths: bool = False) -> None:
        self.cells, self.is_typed = cells, pd.api.types.infer_dtype(cells) in NUMBER_TYPES
        if self.is_typed:
            codes, self.shapes = np.asarray(cells.isna(), np.int32), ["9" * int(cells.notna().any()), ""]
        else:
            if missing_words:
                self.cells = as_text(cells).mask(as_text(cells).str.strip().str.lower().isin(missing_words), "")
            codes, self.shapes = shapes_of(as_arrow(self.cells))
        self._codes = codes.astype(np.min_scalar_type(len(self.shapes)))
        self.numbers = {shape: spelling for shape in self.shapes if (spelling := spelling_of(shape))}
        words = {shape: shape.strip().lower() for shape in self.shapes if not is_missing(shape)}
        known = {} if not truths else _ANSWERS if _ANSWERS.keys() >= set(words.values()) else _TRUTHS
        self.truths = {shape: known[word] for shape, word in words.items() if word in known}
        self.texts = set(words).difference(self.numbers, self.truths)
        self.marks = {mark for mark in ".," if all(mark in spelling.marks for spelling in self.numbers.values())}
        units = {spelling.unit for spelling in self.numbers.values()}
        # A sign may be left off some prices, but 0.12 beside 12% may be on either scale.
        scale_unclear = "%" in units and any(has_mark(shape) and "%" not in shape for shape in self.numbers)
        self.units = sorted(units if scale_unclear else units - {""})

    def where(self, test: Callable[[str], Any]) -> NDArray[np.bool_]:
        """Which cells have a shape that passes the test."""
        passed = np.array([bool(test(shape)) for shape in self.shapes], bool)
        return passed.take(self._codes) if 0 < passed.sum() < len(passed) else np.full(len(self._codes), passed.any())

    def values(self, mark: str) -> NDArray[np.float64]:
        """The numbers, read with this decimal mark; NaN for every other cell."""
        if self.is_typed:
            return pd.to_numeric(self.cells).to_numpy(np.float64, na_value=np.nan, copy=True)
        is_number, digits = self.where(self.numbers.get), as_arrow(self.cells)
        digits = digits if is_number.all() else compute.if_else(is_number, digits, None)
        for junk in (*self.units, *set("".join(self.numbers)) - {*"09eE-", mark}):
            digits = compute.replace_substring(digits, junk, "")
        if mark == "," or any("-" in shape[1:] for shape in self.numbers):
            digits = compute.ascii_rtrim(compute.replace_substring(digits, ",", "."), "-")
        values = np.require(digits.cast(pa.float64()).to_numpy(), requirements="W")
        unsigned = {shape for shape, spelling in self.numbers.items() if spelling.negative and shape[0] != "-"}
        np.copysign(values, -1, out=values, where=self.where(unsigned.__contains__))
        values[self.where(lambda shape: _ACCOUNTING_ZERO.fullmatch(shape) or shape in self.truths)] = 0
        values[self.where(self.truths.get)] = 1
        values[np.isinf(values)] = np.nan
        return values
