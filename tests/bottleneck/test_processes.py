"""Threads, signals, forks and DistributedDataParallel."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributed

from tests.bottleneck.helpers import assert_agree, assert_matches_reference, make_problem
from thesis_ext import CausalIB


def test_any_number_of_threads(threads):
    problem, series = make_problem(23, 20, ragged=True), make_problem(7, 60, hidden=30)
    threads(1)
    alone = series.predict(samples=20).std
    for count in 2, 5:
        threads(count)
        assert_matches_reference(problem)
        assert_agree(problem.results(), problem.results(), 0)
        assert torch.equal(series.predict(samples=20).std, alone)


def test_python_threads_can_share_a_model():
    problem = make_problem(8, 50)
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: problem.results(), range(9))
    for other in others:
        assert_agree(other, first)


def test_a_million_equal_steps_give_the_gradient_of_one():
    one = make_problem(1, 1, 1, 1, 1, 1, 4, 0)
    many = one.to("cpu")
    many.inputs |= {name: one.inputs[name].detach().expand(10**6, 1, 1) for name in ("x", "y", "noise")}
    results, expected = many.results(), one.results()
    del results["encoder"], results["decoder"]
    assert_agree(results, {name: expected[name] for name in results}, 5e-4)


def test_a_signal_stops_a_long_call():
    model, x = CausalIB(1, 1, hidden_size=256), torch.zeros(4000, 500, 1)  # Minutes of work.
    noise = torch.zeros(4000, 500, 10)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    start = time.process_time()
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            model(x, x, noise=noise)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert time.process_time() - start < 20


def _train_as_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    problem = make_problem(8, 20)
    expected = problem.results()
    parallel = torch.nn.parallel.DistributedDataParallel(problem.model)
    half = {name: problem.inputs[name].detach().chunk(2)[rank] for name in ("x", "y", "noise", "side")}
    for _ in range(2):
        parallel.zero_grad()
        parallel(**half, beta=0.3).loss.backward()
    grads = {name: parameter.grad for name, parameter in problem.model.named_parameters()}
    assert_agree(grads, {name: expected[name] for name in grads})
    rebuilding = torch.nn.parallel.DistributedDataParallel(make_problem().model, find_unused_parameters=True)
    assert rebuilding(**half, state=rebuilding(**half).state).state.step == 40
    distributed.destroy_process_group()


def fork_two_ranks(store):
    torch.set_num_threads(2)
    with torch.no_grad():
        make_problem(8, 20)()
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=_train_as_rank, args=(rank, store), daemon=True) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(100)
    assert [rank.exitcode for rank in ranks] == [0, 0]
    assert not {"torch._dynamo", "pandas", "sklearn"} & sys.modules.keys()


def test_forked_ranks_average_their_gradients_with_no_compiler_on_the_path(tmp_path, pytestconfig):
    program = f"from tests.bottleneck.test_processes import *; fork_two_ranks({str(tmp_path / 'store')!r})"
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"PATH": ""},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
