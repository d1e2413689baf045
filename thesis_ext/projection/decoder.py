"""Finding out what the user's functions are, by running them on two rows.

That happens at every call, so the answer describes the code and the weights as they are now, however they were written
or changed. Only a tree of torch's own modules can be known to be the same without running it.
"""

import math
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from thesis_ext._hooks import has_global_hooks, hooks_of
from thesis_ext._ops import cuda
from thesis_ext.projection.closures import closure_tensors
from thesis_ext.projection.eval_view import EvalView, Substituted, by_id
from thesis_ext.projection.losses import CellLoss
from thesis_ext.projection.operators import is_small_matrix
from thesis_ext.projection.problem import Batch, Problem
from thesis_ext.projection.recording import Call, Recorder
from thesis_ext.projection.settings import Settings
from thesis_ext.projection.tracing import NotFusedError, Trace, check_modules, trace

_DECODER_ERRORS = (RuntimeError, IndexError, TypeError)
_MOST_ROWS_TO_EXPLAIN = 2**14


class Probe(NamedTuple):
    """Two rows to try the functions on."""

    latents: Tensor
    context: tuple[Tensor, ...]

    def select(self, rows: Sequence[int]) -> "Probe":
        latents, *context = (torch.stack([tensor[row] for row in rows]) for tensor in (self.latents, *self.context))
        return Probe(latents, tuple(context))

    def predict(self, problem: Problem) -> Tensor:
        return problem.measure(problem.decode(self.latents, self.context))


class Inspection(NamedTuple):
    problem: Problem  # In eval mode, on the user's own tensors.
    probe: Probe
    predictions: Tensor  # For the probe.
    point_shape: tuple[int, ...]
    tensors: list[Tensor]  # All that the functions hold or read.
    signature: list[object]  # See `Summary`.
    traces: list[Trace]  # The decoder's, and the operator's unless it runs as a matrix. Empty if they cannot be fused.
    constants: list[list[int]]  # For each trace, its constants' numbers in the signature.
    obstacle: str | None  # Why there are no traces.
    fingerprint: list[object]  # Empty unless the functions are torch's own modules, and this can outlive the call.
    forms: list[object]
    prediction_shape: tuple[int, ...]
    has_inference_tensors: bool
    sample: Batch | None = None  # The rows on which a loss of the user's was tried.

    def still_describes(self, problem: Problem) -> bool:
        """Whether a new inspection would be the same, apart from the values. Asking is quicker than making one."""
        now = _fingerprint(problem) if self.fingerprint else []
        same = len(now) == len(self.fingerprint) > 0 and all(map(operator.is_, now, self.fingerprint))
        return same and self.forms == _forms(self.tensors)


def inspect_problem(
    original: Problem,
    settings: Settings,
    x: Tensor,
    context: tuple[Tensor, ...] = (),
    batch_dims: int = 0,
    last: Inspection | None = None,
) -> Inspection:
    """Run the functions, with the context of x's first and last rows. `batch_dims` matters only with a context.

    If they make the same calls as at the `last` inspection, its traces serve again.
    """
    view = EvalView()
    problem = original.map(view)
    weights = view.tensors or [tensor for tensor in closure_tensors(*problem) if isinstance(tensor, nn.Parameter)]
    like = next((tensor for tensor in weights if tensor.is_floating_point()), x)
    dtype, dim = torch.float64 if like.dtype == torch.float64 else torch.float32, math.prod(problem.latent_shape)
    with torch.no_grad():
        latents = torch.arange(1, 2 * dim + 1, dtype=dtype, device=like.device).square().sin().view(2, dim)
        # A CUDA graph could not copy the bounds from the host, and has no use for the probe's values.
        if settings.bounds is not None and not cuda.is_capturing(like.device):
            latents = latents.clamp(*latents.new_tensor(settings.bounds))
        probe = Probe(latents, tuple(_two_rows(tensor, batch_dims) for tensor in context))
        rows = math.prod(x.shape[:batch_dims]) if context else len(x) if x.dim() > 1 else 1
        return _inspect(original, problem, view, probe, rows, last)


