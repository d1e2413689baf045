"""The layer's options, once checked."""

from typing import NamedTuple

from thesis_ext.projection.solvers import QuasiNewtonSolver, Solver

Bounds = tuple[tuple[float, ...], tuple[float, ...]]  # Flat lower and upper bounds.


class Settings(NamedTuple):
    latent_shape: tuple[int, ...]
    solver: Solver
    starts: int | None
    bounds: Bounds | None
    prior: float | tuple[float, ...] | None  # One number, or one for each coordinate. None lets the layer choose.
    seed: int
    backend: str = "auto"

    @property
    def chooses_prior(self) -> bool:
        """Adam follows its schedule on the objective as it is given."""
        return self.prior is None and isinstance(self.solver, QuasiNewtonSolver)

    @property
    def has_prior(self) -> bool:
        return any(self.prior) if isinstance(self.prior, tuple) else bool(self.prior)
