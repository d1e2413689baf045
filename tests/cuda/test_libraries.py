"""The layer beside cuDNN and cuSOLVER. The shim has neither, so there the tests look at what they would be asked."""

import contextlib
import copy
import pickle
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import thesis_ext as tx
from tests.cuda.test_layer import assert_agree, backend, few_anchors  # noqa: F401
from tests.projection.decoders import mlp, near, normal
from thesis_ext._ops import cuda, cudnn

CPU = torch.device("cpu")


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.rnn, self.head = kind(2, 16, batch_first=True), nn.Linear(16, 5)

    def forward(self, t):
        return 8 * self.head(self.rnn(t[:, None].expand(-1, 4, -1))[0])


class Recurrences(TorchFunctionMode):
    """Notes whether cuDNN was on, at each call of a recurrent layer."""

    def __init__(self):
        super().__init__()
        self.enabled = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.lstm, torch.gru, torch.rnn_tanh):
            self.enabled.add(torch.backends.cudnn.enabled)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_decoder(device, kind):
    decoder = Recurrent(kind)
    x, latents = near(decoder, 3, 2)
    assert not assert_agree(tx.ManifoldProjection(decoder, anchors=latents + 0.1).to(device), x.to(device)).fused


@pytest.mark.parametrize("form", ["module", "method", "closure", "frozen", "pickled"])
def test_a_recurrent_layer_runs_without_cudnn_however_it_is_reached(device, form):
    module = Recurrent(nn.GRU).eval()
    x, latents = (tensor.to(device) for tensor in near(module, 3, 2, noise=0))
    module.to(device)
    decoder = {"method": module.forward, "closure": lambda t: module(t)}.get(form, module)
    layer = tx.ManifoldProjection(decoder, anchors=latents + 0.1)
    with Recurrences() as seen:
        layer = layer.freeze() if form in ("frozen", "pickled") else layer
        layer = pickle.loads(pickle.dumps(layer)) if form == "pickled" else layer
        points = layer(x.requires_grad_())
    # A projection moves with x along the manifold.
    (gradient,) = torch.autograd.grad(points, x, tangent := normal(*x.shape).to(device))
    assert_close(points, x, atol=1e-3, rtol=0)
    assert_close((gradient * tangent).sum(), gradient.square().sum(), atol=0, rtol=1e-2)
    assert seen.enabled == {False} and torch.backends.cudnn.enabled and "forward" not in vars(module.rnn)


def settings():
    flags = torch.backends.cudnn
    try:
        older = flags.allow_tf32
    except RuntimeError:
        older = "mixed"
    return flags.conv.fp32_precision, flags.rnn.fp32_precision, flags.deterministic, older


@pytest.mark.parametrize("choice", ["allow_tf32", "no TF32", "convolutions alone"])
def test_cudnns_settings_are_restored_by_the_last_thread_to_leave(shim, monkeypatch, choice):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", choice != "no TF32")
    if choice == "convolutions alone":
        torch.backends.cudnn.conv.fp32_precision = "ieee"  # Restoring `allow_tf32` undoes this too.
    before, entered, may_leave = settings(), threading.Event(), threading.Event()

    def overlap():
        with cudnn.exact(CPU):
            entered.set()
            may_leave.wait(60)

    with cudnn.exact(CPU):
        (thread := threading.Thread(target=overlap)).start()
        entered.wait(60)
    during = settings()
    may_leave.set()
    thread.join()
    assert during[:3] == ("ieee", "ieee", True) and during[3] in (False, before[3] == "mixed" and "mixed")
    assert settings() == before


def dcgan(width):
    def block(inputs, outputs, *geometry):
        return nn.ConvTranspose2d(inputs, outputs, *geometry), nn.BatchNorm2d(outputs), nn.SiLU()

    torch.manual_seed(0)
    blocks = *block(8, 2 * width, 7), *block(2 * width, width, 4, 2, 1)
    decoder = nn.Sequential(nn.Unflatten(1, (8, 1, 1)), *blocks, nn.ConvTranspose2d(width, 1, 4, 2, 1), nn.Tanh())
    for layer in decoder[1::3]:
        layer.weight.data *= 4
    return decoder.eval()


