"""From a call's arguments to a flat batch, and from its solution back to the user's shapes."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thesis_ext._ops import cuda
from thesis_ext.projection.anchors import MAX_STARTS
from thesis_ext.projection.decoder import Inspection, inspect_loss, inspect_problem
from thesis_ext.projection.eval_view import HALF_DTYPES
from thesis_ext.projection.losses import CellLoss
from thesis_ext.projection.options import spell
from thesis_ext.projection.problem import Batch, Problem
from thesis_ext.projection.settings import Settings
from thesis_ext.projection.solve import Solution


class Arguments(NamedTuple):
    x: Tensor
    mask: Tensor | None
    init: Tensor | None
    weight: Tensor | None
    operator: Tensor | None
    prior_mean: Tensor | None
    context: tuple[Tensor, ...]

    @classmethod
    def of(cls, x: Any, mask: Any, init: Any, weight: Any, operator: Any, prior_mean: Any, context: Any) -> "Arguments":
        """Checks only that tensors came."""
        context = tuple(context) if isinstance(context, tuple | list) else () if context is None else (context,)
        arguments = cls(x, mask, init, weight, operator, prior_mean, context)
        if isinstance(x, Tensor) and init is None and not arguments.has_more_than_init():
            return arguments
        for name, value in zip(cls._fields, arguments[:6], strict=False):
            if (value is not None or name == "x") and not isinstance(value, Tensor):
                hint = "give a function to the layer" if callable(value) else "use torch.as_tensor"
                raise TypeError(f"expected {name} to be a torch.Tensor, got {type(value).__name__}; {hint}")
        for value in context:
            if not isinstance(value, Tensor):
                raise TypeError(f"expected context to hold tensors, got {type(value).__name__}; use torch.as_tensor")
        return arguments

    def has_more_than_init(self) -> bool:
        return len(self.context) > 0 or not (self.mask is self.weight is self.operator is self.prior_mean is None)


def inspect_for(
    problem: Problem, settings: Settings, arguments: Arguments, last: Inspection | None = None
) -> Inspection:
    """Inspect the problem for this call."""
    inspection = _inspect_decoder(problem, settings, arguments, last)
    if isinstance(problem.loss, CellLoss):
        return inspection
    with torch.no_grad():
        batch = flatten(arguments, inspection, settings, None)[0]._replace(init=None, prior_mean=None, context=())
        if not (rows := len(batch.targets)):
            return inspection
        return inspect_loss(inspection, batch.select(torch.arange(2, device=batch.targets.device) * (rows - 1)))


def _inspect_decoder(problem: Problem, settings: Settings, arguments: Arguments, last: Inspection | None) -> Inspection:
    """A context leaves open where x's batch dimensions end, so each end is tried."""
    x, context = arguments.x, tuple(map(_usable, arguments.context))
    if not context:
        return inspect_problem(problem, settings, x, last=last)
    most = min(_shared_dims(x, tensor) for tensor in context)
    ends = [*range(1, most + 1), 0] if arguments.operator is None else [x.dim() - 1] * (0 < x.dim() <= most + 1)
    errors: list[ValueError] = []
    for end in ends:
        try:
            inspection = inspect_problem(problem, settings, x, context, end, last)
        except ValueError as error:
            errors.append(error)
            continue
        if (shape := target_shape(inspection, arguments)) == x.shape[end:]:
            return inspection
        errors.append(_wrong_shape(x, shape))
    if not ends or (most == 0 and x.dim() > 1):
        shapes = [tuple(tensor.shape) for tensor in context]
        raise ValueError(
            f"expected each context to begin with the batch dimensions of x, {tuple(x.shape)}, got {shapes}"
        )
    raise errors[0]


def _shared_dims(a: Tensor, b: Tensor) -> int:
    return next((i for i, (m, n) in enumerate(zip(a.shape, b.shape, strict=False)) if m != n), min(a.dim(), b.dim()))


