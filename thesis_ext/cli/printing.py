"""Everything that the commands print goes through here, since much of it comes from files."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from thesis_ext._terminal import printable


def say(text: str, *, err: bool = False) -> None:
    """Print a line, with its control characters escaped."""
    typer.echo(printable(text), err=err)


@contextmanager
def printing_warnings() -> Iterator[None]:
    """Print each warning once, as a plain line on standard error."""
    seen = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in seen:
            seen.add(str(message))
            say(f"warning: {message}", err=True)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
