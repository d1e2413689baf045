"""From the traces of a decoder and its operator to programs."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from thesis_ext._ops.program import Dense, Kind, Program, chain
from thesis_ext.projection.recording import map_leaves
from thesis_ext.projection.tracing.builder import Builder, Cells, Indices, NotFusedError
from thesis_ext.projection.tracing.contexts import ContextPart, ContextReader
from thesis_ext.projection.tracing.readers import READERS
from thesis_ext.projection.tracing.reading import Reading
from thesis_ext.projection.tracing.replay import inline
from thesis_ext.projection.tracing.simplify import simplify
from thesis_ext.projection.tracing.steps import Constant, FromContext, Result, Trace


class Lowered(NamedTuple):
    decoder: Program
    operator: Program | None
    model: Program  # The decoder, and then the operator.
    contexts: ContextReader | None


def lower(decoder: Trace, operator: Trace | Dense | None, like: Tensor, indices: Indices) -> Lowered:
    """`like` has the latents' dtype and device."""
    builder = Builder(math.prod(decoder.shape[1:]), like, indices)
    points = _read(builder, decoder)
    program, parts = _finish(builder, builder.in_order(points))
    if not any(op.kind == Kind.DENSE for op in program):
        raise NotFusedError("it has no Linear or convolution")
    contexts = ContextReader(parts, like.new_zeros(1, *decoder.shape[1:])) if parts else None
    if operator is None:
        return Lowered(program, None, program, contexts)
    if isinstance(operator, Dense):
        measuring = chain([operator])
    else:
        own = Builder(points.count, like, indices)
        measuring = _finish(own, own.in_order(_read(own, operator)))[0]
    both = Builder(program[0].width, like, indices)
    points = Cells(points.shape, inline(both, Cells(decoder.shape, 0), program))
    return Lowered(program, measuring, simplify(both.ops, inline(both, points, measuring), like)[0], contexts)


def _read(builder: Builder, trace: Trace) -> Cells:
    results, given = {-1: [Cells(trace.shape, 0)]}, dict[FromContext, Cells]()

    def resolve(value: Any) -> Any:
        if isinstance(value, FromContext) and value not in given:
            if not _has_two_rows(value.shape):
                raise NotFusedError("it uses its context without a row for each point")
            part = ContextPart(value.call, value.operand, value.function, math.prod(value.shape) // 2)
            width = math.gcd(part.cells, value.shape[-1])
            given[value] = Cells(value.shape, builder.context(part, part.cells // width, width))
        if isinstance(value, Result):
            return results[value.step][value.part]
        if isinstance(value, Constant):
            return trace.constants[value.index]
        return given[value] if isinstance(value, FromContext) else value

    for index, step in trace.steps.items():
        if not _has_two_rows(step.shape):
            raise NotFusedError("it reshapes across the batch")
        reader: Callable[..., Any] = READERS[step.function]
        args, kwargs = map_leaves(resolve, (step.args, step.kwargs))
        try:
            found = reader(Reading(builder, step.function, step.shape), *args, **kwargs)
        except (TypeError, AttributeError, IndexError, RuntimeError, ValueError):
            raise NotFusedError(f"it calls {step.name} with unusual arguments") from None
        results[index] = found if isinstance(found, list) else [found]
    return resolve(trace.output)


def _has_two_rows(shape: tuple[int, ...]) -> bool:
    return bool(shape) and not shape[0] % 2 and 0 not in shape


def _finish(builder: Builder, output: int) -> tuple[Program, list[ContextPart]]:
    program, origins = simplify(builder.ops, output, builder.like)
    parts, offset = [], 0
    for index, (op, origin) in enumerate(zip(program, origins, strict=True)):
        if op.kind == Kind.CONTEXT:
            program[index], offset = op._replace(source=offset), offset + op.cells
            parts.append(builder.contexts[origin])
    return program, parts
