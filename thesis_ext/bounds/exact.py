"""The gap and its bounds where all are known exactly, and the closed forms for estimating a Gaussian mean."""

import math
from dataclasses import dataclass

from scipy import special

from thesis_ext._checks import whole_number
from thesis_ext.bounds import formulas
from thesis_ext.bounds._checks import number, positive


@dataclass(frozen=True)
class Exact:
    """The gap and its bounds. A bound whose assumptions fail is ∞.

    |gap| ≤ per_sample ≤ wasserstein ≤ min(swap, transport_bound), and per_sample ≤ swap_1.

    Attributes:
        gap: E[population risk − training risk].
        per_sample: (L / n) · Σ E W_1(P_X, P_Xi|W).
        wasserstein: B_p, the bound of Theorem 2.10.
        swap: the swap bound on B_p, which `swap_bound` estimates.
        swap_1: the same for p = 1.
        mi: I(S; W), in nats.
        mi_bound: Xu and Raginsky's bound, Theorem 2.8.
        per_sample_mi_bound: its counterpart for single samples, (1 / n) · Σ √(2·s²·I(X_i; W)).
        transport_bound: the bound of Theorem 2.12.
        lipschitz: the constant L behind the Wasserstein bounds.
        p: their order.
    """

    gap: float
    per_sample: float
    wasserstein: float
    swap: float
    swap_1: float
    mi: float
    mi_bound: float
    per_sample_mi_bound: float
    transport_bound: float
    lipschitz: float
    p: float


def gaussian_mean(n: int, dim: int = 1, sigma: float = 1, noise: float = 0, loss: str = "distance") -> Exact:
    """Exact answers for W = the mean of n draws from N(0, sigma²·Id) + noise · N(0, Id), in `dim` dimensions.

    The metric is Euclidean and p = 2. `loss` is "distance" ‖x − w‖, "linear" −⟨x, w⟩ / ‖w‖, or "squared"
    ‖x − w‖², which is neither Lipschitz nor sub-Gaussian, so that all its bounds are ∞. For dim > 1, `per_sample` is
    an upper value: the true one lies between it and the linear loss's gap.
    """
    n, dim = whole_number("n", n, 1), whole_number("dim", dim, 1)
    sigma, noise = positive("sigma", sigma), number("noise", noise)
    ratio = noise / sigma
    explained = 1 / (1 + n * ratio**2)  # The share of W's variance that comes from the data.
    mi = dim / 2 * math.log1p(1 / n / ratio / ratio) if ratio else math.inf
    mean_norm = sigma * _chi_moment(dim, 1)
    gaps = {
        "distance": mean_norm * 2 / n / (math.sqrt(1 + 1 / n + ratio**2) + math.sqrt(1 - 1 / n + ratio**2)),
        "linear": mean_norm * math.sqrt(explained / n),
        "squared": 2 * dim * sigma**2 / n,
    }
    if loss not in gaps:
        raise ValueError(f"loss must be distance, linear or squared, not {loss!r}")
    if loss == "squared":
        inf = math.inf
        return Exact(gaps[loss], inf, inf, inf, inf, mi, inf, inf, inf, lipschitz=inf, p=2)
    sample_mi = mi if n == 1 else -dim / 2 * math.log1p(-explained / n)
    return Exact(
        gap=gaps[loss],
        per_sample=mean_norm * _posterior_distance(explained / n),
        wasserstein=formulas.wasserstein_bound(
            dim * (sigma * _posterior_distance(explained)) ** 2, n, lipschitz=1, p=2
        ),
        swap=sigma * _gaussian_swap(n, dim, ratio, p=2),
        swap_1=sigma * _gaussian_swap(n, dim, ratio, p=1),
        mi=mi,
        mi_bound=formulas.mi_bound(mi, n, sigma=sigma),
        per_sample_mi_bound=formulas.mi_bound(sample_mi, 1, sigma=sigma),
        transport_bound=formulas.transport_bound(mi, n, lipschitz=1, c=formulas.gaussian_transport_constant(sigma)),
        lipschitz=1.0,
        p=2,
    )


def _chi_moment(dim: int, p: int) -> float:
    """E ‖N(0, Id)‖^p in `dim` dimensions."""
    return float(2 ** (p / 2) * special.poch(dim / 2, p / 2))


def _posterior_distance(explained: float) -> float:
    """√(E W_2²) from N(0, 1) to its posterior once this share of its variance is known: √(2 − 2√(1 − share))."""
    return math.sqrt(2 * explained / (1 + math.sqrt(1 - explained)))


def _gaussian_swap(n: int, dim: int, noise: float, p: int) -> float:
    """swap_p for unit variance.

    The swapped points are √2·R apart, with R ~ χ(dim), and the outputs' total variation is
    P(|N(0, 1)| ≤ R / (√2·n·noise)). Weighting by R^p turns χ(dim) into χ(dim + p), which makes that a Student law.
    """
    degrees = dim + p
    variation = special.betainc(0.5, degrees / 2, 1 / (1 + 2 * (n * noise) ** 2))
    return math.sqrt(2) * float(_chi_moment(dim, p) * variation) ** (1 / p)
