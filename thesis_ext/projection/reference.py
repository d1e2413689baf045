"""The solvers and the anchor search in plain PyTorch: the kernels' specification, and the benchmarks' peer.

The specification of the kernels that evaluate a decoder is interpreter.py, with losses.py.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

Decoder = Callable[[Tensor], Tensor]


def nearest_reference(
    decoder: Decoder, anchors: Tensor, x: Tensor, groups: int = 1, weight: Tensor | float = 1.0, prior: float = 0.0
) -> Tensor:
    """(rows, groups, dim): for each row, the best anchor in each of `groups` equal runs of them."""
    squares = (x[:, None] - decoder(anchors)).square() * torch.as_tensor(weight).to(x).expand_as(x)[:, None]
    scores = (squares.nansum(2) + prior * anchors.square().sum(1)).unflatten(1, (groups, -1))
    return anchors.unflatten(0, (groups, -1))[torch.arange(groups, device=x.device), scores.argmin(2)]


def adam_reference(
    decoder: Decoder,
    x: Tensor,
    init: Tensor,
    stages: Iterable[tuple[int, float]],
    prior: float = 0.0,
    bounds: tuple[float, float] | None = None,
) -> Tensor:
    """The last latents of Adam on √(‖x − f(t)‖² + prior·‖t‖²), over the cells of x that are not NaN."""
    latents = init.detach().clone().requires_grad_()
    missing = x.isnan() if x.isnan().any() else None
    with torch.enable_grad():
        for steps, rate in stages:
            optimizer = torch.optim.Adam([latents], lr=rate)
            for _ in range(steps):
                residual = decoder(latents) - x
                residual = (residual if missing is None else residual.masked_fill(missing, 0)).flatten(1)
                if prior:
                    residual = torch.cat([residual, prior**0.5 * latents.flatten(1)], dim=1)
                (latents.grad,) = torch.autograd.grad(residual.norm(dim=1).sum(), latents)
                optimizer.step()
                if bounds is not None:
                    latents.data.clamp_(*bounds)
    return latents.detach()


def tuned_adam(
    decoder: Decoder, x: Tensor, latent_shape: Sequence[int], steps: int = 100, rate: float = 0.3, restarts: int = 4
) -> Tensor:
    """Each point's distance after the loop that people write today: Adam from several random starts in one batch."""
    targets = x.repeat_interleave(restarts, dim=0)
    init = torch.randn(len(targets), *latent_shape, generator=torch.Generator().manual_seed(0)).to(x)
    latents = adam_reference(decoder, targets, init, [(steps, rate)])
    with torch.no_grad():
        distances = (decoder(latents) - targets).flatten(1).square().where(~targets.flatten(1).isnan(), 0).sum(1).sqrt()
    return distances.view(len(x), restarts).amin(1)


#: From a latent to the objective, its sensitivity to rounding (see csrc/core/solver.h) and its gradient.
Evaluate = Callable[[Tensor], tuple[float, float, Tensor]]


