"""A frozen layer as one registered op with a fake and an autograd rule, for torch.compile and torch.export.

The op finds its layer by a key. In another process, or on another device, it builds a fused one from its archive.
"""

import uuid
import weakref
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from thesis_ext._ops.native import define_op
from thesis_ext.projection.archive import unpack_archive
from thesis_ext.projection.arguments import Arguments, target_shape
from thesis_ext.projection.plan import Planner
from thesis_ext.projection.solve import Solution

if TYPE_CHECKING:
    from thesis_ext.projection.frozen import FrozenProjection

_living: "weakref.WeakValueDictionary[str, FrozenProjection]" = weakref.WeakValueDictionary()
_exported: "dict[tuple[str, torch.device], FrozenProjection]" = {}  # An exported program may outlive its layer.


def register(layer: "FrozenProjection") -> str:
    """A new key, so that code compiled for the layer as it was before is not used again."""
    _living[key := uuid.uuid4().hex] = layer
    return key


def _look_up(key: str, archive: Tensor) -> "FrozenProjection | None":
    return _exported.get((key, archive.device)) or _living.get(key)


def _find(key: str, archive: Tensor) -> "FrozenProjection":
    """The layer of this key on the archive's device, rebuilt from the archive if there is none."""
    layer = _look_up(key, archive)
    if layer is not None and (layer.archive.device == archive.device or not archive.numel()):
        return layer
    if not archive.numel():
        raise RuntimeError(
            "this program holds a frozen ManifoldProjection whose decoder is Python code that autograd runs, so it "
            "runs only in the process that exported it; pickle the frozen layer itself instead"
        )
    return _exported.setdefault((key, archive.device), unpack_archive(archive).freeze())


