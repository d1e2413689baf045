"""`thesis-ext reproduce`: run one of the thesis's experiments."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from thesis_ext._checks import usable_device
from thesis_ext._terminal import printable
from thesis_ext.cli.printing import say

if TYPE_CHECKING:
    from thesis_ext.experiments.harness import Mode
    from thesis_ext.experiments.report import Table


class Experiment(StrEnum):
    """Each value names a driver in `thesis_ext.experiments`."""

    BOUNDS = "bounds"
    CURVES = "curves"
    MNIST = "mnist"
    SIMULATED = "simulated"
    WEATHER = "weather"
    STOCKS = "stocks"


def reproduce(
    name: Annotated[Experiment, typer.Argument(case_sensitive=False, help="The experiment to run.")],
    data: Annotated[
        Path | None, typer.Option(help="The folder of the experiment's data. Without it, MNIST is downloaded.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The output folder.", show_default="results/NAME")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Seeds every random draw.")] = 0,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N. The bounds always use the CPU.")] = "cpu",
    quick: Annotated[bool, typer.Option("--quick", help="A short run, with rougher figures.")] = False,
    thesis: Annotated[bool, typer.Option("--thesis", help="The full schedules, which take much longer.")] = False,
) -> None:
    """Run an experiment of the thesis, and write its plots, JSON and a table of our figures beside the thesis's.

    Give the same command again to resume a stopped run from the stages it finished.

    In results.json, NaN is null and infinity is "inf".
    """
    if quick and thesis:
        raise ValueError("--quick and --thesis exclude each other; give one of them")
    from thesis_ext.experiments.harness import Run, run_experiment

    mode: Mode = "quick" if quick else "thesis" if thesis else "default"
    out = out or Path("results", name.value if mode == "default" else f"{name.value}-{mode}")
    run = Run(out, data, seed, usable_device(device), mode, log=lambda line: say(line, err=True))
    for table in run_experiment(name.value, run).tables:
        _print_table(table)
    say(f"\nWrote results.json, table.md and the plots to {out}")


def _print_table(table: "Table") -> None:
    import rich.box
    import rich.console
    import rich.table

    console = rich.console.Console(markup=False, emoji=False, highlight=False)
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in table.columns:
        grid.add_column(column, overflow="fold")
    for row in table.text_rows():
        grid.add_row(*map(printable, row))
    console.print(printable(f"\n{table.title}"), style="bold")
    console.print(grid)
    for note in table.notes:
        console.print(printable(note))
