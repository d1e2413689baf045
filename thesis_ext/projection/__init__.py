"""Algorithm 1: for each point, the nearest point on a decoder's manifold."""

from thesis_ext._ops import cuda
from thesis_ext.projection.frozen import FrozenProjection
from thesis_ext.projection.layer import ManifoldProjection
from thesis_ext.projection.losses import Huber
from thesis_ext.projection.proof import prove
from thesis_ext.projection.result import Projection, Status
from thesis_ext.projection.solvers import AdamSolver, QuasiNewtonSolver, Solver

__all__ = [
    "AdamSolver",
    "FrozenProjection",
    "Huber",
    "ManifoldProjection",
    "Projection",
    "QuasiNewtonSolver",
    "Solver",
    "Status",
]

cuda.proofs["projection"] = prove
