"""Guessing the missing cells of a row."""

import torch
from torch import Tensor

from thesis_ext.projection import ManifoldProjection, QuasiNewtonSolver

_MEMBERS = 8
_SHORT_SOLVE = QuasiNewtonSolver(max_evaluations=6)


class Committee:
    """The mean of several short projections, each started from its own share of the training rows' latents.

    The nearest point alone is a poor guess where the observed cells leave the latent undecided: it moves far for a
    slightly closer fit. A short solve settles what they do decide, and leaves the rest as a similar row had it.
    """

    def __init__(self, layer: ManifoldProjection) -> None:
        assert layer.anchors is not None
        self.members = [
            ManifoldProjection(layer.decoder, solver=_SHORT_SOLVE, anchors=share, starts=1, bounds=layer.bounds)
            for share in layer.anchors.chunk(_MEMBERS)
        ]

    def __call__(self, x: Tensor) -> Tensor:
        return sum((member(x) for member in self.members), torch.zeros_like(x)) / len(self.members)
