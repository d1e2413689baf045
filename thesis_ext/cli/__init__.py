"""The `thesis-ext` command: argument parsing and printing only.

Commands import torch and the features inside their bodies, which keeps `--help` quick.
"""

import sys

import typer

from thesis_ext.cli.demo import demo
from thesis_ext.cli.forecast import forecast
from thesis_ext.cli.info import info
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


@app.callback()
def _group() -> None:
    """Makes typer ask for a command's name however few commands there are."""


def main() -> None:
    """Run the command line. Bad input ends with one line that names the cause, and exit status 1."""
    try:
        app(prog_name="thesis-ext")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
