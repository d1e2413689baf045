"""Timing on a GPU. With `--backends=shim` the benchmarks run on the CPU at toy sizes, which only rehearses the code."""

import gc
import time
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pytest
import torch

from tests.cuda.graphs import capture

OURS = "thesis-ext"
_SECONDS, _MOST_ROUNDS = 0.3, 30  # For each contender.


@pytest.fixture(params=["gpu", "shim"])
def backend(request):
    if request.param == "shim" and not request.config.getoption("backends"):
        pytest.skip("only a rehearsal")
    return request.param


@pytest.fixture
def bench(benchmark, device, record_property):
    with torch.no_grad():
        yield Bench(benchmark, device, record_property)
    if device.type == "cuda":  # Each graph has a pool of memory of its own.
        gc.collect()
        torch.cuda.empty_cache()


@contextmanager
def tf32(allowed):
    """For both cuBLAS and cuDNN."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


@dataclass(frozen=True)
class Bench:
    benchmark: Any
    device: torch.device
    record: Any

    @property
    def toy(self):
        return self.device.type == "cpu"

    def rows(self, batch):
        return 3 if self.toy else batch

    def prepare(self, function, graph=False):
        """The function's answer, and what to time: the function itself, or the replay of its graph."""
        answer = function()
        if not graph:
            return answer, function
        answer, replay = capture(function, self.device, [])
        replay()
        return answer, replay

    def time(self, function, case, contender, quality, against=None, target=None):
        """A peer is compared with our contender `against` on the same case, which should be `target` times faster."""

        def finished():
            function()
            self._wait()

        self._wait()
        start = time.perf_counter()
        finished()
        seconds = time.perf_counter() - start
        rounds = 1 if self.toy or seconds > 1 else max(3, min(_MOST_ROUNDS, int(_SECONDS / seconds)))
        self.benchmark.group = f"GPU: {case}"
        self.benchmark.extra_info.update(contender=contender, quality=quality, scale=1.0, peak_mb=None)
        self.benchmark.pedantic(finished, rounds=rounds)
        timing = {"case": case, "contender": contender, "milliseconds": 1000 * self.benchmark.stats["median"]}
        self.record("timing", timing | {"quality": quality, "against": against, "target": target})

    def _wait(self):
        if not self.toy:
            torch.cuda.synchronize()
