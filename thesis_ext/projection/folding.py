"""Folding away a last Linear that is much wider than its input. Spectra and meshes have thousands of such outputs.

With W = QR, ‖Wh + b − x‖² = ‖Rh − Qᵀ(x − b)‖² + a constant. That holds for whole rows under plain L2.
"""

from typing import NamedTuple

import torch

from thesis_ext._ops.program import Dense, Kind
from thesis_ext.projection.anchors import LinearMap
from thesis_ext.projection.backends import Fused
from thesis_ext.projection.tracing import Lowered

_MOST_INPUTS = 512  # With more, the factorisation would outlast a small batch's whole solve many times over.
_LEAST_SAVING = 8192  # Multiply-adds in an evaluation, below which the extra steps cost more than they save.


class Folding(NamedTuple):
    reduce: LinearMap  # From x to Qᵀ(x − b).
    kernels: Fused  # With R as the last matrix.


def fold(lowered: Lowered) -> Folding | None:
    """None unless the model ends in such a Linear."""
    *body, last = lowered.model
    if last.kind != Kind.DENSE or last.activation or last.addend >= 0 or last.sites > 1:
        return None
    assert last.weight is not None and last.bias is not None
    outputs, inputs = last.weight.shape
    if inputs > _MOST_INPUTS or outputs < 2 * inputs or (outputs - inputs) * inputs < _LEAST_SAVING:
        return None
    q, r = torch.linalg.qr(last.weight)
    zeros = r.new_zeros(inputs)
    model = [*body, last._replace(width=inputs, weight=r, bias=zeros)]
    reduce = LinearMap([Dense(torch.ones_like(last.bias), -last.bias), Dense(q.T, zeros)])
    return Folding(reduce, Fused.of(Lowered(model, None, model, lowered.contexts)))
