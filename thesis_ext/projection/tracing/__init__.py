"""From the torch calls that a decoder makes to a program for the kernels.

`trace` picks out of the recorded calls those that lead from the latent to the output. It runs whenever the calls have
changed. `lower` hands each of them to its reader (readers.py), which adds operations to a `Builder`, and then
simplifies the program. It runs once for each snapshot of the weights.
"""

from thesis_ext.projection.tracing.builder import Indices, NotFusedError
from thesis_ext.projection.tracing.contexts import ContextReader
from thesis_ext.projection.tracing.lowering import Lowered, lower
from thesis_ext.projection.tracing.replay import Replay
from thesis_ext.projection.tracing.steps import Trace, check_modules, trace

__all__ = ["ContextReader", "Indices", "Lowered", "NotFusedError", "Replay", "Trace", "check_modules", "lower", "trace"]
