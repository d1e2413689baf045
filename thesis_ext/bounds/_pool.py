"""A scikit-learn estimator and a data set, seen as a learner whose samples are row numbers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import clone, is_classifier
from sklearn.dummy import DummyClassifier
from sklearn.utils import _safe_indexing, get_tags, indexable

from thesis_ext.bounds._checks import Floats, finite
from thesis_ext.bounds._source import Rows

PredictionLoss = Callable[[Any, Any], ArrayLike]

_LEAST_PROBABILITY = 1e-3
LOSS_RANGES = {
    "zero_one": (0.0, 1.0),
    "log_loss": (0.0, -math.log(_LEAST_PROBABILITY)),
    "absolute": None,
    "squared": None,
}


class Pool:
    """Fits and scores clones of an estimator on chosen rows of (X, y). `rows` holds all the row numbers."""

    def __init__(self, estimator: Any, X: Any, y: Any) -> None:
        self.estimator = clone(estimator)
        # A run that drew a missing target only for its test set would count it as a miss.
        if missing := np.count_nonzero(pd.isna(np.asarray(y))):
            raise ValueError(f"y must hold a target for every row, but lacks {missing:,}")
        self.X, self.y = indexable(X, np.asarray(y))
        if self.y.shape[1:] == (1,):
            self.y = self.y[:, 0]
        self.rows = np.arange(len(self.y))
        if get_tags(estimator).input_tags.pairwise:
            raise ValueError("an estimator with a precomputed kernel or metric cannot be refitted on sampled rows")
        self._seeds = [name for name in self.estimator.get_params() if name.split("__")[-1] == "random_state"]

    def require_classifier(self, user: str) -> None:
        """Raise `ValueError` unless the estimator is a classifier."""
        if not is_classifier(self.estimator):
            raise ValueError(f"{user} needs a classifier, which {type(self.estimator).__name__} is not")

    def learn(self, rows: Rows, rng: np.random.Generator) -> Any:
        """Fit a clone, seeded from `rng`. Given one class only, which many classifiers refuse, predict that class."""
        y = self.y[rows]
        if is_classifier(self.estimator) and (y == y[0]).all():
            return DummyClassifier().fit(np.zeros((len(y), 1)), y)
        seeds = {name: int(rng.integers(2**31)) for name in self._seeds}
        return clone(self.estimator).set_params(**seeds).fit(_safe_indexing(self.X, rows), y)

    def predict(self, rows: Rows, model: Any) -> NDArray[Any]:
        """The model's predictions, shaped like the rows' targets."""
        return np.asarray(model.predict(_safe_indexing(self.X, rows))).reshape(self.y[rows].shape)

    def loss(self, loss: str | PredictionLoss, rows: Rows, model: Any) -> ArrayLike:
        """One loss for each row. With several outputs, errors are summed, and any wrong label is a miss."""
        if loss == "log_loss":
            return self._log_loss(rows, model)
        truth, predicted = self.y[rows], self.predict(rows, model)
        if callable(loss):
            return loss(truth, predicted)
        if loss == "zero_one":
            return (truth != predicted).reshape(len(rows), -1).any(axis=1)
        errors = np.abs(finite(f"y, for loss={loss!r},", truth) - predicted).reshape(len(rows), -1)
        return (errors**2 if loss == "squared" else errors).sum(axis=1)

    def _log_loss(self, rows: Rows, model: Any) -> Floats:
        # A class that the training set lacked matches no column, and so has probability 0.
        matches = self.y[rows, None] == model.classes_
        probability = (model.predict_proba(_safe_indexing(self.X, rows)) * matches).sum(axis=1, dtype=np.float64)
        return -np.log(np.clip(probability, _LEAST_PROBABILITY, 1))
