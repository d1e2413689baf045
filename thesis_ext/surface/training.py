"""The thesis's Algorithm 2: training a decoder without an encoder, by alternating projections and gradient steps."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from thesis_ext._distributed import World
from thesis_ext.projection import ManifoldProjection, QuasiNewtonSolver, Solver
from thesis_ext.projection.anchors import MAX_ANCHORS
from thesis_ext.surface.descent import Batching, check_learning_rate, descend, reject_fit
from thesis_ext.surface.rows import Indexable, Rows
from thesis_ext.surface.start import FirstLatents, affine_layers, rescale_weights, untouched_layers

_EPOCHS = 15
_WARM_STEPS = QuasiNewtonSolver(tol=0.0, max_evaluations=3)
_FRESH_STEPS = QuasiNewtonSolver(max_evaluations=20)
_BATCHES_PER_PROJECTION = 6
_MOST_REANCHORED_DIMS = 3
_LONGEST_STEP = 0.2  # Of a latent in one visit, as a share of the latents' spread.
_JITTER = 0.2
# Shares of the whole run.
_LATENTS_HELD = 0.04  # Projecting onto an untrained surface would scatter the latents.
_PATH_HELD = 0.4  # A curve that starts along a winding path needs longer to take its shape.
_TRAINING_MODE = 0.7  # After this BatchNorm and Dropout act as in eval mode, which is how the layer will see them.


def fit_surface(
    decoder: nn.Module,
    data: Indexable,
    epochs: int | None = None,
    *,
    latent_shape: int | Sequence[int] | None = None,
    initialize: bool | None = None,
    solver: Solver | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    prior: float = 0.0,
    seed: int = 0,
    progress: bool = True,
    distributed: bool = False,
) -> ManifoldProjection:
    """Train `decoder` in place to minimise the mean distance from the data to its surface, and return its layer.

    Each step projects a batch, and moves the weights down the gradient of its mean distance, in which the latents are
    constants by Danskin's theorem. This is the thesis's Algorithm 2, with these changes by default:

    - Each row keeps its latent, and refines it by two solver steps per visit. With at most three latent dimensions,
      rows also restart from the nearest anchor in each epoch. A little noise on the latents smooths the surface.
    - Latents start at the data's principal components or, for a curve, along a short path through cluster centres.
    - BatchNorm and Dropout switch to eval mode for the last 30% of the steps.

    The layer's anchors are training rows' latents, which decode to close copies of those rows, so treat its state
    dict as you would the data. Frozen parameters, the mode flags and torch's global generator are left as they were.

    Args:
        decoder: Any float32 or float64 module from (batch, *latent_shape) to (batch, *output_shape), on any device.
        data: (rows, *output_shape): a tensor or an array, which may be memory-mapped. NaN cells are left out.
        epochs: Passes over the data, by default 15. Unless `batch_size` is given, an epoch repeats small data up to
            eight times.
        latent_shape: The shape of one latent. Inferred when the decoder begins with a Linear.
        initialize: True rescales every Linear and convolution to suit the data, and starts the latents from principal
            components. False trains on from the decoder's own weights and latents. None rescales only the layers that
            still have PyTorch's default initialisation, and keeps the decoder's latents unless they all have. Pass True
            for an untrained decoder that you initialised yourself.
        solver: Projects every batch afresh with this solver. The thesis used `AdamSolver.thesis()`, with
            `batch_size=1000` and `learning_rate=1e-3`.
        batch_size: Rows in a step, over all processes. By default from 32 to 250, following the number of rows.
        learning_rate: The peak of Adam's rate, which rises and then falls to zero. By default 0.005, or 0.001 for a
            decoder that keeps its latents. Layers that were rescaled to large weights get up to four times as much.
        prior: The weight of ‖t‖² in the projections, in training and in the layer.
        seed: The same seed, decoder and number of threads give the same weights.
        progress: Whether to draw a progress bar, in terminals and notebooks.
        distributed: Share the work among torch.distributed's processes. Each passes the same data, keeps the latents
            of its own rows only, and gets the same layer.

    Raises:
        ValueError: If the data do not match the decoder's output or hold an infinity, or if training diverges or
            ends farther from the data than their mean is. The decoder then has its old weights. If `epochs` is
            given, ending that far away is only a warning.
    """
    world = World.of(distributed)
    layer = ManifoldProjection(decoder, latent_shape, solver=solver, prior=prior, seed=seed)
    if any(parameter.is_inference() for parameter in decoder.parameters()):
        raise ValueError("expected a decoder that can be trained, got one made under torch.inference_mode")
    if not (initialize is None or isinstance(initialize, bool)):
        raise ValueError(f"expected initialize to be True, False or None, got {initialize!r}")
    check_learning_rate(learning_rate)
    with torch.inference_mode(False), torch.no_grad(), _isolated(decoder, seed + world.rank) as training_flags:
        rows = _checked_rows(data, layer, world)
        batching = Batching.make(world.gather(len(rows)), _EPOCHS if epochs is None else epochs, batch_size)
        trainer = DecoderTrainer(layer, rows, world, solver is None, initialize)
        distance = trainer.run(batching, learning_rate, training_flags, progress)
        if any(world.gather(distance**2 > 1.5 * trainer.components.variance > 0)):
            message = (
                "the surface is farther from the data than their mean is; check that the decoder's output can reach "
                "the data's range and that there are enough epochs, or pass initialize=True"
            )
            reject_fit(message, epochs, stacklevel=2)
        return ManifoldProjection(
            decoder, layer.latent_shape, solver=solver, anchors=trainer.anchors(), prior=prior, seed=seed
        )


class DecoderTrainer:
    """One process's rows and their latents. Use it under `torch.no_grad`, with the decoder in eval mode."""

    def __init__(
        self, layer: ManifoldProjection, rows: Rows, world: World, warm: bool, initialize: bool | None
    ) -> None:
        self.layer, self.decoder, self.rows, self.world = layer, layer.decoder, rows, world
        self.warm = warm
        # Noise on the latents, a fraction of the gap between neighbours, keeps the surface smooth between the rows.
        self.jitter = warm * _JITTER * (len(rows) * world.size) ** (-1 / math.prod(layer.latent_shape))
        self.parameters = [parameter for parameter in self.decoder.parameters() if parameter.requires_grad]
        world.broadcast([*self.decoder.parameters(), *self.decoder.buffers()])

        # Every process starts from the leader's sample, so that a latent means the same to all of them.
        sample = rows.sample(4096)
        first_latents = world.share(FirstLatents(sample, math.prod(layer.latent_shape)))
        self.components = first_latents.components
        layers = affine_layers(self.decoder)
        rescaled = untouched_layers(self.decoder) if initialize is None else layers if initialize else []
        self.trained = not (initialize or (rescaled and rescaled == layers))
        if self.trained:
            self.latents, self.latents_held = self._project_afresh(None), 0.0
        else:
            self.latents = torch.cat([first_latents(x) for x in rows]).view(-1, *layer.latent_shape)
            self.latents_held = warm * (_LATENTS_HELD if first_latents.path is None else _PATH_HELD)
        factors = rescale_weights(self.decoder, self._some_latents(256), self.components, rescaled) if rescaled else {}
        self.rate_factors = world.share([factors.get(parameter, 1.0) for parameter in self.parameters])
        world.broadcast(self.parameters)
        self.spread = self.latents.std(0).clamp(min=1e-6) if self.trained else torch.ones_like(self.latents[0])

    def run(
        self, batching: Batching, rate: float | None, training_flags: dict[nn.Module, bool], progress: bool
    ) -> float:
        """Train, and return the mean distance of the last batches."""
        rate = rate or (1e-3 if self.trained else 5e-3)
        pairs = zip(self.parameters, self.rate_factors, strict=True)
        groups = [{"params": [parameter], "lr": rate * factor} for parameter, factor in pairs]
        _set_modes(training_flags)
        return descend(groups, self._distances(batching), batching.steps, self.world, progress)

    def anchors(self) -> Tensor | None:
        """The latents of all processes, as many as the layer can use; None if training did not start from them."""
        if not self.warm:
            return None
        parts = self.world.gather(self._some_latents(MAX_ANCHORS // self.world.size).cpu())
        return torch.cat(parts).to(self.latents.device)

    def _some_latents(self, count: int) -> Tensor:
        return self.latents[torch.randperm(len(self.latents), device="cpu")[:count]]

    def _project_afresh(self, anchors: Tensor | None) -> Tensor:
        shape, prior = self.layer.latent_shape, self.layer.prior
        layer = ManifoldProjection(self.decoder, shape, solver=_FRESH_STEPS, anchors=anchors, prior=prior)
        return torch.cat([layer.solve(x).latents for x in self.rows]).nan_to_num(0.0)

    def _projected_batches(self, batching: Batching) -> Iterator[tuple[Tensor, Tensor]]:
        """Rows and their latents. Warm projections take a few batches at once, which share the layer's set-up."""
        together = min(_BATCHES_PER_PROJECTION, math.ceil(batching.batches / 3)) if self.warm else 1
        passes = batching.epochs * batching.passes
        for index in range(passes):
            if self.warm and index % batching.passes == 0:
                self._begin_epoch(index / passes)
            batches = torch.randperm(len(self.rows), device="cpu").tensor_split(batching.batches)
            for first in range(0, batching.batches, together):
                group = batches[first : first + together]
                positions, sizes = torch.cat(group), [len(batch) for batch in group]
                x = self.rows[positions]
                if (index + first / batching.batches) / passes >= self.latents_held:
                    self._project(x, positions)
                yield from zip(x.split(sizes), self.latents[positions].split(sizes), strict=True)

    def _begin_epoch(self, done: float) -> None:
        # In few dimensions a latent is trapped in its local minimum, even once another fold of the surface is closer.
        if self.components.dim <= _MOST_REANCHORED_DIMS and done > self.latents_held:
            self.latents = self._project_afresh(self._some_latents(1024))
        self.layer.solver = _WARM_STEPS
        self.layer.anchors = self._some_latents(256)  # They give the solver its preconditioner.

    def _project(self, x: Tensor, positions: Tensor) -> None:
        before = self.latents[positions]
        after = self.layer.solve(x, init=before if self.warm else None).latents
        after = after.where(after.isfinite(), before)
        self.latents[positions] = before + _clipped(after - before, self.spread) if self.warm else after

    def _distances(self, batching: Batching) -> Iterator[Tensor]:
        """Each batch's mean distance. By Danskin's theorem the latents count as constants in its gradient."""
        for step, (x, latents) in enumerate(self._projected_batches(batching)):
            if step == int(_TRAINING_MODE * batching.steps):
                self.decoder.eval()
                self.world.broadcast(self.decoder.buffers())
            latents = latents + self.jitter * self.spread * torch.randn_like(latents)
            with torch.enable_grad():
                distance = (self.decoder(latents) - x).masked_fill(x.isnan(), 0).flatten(1).norm(dim=1).mean()
            yield distance


def _clipped(step: Tensor, spread: Tensor) -> Tensor:
    """Early in training the surface is nearly flat along some directions, and steps along them would be huge."""
    length = (step / spread).flatten(1).square().mean(1).sqrt()
    return step * (_LONGEST_STEP / length).clamp(max=1).view(-1, *[1] * spread.dim())


def _set_modes(flags: dict[nn.Module, bool]) -> None:
    for module, training in flags.items():
        module.training = training


@contextmanager
def _isolated(decoder: nn.Module, seed: int) -> Iterator[dict[nn.Module, bool]]:
    """Seed the global generators, which Dropout draws from, and enter eval mode; an error puts the weights back.

    Yields the mode flags as they were.
    """
    flags = {module: module.training for module in decoder.modules()}
    saved = {tensor: tensor.to("cpu", copy=True) for tensor in (*decoder.parameters(), *decoder.buffers())}
    devices = {parameter.device for parameter in decoder.parameters() if parameter.is_cuda}
    with torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(seed)
        for device in devices:
            torch.cuda.default_generators[device.index].manual_seed(seed)
        decoder.eval()
        try:
            yield flags
        except Exception:
            for tensor, values in saved.items():
                tensor.copy_(values)
            raise
        finally:
            _set_modes(flags)


def _checked_rows(data: Indexable, layer: ManifoldProjection, world: World) -> Rows:
    weights = [parameter for parameter in layer.decoder.parameters() if parameter.requires_grad]
    if not weights:
        raise ValueError("expected a decoder with parameters to train, but it has none that require a gradient")
    if weights[0].dtype not in (torch.float32, torch.float64):
        raise TypeError(f"expected a decoder in float32 or float64, got {weights[0].dtype}")
    if hasattr(data, "to_numpy") or isinstance(data, Sequence):
        data = np.asarray(data, dtype=np.float64)
    if not hasattr(data, "__getitem__") or isinstance(data, torch.utils.data.Dataset):
        raise TypeError(f"expected data as one tensor or array, which may be memory-mapped, got {type(data).__name__}")
    if len(data) < 2 * world.size:
        raise ValueError(f"expected at least {2 * world.size} rows of data, got {len(data)}")
    points = layer.decoder(weights[0].new_zeros(2, *layer.latent_shape))
    numbers = torch.arange(len(data), device="cpu")
    return Rows(data, numbers, tuple(points.shape[1:]), weights[0].dtype, weights[0].device).usable(world)
