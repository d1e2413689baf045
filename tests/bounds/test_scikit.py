import math

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier, RidgeClassifierCV
from sklearn.metrics import mutual_info_score
from sklearn.model_selection import ShuffleSplit
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier, ExtraTreeClassifier
from sklearn.utils.estimator_checks import check_estimator

from thesis_ext import bounds

X, Y = load_iris(return_X_y=True)
NOISE_X, NOISE_Y = np.random.default_rng(0).normal(size=(200, 2)), np.arange(200) % 2


def test_a_memoriser_has_gap_one_half_on_rows_it_has_not_seen():
    problem = (DecisionTreeClassifier(), NOISE_X, NOISE_Y, 150)
    disjoint = bounds.measure_estimator(*problem, rng=0).gap()
    assert disjoint.certified and disjoint.value == pytest.approx(0.5, abs=0.06)
    assert f"training error 0, test error {disjoint.value:.4g}\n" in str(disjoint)
    assert "a random 150 of these 200 rows and testing on the others" in disjoint.target
    pooled = bounds.measure_estimator(*problem, replace=True, rng=0).gap()
    assert pooled.value == pytest.approx(disjoint.value * (1 - 1 / 200) ** 150, abs=0.03)
    assert "53% of test rows were trained on" in pooled.target


def test_the_mean_has_its_known_gap_in_squared_loss():
    y = NOISE_X[:, :1]
    gap = bounds.measure_estimator(DummyRegressor(), NOISE_X, y, 2, loss="squared", runs=600, rng=0).gap()
    assert not gap.certified and abs(gap.value - y.var(ddof=1)) < 3 * gap.stderr < 0.3


def test_results_do_not_depend_on_the_workers():
    shuffled = RidgeClassifierCV(cv=ShuffleSplit(1))

    def draw(S, rng):
        import torch  # New to a worker, which has to seed it all the same.

        return torch.rand(len(S))

    def results(n_jobs):
        options = {"rng": 0, "n_jobs": n_jobs}
        return (
            bounds.measure_estimator(make_pipeline(ExtraTreeClassifier()), X, Y, 30, runs=5, **options).test.tolist(),
            bounds.swap_estimator(bounds.NoisyLinearClassifier(shuffled), X, Y, 30, runs=3, **options),
            bounds.fcmi(ExtraTreeClassifier(), X, Y, 30, supersamples=2, splits=3, **options),
            bounds.measure(Y, draw, lambda S, w: w, 5, runs=4, **options).test.tolist(),
        )

    np.random.seed(0)
    assert results(1) == results(2)
    assert np.random.rand() == np.random.RandomState(0).rand()


def test_frames_texts_and_sparse_matrices():
    words = np.array(["low", "middle", "high"])[Y]
    frame = pd.DataFrame({"word": words}, index=np.arange(150)[::-1])
    for steps, data in (
        ([make_column_transformer((OneHotEncoder(), ["word"]))], frame),
        ([CountVectorizer()], words.tolist()),
        ([], sparse.coo_matrix(np.eye(3)[Y])),
    ):
        labels = pd.Series(words, index=frame.index, dtype="category")
        losses = bounds.measure_estimator(make_pipeline(*steps, MultinomialNB()), data, labels, 60, runs=2, rng=0)
        assert losses.test.shape == (2, 60) and not losses.test.any()


def test_log_loss_when_the_sample_lacks_classes():
    losses = bounds.measure_estimator(LogisticRegression(), X, Y, 1, loss="log_loss", runs=20, rng=0)
    assert not losses.train.any()
    assert np.unique(losses.test) == pytest.approx([0, math.log(1000)])


def test_a_loss_of_ones_own():
    own = bounds.measure_estimator(RidgeClassifier(), X, Y, 20, loss=np.not_equal, loss_range=(0, 1), runs=3, rng=0)
    assert own.wasserstein() == bounds.measure_estimator(RidgeClassifier(), X, Y, 20, runs=3, rng=0).wasserstein()


