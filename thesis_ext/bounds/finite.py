"""Exact answers for a learner on a finite alphabet, by enumerating its data sets and solving each transport problem."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from thesis_ext._checks import whole_number
from thesis_ext.bounds import _checks, formulas
from thesis_ext.bounds._checks import Floats
from thesis_ext.bounds.exact import Exact

Pairwise = ArrayLike | Callable[[Any, Any], Any]
Kernel = ArrayLike | Callable[[NDArray[np.int64]], Any]

# The work allowed, in transport problems of max_states × max_states.
_MAX_PROBLEMS = 100


def finite_learner(
    px: ArrayLike,
    kernel: Kernel,
    loss: Pairwise,
    metric: Pairwise,
    n: int,
    *,
    p: float = 1,
    max_states: int = 2000,
    lipschitz: float | None = None,
) -> Exact:
    """The gap and every bound for n samples from the symbols 0, …, m − 1, and outputs 0, …, k − 1.

    Args:
        px: the symbols' m probabilities.
        kernel: `kernel(S)` takes an integer array of n symbols and returns the k probabilities P(w | S). Or an
            array (m^n, k), whose rows follow `itertools.product(range(m), repeat=n)`.
        loss: `loss(x, w)`, or an array (m, k). Theorem 2.8 is applied with half its range.
        metric: `metric(x, x')`, or an array (m, m).
        p: the order of `wasserstein` and `swap`. A finite law satisfies T_p only for p = 1, so `transport_bound` is
            ∞ for any other.
        max_states: the most data sets, m^n, to enumerate. Very many outputs count against it too.
        lipschitz: a constant to check and use; by default the least one that holds.

    Raises `ValueError` for an enumeration too large, for invalid tables, and for a constant that does not hold.
    """
    n, p, max_states = whole_number("n", n, 1), _checks.number("p", p, low=1), whole_number("max_states", max_states, 1)
    prior = _checks.probabilities("px", px)
    if prior.ndim != 1:
        raise ValueError(f"px must be one probability for each symbol, but has the shape {prior.shape}")
    states = _enumerate(len(prior), n, max_states)
    channel = _channel(kernel, states, len(prior), max_states)
    losses = _table("loss", loss, len(prior), channel.shape[1])
    distances = _table("metric", metric, len(prior), len(prior))
    lipschitz = _lipschitz(losses, distances, lipschitz)

    weights = prior[states].prod(axis=1)
    joint = weights[:, None] * channel
    sample_joints = [_around(joint, len(prior), i).sum(axis=(0, 2)) for i in range(n)]  # Each is P(X_i, W).
    mi, spread = _information(joint), float(np.ptp(losses)) / 2
    cost = np.asarray(sum((distances**p)[np.ix_(column, column)] for column in states.T))
    swaps = {order: _swap_cost(prior, weights, channel, distances**order, n) for order in {1, p}}
    c = formulas.bounded_transport_constant(distances.max())
    return Exact(
        gap=float(((np.outer(prior, joint.sum(axis=0)) - np.mean(sample_joints, axis=0)) * losses).sum()),
        per_sample=lipschitz * sum(_mean_transport(one, distances) for one in sample_joints) / n,
        wasserstein=formulas.wasserstein_bound(_mean_transport(joint, cost), n, lipschitz=lipschitz, p=p),
        swap=formulas.wasserstein_bound(swaps[p], n, lipschitz=lipschitz, p=p),
        swap_1=formulas.wasserstein_bound(swaps[1], n, lipschitz=lipschitz, p=1),
        mi=mi,
        mi_bound=formulas.mi_bound(mi, n, sigma=spread),
        per_sample_mi_bound=sum(formulas.mi_bound(_information(one), 1, sigma=spread) for one in sample_joints) / n,
        transport_bound=formulas.transport_bound(mi, n, lipschitz=lipschitz, c=c) if p == 1 else math.inf,
        lipschitz=lipschitz,
        p=p,
    )


def _enumerate(symbols: int, n: int, max_states: int) -> NDArray[np.int64]:
    # Capping the exponent keeps the power small, and does not change the comparison.
    if n > max_states or symbols ** min(n, max_states.bit_length()) > max_states:
        raise ValueError(
            f"the enumeration is too large: {symbols}^{n} data sets, with max_states={max_states}. "
            "Lower n, raise max_states, or estimate with swap_bound"
        )
    return np.array(list(itertools.product(range(symbols), repeat=n)), dtype=np.int64)


def _channel(kernel: Kernel, states: NDArray[np.int64], symbols: int, max_states: int) -> Floats:
    """P(w | S), with a row for each data set."""
    table = np.asarray([kernel(state.copy()) for state in states] if callable(kernel) else kernel)
    if table.shape[:-1] not in ((len(states),), (symbols,) * states.shape[1]):
        raise ValueError(
            f"kernel must give each of the {len(states)} data sets one probability for every output (one-hot, for a "
            f"deterministic learner), but its table has the shape {table.shape}"
        )
    channel = _checks.probabilities("the kernel's rows", table.reshape(len(states), -1))
    work = len(states) * max(int(np.count_nonzero(channel)), symbols * channel.shape[1])
    if work > _MAX_PROBLEMS * max_states**2:
        raise ValueError(
            f"the enumeration is too large: {channel.shape[1]} outputs for each of {len(states)} data sets, with "
            f"max_states={max_states}. Use fewer outputs, or raise max_states"
        )
    return channel


def _table(name: str, source: Pairwise, rows: int, columns: int) -> Floats:
    if callable(source):
        source = [[source(row, column) for column in np.arange(columns)] for row in np.arange(rows)]
    table = _checks.finite(name, source)
    if table.shape != (rows, columns):
        raise ValueError(f"{name} must have the shape {(rows, columns)}, not {table.shape}")
    return table


def _lipschitz(losses: Floats, distances: Floats, declared: float | None) -> float:
    apart = ~np.eye(len(distances), dtype=bool)
    if distances.diagonal().any() or (distances[apart] < 0).any() or not np.allclose(distances, distances.T):
        raise ValueError("metric must be symmetric, non-negative, and 0 from a symbol to itself")
    changes = np.array([np.abs(losses - row).max(axis=1) for row in losses])
    if changes[distances == 0].any():
        raise ValueError("the loss has no Lipschitz constant: it differs between symbols at distance 0")
    least = float((changes[distances > 0] / distances[distances > 0]).max(initial=0))
    if declared is None:
        return least
    if _checks.number("lipschitz", declared) * (1 + _checks.ROUNDING) < least:
        raise ValueError(f"the declared Lipschitz constant {declared} is broken: the least that holds is {least:g}")
    return float(declared)


def _around(table: Floats, symbols: int, i: int) -> Floats:
    """View a table with a row for each data set as (earlier samples, sample i, later samples, columns)."""
    return table.reshape(symbols**i, symbols, -1, table.shape[1])


def _information(joint: Floats) -> float:
    rows, columns = joint.sum(axis=1, keepdims=True), joint.sum(axis=0)
    # Divergences of the posteriors, since the product of two tiny marginals can underflow.
    posteriors = joint[:, columns > 0] / columns[columns > 0]
    return max(0.0, float(special.rel_entr(posteriors, rows).sum(axis=0) @ columns[columns > 0]))


def _mean_transport(joint: Floats, cost: Floats) -> float:
    """E over the columns of `joint` of the least cost of moving the rows' marginal to their posterior."""
    import ot  # POT imports torch, which the estimators' worker processes can do without.

    prior, total = joint.sum(axis=1), 0.0
    for column in joint.T[joint.any(axis=0)]:
        mass, support = column.sum(), column > 0
        value, log = ot.emd2(prior, column[support] / mass, cost.compress(support, axis=1), numItermax=10**9, log=True)
        if log["warning"]:
            raise RuntimeError(f"optimal transport failed: {log['warning']}")
        total += mass * value
    return float(total)


def _swap_cost(prior: Floats, weights: Floats, channel: Floats, cost: Floats, n: int) -> float:
    """Σ_i E[cost(X_i, X') · TV(P_W|S, P_W|S with X_i replaced by X')]."""
    total = 0.0
    for i, fresh in itertools.product(range(n), range(len(prior))):
        outputs, mass = _around(channel, len(prior), i), _around(weights[:, None], len(prior), i)[..., 0]
        variation = np.abs(outputs - outputs[:, [fresh]]).sum(axis=3) / 2
        total += prior[fresh] * (mass * variation).sum(axis=(0, 2)) @ cost[fresh]
    return float(total)
