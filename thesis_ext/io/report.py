"""An account of how a file was read."""

from dataclasses import asdict, dataclass, field
from typing import Any, SupportsIndex

import pandas as pd

from thesis_ext._terminal import printable
from thesis_ext.io.columns import listing

_MOST_SHOWN = 8


@dataclass
class Report:
    """How a file was read. `str(report)` is plain text for people, and `as_dict()` is ready for JSON."""

    file: str = ""  # Empty for a DataFrame.
    sheet: str = ""
    encoding: str = ""  # Of a text file.
    separator: str = ""
    header_line: int = 0  # From 1; 0 if the file has no header.
    rows: int = 0  # Rows of data in the file, before any with the same time are merged.
    columns: list[str] = field(default_factory=list)  # Those read as numbers.
    missing: dict[str, int] = field(default_factory=dict)  # Cells without a value, for each column that has any.
    markers: dict[str, list[str | float]] = field(default_factory=dict)  # Given or found to mean "no value" there.
    left_out: dict[str, str] = field(default_factory=dict)  # Why each other column was not read as numbers.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # Notes on values that were blanked, merged or skipped.
    time_columns: list[str] = field(default_factory=list)
    step: str | None = None
    start: str | None = None
    end: str | None = None
    gaps: int = 0  # Places where one or more steps have no row.
    absent_steps: int = 0
    duplicates: int = 0  # Rows merged into another with the same time.

    def as_dict(self) -> dict[str, Any]:
        """The fields as plain values."""
        return asdict(self)

    def skipped(self, what: str, lines: list[int], had_values: bool = False) -> None:
        """Note that these lines, if there are any, were skipped."""
        if lines:
            (self.warnings if had_values else self.notes).append(f"skipped lines {what}: {listing(lines)}")

    def why_left_out(self) -> str:
        """The reasons for the first columns, to end a message with."""
        return "".join(f"; {name!r}: {why}" for name, why in list(self.left_out.items())[:_MOST_SHOWN])

    def __str__(self) -> str:
        header = f"header on line {self.header_line}" if self.header_line else "no header"
        lines = [("rows", f"{self.rows:,}, with {len(self.columns):,} numeric column{'s' * (len(self.columns) != 1)}")]
        if self.time_columns:
            lines += [
                ("time column", f"{' + '.join(self.time_columns)}, from {self.start} to {self.end}"),
                ("step", self.step or "unknown"),
                ("gaps", f"{self.gaps:,} (steps with no row: {self.absent_steps:,})" if self.gaps else "none"),
                ("duplicates", f"{self.duplicates:,}" if self.duplicates else "none"),
            ]
        missing = _brief([f"{name}: {count:,}" for name, count in self.missing.items()])
        lines.append(("missing cells", f"{sum(self.missing.values()):,} ({missing})" if self.missing else "none"))
        left_out = _brief([f"{name} ({reason})" for name, reason in self.left_out.items()])
        lines.append(("left out", left_out or "none"))
        lines += [("note", note) for note in self.notes + self.warnings]
        separator = f"separator {self.separator!r}" if self.separator else "one column"
        form = f"{self.encoding}, {separator}" if self.encoding else f"sheet {self.sheet!r}"
        title = f"Read {self.file}" + (f" ({form}, {header})" if self.encoding or self.sheet else "")
        return printable("\n".join([title, *(f"  {label:<14} {text}" for label, text in lines)]))


def place_of(index: pd.Index, row: SupportsIndex) -> str:
    """A row as its reader knows it: by its line in a file, or by its label in a DataFrame."""
    return f"{'line' if index.name == 'line' else 'row'} {index[row.__index__()]}"


def cell_error(cells: pd.Series, row: SupportsIndex, problem: str) -> ValueError:
    """An error that says where a cell is and what it holds."""
    text = str(cells.iloc[row.__index__()])[:60]
    return ValueError(f"{place_of(cells.index, row)}, column {cells.name!r}: {text!r} {problem}")


def _brief(items: list[str]) -> str:
    rest = len(items) - _MOST_SHOWN
    return ", ".join(items[:_MOST_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")
