"""The options that settle what a file leaves open. Each is a keyword in Python and a flag on the command line."""

import math
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict, get_args

from thesis_ext._checks import whole_number
from thesis_ext.io.columns import find_columns

DateOrder = Literal["dmy", "mdy", "ymd"]
Duplicates = Literal["mean", "sum", "first", "last"]
Marker = str | float  # A word or number that means "no value".
Markers = Mapping[str, Sequence[Marker]]  # By column.
Missing = Markers | Sequence[Marker] | Marker | None
Keep = Sequence[float] | float | Literal["all", "warn"] | None
Names = Sequence[str] | str | None


class TableOptions(TypedDict, total=False):
    """Keywords of `read_table` and `read_series`. One that is absent or None is worked out from the file.

    Each is also a flag of the commands, which is repeated to give several values. Column names match whatever their
    case or padding.

    Attributes:
        encoding: Needed for any but UTF-8, Windows-1252, or UTF-16 or UTF-32 with a byte-order mark.
        separator: One character, "tab" or "space". Commas, semicolons, tabs, bars and spaces are detected.
        header: The line that holds the names, from 1. With 0 there is none, and the columns are "column 1", and so on.
        decimal: The decimal mark, "." or ",".
        sheet: The sheet to read, in a workbook with several tables.
        missing: More words and numbers that mean "no value", as a list for all columns or, in Python, a dict by column.
        keep: Numbers that are data although they look like a sentinel value. "all" keeps every one, and "warn" does so
            with a warning.
        numeric: Columns that are measurements although they look like identifiers or times. Identifiers are whole
            numbers under a name such as "id" or "zip", numbers of 16 digits or more, row counters and, without a time
            axis, numbers with leading zeros.
        ignore: Columns that are not measurements.
        columns: The only columns that are measurements.
        where: Read only the rows with these cells, as in `{"city": "Oslo"}` or `--where city=Oslo`.
    """

    encoding: str | None
    separator: str | None
    header: int | None
    decimal: str | None
    sheet: str | None
    missing: Missing
    keep: Keep
    numeric: Names
    ignore: Names
    columns: Names
    where: Mapping[str, str] | None


class SeriesOptions(TableOptions, total=False):
    """Keywords of `read_series`, besides those of `TableOptions`.

    Attributes:
        time: The column or columns that hold the time. Of several columns of dates, the default is the first with a
            name such as "date" or "time".
        date_order: "dmy", "mdy" or "ymd", for dates that all fit more than one order.
        time_format: A spelling of times that is not recognised, as for `strptime`. Several columns are joined by a
            space.
        series: The column or columns that tell several series apart. The index is then (*series, time), with the keys
            as text.
        duplicates: How rows with the same time are merged: "mean", "sum", "first" or "last".
    """

    time: Names
    date_order: DateOrder | None
    time_format: str | None
    series: Names
    duplicates: Duplicates | None


def option(keyword: str, value: str | float) -> str:
    """Spell an option both ways, for an error message: `date_order='dmy' (--date-order dmy)`."""
    text = value if isinstance(value, str) else f"{value:.10g}"
    return f"{keyword}={repr(value) if value is text else text} (--{keyword.replace('_', '-')} {shlex.quote(text)})"


def as_list(value: Any) -> list[str]:
    """The values of an option that takes one or many, as text."""
    if value is None:
        return []
    return [str(item) for item in value] if isinstance(value, Iterable) and not isinstance(value, str) else [str(value)]


def as_markers(value: Any) -> list[Marker]:
    """The values of an option that takes one or many, as floats where they are numbers."""

    def convert(text: str) -> Marker:
        try:
            return float(text) if math.isfinite(float(text)) else text
        except ValueError:
            return text

    return list(map(convert, as_list(value)))


def as_numbers(value: Any) -> list[float]:
    """The numbers among an option's values."""
    return [marker for marker in as_markers(value) if isinstance(marker, float)]


def markers_by_column(missing: Missing, columns: Sequence[str]) -> dict[str, list[Marker]]:
    """What `missing` says of each of `columns`."""
    if not isinstance(missing, Mapping):
        return dict.fromkeys(columns, as_markers(missing))
    given = dict(zip(find_columns(columns, missing), missing.values(), strict=True))
    return {name: as_markers(given.get(name)) for name in columns}


def missing_words(missing: Missing) -> set[str]:
    """The words that `missing` names for any column, in lower case."""
    groups = missing.values() if isinstance(missing, Mapping) else [missing]
    return {each.strip().lower() for group in groups for each in as_markers(group) if isinstance(each, str)} - {""}


def as_fitted(columns: Sequence[str] | None, markers: Markers, kept: Keep = None, /, **options: Any) -> Any:
    """Reading options for new rows of a fitted model: its columns, and its markers and no others.

    A few new rows are poor evidence, so another likely sentinel is only warned of, unless the fit `kept` it.
    `options` may add markers with `missing`, or take some away with `keep`.
    """
    given, keep = options.get("missing"), as_markers(options.get("keep"))
    if columns:
        added = markers_by_column(given, columns)
        given = {
            name: [each for each in as_markers(markers.get(name)) if each not in keep] + added[name] for name in columns
        }
    return {
        **options,
        "columns": columns or options.get("columns"),
        "missing": given,
        "keep": ["warn", *as_markers(kept), *keep],
    }


def as_saved(value: Any) -> Any:
    """Settings as plain values for a model file: NumPy's numbers become Python's, and any collection a list."""
    if isinstance(value, Mapping):
        return {str(key): as_saved(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(map(as_saved, value)) if isinstance(value, Iterable) and not isinstance(value, str) else value


def separator_of(options: TableOptions) -> str | None:
    """The character that the option `separator` names."""
    given = options.get("separator")
    separator = {"tab": "\t", "\\t": "\t", "space": " "}.get((given or "").lower(), given)
    if separator is not None and (len(separator) != 1 or separator in '"\r\n\0'):
        raise ValueError(f"separator (--separator) must be one character, 'tab' or 'space', not {separator!r}")
    return separator


def check_options(options: Mapping[str, object], known: type) -> None:
    """Refuse a misspelt keyword, and a value outside an option's choices."""
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(known.__annotations__)}")
    choices = {"decimal": (".", ","), "date_order": get_args(DateOrder), "duplicates": get_args(Duplicates)}
    for keyword, allowed in choices.items():
        if options.get(keyword) not in (None, *allowed):
            raise ValueError(f"{keyword} must be one of {', '.join(map(repr, allowed))}, not {options[keyword]!r}")
    if words := [
        word for word in as_markers(options.get("keep")) if isinstance(word, str) and word not in ("all", "warn")
    ]:
        raise ValueError(f"keep (--keep) takes numbers, 'all' or 'warn', not {words[0]!r}")
    if options.get("header") is not None:
        whole_number("header (--header)", options["header"], 0, 10**6)
