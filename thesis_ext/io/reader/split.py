"""Splitting delimited text into cells. Arrow does it, once the rows that it would refuse are mended."""

import csv
import io
import re
from array import array

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute
from pyarrow.csv import ConvertOptions, InvalidRow, ParseOptions, ReadOptions, read_csv

from thesis_ext.io.reader.layout import Layout, extent
from thesis_ext.io.reader.sources import MAX_LINE_BYTES


def without_padding(text: bytes, separator: str) -> bytes:
    """The text without the spaces at the ends of lines and after separators. In "# x y", the # stays with the x."""
    padding = rf'(?m)("[^"]*")|^ +| +$|(\x{{{ord(separator):x}}}) +'
    text = re.sub(rb"(?m)^# +", b"#\t", text) if separator == " " else text
    return compute.replace_substring_regex(text, padding, r"\1\2").as_py()


def split_cells(
    text: bytes, line: int, separator: str, usual: int, layout: Layout
) -> tuple[pd.DataFrame, NDArray[np.int32]]:
    """The rows from `line` on, mostly of `usual` cells, made to fit and indexed by line; and their own widths."""
    width = max(usual, len(layout.names))
    mended, places, odd_widths = io.StringIO(), array("q"), array("q")
    writer = csv.writer(mended, delimiter=separator)

    def set_aside(row: InvalidRow) -> str:
        try:
            cells = next(csv.reader([row.text], delimiter=separator))
        except csv.Error:  # Arrow would only print it.
            return "error"
        writer.writerow((cells + [""] * width)[:width])
        places.append(row.number - 1)
        odd_widths.append(max(extent(cells), min(len(cells), width)))
        return "skip"

    def split(source: bytes | memoryview, count: int) -> pa.Table:
        names = list(map(str, range(width)))
        table = read_csv(
            pa.py_buffer(source),
            ReadOptions(column_names=names[:count], use_threads=False, block_size=2 * MAX_LINE_BYTES + 4096 * count),
            ParseOptions(
                delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=set_aside
            ),
            ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
        return pa.table([*table.columns, *[pa.repeat("", len(table))] * (width - count)], names)

    start = re.match(rb"(?:.*\n){%d}" % (line - 1), text).end()  # type: ignore[union-attr]
    table = split(memoryview(text)[start:], usual)
    widths = np.full(len(table) + len(places), usual, np.int32)
    if places:
        widths[places] = odd_widths
        order = np.argsort(np.r_[np.delete(np.arange(len(widths)), places), places], kind="stable")
        table = pa.concat_tables([table, split(mended.getvalue().encode(), width)]).take(order)
    cells = pd.DataFrame(dict(enumerate(map(pd.arrays.ArrowExtensionArray, table.columns))), copy=False)
    cells.index = pd.RangeIndex(line, line + len(table), name="line")
    if b'"' in text and text.count(b"\n", start, -1) >= len(table):  # Some cells span lines.
        breaks = sum(compute.count_substring(column, "\n").to_numpy() for column in table.columns)
        cells.index += np.cumsum(breaks) - breaks
        spanning = cells[breaks > 0]
        for first, row in zip(spanning.index, spanning.to_numpy().tolist(), strict=True):
            inner = (part.split(separator) for cell in row for part in cell.split("\n")[1:])
            if any(len(each) >= layout.width and layout.is_data(each) for each in inner):
                raise ValueError(f"line {first} opens a quote that is not closed")
    last_cell = table[min(int(widths[-1]), width) - 1][-1].as_py()
    if last_cell.endswith("\n") and not text.endswith((b'\n"', b'\n"\n')):  # It has run on to the end of the text.
        raise ValueError(f"line {cells.index[-1]} opens a quote that is not closed")
    return cells, widths
