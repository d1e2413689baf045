"""An operator that is a function, but affine, as a matrix."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from thesis_ext._ops.program import Dense
from thesis_ext.projection.recording import Call, Lineage
from thesis_ext.projection.tracing.readers import READERS, named

_MOST_OUTPUTS = 2048  # Of the decoder. With more, the operator's own calls cost less than its matrix.
_MOST_GROWTH = 4  # Nor may a call make many more than that, since the matrix is read off a batch of as many points.
_STEP = 2.0**24  # So long that the operator's offset is lost in its rounding, and not the other way round.

_FFTS = ["fftshift", "ifftshift", *(f"{kind}fft{dims}" for kind in ("", "i", "r", "ir") for dims in ("", 2, "n"))]
_JOINTLY_AFFINE = named(None, "add", "sub", "cat", "concat", "concatenate", "stack").keys()
_DIVISIONS = named(None, "div").keys()
_AFFINE_IN_ONE = {  # In any one of their arguments, while the others are constant.
    *(getattr(torch.fft, name) for name in _FFTS),
    *(getattr(Tensor, name).__get__ for name in ("real", "imag")),
    *named(None, "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone", "permute"),
    *named(None, "transpose", "__getitem__", "index_select", "flip", "roll", "pad", "view_as_real", "real", "imag"),
    *named(None, "neg", "mul", "sum", "mean", "cumsum", "diff", "matmul", "mm", "einsum", "linear", "interpolate"),
    *named(None, *(f"{kind}{dims}d" for kind in ("conv", "avg_pool", "adaptive_avg_pool") for dims in (1, 2, 3))),
    *_JOINTLY_AFFINE,
}


def is_small_matrix(calls: Sequence[Call], points: Tensor, predictions: Tensor) -> bool:
    """Whether the calls make `predictions` by resampling, blurring, selecting or mixing the few cells of `points`.

    Arithmetic that the tracer can read, such as a stencil of shifted copies, is cheaper than its matrix.
    """
    lineage, is_arithmetic, is_traceable = Lineage(points), False, True
    for call in calls:
        if not (uses := sum(value in lineage for value in call.inputs())):
            continue
        if call.function in _DIVISIONS:
            is_dividend = uses == 1 and any(value in lineage for value in call.args[:1])
            is_affine = is_dividend and call.kwargs.get("rounding_mode") is None
        else:
            is_affine = call.function in (_AFFINE_IN_ONE if uses == 1 else _JOINTLY_AFFINE)
        if not is_affine or call.result.numel() > 2 * _MOST_GROWTH * _MOST_OUTPUTS:
            return False
        is_arithmetic |= uses > 1 or call.function in _DIVISIONS
        is_traceable &= call.function in READERS
        lineage.add(call.result)
    return predictions in lineage and points[0].numel() <= _MOST_OUTPUTS and not (is_arithmetic and is_traceable)


def as_matrix(operator: Tensor | Callable[[Tensor], Tensor], point: Tensor) -> Dense:
    """The affine `operator` on points like this one."""
    if isinstance(operator, Tensor):
        return Dense(operator, operator.new_zeros(len(operator)))
    basis = torch.cat([torch.zeros_like(point).view(1, -1), torch.full_like(point, _STEP).flatten().diag()])
    columns = operator(basis.view(-1, *point.shape)).reshape(len(basis), -1)
    return Dense(((columns[1:] - columns[0]) / _STEP).T.contiguous(), columns[0].clone())