class QuasiNewtonReference:
    """csrc/core/quasi_newton.h for one start, with the inverse Hessian as a matrix.

    It takes the same steps, for an objective that is never negative and has a true gradient in every coordinate.
    """

    def __init__(
        self, evaluate: Evaluate, preconditioner: Tensor, tolerance: float, bounds: tuple[float, float] | None = None
    ) -> None:
        self.evaluate, self.preconditioner, self.tolerance = evaluate, preconditioner, tolerance
        self.low, self.high = bounds or (-math.inf, math.inf)
        self.eps = torch.finfo(preconditioner.dtype).eps

    def solve(self, start: Tensor, max_evaluations: int) -> tuple[Tensor, int, bool]:
        """The answer, the evaluations spent, and whether it converged."""
        self.latent = start.clamp(self.low, self.high)
        self.value, self.sensitivity, self.gradient = self.evaluate(self.latent)
        self.first_value, self.scale, self.uses_diagonal = self.value, 1.0, False
        self.pairs: list[tuple[Tensor, Tensor]] = []
        self.min_decrease, self.max_decrease, last, confirmed_value = 0.0, 2 * self.value, math.inf, math.inf
        for spent in range(1, max_evaluations + 1):
            if self.value == 0 or self.value <= self._rounding_floor():
                return self.latent, spent, True
            direction, threshold = self._direction(), self._stop_threshold()
            full = float(self.gradient @ direction)
            decrease = min(max(full, self.min_decrease), self.max_decrease)
            is_short = (
                (full <= threshold or decrease <= threshold / 10) and self.min_decrease == 0 and last <= 4 * threshold
            )
            if confirming := full <= 0 or is_short:  # The other initial inverse Hessian may find a decrease.
                if self.value >= confirmed_value - threshold:
                    return self.latent, spent, True
                self.uses_diagonal, confirmed_value = not self.uses_diagonal, self.value
                direction = self._direction()
                if (full := float(self.gradient @ direction)) <= 3 * threshold:
                    return self.latent, spent, True
                decrease = min(full, self.value / 10)
            if spent == max_evaluations:
                break
            length = decrease / full
            if spent == 1:
                length = max(length, 256 * self.eps / float((direction / self.latent).abs().sum()))
            last = length * full
            line_decrease = self._assess_trial((self.latent - length * direction).clamp(self.low, self.high), last)
            if confirming and line_decrease <= 2 * self._stop_threshold():
                return self.latent, spent + 1, True
        return self.latent, max_evaluations, False

    def _rounding_floor(self) -> float:
        return (2 * self.eps * self.sensitivity) ** 2 / (self.value or 1.0)

    def _stop_threshold(self) -> float:
        misfit = 10 * self._reducible() / (self.sensitivity or math.nan)
        tight = self.tolerance * min(1.0, misfit**2, 30 * self.value / self.first_value)
        return 2 * (max(tight, min(self.tolerance, 1e-6)) * self._reducible() + self._rounding_floor())

    def _reducible(self) -> float:
        return min(self.value, self.sensitivity)

    def _free(self) -> Tensor:
        pushed_down, pushed_up = self.gradient >= 0, self.gradient <= 0
        return ~(((self.latent <= self.low) & pushed_down) | ((self.latent >= self.high) & pushed_up))

    def _direction(self) -> Tensor:
        inverse = self.scale * self.preconditioner
        if self.uses_diagonal:
            inverse = (1 / sum((y * y / (s @ y) for s, y in self.pairs), self.gradient**2 / (2 * self.value))).diag()
            for s, y in self.pairs[-1:]:
                inverse = inverse * (s @ y) / (y @ inverse @ y)
        for s, y in self.pairs:  # The BFGS update.
            rest = torch.ones_like(s).diag() - s.outer(y) / (s @ y)
            inverse = rest @ inverse @ rest.T + s.outer(s) / (s @ y)
        return self._free() * (inverse @ (self._free() * self.gradient))

    def _assess_trial(self, trial: Tensor, intended: float) -> float:
        """Accept or reject the trial, and learn from it. Returns the best decrease predicted along its line."""
        value, sensitivity, gradient = self.evaluate(trial)
        s, y = trial - self.latent, self._free() * (gradient - self.gradient)
        predicted, curvature = max(0.0, -float(self.gradient @ s)), float(s @ y)
        resolved = abs(value - self.value) > 4 * self.eps * (self.value + self.sensitivity)
        change = value - self.value if resolved else curvature / 2 - predicted
        accepted, convex = change < -1e-4 * predicted and value <= self.first_value, curvature > 0.05 * predicted
        overshot = change >= max(4 * predicted, 0.03 * self._reducible())
        if convex and not overshot:
            self.scale = curvature / float(y @ self.preconditioner @ y)
            self.pairs = [*self.pairs, (s, y)][-min(2 * len(s), 16) :]
        self.min_decrease = 4 * predicted if accepted and not convex else 0.0
        if accepted:
            self.latent, self.value, self.sensitivity, self.gradient = trial, value, sensitivity, gradient
            self.max_decrease = 2 * value
        else:
            self.max_decrease = intended * max(0.1, predicted / (2 * (change + predicted)) if change > 0 else 0.5)
        return math.inf if overshot else predicted**2 / curvature if curvature > 0 else predicted
