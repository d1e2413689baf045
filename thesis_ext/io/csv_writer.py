"""Writing a table that is safe to open in a spreadsheet."""

import re

import pandas as pd

from thesis_ext.io.atomic import StrPath, atomic_path

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMERAL = r"\d+(?:,\d{2,3})*(?:\.\d*)?|\d+(?:\.\d{3})*(?:,\d*)?|[.,]\d+"
# A signed number or a dash. A plus before eight digits or more is a phone number, from which a spreadsheet drops it.
_HARMLESS = re.compile(rf"\s*(?:(?!\+\d{{8,}}\s*$)[+-]?(?:{_NUMERAL})(?:[eE][+-]?\d+)?%?|-+)\s*")


def write_csv(frame: pd.DataFrame, path: StrPath, *, index: bool = False, header: bool = True) -> None:
    """Write `frame` as UTF-8 CSV, whole or not at all; a name such as `x.csv.gz` compresses it.

    A header or cell that a spreadsheet would run as a formula gets a leading apostrophe, so it stays text.
    Numbers, negative ones too, are written in full and unmarked. `index=True` writes the index first.
    """
    safe = frame.reset_index(allow_duplicates=True) if index else frame.copy(deep=False)
    for position, dtype in enumerate(safe.dtypes):
        if dtype.kind not in "biufmM":
            cells = [_as_text(cell) for cell in safe.iloc[:, position]]
            safe.isetitem(position, pd.Series(cells, dtype=object).to_numpy())
    safe.columns = pd.Index([_as_text(str(name)) for name in safe.columns])
    with atomic_path(path) as temporary:
        # The csv module quotes a cell for the characters of its line ending, so this ending covers both.
        safe.to_csv(temporary, index=False, header=header, encoding="utf-8", lineterminator="\r\n")


def _as_text(cell: object) -> object:
    if isinstance(cell, str) and _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell):
        return f"'{cell}"
    return cell
