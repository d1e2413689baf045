"""The noise behind `CausalIB.predict`, a function of seed, absolute step and path alone."""

import operator
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from thesis_ext._ops import cuda
from thesis_ext.bottleneck.modes import is_traced

_BLOCK_STEPS, _CACHED_BLOCKS = 64, 16

# A CUDA graph reads its blocks at every replay, however long ago the cache dropped them.
_captured_blocks: set[Tensor] = set()


def path_noise(seed: int, start: int, steps: int, samples: int, latent_size: int, like: Tensor) -> Tensor:
    """Standard normal noise, (steps, paths, latent), from absolute step `start`; one path of zeros if `samples` is 0.

    The result may be a view of a cached block, and must not be written to.
    """
    if samples == 0:
        return like.new_zeros(steps, 1, latent_size)
    first, offset = divmod(start, _BLOCK_STEPS)
    last = (start + steps - 1) // _BLOCK_STEPS
    device = like.device
    block = _block.__wrapped__ if is_traced() else _block  # A tracer's tensors may hold no numbers.
    blocks = [block(seed, index, samples, latent_size, device, like.dtype) for index in range(first, last + 1)]
    if cuda.is_capturing(device):
        _captured_blocks.update(blocks)
    elif like.is_cuda and not is_traced():
        for cached in blocks:  # Once the cache drops it, its memory must not be reused while this stream reads it.
            cached.record_stream(torch.cuda.current_stream(device))
    return (blocks[0] if first == last else torch.cat(blocks))[offset : offset + steps]


@lru_cache(maxsize=_CACHED_BLOCKS)
def _block(seed: int, index: int, samples: int, latent_size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    if cuda.is_capturing(device):
        raise RuntimeError(
            "a CUDA graph cannot capture the drawing of predict's noise; first make one ordinary call with the same "
            f"state, steps, samples and seed, and capture at most {_BLOCK_STEPS * (_CACHED_BLOCKS - 1)} steps"
        )
    # NumPy promises never to change RandomState's stream, so a saved model keeps its forecasts.
    generator = np.random.RandomState(np.random.PCG64([index, operator.index(seed) % 2**64]))
    draws = generator.standard_normal(((samples + 1) // 2, _BLOCK_STEPS, latent_size))
    # Paths come in antithetic pairs, which cancels the part of the mean's error that is linear in the noise.
    paths = np.stack([draws, -draws], axis=1).reshape(-1, _BLOCK_STEPS, latent_size)[:samples]
    return torch.from_numpy(paths.swapaxes(0, 1).copy()).to(device, dtype)
