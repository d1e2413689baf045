"""The global random generators of NumPy, Python and torch, from which other people's code draws."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Generator


def torch_generators() -> list["Generator"]:
    """The global generators that torch has so far: none until it is imported, and no GPU's until CUDA has started."""
    torch = sys.modules.get("torch")
    return [] if torch is None else [torch.default_generator, *torch.cuda.default_generators]


def seed_global_generators(numpy_seed: int, python_seed: int, torch_seed: int) -> None:
    """Each seed is below 2³². NumPy and torch make the same bits from the same seed."""
    np.random.seed(numpy_seed)
    random.seed(python_seed)
    for generator in torch_generators():
        generator.manual_seed(torch_seed)


@contextmanager
def fork_global_generators() -> Iterator[None]:
    """Put the generators back as they were when the block ends."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    torch_states = [(generator, generator.get_state()) for generator in torch_generators()]
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        for generator, state in torch_states:
            generator.set_state(state)
