"""An account of how a file was read."""

from dataclasses import asdict, dataclass, field
from typing import Any

from thesis_ext.io.columns import listing

_MOST_SHOWN = 8


@dataclass
class Report:
    """How a file was read. `str(report)` is plain text for people, and `as_dict()` is ready for JSON."""

    file: str
    encoding: str
    separator: str
    header_line: int  # From 1; 0 if the file has no header.
    rows: int = 0  # Rows of data in the file, before any with the same time are merged.
    columns: list[str] = field(default_factory=list)  # Those read as numbers.
    missing: dict[str, int] = field(default_factory=dict)  # Cells without a value, for each column that has any.
    missing_codes: dict[str, list[float]] = field(default_factory=dict)  # Numbers found to mean "no value".
    left_out: dict[str, str] = field(default_factory=dict)  # Why each other column was not read as numbers.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # Notes on rows of data that were merged or skipped.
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

    def describe_codes(self) -> list[str]:
        """One sentence for each number that was taken to mean "no value"."""
        codes = sorted({code for found in self.missing_codes.values() for code in found})
        return [
            f"{code:.10g} was read as missing in "
            f"{listing(name for name, found in self.missing_codes.items() if code in found)}; "
            f"if it is data, pass keep={code:.10g} (--keep={code:.10g})"
            for code in codes
        ]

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
        lines += [("missing code", sentence) for sentence in self.describe_codes()]
        left_out = _brief([f"{name} ({reason})" for name, reason in self.left_out.items()])
        lines.append(("left out", left_out or "none"))
        lines += [("note", note) for note in self.notes + self.warnings]
        separator = f"separator {self.separator!r}" if self.separator else "one column"
        title = f"Read {self.file} ({self.encoding}, {separator}, {header})"
        return "\n".join([title, *(f"  {label:<14} {text}" for label, text in lines)])


def _brief(items: list[str]) -> str:
    rest = len(items) - _MOST_SHOWN
    return ", ".join(items[:_MOST_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")
