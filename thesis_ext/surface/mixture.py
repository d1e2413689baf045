"""The distribution of rows round a surface: an even mixture of heavy-tailed factor analysers, one for each patch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

DEGREES_OF_FREEDOM = 20
_CPU_GROUP_VALUES, _GPU_GROUP_VALUES = 2**19, 2**22  # In the largest array of a group of patches.


class Posterior(NamedTuple):
    """What each row's observed cells say under each patch. The last two axes are always (patches, rows)."""

    latents: Tensor  # (dim, ...): the mean place on the patch.
    covariances: Tensor  # (dim, dim, ...), of that place. A row axis of size 1 serves all rows.
    squares: Tensor  # The squared Mahalanobis distance of the observed cells.
    log_determinants: Tensor  # Of their scale matrix.
    counts: Tensor  # (rows,): how many they are.

    @property
    def log_densities(self) -> Tensor:
        """Student's, up to a constant that depends on the count alone."""
        tails = (DEGREES_OF_FREEDOM + self.counts) * (self.squares / DEGREES_OF_FREEDOM).log1p()
        return -(self.log_determinants + tails) / 2


class Likelihood(NamedTuple):
    """Of each row's observed cells. Log densities are summed over the patches, and lack Student's constant."""

    log_density: Tensor  # (rows,)
    surprise: Tensor  # (rows,): minus the log density, less what is usual for the observed columns, whichever they are.
    without_each: Tensor | None  # (rows, cells): the log density of the row's other cells; −inf at a gap.

    def outlier_log_ratio(self, x: Tensor) -> Tensor:
        """(rows,): the log of how much likelier the row is if some one cell has nothing to do with the others.

        Such a cell is taken to be Student's, with four degrees of freedom, as a standardised column roughly is.
        """
        assert self.without_each is not None
        apart = self.without_each - 2.5 * (x.nan_to_num().square() / 4).log1p()
        return apart.logsumexp(1) - (~x.isnan()).sum(1).to(x).log() - self.log_density


