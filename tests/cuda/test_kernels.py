"""The projection's ops against float64 references. Each test runs on the CPU kernels, the shim and a GPU."""

import math
import random

import pytest
import torch
from torch.testing import assert_close

from tests.cuda.problems import Problem, normal
from thesis_ext._ops import mlp as mlp_ops
from thesis_ext._ops import solve as solve_ops
from thesis_ext._ops.mlp import Activation, Dense, pack_mlp
from thesis_ext._ops.solve import RUNNING, Solution
from thesis_ext.projection.reference import adam_reference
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
    points, squares = mlp_ops.decode(*problem.mlp, problem.starts.to(device), problem.targets.to(device))
    assert_close(points.cpu(), problem.decode(problem.starts).float(), atol=1e-5, rtol=1e-5)
    assert_close(squares.cpu(), 2 * problem.values(problem.starts).float(), atol=1e-6, rtol=1e-4)
    assert torch.equal(mlp_ops.decode(*problem.mlp, problem.starts.to(device), None)[0], points)


@shapes
def test_the_gradient(device, sizes, rows):
    """Without its second moment, Adam's step is rate · 0.1 · gradient / 10⁻⁸: here the gradient of the distance."""
    problem = Problem(sizes, rows, device)
    starts = problem.starts.double().requires_grad_()
    (expected,) = torch.autograd.grad((2 * problem.values(starts)).sqrt().sum(), starts)
    method = problem.adam([(1, 0.0)])._replace(table=torch.tensor([[1e-7, 0.0, 0.0]], device=device))
    assert_close(problem.starts - problem.solve(method).latents, expected.float(), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("options", [{}, {"prior": 0.1, "bounds": (-0.5, 0.8)}], ids=["free", "bounded"])
def test_adam_follows_torch(device, activation, options):
    problem, stages = Problem((5, 37, 9), 6, device, [activation], activation), [(5, 0.05), (3, 0.01)]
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
    assert_close((latents - gradients).clamp(*options.get("bounds", (-math.inf, math.inf))), latents, atol=4e-3, rtol=0)


@pytest.mark.parametrize(("sizes", "rows"), [((2, 19, 3), 1100), ((9, 70, 150), 70), ((30, 400, 41), 40)], ids=str)
def test_a_row_does_not_depend_on_its_tile(device, sizes, rows):
    check_parts_against_whole(device, sizes, rows)


@pytest.mark.parametrize(("sizes", "rows"), [((2, 19, 3), 60_000), ((10, 300, 700, 784), 5000)], ids=str)
def test_more_jobs_than_a_large_gpu_holds_at_once(gpu, sizes, rows):
    check_parts_against_whole(gpu, sizes, rows)


def check_parts_against_whole(device, sizes, rows):
    problem = Problem(sizes, rows, device)
    problem.targets[1], problem.starts[2] = math.inf, math.nan
    for method in (problem.quasi_newton(6), problem.adam([(2, 0.1)])):
        whole = problem.solve(method)
        assert whole.statuses[1:3].tolist() == [Status.NOT_FINITE] * 2
        for part in (slice(1), slice(3, 6), slice(4, 17), slice(-1, None)):
            assert_close(tuple(problem.solve(method, part)), tuple(tensor[part] for tensor in whole), atol=0, rtol=0)


def test_each_start_is_solved_for_its_own_row(device):
    problem = Problem((3, 20, 11), 4, device)
    method, starts = problem.quasi_newton(4), normal(4, 3, 3)
    together = solve_ops.solve(*problem.mlp, *method, None, problem.targets.to(device), starts.to(device))
    for i in range(3):
        problem.starts = starts[:, i]
        assert_close(tuple(problem.solve(method)), tuple(tensor[:, i].cpu() for tensor in together), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("sizes", "groups", "rows"),
    [((3, 1), 1, 2), ((5, 9, 101), 1, 40), ((7, 3000), 4, 5), ((130, 48, 2100), 3, 35), ((2, 1030), 1030, 1)],
    ids=str,
)
def test_nearest(device, sizes, groups, rows):
    problem = Problem(sizes, rows, device, [Activation.IDENTITY], Activation.IDENTITY)
    indices = mlp_ops.nearest(*problem.mlp, problem.starts.to(device), groups).cpu()
    scores = problem.decode(problem.starts)
    assert torch.equal(indices // (sizes[-1] // groups), torch.arange(groups).expand(rows, -1))
    assert_close(scores.gather(1, indices), scores.view(rows, groups, -1).amin(2), atol=1e-5, rtol=0)


def test_nearest_gives_ties_to_the_first_and_survives_nan(device):
    bias = torch.ones(2400)
    bias[[700, 1100, 1199]], bias[1200:] = 0, math.inf
    mlp = pack_mlp([Dense(torch.zeros(2400, 2, device=device), bias.to(device))], backward=False)
    queries = torch.tensor([[1.0, 2.0], [math.nan, 0.0]], device=device)
    assert mlp_ops.nearest(*mlp, queries, 2).tolist() == [[700, 1200], [0, 1200]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dim", [2, 7, 40])
@pytest.mark.parametrize("solver", ["adam", "quasi_newton"])
def test_steps_reach_what_the_whole_solve_does(device, solver, dim, dtype):
    rows = 9
    problem = Problem((dim, 30, 60), rows, device)
    options = {"prior": 0.05, "bounds": (-0.6, 0.6)}
    method = problem.adam([(5, 0.05)], **options) if solver == "adam" else problem.quasi_newton(6, **options)
    expected = problem.solve(method)

    method = method._replace(table=method.table.to(dtype), bounds=method.bounds.to(dtype))
    _, *results = Solution.empty(problem.starts.to(device, dtype))
    results[-1].fill_(RUNNING)
    states = method.table.new_full((rows, method.state_size(dim)), math.nan)
    states[:, :dim] = problem.starts
    jobs = torch.arange(rows, device=device).flip(0)
    sizes = problem.targets.square().nansum(1).flip(0) / 2
    solve_ops.step(*method, dim, jobs, sizes.to(states), None, states, *results)
    for _ in range(8):  # More than enough: jobs that have stopped must stay as they are.
        latents = states[:, :dim].cpu().double().requires_grad_()
        values = problem.values(latents)
        (gradients,) = torch.autograd.grad(values.sum(), latents)
        solve_ops.step(
            *method, dim, jobs, *(t.detach().flip(0).to(states) for t in (values, gradients)), states, *results
        )
    assert_close(
        [states[:, :dim], *results], list(expected), atol=2e-4, rtol=1e-3, check_dtype=False, check_device=False
    )


def test_no_rows(device):
    problem = Problem((3, 8, 4), 0, device)
    assert problem.solve(problem.quasi_newton()).latents.shape == (0, 3)
    assert mlp_ops.decode(*problem.mlp, problem.starts.to(device), None)[0].shape == (0, 4)
    assert mlp_ops.nearest(*problem.mlp, problem.starts.to(device), 2).shape == (0, 2)
