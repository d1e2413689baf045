"""The folder that `thesis-ext forecast` writes."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from thesis_ext import _plotting
from thesis_ext.io.atomic import atomic_path
from thesis_ext.io.csv_writer import write_csv

from . import plots
from .forecaster import Forecaster
from .scores import Scores

_NAMES = "forecast.csv", "report.json", "forecast.png", "model.safetensors", "beta_sweep.png"
FORECAST, REPORT, PLOT, MODEL, SWEEP = _NAMES


def check_folder(folder: Path, source: Path) -> None:
    """Raise OSError now, before any training, if writing into `folder` would fail, or replace anyone else's file.

    Only the results of an earlier forecast may be replaced, and never the file `source`.
    """
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise NotADirectoryError(f"{existing} is a file; the output needs a folder")
    if not os.access(existing, os.W_OK):
        raise PermissionError(f"the folder {existing} cannot be written to")
    for output in (folder / name for name in _NAMES):
        if output.is_dir():
            raise IsADirectoryError(f"{output} is a folder, where a file must be written")
        if output.exists() and source.exists() and output.samefile(source):
            raise FileExistsError(f"{output} is the input and would be overwritten; choose another output folder")
        if output.is_file() and output.stat().st_size and not _is_ours(output):
            raise FileExistsError(
                f"{output} is not the result of an earlier forecast, and would be overwritten; "
                "move it, or choose another output folder"
            )


def _is_ours(output: Path) -> bool:
    if output.suffix == ".png":
        return output.with_name(REPORT).is_file()  # It is written first, and checked by itself.
    with suppress(ValueError):
        if output.name == MODEL:
            return bool(Forecaster.load(output))
        with output.open(encoding="utf-8") as file:
            if output.name == FORECAST:
                return file.readline(100) == "time,mean,lower,upper\n"
            report = json.load(file)
            return isinstance(report, dict) and report.keys() >= {"forecast", "backtest", "fit"}
    return False


def write_outputs(
    folder: Path,
    forecaster: Forecaster,
    frame: pd.DataFrame,
    forecast: pd.DataFrame,
    scores: Scores | None,
    reading: dict[str, Any],
    save: bool,
    sweep: bool,
) -> list[str]:
    """Write the forecast, the report and the plot; the model if `save`, and the β plot if `sweep`. Return the names."""
    if save:
        forecaster.save(folder / MODEL)
    write_csv(forecast.rename_axis("time"), folder / FORECAST, index=True)
    past = forecaster.observed(frame)
    report = {
        "target": past.name,
        "horizon": forecaster.horizon,
        "level": forecaster.level,
        "forecast": forecaster.describe(),
        "backtest": None if scores is None else scores.as_dict(),
        "reading": reading,
        "fit": forecaster.report_,
    }
    strict = json.loads(json.dumps(report), parse_constant=lambda _: None)  # JSON has no NaN.
    with atomic_path(folder / REPORT) as temporary:
        temporary.write_text(json.dumps(strict, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    with _plotting.figure(folder / PLOT, (10, 3.8 if scores is None else 7)) as figure:
        panels = figure.subfigures(1 if scores is None else 2, squeeze=False)[:, 0]
        plots.draw_forecast(panels[0].subplots(), past, forecast, forecaster.level)
        if scores is not None:
            errors, coverage = panels[1].subplots(1, 2)
            plots.draw_scores(errors, coverage, scores.as_dict(), forecaster.level)
    if sweep:
        with _plotting.figure(folder / SWEEP, (12, 3.8)) as figure:
            plots.draw_sweep(figure, forecaster.report_["trials"])
    return [FORECAST, REPORT, PLOT] + [MODEL] * save + [SWEEP] * sweep
