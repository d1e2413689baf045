"""Where training starts: latents from the data's principal components, and weights scaled to suit them."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from thesis_ext.surface.curve import Polyline

_FILL_ROUNDS = 10
_AFFINE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_USUAL_WEIGHT = 0.08
_KOLMOGOROV_LIMIT = 2.7  # A uniform sample passes it about once in a million.
_FEWEST_TELLING_WEIGHTS = 64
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

    def filled(self, x: Tensor) -> Tensor:
        """Flat rows less the mean, with their gaps filled."""
        centred = x.flatten(1) - self.mean
        missing, filled = centred.isnan(), centred.nan_to_num(0.0)
        for _ in range(_FILL_ROUNDS if missing.any() else 0):
            filled = self._refilled(filled, missing)
        return filled

    def scores(self, x: Tensor) -> Tensor:
        """(rows, dim), of unit variance. Axes past the data's rank are filled with a little noise."""
        scores = 0.1 * torch.randn(len(x), self.dim, dtype=x.dtype, device=x.device)
        rank = int((self.spreads > 1e-4 * self.spreads[0]).sum())
        scores[:, :rank] = self.filled(x) @ self.axes[:, :rank] / self.spreads[:rank]
        return scores


class FirstLatents:
    """Gives rows their first latents, of about unit variance, by a rule drawn from a sample. It works on the CPU."""

    def __init__(self, sample: Tensor, dim: int) -> None:
        self.components = PrincipalComponents(sample.cpu(), dim)
        is_curve = dim == 1 and self.components.unexplained > 1e-4 * self.components.variance
        self.path = Polyline.through(self._standardised(sample[:2048])) if is_curve else None

    def __call__(self, x: Tensor) -> Tensor:
        if self.path is None:
            return self.components.scores(x.cpu()).to(x.device)
        places = torch.cat([self.path.locate(part)[0] for part in self._standardised(x).split(8192)])
        return (12**0.5 * (places[:, None] - 0.5)).to(x.device)

    def _standardised(self, x: Tensor) -> Tensor:
        return self.components.filled(x.cpu()) / self.components.variance**0.5


def affine_layers(decoder: nn.Module) -> list[nn.Module]:
    """Every Linear and convolution."""
    return [layer for layer in decoder.modules() if isinstance(layer, _AFFINE)]


def untouched_layers(decoder: nn.Module) -> list[nn.Module]:
    """The affine layers that are as PyTorch made them. Beside trained ones, a layer too small to tell is trained."""
    layers = affine_layers(decoder)
    untouched = list(filter(_has_default_weights, layers))
    if len(untouched) == len(layers):
        return layers
    return [layer for layer in untouched if _weight_and_bias(layer)[0].numel() >= _FEWEST_TELLING_WEIGHTS]


def _has_default_weights(layer: nn.Module) -> bool:
    """Whether they are uniform within ±1/√fan-in, by Kolmogorov's test. Training soon pushes some past the ends."""
    weight, bias = _weight_and_bias(layer)
    draws = torch.cat([part.detach().flatten().cpu().double() for part in (weight, bias) if part is not None])
    draws *= weight[0].numel() ** 0.5
    if not draws.abs().max() <= 1 + 1e-6:
        return False
    distance = (draws.sort().values - torch.linspace(-1, 1, len(draws), device="cpu")).abs().max() / 2
    return bool(distance < _KOLMOGOROV_LIMIT / min(len(draws), 10**6) ** 0.5)


def rescale_weights(
    decoder: nn.Module, latents: Tensor, components: PrincipalComponents, layers: Iterable[nn.Module] | None = None
) -> dict[Tensor, float]:
    """Scale the trainable `layers`, by default all, to outputs of unit variance, and aim the last at the data's mean.

    PyTorch's default weights shrink the signal at every layer, and know nothing of the data's units. Returns factors
    for the learning rates: larger weights need larger steps, and the last layer's steps are in the data's units.
    """
    ran: dict[nn.Module, Tensor] = {}

    def standardise(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if layer not in ran and inputs:
            _standardise(layer, output)
            output = layer.forward(*inputs)
        ran[layer] = output.clone()
        return output

    chosen = affine_layers(decoder) if layers is None else layers
    hooks = [layer.register_forward_hook(standardise) for layer in chosen if _is_adjustable(layer)]
    try:
        points = decoder(latents.clone())
    finally:
        for hook in hooks:
            hook.remove()
    factors: dict[Tensor, float] = {
        parameter: float((_weight_and_bias(layer)[0].square().mean().sqrt() / _USUAL_WEIGHT).clamp(1, 4))
        for layer in ran
        for parameter in layer.parameters()
    }
    if ran:
        last, output = ran.popitem()
        if (unit := _centre_output(last, output, points, components)) is not None:
            factors |= dict.fromkeys(last.parameters(), unit)
    return factors


def _centre_output(layer: nn.Module, output: Tensor, points: Tensor, components: PrincipalComponents) -> float | None:
    """If the layer's `output` makes the `points`, gather them round the data's mean, and return the output's unit."""
    for link, inverse in _LINKS.items():
        if output.numel() == points.numel() and torch.allclose(link(output).flatten(), points.flatten()):
            spread = (components.variance / len(components.mean)) ** 0.5
            unit = (spread or 1.0) if link is torch.clone else 1.0
            weight, bias = _weight_and_bias(layer)
            weight.mul_(_OUTPUT_GAIN * unit)
            if bias is not None:
                centre = inverse(components.mean.to(output.device)).view(1, *output.shape[1:])
                from_weights = _OUTPUT_GAIN * unit * (_by_unit(layer, output).mean(0) - bias)
                bias.copy_(_by_unit(layer, centre).mean(0) - from_weights)
            return unit
    return None


def _is_adjustable(layer: nn.Module) -> bool:
    """Not frozen, and with no weight normalisation or the like in between."""
    return isinstance(layer.weight, nn.Parameter) and all(parameter.requires_grad for parameter in layer.parameters())


def _weight_and_bias(layer: nn.Module) -> tuple[Tensor, Tensor | None]:
    assert isinstance(layer, _AFFINE)
    return layer.weight, layer.bias


def _by_unit(layer: nn.Module, output: Tensor) -> Tensor:
    """(values, units or channels)."""
    return output.movedim(-1 if isinstance(layer, nn.Linear) else 1, -1).flatten(0, -2)


def _standardise(layer: nn.Module, output: Tensor) -> None:
    """The bias that the layer was given becomes each unit's mean, so that the units' nonlinearities stay spread out."""
    weight, bias = _weight_and_bias(layer)
    values = _by_unit(layer, output)
    spread = values.var(0, correction=0).mean().sqrt()
    if not 0 < spread < torch.inf:
        return
    weight.div_(spread)
    if bias is not None:
        bias.sub_((values.mean(0) - bias) / spread)