def inspect_loss(inspection: Inspection, sample: Batch) -> Inspection:
    """Add what a loss of the user's reads and does, on a `sample` of two rows."""
    problem, swapped = inspection.problem, sample.select(torch.arange(1, -1, -1, device=sample.targets.device))
    predictions = (
        inspection.predictions if sample.operator is None else problem.measure(inspection.predictions, sample.operator)
    )
    try:
        with Recorder() as recorder:
            values = problem.misfit(predictions, sample)
        again = problem.misfit(predictions.flip(0), swapped).flip(0)
    except _DECODER_ERRORS as error:
        raise ValueError(
            f"expected the loss to accept any number of rows of shape {sample.shape}, but it raised "
            f"{type(error).__name__}; give anything that has a row for each point as weight or context"
        ) from error
    if not agree(values, again, rounding=1e-4):
        raise ValueError("expected the loss to give a row one value, but it is random or depends on the row's place")
    known = [predictions, *(tensor for tensor in sample.tensors() if tensor is not None)]
    summary = recorder.summarise(known)
    tensors = _distinct([*inspection.tensors, *summary.outside])
    return inspection._replace(tensors=tensors, signature=inspection.signature + summary.signature, sample=sample)


def inspect_again(inspection: Inspection) -> Inspection:
    view = EvalView()
    again = _inspect(inspection.problem, inspection.problem.map(view), view, inspection.probe, 0, inspection)
    return again if inspection.sample is None else inspect_loss(again, inspection.sample)


