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
from .bottleneck import MISSING_LABEL, LossInputs, loss_outputs, read_sizes, run_loss
from .native import define_op

_ARGUMENTS = (
    "Tensor x, Tensor y, Tensor? side, Tensor? encoder_state, Tensor? decoder_state, Tensor noise, Tensor? mask, "
    "Tensor[] weights, Tensor beta, bool[] wanted"
)
_INPUTS = len(LossInputs._fields)
_RESULTS, _GRADS = 5, 6  # The two parts of `loss_outputs`.


def bottleneck_loss(inputs: LossInputs, weights: Sequence[Tensor], beta: float | Tensor) -> tuple[Tensor, ...]:
    """The loss, nll and kl, and both last states.

    The first three are differentiable once, with respect to the weights and `inputs.differentiable()`. A `beta` that is
    a scalar tensor is read on its device.
    """
    wanted = [False] * _GRADS
    if torch.is_grad_enabled():
        of_inputs = [tensor is not None and tensor.requires_grad for tensor in inputs.differentiable()]
        wanted = [any(weight.requires_grad for weight in weights), *of_inputs]
    if torch.compiler.is_compiling() or isinstance(beta, Tensor):
        # As a product, a float that changes becomes an input of the graph, and does not compile it again.
        return _loss_op(*inputs, weights, inputs.x.new_ones(()) * beta, wanted)[:_RESULTS]
    if any(wanted):
        return _EagerLoss.apply(*inputs, beta, wanted, *weights)
    return run_loss(inputs, weights, beta, wanted)[:_RESULTS]


def _run_with_tensor_beta(*arguments: Any) -> tuple[Tensor, ...]:
    *inputs, weights, beta, wanted = arguments
    term_weights = torch.stack([torch.ones_like(beta), beta])
    _, nll, kl, *rest = run_loss(LossInputs(*inputs), weights, 0.0, wanted, term_weights)
    return nll + beta * kl, nll, kl, *rest


def _fake_loss(*arguments: Any) -> tuple[Tensor, ...]:
    *inputs, weights, _, wanted = arguments
    encoder, decoder = read_sizes([weight.shape for weight in weights])
    return loss_outputs(LossInputs(*inputs), weights, wanted, (encoder, decoder))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    *tensors, weights, ctx.beta, ctx.wanted = inputs
    ctx.mark_non_differentiable(*output[3:])
    ctx.save_for_backward(*output[_RESULTS:], *tensors, *weights)
    ctx.set_materialize_grads(False)


def _gradients(
    ctx: Any, grads: Sequence[Tensor | None], in_place: bool = False
) -> tuple[tuple[Tensor | None, ...], list[Tensor | None]]:
    """The gradients of the LossInputs and of the weights, from those of (loss, nll, kl)."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "the fused loss has no second derivative; for create_graph=True, set CausalIB's fused=False, and on a GPU "
            "also call it inside torch.backends.cudnn.flags(enabled=False)"
        )
    saved = ctx.saved_tensors
    stored, inputs, weights = saved[:_GRADS], saved[_GRADS : _GRADS + _INPUTS], saved[_GRADS + _INPUTS :]
    of_loss, of_nll, of_kl = grads[:3]
    only_kl = of_loss is None and of_nll is None
    if of_loss is not None and of_nll is None and of_kl is None:
        scale = Tensor.mul_ if in_place else Tensor.mul
        flat, *of_inputs = [scale(grad, of_loss) if grad.numel() else grad for grad in stored]
    else:
        of_loss, of_nll, of_kl = [stored[0].new_zeros(()) if grad is None else grad for grad in grads[:3]]
        term_weights = torch.stack([of_loss + of_nll, ctx.beta * of_loss + of_kl])
        inputs = _without_decoder_inputs(LossInputs(*inputs)) if only_kl else inputs
        beta = ctx.beta if isinstance(ctx.beta, Tensor) else torch.tensor(ctx.beta, dtype=torch.float64, device="cpu")
        flat, *of_inputs = _backward_op(term_weights, stored, *inputs, weights, beta, ctx.wanted)
    x, y, side, encoder, decoder = [
        grad if used else None for grad, used in zip(of_inputs, ctx.wanted[1:], strict=True)
    ]
    of_weights: list[Tensor | None] = [None] * len(weights)
    if ctx.wanted[0]:
        pieces = flat.split_with_sizes([weight.numel() for weight in weights])
        of_weights = [piece.view_as(w) if w.dim() > 1 else piece for piece, w in zip(pieces, weights, strict=True)]
    if only_kl:  # An optimiser skips a parameter whose gradient is None, but moves one whose gradient is zero.
        y = side = decoder = None
        in_encoder = 4 * (read_sizes([weight.shape for weight in weights])[0].layers + 1)
        of_weights[in_encoder:] = [None] * (len(weights) - in_encoder)
    return (x, y, side, encoder, decoder, None, None), of_weights


def _without_decoder_inputs(inputs: LossInputs) -> LossInputs:
    """Blanks what kl does not depend on, since a weight of zero would not stop an inf there."""
    x, y, side, encoder_state, decoder_state, noise, mask = inputs
    missing = torch.full_like(y, math.nan if y.is_floating_point() else MISSING_LABEL)
    side, decoder_state = [None if tensor is None else torch.zeros_like(tensor) for tensor in (side, decoder_state)]
    return LossInputs(x, missing, side, encoder_state, decoder_state, torch.zeros_like(noise), mask)


def _reweighted(term_weights: Tensor, stored: Sequence[Tensor], *arguments: Any) -> list[Tensor]:
    *inputs, weights, beta, wanted = arguments
    # A CUDA graph cannot branch on the host, so one that is being captured always runs the kernel again.
    if not cuda.is_capturing(term_weights.device):
        of_nll, of_kl = term_weights.tolist()
        if of_nll and math.isclose(of_kl, beta.item() * of_nll, rel_tol=1e-6):
            return [grad * of_nll for grad in stored]
    return list(run_loss(LossInputs(*inputs), weights, 0.0, wanted, term_weights)[_RESULTS:])


class _EagerLoss(torch.autograd.Function):
    """The operator without the dispatcher, which would cost as much as the kernel on a short sequence."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        inputs, (beta, wanted, *weights) = LossInputs(*arguments[:_INPUTS]), arguments[_INPUTS:]
        outputs = run_loss(inputs, weights, beta, wanted)
        _save(ctx, (*inputs, weights, beta, wanted), outputs)
        return outputs[:_RESULTS]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        # The graph's last backward pass takes the stored gradients over, unless it is a batch of passes.
        is_last = not torch._C._autograd._get_current_graph_task_keep_graph()
        in_place = is_last and grads[0] is not None and torch._C._has_storage(grads[0])
        of_inputs, of_weights = _gradients(ctx, grads, in_place)
        return *of_inputs, None, None, *of_weights


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
    of_inputs, of_weights = _gradients(ctx, grads)
    return *of_inputs, of_weights, None, None


_loss_op = define_op(
    f"bottleneck_loss({_ARGUMENTS}) -> ({', '.join(['Tensor'] * (_RESULTS + _GRADS))})",
    _run_with_tensor_beta,
    _fake_loss,
)
_backward_op = define_op(
    f"bottleneck_loss_backward(Tensor term_weights, Tensor[] stored, {_ARGUMENTS}) -> Tensor[]",
    _reweighted,
    lambda term_weights, stored, *arguments: [torch.empty_like(grad) for grad in stored],
)
torch.library.register_autograd(_loss_op, _backward, setup_context=_save)
