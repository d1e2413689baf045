"""A fused call on a GPU: what it asks of the host, and that its two kernels do what the Python beside them does."""

import math
from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import thesis_ext as tx
from tests.cuda.fixtures import backend, few_anchors  # noqa: F401
from tests.cuda.shim import HOPPER_SHARED_BYTES
from tests.projection.decoders import mlp, near, normal
from thesis_ext._ops.native import workspace
from thesis_ext._ops.program import Activation, Dense, Kind, chain, obstacle
from thesis_ext.projection import solve
from thesis_ext.projection.starts import NearestAnchors

_READS = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu)
_WAITS = {"_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select", "index", "index_put_"}


@contextmanager
def launches(shim):
    """Yields a list that gets a name for each launch, torch's and ours. Nothing may make the host wait."""
    names, before = [], shim.controls.launches

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            name = op.overloadpacket.__name__
            assert name not in _WAITS
            if not op.is_view and "empty" not in name:
                names.append(name)
            return op(*args, **(kwargs or {}))

    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            assert function not in _READS
            return function(*args, **(kwargs or {}))

    with Ops(), Reads(), mock.patch.multiple(shim, finish=None, finish_all=None, workspace=workspace):
        yield names
    names += ["ours"] * (shim.controls.launches - before)


class Conditional(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp(10, 20, 41)

    def forward(self, t, c):
        return self.inner(torch.cat([t, c], 1))


def gappy(x):
    """Rows with a few gaps, with too few cells for a latent of 8, with none, and with an infinity."""
    x = x.clone()
    x[1, ::3], x[2, 5:], x[3, 12:], x[4], x[5, 0] = math.nan, math.nan, math.nan, math.nan, math.inf
    return x


@pytest.mark.parametrize(
    ("options", "arguments", "most"),
    [
        ({"decoder": mlp(8, 20, 900)}, ["mask"], 6),
        ({}, [], 2),
        ({}, ["init"], 1),
        ({}, ["mask", "weight"], 3),
        ({"anchors": normal(30, 8), "loss": "l1"}, ["mask"], 3),
        ({"operator": normal(41, 41) / 6}, ["mask"], 5),
        ({"prior": 0.1}, ["mask", "prior_mean"], 4),
        ({"solver": tx.AdamSolver([(3, 0.1)])}, [], 2),
        ({"decoder": Conditional(), "latent_shape": 8}, ["context"], 6),
    ],
    ids=["folded", "default", "init", "weight", "l1", "operator", "prior_mean", "adam", "context"],
)
def test_a_frozen_call_makes_no_wait_and_at_most_six_launches(shim, options, arguments, most):
    frozen = tx.ManifoldProjection(**{"decoder": mlp(8, 64, 64, 41)} | options).freeze()
    x = gappy(normal(7, getattr(frozen.layer.decoder, "inner", frozen.layer.decoder)[-1].out_features) / 4)
    given = {"init": normal(7, 8), "mask": normal(*x.shape) < 2, "prior_mean": normal(7, 8), "context": normal(7, 2)}
    given["weight"] = normal(*x.shape).exp()
    given = {name: given[name] for name in arguments}
    if "context" in given:  # Only a call tells the context's shape.
        frozen.solve(x, **given)
    with launches(shim) as names:
        result = frozen.solve(x, **given)
    assert result.fused and len(names) <= most, names
    assert result.points.isnan().any(1).tolist() == [False] * 4 + [True, True, False]


@pytest.mark.parametrize("bad", [-1e-3, math.inf, math.nan])
def test_a_frozen_call_fails_only_the_row_with_a_bad_weight_in_an_observed_cell(device, bad):
    decoder = mlp(8, 30, 41)
    x, good = near(decoder, 4, 8)[0].to(device), normal(4, 41).div(2).exp().to(device)
    frozen = tx.ManifoldProjection(decoder).to(device).freeze()
    x[1, 7], x[2, 7], found = math.nan, math.nan, []
    weight = good.clone()
    weight[0, 7], weight[1, 7] = bad, bad
    for each in (weight, good):
        inputs = x.clone().requires_grad_(), each.requires_grad_()
        result = frozen.solve(inputs[0], weight=each)
        found.append([*result[:6], *torch.autograd.grad(result.points[1:].square().sum(), inputs)])
        assert result.status.tolist() == [tx.Status.INVALID_INPUT if each is weight else 0, 0, 0, 0]
    assert found[0][0][0].isnan().all()
    assert_close(*([tensor[1:] for tensor in tensors] for tensors in found), atol=1e-5, rtol=1e-5)


def in_steps(plan, fused, problem, batch, starts, known):
    free = solve._descend(plan, problem, batch, starts)
    return solve._regularise(plan, plan.default_prior, problem, batch, starts, free) if plan.default_prior else free


@pytest.mark.parametrize("case", ["plain", "halves", "weights", "huber", "init", "context", "many starts"])
def test_one_launch_does_what_the_steps_in_python_do(device, case, monkeypatch):
    decoder = (
        Conditional()
        if case == "context"
        else mlp(8, 64, 64, 200).append(nn.Tanh())
        if case == "halves"
        else mlp(8, 30, 41)
    )
    arguments = {
        "weights": {"weight": normal(7, 41).div(2).exp()},
        "init": {"init": normal(7, 8) / 2},
        "context": {"context": normal(7, 2)},
        "many starts": {"init": normal(1, 400, 8)},
    }.get(case, {})
    x = gappy(near(getattr(decoder, "inner", decoder), 7, 10 if case == "context" else 8, noise=0.1)[0])
    x, arguments = (x[2:3] if case == "many starts" else x).to(device), {k: v.to(device) for k, v in arguments.items()}
    solver = tx.QuasiNewtonSolver(1e-3, 2 if case == "many starts" else 25)
    layer = tx.ManifoldProjection(decoder, 8, loss=tx.Huber(0.1) if case == "huber" else "l2", solver=solver).to(device)
    solutions = []
    for way in (solve._solve_in_one_launch, in_steps):
        monkeypatch.setattr(
            solve, "_solve_in_one_launch", lambda *a, way=way: solutions.append(way(*a)) or solutions[-1]
        )
        layer.solve(x, **arguments)
    rounding = 1e-5 * (device.type == "cuda")  # The steps decode in another kernel, where nvcc may fuse other products.
    assert_close(*solutions, atol=rounding, rtol=rounding, equal_nan=True)
    assert solutions[0].prior.any()


@pytest.mark.parametrize("case", ["gaps", "weights", "limits"])
def test_one_launch_chooses_the_starts_that_python_does(device, case, monkeypatch):
    decoder, found, in_one_launch = mlp(8, 30, 141).append(nn.Tanh()), [], NearestAnchors._in_one_launch
    x = gappy(near(decoder, 9, 8)[0])[[0, 1, 2, 3, 6, 7, 8]].to(device)
    x[0, 7] = 50
    weight = normal(7, 141).exp().to(device) if case == "weights" else None

    def both_ways(nearest, batch):
        found.append(in_one_launch(nearest, batch))
        with mock.patch.object(NearestAnchors, "_in_one_launch", lambda *_: None):
            found.append(nearest(batch))
        return found[0]

    monkeypatch.setattr(NearestAnchors, "_in_one_launch", both_ways)
    options = {"loss": "l1" if case == "limits" else "l2", "solver": tx.QuasiNewtonSolver(1e-3, 1)}
    tx.ManifoldProjection(decoder, **options).to(device).solve(x, weight=weight)
    assert found[0].shape == (7, 3, 8)
    assert_close(*found, atol=1e-4, rtol=1e-5)


def test_whole_rows_take_the_folded_search_among_rows_that_cannot(device):
    decoder = mlp(8, 20, 900)
    x = gappy(near(decoder, 7, 8)[0]).to(device)
    layer = tx.ManifoldProjection(decoder).to(device)
    mixed, whole = layer.solve(x), layer.solve(x[[0, 6]])
    assert_close([tensor[[0, 6]] for tensor in mixed[:6]], list(whole[:6]), atol=0, rtol=0)
    with mock.patch("thesis_ext.projection.plan.fold", lambda lowered: None):
        unfolded = tx.ManifoldProjection(decoder).solve(x)
    assert_close([t[1:6] for t in mixed[:6]], [t[1:6] for t in unfolded[:6]], atol=0, rtol=0, equal_nan=True)
    assert not torch.equal(whole.latents, unfolded.latents[[0, 6]])  # The folded search rounds differently.
    assert_close(whole.distance, unfolded.distance[[0, 6]], atol=0, rtol=1e-3)


def test_rows_that_need_no_masked_search_and_no_prior_pay_for_neither(shim):
    decoder = mlp(8, 30, 41)
    layer, x = tx.ManifoldProjection(decoder), near(decoder, 6, 8)[0]
    frozen, waits = layer.freeze(), []
    layer(x)
    for call in (layer, frozen):  # The layer has looked at x, and leaves both out.
        before = shim.controls.waits
        call(x)
        waits.append(shim.controls.waits - before)
    assert waits[1] - waits[0] == shim.controls.multiprocessors  # Each block's vote on the masked search.


def layers(*sizes):
    return [Dense(torch.empty(m, n), torch.empty(m), Activation.TANH) for n, m in pairwise(sizes)]


def test_the_faster_path_is_taken(shim):
    assert shim.controls.shared_bytes == HOPPER_SHARED_BYTES
    field = [op._replace(sites=16384) if i > 1 else op for i, op in enumerate(chain(layers(8, *[256] * 8, 1)))]
    field[2] = field[2]._replace(kind=Kind.SCALE)
    assert obstacle("search", chain(layers(10, 300, 700, 784))) is None
    assert obstacle("search", chain(layers(20, 1024, 1024, 784))) is None
    assert "an evaluation of one point is estimated" in obstacle("search", field)
    wide = chain(layers(20, 4096, 4096, 784))
    assert "an evaluation of 1,000 points is estimated" in obstacle("search", wide)
    assert obstacle("search", wide, at_any_speed=True) is None
