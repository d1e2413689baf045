"""A surface's data in files: .npy arrays and MNIST's idx files, mapped or streamed where possible, and tables."""

import gzip
import math
import tokenize
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from thesis_ext._distributed import World
from thesis_ext._progress import progress_bar
from thesis_ext.io.atomic import atomic_path
from thesis_ext.io.columns import listing
from thesis_ext.io.csv_writer import write_csv
from thesis_ext.io.options import as_fitted
from thesis_ext.io.table import read_cells_and_numbers
from thesis_ext.surface.categories import find_categories, label_columns, position_of
from thesis_ext.surface.inputs import Input
from thesis_ext.surface.model import SurfaceModel
from thesis_ext.surface.rows import blocks
from thesis_ext.surface.scaling import Array
from thesis_ext.surface.text_table import TextTable

Answer = Literal["points", "imputed", "latents", "residuals", "scores"]
_NARROWEST_BLOCK = 256  # However narrow the rows, a block is a moment's work.


@dataclass(frozen=True)
class Source:
    """A file's rows, as `SurfaceModel` takes them. For a table, `rows` holds its numbers and its labels."""

    rows: Array | pd.DataFrame
    description: str
    table: TextTable | None = None


def read_source(path: Path, reading: dict[str, Any], model: SurfaceModel | None = None) -> Source:
    """Read an array or a table, whichever the file's first bytes show. To project it, give the `model`."""
    head = _first_bytes(path)
    if not head.startswith((b"\x93NUMPY", b"\x00\x00\x08")):
        if path.suffix.lower() in (".npy", ".npz", ".pt", ".safetensors"):
            raise ValueError(f"{path} is not a .npy array, an idx file or a table; save one array with numpy.save")
        return _read_table(path, reading, model)
    if reading:
        raise ValueError(f"--{min(reading)} is for tables, and {path} holds an array")
    array = _read_array(path, is_npy=head.startswith(b"\x93"))
    if array.ndim < 2 or array.size == 0 or array.dtype.kind not in "biuf":
        raise ValueError(f"expected rows of numbers in {path}, got {array.dtype} of shape {array.shape}")
    shape = " × ".join(map(str, array.shape[1:]))
    return Source(array, f"Read {path}: {len(array):,} rows of {shape}, {array.dtype}")


def _first_bytes(path: Path) -> bytes:
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"there is no file at {path}")
    if not path.is_file():  # A pipe can be read only once.
        return b""
    with suppress(gzip.BadGzipFile, EOFError, zlib.error), gzip.open(path) as packed:
        return packed.read(6)
    with path.open("rb") as file:
        return file.read(6)


def _read_array(path: Path, is_npy: bool) -> Array:
    if not is_npy:
        from thesis_ext.io.mnist import read_idx

        return read_idx(path)
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError, OverflowError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise ValueError(f"{path} is compressed, cut short, or not an array of numbers ({error})") from error


def _read_table(path: Path, reading: Any, model: SurfaceModel | None) -> Source:
    options = reading if model is None else as_fitted(model.columns_, model.markers_, **reading)
    cells, numbers, report = read_cells_and_numbers(path, options)
    if numbers.empty:
        raise ValueError(f"{path} has no columns of numbers{report.why_left_out()}")
    if model is None:
        labels = label_columns(report)
    else:
        labels = [cells.columns[at] for name in model.categories_ if (at := position_of(cells, name)) is not None]
    rows = pd.concat([numbers, cells[labels].astype("category")], axis=1)
    used = list(find_categories(rows, report)) if model is None else labels
    account = replace(report, left_out={name: why for name, why in report.left_out.items() if name not in used})
    if used:
        account.notes = [*report.notes, f"read as categories: {listing(used)}"]
    return Source(rows, str(account), TextTable(cells, numbers, report))


def wants_table(out: Path, source: Source) -> bool:
    """Whether to write CSV rather than .npy: as the name says, or else like the input."""
    name = out.name.lower()
    if name.endswith((".csv", ".txt", ".csv.gz", ".csv.bz2", ".csv.xz", ".csv.zip")):
        return True
    if out.suffix and not name.endswith(".npy"):
        raise ValueError(f"expected the output's name to end in .npy or .csv, got {out}")
    return not out.suffix and source.table is not None


def write_answers(model: SurfaceModel, source: Source, answer: Answer, out: Path, world: World) -> int:
    """Have the processes answer blocks of rows in index, and the leader write them whole or not at all.

    Returns, to the leader, the number of rows that were flagged, for "scores", or else that have no answer.
    """
    as_table, rows = wants_table(out, source), source.rows
    world.require_same("model", [model.offset_, model.scaling_.mean, *model.layer_.parameters()])
    if world.size > 1:
        data = Input.of(rows, {"columns": model.columns_, "keep": "all"})
        world.require_same("rows", data.parts(model.categories_))
    method = _method(model, answer, as_table)
    parts = blocks(len(rows), max(_NARROWEST_BLOCK, math.prod(rows.shape[1:])), at_least=world.size)
    results = world.map(lambda part: method(rows.iloc[part] if isinstance(rows, pd.DataFrame) else rows[part]), parts)
    if not world.is_rank_zero:
        return sum(1 for _ in results)
    noted = 0

    def tally(result: Any) -> Any:
        nonlocal noted
        advance()
        is_frame = isinstance(result, pd.DataFrame) and answer != "scores"
        numbers = result.select_dtypes("number") if is_frame else result
        if answer == "scores":
            noted += int((np.asarray(result["score"] if as_table else result) < model.offset_).sum())
        else:
            noted += int(np.isnan(np.asarray(numbers)).reshape(len(result), -1).all(1).sum())
        return result if as_table else numbers

    with progress_bar("Projecting", len(parts)) as advance:
        if as_table:
            _write_table(map(tally, results), source.table, answer, out)
        else:
            _write_array(map(np.asarray, map(tally, results)), len(rows), out)
    return noted


def _method(model: SurfaceModel, answer: Answer, as_table: bool) -> Callable[[Any], Any]:
    methods: dict[Answer, Callable[[Any], Any]] = {
        "points": model.project,
        "imputed": model.impute,
        "residuals": model.residuals,
        "latents": model.transform,
        "scores": model.explain if as_table else model.score_samples,
    }
    return methods[answer]


def _write_array(parts: Iterable[Array], rows: int, out: Path) -> None:
    """Appending keeps memory flat, and a full disk is then an error rather than the signal that a memory map gets."""
    parts = iter(parts)
    first = next(parts)
    header = {"descr": first.dtype.str, "fortran_order": False, "shape": (rows, *first.shape[1:])}
    with atomic_path(out) as temporary, temporary.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for part in chain([first], parts):
            file.write(part.astype(first.dtype, copy=False).tobytes())


def _write_table(parts: Iterable[Any], table: TextTable | None, answer: Answer, out: Path) -> None:
    frames = (part if isinstance(part, pd.DataFrame) else pd.DataFrame(part.reshape(len(part), -1)) for part in parts)
    frame = pd.concat(frames, ignore_index=True)
    if answer == "latents":
        frame.columns = pd.Index([f"latent {index + 1}" for index in range(frame.shape[1])])
    if table is None:
        return write_csv(frame, out, header=answer in ("latents", "scores"))
    if answer in ("latents", "scores"):
        return write_csv(table.with_added(frame), out)
    return write_csv(table.with_numbers(frame), out, header=table.report.header_line > 0)
