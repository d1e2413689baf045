"""The swap bound: an upper bound on Theorem 2.10's B_p from how far one replaced sample moves the learner."""

import copy
import math
from collections.abc import Callable
from typing import Any, Literal

import joblib
import numpy as np
from numpy.typing import NDArray

from thesis_ext._checks import whole_number
from thesis_ext.bounds import _checks, formulas
from thesis_ext.bounds._runs import Seed, map_runs
from thesis_ext.bounds.estimate import Estimate, Method, choose_method, risk_of, standard_error, upper_limit
from thesis_ext.bounds.losses import Learn, Loss, Sample

Distance = Callable[[Any, Any], Any]

# Samples of each run that are compared with the fresh one, to test the declared diameter and Lipschitz constant.
_CHECKED_ROWS = 4


def swap_bound(
    sample: Sample,
    learn: Learn,
    n: int,
    *,
    lipschitz: float,
    metric: Distance,
    noise: float | None = None,
    tv: Distance | Literal["probabilities"] | None = None,
    p: float = 1,
    diameter: float | None = None,
    loss: Loss | None = None,
    runs: int = 500,
    level: float = 0.95,
    method: Method | None = None,
    rng: Seed = None,
    n_jobs: int = 1,
    progress: bool = True,
) -> Estimate:
    """Estimate swap_p = lipschitz · E[d(X_i, X')^p · TV(P_W|S, P_W|S')]^(1/p), which is at least B_p and |gap|.

    S' is S with a random sample X_i replaced by a fresh X'. Each run trains on both, with the same seed.

    Args:
        sample: `sample(n, rng)` returns n independent rows: an array, tensor, list or DataFrame, or a tuple of
            them such as (X, y).
        learn: `learn(S, rng)` returns the output, before any `noise`.
        lipschitz: one constant L with |ℓ(x, w) − ℓ(x', w)| ≤ L · metric(x, x') for all w. Derive it, since an
            estimate from samples is too low.
        metric: `metric(a, b)` is the distance between two rows.
        noise: the bound is for the model `learn(S, rng) + noise · N(0, Id)`, and not for the noiseless one.
        tv: in place of `noise`: "probabilities" if `learn` returns a distribution over outputs, or `tv(w, w')`, at
            least the total variation between the laws that two returned values stand for. With neither, any
            difference between outputs counts in full, which is valid but says nothing for continuous weights.
        diameter: the largest value `metric` can take. It makes the limit certified, by "hoeffding" unless `method`
            says otherwise.
        loss: `loss(S, w)`, if given, tests `lipschitz` on the samples seen.
        rng: a seed or a Generator. The result does not depend on `n_jobs`, joblib's number of workers.

    Raises `ValueError` as soon as a run breaks `diameter` or `lipschitz`, or yields a non-finite value.
    """
    n, p, lipschitz = whole_number("n", n, 1), _checks.number("p", p, low=1), _checks.number("lipschitz", lipschitz)
    reach = math.inf if diameter is None else _checks.number("diameter", diameter)
    risk, method = risk_of(level), choose_method(method, "hoeffding", "diameter", diameter is not None)
    variation = _variation(noise, tv)

    def run(_: int, generator: np.random.Generator) -> float:
        # Row 0 is replaced by row n, at a random place in the training set.
        rows = _take(_checked_rows(sample(n + 1, generator), n + 1), generator.permutation(n + 1))
        order, seed = generator.permutation(n), generator.integers(2**63)
        # The copy guards against a learner that returns the same object each time, refitted.
        output = copy.deepcopy(learn(_take(rows, order), np.random.default_rng(seed)))
        swapped = learn(_take(rows, np.where(order == 0, n, order)), np.random.default_rng(seed))
        checked = np.arange(min(n, _CHECKED_ROWS))
        distances = np.array([_distance(metric, _take(rows, i), _take(rows, n), reach) for i in checked.tolist()])
        if loss is not None:
            losses = _checks.row_losses(loss(_take(rows, np.append(checked, n)), output), len(checked) + 1)
            _check_lipschitz(losses, distances, lipschitz)
        total_variation = _checks.number("the total variation", variation(output, swapped), high=1 + _checks.ROUNDING)
        return distances[0] ** p * total_variation

    def root(cost: float) -> float:
        return formulas.wasserstein_bound(cost, 1, lipschitz=lipschitz, p=p)

    costs = np.array(map_runs(run, runs, rng, n_jobs, f"Swapping, n = {n}", progress))
    mean, error = float(costs.mean()), standard_error(costs)
    return Estimate(
        value=root(mean),
        stderr=root(mean) * error / (p * mean) if root(mean) else root(error),
        lower=None,
        upper=root(upper_limit(costs, risk, method, high=reach**p)),
        target=f"an upper bound on B_{p:g} of Theorem 2.10, and so on |gap|" + (", with the noise" if noise else ""),
        bias="high: it is unbiased for swap_1, which is at least B_1"
        if p == 1
        else f"mixed: swap_{p:g} is at least B_{p:g}, but the root biases its estimate low (not its limit)",
        certified=method != "student",
        level=level,
    )