def _project(key: str, archive: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    with torch.no_grad():
        fields, solution = _find(key, archive).project(Arguments.of(*inputs))
    prior = torch.zeros_like(solution.latents) if solution.prior is None else solution.prior
    return *(tensor.contiguous() for tensor in fields[:6]), prior.reshape(fields[1].shape)


def _fake_project(key: str, archive: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    arguments, layer = Arguments.of(*inputs), _look_up(key, archive)
    if layer is None:
        raise RuntimeError("run a loaded program that holds a frozen ManifoldProjection once before compiling it")
    if torch.compiler.is_exporting():
        _exported[key, layer.archive.device] = layer
    x = arguments.x
    measured = layer.layer.operator is not None or arguments.operator is not None
    real = _zeros_like(arguments)
    try:
        inspection = _planner_for(layer, real).snapshot.inspection
        batch_dims, point_shape = x.dim() - len(target_shape(inspection, real)), inspection.point_shape
    except ValueError as error:
        if not arguments.context:
            raise
        if measured or any(tensor.shape[:1] != real.x.shape[:1] for tensor in real.context):
            raise ValueError(f"call the frozen layer once before compiling it, since on zeros: {error}") from error
        batch_dims, point_shape = 1, ()  # The decoder refuses a context of zeros, so the usual layout is assumed.
    leading = x.shape[:batch_dims]
    points = x.new_empty((*leading, *point_shape) if measured else x.shape)
    new, latent = (
        partial(x.new_empty, dtype=torch.promote_types(x.dtype, torch.float32)),
        (*leading, *layer.latent_shape),
    )
    counts = [x.new_empty(leading, dtype=torch.int32) for _ in range(2)]
    return points, new(latent), new(leading), new(leading), *counts, new(latent)


def _zeros_like(arguments: Arguments) -> Arguments:
    with _disable_current_modes():
        return tree_map_only(Tensor, _zeros, arguments)


def _planner_for(layer: "FrozenProjection", real: Arguments) -> Planner:
    """Only running the decoder tells its shapes, and whether it is fused."""
    with _disable_current_modes():
        return layer.planner_for(real)[0]


def _fused(key: str, archive: Tensor, *inputs: Any) -> Tensor:
    arguments, fused = Arguments.of(*inputs), False
    layer = _look_up(key, archive) or _find(key, archive)
    with suppress(ValueError):  # See `_fake_project`.
        fused = _planner_for(layer, _zeros_like(arguments)).fused_for(arguments.operator is not None) is not None
    return archive.new_empty(int(fused))


def _zeros(fake: Tensor) -> Tensor:
    """A real tensor of the fake one's present shape, which takes no memory and fixes none of its sizes."""
    sizes = [size if isinstance(size, int) else size.node.hint for size in fake.shape]
    return torch.zeros((), dtype=fake.dtype, device=fake.device).expand(sizes)


def _project_backward(
    key: str, archive: Tensor, results: list[Tensor], upstream: list[Tensor | None], wanted: list[bool], *inputs: Any
) -> list[Tensor]:
    """The gradients for those of the inputs, with the context laid out flat, that are `wanted`."""
    with torch.inference_mode(False), torch.enable_grad():
        flat = [t.detach().requires_grad_() if w else t for t, w in zip([*inputs[:6], *inputs[6]], wanted, strict=True)]
        rows = results[2].numel()
        points, latents, *rest, prior = results
        wide = [
            tensor.reshape(rows, tensor.numel() // max(1, rows)).to(latents.dtype)
            for tensor in (points, latents, prior)
        ]
        known = Solution._make([*wide[:2], *(tensor.reshape(rows) for tensor in rest), wide[2]])
        fields, _ = _find(key, archive).project(Arguments._make([*flat[:6], tuple(flat[6:])]), known)
        # A compiler passes zeros for the results that are not used, which must not call for the implicit gradient.
        pairs = [
            (field, seed) for field, seed in zip(fields, upstream, strict=False) if seed is not None and seed.any()
        ]
        leaves = [tensor for tensor, want in zip(flat, wanted, strict=True) if want]
        if not pairs:
            return [leaf.new_zeros(leaf.shape) for leaf in leaves]
        outputs, seeds = zip(*pairs, strict=True)
        return [g.contiguous() for g in torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)]


def _fake_backward(
    key: str, archive: Tensor, results: Any, upstream: Any, wanted: list[bool], *inputs: Any
) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, want in zip([*inputs[:6], *inputs[6]], wanted, strict=True) if want]


_INPUTS = "Tensor x, Tensor? mask, Tensor? init, Tensor? weight, Tensor? operator, Tensor? prior_mean, Tensor[] context"

#: The tensors of a `Projection`, and the prior that the layer chose.
project = define_op(
    f"project(str key, Tensor archive, {_INPUTS}) -> ({', '.join(['Tensor'] * 7)})", _project, _fake_project
)
#: A tensor of one number if the kernels run the call, and else of none: a compiler knows its size, but not its value.
fused = define_op(f"fused(str key, Tensor archive, {_INPUTS}) -> Tensor", _fused, _fused)
_backward_op = define_op(
    "project_backward(str key, Tensor archive, Tensor[] results, Tensor?[] upstream, bool[] wanted, "
    f"{_INPUTS}) -> Tensor[]",
    _project_backward,
    _fake_backward,
)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.key, archive, *tensors, context = inputs
    ctx.wanted = [t is not None and t.requires_grad and i != 2 for i, t in enumerate([*tensors, *context])]
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[4:])
    ctx.save_for_backward(archive, *output, *tensors, *context)


def _backward(ctx: Any, *upstream: Tensor | None) -> Any:
    archive, *saved = ctx.saved_tensors
    results, inputs, context = saved[:7], saved[7:13], saved[13:]
    found = iter(
        _backward_op(ctx.key, archive, results, list(upstream[:4]), ctx.wanted, *inputs, context)
        if any(ctx.wanted)
        else ()
    )
    gradients = [next(found) if want else None for want in ctx.wanted]
    return None, None, *gradients[:6], gradients[6:]


torch.library.register_autograd(project, _backward, setup_context=_save)