def target_shape(inspection: Inspection, arguments: Arguments) -> tuple[int, ...]:
    """The shape of one row of x."""
    operator = arguments.operator
    if operator is None:
        return inspection.prediction_shape
    if inspection.problem.operator is not None:
        raise ValueError("expected an operator for the layer or for the call, got both")
    outputs = math.prod(inspection.point_shape)
    if operator.dim() < 2 or operator.shape[-1] != outputs or not operator.shape[-2]:
        raise ValueError(
            f"expected an operator of shape (..., measurements, {outputs}), for points of shape "
            f"{inspection.point_shape}, got {tuple(operator.shape)}"
        )
    return (operator.shape[-2],)


def _wrong_shape(x: Tensor, shape: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"expected x of shape {spell('batch', *shape)}, like the output of the decoder and any operator, "
        f"got {tuple(x.shape)}"
    )


def flatten(
    arguments: Arguments,
    inspection: Inspection,
    settings: Settings,
    prior: Tensor | None,
    sync_free: bool = False,
    nan: Tensor | float = math.nan,
) -> tuple[Batch, tuple[int, ...]]:
    """The batch, through operations that autograd follows, and the shape of its batch dimensions."""
    x, mask, init, weight, operator, prior_mean, context = arguments
    like, shape = inspection.probe.latents, target_shape(inspection, arguments)
    if x.dtype != like.dtype and x.dtype not in HALF_DTYPES:
        raise TypeError(f"expected x of dtype {like.dtype}, like the decoder, got {x.dtype}")
    _check_device("x", x, like)
    split = x.dim() - len(shape)
    if split < 0 or x.shape[split:] != shape:
        raise _wrong_shape(x, shape)
    leading, cells = tuple(x.shape[:split]), math.prod(shape)
    rows = math.prod(leading)

    targets = x if x.dtype == like.dtype else x.to(like.dtype)
    if mask is not None:
        targets = targets.where(_checked_mask(mask, x), nan)
    if targets.shape != (rows, cells):
        targets = targets.reshape(rows, cells)
    targets = targets.contiguous()
    # The common case is no NaN and no infinity. A `sync_free` call cannot look, and must suit any data.
    sync_free = sync_free or cuda.is_capturing(x.device)
    complete = not sync_free and math.isfinite(targets.sum().item())
    if isinstance(loss := inspection.problem.loss, CellLoss) and loss.domain and not sync_free:
        _check_domain("x", targets, loss)
        if operator is None and init is None:  # Otherwise the probe's predictions tell little about this call's.
            remedy = "; end the decoder with a sigmoid or an exp, or give bounds for its latents"
            _check_domain("the predictions", inspection.predictions, loss, rounding=1e-3, remedy=remedy)
    if weight is not None:
        weight = _broadcast("weight", weight, leading, shape, like).reshape(-1, cells)
        weight = weight if sync_free else _checked_weight(weight, targets)  # The kernel then fails a bad row.
    if operator is not None:
        operator = _broadcast("operator", operator, leading, operator.shape[-2:], like)
    if prior_mean is not None:
        if not settings.has_prior:
            raise ValueError("expected a layer with a prior above 0, since prior_mean would have no effect without")
        prior_mean = _broadcast("prior_mean", prior_mean, leading, settings.latent_shape, like).reshape(
            -1, like.shape[1]
        )
    if init is not None:
        init = _checked_init(init, leading, settings, like)
    if context:
        context = tuple(_usable(tensor).reshape(rows, *tensor.shape[split:]) for tensor in context)
    return Batch(targets, shape, complete, weight, operator, prior, prior_mean, init, context), leading


def unflatten(solution: Solution, inspection: Inspection, leading: tuple[int, ...], x: Tensor) -> list[Tensor]:
    """The tensors of a `Projection`."""
    points, latents, *rest = solution[:6]
    points = _shaped(points if points.dtype == x.dtype else points.to(x.dtype), leading + inspection.point_shape)
    latents = _shaped(latents, leading + inspection.problem.latent_shape)
    if len(leading) != 1:
        rest = [tensor.view(*leading) if leading else tensor.squeeze() for tensor in rest]
    return [points, latents, *rest]


def empty_solution(batch: Batch, inspection: Inspection) -> Solution:
    new, counts = batch.targets.new_empty, batch.targets.new_empty(0, dtype=torch.int32)
    widths = math.prod(inspection.point_shape), inspection.probe.latents.shape[1]
    return Solution(new(0, widths[0]), new(0, widths[1]), new(0), new(0), counts, counts.clone())