def gaussian_variation(first: Any, second: Any, noise: float) -> float:
    """The total variation between N(first, noise²·Id) and N(second, noise²·Id), for noise > 0."""
    difference = _difference(*(_checks.finite("learn's outputs", output) for output in (first, second)))
    return math.erf(float(np.linalg.norm(difference)) / (2 * math.sqrt(2) * noise))


def _variation(noise: float | None, tv: Distance | str | None) -> Distance:
    if noise is not None and tv is not None:
        raise ValueError("give noise or tv, not both")
    if noise is not None and _checks.number("noise", noise) > 0:
        return lambda first, second: gaussian_variation(first, second, noise)
    if tv is None:
        return _differ
    if tv == "probabilities":
        return _half_l1
    if not callable(tv):
        raise ValueError(f"tv must be 'probabilities' or a function of two outputs, not {tv!r}")
    return tv


def _differ(first: Any, second: Any) -> bool:
    if np.isscalar(first) or hasattr(first, "__array__"):
        if np.asarray(first).dtype.kind == "f":
            first, second = (_checks.finite("learn's outputs", output) for output in (first, second))
        return not np.array_equal(first, second)
    return joblib.hash(first) != joblib.hash(second)


def _half_l1(first: Any, second: Any) -> float:
    laws = (_checks.probabilities("learn's outputs", np.ravel(output)) for output in (first, second))
    return float(np.abs(_difference(*laws)).sum()) / 2


def _difference(first: _checks.Floats, second: _checks.Floats) -> _checks.Floats:
    if first.shape != second.shape:
        raise ValueError(f"learn must return outputs of one shape, but gave {first.shape} and {second.shape}")
    return first - second


def _checked_rows(data: Any, rows: int) -> Any:
    for part in data if isinstance(data, tuple) else (data,):
        shape = part.shape if hasattr(part, "shape") else (len(part),)
        if tuple(shape[:1]) != (rows,):
            raise ValueError(f"sample({rows}, rng) must return {rows} rows, but gave the shape {tuple(shape)}")
    return data


def _take(data: Any, index: int | NDArray[np.int64]) -> Any:
    if isinstance(data, tuple):
        return tuple(_take(part, index) for part in data)
    if isinstance(data, list) and not isinstance(index, int):
        return [data[i] for i in index]
    return getattr(data, "iloc", data)[index]


def _distance(metric: Distance, first: Any, second: Any, diameter: float) -> float:
    distance = _checks.number("the metric's value", metric(first, second))
    if distance > diameter * (1 + _checks.ROUNDING):
        raise ValueError(f"two samples lie {distance:g} apart, which breaks the declared diameter {diameter:g}")
    return distance


def _check_lipschitz(losses: _checks.Floats, distances: _checks.Floats, lipschitz: float) -> None:
    """Compare each loss with the last, given each sample's distance from the last."""
    changes = np.abs(losses[:-1] - losses[-1])
    excess = changes - lipschitz * distances
    if excess.max() > _checks.ROUNDING * np.abs(losses).max():
        raise ValueError(
            f"the declared Lipschitz constant {lipschitz:g} is broken: the loss differs by "
            f"{changes[excess.argmax()]:g} between two samples {distances[excess.argmax()]:g} apart"
        )