def solve_and_count_convolutions(layer, x):
    names = []

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.append(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    with Ops():
        return layer.solve(x), names.count("convolution")


def test_a_dcgan_has_all_its_digits_and_one_plan_under_torchs_defaults(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    decoder = dcgan(32 if device.type == "cuda" else 4)
    exact = copy.deepcopy(decoder).double()
    x, latents = (tensor.to(device) for tensor in near(decoder, 16, 8, noise=0.01))
    layer = tx.ManifoldProjection(decoder, anchors=latents + 0.1).to(device)
    result = layer.solve(x)
    expected = exact(result.latents.detach().cpu().double())
    assert result.converged.all()
    assert_close(result.points.cpu().double(), expected, atol=2e-5 * expected.abs().max().item(), rtol=0)
    repeats = [solve_and_count_convolutions(layer, x) for _ in range(3)]
    layer.seed += 1  # This calls for a new plan, which decodes the anchors again.
    with_set_up = solve_and_count_convolutions(layer, x)[1]
    assert all(torch.equal(again.points, result.points) and count < with_set_up for again, count in repeats)


@pytest.mark.parametrize("frozen", [False, True])
def test_convolutions_are_exact_in_every_pass(device, monkeypatch, frozen):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    module, before, seen = dcgan(2), settings(), set()
    x, latents = (tensor.to(device) for tensor in near(module, 2, 8, noise=0.01))

    def watch(module, inputs, output):
        if output.requires_grad:
            seen.add(settings())
            output.register_hook(lambda _: seen.add(settings()))

    module.to(device)[1].register_forward_hook(watch)
    layer = tx.ManifoldProjection(module, anchors=latents + 0.1)
    (layer.freeze() if frozen else layer)(x.requires_grad_()).square().sum().backward()
    assert seen == {("ieee", "ieee", True, False)} and settings() == before


def test_the_backward_pass_of_more_rows_than_cusolver_takes(device, monkeypatch):
    """Two coordinates have the same effect, so every row's Hessian is singular and needs its eigenvalues."""
    decoder = mlp(3, 19, 5)
    decoder[0].weight.data[:, 2] = decoder[0].weight.data[:, 1]
    few, latents = near(decoder, 7, 3, noise=0.01)
    layer = tx.ManifoldProjection(decoder, anchors=latents).requires_grad_(False).to(device)
    copies = 10_000 if device.type == "cuda" else 10
    monkeypatch.setattr(torch.linalg, "eigh", eigh := mock.Mock(side_effect=torch.linalg.eigh))

    def gradient(x):
        x = x.to(device).requires_grad_()
        return torch.autograd.grad(layer(x).square().sum(), x)[0]

    expected = gradient(few.clone()).repeat(copies, 1)
    eigh.reset_mock()
    assert_close(gradient(few.repeat(copies, 1)), expected, atol=1e-3, rtol=0)
    assert sum(len(call.args[0]) for call in eigh.call_args_list if call.args[0].dim() == 3) == 7 * copies


class InTF32(TorchDispatchMode):
    """Products lose the digits that a GPU's would. cuBLAS may keep them for some shapes, as this does for odd ones."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("mm", "addmm") and args[-1].dtype == torch.float32 and len(args[-2]) % 2 == 0:
            args = *args[:-2], *((each.view(torch.int32) & -(2**13)).view(torch.float32) for each in args[-2:])
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("as_function", [False, True])
def test_a_decoder_is_fused_although_torch_runs_it_in_tf32(device, as_function):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = nn.Linear(10, 300), nn.Linear(300, 700), nn.Linear(700, 784)
    decoder = nn.Sequential(*(part for each in layers for part in (each, nn.Sigmoid()))).to(device)
    layer = tx.ManifoldProjection(decoder.forward if as_function else decoder, 10, backend="fused")
    x, before = torch.full((1, 784), 0.5, device=device), torch.get_float32_matmul_precision()
    layer.solver = tx.AdamSolver([(1, 0.1)])
    torch.set_float32_matmul_precision("high")
    try:
        with InTF32() if device.type == "cpu" else contextlib.nullcontext():
            assert layer.solve(x).fused
    finally:
        torch.set_float32_matmul_precision(before)


def test_a_plan_is_replaced_only_when_every_stream_has_finished(shim):
    layer, x = tx.ManifoldProjection(mlp(2, 11, 6)), normal(3, 6)
    with mock.patch.object(shim, "finish_all") as finish_all:
        layer(x), layer(x)
        assert not finish_all.called
        layer.decoder[2].bias.data += 1
        layer(x)
        assert finish_all.call_count == 1


def test_weights_that_another_stream_will_read_are_not_reused(gpu):
    decoder = mlp(8, 30, 41)
    x = near(decoder, 64, 8)[0].to(gpu)
    layer, stream = tx.ManifoldProjection(decoder).requires_grad_(False).to(gpu), torch.cuda.Stream()
    expected, launch = copy.deepcopy(layer)(x), cuda.launch
    layer(x)

    def late(*arguments):
        torch.cuda._sleep(10**8)
        launch(*arguments)

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), mock.patch.object(cuda, "launch", late):
        found = layer(x)
    layer.decoder[2].bias.data += 1
    layer(x)
    spoilers = [torch.full((2**power,), torch.nan, device=gpu) for power in range(7, 14) for _ in range(16)]
    stream.synchronize()
    assert torch.equal(found, expected) and spoilers[0].isnan().all()
