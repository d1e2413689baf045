"""What is particular to the bottleneck's CUDA kernels. Their parity tests are in tests/bottleneck."""

import weakref

import pytest
import torch

from tests.bottleneck.helpers import assert_agree, assert_matches_reference, is_fused, make_problem
from tests.cuda.graphs import capture
from tests.cuda.shim import HOPPER_SHARED_BYTES, TURING_SHARED_BYTES
from thesis_ext._ops import cuda
from thesis_ext.bottleneck.noise import path_noise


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


def test_a_kernel_that_needs_more_registers_gets_half_the_blocks(shim, monkeypatch):
    problem, workspaces = make_problem(12), []
    monkeypatch.setattr(
        shim, "workspace", lambda size, device, make=shim.workspace: workspaces.append(size) or make(size, device)
    )
    for shim.controls.multiprocessors, shim.controls.registers in (6, 128), (6, 129), (3, 128):
        assert_matches_reference(problem)
    assert workspaces[0] > workspaces[1] == workspaces[2]  # Every block has its own sums of gradients.


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [({"hidden": 129}, "cuDNN"), ({"layers": 2}, "cuDNN"), ({"head": 5000}, "shared memory")],
    ids=str,
)
def test_a_model_too_large_for_a_block_takes_the_reference(device, sizes, reason):
    problem = make_problem(device=device, **sizes)
    assert not is_fused(problem) and reason in repr(problem.model)
    assert_matches_reference(problem)


@pytest.mark.parametrize("sizes", [(530, 20, 14, 1, 10, 50, 100, 0), (1100, 3, 3, 2, 4, 7, 9, 2)], ids=str)
def test_blocks_that_take_several_sequences_and_tiles(gpu, sizes):
    problem = make_problem(*sizes, ragged=True, device=gpu)
    assert is_fused(problem)
    # Among a million ReLUs, rounding may put one on the other side of zero.
    assert_matches_reference(problem, tolerance=1e-3)


@pytest.mark.parametrize("layers", [1, 2])
def test_the_reference_has_gradients_in_eval_mode(device, layers):
    problem = make_problem(layers=layers, state=True, device=device)
    problem.model.eval().fused = False
    assert_matches_reference(problem, tolerance=5e-3)  # cuDNN may use TF32.


def evict_cached_noise():
    for seed in range(1000, 1100):
        path_noise(seed, 0, 1, 1, 1, torch.zeros(()))


def test_only_noise_that_a_graph_captured_outlives_the_cache(device, monkeypatch):
    def memory_of(seed):
        return weakref.ref(path_noise(seed, 0, 5, 32, 4, torch.zeros((), device=device)).untyped_storage())

    ordinary, _ = memory_of(90), memory_of(91)
    with monkeypatch.context() as patch:
        patch.setattr(cuda.runtime, "is_capturing", lambda device: True)
        captured = memory_of(91)
    evict_cached_noise()
    assert captured() is not None and ordinary() is None


def test_capturing_predict_before_its_noise_is_drawn_is_refused_with_a_remedy(device, monkeypatch):
    problem = make_problem(device=device)
    evict_cached_noise()
    monkeypatch.setattr(cuda.runtime, "is_capturing", lambda device: True)
    with pytest.raises(RuntimeError, match="first make one ordinary call"):
        problem.predict()


def test_noise_that_another_stream_will_read_is_not_reused(gpu):
    problem, stream = make_problem(device=gpu), torch.cuda.Stream()
    expected = problem.predict(seed=92).mean
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        found = problem.predict(seed=92).mean
    evict_cached_noise()
    spoilers = [torch.full((64, 32, 4), torch.nan, device=gpu) for _ in range(8)]
    stream.synchronize()
    assert torch.equal(found, expected) and spoilers[0].isnan().all()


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


def test_a_graph_captures_labels_states_a_tensor_beta_and_a_mask_of_numbers(device):
    problem, other = (make_problem(ragged=True, categorical=True, state=True, device=device, seed=i) for i in (0, 1))
    for each, beta in (problem, 0.3), (other, 0.7):
        each.inputs |= {"beta": torch.tensor(beta, device=device), "mask": each.inputs["mask"].float()}
    tensors = problem.inputs | problem.leaves()
    problem.results()
    results, replay = capture(problem.results, device, list(tensors.values()))
    for name, tensor in tensors.items():
        tensor.data.copy_((other.inputs | other.leaves())[name])
    replay()
    assert_agree(results, other.results(), 1e-6)
