"""The swap bound: an upper bound on Theorem 2.10's B_p from how far one replaced sample moves the learner."""

import copy
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, Literal

import joblib
import numpy as np

from thesis_ext.bounds import _checks, formulas
from thesis_ext.bounds._runs import Seed, map_runs, start_stream
from thesis_ext.bounds._source import Rows, Source, take
from thesis_ext.bounds._torch import detached, eval_mode, is_module, to_numpy
from thesis_ext.bounds.estimate import Estimate, Method, choose_method, significance, standard_error, upper_limit
from thesis_ext.bounds.losses import Learn, Loss

Distance = Callable[[Any, Any], Any]

# Samples of each run that are compared with the fresh one, to test the declared diameter and Lipschitz constant.
_CHECKED_ROWS = 4


def swap_bound(
    sample: Any,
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
    """Estimate swap_p = lipschitz · E[d(X_i, X')^p · TV(P_W|S, P_W|S')]^(1/p), which is at least |gap|.

    S' is S with a random sample X_i replaced by a fresh X'. Each run trains on both, with the same seeds. For
    independent samples swap_p is at least B_p too; the distinct rows of a data set are not independent.

    For a data set it still bounds the gap. (S', X', X_i) has the law of (S, X_i, X'), so 2·gap is
    E ∫ h d(P_W|S − P_W|S') with h(w) = ℓ(X', w) − ℓ(X_i, w), and |h| ≤ lipschitz · d(X_i, X'). If its rows are
    independent draws, the mean of swap_1 over such data sets is at least B_1.

    Args:
        sample: a data set, from which each run draws n + 1 distinct rows: an array, tensor, list or DataFrame, or a
            tuple or dict of them such as (X, y). Or a function: `sample(size, rng)` returns independent rows so held.
        learn: `learn(S, rng)` returns the output, before any `noise`. Its randomness is seeded as in `measure`.
        lipschitz: one constant L with |ℓ(x, w) − ℓ(x', w)| ≤ L · metric(x, x') for all w. Derive it, since an
            estimate from samples is too low. For 0-1 loss, put distinct samples 1 apart and take 1.
        metric: `metric(a, b)` is the distance between two rows.
        noise: the bound is for the model `learn(S, rng) + noise · N(0, Id)`, and not for the noiseless one. In a
            torch module the noise is on the parameters, and any change in the buffers counts in full. The module must
            hold nothing else that depends on the data.
        tv: in place of `noise`: "probabilities" if `learn` returns a distribution over outputs, or `tv(w, w')`, at
            least the total variation between the laws that two returned values stand for. With neither, any
            difference between outputs counts in full, which is valid but says nothing for continuous weights.
        diameter: the largest value `metric` can take. It makes the limit certified, by "hoeffding" unless `method`
            says otherwise.
        loss: `loss(S, w)`, if given, tests `lipschitz` on the samples seen.

    Raises `ValueError` as soon as a run breaks `diameter` or `lipschitz`, or yields a non-finite value.
    """
    source = Source(sample, n, n_test=1)
    p, lipschitz = _checks.number("p", p, low=1), _checks.number("lipschitz", lipschitz)
    max_distance = math.inf if diameter is None else _checks.number("diameter", diameter)
    method = choose_method(method, "hoeffding", "diameter", diameter is not None)
    significance(level)  # A bad level is refused before the runs, not after.
    variation = _variation(noise, tv)

    def fit(data: Any, rows: Rows, generator: np.random.Generator) -> Any:
        # The copy guards against a learner that returns the same object each time, refitted.
        return copy.deepcopy(detached(learn(take(data, rows), generator)))

    def run(_: int, generator: np.random.Generator) -> float:
        data, train, (fresh,) = source.draw(generator)
        position, output, swapped = fit_twice(functools.partial(fit, data), train, fresh, generator)
        checked = np.roll(train, -position)[:_CHECKED_ROWS]  # The replaced row comes first.
        distances = np.array(
            [_distance(metric, take(data, int(i)), take(data, int(fresh)), max_distance) for i in checked]
        )
        if loss is not None:
            with eval_mode(output):
                losses = _checks.row_losses(loss(take(data, np.append(checked, fresh)), output), len(checked) + 1)
            _check_lipschitz(losses, distances, lipschitz)
        total_variation = _checks.number("the total variation", variation(output, swapped), high=1 + _checks.ROUNDING)
        return distances[0] ** p * total_variation

    costs = np.array(map_runs(run, runs, rng, n_jobs, f"Swapping, n = {n}", progress))
    return swap_estimate(
        costs, source, level, method, lipschitz=lipschitz, p=p, diameter=max_distance, noisy=bool(noise)
    )


def fit_twice(learn: Learn, train: Rows, fresh: int, generator: np.random.Generator) -> tuple[int, Any, Any]:
    """A random position in `train`, and what is learned, with the same seeds, before and after `fresh` takes it."""
    position, seed = generator.integers([len(train), 2**63]).tolist()
    swapped = train.copy()
    swapped[position] = fresh
    return position, learn(train, start_stream(seed)), learn(swapped, start_stream(seed))


def swap_estimate(
    costs: _checks.Floats,
    source: Source,
    level: float,
    method: Method,
    *,
    lipschitz: float,
    p: float,
    diameter: float,
    noisy: bool,
) -> Estimate:
    """The estimate of swap_p from each run's d(X_i, X')^p · TV."""

    def root(cost: float) -> float:
        return formulas.wasserstein_bound(cost, 1, lipschitz=lipschitz, p=p)

    mean, error = float(costs.mean()), standard_error(costs)
    theorem = f"B_{p:g} of Theorem 2.10, and so on " if source.independent else ""
    return Estimate(
        value=root(mean),
        stderr=root(mean) * error / (p * mean) if root(mean) else root(error),
        lower=None,
        upper=root(upper_limit(costs, significance(level), method, high=diameter**p)),
        target=f"an upper bound on {theorem}|gap|{' with the noise' if noisy else ''}{source.scope}",
        bias="high: it is unbiased for swap_1, which is at least the target"
        if p == 1
        else f"mixed: swap_{p:g} is at least the target, but the root biases its estimate low (not its limit)",
        certified=method != "student",
        level=level,
    )


def gaussian_variation(first: Any, second: Any, noise: float) -> float:
    """The total variation between N(first, noise²·Id) and N(second, noise²·Id), for noise > 0."""
    if is_module(first):
        if not np.array_equal(_flat(first.buffers()), _flat(second.buffers())):
            return 1.0
        first, second = _flat(first.parameters()), _flat(second.parameters())
    difference = _difference(*(_checks.finite("learn's outputs", output) for output in (first, second)))
    return math.erf(float(np.linalg.norm(difference)) / (2 * math.sqrt(2) * noise))


def _flat(tensors: Iterable[Any]) -> _checks.Floats:
    return np.concatenate([np.zeros(0), *(np.ravel(to_numpy(tensor)) for tensor in tensors)])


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
    first, second = to_numpy((first, second))
    if np.isscalar(first) or hasattr(first, "__array__"):
        if np.asarray(first).dtype.kind == "f":
            first, second = (_checks.finite("learn's outputs", output) for output in (first, second))
        return not np.array_equal(first, second)
    return joblib.hash(first) != joblib.hash(second)


def _half_l1(first: Any, second: Any) -> float:
    laws = (_checks.probabilities("learn's outputs", np.ravel(to_numpy(output))) for output in (first, second))
    return float(np.abs(_difference(*laws)).sum()) / 2


def _difference(first: _checks.Floats, second: _checks.Floats) -> _checks.Floats:
    if first.shape != second.shape:
        raise ValueError(f"learn must return outputs of one shape, but gave {first.shape} and {second.shape}")
    return first - second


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
