"""The loss and the predictions in plain PyTorch: the kernels' specification, and the path for whatever they skip."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from thesis_ext._ops.bottleneck import MISSING_LABEL, LossInputs
from thesis_ext.bottleneck.state import resume, state_shape


def bottleneck_loss(encoder: nn.Module, decoder: nn.Module, inputs: LossInputs) -> tuple[Tensor, Tensor, Any, Any]:
    """The negative log-likelihood and the KL term of equation 4.9, averaged over the kept steps, and both states."""
    x, y, side, encoder_state, decoder_state, noise, mask = inputs
    categorical, lengths = y.dtype == torch.int64, None
    if mask is not None:
        # Steps past a sequence's last kept one reach no loss term, but a NaN there would reach the gradients.
        live = mask.flip(1).cumsum(1).flip(1).unsqueeze(-1) > 0
        x, noise, lengths = x.where(live, 0), noise.where(live, 0), live.sum((1, 2))
        side = None if side is None else side.where(live, 0)
        y = y.where(mask, MISSING_LABEL) if categorical else y.where(mask.unsqueeze(-1), math.nan)

    (z_mean, z_std), encoder_state = resume(encoder, _inf_to_nan(x), encoder_state, lengths)
    z = _with_side(z_mean + z_std * noise, side)
    outputs, decoder_state = _decode(decoder, z.unsqueeze(1), decoder_state, lengths)
    nll = _categorical_nll(y, *outputs) if categorical else _gaussian_nll(y, *outputs)
    kl = 0.5 * (z_mean.square() + z_std.square() - 1) - z_std.log()
    return _mean_over_steps(nll, mask), _mean_over_steps(kl, mask), encoder_state, decoder_state


def bottleneck_predict(
    encoder: nn.Module,
    decoder: nn.Module,
    categorical: bool,
    x: Tensor,
    side: Tensor | None,
    noise: Tensor,
    encoder_state: Any,
    decoder_state: Any,
) -> tuple[Tensor, Tensor, Any, Any]:
    """The mean and standard deviation over all paths, and both new states; `noise` is (steps, paths, latent)."""
    (z_mean, z_std), encoder_state = resume(encoder, _inf_to_nan(x), encoder_state)
    z = z_mean.unsqueeze(1) + z_std.unsqueeze(1) * noise.transpose(0, 1)
    side = None if side is None else side.unsqueeze(1).expand(*z.shape[:2], -1, -1)
    outputs, decoder_state = _decode(decoder, _with_side(z, side), decoder_state)
    outputs = [output.unflatten(0, z.shape[:2]) for output in outputs]
    if categorical:
        mean = outputs[0].softmax(-1).mean(1)
        variance = mean * (1 - mean)
    else:
        means, stds = outputs
        mean = means.mean(1)
        variance = (stds.square() + (means - mean.unsqueeze(1)).square()).mean(1)
    return mean, variance.sqrt(), encoder_state, decoder_state


def _decode(decoder: nn.Module, inputs: Tensor, state: Any, lengths: Tensor | None = None) -> tuple[list[Tensor], Any]:
    """`resume`, with each path of (batch, paths, steps, inputs) as a sequence of its own."""
    has_paths = state_shape(decoder) is not None
    state = state.flatten(0, 1) if has_paths and state is not None else state
    outputs, state = resume(decoder, _inf_to_nan(inputs.flatten(0, 1)), state, lengths)
    return outputs, state.unflatten(0, inputs.shape[:2]) if has_paths else state


def _gaussian_nll(y: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    observed = ~y.isnan()
    error = (y.where(observed, 0) - mean) / std
    return (0.5 * error.square() + std.log() + 0.5 * math.log(2 * math.pi)) * observed


def _categorical_nll(labels: Tensor, logits: Tensor) -> Tensor:
    labels = labels.unsqueeze(-1)
    is_class = (labels >= 0) & (labels < logits.shape[-1])
    # A missing label scores the likeliest class, at a weight of zero, so that NaN logits still show in the loss.
    nll = -logits.log_softmax(-1).gather(-1, labels.where(is_class, logits.argmax(-1, keepdim=True)))
    return nll * is_class.to(nll.dtype).masked_fill(~is_class & (labels != MISSING_LABEL), math.nan)


def _with_side(z: Tensor, side: Tensor | None) -> Tensor:
    return z if side is None else torch.cat([z, side], dim=-1)


def _inf_to_nan(inputs: Tensor) -> Tensor:
    """An infinite input would only saturate the gates and give a plausible number."""
    return inputs + 0 * inputs.detach()


def _mean_over_steps(terms: Tensor, mask: Tensor | None) -> Tensor:
    per_step = terms.sum(-1, dtype=torch.promote_types(terms.dtype, torch.float32))
    if mask is None:
        return per_step.sum() / max(per_step.numel(), 1)
    return per_step.where(mask, 0).sum() / mask.sum().clamp(min=1)
