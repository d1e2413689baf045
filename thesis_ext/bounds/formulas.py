"""The theorems as functions. Arguments outside their domain raise `ValueError`; I = ∞ gives an infinite bound."""

import math
import re

import numpy as np
from numpy.typing import ArrayLike

from thesis_ext._checks import whole_number
from thesis_ext.bounds._checks import finite, number, positive

_LOSS_ALIASES = {
    "mae": "absolute",
    "mse": "squared",
    "bce": "cross_entropy",
    "binary_cross_entropy": "cross_entropy",
    "log_loss": "cross_entropy",
}


def mi_bound(mi: float, n: int, *, sigma: float) -> float:
    """Xu and Raginsky's bound (Theorem 2.8): |gap| ≤ √(2·sigma²·mi / n), for mi = I(S; W) in nats.

    Assumes that the loss of a fresh sample is sigma-sub-Gaussian, in both tails, for every w. A loss within [a, b]
    has sigma = (b − a) / 2.
    """
    mi, n, sigma = number("mi", mi, infinite=True), whole_number("n", n, 1), number("sigma", sigma)
    return math.inf if math.isinf(mi) else sigma * math.sqrt(2 * mi / n)


def wasserstein_bound(mean_cost: float, n: int, *, lipschitz: float, p: float) -> float:
    """Theorem 2.10: |gap| ≤ B_p = lipschitz · (mean_cost / n)^(1/p), for mean_cost = E W_p^p(P_S, P_S|W).

    Assumes |ℓ(x, w) − ℓ(x', w)| ≤ lipschitz · d(x, x') with one constant for all w, finite p-th moments and p ≥ 1.
    Data sets are (Σ d(x_i, x_i')^p)^(1/p) apart.
    """
    cost, n = number("mean_cost", mean_cost, infinite=True), whole_number("n", n, 1)
    lipschitz, p = number("lipschitz", lipschitz), number("p", p, low=1)
    return math.inf if math.isinf(cost) else lipschitz * (cost / n) ** (1 / p)


def transport_bound(mi: float, n: int, *, lipschitz: float, c: float) -> float:
    """Theorem 2.12: |gap| ≤ B_p ≤ lipschitz · √(2·c·mi / n). The information belongs under the root.

    Assumes what Theorem 2.10 does, and that the law of one sample satisfies T_p(c) for some p in [1, 2].
    """
    return mi_bound(mi, n, sigma=number("lipschitz", lipschitz) * math.sqrt(number("c", c)))


def transport_inequality(kl: float, *, c: float) -> float:
    """The inequality T_p(c): W_p(μ, ν) ≤ √(2·c·kl), for kl = KL(ν ‖ μ) in nats. Assumes that μ satisfies it."""
    return transport_bound(number("kl", kl, infinite=True), 1, lipschitz=1, c=c)


def gaussian_transport_constant(sigma: float) -> float:
    """The c with which N(m, sigma²·Id) satisfies T_p(c) for every p in [1, 2], under the Euclidean metric."""
    return number("sigma", sigma) ** 2


def bounded_transport_constant(diameter: float) -> float:
    """The c with which every law on a set of this diameter satisfies T_1(c). It says nothing of T_2."""
    return number("diameter", diameter) ** 2 / 4


def tensorize(c: float, n: int, p: float) -> float:
    """The constant c · n^(2/p − 1) of T_p for n independent samples. Assumes T_p(c) for one, and 1 ≤ p ≤ 2."""
    return number("c", c) * whole_number("n", n, 1) ** (2 / number("p", p, 1, 2) - 1)


def lipschitz_constant(
    loss: str,
    *,
    model_lipschitz: float,
    delta: float | None = None,
    max_residual: float | None = None,
    eps: float | None = None,
) -> float:
    """The Lipschitz constant of a loss in the sample (x, y), under the Euclidean metric.

    Assumes that every model f_w the learner can return is `model_lipschitz`-Lipschitz in x. The losses are:

    - "absolute": |f(x) − y|.
    - "huber": half the squared residual up to `delta`, and linear beyond.
    - "squared": (f(x) − y)², where no residual, on any sample and for any w, exceeds `max_residual`.
    - "cross_entropy": binary, for y in [0, 1] and f(x) in [eps, 1 − eps].

    Least squares has no constant, since its weights are unbounded. Ridge regression (mean squared error + λ‖w‖²) on
    ‖x‖ ≤ r and |y| ≤ Y has `model_lipschitz` K = Y / √λ and `max_residual` K·r + Y.
    """
    slope = number("model_lipschitz", model_lipschitz)
    name = re.sub(r"[ -]", "_", loss.strip().lower())
    match _LOSS_ALIASES.get(name, name):
        case "absolute":
            return math.hypot(slope, 1)
        case "huber":
            return _required(loss, "delta", delta) * math.hypot(slope, 1)
        case "squared":
            return 2 * _required(loss, "max_residual", max_residual) * math.hypot(slope, 1)
        case "cross_entropy":
            eps = number("eps", _required(loss, "eps", eps), high=0.5)
            return math.hypot(slope / eps, math.log((1 - eps) / eps))
    raise ValueError(f"loss must be absolute, huber, squared or cross_entropy, not {loss!r}")


def excess_risk_bound(gap_bound: float, optimization_error: float) -> float:
    """A bound on E[population risk of W] − the least population risk: the sum of the two arguments.

    Assumes |gap| ≤ gap_bound and E[training risk of W − the least training risk] ≤ optimization_error, with both
    minima taken over the same models.
    """
    gap_bound = number("gap_bound", gap_bound, infinite=True)
    return gap_bound + number("optimization_error", optimization_error, infinite=True)


def sgld_information(steps: ArrayLike, noise_stds: ArrayLike, *, grad_bound: float, dim: int) -> float:
    """Pensia, Jog and Loh's bound on I(S; W) for noisy gradient descent, in nats, to be passed to `mi_bound`.

    It is Σ_t (dim / 2) · ln(1 + (steps[t] · grad_bound)² / (dim · noise_stds[t]²)), where `steps` lists every
    update's step size, and `noise_stds` is one number or as many. Assumes updates w ← w − steps[t] · g +
    noise_stds[t] · N(0, Id) in `dim` parameters with ‖g‖ ≤ grad_bound, and a start and batches chosen without
    looking at the data or the iterates. A step without noise gives ∞.
    """
    sizes, stds = finite("steps", steps), finite("noise_stds", noise_stds)
    if sizes.ndim != 1:
        raise ValueError(f"steps must list every update's step size, such as [0.01] * 500, not {steps!r}")
    if stds.shape not in ((), sizes.shape):
        raise ValueError(f"noise_stds must be one number or {len(sizes)} of them, but has the shape {stds.shape}")
    if (sizes < 0).any() or (stds < 0).any():
        raise ValueError("steps and noise_stds must not be negative")
    max_updates, dim = sizes * number("grad_bound", grad_bound), whole_number("dim", dim, 1)
    with np.errstate(divide="ignore", over="ignore"):
        ratios = np.divide(max_updates, stds, out=np.zeros_like(max_updates), where=max_updates > 0)
        return float(dim / 2 * np.log1p(ratios**2 / dim).sum())


def _required(loss: str, name: str, value: float | None) -> float:
    if value is None:
        raise ValueError(f"the {loss} loss has no Lipschitz constant without {name}")
    return positive(name, value)
