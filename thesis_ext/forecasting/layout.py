"""What a fit fixes before it learns: the step, the seasons, the columns and their scaling."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from thesis_ext._checks import whole_number
from thesis_ext.forecasting.arrays import Floats, Ints
from thesis_ext.forecasting.history import History
from thesis_ext.io.step import Step, infer_step

CYCLE_SECONDS = {"hour": 3600.0, "day": 86400.0, "week": 7 * 86400.0, "year": 365.2425 * 86400}
LEAST_ROWS = 8
MOST_COLUMNS = 32
MOST_HORIZON = 2000
MOST_STEPS = 200_000
WINDOW = 48  # The steps that the network reads at once.
_LONGEST_SEASON = 2016  # A week of five-minute steps.
_LEAST_DENSITY = 0.05
_MOST_PADDING = 1_000_000  # Empty steps between the series of a fit.
_FILE_KEYS = {"lookback": "reach", "unchanged_share": "stillness"}  # Fields that have another name in a model file.


@dataclass(frozen=True)
class Layout:
    """How a history becomes a grid. Every field is a plain value, and is saved with the model."""

    step: Step
    zone: str | None  # The clock that the calendar follows.
    horizon: int  # With the `clock_shift`.
    seasons: list[int]  # In steps, shortest first; [1] if there is none.
    fill_season: int  # A missing target is filled from this many steps earlier.
    cycles: list[str]  # Keys of CYCLE_SECONDS, shortest first.
    lookback: int  # How many steps back a forecast looks.
    columns: list[str]  # The target, then the other columns in use.
    centres: list[float]
    scales: list[float]
    changes: list[float]  # The mean absolute change of each scaled column from one value to the next.
    seasonal_change: float  # The same for the target, over `fill_season` steps.
    unchanged_share: float  # The share of steps in which the target does not change at all.
    floored: bool  # Whether forecasts stop at zero, until the series is seen to go below.
    format_1: bool = True  # Such a model reads spikes as data, and falls back on naive forecasts.
    clock_shift: int = 0  # If the grid follows a clock that changes: the steps that it skips in spring.
    future: list[str] = field(default_factory=list)  # The columns that are known ahead.
    # For a long table, each series' centre and scale by name. They replace the target's.
    series: dict[str, list[float]] = field(default_factory=dict)

    @property
    def padding(self) -> int:
        """The empty steps before each series. In a long table, no window may span them."""
        return max(self.lookback + WINDOW, (3 * self.seasons[0] + self.horizon) * bool(self.series))

    @property
    def asked_horizon(self) -> int:
        """The horizon without the `clock_shift`."""
        return self.horizon - self.clock_shift

    @property
    def leads(self) -> Ints:
        return np.arange(1, self.horizon + 1)

    @property
    def step_seconds(self) -> float:
        return self.step.duration.total_seconds()

    def to_dict(self) -> dict[str, Any]:
        return {_FILE_KEYS.get(name, name): value for name, value in asdict(self).items()}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Layout":
        """A saved layout. Raises ValueError for a size that no fit gives, since arrays are allocated by it."""
        step = dict(fields["step"])
        if step.pop("month_end", False):  # Format 1
            step["days"] = [31]
        names = {key: name for name, key in _FILE_KEYS.items()}
        fields = {names.get(key, key): value for key, value in fields.items()}
        layout = cls(**{**fields, "step": Step(**step)})
        shift = whole_number("the steps in an hour", layout.clock_shift, 0, _LONGEST_SEASON)
        whole_number("the horizon", layout.horizon - shift, 1, MOST_HORIZON)
        whole_number("the steps looked back", layout.lookback, 1, max(4 * _LONGEST_SEASON, 2 * MOST_HORIZON))
        whole_number("the number of columns", len(layout.columns), 1, 1 + MOST_COLUMNS)
        whole_number("the step", layout.step.size, 1)
        for season in (*layout.seasons, layout.fill_season):
            whole_number("a season", season, 1, layout.lookback)
        if min(layout.scales + layout.changes + [scale for _, scale in layout.series.values()]) <= 0:
            raise ValueError("a column's scale is not positive")
        return layout


def usual_rows(history: History) -> int:
    """The length of the series that a typical value belongs to."""
    return int(np.median(np.repeat(history.counts, history.counts)))


def fitted_rows(history: History) -> History:
    """The part of a large history that a fit reads: `MOST_STEPS` of the latest steps, of a fixed draw of the series."""
    distances = np.minimum(history.distances(infer_step(history.known)), _LONGEST_SEASON)
    distances[history.ahead | (np.diff(history.series, prepend=-1) > 0)] = 0
    steps = np.bincount(history.series, distances)
    most = max(MOST_STEPS // len(steps), MOST_STEPS // 20)
    order = np.random.default_rng(0).permutation(len(steps))
    costs = np.minimum(steps, most)[order] + WINDOW / 2
    drawn = np.isin(history.series, order[np.cumsum(costs) - costs < MOST_STEPS])
    return history.take(drawn & (np.cumsum(steps)[history.series] - np.cumsum(distances) < most))


def longest_series(history: History, layout: Layout) -> History:
    """As many series as a fit can pad. Padding suits the longest season and the horizon, however short a series is."""
    most = _MOST_PADDING // (layout.padding + layout.horizon)
    if len(history.keys) <= most:
        return history
    return history.take(np.isin(history.series, np.argsort(-history.counts, kind="stable")[:most]))


def plan_layout(
    whole: History, history: History, held_out: int, horizon: int, future: Sequence[str]
) -> tuple[Layout, dict[str, str]]:
    """The layout for the part `history` of `whole`, and the reason why each unused column is left out.

    The last `held_out` values of each series do not set the scaling.
    """
    step, rows = _regular_step(history), usual_rows(history)
    seasons = _seasons(step, rows)
    series = scale_series(whole, seasons[0]) if whole.keyed else {}
    table = history.table.set_axis(np.rint(history.distances(step)).clip(1, 10 * MOST_STEPS).cumsum())
    if series:
        centre, scale = np.array([series[name] for name in history.names])[history.series].T
        table = table.assign(**{table.columns[0]: (table.iloc[:, 0] - centre) / scale})
    early = (history.remaining >= held_out) & ~history.ahead
    left_out = history.reading.left_out | _unusable_columns(table[early], table[~early], future)
    columns = [table[name] if name in future else table[name][early] for name in table if name not in left_out]
    centres, scales = [float(column.median()) for column in columns], [_scale(column) for column in columns]
    if series:
        centres[0], scales[0] = 0.0, 1.0
    target = _winsorized(columns[0]) / scales[0]
    fill_season = _fill_season(target, seasons)
    seconds, (zone, shift) = step.duration.total_seconds(), _clock(history, step)
    layout = Layout(
        step=step,
        zone=zone,
        horizon=horizon + shift,
        seasons=seasons,
        fill_season=fill_season,
        cycles=[name for name, length in CYCLE_SECONDS.items() if 2 * seconds <= length <= rows * seconds / 2],
        lookback=max(min(max(4 * seasons[-1], 2 * horizon, 192), rows // 3), seasons[-1] + 1),
        columns=[str(column.name) for column in columns],
        centres=centres,
        scales=scales,
        changes=[_usual_change(column) / scale or 1.0 for column, scale in zip(columns, scales, strict=True)],
        seasonal_change=change if (change := _distance(target, fill_season)) > 1e-6 else 1.0,
        unchanged_share=float((target.diff() == 0).mean()),
        floored=bool(series or history.target.min() >= 0),
        format_1=False,
        clock_shift=shift,
        future=[name for name in future if name not in left_out],
        series=series,
    )
    return layout, left_out


def scale_series(history: History, season: int) -> dict[str, list[float]]:
    """Each series' median, and its mean absolute change over a season, by which MASE divides its errors."""
    values, series = history.target.reset_index(drop=True), history.series
    centres = values.groupby(series).median()
    changes = values.groupby(series).diff(season).abs().groupby(series).mean()
    scales = changes.where(changes > 0, values.abs().groupby(series).mean()).replace(0.0, 1.0)
    return dict(zip(history.names, np.column_stack([centres, scales]).tolist(), strict=True))


