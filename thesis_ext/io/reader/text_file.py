"""From a file's bytes, which may be compressed, to its text."""

import lzma
import math
import zlib
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import charset_normalizer
from fsspec.compression import compr
from fsspec.utils import infer_compression

from thesis_ext.io.options import option

MAX_BYTES = 512 << 20
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def read_text(path: Path, encoding: str | None) -> tuple[str, str]:
    """A table's text and the name of its encoding. Raises ValueError if the file is too large, or is not text."""
    data = _read_bytes(path)
    advice = f"save a workbook as CSV, or name the encoding, for example {option('encoding', 'cp1251')}"
    if not encoding:
        # A table is nearly all digits, too little to rank encodings by how the text reads. So that sample is cut to
        # one character, and what counts is whether the whole file decodes.
        best = charset_normalizer.from_bytes(
            data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
        ).best()
        if best is None:
            raise ValueError(f"it is not a text file, or not in Unicode or Windows-1252; {advice}")
        encoding = best.encoding
    try:
        text = data.decode(encoding).lstrip("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"it is not {encoding} text ({error})") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"line {line} holds a zero byte, so it is damaged or not a text file; {advice}")
    return text, encoding.replace("_", "-")


def _read_bytes(path: Path) -> bytes:
    unpack = compr[infer_compression(path.name)]
    with path.open("rb") as file:
        try:
            data = unpack(file, mode="rb").read(MAX_BYTES + 1)
        except (EOFError, OSError, IndexError, RuntimeError, zlib.error, lzma.LZMAError, BadZipFile) as error:
            raise ValueError(f"it cannot be unpacked: {error}") from None
    if path.suffix.lower() == ".zip":  # fsspec reads an archive's first entry, and ignores the rest.
        with ZipFile(path) as archive:
            if sum(not name.startswith("__MACOSX") for name in archive.namelist()) > 1:
                raise ValueError("it is an archive of a folder or of several files; unpack the one that you want")
    if len(data) > MAX_BYTES:
        raise ValueError(f"it holds more than {MAX_BYTES >> 20:,} MiB, which is the limit")
    return data
