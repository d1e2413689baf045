"""Training a `CausalIB` on windows drawn from one long sequence."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from thesis_ext._distributed import World
from thesis_ext.bottleneck import CausalIB

COLLAPSED_KL = 0.02  # Nats per step. A latent that carries less says next to nothing about the input.


@dataclass(frozen=True)
class Sequences:
    """A series' inputs, targets and side information, each (steps, columns); or windows, (batch, steps, columns)."""

    x: Tensor
    y: Tensor
    side: Tensor

    def windows(self, ends: Tensor, length: int) -> "Sequences":
        """The `length` steps up to and including each of `ends`."""
        steps = (ends[:, None] + torch.arange(1 - length, 1)).to(self.x.device)
        return Sequences(self.x[steps], self.y[steps], self.side[steps])

    def new_model(self, seed: int) -> CausalIB:
        """A network of the thesis's size for these columns. Torch's generator is left alone."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            return CausalIB(self.x.shape[-1], self.y.shape[-1], side_size=self.side.shape[-1]).to(self.x)


@dataclass(frozen=True)
class Recipe:
    """Batches of `batch` windows of `length` steps, whose first `warm_up` steps are not scored; and Adam's settings."""

    batch: int
    length: int
    rate: float
    warm_up: int = 0
    weight_decay: float = 0.0


class Trainer:
    """Adam on random windows that end at `ends`. Each process of `world` takes its shard of every batch."""

    def __init__(self, series: Sequences, ends: Tensor, recipe: Recipe, beta: float, seed: int, world: World) -> None:
        self.model = series.new_model(seed)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), recipe.rate, weight_decay=recipe.weight_decay, fused=True
        )
        self._series, self._ends, self._beta, self._world = series, ends, beta, world
        self._size, self._length = -(-recipe.batch // world.size) * world.size, recipe.length
        self._scored = torch.arange(recipe.length, device=series.x.device) >= recipe.warm_up
        self._generator = torch.Generator().manual_seed(seed)

    def step(self) -> None:
        """Take one step."""
        shard = self._world.shard
        ends = self._ends[torch.randint(len(self._ends), (self._size,), generator=self._generator)][shard]
        noise = torch.randn(self._size, self._length, self.model.latent_size, generator=self._generator)[shard]
        batch = self._series.windows(ends, self._length)
        mask = self._scored.expand(len(ends), -1)
        self.optimizer.zero_grad()
        self.model(batch.x, batch.y, self._beta, noise.to(batch.x), mask, batch.side).loss.backward()
        self._world.average_gradients(self.model.parameters())
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), float(self.model.target_size), foreach=True)
        self.optimizer.step()


@torch.no_grad()
def measure(model: CausalIB, windows: Sequences, warm_up: int = 0) -> tuple[float, float]:
    """The NLL and the KL in nats per step, past each window's first `warm_up` steps, always with the same noise."""
    batch, length, _ = windows.x.shape
    noise = torch.randn(batch, length, model.latent_size, generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(length, device=windows.x.device) >= warm_up).expand(batch, -1)
    terms = model(windows.x, windows.y, 0.0, noise.to(windows.x), mask, windows.side)
    return float(terms.nll), float(terms.kl)


@contextmanager
def gradients_on() -> Iterator[None]:
    """Allow training inside the caller's `no_grad` or `inference_mode`."""
    with torch.inference_mode(False), torch.enable_grad():
        yield