def _shaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor if tensor.shape == shape else tensor.reshape(*shape) if shape else tensor.squeeze()


def _usable(tensor: Tensor) -> Tensor:
    """In at least float32, and not an inference tensor, which autograd could not save."""
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor.clone() if tensor.is_inference() else tensor


def _check_device(name: str, tensor: Tensor, like: Tensor) -> None:
    if tensor.device != like.device:
        raise ValueError(f"expected {name} on device {like.device}, like the decoder, got {tensor.device}")


def _checked_mask(mask: Tensor, x: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        raise TypeError(f"expected a mask of dtype torch.bool, True where observed, got {mask.dtype}")
    _check_device("mask", mask, x)
    try:
        return _usable(mask).expand(x.shape)
    except RuntimeError:
        raise ValueError(
            f"expected a mask that broadcasts to x's shape {tuple(x.shape)}, got {tuple(mask.shape)}"
        ) from None


def _broadcast(name: str, tensor: Tensor, leading: tuple[int, ...], shape: tuple[int, ...], like: Tensor) -> Tensor:
    """(rows, *shape), or (1, *shape) if it is the same for all rows."""
    if tensor.dim() or tensor.requires_grad:
        _check_device(name, tensor, like)
    if tensor.is_complex():
        raise TypeError(f"expected a real {name}, got {tensor.dtype}")
    tensor, split = _usable(tensor).to(like), max(0, tensor.dim() - len(shape))
    try:
        whole = tensor.expand((*leading, *shape))
    except RuntimeError:
        raise ValueError(f"expected {name} to broadcast to {(*leading, *shape)}, got {tuple(tensor.shape)}") from None
    if math.prod(tensor.shape[:split]) == 1:
        whole = tensor.reshape(tensor.shape[split:]).expand(1, *shape)
    return whole.reshape(-1, *shape).contiguous()


def _check_domain(name: str, values: Tensor, loss: CellLoss, rounding: float = 0.0, remedy: str = "") -> None:
    """Infinities are left to fail their own rows."""
    assert loss.domain is not None
    if not values.numel():
        return
    least, most = (bound.item() for bound in values.detach().nan_to_num(0.0, 0.0, 0.0).aminmax())
    slack = rounding * max(-least, most)
    if (is_low := least < loss.domain[0] - slack) or most > loss.domain[1] + slack:
        raise ValueError(
            f"expected {name} within {list(loss.domain)} under loss={loss.kind.name.lower()!r}, "
            f"got {least if is_low else most:.8g}{remedy}"
        )


def _checked_weight(weight: Tensor, targets: Tensor) -> Tensor:
    def is_valid(values: Tensor) -> bool:
        low, high = values.aminmax()
        return bool((low >= 0) & (high < math.inf))

    if not len(targets) or is_valid(weight):
        return weight
    weight = weight.where(~targets.isnan(), 0)  # An unobserved cell may have any weight.
    if not is_valid(weight):
        raise ValueError("expected weight to be finite and at least 0 in every observed cell")
    return weight


def _checked_init(init: Tensor, leading: tuple[int, ...], settings: Settings, like: Tensor) -> Tensor:
    """(rows, starts, dim); a single latent serves all rows."""
    latent, split = settings.latent_shape, len(leading)
    several = (
        init.dim() == split + 1 + len(latent) and init.shape[:split] == leading and init.shape[split + 1 :] == latent
    )
    if not several and init.shape not in (leading + latent, latent):
        raise ValueError(
            f"expected init of shape {leading + latent}, one latent for each point, or "
            f"{spell(*leading, 'starts', *latent)}, got {tuple(init.shape)}"
        )
    count = init.shape[split] if several else 1
    if not 0 < count <= MAX_STARTS or settings.starts not in (None, count):
        wanted = f"{settings.starts}, as the layer's `starts` says" if settings.starts else f"from 1 to {MAX_STARTS:,}"
        raise ValueError(f"expected the starts in init for each point to number {wanted}, got {count}")
    if not init.is_floating_point():
        raise TypeError(f"expected init of a floating dtype, got {init.dtype}")
    _check_device("init", init, like)
    return init.detach().to(like.dtype).reshape(-1, count, like.shape[1])
