"""Fewer passes over the values: dropping operations that nothing reads, and joining scales to their neighbours."""

from collections import Counter

from torch import Tensor

from thesis_ext._ops.program import Kind, Op, Program


def simplify(program: Program, output: int, like: Tensor) -> tuple[list[Op], list[int]]:
    """The program that ends at `output`, and the place that each of its operations had."""
    ops = list(program[: output + 1])
    live = _live(ops)
    uses = Counter(operand for index in live for operand in ops[index].operands())
    for index in live:
        op = ops[index]
        swapped = [op._replace(input=op.addend, addend=op.input)] if _is_plain_sum(op) else []
        for candidate in (op, *swapped):
            if uses[candidate.input] == 1 and (joined := _join(ops[candidate.input], candidate)) is not None:
                ops[index] = joined
                break
    live = _live(ops)
    places = {-1: -1, **{old: new for new, old in enumerate(live)}}
    renumbered = (
        op._replace(input=places[op.input], factor=places[op.factor], addend=places[op.addend])
        for op in map(ops.__getitem__, live)
    )
    return [_with_weights(op, like) for op in renumbered], live


def _live(ops: Program) -> list[int]:
    needed = {0, len(ops) - 1}
    for index in reversed(range(len(ops))):
        if index in needed:
            needed.update(ops[index].operands())
    return sorted(needed)


def _is_plain_sum(op: Op) -> bool:
    return op.kind == Kind.SCALE and op.weight is None and op.addend >= 0


def _with_weights(op: Op, like: Tensor) -> Op:
    if op.kind != Kind.SCALE or op.weight is not None:
        return op
    return op._replace(weight=like.new_ones(op.width), bias=like.new_zeros(op.width))


def _join(first: Op, second: Op) -> Op | None:
    """One operation for two, if there is one. Two matrices stay apart, since their product may be larger than both."""
    if first.activation or first.sites != second.sites or first.input < 0 or first.kind == Kind.SPARSE:
        return None
    ending = {"activation": second.activation, "parameter": second.parameter}
    if second.kind == Kind.SCALE and second.weight is None:
        has_one_addend = min(first.addend, second.addend) < 0
        return first._replace(addend=max(first.addend, second.addend), **ending) if has_one_addend else None  # type: ignore[arg-type]
    if first.addend >= 0 or first.weight is None or first.bias is None or second.weight is None or second.bias is None:
        return None
    if second.kind == Kind.SCALE:
        scales = second.weight[:, None] if first.kind == Kind.DENSE else second.weight
        weights = {"weight": scales * first.weight, "bias": second.weight * first.bias + second.bias}
        return first._replace(addend=second.addend, **weights, **ending)  # type: ignore[arg-type]
    if (first.kind, second.kind) == (Kind.SCALE, Kind.DENSE):
        return second._replace(
            input=first.input, weight=second.weight * first.weight, bias=second.weight @ first.bias + second.bias
        )
    return None
