"""The ridge forecast: a local forecast as its base, plus a ridge regression on what that gets wrong.

The regressors come in groups, each with its own penalty. The latest lags are always kept, if only at the heaviest.
Any other group must help on later rows than it was fitted on, so a patternless series stays near its local forecast.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from thesis_ext.forecasting.arrays import Floats, Ints, chunks, log_spaced, sample
from thesis_ext.forecasting.grid import Grid
from thesis_ext.forecasting.local import Local, local_forecasts

DENSE_LAGS = 192  # Older values of the target are pooled into ever longer means.
_PENALTIES = (1e-6, 1e-3, 1e-2, 1e-1, 1.0)  # Relative to each regressor's sum of squares.
_LAG_GROUPS = {"latest lags": (0, 3), "recent lags": (3, 32), "older lags": (32, None)}
FOLDS = 5
_MANY_FORECASTS = 100  # In a fold, that do not overlap. With fewer, one of the many things tried can win by luck.
_SCORED_ORIGINS = 1000  # In each fold; more in a long table, whose series differ.


@dataclass(frozen=True)
class Ridge:
    """A fitted ridge forecast."""

    base: Local
    penalties: dict[str, float]  # For each group in use.
    weights: Floats  # (regressors, horizon)

    def forecast(self, grid: Grid, origins: Ints, leads: Ints) -> Floats:
        """The scaled target, (origins, leads)."""
        weights = self.weights[:, leads - 1]
        changes = [_regressors(grid, part, list(self.penalties)) @ weights for part in chunks(origins)]
        return self.base.forecast(grid, origins, leads) + np.concatenate(changes)


@dataclass(frozen=True)
class Choice:
    """The settings that the search chose, and what it saw."""

    base: Local
    penalties: dict[str, float]
    bases: list[Local]  # All that were tried.
    leads: Ints  # Those that were scored.
    errors: list[Floats]  # For each fold, (1 + bases, origins, leads): the chosen forecast's, then each base's.


def fit_ridge(grid: Grid, origins: Ints, choice: Choice) -> Ridge:
    """Fit all leads on `origins`. With no origins, the forecast is the base alone."""
    base, penalties = choice.base, choice.penalties
    groups, leads = list(penalties), grid.layout.leads
    gram, moments = _normal_equations(grid, origins, groups, [base], leads)
    penalty = np.array([penalties[group] for group in _regressor_groups(grid, groups)])
    return Ridge(base, penalties, solve(gram, moments, penalty))


def choose_ridge(grid: Grid, origins: Ints) -> Choice:
    """Choose the base and the penalties, adding one group at a time, by forecasting each fold from those before."""
    search = _Search(grid, origins)
    deviations = 1 if search.fold_size >= _MANY_FORECASTS * grid.layout.horizon else 3
    penalties = {"latest lags": max(_PENALTIES)} if search.folds else {}
    losses = search.losses(penalties)
    base = int(losses.mean(axis=0).argmin())
    if not _is_better(losses[:, base], losses[:, 0], deviations):
        base = 0
    best = losses[:, base]
    # The lags are first tried together, as in a plain ridge regression: no one group of them may beat a good base.
    # Each group is then tried twice, since some help only beside others.
    lags = [group for group in search.groups if group in _LAG_GROUPS]
    for groups in [lags, *([group] for group in 2 * search.groups)]:
        tried = [penalties | dict.fromkeys(groups, penalty) for penalty in _PENALTIES]
        trials = np.stack([search.losses(each) for each in tried], axis=1)
        which, other = np.unravel_index(trials.mean(axis=0).argmin(), trials.shape[1:])
        if _is_better(trials[:, which, other], best, deviations):
            penalties, base, best = tried[which], int(other), trials[:, which, other]
    errors = [
        np.concatenate([ours[base, None], alone])
        for ours, alone in zip(search.errors(penalties), search.errors({}), strict=True)
    ]
    return Choice(search.bases[base], penalties, search.bases, search.leads, errors)


def log_error(errors: Floats) -> Floats:
    """The logarithm of the geometric mean of the MAE and the RMSE, over the last two axes, skipping NaN."""
    known = ~np.isnan(errors)
    size, count = np.where(known, np.abs(errors), 0.0), known.sum((-2, -1)).clip(1)
    return 0.5 * np.log(size.sum((-2, -1)) * np.sqrt(np.einsum("...ij,...ij", size, size)) / count**1.5 + 1e-20)


def _is_better(losses: Floats, rival: Floats, deviations: float) -> bool:
    """Whether the mean gain over the folds passes so many standard errors, and a thousandth."""
    gains = rival - losses
    return len(gains) > 1 and bool(gains.mean() > max(deviations * gains.std(ddof=1) / np.sqrt(len(gains)), 1e-3))


class _Search:
    """The normal equations of every fold, summed once, so that trying a penalty costs one solve for each."""

    def __init__(self, grid: Grid, origins: Ints) -> None:
        layout = grid.layout
        self.bases = local_forecasts(grid)
        self.groups = [*_LAG_GROUPS, *layout.cycles, "other columns' lags", "drift", "level", "other columns' levels"]
        if layout.series:  # A level is measured from its series' median, which tells of the later rows.
            self.groups.remove("level")
        self.group_of = np.array(_regressor_groups(grid, self.groups))
        self.groups = [group for group in self.groups if group in self.group_of]
        spaced = 1 + (layout.horizon - 1) * np.linspace(0, 1, 12) ** 1.5
        self.leads = leads = np.unique(np.rint(spaced).astype(np.int64))
        self.folds = []
        self._losses: dict[frozenset[tuple[str, float]], Floats] = {}
        origins = origins[np.argsort(grid.time[origins], kind="stable")]
        gram, moments = _normal_equations(grid, origins[:0], self.groups, self.bases, leads)
        summed = 0
        scorable = origins[~np.isnan(grid.targets(origins, leads)).all(axis=1)]
        scorable = scorable[len(scorable) * 2 // 5 :]
        self.fold_size = len(scorable) / FOLDS
        for fold in filter(len, np.array_split(scorable, FOLDS)):
            usable = int(np.searchsorted(grid.time[origins], grid.time[fold[0]] - layout.horizon, side="right"))
            more = _normal_equations(grid, np.sort(origins[summed:usable]), self.groups, self.bases, leads)
            gram, moments, summed = gram + more[0], moments + more[1], usable
            scored = sample(fold, _SCORED_ORIGINS * (4 if layout.series else 1))
            errors = np.stack([grid.targets(scored, leads) - each.forecast(grid, scored, leads) for each in self.bases])
            regressors = np.asfortranarray(_regressors(grid, scored, self.groups))  # Each trial picks some columns.
            self.folds.append((gram, moments, regressors, errors))

    def errors(self, penalties: dict[str, float]) -> Iterator[Floats]:
        """Each fold's errors with each base, (bases, origins, leads)."""
        used = np.flatnonzero(np.isin(self.group_of, list(penalties)))
        penalty = np.array([penalties[group] for group in self.group_of[used]])
        for gram, moments, regressors, errors in self.folds:
            changes = regressors[:, used] @ solve(gram[np.ix_(used, used)], moments[used], penalty)
            yield errors - changes.reshape(len(changes), len(errors), -1).swapaxes(0, 1)

    def losses(self, penalties: dict[str, float]) -> Floats:
        """The `log_error` of each fold with each base, (folds, bases)."""
        if (key := frozenset(penalties.items())) not in self._losses:  # The search comes back to many settings.
            folds = [log_error(errors) for errors in self.errors(penalties)]
            self._losses[key] = np.array(folds or [np.zeros(len(self.bases))])
        return self._losses[key]


