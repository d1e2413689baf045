"""Calibrating prediction intervals on errors that the model was not fitted to."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats

from thesis_ext.forecasting.arrays import Floats

RECENT_ERRORS = 24
_OUTLIER = 10.0  # Times the size that most errors stay within.


def mean_size(errors: NDArray[np.floating]) -> Floats:
    """The mean absolute error of each lead, skipping NaN. A lead with no error to go by takes its neighbours'."""
    counts = np.sum(~np.isnan(errors), axis=0)
    seen = np.flatnonzero(counts)
    if not len(seen):
        return np.ones(len(counts))
    sums = np.nansum(np.abs(errors, dtype=np.float64), axis=0)
    return np.interp(np.arange(len(counts)), seen, sums[seen] / counts[seen])


def half_widths(held_out: Floats, fitted: Floats, origins: int, level: float) -> Floats:
    """For each lead, the size that a share `level` of new errors stay within, (horizon,).

    Errors from neighbouring origins overlap, so there are far fewer independent ones than there seem to be. With few,
    all leads share one quantile, and it is widened as Student's t widens a normal one.

    Args:
        held_out: (any, horizon) errors on the calibration rows, NaN where the target has no value.
        fitted: (any, horizon) errors on training rows. They help to tell how errors grow with the lead, and
            widen the intervals if the calibration rows were few, and calmer than the rest. They never narrow them.
        origins: How many origins `held_out` was drawn from.
        level: The coverage wanted.
    """
    both = np.concatenate([fitted, held_out])
    # A few outliers, as of a series that starts to move, must not set the growth or hide how many others there are.
    limit = _OUTLIER * np.nanquantile(np.abs(both), max(level, 0.9)) or np.inf
    both = both.clip(-limit, limit)
    growth = mean_size(both)
    # A short series has few errors at the far leads, or none. Those grow from the others' as a random walk's would.
    counts, leads = np.sum(~np.isnan(both), axis=0), np.arange(1, len(growth) + 1)
    last = leads[counts >= counts.max() / 2][-1]
    growth[last:] = np.maximum(growth[last:], growth[(last - 1) // 2 : last].mean() * np.sqrt(leads[last:] / last))
    unit = np.where(growth > 0, growth, 1.0)
    sizes = np.abs(held_out) / unit
    pooled = np.nanquantile(sizes, level)
    own = np.nanquantile(np.where(np.isnan(sizes).all(axis=0), pooled, sizes), level, axis=0)
    independent = max(origins * _independent_share(np.abs(both) / unit), 3)
    share = independent / (independent + 100)
    widening = stats.t.ppf(0.5 + level / 2, independent) / stats.norm.ppf(0.5 + level / 2)
    conservative = max(pooled, np.nanquantile(np.abs(both) / unit, level))
    return growth * (share * own + (1 - share) * conservative) * widening


def recent_half_widths(errors: Floats, level: float) -> Floats:
    """Intervals from the latest errors alone, for a forecast that made none in the fit.

    Both arrays are (consecutive origins, horizon). Each origin uses only the errors that are known by then.
    """
    known = pd.DataFrame({lead: pd.Series(each**2).shift(lead) for lead, each in enumerate(errors.T, 1)})
    sizes = np.sqrt(known.rolling(RECENT_ERRORS, min_periods=1).mean().fillna(0.0).to_numpy().clip(0))
    # The errors of far leads are known late, so those are at least as wide as the nearer ones.
    return np.asarray(np.maximum.accumulate(sizes, axis=1) * stats.t.ppf(0.5 + level / 2, RECENT_ERRORS))


def _independent_share(sizes: Floats) -> float:
    """Independent errors for each origin: one for white noise, and about 2 / horizon for a random walk."""
    sizes = sizes[~np.isnan(sizes).all(axis=1)]
    horizon, between = sizes.shape[1], float(np.var(np.nanmean(sizes, axis=1)))
    return min(float(np.nanvar(sizes)) / between / horizon, 1.0) if between > 0 else 1.0
