"""The kernels that only run a program forward, and what its outputs are compared with."""

from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thesis_ext._ops.native import pointer
from thesis_ext._ops.program import Packed


class LossKind(IntEnum):
    """`LossKind` in csrc/core/loss.h, member for member."""

    L2 = 0
    L1 = 1
    HUBER = 2
    BCE = 3
    POISSON = 4


class Prior(NamedTuple):
    """Σ strengths·(t − means)². Each is (rows, dim), or (1, dim) for all rows, or None for zeros."""

    strengths: Tensor | None = None
    means: Tensor | None = None

    def fields(self, rows: int, dim: int, like: Tensor) -> dict[str, Any]:
        if self.strengths is None:
            return _NO_PRIOR
        strengths, strength_stride = broadcast("prior", self.strengths, rows, dim, like)
        means, mean_stride = broadcast("prior_mean", self.means, rows, dim, like)
        return {"strengths": strengths, "strength_stride": strength_stride, "means": means, "mean_stride": mean_stride}


_NO_PRIOR = {"strengths": 0, "strength_stride": 0, "means": 0, "mean_stride": 0}


class Observations(NamedTuple):
    """What predictions are compared with. See csrc/core/loss.h."""

    targets: Tensor  # (rows, cells), NaN where not observed.
    weights: Tensor | None = None  # (rows, cells), or (1, cells) for all rows.
    kind: LossKind = LossKind.L2
    parameter: float = 0.0  # The loss's.
    operators: Tensor | None = None  # (rows, cells, outputs), or one for all rows. Only the CPU's kernels take these.
    context: Tensor | None = None  # (rows, all that the program reads), or one for all rows.

    def fields(self, rows: int, program: Packed) -> dict[str, Any]:
        if self.targets.shape[0] != rows:
            raise ValueError(f"expected targets for {rows} rows, got {tuple(self.targets.shape)}")
        cells, operators, operator_stride = program.outputs, 0, 0
        if self.operators is not None:
            if program.on_gpu:
                raise ValueError("expected no operators, which the CUDA kernels do not apply")
            cells = self.operators.shape[1]
            flat = self.operators.view(len(self.operators), -1)
            operators, operator_stride = broadcast("operators", flat, rows, cells * program.outputs, program.weights)
        weights, weight_stride = broadcast("weights", self.weights, rows, cells, program.weights)
        return {
            "kind": self.kind,
            "parameter": self.parameter,
            "cells": cells,
            "targets": broadcast("targets", self.targets, rows, cells, program.weights)[0],
            "weights": weights,
            "weight_stride": weight_stride,
            "operators": operators,
            "operator_stride": operator_stride,
            **_context_fields(self.context, rows, program),
        }


def _context_fields(context: Tensor | None, rows: int, program: Packed) -> dict[str, Any]:
    if (context is None) != (program.context_size == 0):
        raise ValueError(f"expected a context of {program.context_size} numbers for each row")
    contexts, stride = broadcast("context", context, rows, program.context_size, program.weights)
    return {"contexts": contexts, "context_stride": stride}


def broadcast(name: str, tensor: Tensor | None, rows: int, width: int, like: Tensor) -> tuple[int, int]:
    """The address and row stride of an optional, contiguous matrix whose one row may serve for all."""
    if tensor is None:
        return 0, 0
    shared = tensor.shape[0] == 1
    return pointer(name, tensor, like, 1 if shared else rows, width), 0 if shared else width


def decode(program: Packed, latents: Tensor, context: Tensor | None = None) -> Tensor:
    """The points f(latents, context)."""
    latents = program.rows("latents", latents)
    rows = latents.shape[0]
    points = latents.new_empty(rows, program.outputs)
    fields = {"rows": rows, "latents": latents.data_ptr(), "points": points.data_ptr()}
    program.launch("decode", {**fields, **_context_fields(context, rows, program), **program.fields})
    return points


def measure(program: Packed, latents: Tensor, observed: Observations, prior: Prior) -> tuple[Tensor, Tensor, Tensor]:
    """The points f(latents), their distances from the targets, and their objectives."""
    latents = program.rows("latents", latents)
    rows = latents.shape[0]
    points, distances, objectives = (
        latents.new_empty(rows, program.outputs),
        latents.new_empty(rows),
        latents.new_empty(rows),
    )
    fields = {
        "rows": rows,
        "latents": latents.data_ptr(),
        "points": points.data_ptr(),
        "distances": distances.data_ptr(),
        "objectives": objectives.data_ptr(),
        **observed.fields(rows, program),
        **prior.fields(rows, program.inputs, latents),
        **program.fields,
    }
    program.launch("decode", fields)
    return points, distances, objectives


def nearest(program: Packed, queries: Tensor, groups: int) -> Tensor:
    """For each query, the index of the smallest output in each of `groups` equal runs of outputs."""
    if groups < 1 or program.outputs % groups or program.context_size or not program.ends_in_matrix:
        raise ValueError(
            f"expected a last matrix whose {program.outputs} outputs fall into equal groups, got {groups} groups"
        )
    queries = program.rows("queries", queries)
    rows = queries.shape[0]
    indices = queries.new_empty(rows, groups, dtype=torch.int64)
    program.launch(
        "nearest",
        {
            "rows": rows,
            "groups": groups,
            "queries": queries.data_ptr(),
            "indices": indices.data_ptr(),
            **program.fields,
        },
    )
    return indices
