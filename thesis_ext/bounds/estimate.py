"""An estimate that says what it promises, and confidence limits for the mean of independent runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from scipy import special

from thesis_ext.bounds._checks import Floats, number

Method = Literal["hoeffding", "betting", "student"]

# The betting limit mixes constant bets: the fraction of the wealth that each stakes, and its weight in the mixture.
# Staking all is best when runs vary little beside their declared range, as is usual, so it gets the most.
_STAKES = 0.5 ** np.arange(10)
_MIXTURE_WEIGHTS = np.array([0.5] + [0.5 / 9] * 9)


@dataclass(frozen=True)
class Estimate:
    """A Monte Carlo estimate.

    Attributes:
        value: the estimate.
        stderr: its standard error, over independent runs or batches; ∞ if there is only one.
        lower: the lower confidence limit, or None for an upper bound, whose limit is one-sided.
        upper: the upper confidence limit.
        target: what is estimated or bounded.
        bias: which way `value` errs from the target on average ("none", "high" or "mixed"), and why.
        certified: whether the limits hold with probability `level` for any number of runs, given the declared
            range. Otherwise they are Student-t approximations, which can cover far less often.
        level: the limits' confidence level.
        train_error: the mean loss over all runs' training rows; None from `swap_bound`, which tests no model.
        test_error: the same over their test rows.
    """

    value: float
    stderr: float
    lower: float | None
    upper: float
    target: str
    bias: str
    certified: bool
    level: float = 0.95
    train_error: float | None = None
    test_error: float | None = None

    def __str__(self) -> str:
        limits = f"upper limit {self.upper:.4g}"
        if self.lower is not None:
            limits = f"interval [{self.lower:.4g}, {self.upper:.4g}]"
        promise = f"{'certified' if self.certified else 'uncertified'} {100 * self.level:g}%"
        lines = [f"{self.value:.4g} ± {self.stderr:.2g}, {promise} {limits}"]
        if self.train_error is not None:
            lines.append(f"training error {self.train_error:.4g}, test error {self.test_error:.4g}")
        return "\n  ".join([*lines, f"target: {self.target}", f"bias: {self.bias}"])


def significance(level: float) -> float:
    """alpha = 1 − level, for a confidence level in [0.5, 1)."""
    if not 0.5 <= number("level", level) < 1:
        raise ValueError(f"level must be a confidence level from 0.5 up to 1, such as 0.95, not {level}")
    return 1 - level


def choose_method(method: Method | None, default: Method, declaration: str, declared: bool) -> Method:
    """The method asked for, or `default` if the range named `declaration` was declared, or else Student's."""
    if method is None:
        return default if declared else "student"
    if method not in get_args(Method):
        raise ValueError(f"method must be hoeffding, betting or student, not {method!r}")
    if method != "student" and not declared:
        raise ValueError(f"a {method} limit needs {declaration} to be declared")
    return method


def standard_error(values: Floats) -> float:
    """The standard error of the mean of independent values."""
    return float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else math.inf


def upper_limit(values: Floats, alpha: float, method: Method, low: float = 0.0, high: float = math.inf) -> float:
    """A limit that the expectation of i.i.d. `values` in [low, high] exceeds with probability at most `alpha`.

    "student" needs no range and is approximate; values that are all equal show no spread, and so give it no limit.
    "hoeffding" inverts the Chernoff bound in its relative-entropy form. "betting" uses the values' spread too, so it
    is tighter when they vary much less than their range allows.
    """
    if method == "student":
        margin = special.stdtrit(len(values) - 1, 1 - alpha) * standard_error(values) if np.ptp(values) else math.inf
        return min(high, float(values.mean() + margin))
    if high == low:
        return high
    scaled = np.clip((values - low) / (high - low), 0, 1)
    evidence = _hoeffding_evidence if method == "hoeffding" else _betting_evidence
    return low + (high - low) * _largest_plausible(
        lambda mean: evidence(scaled, mean) > -math.log(alpha), scaled.mean()
    )


def _hoeffding_evidence(scaled: Floats, mean: float) -> float:
    seen = scaled.mean()
    return len(scaled) * float(special.rel_entr(seen, mean) + special.rel_entr(1 - seen, 1 - mean))


def _betting_evidence(scaled: Floats, mean: float) -> float:
    """The log wealth (an e-value) from betting, run after run, that the expectation is below `mean`.

    If it is not, each factor averages at most 1, so by Markov's inequality the wealth reaches 1 / alpha with
    probability at most alpha. The idea is that of Waudby-Smith and Ramdas.
    """
    factors = 1 + _STAKES[:, None] * ((1 - scaled) / (1 - mean) - 1)
    with np.errstate(divide="ignore"):
        return float(np.logaddexp.reduce(np.log(_MIXTURE_WEIGHTS) + np.log(factors).sum(axis=1)))


def _largest_plausible(rejected: Callable[[float], bool], low: float) -> float:
    """Bisect [low, 1] for where `rejected` turns true, and return a point on its rejected side, which is safe."""
    high = 1.0
    while high - low > 1e-12:
        middle = (low + high) / 2
        low, high = (low, middle) if rejected(middle) else (middle, high)
    return float(high)
