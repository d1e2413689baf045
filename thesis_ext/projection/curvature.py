"""The decoder's curvature at a few typical latents, which gives the solver its preconditioner."""

from typing import NamedTuple

import torch
from torch import Tensor

from thesis_ext.projection.latent_space import Decode, LatentSpace, jacobian, thinned

_STEP = 1 / 16  # Of the finite differences, in units of the latents' spread.
_DAMPING = 1e-3  # The share of the diagonal that is added to it, since the mean's weak directions are the least sure.


class Curvature(NamedTuple):
    """Gauss–Newton matrices JᵀJ, in float64 on the CPU, and in units of the spread, where their entries are alike."""

    shapes: Tensor  # (samples, dim, dim), each of trace 1. There are none if the decoder is flat.
    trace: Tensor  # The median of their traces before that.
    spread: Tensor

    @classmethod
    def at(cls, decode: Decode, space: LatentSpace, typical: Tensor, spread: Tensor) -> "Curvature":
        sample = typical[: max(4, 128 // space.dim)]
        jacobians = jacobian(thinned(decode, space), space, sample, spread * _STEP).to("cpu", torch.float64) / _STEP
        products = (jacobians @ jacobians.mT).nan_to_num(0.0, 0.0, 0.0)
        traces = products.diagonal(dim1=1, dim2=2).sum(1)
        live = traces > 0
        return cls(products[live] / traces[live, None, None], traces[live].median(), spread.to("cpu", torch.float64))

    def preconditioner(self, prior: Tensor) -> Tensor:
        """The inverse of the objective's mean Hessian.

        Starting L-BFGS from it is what removes the learning rate. A matrix for each point would cost dim / 2
        evaluations, and saves about two.
        """
        if not len(self.shapes):
            return self.spread.square().diag()
        hessian = 2 * (self.trace * self._damped() + self._of_prior(prior))
        inverse = torch.linalg.inv(hessian) * self.spread * self.spread[:, None]
        return (inverse + inverse.T) / 2

    def reliability(self, prior: Tensor) -> float:
        """A usual point's least curvature over its greatest, each relative to the mean's; 1 if the mean is exact.

        A predicted decrease may be too small by about this factor.
        """
        if not len(self.shapes):
            return 1.0
        extra = self._of_prior(prior) / self.trace
        whiten = torch.linalg.inv(torch.linalg.cholesky(self._damped() + extra))
        values = torch.linalg.eigvalsh(whiten @ (self.shapes + extra) @ whiten.T)
        return float((values[:, 0] / values[:, -1]).median().clamp(min=0))

    def _of_prior(self, prior: Tensor) -> Tensor:
        return (prior.to("cpu", torch.float64) * self.spread.square()).diag()

    def _damped(self) -> Tensor:
        mean = self.shapes.mean(0)
        return mean + (_DAMPING * (mean.diagonal() + 1e-3 * mean.diagonal().mean())).diag()
