"""The projection's ops against float64 references. Each test runs on the CPU kernels, the shim and a GPU."""

import math
import random

import pytest
import torch
from torch.testing import assert_close

from tests.cuda.problems import Problem, normal
from tests.projection.test_programs import Case
from thesis_ext._ops import decode as kernels
from thesis_ext._ops.decode import LossKind, Prior
from thesis_ext._ops.program import Activation, Dense, chain, pack
from thesis_ext.projection.losses import make_loss
from thesis_ext.projection.reference import QuasiNewtonReference, adam_reference
from thesis_ext.projection.result import Status

# Between them these take every height of register tile, sliced and whole products, weights and solver states inside and
# outside shared memory, and more jobs than the shim's device has slots.
SHAPES = [
    ((1, 1), 1),
    ((2, 19, 3), 900),
    ((1, 75, 75, 75, 2), 5),
    ((8, 128, 128, 64), 33),
    ((5, 2050, 7), 3),
    ((40, 33, 129), 9),
    ((10, 300, 700, 784), 35),
    ((3, *[6] * 70, 5), 2),
]


def random_shape(seed):
    draw = random.Random(seed)
    return [round(2 ** draw.uniform(0, 8)) for _ in range(draw.randint(2, 5))], round(2 ** draw.uniform(0, 6))


SHAPES += map(random_shape, range(8))
shapes = pytest.mark.parametrize(("sizes", "rows"), SHAPES, ids=lambda value: str(value)[:24])


@shapes
def test_decode(device, sizes, rows):
    problem = Problem(sizes, rows, device)
    points, distances, values = problem.measure(problem.starts)
    assert_close(points.cpu(), problem.decode(problem.starts).float(), atol=1e-5, rtol=1e-5)
    assert_close(values.cpu(), problem.values(problem.starts).float(), atol=1e-6, rtol=1e-4)
    assert_close(distances.square(), values)
    assert torch.equal(kernels.decode(problem.packed, problem.starts.to(device)), points)


def check_the_gradient(problem, prior=None):
    """Without its second moment, Adam's step is rate · 0.1 · gradient / 10⁻⁸: here that of the objective's root."""
    starts = problem.starts.double().requires_grad_()
    values = problem.values(starts) + (0 if prior is None else (prior[0] * (starts - prior[1]).square()).sum(1))
    (expected,) = torch.autograd.grad(values.sqrt().sum(), starts)
    solver = problem.solver("adam", schedule=torch.tensor([[1e-7, 0.0, 0.0]]), max_evaluations=2)
    if prior is not None:
        solver = solver._replace(prior=Prior(*(tensor.to(problem.device) for tensor in prior)))
    assert_close(problem.measure(problem.starts, solver.prior)[2].cpu(), values.float(), atol=1e-6, rtol=1e-4)
    assert_close(problem.starts - problem.solve(solver).latents, expected.float(), atol=1e-5, rtol=1e-3)


@shapes
def test_the_gradient(device, sizes, rows):
    check_the_gradient(Problem(sizes, rows, device))


@pytest.mark.parametrize("kind", LossKind, ids=lambda kind: kind.name)
@pytest.mark.parametrize("shared", [False, True])
def test_each_loss_with_weights_and_a_prior(device, kind, shared):
    problem, rows = Problem((5, 20, 37), 9, device), 1 if shared else 9
    problem.loss, problem.weights = make_loss(kind, 0.05), normal(rows, 37).exp()
    problem.targets.clamp_(*problem.loss.domain or (-math.inf, math.inf))
    check_the_gradient(problem, (normal(rows, 5, seed=1).exp(), normal(rows, 5, seed=2)))


@pytest.mark.parametrize("backend", ["cpu"])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("outputs", "cells"), [(1, 1), (16, 32), (37, 19), (70, 5)])
def test_a_row_s_own_operator(device, outputs, cells, shared):
    problem = Problem((3, 9, outputs), 7, device)
    problem.operators = normal(1 if shared else 7, cells, outputs) / outputs**0.5
    problem.targets, problem.weights = normal(7, cells, seed=2), normal(7, cells, seed=3).exp()
    problem.targets[:, 1::3] = math.nan
    check_the_gradient(problem)


