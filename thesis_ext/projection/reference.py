"""Algorithm 1 in plain PyTorch: the specification that tests check, and the peer that benchmarks time."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from thesis_ext._ops.mlp import Activation, Dense

Decoder = Callable[[Tensor], Tensor]

ACTIVATIONS: dict[Activation, Callable[[Tensor, float], Tensor]] = {
    Activation.IDENTITY: lambda x, _: x,
    Activation.LEAKY_RELU: functional.leaky_relu,
    Activation.SIGMOID: lambda x, _: x.sigmoid(),
    Activation.TANH: lambda x, _: x.tanh(),
    Activation.SILU: lambda x, _: functional.silu(x),
    Activation.GELU: lambda x, _: functional.gelu(x),
    Activation.GELU_TANH: lambda x, _: functional.gelu(x, approximate="tanh"),
    Activation.ELU: functional.elu,
    Activation.SOFTPLUS: functional.softplus,
}


def decode_reference(layers: Sequence[Dense], latents: Tensor) -> Tensor:
    for weight, bias, activation, parameter in layers:
        latents = ACTIVATIONS[activation](functional.linear(latents, weight, bias), parameter)
    return latents


def adam_reference(
    decoder: Decoder,
    x: Tensor,
    init: Tensor,
    stages: Iterable[tuple[int, float]],
    prior: float = 0.0,
    bounds: tuple[float, float] | None = None,
) -> Tensor:
    """The last latents of Adam on √(‖x − f(t)‖² + prior·‖t‖²), over the cells of x that are not NaN."""
    latents = init.detach().clone().requires_grad_()
    missing = x.isnan() if x.isnan().any() else None
    with torch.enable_grad():
        for steps, rate in stages:
            optimizer = torch.optim.Adam([latents], lr=rate)
            for _ in range(steps):
                residual = decoder(latents) - x
                residual = (residual if missing is None else residual.masked_fill(missing, 0)).flatten(1)
                if prior:
                    residual = torch.cat([residual, prior**0.5 * latents.flatten(1)], dim=1)
                (latents.grad,) = torch.autograd.grad(residual.norm(dim=1).sum(), latents)
                optimizer.step()
                if bounds is not None:
                    latents.data.clamp_(*bounds)
    return latents.detach()


def tuned_adam(
    decoder: Decoder, x: Tensor, latent_shape: Sequence[int], steps: int = 100, rate: float = 0.3, restarts: int = 4
) -> Tensor:
    """Each point's distance after the loop that people write today: Adam from several random starts in one batch."""
    targets = x.repeat_interleave(restarts, dim=0)
    init = torch.randn(len(targets), *latent_shape, generator=torch.Generator().manual_seed(0)).to(x)
    latents = adam_reference(decoder, targets, init, [(steps, rate)])
    with torch.no_grad():
        distances = (decoder(latents) - targets).flatten(1).square().where(~targets.flatten(1).isnan(), 0).sum(1).sqrt()
    return distances.view(len(x), restarts).amin(1)
