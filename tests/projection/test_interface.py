"""The layer among the rest of PyTorch, and its errors."""

import math
import multiprocessing
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import thesis_ext as tx
from tests.projection.decoders import convolutional, mlp, near, normal


def test_any_batch_dimensions(path):
    decoder = mlp(2, 9, 6).append(nn.Unflatten(1, (2, 3)))
    layer, x = tx.ManifoldProjection(path(decoder)), near(decoder, 20, 2)[0]
    result = layer.solve(x.view(4, 5, 2, 3), mask=torch.tensor([True, True, True]))
    assert (result.latents.shape, result.converged.shape) == ((4, 5, 2), (4, 5))
    assert_close(result.points.flatten(0, 1), layer(x))
    assert layer.solve(x[0]).distance.shape == ()


def test_inside_a_compiled_sequential(path):
    decoder = mlp(2, 9, 6)
    model = nn.Sequential(nn.Flatten(), tx.ManifoldProjection(path(decoder)), nn.Linear(6, 3))
    compiled = torch.compile(model, backend="aot_eager")
    for rows in (4, 7):
        x = near(decoder, rows, 2)[0].view(rows, 2, 3).requires_grad_()
        actual, expected = compiled(x), model(x)
        assert_close(actual, expected)
        inputs = [x, *model.parameters()]
        assert_close(torch.autograd.grad(actual.sum(), inputs), torch.autograd.grad(expected.sum(), inputs))


def test_a_compiled_decoder():
    decoder, x = mlp(2, 9, 6).append(nn.Dropout()), normal(4, 6) / 9
    result = tx.ManifoldProjection(torch.compile(decoder, backend="eager")).solve(x)
    assert result.fused
    assert torch.equal(result.points, tx.ManifoldProjection(decoder)(x))


def test_from_several_threads(path):
    decoder = mlp(3, 30, 9).append(nn.Dropout())
    batches = [normal(20 + seed, 9, seed=seed) / 9 for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(tx.ManifoldProjection(path(decoder)), batches))
    assert_close(together, list(map(tx.ManifoldProjection(path(decoder)), batches)), atol=0, rtol=0)
    assert decoder.training


def test_the_number_of_threads_changes_nothing(threads):
    decoder = mlp(9, 200, 300, 150)
    layer, x = tx.ManifoldProjection(decoder), near(decoder, 130, 9)[0]
    threads(1)
    alone = layer(x)
    threads(3)
    assert torch.equal(layer(x), alone)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_a_fork(path, threads):
    if path.name == "gpu":
        pytest.skip("CUDA does not survive a fork")
    threads(2)
    decoder = mlp(3, 30, 200)
    layer, x = tx.ManifoldProjection(path(decoder)), near(decoder, 300, 3)[0]
    expected = layer(x)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_close(layer(x), expected, atol=1e-3, rtol=0)
    )
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


def test_the_layer_imports_only_torch_and_numpy():
    code = (
        "import sys, torch, thesis_ext as tx; tx.ManifoldProjection(torch.nn.Linear(1, 2))(torch.ones(2));"
        "heavy = 'pandas', 'sklearn', 'ot', 'matplotlib', 'scipy', 'safetensors', 'torch._dynamo';"
        "print([m for m in heavy if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": torch.zeros(4, 5)}, ValueError, r"expected x of shape \(batch, 6\).*got \(4, 5\)"),
        ({"x": torch.zeros(4, 6).double()}, TypeError, "expected x of dtype torch.float32.*got torch.float64"),
        ({"x": torch.zeros(4, 6).byte()}, TypeError, "got torch.uint8"),
        ({"x": torch.zeros(4, 6, device="meta")}, ValueError, "expected x on device cpu.*got meta"),
        ({"x": torch.zeros(4, 6).numpy()}, TypeError, "got ndarray"),
        ({"mask": torch.ones(4, 6)}, TypeError, "torch.bool.*got torch.float32"),
        ({"mask": torch.ones(4, dtype=torch.bool)}, ValueError, r"\(4, 6\), got \(4,\)"),
        ({"init": torch.zeros(3, 2)}, ValueError, r"expected init of shape \(4, 2\).*got \(3, 2\)"),
    ],
)
@pytest.mark.parametrize("path", ["cpu", "autograd"], indirect=True)
def test_bad_input_is_named(path, arguments, error, message):
    with pytest.raises(error, match=message):
        tx.ManifoldProjection(path(mlp(2, 9, 6))).solve(**{"x": torch.zeros(4, 6), **arguments})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda f: tx.ManifoldProjection(convolutional()), "give latent_shape"),
        (lambda f: tx.ManifoldProjection(f, 3)(torch.zeros(1, 6)), r"latents of shape \(3,\)"),
        (lambda f: tx.ManifoldProjection(f, 0), "latent_shape"),
        (lambda f: tx.ManifoldProjection(f.state_dict()), "a module or a function, got OrderedDict"),
        (lambda f: tx.ManifoldProjection(f, 2, anchors=torch.zeros(5, 3)), r"\(count, 2\), got \(5, 3\)"),
        (lambda f: tx.ManifoldProjection(f, anchors=torch.full((5, 2), math.nan)), "finite anchors"),
        (lambda f: tx.ManifoldProjection(f, bounds=(1, -1)), "low <= high"),
        (lambda f: tx.ManifoldProjection(f, bounds=([0, 0, 0], 1)), r"of shape \(2,\)"),
        (lambda f: tx.ManifoldProjection(f, prior=-1), "prior.*got -1"),
        (lambda f: tx.ManifoldProjection(f, starts=10**9), "starts.*to 1,024"),
        (lambda f: tx.ManifoldProjection(f, gradient="exact"), "got 'exact'"),
        (lambda f: tx.ManifoldProjection(f, solver="adam"), "got 'adam'"),
        (lambda f: tx.QuasiNewtonSolver(tol=math.nan), "tol"),
        (lambda f: tx.QuasiNewtonSolver(max_evaluations=0), "max_evaluations"),
        (lambda f: tx.AdamSolver((100, 0.3)), "pairs of steps and learning rate"),
        (lambda f: tx.AdamSolver([(0.3, 100)]), "steps.*got 0.3"),
    ],
)
def test_bad_options_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(mlp(2, 9, 6))


def test_ctrl_c_stops_a_solve_that_would_take_hours(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore the signal.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    layer, x = tx.ManifoldProjection(mlp(3, 500, 500, 9), solver=tx.AdamSolver([(10**6, 0.1)])), normal(500, 9)
    layer(x[:0])
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        layer(x)