def _distinct(tensors: list[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


def _inspect(
    original: Problem, problem: Problem, view: EvalView, probe: Probe, rows: int, last: Inspection | None
) -> Inspection:
    inputs = probe.latents.reshape(2, *problem.latent_shape).clone()
    try:
        with Recorder() as recorder:
            points = problem.decoder(inputs, *probe.context)
    except _DECODER_ERRORS as error:
        raise _refusal(problem, probe, rows, error) from None
    _check_result("decoder", points, probe.latents)
    decoder_calls = len(recorder.calls)
    predictions, traces, constants, obstacle = _measure(problem, points, recorder), [], [], None
    summary = recorder.summarise([inputs, *probe.context])
    # A function may use a tensor only for some rows, so those that it names count too, if they need a gradient.
    functions = [part for part in (problem.decoder, problem.operator, problem.loss) if not isinstance(part, nn.Module)]
    named = [tensor for tensor in closure_tensors(*functions) if tensor.requires_grad]
    tensors = _distinct([*view.tensors, *summary.outside, *named])
    numbers, places = ({id(tensor): index for index, tensor in enumerate(each)} for each in (summary.tensors, tensors))
    ends = decoder_calls, numbers.get(id(points)), numbers.get(id(predictions)), _forms([inputs, *probe.context])
    signature = [*summary.signature, *ends, *(places[id(tensor)] for tensor in summary.outside)]
    try:
        _check_fusable(problem, view)
        if last is not None and last.traces and last.signature == signature:
            found = [
                old._replace(constants=[summary.tensors[number] for number in own])
                for old, own in zip(last.traces, last.constants, strict=True)
            ]
        else:
            found = [trace(recorder.calls[:decoder_calls], inputs, points, probe.context)]
            measuring = recorder.calls[decoder_calls:]
            if callable(problem.operator) and not is_small_matrix(measuring, points, predictions):
                found.append(_trace_operator(measuring, points, predictions))
        traces, constants = found, [[numbers[id(tensor)] for tensor in each.constants] for each in found]
    except NotFusedError as error:
        obstacle = str(error)
    fingerprint = _fingerprint(original) if view.tensors and not probe.context else []  # Else x decides the dtype.
    if not {*map(id, tensors)} <= {*map(id, fingerprint)}:  # The view has converted some.
        fingerprint = []
    return Inspection(
        problem,
        probe,
        predictions,
        tuple(points.shape[1:]),
        tensors,
        signature,
        traces,
        constants,
        obstacle,
        fingerprint,
        _forms(tensors),
        tuple(predictions.shape[1:]),
        any(t.is_inference() for t in tensors),
    )


def _two_rows(tensor: Tensor, batch_dims: int) -> Tensor:
    if 0 in tensor.shape[:batch_dims]:
        return tensor.new_zeros(2, *tensor.shape[batch_dims:])
    return torch.stack([tensor[(0,) * batch_dims], tensor[(-1,) * batch_dims]])


def _check_fusable(problem: Problem, view: EvalView) -> None:
    if not isinstance(problem.loss, CellLoss):
        raise NotFusedError("its loss is a function")
    check_modules(view.modules)


def _trace_operator(calls: Sequence[Call], points: Tensor, predictions: Tensor) -> Trace:
    try:
        return trace(calls, points, predictions)
    except NotFusedError as error:
        raise NotFusedError(re.sub(r"^it(s?)", lambda it: "its operator" + "'s" * len(it[1]), str(error))) from None


def _measure(problem: Problem, points: Tensor, recorder: Recorder) -> Tensor:
    matrix, shape = problem.operator, tuple(points.shape[1:])
    if isinstance(matrix, Tensor):
        if matrix.dim() != 2 or matrix.shape[1] != math.prod(shape) or not len(matrix):
            raise ValueError(
                f"expected an operator of shape (measurements, {math.prod(shape)}), for points of shape {shape}, got "
                f"{tuple(matrix.shape)}" + "; give a matrix for each row to the call" * (matrix.dim() > 2)
            )
        if (matrix.dtype, matrix.device) != (points.dtype, points.device):
            raise TypeError(
                f"expected an operator of {points.dtype} on {points.device}, like the decoder, "
                f"got {matrix.dtype} on {matrix.device}"
            )
    try:
        with recorder:
            predictions = problem.measure(points)
    except _DECODER_ERRORS as error:
        raise ValueError(
            f"expected the operator to accept any number of points of shape {shape}, but it raised "
            f"{type(error).__name__}; give a matrix for each row to the call"
        ) from error
    _check_result("operator", predictions, points)
    return predictions


def _check_result(name: str, result: object, like: Tensor) -> None:
    if not isinstance(result, Tensor):
        found = type(result).__name__
    elif result.shape[:1] != like.shape[:1] or not result.numel():
        found = "one that lacks the batch's dimension, or is empty"
    elif result.dtype != like.dtype:
        found = str(result.dtype)
    else:
        return
    raise ValueError(f"expected the {name} to give a {like.dtype} tensor with a row for each latent, got {found}")


def _refusal(problem: Problem, probe: Probe, rows: int, error: Exception) -> Exception:
    """Why the decoder failed on the probe, in the terms of the user's own batch of `rows`."""
    latents = probe.latents
    wanted = f"{latents.dtype} latents of shape {problem.latent_shape} on {latents.device}"
    if probe.context:
        wanted += f", each with a context of shapes {[tuple(tensor.shape[1:]) for tensor in probe.context]}"
    if isinstance(error, TypeError):
        hint = "; give its other arguments as context=(...)" * ("argument" in str(error))
        return MissingContextError(f"expected the decoder to accept {wanted}, but it raised: {error}{hint}")
    reason = type(error).__name__
    if 0 < rows <= _MOST_ROWS_TO_EXPLAIN:
        try:
            problem.decode(*probe.select([0] * rows))
        except _DECODER_ERRORS as again:
            reason = str(again)
        else:
            return ValueError(
                f"expected a decoder that accepts any number of rows, but this one needs exactly {rows}; "
                "give tensors that have a row for each point as context=(...)"
            )
    return ValueError(f"expected the decoder to accept {wanted}, but it raised: {reason}")


class MissingContextError(ValueError):
    """The decoder cannot be called with these arguments."""


def rebind(inspection: Inspection, replacements: Sequence[Tensor]) -> Problem:
    """The inspected problem with `replacements` in place of its tensors."""
    pairs = list(zip(inspection.tensors, replacements, strict=True))
    problem = inspection.problem.map(EvalView(by_id(pairs)))
    return problem if inspection.fingerprint else substitute(problem, pairs)


def substitute(problem: Problem, pairs: Sequence[tuple[Tensor, Tensor]]) -> Problem:
    return problem.map(lambda part: Substituted(part, pairs) if callable(part) and pairs else part)


def check_rows_are_independent(problem: Problem, probe: Probe, predictions: Tensor) -> None:
    """A latent must have one point, whatever the call, the rest of the batch and its own place there."""
    order = [1, 0, 0]
    try:
        again, shuffled = probe.predict(problem), probe.select(order).predict(problem)
    except _DECODER_ERRORS as error:
        raise ValueError(
            "expected a decoder that accepts any number of rows; give tensors that have a row for each point as "
            "context=(...)"
        ) from error
    if not agree(predictions, again, rounding=1e-6):
        raise ValueError(
            "expected the decoder to give one point for one latent in eval mode, but its output is random; "
            "if its code reaches Dropout through a closure, call .eval() on it"
        )
    # Another batch size may choose another kernel, on a GPU even one in TF32.
    expected = torch.stack([predictions[row] for row in order])
    if not agree(expected, shuffled, cuda.torch_rounding(again.device), 1e-3 if again.is_cpu else 1e-2):
        raise ValueError(
            "expected the decoder to give one point for one latent, but its output depends on the rest of the batch "
            "or on a row's place there; give tensors that have a row for each point as context=(...)"
        )


def has_unseen_calls(problem: Problem, probe: Probe) -> bool:
    """Whether a tensor that no recorded call made grows with the batch. A trace would take it for a constant.

    Such tensors come from TorchScript functions and from extensions.
    """

    def outside(rows: Probe) -> list[torch.Size]:
        with Recorder() as recorder:
            rows.predict(problem)
        return [tensor.shape for tensor in recorder.summarise([rows.latents, *rows.context]).outside]

    return outside(probe) != outside(probe.select([0, 1, 1]))


def agree(a: Tensor, b: Tensor, rounding: float, slack: float = 0.0) -> bool:
    """Equal up to `rounding` times their size, since not every kernel repeats, and `slack` times their spread."""
    if a.shape != b.shape or torch.equal(a, b):
        return a.shape == b.shape
    a, b = a.nan_to_num(0.0, 0.0, 0.0), b.nan_to_num(0.0, 0.0, 0.0)
    return bool((a - b).abs().max() <= rounding * a.abs().max() + slack * (a - a.mean(0)).abs().max())


def _fingerprint(problem: Problem) -> list[object]:
    """The objects that decide what a tree of torch's own modules computes; empty for any other problem."""
    if callable(problem.operator) or not isinstance(problem.loss, CellLoss) or has_global_hooks():
        return []
    found: list[object] = [problem.operator, problem.loss]
    modules: list[Any] = [problem.decoder]
    for module in modules:
        kind = type(module)
        if not kind.__module__.startswith("torch.nn.modules."):
            return []
        state = vars(module)
        if "forward" in state or any(hooks_of(module)):
            return []
        found += (kind, kind.forward, *state.values(), *module._parameters.values(), *module._buffers.values())
        modules += [child for child in module._modules.values() if child is not None]
    return found


def _forms(tensors: list[Tensor]) -> list[object]:
    """What `.to()` and `.data =` change without replacing a tensor."""
    return [(tensor.dtype, tensor.device, tensor.shape) for tensor in tensors]
