"""A search in latent space, for a misclassified point of the manifold that some allowed input projects to.

The projection jumps between distant parts of the manifold, and no gradient sees a jump coming. So the search keeps a
misclassified point f(t) of its own, starting from the nearest one known, and alternates two moves. It slides t to bring
f(t) nearer to the input while it stays misclassified. Then it asks the real layer for the input's projection r, and
moves the input along f(t) − r, the direction in which f(t) gains on r fastest. Only the real layer's answers count.
"""

import math

import torch
from torch import Tensor, nn

from thesis_ext.projection import ManifoldProjection
from thesis_ext.projection.arguments import flat_bounds
from thesis_ext.robustness.ball import unit_rows
from thesis_ext.robustness.defence import Attempt, Defence, margins

_POOL_POINTS, _POOL_CELLS = 4096, 2**25
_SLIDES = 10  # Steps of t for each move of the input.
_MOMENTUM = 0.9  # Of the direction in which the input moves.
_RATE = 0.03  # Adam's rate for t, in standard deviations of the known latents.
_OVERSHOOT = 0.1  # How far past the decision boundary f(t) is held, as a share of the margins at the start.


def find_projection(defence: Defence, rows: Tensor) -> ManifoldProjection | None:
    """The projection that the defence's layer consists of, apart from reshaping; None if it is anything else."""
    modules = defence.layer.modules() if isinstance(defence.layer, nn.Module) else ()
    for module in modules:
        if isinstance(module, ManifoldProjection):
            shape = module.decoder(rows.new_zeros(1, *module.latent_shape)).shape[1:]
            if math.prod(shape) == rows.shape[1] == math.prod(defence.output_shape):
                alone = module(rows.reshape(-1, *shape)).reshape(rows.shape)
                if torch.allclose(alone, defence.purify(rows), equal_nan=True):
                    return module
    return None


class LatentSearch:
    """Knows a pool of points on the manifold and their classes, from the layer's anchors or else from `examples`."""

    def __init__(self, defence: Defence, projection: ManifoldProjection, examples: Tensor, batch_size: int) -> None:
        self.defence, self.projection = defence, projection
        limits = flat_bounds(projection.bounds or (None, None), projection.latent_shape)
        self.low, self.high = (examples.new_tensor(limit) for limit in limits)
        count = max(256, min(_POOL_POINTS, _POOL_CELLS // examples.shape[1]))
        latents = self._known_latents(examples, count, batch_size).clamp(self.low, self.high)
        points = torch.cat([self._decode(block) for block in latents.split(batch_size)])
        scores = torch.cat([defence.classify(block) for block in points.split(batch_size)])
        usable = points.isfinite().all(1) & ~scores.isnan().any(1)
        self.latents, self.points, self.classes = latents[usable], points[usable], scores[usable].argmax(1)
        self.scale = latents.std(0, correction=0)

    def __call__(self, attempt: Attempt, steps: int, restarts: int) -> None:
        """Each restart aims at the next nearest wrong class."""
        centres, labels = attempt.ball.centres, attempt.labels
        distances = torch.cdist(centres, self.points).masked_fill(self.classes == labels[:, None], math.inf)
        for _ in range(restarts if len(self.points) else 0):
            distance, nearest = distances.min(1)
            rows = (distance.isfinite() & ~attempt.fooled).nonzero()[:, 0]
            if len(rows):
                self._pursue(attempt, rows, nearest[rows], steps)
            distances.masked_fill_(self.classes == self.classes[nearest, None], math.inf)

    def _pursue(self, attempt: Attempt, rows: Tensor, starts: Tensor, steps: int) -> None:
        ball, labels, targets = attempt.ball[rows], attempt.labels[rows], self.classes[starts]
        projected = self.defence.purify(ball.centres)
        gaps = margins(self.defence.classify(projected) - self.defence.classify(self.points[starts]), labels, targets)
        gaps = gaps.clamp(min=torch.finfo(gaps.dtype).eps)
        weights = (self.points[starts] - projected).square().sum(1) / gaps  # Trade the margin against the distance.
        shifts = torch.zeros_like(self.latents[starts]).requires_grad_()
        optimiser = torch.optim.Adam([shifts], _RATE, betas=(0.8, 0.99), eps=1e-30)
        offsets, headings = torch.zeros_like(ball.centres), torch.zeros_like(ball.centres)
        live = torch.arange(len(rows), device=rows.device)
        for step in range(steps):
            optimiser.param_groups[0]["lr"] = _RATE * 2 * (1 - step / steps)
            inputs = ball[live].at(offsets[live])
            for _ in range(_SLIDES):
                with torch.enable_grad():
                    latents = (self.latents[starts[live]] + self.scale * shifts[live]).clamp(self.low, self.high)
                    points = self._decode(latents)
                    shortfall = margins(self.defence.classify(points), labels[live], targets[live])
                    shortfall = shortfall + _OVERSHOOT * gaps[live]
                    objective = (inputs - points).square().sum(1) + self.projection.prior * latents.square().sum(1)
                    loss = (objective + weights[live] * shortfall.relu()).sum()
                    shifts.grad = torch.autograd.grad(loss, shifts)[0].nan_to_num(0.0, 0.0, 0.0)
                optimiser.step()
                weights[live] *= torch.where(shortfall > 0, 1.1, 1 / 1.1)
            # Frank and Wolfe's averaging finds an input at which f(t) beats all its recent rivals at once.
            headings[live] = _MOMENTUM * headings[live] + unit_rows(points - projected[live])
            goal = ball[live].farthest(headings[live])
            offsets[live] = offsets[live].lerp(goal, 2 / (step + 2) ** 0.8 if step else 1.0)
            inputs = ball[live].at(offsets[live])
            projected[live] = self.defence.purify(inputs)
            attempt.record(rows[live], inputs, self.defence.classify(projected[live]))
            live = live[~attempt.fooled[rows[live]]]
            if not len(live):
                return

    def _decode(self, latents: Tensor) -> Tensor:
        return self.projection.decoder(latents.view(-1, *self.projection.latent_shape)).reshape(len(latents), -1)

    def _known_latents(self, examples: Tensor, count: int, batch_size: int) -> Tensor:
        if self.projection.anchors is not None and len(self.projection.anchors) >= 256:
            return _some(self.projection.anchors.flatten(1), count).to(examples)
        shape = self.projection.decoder(examples.new_zeros(1, *self.projection.latent_shape)).shape[1:]
        blocks = _some(examples, count // 2).split(batch_size)
        found = torch.cat([self.projection.solve(block.view(-1, *shape)).latents.flatten(1) for block in blocks])
        found = found.nan_to_num(0.0)
        # A few examples may all be of one class, so latents of their size are drawn as well.
        size = found.square().mean().sqrt().item() or 1.0
        drawn = torch.randn(count // 2, found.shape[1]) * size * 2 ** (3 * torch.rand(count // 2, 1) - 1)
        return torch.cat([found, drawn.to(found)])


def _some(rows: Tensor, count: int) -> Tensor:
    return rows[torch.randperm(len(rows))[:count].to(rows.device)]
