"""What the MNIST experiment measures on one defence: a layer in front of the classifier."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from thesis_ext import robustness

NOISE, STRENGTH = 0.5, 0.2  # Those of Table 3.2.
STRENGTHS = tuple(round(0.1 * tenths, 1) for tenths in range(1, 10))
_PGD_STEPS = 20
_BLOCK = 1000


def pgd(
    classifier: nn.Module, images: Tensor, labels: Tensor, strength: float, layer: nn.Module | None = None
) -> Tensor:
    """The thesis's attack on the bare classifier: 20 signed steps of 0.3 from the image, kept within [0, 1].

    With `layer` it is the on-manifold attack: the steps are 0.1, and the layer has the last word in each, so the result
    can lie farther than `strength` from the image.
    """
    low, high = (images - strength).clamp(min=0), (images + strength).clamp(max=1)
    x = images
    for _ in range(_PGD_STEPS):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(functional.cross_entropy(classifier(x), labels, reduction="sum"), x)
        x = (x.detach() + (0.3 if layer is None else 0.1) * gradient.sign()).clamp(low, high)
        x = x if layer is None else layer(x)
    return x


def score(layer: nn.Module, classifier: nn.Module, inputs: Tensor, images: Tensor, labels: Tensor) -> dict[str, float]:
    """The accuracy on the layer's output for `inputs`, and that output's mean distance from the clean `images`."""
    outputs = torch.cat([layer(block) for block in inputs.split(_BLOCK)])
    return {
        "accuracy": (classifier(outputs).argmax(1) == labels).double().mean().item(),
        "distance": (outputs - images).norm(dim=1).mean().item(),
    }


def accuracies(
    layer: nn.Module, classifier: nn.Module, sweep: Sequence[Tensor], images: Tensor, labels: Tensor
) -> list[float]:
    """The accuracy for each of several versions of `images`."""
    return [score(layer, classifier, inputs, images, labels)["accuracy"] for inputs in sweep]


def adaptive(
    layer: nn.Module, classifier: nn.Module, images: Tensor, labels: Tensor, strength: float, **options: Any
) -> dict[str, Tensor]:
    """For each attack of `robustness.evaluate` that applies, whether each image survived it."""
    return dict(robustness.evaluate(layer, classifier, images, labels, strength, **options).survived)
