"""The loss and the predictions in plain PyTorch: the kernels' specification, and the path for whatever they skip."""

import math

import torch
from torch import Tensor, nn


def bottleneck_loss(
    encoder: nn.Module,
    decoder: nn.Module,
    x: Tensor,
    y: Tensor,
    noise: Tensor,
    mask: Tensor | None,
    side: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The negative log-likelihood and the KL term of equation 4.9, each averaged over the kept steps."""
    if mask is not None:
        # Steps past a sequence's last kept one reach no loss term, but a NaN there would reach the gradients.
        live = mask.flip(1).cumsum(1).flip(1).unsqueeze(-1) > 0
        x, noise = x.where(live, 0), noise.where(live, 0)
        side = None if side is None else side.where(live, 0)
        y = y.where(mask.unsqueeze(-1), math.nan)

    z_mean, z_std, _ = encoder(_inf_to_nan(x))
    y_mean, y_std, _ = decoder(_inf_to_nan(_with_side(z_mean + z_std * noise, side)))

    observed = ~y.isnan()
    error = (y.where(observed, 0) - y_mean) / y_std
    nll = (0.5 * error.square() + y_std.log() + 0.5 * math.log(2 * math.pi)) * observed
    kl = 0.5 * (z_mean.square() + z_std.square() - 1) - z_std.log()
    return _mean_over_steps(nll, mask), _mean_over_steps(kl, mask)


def bottleneck_predict(
    encoder: nn.Module,
    decoder: nn.Module,
    x: Tensor,
    side: Tensor | None,
    noise: Tensor,
    encoder_state: Tensor,
    decoder_state: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The mean and standard deviation over all paths, and both new states; `noise` is (steps, paths, latent)."""
    batch_and_paths = decoder_state.shape[:2]
    z_mean, z_std, encoder_state = _resume(encoder, x, encoder_state)
    z = z_mean.unsqueeze(1) + z_std.unsqueeze(1) * noise.transpose(0, 1)
    side = None if side is None else side.unsqueeze(1).expand(*batch_and_paths, -1, -1)
    outputs = _resume(decoder, _with_side(z, side).flatten(0, 1), decoder_state.flatten(0, 1))
    means, stds, decoder_state = (output.unflatten(0, batch_and_paths) for output in outputs)
    mean = means.mean(1)
    variance = (stds.square() + (means - mean.unsqueeze(1)).square()).mean(1)
    return mean, variance.sqrt(), encoder_state, decoder_state


def _resume(network: nn.Module, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    mean, std, last = network(_inf_to_nan(inputs), state.transpose(0, 1).contiguous().split(1))
    return mean, std, torch.cat(last).transpose(0, 1).to(state.dtype)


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
