"""Generalization bounds: the theorems of Chapter 2, exact answers for small problems, and estimators for any learner.

Throughout, S holds n independent samples, W is what is learned from them, I = I(S; W) in nats, and the gap is
E[population risk − training risk]. Every bound concerns that average over S and W, never one trained model.
Given a finite data set, S is n of its rows at random, and the mean loss on the other rows stands for the population's.
"""

from thesis_ext.bounds.estimate import Estimate
from thesis_ext.bounds.exact import Exact, gaussian_mean
from thesis_ext.bounds.finite import finite_learner
from thesis_ext.bounds.formulas import (
    bounded_transport_constant,
    excess_risk_bound,
    gaussian_transport_constant,
    lipschitz_constant,
    mi_bound,
    sgld_information,
    tensorize,
    transport_bound,
    transport_inequality,
    wasserstein_bound,
)
from thesis_ext.bounds.losses import Losses, measure
from thesis_ext.bounds.noisy import NoisyLinearClassifier
from thesis_ext.bounds.scikit import fcmi, measure_estimator, swap_estimator
from thesis_ext.bounds.swap import swap_bound

__all__ = [
    "Estimate",
    "Exact",
    "Losses",
    "NoisyLinearClassifier",
    "bounded_transport_constant",
    "excess_risk_bound",
    "fcmi",
    "finite_learner",
    "gaussian_mean",
    "gaussian_transport_constant",
    "lipschitz_constant",
    "measure",
    "measure_estimator",
    "mi_bound",
    "sgld_information",
    "swap_bound",
    "swap_estimator",
    "tensorize",
    "transport_bound",
    "transport_inequality",
    "wasserstein_bound",
]
