"""`thesis-ext fit` and `thesis-ext project`: learn a surface from a file, and project files onto it."""

import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from thesis_ext._checks import usable_device
from thesis_ext.cli.printing import say
from thesis_ext.cli.table_options import table_options

if TYPE_CHECKING:
    from thesis_ext.surface.model import SurfaceModel

Data = Annotated[Path, typer.Argument(help="A table such as a CSV file, a .npy array, or one of MNIST's idx files.")]
Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")]
_MOST_LISTED = 60


class Scale(StrEnum):
    AUTO = "auto"
    STANDARD = "standard"
    RANGE = "range"
    NONE = "none"


class Answer(StrEnum):
    POINTS = "points"
    IMPUTED = "imputed"
    RESIDUALS = "residuals"
    LATENTS = "latents"
    SCORES = "scores"


@table_options
def fit(
    data: Data,
    out: Annotated[Path, typer.Option("--out", "-o", help="The model file to write.")],
    latent_dim: Annotated[
        int | None, typer.Option(min=1, help="The surface's dimension.", show_default="by the data's size, at most 16")
    ] = None,
    hidden_sizes: Annotated[
        str | None,
        typer.Option(
            metavar="N,N", help="The widths of the hidden layers.", show_default="128,128; 300,700 for images"
        ),
    ] = None,
    epochs: Annotated[
        int | None, typer.Option(min=1, help="Passes over the data.", show_default="by the table's size; 15 for images")
    ] = None,
    activation: Annotated[str, typer.Option(help="silu, sigmoid, tanh, relu or gelu.")] = "silu",
    scale: Annotated[
        Scale, typer.Option(case_sensitive=False, help="Standardise each column, map all onto 0–1, or keep the units.")
    ] = Scale.AUTO,
    false_alarm_rate: Annotated[float, typer.Option(help="The share of normal rows that will be flagged.")] = 0.05,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Seeds every random draw.")] = 0,
    device: Device = "cpu",
    *,
    reading: dict[str, Any],
) -> None:
    """Learn a low-dimensional surface through the rows of a file. Empty cells are left out of the fit."""
    widths = (hidden_sizes or "").replace(",", " ").split()
    if not all(width.isdecimal() for width in widths):
        raise ValueError(f"--hidden-sizes takes whole numbers such as 300,700, not {hidden_sizes!r}")
    from thesis_ext._distributed import torchrun_world
    from thesis_ext.io.outputs import check_outputs
    from thesis_ext.surface.files import read_source
    from thesis_ext.surface.model import SurfaceModel

    check_outputs([out], [data])
    with torchrun_world(device) as world:
        hidden = None if hidden_sizes is None else tuple(map(int, widths))
        model = SurfaceModel(latent_dim, hidden, epochs, activation=activation.lower())
        model.set_params(scale=scale.value, false_alarm_rate=false_alarm_rate, random_state=seed)
        model.set_params(device=str(usable_device(device)), distributed=world.size > 1)
        source = read_source(data, reading)
        if world.is_rank_zero:
            say(source.description)
        start = time.perf_counter()
        if source.table:  # The reader has settled these, and the model must remember them.
            model.set_params(missing=source.table.report.markers, keep="all", numeric=source.table.report.columns)
        model.fit(source.rows)
    if world.is_rank_zero:
        model.save(out)
        say(f"{_describe(model, time.perf_counter() - start)}\nWrote {out}")


def _describe(model: "SurfaceModel", seconds: float) -> str:
    scaling = {"standard": "each column standardised", "range": "all mapped onto 0–1", "none": "in their own units"}
    columns = model.n_features_in_ + len(model.categories_)
    return (
        f"Fitted a surface of dimension {model.latent_dim_} to {columns:,} columns, "
        f"{scaling[model.scale_]}, in {seconds:.1f} s\n"
        f"Rows held out of training lie at a mean distance of {model.distance_:.4g} from it\n{_errors(model)}"
    )


def _errors(model: "SurfaceModel") -> str:
    """A line for each column; of very many, such as pixels, the root mean square over them all."""
    errors = model.errors_
    assert errors is not None
    if len(errors) > _MOST_LISTED:
        errors = (errors.pow(2).mean() ** 0.5).to_frame(f"all {len(errors):,} columns").T
    width = max(len(str(name)) for name in errors.index)
    lines = ["Error on their hidden cells, beside that of the column's mean or commonest level:"]
    for name, error, baseline in errors.itertuples():
        spec, unit = (".0%", " wrong") if name in model.categories_ else (".4g", "")
        lines.append(f"  {name!s:<{width}}  {error:>10{spec}}  {baseline:>10{spec}}{unit}")
    return "\n".join(lines)


@table_options
def project(
    model: Annotated[Path, typer.Argument(help="A model file that `fit` wrote.")],
    data: Data,
    out: Annotated[Path, typer.Option("--out", "-o", help="The .npy or .csv file to write.")],
    write: Annotated[
        Answer,
        typer.Option(
            case_sensitive=False,
            help="The nearest points; the data with only its gaps filled; the data less the points; "
            "the points' coordinates on the surface; or scores that flag odd rows.",
        ),
    ] = Answer.POINTS,
    device: Device = "cpu",
    *,
    reading: dict[str, Any],
) -> None:
    """Move each row of a file to the nearest point of a surface. Columns that it does not model pass through."""
    from thesis_ext._distributed import torchrun_world
    from thesis_ext.io.outputs import check_outputs
    from thesis_ext.surface.files import read_source, write_answers
    from thesis_ext.surface.model import SurfaceModel

    check_outputs([out], [data, model])
    with torchrun_world(device) as world:
        surface = SurfaceModel.load(model)
        surface.layer_.to(usable_device(device))
        source = read_source(data, reading, surface)
        if source.table:  # As `--missing` and `--keep` have amended them.
            surface.markers_ = source.table.report.markers
        if world.is_rank_zero:
            say(source.description)
        start = time.perf_counter()
        noted = write_answers(surface, source, write.value, out, world)
    if not world.is_rank_zero:
        return
    what = f"{write.value} rows" if write is Answer.IMPUTED else write.value
    say(f"Wrote the {what} to {out}: {len(source.rows):,} rows in {time.perf_counter() - start:.1f} s")
    if write is Answer.SCORES:
        say(f"Flagged, with a score below {surface.offset_:.4g}: {noted:,} ({noted / len(source.rows):.1%})")
    elif noted:
        say(f"Rows left without an answer, because they are empty or hold an infinity: {noted:,}")
