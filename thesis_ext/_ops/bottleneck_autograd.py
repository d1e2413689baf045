"""The bottleneck's loss as a differentiable operator.

The kernel computes the gradients of `nll + beta * kl` along with the loss, so the backward pass only scales them. It
runs the kernel again only when `nll` and `kl` come back weighted in some other proportion.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import cuda
from .bottleneck import loss_outputs, run_loss
from .native import define_op

_ARGUMENTS = (
    "Tensor x, Tensor y, Tensor noise, Tensor? mask, Tensor? side, Tensor[] weights, Tensor beta, bool[] wanted"
)
_ENCODER_WEIGHTS = 8


def bottleneck_loss(
    weights: Sequence[Tensor],
    x: Tensor,
    y: Tensor,
    noise: Tensor,
    mask: Tensor | None,
    side: Tensor | None,
    beta: float | Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, nll and kl, differentiable once with respect to the weights, x, y and side.

    `beta` may be a scalar tensor only under `torch.compile`.
    """
    wanted = [False] * 4
    if torch.is_grad_enabled():
        of_weights = any(weight.requires_grad for weight in weights)
        wanted = [of_weights, x.requires_grad, y.requires_grad, side is not None and side.requires_grad]
    if torch.compiler.is_compiling():
        # As a product, a float that changes becomes an input of the graph, and does not compile it again.
        return _loss_op(x, y, noise, mask, side, weights, x.new_ones(()) * beta, wanted)[:3]
    if any(wanted):
        return _EagerLoss.apply(x, y, noise, mask, side, beta, wanted, *weights)
    return run_loss(x, y, noise, mask, side, weights, float(beta), wanted)[:3]  # type: ignore[return-value]


def _run_with_tensor_beta(*arguments: Any) -> tuple[Tensor, ...]:
    *inputs, beta, wanted = arguments
    term_weights = torch.stack([torch.ones_like(beta), beta])
    _, nll, kl, *grads = run_loss(*inputs, 0.0, wanted, term_weights)  # type: ignore[call-arg]
    return nll + beta * kl, nll, kl, *grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    *tensors, weights, ctx.beta, ctx.wanted = inputs
    ctx.save_for_backward(*output[3:], *tensors, *weights)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, *grads: Tensor | None) -> tuple[tuple[Tensor | None, ...], list[Tensor | None]]:
    """The gradients of (x, y, noise, mask, side) and of the weights, from those of (loss, nll, kl)."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "the fused loss has no second derivative; for create_graph=True, set CausalIB's fused=False, and on a GPU "
            "also call it inside torch.backends.cudnn.flags(enabled=False)"
        )
    saved = ctx.saved_tensors
    stored, tensors, weights = saved[:4], saved[4:9], saved[9:]
    of_loss, of_nll, of_kl = grads[:3]
    only_kl = of_loss is None and of_nll is None
    if of_loss is not None and of_nll is None and of_kl is None:
        flat, *of_inputs = [grad * of_loss if grad.numel() else grad for grad in stored]
    else:
        of_loss, of_nll, of_kl = [stored[0].new_zeros(()) if grad is None else grad for grad in grads[:3]]
        term_weights = torch.stack([of_loss + of_nll, ctx.beta * of_loss + of_kl])
        tensors = _without_decoder_inputs(*tensors) if only_kl else tensors
        beta = ctx.beta if isinstance(ctx.beta, Tensor) else torch.tensor(ctx.beta, dtype=torch.float64, device="cpu")
        flat, *of_inputs = _backward_op(term_weights, stored, *tensors, weights, beta, ctx.wanted)
    x_grad, y_grad, side_grad = [grad if used else None for grad, used in zip(of_inputs, ctx.wanted[1:], strict=True)]
    of_weights: list[Tensor | None] = [None] * len(weights)
    if ctx.wanted[0]:
        pieces = flat.split_with_sizes([weight.numel() for weight in weights])
        of_weights = [piece.view_as(w) if w.dim() > 1 else piece for piece, w in zip(pieces, weights, strict=True)]
    if only_kl:  # An optimiser skips a parameter whose gradient is None, but moves one whose gradient is zero.
        y_grad = side_grad = None
        of_weights[_ENCODER_WEIGHTS:] = [None] * (len(weights) - _ENCODER_WEIGHTS)
    return (x_grad, y_grad, None, None, side_grad), of_weights


def _without_decoder_inputs(
    x: Tensor, y: Tensor, noise: Tensor, mask: Tensor | None, side: Tensor | None
) -> tuple[Tensor | None, ...]:
    """Blanks what kl does not depend on, since a weight of zero would not stop an inf there."""
    blank_side = None if side is None else torch.zeros_like(side)
    return x, torch.full_like(y, math.nan), torch.zeros_like(noise), mask, blank_side


def _reweighted(term_weights: Tensor, stored: Sequence[Tensor], *arguments: Any) -> list[Tensor]:
    *inputs, beta, wanted = arguments
    # A CUDA graph cannot branch on the host, so one that is being captured always runs the kernel again.
    if not cuda.is_capturing(term_weights.device):
        of_nll, of_kl = term_weights.tolist()
        if of_nll and math.isclose(of_kl, beta.item() * of_nll, rel_tol=1e-6):
            return [grad * of_nll for grad in stored]
    return list(run_loss(*inputs, 0.0, wanted, term_weights)[3:])  # type: ignore[call-arg]


class _EagerLoss(torch.autograd.Function):
    """The operator without the dispatcher, which would cost as much as the kernel on a short sequence."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        arguments: tuple[Any, ...] = (*inputs[:5], inputs[7:], *inputs[5:7])
        outputs = run_loss(*arguments)
        _save(ctx, arguments, outputs)
        return outputs[:3]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        of_tensors, of_weights = _gradients(ctx, *grads)
        return *of_tensors, None, None, *of_weights


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[3:])
    _save(ctx, inputs, output)


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
    of_tensors, of_weights = _gradients(ctx, *grads)
    return *of_tensors, of_weights, None, None


_loss_op = define_op(
    f"bottleneck_loss({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_with_tensor_beta,
    lambda x, y, noise, mask, side, weights, beta, wanted: loss_outputs(x, y, side, weights, wanted),
)
_backward_op = define_op(
    f"bottleneck_loss_backward(Tensor term_weights, Tensor[] stored, {_ARGUMENTS}) -> Tensor[]",
    _reweighted,
    lambda term_weights, stored, *arguments: [torch.empty_like(grad) for grad in stored],
)
torch.library.register_autograd(_loss_op, _backward, setup_context=_setup_context)
