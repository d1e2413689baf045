"""Independent runs, in parallel, whose results do not depend on the number of workers."""

import math
from collections.abc import Callable
from typing import TypeVar

import joblib
import numpy as np
from threadpoolctl import threadpool_limits

from thesis_ext._checks import whole_number
from thesis_ext._progress import progress_bar
from thesis_ext._seeding import fork_global_generators, seed_global_generators, torch_generators
from thesis_ext.bounds._torch import one_thread

T = TypeVar("T")
Seed = int | np.random.Generator | None
Task = Callable[[int, np.random.Generator], T]

# Enough chunks to balance the load and move the bar; few enough that sending the data with each one costs little.
_CHUNKS_PER_WORKER = 20


def map_runs(task: Task[T], runs: int, rng: Seed, n_jobs: int, description: str, progress: bool) -> list[T]:
    """Return `task(index, generator)` for each run, in order. Each run has random streams of its own."""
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


def start_stream(seed: int | np.random.SeedSequence) -> np.random.Generator:
    """A generator for `seed`, from which the global generators of NumPy, Python and torch have been seeded."""
    generator = np.random.default_rng(seed)
    seed_global_generators(*generator.integers(2**32, size=3).tolist())
    return generator


def _run_chunk(task: Task[T], indices: range, entropy: list[int], done: Callable[[], None] = lambda: None) -> list[T]:
    results: list[T] = []
    while len(results) < len(indices):
        seeded = len(torch_generators())
        # Sums round differently on different numbers of threads, and joblib gives its workers fewer than the parent.
        with one_thread(), threadpool_limits(1), fork_global_generators():
            for index in indices[len(results) :]:
                result = task(index, start_stream(np.random.SeedSequence(entropy, spawn_key=[index])))
                if len(torch_generators()) > seeded:
                    break  # The run imported torch or started CUDA, too late to be seeded, so it is repeated.
                results.append(result)
                done()
    return results