@dataclass(frozen=True)
class Mixture:
    """On patch k a row is Student-t, centred at centres[k], with the scale matrix TᵀT + diag(deviations[k])².

    T is tangents[k]. Gaps are integrated out exactly, and by Woodbury's identity only dim × dim matrices are inverted.
    """

    centres: Tensor  # (patches, cells)
    tangents: Tensor  # (patches, dim, cells)
    deviations: Tensor  # (patches, cells)

    def posterior(self, x: Tensor) -> Posterior:
        """For x of shape (rows, cells), with NaN in its gaps. The log densities are differentiable in the patches."""
        patches, dim, cells = self.tangents.shape
        gaps = x.isnan()
        seen = (~gaps if gaps.any() else ~gaps[:1]).T.to(x.dtype)
        x, precisions = x.masked_fill(gaps, 0).T, self.deviations**-2
        # One product gives every weighted inner product among a patch's tangents and its centre.
        basis = torch.cat([self.tangents, -self.centres[:, None]], 1).transpose(0, 1)
        weighted = basis * precisions
        if seen.shape[1] <= dim:  # For so few patterns of gaps, the table of pairwise products would not pay.
            masked = (weighted.transpose(0, 1)[:, :, None] * seen.T).flatten(1, 2)
            grams = (masked @ basis.permute(1, 2, 0)).view(patches, dim + 1, -1, dim + 1).permute(1, 3, 0, 2)
        else:
            grams = ((weighted[:, None] * basis).reshape(-1, cells) @ seen).view(dim + 1, dim + 1, patches, -1)
        products = (weighted.reshape(-1, cells) @ x).view(dim + 1, patches, -1)
        parts = _Woodbury.apply(grams, products, precisions @ x.square(), 2 * self.deviations.log() @ seen)
        return Posterior._make([*parts, (~gaps).sum(1)])

    def posteriors(self, x: Tensor) -> Iterator[tuple["Mixture", Posterior]]:
        """The patches in groups, each with its posterior. A group's arrays are small enough to stay in the cache."""
        _, dim, cells = self.tangents.shape
        values = max(len(x) * max(cells, (dim + 1) ** 2), min(len(x), dim + 1) * (dim + 1) * cells)
        size = max(1, (_CPU_GROUP_VALUES if x.is_cpu else _GPU_GROUP_VALUES) // values)
        for parts in zip(*(part.split(size) for part in vars(self).values()), strict=True):
            group = Mixture(*parts)
            yield group, group.posterior(x)

    def predictions(self, posterior: Posterior, cells: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
        """The posterior mean and variance of the signal in these cells, as (patches, cells, rows or 1)."""
        tangents, covariances = self.tangents[..., cells], posterior.covariances.movedim(2, 0)
        means = torch.baddbmm(self.centres[:, cells, None], tangents.mT, posterior.latents.transpose(0, 1))
        if covariances.shape[-1] <= tangents.shape[1]:
            return means, ((covariances.movedim(3, 1) @ tangents[:, None]) * tangents[:, None]).sum(2).mT
        return means, (tangents[:, :, None] * tangents[:, None]).flatten(1, 2).mT @ covariances.flatten(1, 2)

    def mean(self, posterior: Posterior) -> Tensor:
        """(rows, cells): the posterior mean over all patches."""
        shares = posterior.log_densities.softmax(0)
        along = (posterior.latents * shares).permute(2, 1, 0).flatten(1) @ self.tangents.flatten(0, 1)
        return shares.T @ self.centres + along

    def likelihood(self, x: Tensor, leave_one_out: bool = False) -> Likelihood:
        """How likely the rows of x are, and with `leave_one_out` how likely they are without each of their cells."""
        log_density, log_determinant = x.new_full((len(x),), -torch.inf), x.new_zeros(len(x))
        without_each = x.new_full(x.T.shape, -torch.inf) if leave_one_out else None
        for group, posterior in self.posteriors(x):
            log_density = log_density.logaddexp(posterior.log_densities.logsumexp(0))
            log_determinant += posterior.log_determinants.sum(0) / len(self.centres)
            if without_each is not None:
                without_each = without_each.logaddexp(group._leave_one_out(x, posterior))
        return Likelihood(
            log_density,
            math.log(len(self.centres)) - log_density - log_determinant / 2,
            None if without_each is None else without_each.T.masked_fill(x.isnan(), -torch.inf),
        )

    def _leave_one_out(self, x: Tensor, posterior: Posterior) -> Tensor:
        """(cells, rows): the log density of each row's other cells, by a rank-one downdate. It is void at a gap.

        This is most of a score's cost, so it works in place.
        """
        means, variances = self.predictions(posterior)
        noise = self.deviations[..., None].square()
        residual_variances = variances.neg_().add_(noise).clamp_(min=1e-12)
        drops = means.sub_(x.nan_to_num().T.contiguous()).square_().div_(residual_variances)
        terms = drops.neg_().add_(DEGREES_OF_FREEDOM + posterior.squares[:, None]).clamp_(min=DEGREES_OF_FREEDOM).log_()
        powers = (DEGREES_OF_FREEDOM + posterior.counts - 1).to(x) / 2
        factors = residual_variances.log_().add_(posterior.log_determinants[:, None]).mul_(-0.5).add_(noise.log())
        terms = terms.mul_(-powers).add_(factors)
        peaks = terms.amax(0)
        sums = terms.sub_(peaks).clamp_(min=-100).exp_().sum(0)  # An exponential that underflows is far slower.
        return sums.log_() + peaks + powers * math.log(DEGREES_OF_FREEDOM)


class _Woodbury(torch.autograd.Function):
    """From inner products to the first four fields of a `Posterior`, of which the last two are differentiable."""

    @staticmethod
    def forward(ctx: Any, grams: Tensor, products: Tensor, squares: Tensor, log_noise: Tensor) -> tuple[Tensor, ...]:
        # Gauss–Jordan elimination across the batch: for such small matrices, far quicker than LAPACK one by one.
        dim = len(grams) - 1
        swept, log_determinants = grams[:dim, :dim].clone(memory_format=torch.contiguous_format), log_noise.clone()
        for index in range(dim):
            column = swept[index].clone()
            pivot = (1 + column[index]).clamp_(min=1)
            row = column / pivot
            swept.addcmul_(column[:, None], row, value=-1)
            swept[index] = swept[:, index] = row
            swept[index, index] = -1 / pivot
            log_determinants += pivot.log()
        covariances, pulls = swept.neg_(), grams[dim, :dim] + products[:dim]
        latents = torch.zeros_like(pulls)
        for index in range(dim):
            latents.addcmul_(covariances[index], pulls[index])
        squares = (squares + grams[dim, dim] + 2 * products[dim] - (latents * pulls).sum(0)).clamp_(min=0)
        ctx.save_for_backward(latents, covariances)
        ctx.mark_non_differentiable(latents, covariances)
        return latents, covariances, squares, log_determinants

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor, ...]:
        latents, covariances = ctx.saved_tensors
        by_squares, by_determinants = slopes[2:]
        direction = torch.cat([-latents, torch.ones_like(latents[:1])])
        by_products = direction * by_squares
        if covariances.shape[-1] == 1:
            by_grams = torch.einsum("ikr,jkr->ijk", by_products, direction)[..., None]
        else:
            by_grams = by_products[:, None] * direction
        by_grams[:-1, :-1].addcmul_(covariances, by_determinants)
        return by_grams, 2 * by_products, by_squares, by_determinants
