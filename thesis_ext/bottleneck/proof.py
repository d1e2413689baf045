"""The check that the bottleneck's CUDA kernels must pass on each GPU before they are used there.

The kernels run on the GPU, and the reference in float64 on the CPU.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from thesis_ext._hooks import has_global_hooks
from thesis_ext._ops.cuda import Comparison, ProofPostponedError
from thesis_ext.bottleneck.model import CausalIB
from thesis_ext.bottleneck.modes import is_transformed

_BATCH, _STEPS, _INPUTS, _TARGETS, _LATENT, _HEAD, _SIDE = 3, 7, 3, 4, 5, 18, 2
_TOLERANCE = 5e-4
# A hidden size for each form of the recurrence: its weights in three sizes of register tile, and in memory.
CASES = [(9, "gaussian"), (50, "gaussian"), (61, "categorical"), (70, "gaussian")]


def prove(device: torch.device) -> Iterator[Comparison]:
    if has_global_hooks() or is_transformed():  # The model would not use its kernels.
        raise ProofPostponedError("under global module hooks or forward-mode autograd; call the model once beforehand")
    for hidden, likelihood in CASES:
        found = _results(hidden, likelihood, device, torch.float32)
        for name, expected in _results(hidden, likelihood, torch.device("cpu"), torch.float64).items():
            yield Comparison(f"{name} of a {likelihood} model of {hidden} units", found[name], expected, _TOLERANCE)


def _results(hidden: int, likelihood: Any, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(device, dtype)

    with torch.device("meta"):  # Initialising real weights would draw from the global generator.
        model = CausalIB(_INPUTS, _TARGETS, _LATENT, hidden, _HEAD, _SIDE, likelihood=likelihood)
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    model.load_state_dict({name: normal(*shape) / shape[-1] ** 0.5 for name, shape in shapes.items()}, assign=True)
    x, y, noise, side = (normal(_BATCH, _STEPS, width) for width in (_INPUTS, _TARGETS, _LATENT, _SIDE))
    y, mask = y.argmax(2) if likelihood == "categorical" else y, normal(_BATCH, _STEPS) < 1
    # While torch.compile traces the caller, the reference has no state for a sequence that ends early.
    mask[:, -1] = True
    leaves = {"x": x.requires_grad_(), **dict(model.named_parameters())}

    loss = model(x, y, 0.3, noise, mask, side)
    gradients = torch.autograd.grad(loss.loss, list(leaves.values()))
    prediction = model.predict(x, side, loss.state, samples=2)
    return {
        "the loss": loss.loss,
        "the KL term": loss.kl,
        **{f"the gradient for {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)},
        "the predicted mean": prediction.mean,
        "the predicted deviation": prediction.std,
    }
