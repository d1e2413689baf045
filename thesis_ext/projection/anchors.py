"""Finding each point's nearest anchors: latents that were decoded once, ahead of time.

A search is a small linear network whose outputs rank the anchors, so the `nearest` kernel runs it for any decoder.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from thesis_ext._ops import decode as kernels
from thesis_ext._ops.gpu_solve import Anchors
from thesis_ext._ops.program import Dense, Kernel, chain, obstacle, pack
from thesis_ext.projection.latent_space import Decode

MAX_ANCHORS = 16384
MAX_STARTS = 1024
_RANK, _MOST_RANK = 48, 256
_BLOCK_CELLS = 2**21  # Decoded anchors are never all held at once.


def default_anchor_count(dim: int, outputs: int, products: int | None) -> int:
    """How many anchors to sample for a fused MLP of so many multiply-adds, or for another decoder if that is None.

    Fewer cover few dimensions, searching them should cost less than the solve, and large images are slow to decode.
    """
    affordable = 1024 if products is None else max(1024, 16 * products // min(outputs, 2 * _RANK))
    return max(64, min(4096, affordable, 512 << min(dim, 4), 2**24 // outputs))


class LinearMap:
    """Linear layers, packed for `kernel` where it can run, so that a row's result does not depend on its batch."""

    def __init__(self, layers: list[Dense], kernel: Kernel = "decode") -> None:
        program = chain(layers)
        self.packed = pack(program, backward=False) if obstacle(kernel, program) is None else None
        self.layers = [] if self.packed else layers

    def __call__(self, rows: Tensor) -> Tensor:
        if self.packed is not None:
            return kernels.decode(self.packed, rows)
        for layer in self.layers:
            rows = layer.multiply(rows) + layer.bias
        return rows


