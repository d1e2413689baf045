"""A feature's kernels are compared with plain PyTorch on first use on each GPU, and are not used if they differ."""

import contextlib
import ctypes
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import thesis_ext as tx
from tests.bottleneck.helpers import assert_matches_reference, is_fused, make_problem
from tests.cuda.graphs import capture
from tests.cuda.shim import TURING_SHARED_BYTES
from tests.projection.decoders import mlp, near
from thesis_ext._ops import cuda

CPU = torch.device("cpu")
FEATURES = ["projection", "bottleneck"]
# For each kernel, the field of one of its results.
RESULTS = {
    "pack_program": "packed",
    "quantize_program": "quantized",
    "choose_starts": "starts",
    **{f"solve_{solver}": "latents" for solver in ("adam", "quasi_newton")},
    "decode": "points",
    "nearest": "indices",
    **{f"search_{solver}": "states" for solver in ("adam", "quasi_newton")},
    **{f"phase_{solver}_float{bits}": "latents" for solver in ("adam", "quasi_newton") for bits in (32, 64)},
    "bottleneck_loss": "weight_grads",
    "bottleneck_predict": "std",
}

pytestmark = pytest.mark.filterwarnings("error:thesis-ext is using")


@pytest.fixture(params=["shim", "gpu"])
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def unproved(request, monkeypatch):
    """As in a new process. Gives a spy on each proof."""
    request.getfixturevalue("device" if "device" in request.fixturenames else "shim")
    assert tx.CausalIB and tx.ManifoldProjection
    spies = {feature: mock.Mock(side_effect=proof) for feature, proof in cuda.proofs.items()}
    monkeypatch.setattr(cuda, "proofs", spies)
    for name, value in {"needs_proof": True, "verdicts": {}, "warned": set()}.items():
        monkeypatch.setattr(cuda.runtime, name, value)
    return spies


def spoil(monkeypatch, broken):
    """On the shim, one number that this kernel writes is wrong."""
    launch = cuda.launch

    def spoiled(kernel, device, fields):
        launch(kernel, device, fields)
        if kernel != broken:
            return
        address = fields[RESULTS[kernel]]
        if kernel == "nearest":
            ctypes.c_int64.from_address(address).value ^= 1
        elif kernel.startswith("search"):  # The first job's value and latents, which follow its status and count.
            for place in range(2, 3 + 2 * fields["dim"]):
                ctypes.c_float.from_address(address + 4 * place).value += 0.1
        elif kernel == "pack_program":  # The middle of the weights, beyond their description.
            middle = cuda.runtime.module.packed_program_size(fields) // 2
            for place in range(middle, middle + 8):
                ctypes.c_float.from_address(address + 4 * place).value += 0.1
        else:
            (ctypes.c_double if kernel.endswith("64") else ctypes.c_float).from_address(address).value += 0.1

    monkeypatch.setattr(cuda, "launch", spoiled)


def project(device=CPU):
    """Checks the answer, and returns whether it was fused."""
    decoder = mlp(3, 12, 9)
    x, latents = near(decoder, 4, 3, noise=0)
    result = tx.ManifoldProjection(decoder, anchors=latents + 0.05).to(device).solve(x.to(device))
    assert_close(result.points.cpu(), x, atol=1e-4, rtol=0)
    return result.fused


def train(device=CPU):
    problem = make_problem(device=device)
    assert_matches_reference(problem)
    return is_fused(problem)


USES = {"projection": project, "bottleneck": train}


@pytest.mark.parametrize("feature", FEATURES)
def test_sound_kernels_pass_once_and_are_used(device, unproved, feature):
    assert USES[feature](device) and USES[feature](device)
    assert {name: spy.call_count for name, spy in unproved.items()} == {name: name == feature for name in FEATURES}


@pytest.mark.parametrize("feature", FEATURES)
def test_the_comparisons_pass_with_room_for_another_gpus_rounding(device, unproved, feature, monkeypatch):
    monkeypatch.setattr(cuda.runtime, "needs_proof", False)
    for name, found, expected, tolerance in unproved[feature](device):
        limit = tolerance / 4 * expected.double().abs().max().item()
        assert_close(found.cpu().double(), expected.double(), atol=limit, rtol=0, msg=f"{name}: {{}}".format)


def test_the_proofs_launch_every_kernel_even_on_a_small_gpu(shim, monkeypatch):
    shim.controls.shared_bytes = TURING_SHARED_BYTES
    monkeypatch.setattr(cuda, "launch", launch := mock.Mock(side_effect=cuda.launch))
    assert all(cuda.usable(CPU, feature) for feature in FEATURES)
    kernels = {name for name, value in vars(shim.module).items() if callable(value) and "Launch)" in str(value.__doc__)}
    assert {call.args[0] for call in launch.call_args_list} == kernels == RESULTS.keys()


@pytest.mark.parametrize("kernel", RESULTS)
def test_a_broken_kernel_gives_one_warning_and_the_right_answer(shim, monkeypatch, kernel):
    feature, other = reversed(FEATURES) if kernel.startswith("bottleneck") else FEATURES
    spoil(monkeypatch, kernel)
    with pytest.warns(
        UserWarning, match=rf"the {feature}'s kernels failed .*: for the .* gave \S+ in place of"
    ) as caught:
        assert not USES[feature]()
        launches = shim.controls.launches
        assert not USES[feature]()
    assert len(caught) == 1 and shim.controls.launches == launches
    assert USES[other]()


