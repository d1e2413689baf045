"""Independent runs, in parallel, whose results do not depend on the number of workers."""

import itertools
import math
import time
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

# joblib pickles the task, with all its data, for every chunk of runs. More chunks balance the load and move the
# progress bar, so each worker gets up to this many, as long as sending them adds no more than this share to the time.
_MAX_CHUNKS_PER_WORKER = 20
_MAX_OVERHEAD = 0.1


def map_runs(task: Task[T], runs: int, rng: Seed, n_jobs: int, description: str, progress: bool) -> list[T]:
    """Return `task(index, generator)` for each run, in order. Each run has random streams of its own."""
    runs = whole_number("runs", runs, 1)
    entropy = np.random.default_rng(rng).integers(2**63, size=2).tolist()
    workers = joblib.effective_n_jobs(n_jobs)
    with progress_bar(description, runs, progress) as advance:
        if workers == 1:
            return _run_chunk(task, range(runs), entropy, advance)
        results: list[T] = []
        with joblib.Parallel(n_jobs, return_as="generator", batch_size=1) as parallel:

            def run_chunks(indices: range, count: int) -> float:
                """Returns the seconds that the slowest chunk took inside its worker."""
                slowest = 0.0
                jobs = (joblib.delayed(_timed_chunk)(task, chunk, entropy) for chunk in _split(indices, count))
                for values, seconds in parallel(jobs):
                    results.extend(values)
                    advance(len(values))
                    slowest = max(slowest, seconds)
                return slowest

            # The first chunk of each worker shows what sending one costs, beside running it.
            first = min(runs, workers * math.ceil(runs / (_MAX_CHUNKS_PER_WORKER * workers)))
            start = time.perf_counter()
            working = run_chunks(range(first), workers)
            overhead = max(time.perf_counter() - start - working, 1e-6)
            affordable = int(_MAX_OVERHEAD * working * (runs - first) / first / overhead)
            run_chunks(range(first, runs), workers * min(max(affordable, 1), _MAX_CHUNKS_PER_WORKER - 1))
        return results


def start_stream(seed: int | np.random.SeedSequence) -> np.random.Generator:
    """A generator for `seed`, from which the global generators of NumPy, Python and torch have been seeded."""
    generator = np.random.default_rng(seed)
    seed_global_generators(*generator.integers(2**32, size=3).tolist())
    return generator


def _split(indices: range, count: int) -> list[range]:
    """At most `count` consecutive parts, of nearly one size and none of them empty."""
    ends = sorted({len(indices) * part // count for part in range(count + 1)})
    return [indices[start:stop] for start, stop in itertools.pairwise(ends)]


def _timed_chunk(task: Task[T], indices: range, entropy: list[int]) -> tuple[list[T], float]:
    start = time.perf_counter()
    return _run_chunk(task, indices, entropy), time.perf_counter() - start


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
