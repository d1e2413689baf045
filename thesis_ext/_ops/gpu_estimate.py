"""How long one evaluation takes on a GPU, fused and through autograd. These are estimates for an H100, not timings.

Every block reads all the weights for each tile, so the L2 cache's bandwidth limits wide layers. And a point stays on
one multiprocessor however many sites it has. A plan serves every batch size, so the choice cannot depend on the batch.
"""

from typing import NamedTuple

_MULTIPROCESSORS = 132
# What one multiprocessor does in a second, while all are busy.
_CACHE_BYTES = 42e9
_FLOAT_FLOPS, _HALF_FLOPS = 0.24e12, 3.5e12
_CELLS = 1.7e9  # Activations, forward and backward.
# What torch does in a second on the whole GPU, and the host's time for an evaluation and for each operation in it.
_TORCH_FLOPS, _TORCH_CELLS = 45e12, 70e9
_HOST_SECONDS, _HOST_SECONDS_PER_OPERATION = 300e-6, 30e-6


class Work(NamedTuple):
    """What one site of one point takes."""

    operations: int
    sites: int
    cells: int
    weights: int
    half_weights: int  # Those of them that the tensor cores multiply.
    tile_rows: int

    def fused_seconds(self, points: int) -> float:
        """A point stays on one multiprocessor, which reads all the weights twice for each tile of sites."""
        rows, float_weights = -(-points // _MULTIPROCESSORS) * self.sites, self.weights - self.half_weights
        reading = -(-rows // self.tile_rows) * (8 * float_weights + 4 * self.half_weights) / _CACHE_BYTES
        multiplying = 4 * rows * (float_weights / _FLOAT_FLOPS + self.half_weights / _HALF_FLOPS)
        return max(reading, multiplying) + rows * self.cells / _CELLS

    def autograd_seconds(self, points: int) -> float:
        on_device = points * self.sites * (4 * self.weights / _TORCH_FLOPS + self.cells / _TORCH_CELLS)
        return _HOST_SECONDS + self.operations * _HOST_SECONDS_PER_OPERATION + on_device


def why_slower(work: Work) -> str | None:
    """The kernels must win on a usual batch, and must not lose by far on one point with many sites."""
    for points, batch, most in ((1000, "1,000 points", 1), (1, "one point", 20)):
        fused, autograd = work.fused_seconds(points), work.autograd_seconds(points)
        if fused > most * autograd:
            return (
                f"it is large enough to be faster that way: an evaluation of {batch} is estimated at "
                f"{1e3 * autograd:.1f} ms, and {1e3 * fused:.1f} ms in the kernels"
            )
    return None