@pytest.mark.parametrize("feature", FEATURES)
def test_a_kernel_that_lacks_a_barrier_is_not_used(shim, feature):
    shim.controls.skipped_barrier = 4 if feature == "projection" else 1  # One that guards numbers, not addresses.
    with pytest.warns(UserWarning, match="failed their check"):
        assert not USES[feature]()


def test_nan_and_an_error_are_failures(shim, unproved):
    unproved["projection"].side_effect = lambda _: [
        cuda.Comparison("it", torch.tensor([1, torch.nan]), torch.ones(2), 9)
    ]
    unproved["bottleneck"].side_effect = RuntimeError("too many resources")
    assert "for it they gave nan in place of 1" in cuda.obstacle(CPU, "projection")
    assert "it raised RuntimeError: too many resources" in cuda.obstacle(CPU, "bottleneck")


def test_a_full_gpu_is_no_verdict(shim, unproved):
    proof, unproved["bottleneck"].side_effect = unproved["bottleneck"].side_effect, torch.OutOfMemoryError
    with pytest.raises(torch.OutOfMemoryError):
        train()
    unproved["bottleneck"].side_effect = proof
    assert train()


def test_each_gpu_has_its_own_verdict(shim, monkeypatch):
    assert train()
    shim.device_index = 1
    spoil(monkeypatch, "bottleneck_loss")
    assert cuda.obstacle(CPU, "bottleneck")
    shim.device_index = 0
    assert not cuda.obstacle(CPU, "bottleneck")


@pytest.mark.parametrize("broken", [False, True])
def test_threads_wait_for_one_proof(shim, unproved, monkeypatch, broken):
    spoil(monkeypatch, "bottleneck_predict" if broken else None)
    together = threading.Barrier(4)

    def ask(_):
        together.wait()
        return cuda.usable(CPU, "bottleneck")

    with warnings.catch_warnings(record=True, action="always") as caught, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == [not broken] * 4
    assert (unproved["bottleneck"].call_count, len(caught)) == (1, broken)


@contextlib.contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


MODES = {
    "no_grad": lambda device: torch.no_grad(),
    "inference": lambda device: torch.inference_mode(),
    "autocast": lambda device: torch.autocast(device.type, torch.bfloat16),
    "default device": lambda device: torch.device("meta"),
    "default dtype": lambda device: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "TF32": lambda device: setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "high"),
}


@pytest.mark.parametrize("mode", MODES)
def test_the_proofs_pass_in_any_mode_and_draw_no_global_numbers(device, mode):
    generators = [torch.default_generator, *torch.cuda.default_generators]
    before = [generator.get_state() for generator in generators]
    with MODES[mode](device):
        assert all(cuda.usable(device, feature) for feature in FEATURES)
    assert_close([generator.get_state() for generator in generators], before)


@pytest.mark.parametrize("wrapper", ["checkpoint", "compile"])
def test_the_first_use_may_be_recorded(device, wrapper):
    problem = make_problem(device=device)
    x = problem.inputs["x"]

    def loss(x):
        return problem(x=x).loss

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="eager")
    first = compiled(x) if wrapper == "compile" else checkpoint(loss, x, use_reentrant=False)
    assert list(cuda.runtime.verdicts.values()) == [None]
    assert_close(torch.autograd.grad(first, x), torch.autograd.grad(loss(x), x))


@pytest.mark.parametrize("feature", FEATURES)
def test_a_global_hook_postpones_the_proof(device, feature):
    hook = mock.Mock(return_value=None)
    with torch.nn.modules.module.register_module_forward_hook(hook):
        assert "cannot be checked on their first use under global module hooks" in cuda.obstacle(device, feature)
    assert not hook.called and USES[feature](device)


def test_a_capture_before_the_proof_is_refused_with_a_remedy(shim):
    problem = make_problem()
    with pytest.raises(RuntimeError, match="make one ordinary call first"):
        capture(problem, CPU, [])
    expected = problem().loss
    assert_close(capture(problem, CPU, [])[0].loss, expected)


def test_freezing_runs_the_proof_ahead_of_a_capture(device):
    decoder = mlp(3, 12, 9)
    x, latents = (tensor.to(device) for tensor in near(decoder, 4, 3))
    frozen = tx.ManifoldProjection(decoder, anchors=latents).to(device).freeze()
    result, replay = capture(lambda: frozen.solve(x), device, [x])
    replay()
    assert result.fused and result.converged.all()


def test_info_names_the_feature_that_failed(shim, monkeypatch, capsys):
    from thesis_ext.cli.info import info

    spoil(monkeypatch, "bottleneck_predict")
    monkeypatch.setattr(cuda, "obstacle", lambda _, feature, ask=cuda.obstacle: ask(CPU, feature))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Shim")
    info()
    said = " ".join(capsys.readouterr().out.split())
    assert "Shim; autograd, because the bottleneck's kernels failed" in said and "projection" not in said