@pytest.mark.parametrize(
    ("sizes", "diagonal"), [((5, 5, 21), [0]), ((3, 9, 70, 70), [2]), ((6, 6, 6, 9, 9), [0, 1, 3])]
)
def test_diagonal_layers(device, sizes, diagonal):
    check_the_gradient(Problem(sizes, 19, device, diagonal=diagonal))


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("options", [{}, {"prior": 0.1, "bounds": (-0.5, 0.8)}], ids=["free", "bounded"])
def test_adam_follows_torch(device, activation, options):
    hidden = Activation.TANH if activation == Activation.EXP else activation  # exp(exp(x)) outgrows float32's digits.
    problem, stages = Problem((5, 37, 9), 6, device, [hidden], activation), [(5, 0.05), (3, 0.01)]
    problem.starts.clamp_(-0.5, 0.8)
    found = problem.solve(problem.adam(stages, **options))
    expected = adam_reference(problem.decode, problem.targets.double(), problem.starts.double(), stages, **options)
    assert_close(found.latents, expected.float(), atol=1e-4, rtol=0)
    assert_close(found.values, problem.values(expected, options.get("prior", 0)).float(), atol=1e-6, rtol=1e-3)
    assert (found.evaluations == 9).all()


@pytest.mark.parametrize("dim", [1, 4, 5, 16, 37])
@pytest.mark.parametrize("options", [{"dense": False}, {"prior": 0.1, "bounds": (-0.3, 0.4)}], ids=["free", "bounded"])
def test_quasi_newton_ends_where_the_gradient_vanishes(device, dim, options):
    problem = Problem((dim, 50 + dim, 3 * dim + 8), 5, device, [Activation.SILU], Activation.IDENTITY)
    found = problem.solve(problem.quasi_newton(**options))
    latents = found.latents.double().requires_grad_()
    values = problem.values(latents, options.get("prior", 0))
    (gradients,) = torch.autograd.grad(values.sum(), latents)
    assert (found.statuses == Status.CONVERGED).all()
    assert_close(found.values, values.float(), atol=0, rtol=1e-4)
    assert_close(
        (latents - gradients / 2).clamp(*options.get("bounds", (-math.inf, math.inf))), latents, atol=4e-3, rtol=0
    )


@pytest.mark.parametrize(("sizes", "rows"), [((2, 19, 3), 1100), ((9, 70, 150), 70), ((30, 400, 41), 40)], ids=str)
def test_a_row_does_not_depend_on_its_tile(device, sizes, rows):
    check_parts_against_whole(device, sizes, rows)


@pytest.mark.heavy
@pytest.mark.parametrize(("sizes", "rows"), [((2, 19, 3), 60_000), ((10, 300, 700, 784), 5000)], ids=str)
def test_more_jobs_than_a_large_gpu_holds_at_once(gpu, sizes, rows):
    check_parts_against_whole(gpu, sizes, rows)


@pytest.mark.parametrize(
    ("seed", "sites", "rows"), [(4, 7, 70), (5, 150, 5), pytest.param(2, 16_384, 2, marks=pytest.mark.heavy)]
)
def test_a_row_with_many_sites_does_not_depend_on_its_tile(device, seed, sites, rows):
    case = Case(seed, rows, device, length=4, widest=4 if sites > 1000 else 12, sites=sites)
    whole = case.in_kernels(case.packed)
    for found, expected in zip(whole, case.in_float64(), strict=True):
        assert_close(found.double(), expected, atol=2e-5 * expected.abs().max().item(), rtol=0)
    assert_close(case.in_kernels(case.packed, slice(1, 2)), [tensor[1:2] for tensor in whole], atol=0, rtol=0)


def check_parts_against_whole(device, sizes, rows):
    problem = Problem(sizes, rows, device)
    problem.targets[1], problem.starts[2] = math.inf, math.nan
    for method in (problem.quasi_newton(6), problem.adam([(2, 0.1)])):
        whole = problem.solve(method)
        assert whole.statuses[1:3].tolist() == [Status.NOT_FINITE] * 2
        for part in (slice(1), slice(3, 6), slice(4, 17), slice(-1, None)):
            assert_close(
                tuple(problem.solve(method, part)),
                tuple(tensor[part] for tensor in whole),
                atol=0,
                rtol=0,
                equal_nan=True,
            )


@pytest.mark.parametrize("pause", [None, 2])
def test_each_row_keeps_its_best_start(device, pause):
    """With a pause, the start that leads there goes on as if it had never stopped."""
    problem, starts = Problem((3, 20, 11), 300, device), normal(300, 3, 3)
    solver, alone, at_pause = problem.quasi_newton(6), [], []
    for problem.starts in starts.unbind(1):
        alone.append(problem.solve(solver))
        at_pause.append(problem.solve(problem.quasi_newton(pause or 6)))
    problem.starts = starts
    descent = problem.begin(solver)
    if pause:
        descent.search(problem.packed, problem.observed(), pause)
        descent.keep_best()
    descent.search(problem.packed, problem.observed())
    found, (values, order) = problem.finish(descent), torch.stack([each.values for each in at_pause]).sort(0)
    clear, winners = values[1] - values[0] > 1e-5, (order[0], torch.arange(300))
    assert clear.sum() > 250
    assert torch.equal(found.latents[clear], torch.stack([each.latents for each in alone])[winners][clear])
    early, late = (torch.stack([each.evaluations for each in runs]) for runs in (at_pause, alone))
    assert torch.equal(found.evaluations[clear], (early.sum(0) + (late - early)[winners])[clear].int())


