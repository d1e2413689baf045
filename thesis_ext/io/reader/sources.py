"""Opening a file: text, which may be compressed; a workbook's sheet, as text; or Parquet, whose columns have types."""

import io
import lzma
import math
import re
import zlib
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import charset_normalizer
import pandas as pd
import pyarrow as pa
from fsspec.compression import compr
from fsspec.utils import infer_compression
from pyarrow import parquet
from python_calamine import CalamineError

from thesis_ext.io.columns import find_column, listing
from thesis_ext.io.options import option

MAX_BYTES, MAX_LINE_BYTES, MAX_COLUMNS, MAX_CELLS = 512 << 20, 1 << 20, 1 << 15, 1 << 28
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"it is past the limit of {limit:,} {what}")


def read_text(path: Path, encoding: str | None) -> tuple[bytes, str]:
    """A file's text in UTF-8 with Unix line ends, and the name of its own encoding."""
    data = _read_bytes(path)
    advice = f"save it as CSV or .xlsx, or name the encoding, for example {option('encoding', 'cp1251')}"
    if not encoding:
        # A table is nearly all digits, too little to rank encodings by how the text reads. So that sample is cut to
        # one character, and what counts is whether the whole file decodes.
        best = charset_normalizer.from_bytes(
            data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
        ).best()
        if best is None:
            raise ValueError(f"it is not a text file in Unicode or Windows-1252; {advice}")
        encoding, best = best.encoding, None  # The match holds a copy of the text.
    try:
        data = data.decode(encoding).lstrip("\ufeff").encode()
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"it is not {encoding} text ({error})") from None
    if b"\0" in data:
        line = data.count(b"\n", 0, data.index(b"\0")) + 1
        raise ValueError(f"line {line} holds a zero byte, so it is damaged or not a text file; {advice}")
    if b"\r" in data:
        data = data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data, encoding.replace("_", "-")


def _read_bytes(path: Path) -> bytes:
    data, line = io.BytesIO(), 0  # And the bytes of the line that runs on into the next block.
    with path.open("rb") as raw:
        try:
            file = compr[infer_compression(path.name)](raw, mode="rb")
            for block in iter(lambda: file.read(MAX_LINE_BYTES), b""):
                first = re.search(rb"[\r\n]|\Z", block).start()  # type: ignore[union-attr]
                check_limit(line + first, MAX_LINE_BYTES, "bytes in a line")
                line = len(block) - 1 - max(block.rfind(b"\n"), block.rfind(b"\r")) + line * (first == len(block))
                data.write(block)
                check_limit(data.tell(), MAX_BYTES, "bytes")
        except (EOFError, OSError, IndexError, RuntimeError, zlib.error, lzma.LZMAError, BadZipFile) as error:
            raise ValueError(f"it cannot be unpacked: {error}") from None
    if path.suffix.lower() == ".zip":  # fsspec reads an archive's first entry, and ignores the rest.
        with ZipFile(path) as archive:
            if sum(not name.startswith("__MACOSX") for name in archive.namelist()) > 1:
                raise ValueError("it is an archive of a folder or of several files; unpack the one that you want")
    return data.getvalue()


def read_workbook(path: Path, sheet: str | None, decimal: str) -> tuple[bytes, str, set[str]]:
    """The sheet named, or else the only one with a table, as CSV with this decimal mark; and the sheet's name.

    Last come its numbers with three decimals, such as 1.234, which as text could be taken for thousands.
    """
    try:
        with ZipFile(path) as archive:
            check_limit(sum(entry.file_size for entry in archive.infolist()), MAX_BYTES, "bytes")
        sheets = pd.read_excel(path, None, header=None, dtype=object, na_filter=False, engine="calamine")
    except (BadZipFile, CalamineError) as error:
        raise ValueError(f"it is not a workbook, or is damaged or locked ({error})") from None
    tables = [name for name, cells in sheets.items() if _holds_table(cells)] or list(sheets)[:1]
    if sheet is None and len(tables) > 1:
        raise ValueError(f"it has the sheets {listing(tables)}; choose one, as with {option('sheet', tables[0])}")
    sheet = find_column(sheets, tables[0] if sheet is None else sheet, what="sheet")

    decimals: set[str] = set()

    def spell(cell: object) -> object:
        if not isinstance(cell, float):
            return cell
        text = str(cell).replace(".", decimal)
        if text[-4:-3] == decimal:
            decimals.add(text)
        return text

    return sheets[sheet].map(spell).to_csv(header=False, index=False, lineterminator="\n").encode(), sheet, decimals


def _holds_table(cells: pd.DataFrame) -> bool:
    """A single column is a table if it is mostly numbers, unlike a sheet of notes."""
    numbers = (isinstance(cell, int | float) for cell in cells.to_numpy().flat)
    return min(cells.shape) > 1 or (len(cells) > 1 and 2 * sum(numbers) > len(cells))


def read_parquet(path: Path) -> pd.DataFrame:
    """The file's columns, after those of its index unless that only counts the rows from 0 or 1."""
    try:
        metadata = parquet.read_metadata(path)
        check_limit(metadata.num_columns, MAX_COLUMNS, "columns")
        check_limit(metadata.num_rows * metadata.num_columns, MAX_CELLS, "cells")
        frame = pd.read_parquet(path, dtype_backend="numpy_nullable")  # Whole numbers with gaps keep their digits.
        if not isinstance(frame.index, pd.RangeIndex):  # But those types turn an index of periods into numbers.
            frame.index = pd.read_parquet(path, columns=[]).index
    except (pa.ArrowException, OSError, LookupError, TypeError) as error:  # The last two: pandas' part of the schema.
        if getattr(error, "errno", None):  # The system's own refusal. Arrow's OSError for a damaged page has no number.
            raise
        raise ValueError(f"it is not a Parquet file, or is damaged ({error})") from None
    if frame.columns.nlevels > 1:
        frame.columns = pd.Index([" ".join(map(str, levels)).strip() for levels in frame.columns])
    is_bare = frame.index.name is None and frame.index.dtype.kind in "iu"
    is_count = is_bare and any(frame.index.equals(pd.RangeIndex(first, first + len(frame))) for first in (0, 1))
    if is_bare and "Unnamed: 0" not in frame:  # As in a CSV file, where that name marks identifiers.
        frame = frame.rename_axis("Unnamed: 0")
    frame = frame.reset_index(drop=is_count, allow_duplicates=True).rename(columns=str)
    if not frame.columns.is_unique:
        raise ValueError(f"several columns are called {listing(frame.columns[frame.columns.duplicated()])}")
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))
