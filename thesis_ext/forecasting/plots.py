"""Pictures of a forecast, its backtest and its β sweep. Each function draws on axes or a figure that it is given."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from thesis_ext.forecasting.model import LAST_VALUE, MODEL, RIDGE, SEASONAL
from thesis_ext.io.step import infer_step

# The model is drawn wide and beneath, so that a baseline that it equals stays visible.
_STYLES: dict[str, dict[str, Any]] = {
    MODEL: {"color": "C0", "linewidth": 2.8},
    LAST_VALUE: {"color": "C1", "linewidth": 1.3, "linestyle": "--"},
    SEASONAL: {"color": "C2", "linewidth": 1.3, "linestyle": "-."},
    RIDGE: {"color": "C4", "linewidth": 1.3, "linestyle": "--"},
}


def draw_forecast(axes: Axes, past: pd.Series, forecast: pd.DataFrame, level: float) -> None:
    """The latest values, with the line broken at gaps, then the forecast and its interval."""
    past = past.iloc[-max(5 * len(forecast), 72) :]
    index = pd.DatetimeIndex(past.index)
    places = infer_step(index).positions(index) if len(index) > 1 else np.zeros(1)
    shown = places >= places[-1] - 2 * len(past)
    times, values = _local(index)[shown], past.to_numpy()[shown]
    gaps = np.flatnonzero(np.diff(places[shown]) > 1) + 1
    axes.plot(
        np.insert(times, gaps, times[gaps]), np.insert(values, gaps, np.nan), "C6.-", lw=1, ms=2, label="observed"
    )
    future, few = _local(pd.DatetimeIndex(forecast.index)), len(forecast) <= 14
    axes.plot(future, forecast["mean"], "C0", lw=2, marker="o" if few else "", label="forecast")
    band = axes.vlines if len(forecast) == 1 else axes.fill_between
    band(future, forecast["lower"], forecast["upper"], color="C0", alpha=0.2, label=f"{100 * level:g}% interval")
    axes.set_title(str(past.name), parse_math=False)
    date_axis(axes)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def draw_scores(errors: Axes, coverage: Axes, scores: Mapping[str, Any], level: float) -> None:
    """Each method's error at each lead, and the model's coverage, from `Scores.as_dict()`."""
    covered = scores["by_lead"][MODEL]["coverage"]
    leads, marker = np.arange(1, len(covered) + 1), "o" if len(covered) <= 14 else ""
    metric, name = ("mase", "scaled") if "mase" in scores["summary"][MODEL] else ("mae", "absolute")
    for method, style in _STYLES.items():
        errors.plot(leads, scores["by_lead"][method][metric], label=method, marker=marker, **style)
    errors.set(title=f"Mean {name} error of {scores['forecasts']:,} past forecasts", ylim=(0, None))
    errors.legend(ncols=2)
    coverage.plot(leads, covered, label=MODEL, marker=marker, clip_on=False, **_STYLES[MODEL])
    coverage.axhline(level, color="C6", linestyle=":", label="wanted")
    coverage.set(title="Values inside the interval", ylim=(max(np.nanmin([level, *covered]) - 0.2, 0), 1))
    coverage.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    coverage.legend(ncols=2, loc="lower right")
    for axes in (errors, coverage):
        axes.set_xlabel("steps ahead")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def draw_sweep(figure: Figure, trials: Sequence[Mapping[str, Any]]) -> None:
    """The validation error and both information terms against β, from a report's trials.

    The KL bounds I(X; Z) from above. The NLL gained on the blend stands in for I(Y; Z); it is summed over the leads,
    and is negative where the network does harm.
    """
    panels = {
        "mae": ("Validation error, with the whole correction", "mean absolute error"),
        "kl": ("Kept of the inputs: ≥ I(X; Z)", "KL, nats per step"),
        "information": ("Gained about the future: ≈ I(Y; Z)", "NLL gained, nats per step"),
    }
    if not trials:
        figure.suptitle("There are too few rows to train a network at any β")
        return
    table = pd.DataFrame(trials).sort_values("beta")
    collapsed = table[table["collapsed"]]
    for axes, (key, (title, label)) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        axes.plot(table["beta"], table[key], "o-")
        if len(collapsed):
            axes.plot(collapsed["beta"], collapsed[key], "C1x", markersize=11, label="latent collapsed")
        axes.set(title=title, xlabel="β", ylabel=label, xscale="log")
    figure.axes[0].axhline(trials[0]["linear_mae"], color="C6", linestyle=":", label="linear forecast alone")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)


def date_axis(axes: Axes) -> None:
    """Label the x axis with short dates."""
    locator = AutoDateLocator(minticks=3, maxticks=9)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))


def _local(index: pd.DatetimeIndex) -> Any:
    return index.tz_localize(None).to_numpy()
