"""Independent runs, in parallel, whose results do not depend on the number of workers."""

import math
from collections.abc import Callable
from typing import TypeVar

import joblib
import numpy as np
from threadpoolctl import threadpool_limits

from thesis_ext._checks import whole_number
from thesis_ext._progress import progress_bar

T = TypeVar("T")
Seed = int | np.random.Generator | None
Task = Callable[[int, np.random.Generator], T]

# Enough chunks to balance the load and move the bar; few enough that sending the data with each one costs little.
_CHUNKS_PER_WORKER = 20


def map_runs(task: Task[T], runs: int, rng: Seed, n_jobs: int, description: str, progress: bool) -> list[T]:
    """Return `task(index, generator)` for each run, in order. Each run has a random stream of its own."""
    runs = whole_number("runs", runs, 1)
    entropy = np.random.default_rng(rng).integers(2**63, size=2).tolist()
    workers = joblib.effective_n_jobs(n_jobs)
    with progress_bar(description, runs, progress) as advance:
        if workers == 1:
            return _run_chunk(task, range(runs), entropy, advance)
        size = math.ceil(runs / (_CHUNKS_PER_WORKER * workers))
        jobs = (joblib.delayed(_run_chunk)(task, range(runs)[at : at + size], entropy) for at in range(0, runs, size))
        results: list[T] = []
        for chunk in joblib.Parallel(n_jobs, return_as="generator")(jobs):
            results += chunk
            advance(len(chunk))
        return results


def _run_chunk(task: Task[T], indices: range, entropy: list[int], done: Callable[[], None] = lambda: None) -> list[T]:
    results = []
    # Sums round differently on different numbers of threads, and joblib gives its workers fewer than the parent has.
    with threadpool_limits(1):
        for index in indices:
            results.append(task(index, np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=[index]))))
            done()
    return results
