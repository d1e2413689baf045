"""What a driver hands back, and the two files it becomes: results.json and table.md."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thesis_ext.io.atomic import atomic_path

Cell = str | float | None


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
        """Write both files atomically. The JSON is strict: NaN becomes null, and infinities "inf" and "-inf"."""
        document = _plain({"settings": settings, "results": self.results, "tables": self.tables})
        texts = {
            "results.json": json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False) + "\n",
            "table.md": "\n".join(table.markdown() for table in self.tables),
        }
        for name, text in texts.items():
            with atomic_path(folder / name) as temporary:
                temporary.write_text(text, encoding="utf-8")


def _cell_text(cell: Cell) -> str:
    if cell is None:
        return "–"
    if isinstance(cell, str):
        return cell
    if isinstance(cell, int) or abs(cell) >= 1000:
        return f"{cell:,.0f}".replace("inf", "∞")
    return f"{cell:.4g}"


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value
