"""The two ways of running a solver on a decoder: in the fused kernels, or through autograd.

Both take flat latents (rows, dim) and flat targets (rows, outputs), with NaN where a cell is not observed.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from thesis_ext._ops import cuda
from thesis_ext._ops import mlp as mlp_ops
from thesis_ext._ops import solve as solve_ops
from thesis_ext._ops.mlp import Mlp
from thesis_ext._ops.solve import RUNNING, Method, Solution

_CHUNK_BYTES = 32 * 2**20
_GPU_MEMORY = 32  # A GPU's allowance of working memory, in multiples of the CPU's.
_GPU_CHUNK_FLOPS = 8e12  # A fraction of a second: on a GPU, Ctrl-C is noticed only between chunks.
_GPU_FULL = 4800  # Jobs enough to fill a large GPU.


class Engine(Protocol):
    def decode(self, latents: Tensor) -> Tensor:
        """The points f(latents)."""

    def measure(self, latents: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The points f(latents), and their squared distances from the targets."""

    def solve(self, method: Method, targets: Tensor, starts: Tensor) -> Solution:
        """Run the solver from starts of shape (rows, starts per row, dim)."""

    def approximate(self) -> "Engine | None":
        """An engine whose `solve` is faster and accurate to about three digits, if there is one."""

    def chunk_jobs(self, method: Method) -> int:
        """How many starts to give `solve` at a time."""


