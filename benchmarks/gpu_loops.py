"""Adam in PyTorch at its fastest on a GPU: the fused optimiser, no read by the host, and replayed as a CUDA graph."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from unittest import mock

import pytest
import torch
from torch import Tensor, nn

import thesis_ext as tx
from benchmarks.best_loop import STEPS, Loop, tune
from benchmarks.gpu import OURS, tf32
from benchmarks.peers import TUNED, Adam
from tests.projection.decoders import normal

PRECISIONS = ("float32", "TF32", "bf16")
peers = pytest.mark.parametrize(
    ("loop", "precision"), [(loop, precision) for loop in ("usual", "best") for precision in PRECISIONS]
)
_MOST_ROWS_TO_TUNE, _MOST_ROWS_TO_CHECK = 1000, 10_000


def adam(distances, init, steps, rate):
    """The last latents of Adam on the sum of `distances(latents)`."""
    latents = init.clone().requires_grad_()
    optimizer = torch.optim.Adam([latents], lr=rate, fused=True, capturable=init.is_cuda)
    for _ in range(steps):
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(distances(latents).sum(), latents)
        latents.grad = gradient.contiguous()  # The fused optimiser misreads a slice, such as `cat` passes back.
        optimizer.step()
    return latents.detach()


def distances_to(x, decoder, *context):
    """The decoder and x may be in bf16. The latents and the sums stay in float32."""
    return lambda latents: (decoder(latents.to(x.dtype), *context) - x).norm(dim=1, dtype=latents.dtype)


@dataclass
class Case:
    """Points to project, and the two loops that do it in PyTorch. Each loop gives every row's distance."""

    title: str
    layer: tx.ManifoldProjection
    x: Tensor
    context: tuple[Tensor, ...] = ()

    def solve(self):
        return self.layer.solve(self.x, context=self.context)

    def usual_loop(self, decoder: nn.Module, x: Tensor) -> Callable[[], Tensor]:
        """From several random starts, at a constant rate."""
        setting = self.usual_setting
        init = normal(setting.restarts * len(x), *self.layer.latent_shape).to(x.device)

        def run():
            targets, *context = (t[: len(x)].repeat_interleave(setting.restarts, dim=0) for t in (x, *self.context))
            distances = distances_to(targets, decoder, *context)
            return setting.best(distances(adam(distances, init, setting.steps, setting.rate)))

        return run

    def best_loop(self, decoder: nn.Module, x: Tensor) -> Callable[[], Tensor]:
        loop, start, distances = self.best_setting, self._starter(decoder, x), distances_to(x, decoder, *self.context)

        def run():
            # The loop's own optimiser would refuse to be captured.
            with mock.patch.object(torch.optim, "Adam", partial(torch.optim.Adam, capturable=x.is_cuda)):
                return loop.run(lambda latents: distances(latents).square(), start()).sqrt()

        return run

    @cached_property
    def usual_distances(self) -> Tensor:
        """Of the first rows, in float32."""
        return self.usual_loop(self.layer.decoder, self.x[:_MOST_ROWS_TO_CHECK])()

    @property
    def usual_setting(self) -> Adam:
        return TUNED if self.x.is_cuda else TUNED._replace(steps=3)

    @cached_property
    def best_setting(self) -> Loop:
        """Tuned in float32 to our objective, on the first rows."""
        x, *context = (tensor[:_MOST_ROWS_TO_TUNE] for tensor in (self.x, *self.context))
        distances = distances_to(x, self.layer.decoder, *context)
        goal, start = self.layer.solve(x, context=context).objective.mean().item(), self._starter(self.layer.decoder, x)
        with mock.patch("benchmarks.best_loop.STEPS", STEPS if x.is_cuda else STEPS[:1]):
            return tune(lambda latents: distances(latents).square(), start(), goal)[0]

    def _starter(self, decoder: nn.Module, x: Tensor) -> Callable[[], Tensor]:
        """The loop is lent the layer's anchors, decoded beforehand. Without any, it starts at zero."""
        if (anchors := self.layer.anchors) is None:
            return lambda: torch.zeros(len(x), *self.layer.latent_shape, device=x.device)
        points = decoder(anchors.to(x.dtype))
        centre = points.mean(0)  # Which leaves more digits for the differences in bf16.
        points = points - centre
        halves = points.square().sum(1) / 2
        return lambda: anchors[torch.addmm(halves, x - centre, points.T, alpha=-1).argmin(1)]

    def time_peer(self, bench, loop, precision, target=None):
        decoder, x = self.layer.decoder, self.x
        if precision == "bf16":  # Cast once. Autocast would cast frozen weights at every step.
            decoder, x = copy.deepcopy(decoder).bfloat16(), x.bfloat16()
        function = (self.usual_loop if loop == "usual" else self.best_loop)(decoder, x)
        with tf32(precision == "TF32"):  # A graph keeps the kernels that it captured.
            distances, timed = bench.prepare(function, graph=True)
        quality = f"distance {distances.mean():.4f}, {self.usual_setting if loop == 'usual' else self.best_setting}"
        bench.time(timed, self.title, f"{loop} loop, {precision} graph", quality, OURS, target)
        assert distances.isfinite().all()


def describe(result):
    counts = result.evaluations
    return f"distance {result.distance.mean():.4f}, {counts.float().mean():.1f} evaluations, at most {counts.max()}"
