"""A benchmark times one contender on one case, through the `measure` fixture. `report.py` lays them side by side."""

import ctypes
import functools
import re
import time
from contextlib import suppress
from pathlib import Path

import joblib
import pytest
import torch

from benchmarks.gpu import backend, bench  # noqa: F401
from tests.conftest import data_dir, threads  # noqa: F401

SECONDS_PER_CONTENDER = 0.4
SECONDS_OF_A_LONG_CALL = 1.5  # Shorter ones are timed three times or more.


@pytest.fixture(scope="session")
def mnist(data_dir):  # noqa: F811
    """The training and test images as rows in [0, 1], and then their labels."""
    from thesis_ext.io.mnist import load_mnist

    data = load_mnist(data_dir)
    images = [torch.tensor(images).flatten(1) / 255 for images in (data.train_images, data.test_images)]
    return *images, *(torch.tensor(labels).long() for labels in (data.train_labels, data.test_labels))


@pytest.fixture(scope="session")
def trained(mnist, pytestconfig):
    from benchmarks import decoders

    folder = pytestconfig.cache.mkdir("decoders")
    return functools.cache(lambda name: decoders.trained(name, mnist[0], mnist[2], folder))


@pytest.fixture(scope="session")
def remember(pytestconfig):
    """`remember(key, search)` is `search()`, kept until `key` or the code that defines and tunes the peers changes."""
    sources = [
        Path(__file__).with_name(f"{name}.py").read_text() for name in ("best_loop", "peers", "cases", "untuned")
    ]

    @joblib.Memory(pytestconfig.cache.mkdir("tuning"), verbose=0).cache(ignore=["search"])
    def recall(sources, key, search):
        return search()

    return functools.partial(recall, sources)


def _timed(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def _memory(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _reset_peak_memory():
    """Returns the resident megabytes from which the peak is counted, or None where Linux's counters are absent."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        return _memory("VmRSS")
    return None


@pytest.fixture
def measure(benchmark):
    """`measure(case, contender, function, check)` checks `function`'s answer, then times it and records its memory.

    `case` is "Section: what is computed". Our contenders' names start with "thesis-ext". `check(answer)` asserts
    what it must, and may return the answer's quality as a short text. `scale` multiplies the time, for a contender that
    is timed on a part of the job. With `once`, for long jobs, the one call that is timed is also the one checked.
    Returns the answer; `benchmark.extra_info` holds "peak_mb", unless `memory` is off.
    """

    def run(case, contender, function, check, scale=1.0, once=False, memory=True):
        benchmark.group, rounds = case, 1
        if not once:
            answer, seconds = _timed(function)
            quality = check(answer)
            if seconds < 2 * SECONDS_OF_A_LONG_CALL:  # The first call may have compiled or filled caches.
                seconds = _timed(function)[1]
            rounds = min(200, max(3 if seconds < SECONDS_OF_A_LONG_CALL else 1, int(SECONDS_PER_CONTENDER / seconds)))
        resident = _reset_peak_memory() if memory else None
        last = benchmark.pedantic(function, rounds=rounds)
        peak = resident and max(0.0, _memory("VmHWM") - resident)
        if once:
            answer, quality = last, check(last)
        benchmark.extra_info.update(contender=contender, quality=quality, scale=scale, peak_mb=peak)
        return answer

    return run
