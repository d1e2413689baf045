"""The options that settle what a file leaves open. Each is a keyword in Python and a flag on the command line."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict, get_args

DateOrder = Literal["dmy", "mdy", "ymd"]
Duplicates = Literal["mean", "sum", "first", "last"]


class TableOptions(TypedDict, total=False):
    """Keywords of `read_table`. One that is absent or None is worked out from the file."""

    encoding: str | None
    separator: str | None  # One character, "tab" or "space".
    header: int | None  # The line that holds the names, from 1; 0 if there is none.
    decimal: str | None  # "." or ",".
    missing: Sequence[str | float] | str | float | None  # More words and numbers that mean "no value".
    keep: Sequence[float] | float | None  # Numbers that are data although they look like a code for "no value".
    numeric: Sequence[str] | str | None  # Columns that are measurements, whatever they look like.
    ignore: Sequence[str] | str | None  # Columns that are not measurements.
    where: Mapping[str, str] | None  # Read only the rows with these cells.


class SeriesOptions(TableOptions, total=False):
    """Keywords of `read_series`, besides those of `read_table`."""

    time: Sequence[str] | str | None  # The column, or columns, that hold the time.
    date_order: DateOrder | None
    time_format: str | None  # As for strptime, for a spelling that is not recognised.
    duplicates: Duplicates | None  # How rows with the same time are merged.


def option(keyword: str, value: str | int) -> str:
    """Spell an option both ways, for an error message: `date_order='dmy' (--date-order dmy)`."""
    return f"{keyword}={value!r} (--{keyword.replace('_', '-')} {shlex.quote(str(value))})"


def as_list(value: Sequence[str | float] | str | float | None) -> list[str]:
    """The values of an option that takes one or many, as text."""
    if value is None:
        return []
    return [str(value)] if isinstance(value, str | int | float) else [str(item) for item in value]


def check_options(options: Mapping[str, object], known: type) -> None:
    """Refuse a misspelt keyword, and a value outside an option's choices."""
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(known.__annotations__)}")
    choices = {"decimal": (".", ","), "date_order": get_args(DateOrder), "duplicates": get_args(Duplicates)}
    for keyword, allowed in choices.items():
        if options.get(keyword) not in (None, *allowed):
            raise ValueError(f"{keyword} must be one of {', '.join(map(repr, allowed))}, not {options[keyword]!r}")
