"""Generalization bounds: the theorems of Chapter 2, exact answers for small problems, and estimators for any learner.

Throughout, S holds n independent samples, W is what is learned from them, I = I(S; W) in nats, and the gap is
E[population risk − training risk]. Every bound concerns that average over S and W, never one trained model.
Given a finite data set, S is n of its rows at random, and the mean loss on the other rows stands for the population's.
If the rows are independent draws, the mean of that gap over such data sets is exactly the gap on new data.

All estimators take these options:

- `rng` is a seed or a Generator. Each run seeds the global generators of torch, NumPy and Python from it, and they are
  restored at the end. On a GPU, repeatable results also need `torch.use_deterministic_algorithms(True)`.
- `n_jobs` is joblib's number of workers, and −1 uses every core. Each run gets one thread, and no result depends on it.
- `progress` draws a progress bar, in a terminal or notebook.

A confidence limit has a `level` and a `method`:

- "hoeffding" is Hoeffding's limit in its relative-entropy form. It is certified, and needs a declared range.
- "betting" is certified too, and tighter when runs vary little beside that range.
- "student" needs no range, and is approximate. It is infinite if all the runs give one value.

A certified 95% limit cannot fall much below 3 / `runs` of the range. A run that breaks a declared range, diameter or
Lipschitz constant is an error, but seeing no such run proves nothing.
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
