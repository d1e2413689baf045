"""What a driver hands back, and the two files it becomes: results.json and table.md."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thesis_ext.io.atomic import atomic_paths
from thesis_ext.io.json_file import has_keys, strict_json

Cell = str | float | None
FILES = RESULTS, TABLE = "results.json", "table.md"


@dataclass(frozen=True)
class Table:
    """Our figures beside the thesis's. Floats are shown to four significant digits, and None as a dash."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()

    def text_rows(self) -> list[list[str]]:
        """The rows as they are shown."""
        return [[_cell_text(cell) for cell in row] for row in self.rows]

    def markdown(self) -> str:
        """The table as a section of a Markdown page."""
        grid = [self.columns, ["---"] * len(self.columns), *self.text_rows()]
        lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in grid]
        return "\n\n".join([f"## {self.title}", "\n".join(lines), *self.notes]) + "\n"


@dataclass(frozen=True)
class Report:
    """A driver's tables, and its results in full: nested JSON values, dataclasses, arrays and tensors."""

    tables: Sequence[Table]
    results: Mapping[str, Any]

    def write(self, folder: Path, settings: Mapping[str, Any]) -> None:
        """Write both files, together or not at all."""
        record = {"settings": settings, "results": self.results, "tables": self.tables}
        with atomic_paths([folder / name for name in FILES]) as (results, table):
            results.write_text(strict_json(record), encoding="utf-8")
            table.write_text("\n".join(each.markdown() for each in self.tables), encoding="utf-8")


def is_result(path: Path) -> bool:
    """Whether one of `FILES` is an earlier report's."""
    return has_keys(path.with_name(RESULTS), {"settings", "results", "tables"})


def _cell_text(cell: Cell) -> str:
    if cell is None:
        return "–"
    if isinstance(cell, str):
        return cell
    if isinstance(cell, int) or abs(cell) >= 1000:
        return f"{cell:,.0f}".replace("inf", "∞")
    return f"{cell:.4g}"
