"""`layer.freeze()`: a snapshot that compiles whole and exports."""

import copy
import gc
import math
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import thesis_ext as tx
from tests.projection.decoders import Unfused, mlp, near, normal
from tests.projection.test_problems import MIXTURES, Case
from thesis_ext.projection import export

PROBLEMS = ["", "mask", *MIXTURES]


@pytest.mark.parametrize("parts", PROBLEMS)
def test_it_answers_as_the_layer_did_whatever_happens_to_the_weights(path, parts):
    case = Case(parts, path)
    layer = case.layer()
    frozen, expected = layer.freeze(), layer.solve(case.x, **case.arguments)
    for tensor in (*case.network.parameters(), *filter(torch.is_tensor, case.options.values())):
        tensor.data.mul_(0.5)
    layer.prior = 5.0
    for each in (frozen, copy.deepcopy(frozen)):
        result = each.solve(case.x, **case.arguments)
        assert result.fused == expected.fused
        assert not result.points.requires_grad
        assert_close(result.points, expected.points, atol=0 if result.fused else 2e-3, rtol=0)


def test_a_closure_s_tensors_are_part_of_the_snapshot():
    class Shifted(nn.Linear):
        def forward(self, t):
            return super().forward(t).sin() + shift

    shift = torch.zeros(5)
    frozen, x = tx.ManifoldProjection(Shifted(2, 5)).freeze(), normal(3, 5) / 3
    before = frozen(x)
    shift += 1
    assert torch.equal(frozen(x), before)


@pytest.mark.parametrize("form", ["closure", "object", "method"])
def test_a_function_with_a_context_is_frozen_at_once_and_moves(form):
    class Holder(nn.Module if form == "method" else object):
        def __call__(self, t, c):
            return self.network(t) + c

    holder, x, context = Holder(), normal(3, 5) / 9, normal(3, 5, seed=2) / 9
    network = holder.network = mlp(2, 9, 5).append(nn.Dropout()).eval()
    decoder = {"closure": lambda t, c: network(t) + c, "object": holder, "method": holder.__call__}[form]
    layer = tx.ManifoldProjection(decoder, 2, operator=torch.eye(5))
    frozen, expected = layer.freeze(), layer(x, context=context).detach()
    network.train(form != "object")[0].weight.data.mul_(3)
    assert_close(frozen.train()(x, context=context), expected, atol=1e-4, rtol=0)
    assert_close(frozen.double()(x.double(), context=context.double()), expected.double(), atol=1e-3, rtol=0)


def test_a_move_that_changes_nothing_keeps_the_plans_that_a_graph_may_read():
    frozen = tx.ManifoldProjection(mlp(2, 5)).freeze()
    archive = frozen.archive
    assert frozen.to("cpu").archive is archive


def test_it_compiles_with_a_context_that_may_not_be_zero():
    torch.compiler.reset()
    frozen = tx.ManifoldProjection(lambda t, matrices: torch.linalg.solve(matrices, t), 3).freeze()
    x, matrices = normal(4, 3), torch.eye(3) + normal(4, 3, 3) / 9
    assert_close(torch.compile(frozen, fullgraph=True, backend="aot_eager")(x, context=matrices), x, atol=1e-4, rtol=0)


def test_compiled_results_that_are_not_used_leave_the_gradient_alone():
    torch.compiler.reset()
    frozen = tx.ManifoldProjection(mlp(2, 9, 6), solver=tx.AdamSolver([(2, 0.01)])).freeze()
    solves, x = (
        (frozen.solve, torch.compile(frozen.solve, fullgraph=True, backend="aot_eager")),
        normal(4, 6).requires_grad_(),
    )
    assert_close(*(torch.autograd.grad(solve(x).objective.sum(), x) for solve in solves))


def test_it_moves_saves_and_loads_like_a_module():
    decoder, other = mlp(2, 9, 6), mlp(2, 9, 6, seed=1)
    frozen, x = tx.ManifoldProjection(decoder, anchors=normal(30, 2)).freeze(), normal(4, 6) / 5
    assert torch.equal(pickle.loads(pickle.dumps(frozen))(x), frozen(x))
    source = tx.ManifoldProjection(other, anchors=normal(20, 2)).freeze()
    frozen.load_state_dict(source.state_dict())
    assert torch.equal(frozen(x), source(x))
    assert_close(frozen.double()(x.double()), source(x).double(), atol=1e-3, rtol=0)
    measured = tx.ManifoldProjection(decoder, operator=torch.eye(6)).freeze()
    assert_close(measured(x).half(), measured.half()(x.half()), atol=2e-2, rtol=0)
    assert decoder[0].weight.dtype == torch.float32 and decoder[0].weight.requires_grad
    with pytest.raises(AttributeError, match="freeze it again"):
        frozen.prior = 1.0


