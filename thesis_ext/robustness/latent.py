"""A search in latent space, for a misclassified point of the manifold that some allowed input projects to.

The projection jumps between distant parts of the manifold, and no gradient sees a jump coming. So the search keeps a
misclassified point f(t) of its own, starting from the nearest one known, and alternates two moves. Adam on t brings
f(t) nearer to the input while it stays misclassified. Then it asks the real layer for the input's projection r, and
moves the input along f(t) − r, the direction in which f(t) gains on r fastest. Only the real layer's answers count.
"""

import math

import torch
from torch import Tensor, nn

from thesis_ext.projection import ManifoldProjection
from thesis_ext.projection.eval_view import EvalView
from thesis_ext.projection.options import flat_bounds
from thesis_ext.projection.problem import Batch
from thesis_ext.robustness.ball import unit_rows
from thesis_ext.robustness.defence import Attempt, Defence, margins

_POOL_POINTS, _POOL_CELLS = 4096, 2**25
_LATENT_STEPS = 10  # Steps of t for each move of the input.
_MOMENTUM = 0.9  # Of the direction in which the input moves.
_RATE = 0.03  # Adam's rate for t, in standard deviations of the known latents.
_CONFIDENCE = 0.1  # How far past the decision boundary f(t) is held, as a share of the margins at the start.


def find_projection(defence: Defence, rows: Tensor) -> ManifoldProjection | None:
    """The projection that the defence's layer consists of, apart from reshaping; None if it is anything else."""
    modules = defence.layer.modules() if isinstance(defence.layer, nn.Module) else ()
    for module in modules:
        if isinstance(module, ManifoldProjection) and module.operator is None:
            shape = _point_shape(module, rows)
            if math.prod(shape) == rows.shape[1] == math.prod(defence.output_shape):
                alone = module(rows.reshape(-1, *shape)).reshape(rows.shape)
                if torch.allclose(alone, defence.purify(rows), equal_nan=True):
                    return module
    return None


class LatentSearch:
    """Knows a pool of points on the manifold and their classes, from the layer's anchors or else from `examples`."""

    def __init__(self, defence: Defence, projection: ManifoldProjection, examples: Tensor, batch_size: int) -> None:
        self.defence, self.projection, self.problem = defence, projection, projection.problem().map(EvalView())
        self.point_shape = _point_shape(projection, examples)
        self.prior = examples.new_tensor([projection.settings().prior or 0.0])
        limits = flat_bounds(projection.bounds or (None, None), projection.latent_shape)
        self.low, self.high = (examples.new_tensor(limit) for limit in limits)
        count = max(256, min(_POOL_POINTS, _POOL_CELLS // examples.shape[1]))
        latents = self._known_latents(examples, count, batch_size).clamp(self.low, self.high)
        points = torch.cat([self.decode(block) for block in latents.split(batch_size)])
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
                self._search_from(attempt, rows, nearest[rows], steps)
            distances.masked_fill_(self.classes == self.classes[nearest, None], math.inf)

    def _search_from(self, attempt: Attempt, rows: Tensor, starts: Tensor, steps: int) -> None:
        ball, labels = attempt.ball[rows], attempt.labels[rows]
        projected = self.defence.purify(ball.centres)
        adversarial = _AdversarialLatents(self, starts, labels, projected)
        offsets, momentum = torch.zeros_like(ball.centres), torch.zeros_like(ball.centres)
        live = torch.arange(len(rows), device=rows.device)
        for step in range(steps):
            balls = ball[live]
            points = adversarial.descend(live, balls.at(offsets[live]), 2 * _RATE * (1 - step / steps))
            # The projection jumps between local minima, and momentum finds an input at which f(t) beats them all.
            momentum[live] = _MOMENTUM * momentum[live] + unit_rows(points - projected[live])
            offsets[live] = offsets[live].lerp(balls.farthest(momentum[live]), min(1, 2 / (step + 2) ** 0.8))
            inputs = balls.at(offsets[live])
            projected[live] = self.defence.purify(inputs)
            attempt.record(rows[live], inputs, self.defence.classify(projected[live]))
            live = live[~attempt.fooled[rows[live]]]
            if not len(live):
                return

    def decode(self, latents: Tensor) -> Tensor:
        return self.problem.decode(latents).reshape(len(latents), -1)

    def objective(self, latents: Tensor, points: Tensor, inputs: Tensor) -> Tensor:
        """What the projection minimises."""
        batch = Batch(inputs, complete=True, prior=self.prior)
        return self.problem.misfit(points.view(-1, *self.point_shape), batch) + batch.penalty(latents)

    def _known_latents(self, examples: Tensor, count: int, batch_size: int) -> Tensor:
        if self.projection.anchors is not None and len(self.projection.anchors) >= 256:
            return _subsample(self.projection.anchors.flatten(1), count).to(examples)
        blocks = _subsample(examples, count // 2).split(batch_size)
        found = torch.cat(
            [self.projection.solve(block.view(-1, *self.point_shape)).latents.flatten(1) for block in blocks]
        )
        found = found.nan_to_num(0.0)
        # A few examples may all be of one class, so latents of their size are drawn as well.
        size = found.square().mean().sqrt().item() or 1.0
        drawn = torch.randn(count // 2, found.shape[1]) * size * 2 ** (3 * torch.rand(count // 2, 1) - 1)
        return torch.cat([found, drawn.to(found)])


class _AdversarialLatents:
    """The misclassified point f(t) of each row, held past the decision boundary by an adaptive hinge penalty."""

    def __init__(self, search: LatentSearch, starts: Tensor, labels: Tensor, projected: Tensor) -> None:
        self.search, self.labels = search, labels
        self.origins, self.targets, points = search.latents[starts], search.classes[starts], search.points[starts]
        gaps = margins(search.defence.classify(projected) - search.defence.classify(points), labels, self.targets)
        self.gaps = gaps.clamp(min=torch.finfo(gaps.dtype).eps)
        self.penalties = (points - projected).square().sum(1) / self.gaps
        self.shifts = torch.zeros_like(self.origins).requires_grad_()
        self.optimiser = torch.optim.Adam([self.shifts], betas=(0.8, 0.99), eps=1e-30)

    def descend(self, rows: Tensor, inputs: Tensor, rate: float) -> Tensor:
        """Move the points of `rows` towards `inputs`, and return them."""
        search = self.search
        self.optimiser.param_groups[0]["lr"] = rate
        for _ in range(_LATENT_STEPS):
            with torch.enable_grad():
                latents = (self.origins[rows] + search.scale * self.shifts[rows]).clamp(search.low, search.high)
                points = search.decode(latents)
                margin = margins(search.defence.classify(points), self.labels[rows], self.targets[rows])
                shortfall = (margin + _CONFIDENCE * self.gaps[rows]).relu()
                objective = search.objective(latents, points, inputs)
                (gradient,) = torch.autograd.grad((objective + self.penalties[rows] * shortfall).sum(), self.shifts)
            self.shifts.grad = gradient.nan_to_num(0.0, 0.0, 0.0)
            self.optimiser.step()
            self.penalties[rows] = (self.penalties[rows] * torch.where(shortfall > 0, 1.1, 1 / 1.1)).clamp(max=1e15)
        return points.detach()


def _point_shape(projection: ManifoldProjection, like: Tensor) -> torch.Size:
    return EvalView()(projection.decoder)(like.new_zeros(1, *projection.latent_shape)).shape[1:]


def _subsample(rows: Tensor, count: int) -> Tensor:
    return rows[torch.randperm(len(rows))[:count].to(rows.device)]
