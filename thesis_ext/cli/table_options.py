"""The flags that settle how a file is read, for every command that reads one.

@app.command()
@series_options
def forecast(file: Path, *, reading: dict[str, Any]) -> None:
    frame, report = load_series(file, **reading)
"""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

Command = Callable[..., None]

_TABLE_FLAGS = {
    "encoding": (str, "NAME", "The file's text encoding, such as cp1251 or shift_jis."),
    "separator": (str, "CHAR", "What separates cells: one character, 'tab' or 'space'."),
    "header": (int, "LINE", "The line that holds the column names, from 1; 0 if there is none."),
    "sheet": (str, "NAME", "The sheet to read, in a workbook with several tables."),
    "decimal": (str, ".|,", "The decimal mark."),
    "missing": (list[str], "VALUE", "A word or number that means 'no value'. May be repeated."),
    "keep": (list[str], "NUMBER|all", "A number that is data although it looks like a sentinel. May be repeated."),
    "numeric": (list[str], "COLUMN", "A column of measurements that looks like labels or times. May be repeated."),
    "ignore": (list[str], "COLUMN", "A column that is not a measurement. May be repeated."),
    "columns": (list[str], "COLUMN", "Read no other columns as measurements. May be repeated."),
    "where": (list[str], "COLUMN=VALUE", "Read only the rows with this cell. May be repeated."),
}
_SERIES_FLAGS = {
    "time": (list[str], "COLUMN", "The column that holds the time. Repeat it if the time is in several."),
    "series": (list[str], "COLUMN", "A column that tells several series apart. May be repeated."),
    "date_order": (str, "dmy|mdy|ymd", "The order of day, month and year in dates such as 01/02/03."),
    "time_format": (str, "FORMAT", "The spelling of times that are not recognised, as for strptime: %d%m%Y."),
    "duplicates": (str, "mean|sum|first|last", "How to merge rows that have the same time."),
}


def table_options(command: Command) -> Command:
    """Give a command the flags of `read_table`. Those that were set arrive as the dict `reading`."""
    return _with_flags(command, _TABLE_FLAGS)


def series_options(command: Command) -> Command:
    """Give a command the flags of `read_series`. Those that were set arrive as the dict `reading`."""
    return _with_flags(command, _SERIES_FLAGS | _TABLE_FLAGS)


def _with_flags(command: Command, flags: dict[str, tuple[Any, str, str]]) -> Command:
    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        reading = {name: value for name in flags if (value := arguments.pop(name)) not in (None, [])}
        if "where" in reading:
            reading["where"] = dict(map(_condition, reading["where"]))
        command(**arguments, reading=reading)

    signature = inspect.signature(command, eval_str=True)
    parameters = [parameter for name, parameter in signature.parameters.items() if name != "reading"]
    for name, (kind, metavar, text) in flags.items():
        flag = f"--{name.replace('_', '-')}"
        panel = None if name == "series" else "Reading the file (rarely needed)"
        info = typer.Option(flag, metavar=metavar, help=text, rich_help_panel=panel)
        annotation: Any = Annotated[kind | None, info]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _condition(text: str) -> tuple[str, str]:
    column, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"--where takes COLUMN=VALUE, not {text!r}")
    return column, value
