"""How the CUDA kernels are launched, as the shim sees it; and that the shim notices a kernel's faults."""

import bisect
import faulthandler
import itertools
import os
import resource

import pytest
import torch
from torch.testing import assert_close

from tests.cuda.problems import Problem, normal
from tests.cuda.shim import HOPPER_SHARED_BYTES, TURING_SHARED_BYTES
from thesis_ext._ops import decode as kernels
from thesis_ext._ops import gpu_solve
from thesis_ext._ops.decode import Prior
from thesis_ext._ops.gpu_solve import Anchors, PriorRule
from thesis_ext._ops.program import Activation, Dense, chain, obstacle, quantize

CPU = torch.device("cpu")
THESIS = (10, 300, 700, 784)


def solve(problem):
    """The states after a search, which is the last launch."""
    descent = problem.begin(problem.quasi_newton(4))
    descent.search(problem.packed, problem.observed())
    return descent.states[:, 2:3], descent.trials(torch.arange(descent.rows))


def decode(problem):
    return problem.measure(problem.starts)


def nearest(problem):
    return (kernels.nearest(problem.packed, problem.starts, 2),)


def solve_in_halves(problem):
    """The rows with gaps are solved again under a prior."""
    rule = PriorRule(problem.packed.outputs, torch.zeros(1, 6), torch.ones(6), normal(2, 6), 0.0, 0.1, 0.0, 10.0)
    arguments = problem.quasi_newton(4).method, problem.starts[:, None], problem.observed(), Prior()
    return gpu_solve.solve(quantize(problem.packed), *arguments, race=0, most_approximate=2, rule=rule)


def choose_starts(problem):
    """The first rows of one tile have gaps, and the last of the next."""
    inputs, outputs = problem.dim, problem.packed.outputs
    queries, rows = problem.starts.clone(), torch.arange(len(problem.starts))
    queries[(rows < 7) | (rows > 9), 0] = torch.nan
    weighted = Problem((2 * inputs, outputs), 1, CPU, last=Activation.IDENTITY).packed
    searches = (
        Anchors(problem.packed, normal(outputs, 50)),
        Anchors(weighted, normal(outputs, 50, seed=1), normal(inputs)),
    )
    return (gpu_solve.choose_starts(queries, None, None, 2, *searches, None),)


KERNELS = [solve, decode, nearest]


def is_right(kernel, problem, expected):
    return all(map(torch.equal, kernel(problem), expected))


def survives(shim, barrier, *check):
    """In a process of its own, since a kernel without a barrier may follow a pointer that is not yet written."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (5, 5))
        shim.controls.skipped_barrier = barrier
        os._exit(not all(is_right(*check) for _ in range(4)))  # Each time in another order of threads.
    finally:
        os._exit(1)


@pytest.mark.parametrize(("kernel", "barriers"), [(solve_in_halves, 11), (decode, 7), (choose_starts, 8)])
def test_removing_any_one_barrier_is_noticed(shim, kernel, barriers):
    shim.controls.multiprocessors, shim.controls.shared_bytes = 1, TURING_SHARED_BYTES
    problem = Problem((6, 40, 1100 if kernel is choose_starts else 200), 15, CPU, last=Activation.IDENTITY)
    expected = kernel(problem)
    assert shim.controls.barriers == barriers
    assert [barrier for barrier in range(-1, barriers) if survives(shim, barrier, kernel, problem, expected)] == [-1]


def test_a_divergent_barrier_fails_the_launch(shim):
    """Without the vote on whether any row needs a search, the threads that have no row leave."""
    problem = Problem((6, 40, 300), 1, CPU, last=Activation.IDENTITY)
    shim.controls.skipped_barrier = 1
    with pytest.raises(RuntimeError, match=r"CUDA error in nearest: divergent barrier.*nearest\.cu:\d+"):
        nearest(problem)


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_stream_and_the_device_are_the_tensors(shim, kernel):
    shim.device_index, shim.current_stream = 1, 0x5EED
    problem = Problem((3, 9, 4), 2, CPU, last=Activation.IDENTITY)
    assert (shim.controls.device, shim.controls.stream) == (1, 0x5EED)
    shim.current_stream, launches = 0xBEE, shim.controls.launches
    kernel(problem)
    assert (shim.controls.device, shim.controls.stream, shim.controls.current_device) == (1, 0xBEE, 0)
    assert shim.controls.launches == launches + (2 if kernel is solve else 1)


@pytest.mark.parametrize("kernel", KERNELS)
def test_every_device_gives_the_same_bits_within_its_shared_memory(shim, kernel):
    problem, answers, used = Problem(THESIS, 18, CPU, last=Activation.IDENTITY), [], []
    for shim.controls.multiprocessors, limit in [(1, HOPPER_SHARED_BYTES), (1, TURING_SHARED_BYTES), (5, 99 * 1024)]:
        shim.controls.shared_bytes = limit
        answers.append(kernel(problem))
        used.append(shim.controls.shared_used)
    assert used[0] > TURING_SHARED_BYTES >= used[1]
    for one, other in itertools.pairwise(answers):
        assert_close(one, other, atol=0, rtol=0)


@pytest.mark.parametrize("halves", [False, True])
def test_the_thesis_decoder_s_tile_has_16_rows_with_their_states(shim, halves):
    shim.controls.multiprocessors = 1
    problem = Problem(THESIS, 40, CPU)
    descent = problem.begin(problem.quasi_newton())
    descent.search(quantize(problem.packed) if halves else problem.packed, problem.observed(), until=0)
    assert shim.controls.shared_used > 16 * 4 * (problem.packed.record_size + descent.method.state_size)


@pytest.mark.parametrize(("rows", "least"), [(100, 100), (1000, 125), (100_000, 132)])
def test_any_batch_fills_the_card(shim, rows, least):
    shim.controls.multiprocessors = 132
    problem = Problem((2, 5, 3), rows, CPU)
    problem.begin(problem.adam([(0, 0.0)])).search(problem.packed, problem.observed())
    assert shim.controls.blocks >= least


def test_the_widest_mlp_that_is_said_to_fit_runs(shim):
    shim.controls.shared_bytes = TURING_SHARED_BYTES

    def is_too_wide(width):
        layers = [
            Dense(torch.empty(width, 2), torch.empty(width), Activation.TANH),
            Dense(torch.empty(3, width), torch.empty(3)),
        ]
        return bool(obstacle("search", chain(layers), at_any_speed=True))

    width = bisect.bisect(range(1, 2**15), 0, key=is_too_wide)
    problem = Problem((2, width, 3), 3, CPU)
    solve(problem)
    assert shim.controls.shared_used > TURING_SHARED_BYTES - 64
    latents, values, _, _ = problem.solve(problem.quasi_newton(4))
    assert_close(values, problem.values(latents).float(), atol=1e-6, rtol=1e-3)
    with pytest.raises(ValueError, match="bytes of shared memory, and the GPU has 65536"):
        solve(Problem((2, width + 1, 3), 3, CPU))
