"""An operator that is a function, but affine, as a matrix."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from thesis_ext._ops.program import Dense
from thesis_ext.projection.recording import Call, Lineage
from thesis_ext.projection.tracing.readers import named

_MOST_OUTPUTS = 2048  # Of the decoder. With more, the operator's own calls cost less than its matrix.
_MOST_GROWTH = 4  # Nor may a call make many more than that, since the matrix is read off a batch of as many points.
_STEP = 2.0**24  # So long that the operator's offset is lost in its rounding, and not the other way round.

# Each of these is affine in any one of its arguments.
_AFFINE = {
    getattr(torch.fft, name)
    for name in (
        "fftshift",
        "ifftshift",
        *(f"{kind}fft{dims}" for kind in ("", "i", "r", "ir") for dims in ("", 2, "n")),
    )
} | named(
    None,
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone", "permute", "transpose"),
    *("__getitem__", "index_select", "flip", "roll", "pad", "sum", "mean", "cumsum", "diff", "view_as_real"),
    *("add", "sub", "neg", "mul", "matmul", "mm", "einsum", "linear", "conv1d", "conv2d", "conv3d", "interpolate"),
    *(f"{kind}avg_pool{dims}d" for kind in ("", "adaptive_") for dims in (1, 2, 3)),
).keys()


def is_small_matrix(calls: Sequence[Call], points: Tensor, predictions: Tensor) -> bool:
    """Whether the calls make `predictions` by resampling, blurring, selecting or mixing the few cells of `points`."""
    lineage = Lineage(points)
    for call in calls:
        if uses := sum(value in lineage for value in call.inputs()):
            if uses > 1 or call.function not in _AFFINE or call.result.numel() > 2 * _MOST_GROWTH * _MOST_OUTPUTS:
                return False
            lineage.add(call.result)
    return predictions in lineage and points[0].numel() <= _MOST_OUTPUTS


def as_matrix(operator: Tensor | Callable[[Tensor], Tensor], point: Tensor) -> Dense:
    """The affine `operator` on points like this one."""
    if isinstance(operator, Tensor):
        return Dense(operator, operator.new_zeros(len(operator)))
    basis = torch.cat([torch.zeros_like(point).view(1, -1), torch.full_like(point, _STEP).flatten().diag()])
    columns = operator(basis.view(-1, *point.shape)).reshape(len(basis), -1)
    return Dense(((columns[1:] - columns[0]) / _STEP).T.contiguous(), columns[0].clone())