def _regular_step(history: History) -> Step:
    step = infer_step(history.known)
    distances = history.take(history.has_value).distances(step)
    distances = distances[np.isfinite(distances)]
    too_close = np.mean(distances < 0.5) > 0.1
    if too_close or len(distances) < _LEAST_DENSITY * np.minimum(distances, _LONGEST_SEASON).sum():
        raise ValueError(
            f"the times are too uneven to forecast: the usual step is {step}, but many rows are much "
            f"{'closer' if too_close else 'farther apart'}; put them on a regular step, as frame.resample does"
        )
    return step


def _seasons(step: Step, rows: int) -> list[int]:
    """The two longest cycles that are a whole number of steps, and that the series repeats often enough."""
    ratios = [length / step.duration.total_seconds() for length in CYCLE_SECONDS.values()]
    whole = [
        round(ratio) for ratio in ratios if 1.5 < ratio < _LONGEST_SEASON + 1 and abs(round(ratio) / ratio - 1) < 0.01
    ]
    usable = [season for season in whole if season + 4 <= rows]
    return [season for season in usable if season == usable[0] or 3 * season <= rows][-2:] or [1]


def _fill_season(target: pd.Series, seasons: list[int]) -> int:
    """The shortest season that shows in the data: values one season apart are closer than those half a season apart."""
    return next((each for each in seasons if _distance(target, each) < 0.9 * _distance(target, each // 2)), 1)


def _distance(target: pd.Series, lag: int) -> float:
    """The mean absolute change over `lag` steps, of values indexed by their step."""
    return float((target - target.set_axis(target.index + lag)).abs().mean())


def _unusable_columns(training: pd.DataFrame, later: pd.DataFrame, future: Sequence[str]) -> dict[str, str]:
    others = training.iloc[:, 1:].drop(columns=list(future))
    reasons = {name: "it does not vary" for name in future if pd.concat([training[name], later[name]]).nunique() < 2}
    reasons |= {str(name): "it does not vary in the training rows" for name in others if others[name].nunique() < 2}
    if len(later):
        reasons |= {str(name): "it has no values in the latest rows" for name in others if later[name].isna().all()}
    changes, room = others.drop(columns=list(reasons), errors="ignore").ffill().diff(), MOST_COLUMNS - len(future)
    if changes.shape[1] > room:
        change = training.iloc[:, 0].diff()
        with np.errstate(invalid="ignore", divide="ignore"):
            links = pd.concat([changes.corrwith(change.shift(-lead)).abs() for lead in range(3)], axis=1).max(axis=1)
        weakest = links.sort_values(ascending=False, kind="stable").index[room:]
        reasons |= dict.fromkeys(weakest, f"it is not among the {room} that move most closely with the target")
    return reasons


def _scale(column: pd.Series) -> float:
    return (float(_winsorized(column).std()) if column.max() > column.min() else 0.0) or 1.0


def _usual_change(column: pd.Series) -> float:
    return float(_winsorized(column).diff().abs().mean())


def _winsorized(column: pd.Series) -> pd.Series:
    """The values clipped to their central 99%, unless that would leave a constant."""
    low, high = column.quantile(0.005, "higher"), column.quantile(0.995, "lower")
    return column.dropna().clip(low, high) if low < high else column.dropna()


def _clock(history: History, step: Step) -> tuple[str | None, int]:
    """`Layout.zone` and `clock_shift`. A series follows the local clock, unless it has shown that it does not."""
    index = history.index
    try:
        zone = None if index.tz is None else str(index[:1].tz_convert(str(index.tz)).tz)
    except (KeyError, ValueError):  # pandas cannot find the zone again by its name.
        return None, 0
    shift, rest = divmod(pd.Timedelta(hours=1), step.duration)
    if zone is None or rest or 24 * shift > _LONGEST_SEASON:
        return zone, 0
    if len({time.utcoffset() for time in pd.date_range(end=index.max(), periods=13, freq="30D")}) == 1:
        return zone, 0
    local, utc = (_a_day_earlier(history, times) for times in (index.tz_localize(None), index.tz_convert(None)))
    errors = np.abs(history.target.to_numpy() - np.stack([local, utc]))[:, np.abs(local - utc) > 0]
    return ("UTC", 0) if np.nansum(errors[1]) < 0.8 * np.nansum(errors[0]) else (zone, shift)


def _a_day_earlier(history: History, times: pd.DatetimeIndex) -> Floats:
    values = history.target.set_axis(pd.MultiIndex.from_arrays([history.series, times + pd.Timedelta(days=1)]))
    return values[~values.index.duplicated()].reindex(pd.MultiIndex.from_arrays([history.series, times])).to_numpy()
