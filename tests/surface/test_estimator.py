"""`SurfaceModel` as scikit-learn sees it."""

from sklearn.utils.estimator_checks import parametrize_with_checks

from thesis_ext import SurfaceModel


@parametrize_with_checks([SurfaceModel(hidden_sizes=(8,), epochs=2, batch_size=16)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)
