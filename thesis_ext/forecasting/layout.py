"""What a fit settles before it learns: the step, the seasons, the columns and their scaling."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from thesis_ext._checks import whole_number
from thesis_ext.io.step import Step, infer_step

from .frames import History

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

CYCLE_SECONDS = {"hour": 3600.0, "day": 86400.0, "week": 7 * 86400.0, "year": 365.2425 * 86400}
MOST_COLUMNS = 32
MOST_HORIZON = 2000
MOST_STEPS = 200_000
_LONGEST_SEASON = 2016  # A week of five-minute steps.
_LEAST_ORIGINS = 8
_LEAST_DENSITY = 0.05


@dataclass(frozen=True)
class Layout:
    """How a history becomes a grid. Every field is a plain value, and is saved with the model."""

    step: Step
    zone: str | None  # The clock that the calendar follows.
    horizon: int
    seasons: list[int]  # In steps, shortest first; [1] if there is none.
    fill_season: int  # A missing target is filled from this many steps earlier.
    cycles: list[str]  # Keys of CYCLE_SECONDS, shortest first.
    reach: int  # How many steps back a forecast looks.
    columns: list[str]  # The target, then the other columns in use.
    centres: list[float]
    scales: list[float]
    changes: list[float]  # The mean absolute change of each scaled column from one value to the next.
    seasonal_change: float  # The same for the target, over `fill_season` steps.
    stillness: float  # The share of steps in which the target does not change at all.
    floored: bool  # Whether the target behaves like a count or an amount, which cannot go below zero.

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Layout":
        """A saved layout. Raises ValueError for a size that no fit gives, since arrays are allocated by it."""
        step = dict(fields["step"])
        if step.pop("month_end", False):  # Format 1
            step["days"] = [31]
        layout = cls(**{**fields, "step": Step(**step)})
        whole_number("the horizon", layout.horizon, 1, MOST_HORIZON)
        whole_number("the steps looked back", layout.reach, 1, max(4 * _LONGEST_SEASON, 2 * MOST_HORIZON))
        whole_number("the number of columns", len(layout.columns), 1, 1 + MOST_COLUMNS)
        whole_number("the step", layout.step.size, 1)
        for season in (*layout.seasons, layout.fill_season):
            whole_number("a season", season, 1, layout.reach)
        if min(layout.scales + layout.changes) <= 0:
            raise ValueError("a column's scale is not positive")
        return layout


def rows_needed(horizon: int) -> int:
    """The fewest values of the target that a fit takes: a few whole forecasts to train on, and as many to validate."""
    return 2 * (horizon + _LEAST_ORIGINS)


def validation_rows(rows: int, horizon: int) -> int:
    """A fifth of the rows; more of a short series, whose intervals would otherwise rest on very few errors."""
    return max(rows // 5, min(3 * rows // 10, 300), horizon + _LEAST_ORIGINS)


def latest_rows(history: History) -> History:
    """The part of a very long history that a fit reads: its last `MOST_STEPS` steps, not counting long gaps."""
    known = history.known
    distances = np.minimum(infer_step(known).distances(known), _LONGEST_SEASON)
    kept = int(np.searchsorted(np.cumsum(distances[::-1]), MOST_STEPS))
    return history.between(known[-1 - kept], known[-1])


def spread(last: int, count: int, dense: int) -> Ints:
    """At most `count` whole numbers from 1 to `last`: each one up to `dense`, then ever farther apart."""
    if last <= count:
        return np.arange(1, last + 1)
    sparse = np.rint(np.geomspace(max(dense, 1), last, count - dense + (dense > 0)))
    return np.union1d(np.arange(1, dense + 1), sparse).astype(np.int64)


def plan_layout(history: History, training: History, horizon: int) -> tuple[Layout, dict[str, str]]:
    """The layout, with all scaling taken from `training`, and the reason why each unused column is left out."""
    step = _regular_step(history.known)
    rows = len(history.known)
    seasons = _seasons(step, rows, len(training.known))
    left_out = history.reading.left_out | _unusable_columns(training, history.others.iloc[len(training.index) :])
    others = [name for name in training.others if name not in left_out]
    columns = [training.target, *(training.others[name] for name in others)]
    centres, scales = [float(column.median()) for column in columns], [_scale(column) for column in columns]
    target = _calm(training.target.set_axis(step.positions(training.index))) / scales[0]
    fill_season = _fill_season(target, seasons)
    seconds = step.duration.total_seconds()
    layout = Layout(
        step=step,
        zone=_zone_name(history.index),
        horizon=horizon,
        seasons=seasons,
        fill_season=fill_season,
        cycles=[name for name, length in CYCLE_SECONDS.items() if 2 * seconds <= length <= rows * seconds / 2],
        reach=max(min(max(4 * seasons[-1], 2 * horizon, 192), rows // 3), seasons[-1] + 1),
        columns=[str(column.name) for column in columns],
        centres=centres,
        scales=scales,
        changes=[_usual_change(column) / scale or 1.0 for column, scale in zip(columns, scales, strict=True)],
        seasonal_change=change if (change := _distance(target, fill_season)) > 1e-6 else 1.0,
        stillness=float((target.diff() == 0).mean()),
        floored=_piles_up_near_zero(history.target.dropna().to_numpy()),
    )
    return layout, left_out


def _regular_step(known: pd.DatetimeIndex) -> Step:
    step = infer_step(known)
    distances = step.distances(known)
    too_close = np.mean(distances < 0.5) > 0.1
    if too_close or len(known) < _LEAST_DENSITY * np.minimum(distances, _LONGEST_SEASON).sum():
        raise ValueError(
            f"the times are too uneven to forecast: the usual step is {step}, but many rows are much "
            f"{'closer' if too_close else 'farther apart'}; put them on a regular step, as frame.resample does"
        )
    return step


def _seasons(step: Step, rows: int, training_rows: int) -> list[int]:
    """The two longest cycles that are a whole number of steps, and that the series repeats often enough."""
    ratios = [length / step.duration.total_seconds() for length in CYCLE_SECONDS.values()]
    whole = [
        round(ratio) for ratio in ratios if 1.5 < ratio < _LONGEST_SEASON + 1 and abs(round(ratio) / ratio - 1) < 0.01
    ]
    usable = [season for season in whole if season + 4 <= training_rows]
    return [season for season in usable if season == usable[0] or 3 * season <= rows][-2:] or [1]


def _fill_season(target: pd.Series, seasons: list[int]) -> int:
    """The shortest season that shows in the data: values one season apart are closer than those half a season apart."""
    return next((each for each in seasons if _distance(target, each) < 0.9 * _distance(target, each // 2)), 1)


def _distance(target: pd.Series, lag: int) -> float:
    """The mean absolute change over `lag` steps, of values indexed by their step."""
    return float((target - target.set_axis(target.index + lag)).abs().mean())


def _unusable_columns(training: History, later: pd.DataFrame) -> dict[str, str]:
    others = training.others
    reasons = {str(name): "it does not vary in the training rows" for name in others if others[name].nunique() < 2}
    reasons |= {str(name): "it has no values in the latest rows" for name in later if later[name].isna().all()}
    changes = others.drop(columns=list(reasons)).ffill().diff()
    if changes.shape[1] > MOST_COLUMNS:
        change = training.target.diff()
        with np.errstate(invalid="ignore", divide="ignore"):
            links = pd.concat([changes.corrwith(change.shift(-lead)).abs() for lead in range(3)], axis=1).max(axis=1)
        weakest = links.sort_values(ascending=False, kind="stable").index[MOST_COLUMNS:]
        reasons |= dict.fromkeys(weakest, f"it is not among the {MOST_COLUMNS} that move most closely with the target")
    return reasons


def _scale(column: pd.Series) -> float:
    return (float(_calm(column).std()) if column.max() > column.min() else 0.0) or 1.0


def _usual_change(column: pd.Series) -> float:
    return float(_calm(column).diff().abs().mean())


def _calm(column: pd.Series) -> pd.Series:
    """The values with the wildest clipped, unless those are all that varies."""
    low, high = column.quantile(0.005, "higher"), column.quantile(0.995, "lower")
    return column.dropna().clip(low, high) if low < high else column.dropna()


def _piles_up_near_zero(values: Floats) -> bool:
    """Never negative, and skewed or often zero. A temperature that has not yet been below zero is neither."""
    centred = values - values.mean()
    return bool(values.min() >= 0 and (np.mean(values == 0) > 0.02 or np.mean(centred**3) > 0.5 * centred.std() ** 3))


def _zone_name(index: pd.DatetimeIndex) -> str | None:
    """The zone's name, if pandas can find the zone again by it."""
    if index.tz is None:
        return None
    try:
        return str(index[:1].tz_convert(str(index.tz)).tz)
    except (KeyError, ValueError):
        return None
