"""A linear classifier with Gaussian noise on its weights: the kind of model that the swap bound can cover."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.pipeline import Pipeline
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from thesis_ext.bounds._checks import Floats, number


class NoisyLinearClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Fit a linear classifier, then add N(0, noise²) to each of its coefficients and intercepts.

    Args:
        estimator: a scikit-learn classifier with `coef_` and `intercept_`, such as `LogisticRegression`, that has
            one score for each class, or a single score for two. A Pipeline is refused: its fitted steps would
            carry the data into the model without noise.
        noise: the noise's standard deviation. More of it tightens the bound and costs accuracy.

    Attributes:
        weights_: the noisy weights (scores, features + 1), with the intercepts last.
    """

    def __init__(self, estimator: Any, noise: float = 0.1, random_state: Any = None) -> None:
        self.estimator = estimator
        self.noise = noise
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Fit a clone of `estimator`, and keep only its classes and noisy weights."""
        noise = number("noise", self.noise)
        if isinstance(self.estimator, Pipeline):
            raise ValueError("a Pipeline is not a linear classifier: its fitted steps would get no noise")
        X, y = validate_data(self, X, y, accept_sparse="csr")
        fitted = clone(self.estimator).fit(X, y)
        if not all(hasattr(fitted, name) for name in ("coef_", "intercept_", "classes_")):
            raise ValueError(f"{type(fitted).__name__} is not a linear classifier with coef_ and intercept_")
        if hasattr(fitted, "support_vectors_") and len(fitted.classes_) > 2:
            raise ValueError(f"{type(fitted).__name__} scores pairs of classes, not classes; use LinearSVC")
        slopes = fitted.coef_.toarray() if sparse.issparse(fitted.coef_) else np.atleast_2d(fitted.coef_)
        weights = np.column_stack([slopes, np.broadcast_to(fitted.intercept_, len(slopes))])
        self.classes_ = fitted.classes_
        self.weights_ = weights + noise * check_random_state(self.random_state).standard_normal(weights.shape)
        return self

    def decision_function(self, X: Any) -> Floats:
        """Scores (rows, classes), or (rows,) for the second of two classes."""
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse="csr", reset=False)
        scores = X @ self.weights_[:, :-1].T + self.weights_[:, -1]
        return scores[:, 0] if len(self.weights_) == 1 else scores

    def predict(self, X: Any) -> NDArray[Any]:
        """The class with the highest score, for each row."""
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
