"""From the torch calls that a decoder makes to a program for the kernels.

`trace` runs at every call of the layer, and only follows the data. `lower` runs once for each snapshot of the weights.
"""

from thesis_ext.projection.tracing.builder import Indices, NotFusedError
from thesis_ext.projection.tracing.contexts import ContextReader
from thesis_ext.projection.tracing.lowering import Lowered, lower
from thesis_ext.projection.tracing.replay import Replay
from thesis_ext.projection.tracing.steps import Trace, check_modules, trace

__all__ = ["ContextReader", "Indices", "Lowered", "NotFusedError", "Replay", "Trace", "check_modules", "lower", "trace"]