class FusedEngine:
    def __init__(self, mlp: Mlp, quantized: Tensor | None = None) -> None:
        self.mlp = mlp
        self.quantized = quantized

    def decode(self, latents: Tensor) -> Tensor:
        return mlp_ops.decode(*self.mlp, latents, None)[0]

    def measure(self, latents: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return mlp_ops.decode(*self.mlp, latents, targets)

    def solve(self, method: Method, targets: Tensor, starts: Tensor) -> Solution:
        return Solution(*solve_ops.solve(*self.mlp, *method, self.quantized, targets, starts))

    def approximate(self) -> Engine | None:
        quantized = mlp_ops.quantize_mlp(self.mlp)
        return None if quantized is None else FusedEngine(self.mlp, quantized)

    def chunk_jobs(self, method: Method) -> int:
        row_bytes = 16 * (self.mlp.sizes[0] + self.mlp.sizes[-1] + 4)
        if not cuda.is_gpu(self.mlp.packed.device):
            # Fewer than a dozen rows a thread would spend their time waiting for the weights.
            return max(12 * torch.get_num_threads(), _CHUNK_BYTES // row_bytes)
        evaluations = method.max_evaluations if method.name == "adam" else min(method.max_evaluations, 30)
        by_time = int(_GPU_CHUNK_FLOPS / (evaluations * (2 * self.mlp.packed.numel() + 10_000)))
        return max(_GPU_FULL, min(by_time, _CHUNK_BYTES * _GPU_MEMORY // row_bytes))


class FlatDecoder:
    """A module as a function from (rows, dim) to (rows, outputs)."""

    def __init__(self, module: nn.Module, latent_shape: Sequence[int]) -> None:
        self.module = module
        self.latent_shape = latent_shape

    def shaped(self, latents: Tensor) -> Tensor:
        # The copy lets a decoder change its input in place.
        return self.module(latents.reshape(-1, *self.latent_shape).clone())

    def __call__(self, latents: Tensor) -> Tensor:
        try:
            return self.shaped(latents).reshape(len(latents), -1)
        except (RuntimeError, IndexError):
            if len(latents) != 1:
                raise
        # The solver's last job runs alone, and a decoder that squeezes its input loses a batch of one.
        return self(latents.expand(2, -1))[:1]

    def rows_per_pass(self, latent: Tensor) -> int:
        """How many rows' autograd graphs fit the working memory, judging by what one more copy of `latent` adds."""
        per_row = self._graph_bytes(latent.repeat(3, 1)) - self._graph_bytes(latent.repeat(2, 1))
        return max(1, _CHUNK_BYTES * (1 if latent.is_cpu else _GPU_MEMORY) // max(1, per_row))

    def _graph_bytes(self, latents: Tensor) -> int:
        sizes = []

        def count(tensor: Tensor) -> Tensor:
            sizes.append(tensor.numel() * tensor.element_size())
            return tensor.detach()

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            points = self(latents.detach().requires_grad_())
        if not points.requires_grad:
            raise ValueError("expected the decoder's output to be differentiable in its input, but it has no gradient")
        return sum(sizes) + 3 * points.nbytes


def residuals(points: Tensor, targets: Tensor) -> Tensor:
    """points − targets, and zero (with a zero gradient) where a target is not observed."""
    return (points - targets).masked_fill(targets.isnan(), 0)


def _steps_between_looks(method: Method) -> int:
    """Looking at which jobs still run makes the host wait for a GPU. Meanwhile, stopped jobs ignore further steps."""
    if method.name != "adam":
        return min(4, method.max_evaluations)
    # All of Adam's jobs stop together, so the passes are as few as divide its evaluations into runs of at most 256.
    return -(-method.max_evaluations // -(-method.max_evaluations // 256))


class AutogradEngine:
    def __init__(self, decoder: Callable[[Tensor], Tensor], dim: int, outputs: int, rows_per_pass: int) -> None:
        self.decoder, self.dim, self.outputs, self.rows_per_pass = decoder, dim, outputs, rows_per_pass

    def weighted(self, weights: Tensor) -> "AutogradEngine":
        return AutogradEngine(lambda t: self.decoder(t) * weights, self.dim, self.outputs, self.rows_per_pass)

    def decode(self, latents: Tensor) -> Tensor:
        return torch.cat([self.decoder(part) for part in latents.split(self.rows_per_pass)])

    def measure(self, latents: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        points = self.decode(latents)
        return points, residuals(points, targets).square().sum(1)

    def solve(self, method: Method, targets: Tensor, starts: Tensor) -> Solution:
        rows, count, dim = starts.shape
        # The solver steps where the decoder runs if it can, and otherwise on the CPU.
        on_gpu = cuda.usable(starts.device)
        place = starts.device if on_gpu else torch.device("cpu")
        method = method.to(place)
        _, *results = Solution.empty(starts.flatten(0, 1).to(place))
        statuses = results[-1].fill_(RUNNING)
        states = method.table.new_empty(rows * count, method.state_size(dim))
        states[:, :dim] = starts.flatten(0, 1)
        jobs = torch.arange(rows * count, device=place)
        sizes = targets.square().nansum(1).repeat_interleave(count).to(place) / 2
        solve_ops.step(*method, dim, jobs, sizes, None, states, *results)
        # A job that stops gives its place in the next pass to one that has not begun.
        while len(jobs := (statuses == RUNNING).nonzero()[: self.rows_per_pass, 0].contiguous()):
            chosen = targets if count == 1 and len(jobs) == rows else targets[jobs.to(targets.device) // count]
            for _ in range(_steps_between_looks(method) if on_gpu else 1):
                values, gradients = self._evaluate(states[jobs, :dim].to(starts.device), chosen)
                solve_ops.step(*method, dim, jobs, values.to(place), gradients.to(place).contiguous(), states, *results)
        flat = (states[:, :dim], *results)
        return Solution(*(tensor.unflatten(0, (rows, count)).to(starts.device) for tensor in flat))

    def approximate(self) -> None:
        return None

    def _evaluate(self, latents: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            points = self.decoder(latents.requires_grad_())
        residual = residuals(points, targets)
        (gradients,) = torch.autograd.grad(points, latents, residual, materialize_grads=True)
        return torch.linalg.vecdot(residual, residual) / 2, gradients

    def chunk_jobs(self, method: Method) -> int:
        return max(self.rows_per_pass, _CHUNK_BYTES // (8 * (2 * self.outputs + method.state_size(self.dim))))