def test_fcmi_is_the_formula_with_scikit_learns_information():
    training_sets = []

    def answers(training_set, rows):
        """Arbitrary labels, which depend on the row and on all that was trained on."""
        return np.array(list("abc"))[(rows * training_set.sum() // 7) % 3]

    class Recording(ClassifierMixin, BaseEstimator):
        def fit(self, X, y):
            training_sets.append(X[:, 0])
            self.rows_ = X[:, 0]
            return self

        def predict(self, X):
            return answers(self.rows_, X[:, 0])

    rows = np.arange(40)
    bound = bounds.fcmi(Recording(), rows[:, None], rows.astype(str), 7, supersamples=1, splits=30, rng=0)
    informations = []
    for chosen in np.transpose(training_sets):  # Each position of the training set takes the two rows of one pair.
        pair = np.unique(chosen)
        assert len(pair) == 2
        informations.append(mutual_info_score(chosen, ["".join(answers(each, pair)) for each in training_sets]))
    assert min(informations) > 0
    assert bound.value == pytest.approx(np.sqrt(2 * np.array(informations)).mean())


def test_fcmi_separates_a_memoriser_from_a_constant():
    options = {"supersamples": 2, "splits": 20, "rng": 0}
    assert bounds.fcmi(DummyClassifier(strategy="constant", constant=0), NOISE_X, NOISE_Y, 30, **options).value == 0
    memoriser = bounds.fcmi(DecisionTreeClassifier(), NOISE_X, NOISE_Y, 30, **options)
    assert 0.5 < memoriser.value < math.sqrt(2 * math.log(2)) and not memoriser.certified


def test_noise_tightens_the_swap_bound_which_stays_above_the_gap():
    values = []
    for noise in (0.05, 1):
        problem = (bounds.NoisyLinearClassifier(RidgeClassifier(), noise), X, Y, 20)
        swap = bounds.swap_estimator(*problem, runs=30, rng=0)
        assert swap.certified and swap.value > bounds.measure_estimator(*problem, rng=0).gap().value
        values.append(swap.value)
    assert values[0] > 3 * values[1]


def test_the_swap_bound_reports_the_errors_of_the_noisy_model():
    problem = (bounds.NoisyLinearClassifier(RidgeClassifier(), 0.3), X, Y, 50)
    swap, losses = bounds.swap_estimator(*problem, runs=100, rng=0), bounds.measure_estimator(*problem, runs=100, rng=1)
    assert (swap.train_error, swap.test_error) == pytest.approx((losses.train.mean(), losses.test.mean()), abs=0.07)
    assert swap.test_error > 0.4  # Without noise it is 0.2.


def test_noisy_classifier_adds_the_stated_noise_to_the_fitted_model():
    wide = np.random.default_rng(0).normal(size=(150, 500))
    clean, noisy = (bounds.NoisyLinearClassifier(RidgeClassifier(), noise, 0).fit(wide, Y) for noise in (0, 0.3))
    np.testing.assert_allclose(clean.decision_function(wide), RidgeClassifier().fit(wide, Y).decision_function(wide))
    assert (noisy.weights_ - clean.weights_).std() == pytest.approx(0.3, rel=0.1)
    check_estimator(bounds.NoisyLinearClassifier(RidgeClassifier(), noise=0.001), on_skip=None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bounds.measure_estimator(Ridge(), X, Y, 10), "needs a classifier"),
        (lambda: bounds.fcmi(Ridge(), X, Y, 10), "needs a classifier"),
        (lambda: bounds.fcmi(SVC(), X, Y, 10, splits=1), "at least 2"),
        (lambda: bounds.measure_estimator(SVC(), X, Y, 10, loss="log_loss"), "predict_proba"),
        (lambda: bounds.measure_estimator(SVC(), X, Y, 10, loss="hinge"), "not 'hinge'"),
        (lambda: bounds.measure_estimator(SVC(), X, Y[1:], 10), "inconsistent numbers"),
        (lambda: bounds.measure_estimator(SVC(), X, np.r_[np.nan, Y[1:]], 5), "target for every row"),
        (lambda: bounds.measure_estimator(SVC(), X, np.array(list("abc"))[Y], 9, loss="squared"), "must be numbers"),
        (lambda: bounds.measure_estimator(SVC(), X, Y, 150), "takes 151 rows, but the data set has 150"),
        (lambda: bounds.measure_estimator(SVC(), X, Y, 76, n_test=75), "takes 151 rows"),
        (lambda: bounds.measure_estimator(SVC(), X, Y, 76, n_test=0), "n_test to be a whole number"),
        (lambda: bounds.measure_estimator(SVC(), X[:0], Y[:0], 5, replace=True), "no rows"),
        (lambda: bounds.swap_estimator(bounds.NoisyLinearClassifier(RidgeClassifier()), X, Y, 150), "takes 151 rows"),
        (lambda: bounds.fcmi(SVC(), X, Y, 150), "takes 151 rows"),
        (lambda: bounds.fcmi(SVC(), X, Y, 10, n_test=11), "n_test to be a whole number from 1 to 10"),
        (lambda: bounds.measure_estimator(SVC(kernel="precomputed"), X @ X.T, Y, 10), "precomputed"),
        (lambda: bounds.swap_estimator(SVC(), X, Y, 10), "without noise"),
        (lambda: bounds.NoisyLinearClassifier(SVC(kernel="linear")).fit(X, Y), "pairs of classes"),
        (lambda: bounds.NoisyLinearClassifier(make_pipeline(StandardScaler(), SVC())).fit(X, Y), "not a linear"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