class AnchorSearch:
    """Splits the anchors into `groups` runs, and finds the best of each: different starts, the nearest among them."""

    def __init__(self, latents: Tensor, layers: list[Dense], groups: int, prior: Tensor) -> None:
        weight, bias = layers[-1].weight, layers[-1].bias + (prior * latents.square()).sum(1).float()
        usable = bias.isfinite() & weight.sum(1).isfinite()
        # Anchors are repeated to fill the last group.
        order = torch.arange(-(-len(latents) // groups) * groups, device=latents.device) % len(latents)
        scores = Dense(weight[order].masked_fill_(~usable[order, None], 0.0), bias.where(usable, torch.inf)[order])
        self.latents, self.groups = latents[order], groups
        self.scores = LinearMap([*layers[:-1], scores], "nearest")

    def in_kernels(self, centre: Tensor | None = None) -> Anchors:
        assert self.scores.packed is not None
        return Anchors(self.scores.packed, self.latents, centre)

    def __call__(self, queries: Tensor) -> Tensor:
        """The starts, (rows, groups, dim)."""
        if self.scores.packed is not None:
            return torch.embedding(self.latents, kernels.nearest(self.scores.packed, queries, self.groups))
        size = len(self.latents) // self.groups
        offsets = size * torch.arange(self.groups, device=queries.device)
        blocks = queries.split(max(1, 8 * _BLOCK_CELLS // len(self.latents)))
        found = [self.scores(block).unflatten(1, (self.groups, size)).argmin(2) + offsets for block in blocks]
        return self.latents[torch.cat(found)]


class CompleteSearch:
    """For rows with every cell observed. Wide outputs are compared in the anchors' leading principal directions.

    With `guess`, it also fits a linear estimate of the latent to the anchors. In many dimensions no sample is dense,
    and that start often finds a deeper minimum than the nearest anchor does.
    """

    def __init__(self, decode: Decode, latents: Tensor, outputs: int, starts: int, prior: Tensor, guess: bool) -> None:
        blocks = _decoded_blocks(decode, latents, outputs)
        first = next(blocks)
        centre, rank = _centre(first), min(max(_RANK, 2 * latents.shape[1]), _MOST_RANK)
        if outputs <= 2 * rank:
            basis = torch.eye(outputs, dtype=first.dtype, device=first.device)
        else:
            basis = _principal_directions(first[: 2 * _MOST_RANK] - centre, rank)
        features = torch.cat([(block - centre) @ basis for block in itertools.chain([first], blocks)])
        to_features = Dense(basis.T, -centre @ basis)
        # ‖q − a‖² less ‖q‖², which is the same for every anchor.
        scores = Dense(-2 * features, features.square().sum(1))
        self.search = AnchorSearch(latents, [to_features, scores], starts, prior)
        self.guess = None
        if guess:
            weight, bias, *_ = _regression(features, latents)
            self.guess = LinearMap([Dense(weight @ to_features.weight, weight @ to_features.bias + bias)])

    def __call__(self, targets: Tensor) -> Tensor:
        return self.search(targets.float())

    def with_guess(self, starts: Tensor, targets: Tensor) -> Tensor:
        """`starts`, followed by the linear estimate if there is one."""
        return starts if self.guess is None else torch.cat([starts, self.guess(targets.float()).unsqueeze(1)], 1)


class WeightedSearch:
    """For rows with weights or unobserved cells. It needs the anchors at full width, so it takes 32 MB of them."""

    def __init__(self, decode: Decode, latents: Tensor, outputs: int, starts: int, prior: Tensor) -> None:
        latents = latents[: max(64, 2 * _BLOCK_CELLS // outputs)]
        table = torch.cat(list(_decoded_blocks(decode, latents, outputs))).repeat(1, 2)
        self.centre = _centre(table[:, :outputs])
        # Σ w·(x − a)² less Σ w·x² is linear in (w·x, w).
        table[:, :outputs].sub_(self.centre).mul_(-2)
        table[:, outputs:].sub_(self.centre).square_()
        self.search = AnchorSearch(latents, [Dense(table, table.new_zeros(len(table)))], starts, prior)

    def __call__(self, targets: Tensor, weight: Tensor | None) -> Tensor:
        weights = (~targets.isnan()).float() if weight is None else weight.float().masked_fill(targets.isnan(), 0)
        return self.search(torch.cat([weights * (targets.float() - self.centre).nan_to_num(0.0), weights], dim=1))


def _decoded_blocks(decode: Decode, latents: Tensor, outputs: int) -> Iterator[Tensor]:
    return (decode(block).float() for block in latents.split(max(_RANK, _BLOCK_CELLS // outputs)))


def _centre(points: Tensor) -> Tensor:
    """Distances are expanded about this point, to keep them from cancelling. It is each cell's mode, the middle of the
    shortest interval that holds a third of a sample, since most anchors of an exponential model may be far-flung.
    """
    ordered = points[:33].sort(0).values
    span = len(ordered) // 3
    widths = (ordered[span:] - ordered[: len(ordered) - span]).nan_to_num(torch.inf)
    return ordered.gather(0, widths.argmin(0, keepdim=True) + span // 2)[0].nan_to_num(0.0, 0.0, 0.0)


def _principal_directions(points: Tensor, rank: int) -> Tensor:
    """With all rows scaled to length one."""
    return leading_subspace((points / points.norm(dim=1, keepdim=True)).nan_to_num(0.0, 0.0, 0.0), rank, rounds=2)


def leading_subspace(points: Tensor, rank: int, rounds: int) -> Tensor:
    """(outputs, rank), orthonormal: subspace iteration from the first rows."""
    basis = points[:rank].T
    for _ in range(rounds):
        basis = torch.linalg.qr(points.T @ (points @ basis)).Q
    return basis


def _regression(features: Tensor, latents: Tensor) -> Dense:
    """Ridge regression of the latents on the features, over the anchors whose features are finite."""
    usable = features.isfinite().all(1)
    x, y = (tensor[usable].to("cpu", torch.float64) for tensor in (features, latents))
    centred = x - x.mean(0)
    gram = centred.T @ centred
    gram.diagonal().add_(1e-2 * gram.diagonal().mean() + 1e-300)
    weight = torch.linalg.solve(gram, centred.T @ y).T
    return Dense(weight.to(features), (y.mean(0) - weight @ x.mean(0)).to(features))
