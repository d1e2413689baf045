"""The layer's options, once checked."""

from dataclasses import dataclass

from thesis_ext.projection.solvers import Solver

Bounds = tuple[tuple[float, ...], tuple[float, ...]]  # Flat lower and upper bounds.


@dataclass(frozen=True)
class Settings:
    latent_shape: tuple[int, ...]
    solver: Solver
    starts: int | None
    bounds: Bounds | None
    prior: float
    seed: int
