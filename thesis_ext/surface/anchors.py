"""Anchors that may be shared: a training row's own latent decodes to a close copy of it."""

import hashlib

import torch
from torch import Tensor

_LEAST_ROWS = 5


def synthetic_anchors(latents: Tensor) -> Tensor:
    """As many latents, drawn from the Gaussians of groups of at least five neighbours, and in a random order.

    They depend on the rows only through each group's mean and covariance. Groups come of halving along the widest axis.
    """
    # With a seed that the file holds, the draws could be undone. This one can be repeated only by having the rows.
    digest = hashlib.sha256(latents.cpu().numpy().tobytes()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))
    groups, draws = [latents.cpu()], []
    while groups:
        group = groups.pop()
        if (rows := len(group)) < 2 * _LEAST_ROWS:
            mix = torch.randn(rows, rows, generator=generator, dtype=group.dtype, device="cpu") / rows**0.5
            draws.append(group.mean(0) + mix @ (group - group.mean(0)))
        else:
            groups += group[group[:, group.var(0).argmax()].argsort()].tensor_split(2)
    return torch.cat(draws)[torch.randperm(len(latents), generator=generator, device="cpu")].to(latents.device)


def box_around(latents: Tensor) -> tuple[list[float], list[float]]:
    """Bounds that end the surface a little past the data: beyond, it is guesswork that would explain odd rows away."""
    low, high = latents.aminmax(dim=0)
    return (low - (high - low) / 4).tolist(), (high + (high - low) / 4).tolist()