def test_a_recheck_goes_on_with_the_rows_whose_objective_has_changed(device):
    problem = Problem((3, 20, 30), 40, device)
    solver = problem.quasi_newton(tolerance=1e-4)
    descent = problem.begin(solver)
    descent.search(problem.packed, problem.observed())
    before = problem.finish(descent)
    problem.targets[::3] += 0.02
    assert descent.recheck(problem.measure(before.latents)[2])
    assert descent.running().tolist() == list(range(0, 40, 3))
    descent.search(problem.packed, problem.observed())
    assert_close(problem.finish(descent).values, problem.solve(solver).values, atol=0, rtol=1e-3)


@pytest.mark.parametrize(
    ("sizes", "groups", "rows"),
    [((3, 1), 1, 2), ((5, 9, 101), 1, 40), ((7, 3000), 4, 5), ((130, 48, 2100), 3, 35), ((2, 1030), 1030, 1)],
    ids=str,
)
def test_nearest(device, sizes, groups, rows):
    problem = Problem(sizes, rows, device, [Activation.IDENTITY], Activation.IDENTITY)
    indices = kernels.nearest(problem.packed, problem.starts.to(device), groups).cpu()
    scores = problem.decode(problem.starts)
    assert torch.equal(indices // (sizes[-1] // groups), torch.arange(groups).expand(rows, -1))
    assert_close(scores.gather(1, indices), scores.view(rows, groups, -1).amin(2), atol=1e-5, rtol=0)


def test_nearest_gives_ties_to_the_first_and_survives_nan(device):
    bias = torch.ones(2400)
    bias[[700, 1100, 1199]], bias[1200:] = 0, math.inf
    packed = pack(chain([Dense(torch.zeros(2400, 2, device=device), bias.to(device))]), backward=False)
    queries = torch.tensor([[1.0, 2.0], [math.nan, 0.0]], device=device)
    assert kernels.nearest(packed, queries, 2).tolist() == [[700, 1200], [0, 1200]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dim", [2, 7, 40])
@pytest.mark.parametrize("solver", ["adam", "quasi_newton"])
def test_steps_reach_what_the_whole_solve_does(device, solver, dim, dtype):
    problem = Problem((dim, 30, 60), 9, device)

    def make(dtype):
        options = {"prior": 0.05, "bounds": (-0.6, 0.6), "dtype": dtype}
        return problem.adam([(5, 0.05)], **options) if solver == "adam" else problem.quasi_newton(5, **options)

    latents, _, *counts = problem.solve(make(torch.float32))
    assert_close(problem.solve_in_steps(make(dtype), 8), [latents, *counts], atol=2e-4, rtol=1e-3, check_dtype=False)


@pytest.mark.parametrize("bounds", [None, (-0.4, 0.5)])
@pytest.mark.parametrize("case", ["smooth", "kinks", "mixed units"])
@pytest.mark.parametrize("dim", [2, 11])
def test_quasi_newton_takes_the_steps_of_its_reference(device, dim, case, bounds):
    problem = Problem((dim, 30, 40), 4, device, [Activation.LEAKY_RELU if case == "kinks" else Activation.TANH])
    if case == "mixed units":
        problem.layers[0].weight[:, 0] /= 300
    solver = problem.quasi_newton(30, tolerance=1e-3, bounds=bounds, dtype=torch.float64)
    if bounds:
        bounds = tuple(solver.method.bounds[:, 0].tolist())
    for row, (latent, evaluations, status) in enumerate(zip(*problem.solve_in_steps(solver, 30), strict=True)):

        def evaluate(latent, row=row):
            values, sensitivities, gradients = problem.evaluate(latent.expand(4, -1))
            return values[row].item(), sensitivities[row].item(), gradients[row]

        reference = QuasiNewtonReference(evaluate, problem.preconditioner().double(), 1e-3, bounds)
        expected, *counts = reference.solve(problem.starts[row].double(), 30)
        assert [evaluations, status == Status.CONVERGED] == counts
        assert_close(latent, expected, atol=1e-6, rtol=1e-6)


def test_no_rows(device):
    problem = Problem((3, 8, 4), 0, device, last=Activation.IDENTITY)
    assert problem.solve(problem.quasi_newton()).latents.shape == (0, 3)
    assert kernels.decode(problem.packed, problem.starts.to(device)).shape == (0, 4)
    assert kernels.nearest(problem.packed, problem.starts.to(device), 2).shape == (0, 2)
