"""The distribution of rows round a surface: an even mixture of heavy-tailed factor analysers, one for each patch."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

DEGREES_OF_FREEDOM = 20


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
        return _log_student(self.squares, self.log_determinants, self.counts)

    @property
    def surprise(self) -> Tensor:
        """(rows,): minus the log density, less what is usual for the observed columns, whichever they are."""
        return math.log(len(self.squares)) - self.log_densities.logsumexp(0) - self.log_determinants.mean(0) / 2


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
        grams = ((weighted[:, None] * basis).reshape(-1, cells) @ seen).view(dim + 1, dim + 1, patches, -1)
        products = (weighted.reshape(-1, cells) @ x).view(dim + 1, patches, -1)
        parts = _Woodbury.apply(grams, products, precisions @ x.square(), 2 * self.deviations.log() @ seen)
        return Posterior._make([*parts, (~gaps).sum(1)])

    def predictions(self, posterior: Posterior, cells: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
        """The posterior mean and variance of the signal in these cells, as (patches, rows, cells)."""
        tangents = self.tangents[..., cells]
        means = self.centres[:, None, cells] + posterior.latents.permute(1, 2, 0) @ tangents
        outer = (tangents[:, :, None] * tangents[:, None]).flatten(1, 2)
        return means, posterior.covariances.flatten(0, 1).permute(1, 2, 0) @ outer

    def mean(self, posterior: Posterior) -> Tensor:
        """(rows, cells): the posterior mean over all patches."""
        shares = posterior.log_densities.softmax(0)
        along = (posterior.latents * shares).permute(2, 1, 0).flatten(1) @ self.tangents.flatten(0, 1)
        return shares.T @ self.centres + along

    def log_densities_without_each(self, x: Tensor, posterior: Posterior) -> Tensor:
        """(rows, cells): the log density of the row's other cells, by the leave-one-out identities; −inf at a gap."""
        means, variances = self.predictions(posterior)
        noise = self.deviations[:, None].square()
        left = (noise - variances).masked_fill(x.isnan(), 1).clamp(min=1e-12)
        squares = (posterior.squares[..., None] - (x - means).square() / left).clamp(min=0)
        log_determinants = posterior.log_determinants[..., None] - (noise.square() / left).log()
        densities = _log_student(squares, log_determinants, posterior.counts[:, None] - 1).logsumexp(0)
        return densities.masked_fill(x.isnan(), -torch.inf)

    def misfit(self, x: Tensor, posterior: Posterior) -> Tensor:
        """(rows,): the log of how much likelier the row is if some one cell has nothing to do with the others.

        Such a cell is taken to be Student's, with four degrees of freedom, as a standardised column roughly is.
        """
        apart = self.log_densities_without_each(x, posterior) - 2.5 * (x.nan_to_num().square() / 4).log1p()
        return apart.logsumexp(1) - posterior.counts.to(x).log() - posterior.log_densities.logsumexp(0)


def _log_student(squares: Tensor, log_determinants: Tensor, counts: Tensor) -> Tensor:
    return -(log_determinants + (DEGREES_OF_FREEDOM + counts) * (squares / DEGREES_OF_FREEDOM).log1p()) / 2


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
