"""Where training starts: latents from the data's principal components, and weights scaled to suit them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

_FILL_ROUNDS = 10
_AFFINE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_OUTPUT_GAIN = 0.2  # An untrained surface stays close to the data's mean.
# What may follow the last layer, and its inverse.
_LINKS: dict[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]] = {
    torch.clone: torch.clone,
    torch.sigmoid: lambda mean: mean.logit(0.01),
    torch.tanh: lambda mean: mean.clamp(-0.98, 0.98).atanh(),
}


class PrincipalComponents:
    """Probabilistic PCA of a sample with gaps, each gap being filled from the components again and again."""

    def __init__(self, sample: Tensor, dim: int) -> None:
        self.dim = dim
        self.mean = sample.flatten(1).nanmean(0).nan_to_num(0.0)
        centred = sample.flatten(1) - self.mean
        missing, filled = centred.isnan(), centred.nan_to_num(0.0)
        for _ in range(_FILL_ROUNDS if missing.any() else 1):
            _, values, axes = torch.svd_lowrank(filled, min(dim + 10, *filled.shape), niter=3)
            self.axes, self.spreads = axes[:, :dim], values[:dim] / len(filled) ** 0.5
            #: Mean squared distances of the sample from its mean, and from the components.
            self.variance = float(filled.square().sum(1).mean())
            self.unexplained = max(0.0, self.variance - float(self.spreads.square().sum()))
            noise = self.unexplained / max(1, filled.shape[1] - dim)
            self.shrinkage = (1 - noise / self.spreads.square()).nan_to_num(0.0).clamp(0, 1)
            filled = self._refilled(filled, missing)

    def _refilled(self, filled: Tensor, missing: Tensor) -> Tensor:
        return (filled @ self.axes * self.shrinkage @ self.axes.T).where(missing, filled)

    def scores(self, x: Tensor) -> Tensor:
        """(rows, dim), of unit variance. Axes past the data's rank are filled with a little noise."""
        centred = x.flatten(1) - self.mean
        missing, filled = centred.isnan(), centred.nan_to_num(0.0)
        for _ in range(_FILL_ROUNDS if missing.any() else 0):
            filled = self._refilled(filled, missing)
        scores = 0.1 * torch.randn(len(x), self.dim, dtype=x.dtype, device=x.device)
        rank = int((self.spreads > 1e-4 * self.spreads[0]).sum())
        scores[:, :rank] = filled @ self.axes[:, :rank] / self.spreads[:rank]
        return scores


def rescale_weights(decoder: nn.Module, latents: Tensor, components: PrincipalComponents) -> dict[Tensor, float]:
    """Scale each trainable Linear and convolution to outputs of unit variance, and aim the last at the data's mean.

    PyTorch's default weights shrink the signal at every layer, and know nothing of the data's units. Returns factors
    for the learning rates of the last layer, which make training as good in any units as it is on standardised data.
    """
    ran: dict[nn.Module, Tensor] = {}

    def standardise(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if layer not in ran and inputs:
            _standardise(layer, output)
            output = layer.forward(*inputs)
        ran[layer] = output.clone()
        return output

    hooks = [layer.register_forward_hook(standardise) for layer in decoder.modules() if _is_adjustable(layer)]
    try:
        points = decoder(latents.clone())
    finally:
        for hook in hooks:
            hook.remove()
    if not ran:
        return {}
    last, output = ran.popitem()
    for link, inverse in _LINKS.items():
        if output.numel() == points.numel() and torch.allclose(link(output).flatten(), points.flatten()):
            spread = (components.variance / len(components.mean)) ** 0.5
            unit = (spread or 1.0) if link is torch.clone else 1.0
            weight, bias = _weight_and_bias(last)
            weight.mul_(_OUTPUT_GAIN * unit)
            if bias is None:
                return {weight: unit}
            centre = inverse(components.mean).view(1, *output.shape[1:])
            bias.copy_(_by_unit(last, centre).mean(0) - _OUTPUT_GAIN * unit * (_by_unit(last, output).mean(0) - bias))
            return {weight: unit, bias: unit}
    return {}


def _is_adjustable(layer: nn.Module) -> bool:
    """Not frozen, and with no weight normalisation or the like in between."""
    plain = isinstance(layer, _AFFINE) and isinstance(layer.weight, nn.Parameter)
    return plain and all(parameter.requires_grad for parameter in layer.parameters())


def _weight_and_bias(layer: nn.Module) -> tuple[Tensor, Tensor | None]:
    assert isinstance(layer, _AFFINE)
    return layer.weight, layer.bias


def _by_unit(layer: nn.Module, output: Tensor) -> Tensor:
    """(values, units or channels)."""
    return output.movedim(-1 if isinstance(layer, nn.Linear) else 1, -1).flatten(0, -2)


def _standardise(layer: nn.Module, output: Tensor) -> None:
    """The bias that the layer was given becomes each unit's mean, so that the units' bends stay spread out."""
    weight, bias = _weight_and_bias(layer)
    values = _by_unit(layer, output)
    spread = values.var(0, correction=0).mean().sqrt()
    if not 0 < spread < torch.inf:
        return
    weight.div_(spread)
    if bias is not None:
        bias.sub_((values.mean(0) - bias) / spread)
