"""The `thesis-ext` command: argument parsing and printing only.

Commands import torch and the features inside their bodies, which keeps `--help` quick.
"""

import re
import sys

import typer

from thesis_ext.cli.demo import demo
from thesis_ext.cli.forecast import forecast
from thesis_ext.cli.info import info
from thesis_ext.cli.printing import printing_warnings, say
from thesis_ext.cli.reproduce import reproduce
from thesis_ext.cli.surface import fit, project

app = typer.Typer(
    help="Manifold projection, information-bottleneck forecasting and generalization bounds.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo)
app.command()(info)
app.command()(fit)
app.command()(project)
app.command()(forecast)
app.command()(reproduce)


def main() -> None:
    """Run the command line. Bad input ends with one line that names the cause, and exit status 1."""
    try:
        with printing_warnings():
            app(prog_name="thesis-ext")
    except (ValueError, OSError, MemoryError, RuntimeError) as error:
        # Torch reports a failed allocation as a RuntimeError.
        is_memory = isinstance(error, MemoryError) or re.search("out of memory|allocate memory", str(error))
        if isinstance(error, RuntimeError) and not is_memory:
            raise
        cause = f"there is not enough memory for this job. {error}" if is_memory else str(error)
        say(f"error: {' '.join(cause.splitlines())}", err=True)
        sys.exit(1)