def test_a_decoder_without_tensors_follows_x():
    frozen = tx.ManifoldProjection(lambda t: torch.cat([t.cos(), t.sin()], dim=1), 1).freeze()
    for dtype in (torch.float32, torch.float64):
        assert_close(
            frozen(torch.tensor([3.0, 4.0], dtype=dtype)), torch.tensor([0.6, 0.8], dtype=dtype), atol=1e-3, rtol=0
        )


@pytest.mark.parametrize("parts", PROBLEMS)
def test_it_compiles_whole_with_its_gradients(parts):
    torch.compiler.reset()
    case = Case(parts)
    frozen, tensors = case.layer().freeze(), [case.x, *case.arguments.values(), *case.arguments.get("context", ())]
    inputs = [tensor.requires_grad_() for tensor in tensors if torch.is_tensor(tensor) and tensor.is_floating_point()]

    def run(x, arguments):
        result = frozen.solve(2 * x / 2, **arguments)
        return result.points.sin().sum() + result.objective.sum() + result.fused, result.converged

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    found, expected = compiled(case.x, case.arguments), run(case.x, case.arguments)
    assert_close(found, expected)
    assert_close(torch.autograd.grad(found[0], inputs), torch.autograd.grad(expected[0], inputs))


@pytest.mark.parametrize("fused", [True, False])
def test_it_exports_for_any_batch(fused):
    decoder = mlp(2, 9, 6)
    layer, x = tx.ManifoldProjection(decoder if fused else Unfused(decoder)), near(decoder, 9, 2)[0]
    model = nn.Sequential(nn.Flatten(), layer.freeze())
    program = torch.export.export(model, (x[:4].view(4, 2, 3),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    del model
    gc.collect()
    x[0, 1] = math.nan
    assert_close(program.module()(x.view(9, 2, 3)), layer(x), atol=1e-3, rtol=0)


def test_an_exported_program_runs_in_another_process(tmp_path):
    decoder = nn.Sequential(*mlp(3, 9, 12), nn.ELU(0.5), nn.BatchNorm1d(12), nn.Unflatten(1, (1, 12))).eval()
    options = {"loss": tx.Huber(0.1), "prior": [0.1, 0, 0.2], "bounds": (-1, None), "anchors": normal(40, 3)}
    frozen, x = tx.ManifoldProjection(decoder, operator=nn.AvgPool1d(2), **options).freeze(), normal(5, 1, 6) / 9
    torch.export.save(torch.export.export(frozen, (x,)), tmp_path / "program.pt2")
    torch.save(x, tmp_path / "x.pt")
    code = (
        "import torch; from thesis_ext import FrozenProjection;"
        "torch.save(torch.export.load('program.pt2').module()(torch.load('x.pt')), 'points.pt')"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert_close(torch.load(tmp_path / "points.pt"), frozen(x))


def test_a_program_with_python_in_it_says_that_it_cannot_move():
    with pytest.raises(RuntimeError, match="only in the process that exported it"):
        export.project("unknown", torch.empty(0), torch.zeros(3), None, None, None, None, None, [])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_only_the_frozen_layer_can_be_recorded():
    layer, x = tx.ManifoldProjection(mlp(2, 9, 6)), normal(4, 6) / 5
    for record in (
        lambda module: torch.jit.trace(module, (x,)),
        lambda module: torch.export.export(module, (x,)).module(),
    ):
        with pytest.raises(RuntimeError, match=r"layer\.freeze\(\)"):
            record(layer)
        assert_close(record(layer.freeze())(x.flip(0)), layer(x.flip(0)))


def test_opcheck():
    frozen, x = tx.ManifoldProjection(mlp(2, 9, 6)).freeze(), (normal(4, 6) / 9).requires_grad_()
    torch.library.opcheck(
        export.project, (frozen._key, frozen.archive, x, None, None, x.exp().detach(), None, None, [])
    )


@pytest.mark.parametrize("chosen", ["auto", "autograd"])
def test_a_conditional_module_exports_before_its_first_call(chosen):
    class Conditional(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.body = nn.Embedding(4, 3), mlp(6, 16, 9)

        def forward(self, t, label):
            return self.body(torch.cat([t, self.embedding(label)], dim=1))

    frozen, x = tx.ManifoldProjection(Conditional(), 3, backend=chosen).freeze(), normal(5, 9)
    arguments = {"context": (torch.tensor([0, 1, 2, 3, 1]),)}
    program = torch.export.export(frozen, (x,), arguments)
    assert torch.equal(program.module()(x, **arguments), frozen(x, **arguments))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_cast_keeps_a_closure_s_complex_numbers(dtype):
    decoder, spectrum = mlp(3, 12, 20), torch.fft.rfft(normal(20))

    def blur(points):
        return torch.fft.irfft(torch.fft.rfft(points) * spectrum)

    points = near(decoder, 4, 3, noise=0)[0]
    frozen = tx.ManifoldProjection(decoder, operator=blur).freeze().to(dtype)
    assert_close(frozen(blur(points).to(dtype)), points.to(dtype), atol=1e-3, rtol=0)
