"""`thesis-ext forecast`: forecast one column of a file."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from thesis_ext.cli.printing import say
from thesis_ext.cli.table_options import series_options

if TYPE_CHECKING:
    import pandas as pd

    from thesis_ext.forecasting import Forecaster, Scores

Say = Callable[[str], None]
_TRAINING = "Training"


@series_options
def forecast(
    file: Annotated[Path, typer.Argument(help="A table with times and numbers, such as a CSV file.")],
    target: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column to forecast.")] = None,
    horizon: Annotated[int | None, typer.Option(metavar="STEPS", help="How many steps to forecast.")] = None,
    future: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN",
            help="An input that is known ahead, with its values in rows after the target's last. May be repeated.",
            show_default="those that cover the horizon",
        ),
    ] = None,
    out: Annotated[Path, typer.Option("--out", "-o", help="The output folder.")] = Path("forecast"),
    model: Annotated[
        Path | None, typer.Option(help="Forecast with this saved model, or the one in this folder, without training.")
    ] = None,
    level: Annotated[
        float | None, typer.Option(help="The intervals' coverage.", show_default="0.9", rich_help_panel=_TRAINING)
    ] = None,
    beta: Annotated[
        float | None, typer.Option(help="The weight of the KL term.", show_default="chosen", rich_help_panel=_TRAINING)
    ] = None,
    beta_sweep: Annotated[
        bool,
        typer.Option("--beta-sweep", help="Try six βs, and plot them in beta_sweep.png.", rich_help_panel=_TRAINING),
    ] = False,
    seed: Annotated[
        int | None, typer.Option(help="Seeds the training.", show_default="0", rich_help_panel=_TRAINING)
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.", rich_help_panel=_TRAINING)] = "cpu",
    *,
    reading: dict[str, Any],
) -> None:
    """Forecast a column with intervals, and backtest the forecast beside simple baselines.

    Writes forecast.csv, report.json, forecast.png and model.safetensors. They replace an earlier forecast's results,
    together or not at all, and never another file. With --model, the backtest scores the rows newer than the model.
    """
    if model is None and (target is None or horizon is None):
        raise ValueError("give --target COLUMN and --horizon STEPS, or a saved --model")
    if beta_sweep and beta is not None:
        raise ValueError("--beta and --beta-sweep exclude each other; give one of them")
    if model is not None and (beta_sweep or beta is not None or seed is not None):
        raise ValueError("--beta, --beta-sweep and --seed are for training, and --model does not train")
    from thesis_ext._distributed import torchrun_world
    from thesis_ext.forecasting import SWEEP_BETAS, Forecaster, outputs
    from thesis_ext.io.columns import find_column
    from thesis_ext.io.series import load_series

    model = model / outputs.MODEL if model and model.is_dir() else model
    folder = outputs.Folder(out, trains=model is None, sweeps=beta_sweep)
    folder.check(file, model)
    with torchrun_world(device) as world:
        tell: Say = say if world.is_rank_zero else lambda line: None
        if model is None:
            assert target is not None and horizon is not None
            options: dict[str, Any] = {"beta": SWEEP_BETAS if beta_sweep else beta, "device": device, "progress": True}
            options |= {"keep": reading.get("keep"), "distributed": world.size > 1}
            options |= {"series": reading.get("series"), "future": future or None}
            forecaster = Forecaster(target, horizon, 0.9 if level is None else level, seed or 0, **options)
            reading["numeric"] = [*reading.get("numeric", []), *(future or [])]
            frame, report = load_series(file, **reading)
            forecaster.missing, forecaster.numeric = report.markers, report.columns
            tell(str(report))
            find_column(frame.columns, target, report.left_out)
            scores = _train(forecaster, frame, tell)
        else:
            forecaster = Forecaster.load(model)
            _check_agreement(forecaster, target=target, horizon=horizon, level=level)
            _check_agreement(forecaster, series=reading.get("series"))
            for name in future or []:
                find_column(forecaster.report_.get("future", []), name, what="input known ahead")
            frame, report = load_series(file, **forecaster.reading_options(**reading))
            # The reader has applied `--missing` and `--keep`, and given its warnings.
            forecaster.report_["markers"], forecaster.keep = report.markers, "all"
            tell(str(report))
            tell("\nBacktesting on the rows that are newer than the model ...")
            scores = _scores(lambda: forecaster.evaluate(frame), tell)
        ahead = forecaster.predict(frame)
    if world.is_rank_zero:
        folder.write(forecaster, frame, ahead, scores, report.as_dict())
        _print_forecast(forecaster, frame, ahead)
        say(f"\nWrote {', '.join(folder.names)} to {out}")


def _check_agreement(forecaster: "Forecaster", **given: object) -> None:
    from thesis_ext.io.columns import fold

    for name, value in given.items():
        if value is not None and fold(value) != fold(saved := getattr(forecaster, name)):
            raise ValueError(f"the saved model's {name} is {saved!r}, not {value!r}; train a new one without --model")


def _train(forecaster: "Forecaster", frame: "pd.DataFrame", tell: Say) -> "Scores | None":
    tell("\nBacktesting: fitting on the earlier rows, and forecasting the latest ...")
    scores = _scores(lambda: forecaster.backtest_scores(frame), tell)
    tell("\nFitting on all rows ...")
    fit = forecaster.fit(frame).report_
    for name, reason in fit["left_out"].items():
        tell(f"Left out {name!r}: {reason}.")
    if fit["off_step"]:
        tell(f"Values of the target that were dropped because they lie between its steps: {fit['off_step']:,}.")
    if fit["spikes"]:
        tell(f"Values of the target that were taken for spikes, and not learnt from: {fit['spikes']:,}.")
    return scores


def _scores(score: Callable[[], "Scores"], tell: Say) -> "Scores | None":
    from thesis_ext.forecasting import NothingToScore

    try:
        scores = score()
    except NothingToScore as reason:
        tell(f"No backtest: {reason}.")
        return None
    tell(str(scores))
    return scores


def _print_forecast(forecaster: "Forecaster", frame: "pd.DataFrame", ahead: "pd.DataFrame") -> None:
    from thesis_ext.io.columns import find_column

    say(f"\n{forecaster.describe()}")
    if frame[find_column(frame.columns, forecaster.target)].iloc[-1:].isna().all():
        say("The target is empty in the file's last rows, so the forecast starts after its last value.")
    say(f"\nForecast, with {100 * forecaster.level:g}% intervals:")
    say(ahead.rename_axis([None] * ahead.index.nlevels).to_string(max_rows=12, float_format="{:.6g}".format))
