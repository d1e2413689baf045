"""From a file's bytes, which may be compressed, to its text."""

import bz2
import gzip
import io
import lzma
import math
import re
import zipfile
import zlib
from pathlib import Path
from typing import IO

import charset_normalizer

from thesis_ext.io.options import option

MAX_BYTES = 512 << 20
# In order of preference. A table is nearly all digits, which is too little to rank encodings by how the text reads.
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252"]


def read_text(path: Path, encoding: str | None) -> tuple[str, str]:
    """A table's text and the name of its encoding. Raises ValueError if the file is too large, or is something else."""
    data = _read_bytes(path)
    advice = f"name its encoding, for example {option('encoding', 'cp1251')}"
    try:
        matches = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
        name = encoding or min((match.encoding for match in matches), key=_ENCODINGS.index, default="utf_8")
        text = data.decode(name).lstrip("\ufeff").rstrip("\x1a")
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"it cannot be read as text ({error}); if it is a text file, {advice}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"line {line} holds a zero byte; if it is a text file, remove that or {advice}")
    if not encoding and name == "cp1252" and re.search(r"[^\x00-\x7f\xa0]{4}", text):
        raise ValueError(f"its text is neither Unicode nor western European; {advice}")
    if not text or text.isspace():
        raise ValueError("it is empty")
    if re.match(r'\s*(?:<[!?a-z]|\{\s*"|\[\s*[\[{])', text):
        raise ValueError("it holds HTML, XML or JSON; save the table as CSV")
    return text, name.replace("_", "-")


def _read_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        try:
            if path.stat().st_size <= MAX_BYTES and len(data := _open(path, file).read(MAX_BYTES + 1)) <= MAX_BYTES:
                return data
        except (EOFError, OSError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            raise ValueError(f"it cannot be unpacked: {error}") from None
    raise ValueError(f"it holds more than {MAX_BYTES >> 20:,} MiB, which is the limit")


def _open(path: Path, file: io.BufferedReader) -> IO[bytes] | io.BufferedIOBase:
    """The file's content, unpacked if it is compressed."""
    magic = file.peek(8)
    if magic.startswith((b"PAR1", b"\xd0\xcf\x11\xe0")) or path.suffix.lower() in (".xlsx", ".xlsm", ".ods"):
        raise ValueError("it is a spreadsheet or Parquet file; save it as CSV")
    if magic.startswith(b"PK\x03\x04"):
        archive = zipfile.ZipFile(file)
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(names) != 1:
            raise ValueError(
                f"it is an archive of {len(names)} files; unpack it, or save it as CSV if it is a workbook"
            )
        return archive.open(names[0])
    for start, unpack in ((b"\x1f\x8b", gzip.open), (b"BZh9", bz2.open), (b"\xfd7zXZ", lzma.open)):
        if magic.startswith(start):
            return unpack(file)  # type: ignore[operator]
    return file