def _normal_equations(
    grid: Grid, origins: Ints, groups: Sequence[str], bases: Sequence[Local], leads: Ints
) -> tuple[Floats, Floats]:
    """XᵀX and XᵀY, with a column of Y for each base and lead. An origin weighs as much as its leads have values."""
    width = len(_regressor_groups(grid, groups))
    gram, moments = np.zeros((width, width)), np.zeros((width, len(bases) * len(leads)))
    for part in chunks(origins):
        weight = np.sqrt(np.mean(~np.isnan(grid.targets(part, leads)), axis=1, keepdims=True))
        x = _regressors(grid, part, groups) * weight
        future = grid.filled[part[:, None] + leads]
        gram += x.T @ x
        moments += x.T @ (np.hstack([future - base.forecast(grid, part, leads) for base in bases]) * weight)
    return gram, moments


def solve(gram: Floats, moments: Floats, penalty: Floats) -> Floats:
    """Ridge weights from the normal equations, with each penalty relative to its regressor's sum of squares."""
    if not len(gram):
        return moments
    damped = gram + np.diag(penalty * (np.diag(gram) + 1e-3 * np.trace(gram) / len(gram)) + 1e-12)
    return linalg.cho_solve(linalg.cho_factor(damped, check_finite=False), moments, check_finite=False)


