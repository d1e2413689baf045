"""The two kernels that make up a fused call on a GPU: one chooses the starts, and one does all the rest.

See `StartsParams` and `SolveParams` in csrc/cuda/projection.h.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from thesis_ext._ops.decode import Observations, Prior, broadcast
from thesis_ext._ops.descent import QUANTIZED_PRECISION, Method
from thesis_ext._ops.native import address, checked, pointer
from thesis_ext._ops.program import Packed


class Anchors(NamedTuple):
    scores: Packed  # As `nearest` takes it.
    latents: Tensor  # (the scores' outputs, dim)
    centre: Tensor | None = None  # (cells,), of the weighted search.


def choose_starts(
    targets: Tensor,
    weights: Tensor | None,
    limits: tuple[Tensor, Tensor] | None,
    groups: int,
    complete: Anchors | None,
    weighted: Anchors | None,
    guess: Packed | None,
) -> Tensor:
    """(rows, groups, dim), with one more group for a `guess`. Rows with weights or a NaN take the `weighted` search."""
    needed = complete if weights is None else weighted
    if needed is None:
        raise ValueError(f"expected a search for rows {'without' if weights is None else 'with'} weights")
    (rows, cells), dim, like = targets.shape, needed.latents.shape[1], needed.scores.weights

    def program(packed: Packed | None, inputs: int, outputs: int) -> dict[str, Any] | None:
        if packed is None:
            return None
        if (packed.inputs, packed.outputs) != (inputs, outputs) or packed.context_size or not packed.ends_in_matrix:
            raise ValueError(f"expected a program of {inputs} inputs that ends in a matrix of {outputs} outputs")
        return packed.fields

    starts = like.new_empty(rows, groups + (guess is not None), dim)
    fields: dict[str, Any] = {"rows": rows, "cells": cells, "groups": groups, "dim": dim, "starts": starts.data_ptr()}
    for name, search, inputs in (("complete", complete, cells), ("weighted", weighted, 2 * cells)):
        scores, latents, _ = search or (None, None, None)
        count = 0 if latents is None else len(latents) // groups * groups
        fields |= {
            name: program(scores, inputs, count),
            f"{name}_anchors": pointer("anchors", latents, like, count, dim),
        }
    for name, vector in zip(("lowest", "highest"), limits or (None, None), strict=True):
        fields[name] = pointer("limits", vector, like, cells)
    fields["centre"] = pointer("centre", weighted and weighted.centre, like, cells)
    if weighted is not None and not fields["centre"]:
        raise ValueError("expected the weighted search to have a centre")
    fields["weights"], fields["weight_stride"] = broadcast("weights", weights, rows, cells, like)
    fields |= {"targets": pointer("targets", targets, like, rows, cells), "guess": program(guess, cells, dim)}
    needed.scores.launch("choose_starts", fields)
    return starts


class PriorRule(NamedTuple):
    """When a row is solved again under a prior, and which. See thesis_ext/projection/default_prior.py."""

    enough: int  # Observed cells, with which a row needs none.
    centres: Tensor  # (rows, dim), or one for all rows.
    spread: Tensor  # (dim,)
    samples: Tensor  # (at most 8, dim)
    dispersion: float  # 0 if the noise must be estimated.
    noise_share: float
    far: float
    slack: float

    def fields(self, chosen: Tensor) -> dict[str, Any]:
        rows, dim = chosen.shape
        centres, centre_stride = broadcast("centres", self.centres, rows, dim, chosen)
        return {
            **self._asdict(),
            "chosen": chosen.data_ptr(),
            "centres": centres,
            "centre_stride": centre_stride,
            "spread": pointer("spread", self.spread, chosen, dim),
            "samples": pointer("samples", self.samples, chosen, len(self.samples), dim),
            "sample_count": len(self.samples),
        }


class Answers(NamedTuple):
    """NaN where a row has failed."""

    points: Tensor | None
    latents: Tensor
    distances: Tensor
    objectives: Tensor
    evaluations: Tensor
    statuses: Tensor
    chosen: Tensor | None  # (rows, dim): the strengths of the rule's prior, where a row took it, and otherwise 0.


def solve(
    program: Packed,
    method: Method,
    starts: Tensor,
    observed: Observations,
    prior: Prior,
    *,
    race: int,
    most_approximate: int,
    rule: PriorRule | None = None,
    known: tuple[Tensor, Tensor, Tensor] | None = None,
    with_points: bool = True,
) -> Answers:
    """From `starts`, (rows, starts per row, dim), to the answers, with no wait for the device.

    A quantized program searches in fp16 for up to `most_approximate` evaluations, and finishes in float32. `known` has
    the latents, evaluations and statuses of an earlier solve, and the rows that did not fail there are only measured.
    """
    method.check_fits(program)
    (rows, count, _), dim = starts.shape, method.dim
    starts = checked("starts", starts, (rows, count, dim), torch.float32, program.device)
    new = starts.new_empty
    answers = Answers(
        new(rows, program.outputs) if with_points else None,
        new(rows, dim),
        new(rows),
        new(rows),
        new(rows, dtype=torch.int32),
        new(rows, dtype=torch.int32),
        None if rule is None else new(rows, dim),
    )
    fields = {
        **program.fields,
        **method.fields,
        **observed.fields(rows, program),
        **prior.fields(rows, dim, starts),
        **dict(zip(answers._fields, map(address, answers), strict=True)),
        **({} if rule is None or answers.chosen is None else rule.fields(answers.chosen)),
        "rows": rows,
        "starts": count,
        "states": 0,
        "first_latents": starts.data_ptr(),
        "race": race,
        "most_approximate": most_approximate,
        "approximate_precision": QUANTIZED_PRECISION,
    }
    for name, tensor in zip(("latents", "evaluations", "statuses"), known or (None,) * 3, strict=True):
        fields[f"known_{name}"] = pointer(name, tensor, getattr(answers, name))
    program.launch(f"solve_{method.name}", fields)
    return answers
