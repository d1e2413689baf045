"""Whether the kernels run a problem or autograd does, and why."""

from typing import NamedTuple

import torch

from thesis_ext._ops import cuda
from thesis_ext._ops import decode as kernels
from thesis_ext._ops.program import Program, count_products, obstacle
from thesis_ext.projection.backends import Fused
from thesis_ext.projection.decoder import agree, check_rows_are_independent, has_unseen_calls
from thesis_ext.projection.operators import as_matrix
from thesis_ext.projection.snapshot import Snapshot
from thesis_ext.projection.tracing import Indices, Lowered, NotFusedError, lower

_MOST_CACHED_GATHERS = 2**19  # Fewer stay in the cache, and cost little.


class Fusion(NamedTuple):
    lowered: Lowered | None  # It may exist although the kernels do not run it.
    kernels: Fused | None
    obstacle: str | None

    def describe(self) -> str:
        return "fused" if self.obstacle is None else f"autograd, because {self.obstacle}"


def fuse(snapshot: Snapshot) -> Fusion:
    """Lower the snapshot's traces to a program, pack it, and check that the kernels reproduce the decoder's output.

    On either path, it raises ValueError unless the functions give one prediction for one latent.
    """
    inspection, backend = snapshot.inspection, snapshot.settings.backend
    probe, lowered = inspection.probe, None
    predictions = probe.predict(snapshot.problem)
    if not inspection.fingerprint:
        check_rows_are_independent(snapshot.problem, probe, predictions)
    try:
        if backend == "autograd":
            raise NotFusedError("backend='autograd' asks for it")
        only_parameters = inspection.fingerprint or all(isinstance(t, torch.nn.Parameter) for t in inspection.tensors)
        if snapshot.traces and not only_parameters and has_unseen_calls(snapshot.problem, probe):
            raise NotFusedError("it computes something outside torch's functions")
        lowered = lower_snapshot(snapshot, snapshot.indices)
        if predictions.dtype != torch.float32:
            raise NotFusedError(f"it is in {predictions.dtype}")
        if (reason := obstacle("search", lowered.model, at_any_speed=backend == "fused")) is not None:
            raise NotFusedError(reason)
        if backend == "auto" and _is_mostly_gathers(lowered.model):
            raise NotFusedError("its convolutions have so few channels that torch is faster")
        fused = Fused.of(lowered)
        found = kernels.decode(fused.model, probe.latents, fused.read(snapshot.problem, probe.context))
        if not agree(predictions.reshape(2, -1), found, cuda.torch_rounding(found.device), slack=1e-2):
            lowered = None
            raise NotFusedError("the kernels do not reproduce its output")
    except NotFusedError as error:
        if inspection.fingerprint:
            check_rows_are_independent(snapshot.problem, probe, predictions)
        if backend == "fused":
            raise ValueError(f"backend='fused' cannot run this problem, because {error}") from None
        return Fusion(lowered, None, str(error))
    return Fusion(lowered, fused, None)


def _is_mostly_gathers(program: Program) -> bool:
    """The kernels gather and scatter whole pixels, and one of a single channel costs as much as 32 multiply-adds."""
    gathers = sum(op.blocks.shape[1] for op in program if op.blocks is not None)
    return gathers > max(_MOST_CACHED_GATHERS, count_products(program) / 32)


def lower_snapshot(snapshot: Snapshot, indices: Indices) -> Lowered:
    inspection = snapshot.inspection
    if not snapshot.traces:
        raise NotFusedError(inspection.obstacle)
    (decoder, *traced), like = snapshot.traces, inspection.probe.latents
    operator = None if inspection.problem.operator is None else snapshot.problem.operator
    if traced or operator is None:
        return lower(decoder, traced[0] if traced else None, like, indices)
    return lower(decoder, as_matrix(operator, like.new_empty(inspection.point_shape)), like, indices)
