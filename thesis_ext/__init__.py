"""Manifold projection, a causal information bottleneck and generalization bounds, for PyTorch.

Public names load on first use, so that a feature's libraries are imported only by those who use it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import bounds as bounds
    from . import robustness as robustness
    from .bottleneck import CausalIB as CausalIB
    from .forecasting import Forecaster as Forecaster
    from .io.series import read_series as read_series
    from .projection import AdamSolver as AdamSolver
    from .projection import FrozenProjection as FrozenProjection
    from .projection import Huber as Huber
    from .projection import ManifoldProjection as ManifoldProjection
    from .projection import Projection as Projection
    from .projection import QuasiNewtonSolver as QuasiNewtonSolver
    from .projection import Status as Status
    from .surface.model import SurfaceModel as SurfaceModel
    from .surface.training import fit_surface as fit_surface


__version__ = "0.2.0"

_SUBPACKAGES = ("bounds", "robustness")
_HOMES = {
    "AdamSolver": "projection",
    "FrozenProjection": "projection",
    "Huber": "projection",
    "ManifoldProjection": "projection",
    "Projection": "projection",
    "QuasiNewtonSolver": "projection",
    "Status": "projection",
    "fit_surface": "surface.training",
    "SurfaceModel": "surface.model",
    "CausalIB": "bottleneck",
    "Forecaster": "forecasting",
    "read_series": "io.series",
}
__all__ = [*_HOMES, *_SUBPACKAGES]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
