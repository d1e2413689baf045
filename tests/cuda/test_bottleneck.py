"""What is particular to the bottleneck's CUDA kernels. Their parity tests are in tests/bottleneck."""

import pytest
import torch

from tests.bottleneck.helpers import assert_agree, assert_matches_reference, is_fused, make_problem
from tests.cuda.graphs import capture
from tests.cuda.shim import HOPPER_SHARED_BYTES, TURING_SHARED_BYTES


@pytest.fixture(params=["shim", "gpu"])
def backend(request):
    return request.param


@pytest.mark.parametrize("shared_bytes", [TURING_SHARED_BYTES, 99 * 1024, HOPPER_SHARED_BYTES])
@pytest.mark.parametrize("multiprocessors", [1, 132])
def test_any_gpu(shim, multiprocessors, shared_bytes):
    shim.controls.multiprocessors, shim.controls.shared_bytes = multiprocessors, shared_bytes
    problem = make_problem(7, 19, 14, 1, 10, 50, 100, 0, ragged=True)
    assert is_fused(problem)
    assert_matches_reference(problem)


@pytest.mark.parametrize("sizes", [{"hidden": 129}, {"head": 5000}], ids=str)
def test_a_model_too_wide_for_a_block_takes_the_reference(device, sizes):
    problem = make_problem(device=device, **sizes)
    assert not is_fused(problem)
    assert_matches_reference(problem)


def test_the_widest_model_that_fits_runs(shim):
    shim.controls.shared_bytes = TURING_SHARED_BYTES
    problems = (make_problem(9, 3, head=head) for head in range(1000, 0, -8))
    assert_matches_reference(next(problem for problem in problems if is_fused(problem)))


def test_launches_use_the_tensors_device_and_the_current_stream(shim):
    shim.device_index, shim.current_stream = 1, 77
    problem = make_problem()
    for run, launches in (problem.results, 3), (problem.predict, 4):
        shim.controls.launches = 0
        run()
        assert (shim.controls.launches, shim.controls.device, shim.controls.stream) == (launches, 1, 77)
        assert shim.controls.current_device == 0


def test_a_side_stream(gpu):
    problem, stream = make_problem(device=gpu), torch.cuda.Stream()
    expected = problem.results()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        copy = problem.to(gpu)
        torch.cuda._sleep(10**7)
        copy.inputs["x"] = (copy.inputs["x"].detach() + 0).requires_grad_()
        results = copy.results()
    stream.synchronize()
    assert_agree(results, expected, 0)


@pytest.mark.parametrize("objective", [lambda out: out.loss, lambda out: out.nll - out.kl], ids=["loss", "terms"])
def test_a_captured_training_step_follows_new_data_and_weights(device, objective):
    problem, other = make_problem(ragged=True, device=device), make_problem(ragged=True, device=device, seed=1)
    tensors = {name: problem.inputs[name] for name in ("noise", "mask")} | problem.leaves()
    problem.results(objective)
    results, replay = capture(lambda: problem.results(objective), device, list(tensors.values()))
    for name, tensor in tensors.items():
        tensor.data.copy_((other.inputs | other.leaves())[name])
    replay()
    assert_agree(results, other.results(objective), 1e-6)
