"""The folder that `thesis-ext forecast` writes."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from thesis_ext import _plotting
from thesis_ext.forecasting import plots
from thesis_ext.forecasting.forecaster import Forecaster
from thesis_ext.forecasting.scores import Scores
from thesis_ext.io.atomic import atomic_paths
from thesis_ext.io.csv_writer import write_csv
from thesis_ext.io.json_file import has_keys, strict_json
from thesis_ext.io.outputs import check_outputs

FORECAST, REPORT, PLOT = "forecast.csv", "report.json", "forecast.png"
MODEL, SWEEP = "model.safetensors", "beta_sweep.png"
_MOST_PLOTTED = 6


@dataclass(frozen=True)
class Folder:
    """Where one run's results go. A run that `trains` adds the model, and one that `sweeps` the β plot."""

    path: Path
    trains: bool
    sweeps: bool

    @property
    def names(self) -> list[str]:
        return [FORECAST, REPORT, PLOT] + [MODEL] * self.trains + [SWEEP] * self.sweeps

    @property
    def _stale(self) -> list[Path]:
        """A β plot describes the model beside it, so it goes when that is replaced."""
        return [self.path / SWEEP] if self.trains and not self.sweeps else []

    def check(self, *inputs: Path | None) -> None:
        """Raise OSError if writing would fail, or replace an input or anything but an earlier forecast's results."""
        check_outputs([*(self.path / name for name in self.names), *self._stale], inputs, _is_result)

    def write(
        self,
        forecaster: Forecaster,
        frame: pd.DataFrame,
        forecast: pd.DataFrame,
        scores: Scores | None,
        reading: dict[str, Any],
    ) -> None:
        """Replace the folder's results, together or not at all."""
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
        with atomic_paths([self.path / name for name in self.names], self._stale) as temporaries:
            paths = dict(zip(self.names, temporaries, strict=True))
            write_csv(forecast.rename_axis([*forecast.index.names[:-1], "time"]), paths[FORECAST], index=True)
            paths[REPORT].write_text(strict_json(report), encoding="utf-8")
            shown = _shown(past, forecast)
            heights = [3.8 if len(shown) == 1 else 2.2 * len(shown), *[3.2] * (scores is not None)]
            with _plotting.figure(paths[PLOT], (10, sum(heights))) as figure:
                panels = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
                for axes, each in zip(panels[0].subplots(len(shown), squeeze=False)[:, 0], shown, strict=True):
                    plots.draw_forecast(axes, *each, forecaster.level)
                if scores is not None:
                    errors, coverage = panels[1].subplots(1, 2)
                    plots.draw_scores(errors, coverage, scores.as_dict(), forecaster.level)
            if self.trains:
                forecaster.save(paths[MODEL])
            if self.sweeps:
                with _plotting.figure(paths[SWEEP], (12, 3.8)) as figure:
                    plots.draw_sweep(figure, forecaster.report_["trials"])


def _shown(past: pd.Series, forecast: pd.DataFrame) -> list[tuple[pd.Series, pd.DataFrame]]:
    """The past and the forecast of each series to plot: of a long table, those whose forecasts are largest."""
    keys = list(range(forecast.index.nlevels - 1))
    if not keys:
        return [(past, forecast)]
    largest = forecast["mean"].abs().groupby(level=keys, observed=True).mean().nlargest(_MOST_PLOTTED).index
    titles = [f"{past.name}: {' / '.join(map(str, key if len(keys) > 1 else [key]))}" for key in largest]
    return [(past.loc[key].rename(title), forecast.loc[key]) for key, title in zip(largest, titles, strict=True)]


def _is_result(output: Path) -> bool:
    with suppress(ValueError):
        if output.name == MODEL:
            return bool(Forecaster.load(output))
        if output.name == FORECAST:
            with output.open(encoding="utf-8") as file:
                return f",{file.readline(10_000)}".endswith(",time,mean,lower,upper\n")
        return has_keys(output.with_name(REPORT), {"forecast", "backtest", "fit"})
    return False
