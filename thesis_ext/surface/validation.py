"""How well a fit fills cells that it has not seen, beside the best guess that ignores the row."""

from collections.abc import Callable

import numpy as np

from thesis_ext.surface.scaling import Array, Scaling

_FOLDS = 5
_FEWEST_ROWS, _FEWEST_CELLS = 20, 5  # With fewer, chance decides which guess is the better.
_LEAST_GAIN = 0.02


def hidden_cell_errors(
    truth: Array, fill: Callable[[Array], Array], scaling: Scaling, rng: np.random.Generator
) -> Array:
    """(columns, 2): the error of `fill`, and of the column's mean or commonest level, with each cell hidden once.

    It is the root mean square for a numeric column, and the share of wrong levels for a categorical one. A column with
    no cells in `truth` gets NaN.
    """
    folds, fills = rng.random(truth.shape).argsort(1) % _FOLDS, np.empty_like(truth)
    for fold in np.unique(folds):
        np.copyto(fills, fill(np.where(folds == fold, np.nan, truth)), where=folds == fold)
    means = scaling.nearest_allowed(scaling.mean)
    guesses = np.stack([fills, np.broadcast_to(np.r_[means, np.zeros(len(scaling.levels))], truth.shape)])
    numeric = np.arange(truth.shape[1]) < scaling.width
    unit = np.r_[np.where(scaling.spread > 0, scaling.spread, 1), np.ones(len(scaling.levels))]
    misses = np.where(numeric, (guesses - truth) / unit, np.sign(guesses - truth))
    with np.errstate(invalid="ignore"):
        squares = np.nansum(misses**2, 1) / (~np.isnan(truth)).sum(0)
    return np.where(numeric, np.sqrt(squares) * unit, squares).T


def is_no_better(errors: Array, counts: Array) -> bool:
    """Whether neither any column nor their average beats its baseline by more than chance would.

    `counts` are the cells that each column's errors come from. If all are few, there is no telling, and this is False.
    """
    judged = (counts >= _FEWEST_CELLS) & (errors[:, 1] > 0)
    if counts.max() < _FEWEST_ROWS or not judged.any():
        return False
    gains, counts = 1 - errors[judged, 0] / errors[judged, 1], counts[judged]
    # A guess that is unrelated to n cells gains χ² / 2n at most, and the best of k such guesses (1 + log k) / n.
    best = (gains > np.maximum(_LEAST_GAIN, (1 + np.log(len(gains))) / counts)).any()
    return not (best or gains.mean() > max(_LEAST_GAIN, 2 / counts.sum()))