def _regressor_groups(grid: Grid, groups: Sequence[str]) -> list[str]:
    """The group of each regressor."""
    return [group for group in groups for _ in range(_group(grid, grid.known[:1], group).shape[1])]


def _regressors(grid: Grid, origins: Ints, groups: Sequence[str]) -> Floats:
    return np.hstack([np.empty((len(origins), 0)), *(_group(grid, origins, group) for group in groups)])


def _group(grid: Grid, origins: Ints, group: str) -> Floats:
    """One group's regressors, (origins, regressors)."""
    lookback, others = grid.layout.lookback, grid.others.shape[1]
    ones = np.ones((len(origins), 1))
    if group in _LAG_GROUPS:
        first, stop = _LAG_GROUPS[group]
        edges = np.concatenate([[0], log_spaced(lookback - 1, DENSE_LAGS + 32, DENSE_LAGS)])
        return _pooled_lags(grid.filled[:, None], origins, edges[first : None if stop is None else stop + 1])
    if group == "other columns' lags":
        count = int(np.clip(192 // max(others, 1), 6, 48))
        return _pooled_lags(
            grid.others, origins, np.concatenate([[0], log_spaced(min(lookback - 1, 96), count, count * 3 // 4)])
        )
    if group == "other columns' levels":
        return np.hstack([grid.others[origins], ones]) if others else grid.others[origins]
    if group == "level":
        return np.hstack([grid.filled[origins, None], ones])
    # The series of a long table share a drift and a calendar, each in proportion to how much it now moves.
    size = grid.volatility[origins, None] if grid.layout.series else ones
    if group == "drift":
        return size
    terms = size * grid.fourier_terms(origins, group, 6)
    if group in ("week", "year") and "day" in grid.layout.cycles:  # The daily pattern differs by weekday and season.
        products = grid.fourier_terms(origins, "day", 2)[:, :, None] * grid.fourier_terms(origins, group, 3)[:, None, :]
        return np.hstack([terms, size * products.reshape(len(origins), -1)])
    return terms


def _pooled_lags(values: Floats, origins: Ints, edges: Ints) -> Floats:
    """For each column of `values`, its mean over the lags between consecutive edges, less its value at the origin."""
    if len(edges) < 2 or not values.shape[1]:
        return np.empty((len(origins), 0))
    first = origins[0] - edges[-1]
    recent = values[first : origins[-1] + 1] - values[origins[0]]
    sums = np.concatenate([np.zeros_like(recent[:1]), np.cumsum(recent, axis=0)])[(origins - first)[:, None] - edges]
    means = -np.diff(sums, axis=1) / np.diff(edges)[:, None]
    return (means - recent[origins - first, None]).reshape(len(origins), -1)
