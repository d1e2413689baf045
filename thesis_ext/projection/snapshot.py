"""A copy of the user's tensors at one moment: what plans are built from, and the one check for changed weights."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from thesis_ext._ops import cuda
from thesis_ext._ops.native import same_contents
from thesis_ext.projection.decoder import Inspection, agree, rebind
from thesis_ext.projection.eval_view import by_id
from thesis_ext.projection.problem import Problem
from thesis_ext.projection.settings import Settings
from thesis_ext.projection.tracing import Indices


class Snapshot:
    """Tensors are compared by content, because a change through `.data` or NumPy bumps no version counter."""

    def __init__(self, inspection: Inspection, settings: Settings, anchors: Tensor | None, copy: bool = True) -> None:
        """Without `copy`, the caller promises that the tensors never change."""
        self.inspection, self.settings, self._is_copy = inspection, settings, copy
        originals = _watched(inspection, anchors)
        self._copies = [tensor.detach().clone() for tensor in originals] if copy else originals
        self._outline = _outline(inspection, settings, originals)
        self.tensors = self._copies[: len(inspection.tensors)]
        self.anchors = None if anchors is None else self._copies[-1]
        self.indices: Indices = {}  # Lowering the traces fills it.
        copies = by_id(zip(originals, self._copies, strict=True))
        self.traces = [
            trace._replace(constants=[copies[id(tensor)] for tensor in trace.constants]) for trace in inspection.traces
        ]

    @cached_property
    def problem(self) -> Problem:
        """The user's functions, on the copies."""
        return rebind(self.inspection, self.tensors) if self._is_copy else self.inspection.problem

    def resembles(self, inspection: Inspection, settings: Settings, anchors: Tensor | None) -> bool:
        """Whether all is the same but the tensors' values, which cannot be read while a CUDA graph is captured."""
        return self._outline == _outline(inspection, settings, _watched(inspection, anchors))

    def matches(self, inspection: Inspection, settings: Settings, anchors: Tensor | None) -> bool:
        tensors = _watched(inspection, anchors)
        if self._outline != _outline(inspection, settings, tensors) or not _same_values(tensors, self._copies):
            return False
        # The probe's predictions show changes that torch cannot see, such as to a NumPy array. A context's do not.
        comparable = not (inspection.fingerprint or inspection.probe.context)
        return not comparable or agree(inspection.predictions, self.inspection.predictions, rounding=1e-6)


def _watched(inspection: Inspection, anchors: Tensor | None) -> list[Tensor]:
    """The user's tensors, then any weights that the decoder computes from them, then the anchors."""
    own = set(map(id, inspection.tensors))
    computed = [tensor for trace in inspection.traces for tensor in trace.constants if id(tensor) not in own]
    return [*inspection.tensors, *computed, *([] if anchors is None else [anchors])]


def _outline(inspection: Inspection, settings: Settings, tensors: Sequence[Tensor]) -> object:
    latents, context = inspection.probe
    loss = None if callable(inspection.problem.loss) else inspection.problem.loss
    forms = [(tensor.shape, tensor.dtype, tensor.device) for tensor in (latents, *context, *tensors)]
    return settings, loss, inspection.obstacle, inspection.signature, forms


def _same_values(tensors: Sequence[Tensor], copies: Sequence[Tensor]) -> bool:
    """Each answer from a GPU makes the host wait, so its tensors are compared as one."""
    on_gpu: dict[torch.device, list[tuple[Tensor, Tensor]]] = {}
    for tensor, copy in zip(tensors, copies, strict=True):
        if tensor.layout != torch.strided:
            if not all(map(same_contents, _sparse_parts(tensor), _sparse_parts(copy))):
                return False
        elif cuda.is_gpu(tensor.device):
            on_gpu.setdefault(tensor.device, []).append((tensor, copy))
        elif not same_contents(tensor, copy):
            return False
    return all(torch.equal(*map(_bytes, zip(*pairs, strict=True))) for pairs in on_gpu.values())


def _sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    entries = tensor.detach().to_sparse_coo().coalesce()
    return entries.indices(), entries.values()


def _bytes(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1).contiguous().view(torch.uint8) for tensor in tensors])
