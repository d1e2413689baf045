"""Finding each point's nearest anchors: latents that were decoded once, ahead of time.

A search is a small linear network whose outputs rank the anchors, so the `nearest` kernel runs it for any decoder.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from thesis_ext._ops import mlp as mlp_ops
from thesis_ext._ops.mlp import Dense, pack_mlp

Decode = Callable[[Tensor], Tensor]

MAX_ANCHORS = 16384
MAX_STARTS = 1024
_RANK = 48
_BLOCK_CELLS = 2**21  # Decoded anchors are never all held at once.


def default_anchor_count(dim: int, outputs: int, fused: bool) -> int:
    """Fewer anchors cover few dimensions, and fewer are affordable when each is a large image."""
    return max(64, min(4096 if fused else 1024, 512 << min(dim, 4), 2**24 // outputs))


class AnchorSearch:
    """Splits the anchors into `groups` runs, and finds the best of each: different starts, the nearest among them."""

    def __init__(self, latents: Tensor, layers: list[Dense], groups: int, prior: float) -> None:
        weight, bias = layers[-1].weight, layers[-1].bias + prior * latents.square().sum(1).float()
        usable = bias.isfinite() & weight.isfinite().all(1)
        # Anchors are repeated to fill the last group.
        order = torch.arange(-(-len(latents) // groups) * groups, device=latents.device) % len(latents)
        scores = Dense(weight.where(usable[:, None], 0.0)[order], bias.where(usable, torch.inf)[order])
        self.latents, self.groups = latents[order], groups
        self.layers = [*layers[:-1], scores]
        self.mlp = pack_mlp(self.layers, backward=False) if latents.is_cpu else None

    def __call__(self, queries: Tensor) -> Tensor:
        """The starts, (rows, groups, dim)."""
        if self.mlp is not None:
            return self.latents[mlp_ops.nearest(*self.mlp, queries, self.groups)]
        size = len(self.latents) // self.groups
        offsets = size * torch.arange(self.groups, device=queries.device)
        found = []
        for scores in queries.split(max(1, 8 * _BLOCK_CELLS // len(self.latents))):
            for layer in self.layers:
                scores = torch.addmm(layer.bias, scores, layer.weight.T)
            found.append(scores.unflatten(1, (self.groups, size)).argmin(2) + offsets)
        return self.latents[torch.cat(found)]


class CompleteSearch:
    """For rows with every cell observed. Wide outputs are compared in the anchors' leading principal directions."""

    def __init__(self, decode: Decode, latents: Tensor, outputs: int, groups: int, prior: float) -> None:
        blocks = _decoded_blocks(decode, latents, outputs)
        first = next(blocks)
        centre = _centre(first)
        if outputs <= 2 * _RANK:
            layers = [Dense(torch.eye(outputs, dtype=first.dtype, device=first.device), -centre)]
            features = torch.cat([first, *blocks]) - centre
        else:
            basis = _principal_directions(first[:512] - centre)
            layers = [Dense(basis.T, -centre @ basis)]
            features = torch.cat([(first - centre) @ basis, *((block - centre) @ basis for block in blocks)])
        # ‖q − a‖² less ‖q‖², which is the same for every anchor.
        self.search = AnchorSearch(latents, [*layers, Dense(-2 * features, features.square().sum(1))], groups, prior)

    def __call__(self, targets: Tensor) -> Tensor:
        return self.search(targets.float())


class MaskedSearch:
    """For rows with unobserved cells. It needs the anchors at full width, so it takes as many as fit in 32 MB."""

    def __init__(self, decode: Decode, latents: Tensor, outputs: int, groups: int, prior: float) -> None:
        latents = latents[: max(64, 2 * _BLOCK_CELLS // outputs // 3)]
        points = torch.cat(list(_decoded_blocks(decode, latents, outputs)))
        self.centre = _centre(points)
        points -= self.centre
        # Σ m·(x − a)² less Σ m·x² is linear in (m·x, m).
        scores = Dense(torch.cat([-2 * points, points.square()], dim=1), points.new_zeros(len(points)))
        self.search = AnchorSearch(latents, [scores], groups, prior)

    def __call__(self, targets: Tensor) -> Tensor:
        return self.search(torch.cat([(targets.float() - self.centre).nan_to_num(0.0), ~targets.isnan()], dim=1))


def _decoded_blocks(decode: Decode, latents: Tensor, outputs: int) -> Iterator[Tensor]:
    return (decode(block).float() for block in latents.split(max(_RANK, _BLOCK_CELLS // outputs)))


def _centre(points: Tensor) -> Tensor:
    """Distances are expanded about this point, to keep them from cancelling. A median ignores far-flung anchors."""
    return points[:33].nanmedian(0).values.nan_to_num(0.0, 0.0, 0.0)


def _principal_directions(points: Tensor) -> Tensor:
    """(outputs, rank), orthonormal: subspace iteration from the first rows, with all rows scaled to length one."""
    points = (points / points.norm(dim=1, keepdim=True)).nan_to_num(0.0, 0.0, 0.0)
    basis = points[:_RANK].T
    for _ in range(2):
        basis = torch.linalg.qr(points.T @ (points @ basis)).Q
    return basis
