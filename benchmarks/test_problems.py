"""Trained decoders, contexts, operators, weights and robust losses, beside the best Adam loop for each."""

import functools
import os
from typing import NamedTuple

import pytest
import torch

import thesis_ext as tx
from benchmarks import best_loop, cases, decoders, in_jax, peers, untuned
from tests.projection.decoders import mlp, normal
from thesis_ext.projection.reference import adam_reference

ROWS, POINTS = 1000, 8
SECTION = "Trained decoders" + ", with AVX2 alone" * (os.environ.get("THESIS_EXT_ISA") == "avx2")
FIELDS = (cases.siren, cases.deep_sdf)  # Their loops take longest to tune.
IN_OTHER_MINIMA = pytest.mark.xfail(reason="a few shapes end in worse local minima, which puts the mean 1.4% too high")


class Prepared(NamedTuple):
    case: cases.Case
    loop: best_loop.Loop
    seconds_of_tuning: float
    long_run: torch.Tensor  # The objectives of the first rows after 600 steps of the loop.


@pytest.fixture(scope="module")
def prepare(remember):
    def run(case, sample_rows=None):
        start, ours = case.starter()(case.x), case.objective(case.layer().solve(case.x, **case.arguments).latents)

        def search():
            rows = slice(sample_rows)
            sample = sample_rows and (case.rows(rows).objective, start[rows], ours[rows].mean().item())
            loop, seconds = best_loop.tune(case.objective, start, ours.mean().item(), sample)
            return loop, seconds, loop._replace(steps=600).run(case.rows(slice(200)).objective, start[:200])

        return Prepared(case, *remember((case.title, ours.tolist()), search))

    return run


@pytest.fixture(scope="module")
def prepared(prepare, trained, mnist):
    rows = mnist[1][:ROWS], mnist[3][:ROWS]
    return functools.cache(lambda make: prepare(make(trained, *rows), 8 if make in FIELDS else 64))


@pytest.fixture(scope="module", params=untuned.CASES, ids=lambda make: make.__name__)
def untuned_problem(request, prepare):
    torch.manual_seed(0)
    return prepare(request.param())


def describe(objectives):
    assert objectives.isfinite().all()
    return f"objective {objectives.mean():.4g}"


def gap(objectives, long_run):
    return (objectives[: len(long_run)].mean() / long_run.mean()).item() - 1


def check_ours(case, results, long_run=None):
    latents, objective, evaluations = (
        torch.cat([getattr(result, name) for result in results]) for name in ("latents", "objective", "evaluations")
    )
    torch.testing.assert_close(objective, case.objective(latents), atol=0, rtol=1e-3)
    quality = f"{describe(objective)}; {evaluations.float().mean():.0f} evaluations"
    return quality if long_run is None else f"{quality}; {gap(objective, long_run):+.1%} from a long run"


def batches():
    for make in cases.CASES:
        usual = ["usual loop"] * (make in (cases.thesis, cases.vae))
        for contender in ["frozen", "not frozen", "first call", "best loop", *usual]:
            marks = [IN_OTHER_MINIMA] if make is cases.deep_sdf and "loop" not in contender else []
            yield pytest.param(make, contender, id=f"{make.__name__}-{contender}", marks=marks)


@pytest.mark.parametrize(("make", "contender"), list(batches()))
def test_batch(measure, prepared, make, contender):
    case, loop, seconds, long_run = prepared(make)
    title, starter = f"{SECTION}: {case.title}, batch {len(case.x):,}", case.starter()
    if contender == "best loop":
        name = f"best loop, {loop}, tuned in {seconds:.0f} s"
        measure(title, name, lambda: loop.run(case.objective, starter(case.x)), describe)
    elif contender == "usual loop":
        adam = peers.TUNED
        run = peers.eager(case.decoder, *adam.spread(case.x, *case.latent_shape), adam)
        measure(title, f"usual loop, {adam}", run, lambda distances: describe(distances.square()), once=True)
    else:
        warm = case.layer().freeze() if contender == "frozen" else case.layer()
        layer = case.layer if contender == "first call" else lambda: warm
        run = lambda: [layer().solve(case.x, **case.arguments)]  # noqa: E731
        check = functools.partial(check_ours, case, long_run=long_run)
        (result,) = measure(title, f"thesis-ext, {contender}", run, check)
        assert gap(result.objective, long_run) <= 0.01


@pytest.mark.parametrize("contender", ["thesis-ext", "best loop"])
def test_untuned(measure, untuned_problem, contender):
    case, loop, _, long_run = untuned_problem
    title, layer, start = f"Untuned problems: {case.title}, batch {len(case.x)}", case.layer(), case.starter()(case.x)
    if contender == "best loop":
        measure(title, f"best loop, {loop}", lambda: loop.run(case.objective, start), describe)
    else:
        check = functools.partial(check_ours, case, long_run=long_run)
        (result,) = measure(title, contender, lambda: [layer.solve(case.x, **case.arguments)], check)
        assert result.fused == ("autograd" not in case.title)


@pytest.mark.parametrize(
    ("contender", "effort"),
    [
        *(("thesis-ext", tolerance) for tolerance in (0.1, 0.03, 0.01, 0.003, None)),
        *(("best loop", steps) for steps in (3, 6, 12, 24, 48)),
        *(("usual loop", (steps, restarts)) for steps, restarts in [(30, 1), (60, 1), (100, 1), (100, 2), (100, 4)]),
    ],
    ids=str,
)
def test_objective_against_time(measure, remember, trained, mnist, contender, effort):
    case = cases.thesis(trained, mnist[1][:250], None)
    if contender == "best loop":
        starter = case.starter()
        start = starter(case.x)
        loop = remember((effort, start.tolist()), lambda: best_loop.with_steps(effort, case.objective, start))
        run = lambda: loop.run(case.objective, starter(case.x))  # noqa: E731
    elif contender == "usual loop":
        adam = peers.TUNED._replace(steps=effort[0], restarts=effort[1])
        distances = peers.eager(case.decoder, *adam.spread(case.x, 10), adam)
        run = lambda: distances().square()  # noqa: E731
    else:
        layer = case._replace(options=case.options | {"solver": tx.QuasiNewtonSolver(tol=effort)}).layer()
        run = lambda: layer.solve(case.x).objective  # noqa: E731
    measure(f"Plot: {case.title}, 250 MNIST images", f"{contender}, {effort}", run, describe)


@pytest.mark.parametrize("contender", ["frozen", "not frozen", "best loop", "best loop in JAX"])
@pytest.mark.parametrize("make", [cases.thesis, cases.vae, cases.wide, *cases.COMMON], ids=lambda make: make.__name__)
def test_one_point(measure, prepared, make, contender):
    """Points come one at a time. The loop is the one that was tuned on the batch."""
    case, loop, *_ = prepared(make)
    points, starter = [case.rows(slice(row, row + 1)) for row in range(POINTS)], case.starter()
    time_it = functools.partial(measure, f"One point: {case.title}", scale=1 / POINTS, memory=False)

    def eager():
        return torch.cat([loop.run(point.objective, starter(point.x)) for point in points])

    def check_jax(objectives):
        assert objectives.mean().item() == pytest.approx(eager().mean().item(), rel=0.03)
        return describe(objectives)

    if contender == "best loop":
        time_it(contender, eager, describe)
    elif contender == "best loop in JAX":
        solve = in_jax.compiled_loop(points[0], loop)
        time_it(contender, lambda: torch.cat([solve(point, starter(point.x)) for point in points]), check_jax)
    else:
        layer = case.layer().freeze() if contender == "frozen" else case.layer()
        run = lambda: [layer.solve(point.x, **point.arguments) for point in points]  # noqa: E731
        time_it(f"thesis-ext, {contender}", run, functools.partial(check_ours, case.rows(slice(POINTS))))


TRAINED_THROUGH = {
    "10-300-700-784": decoders.thesis_decoder,
    "20-400-784": decoders.vae_decoder,
    "8-128-256-784": lambda: mlp(8, 128, 256, 784, activation=torch.nn.SiLU).append(torch.nn.Sigmoid()),
}


@pytest.mark.parametrize("contender", ["thesis-ext", "20 inner Adam steps"])
@pytest.mark.parametrize("name", TRAINED_THROUGH)
def test_training_through_the_layer(measure, mnist, name, contender):
    """Each step projects a batch, and moves the weights down its squared error. The fit is that of the test images."""
    decoder, steps = TRAINED_THROUGH[name](), 100
    layer, optimizer = tx.ManifoldProjection(decoder), torch.optim.Adam(decoder.parameters(), 1e-3, fused=True)

    def inner_loop(x):
        latents = x.new_zeros(len(x), *layer.latent_shape).requires_grad_()
        inner = torch.optim.Adam([latents], 0.4, betas=(0.6, 0.9), fused=True)
        for _ in range(20):
            (latents.grad,) = torch.autograd.grad((decoder(latents) - x).square().sum(), latents)
            inner.step()
        return decoder(latents.detach())

    def train():
        for x in mnist[0][: 128 * steps].split(128):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(layer(x) if contender == "thesis-ext" else inner_loop(x), x).backward()
            optimizer.step()

    def check(_):
        return describe(layer.solve(mnist[1][:500]).objective)

    measure(f"Training through the layer: {name}, a step of 128", contender, train, check, 1 / steps, once=True)


@pytest.mark.parametrize("contender", ["thesis-ext", "Adam, 300 steps at 0.05 from zero"])
def test_too_few_measurements(measure, trained, mnist, contender):
    """No prior is given. Adam's rate and its early stop are what keep its latents small."""
    decoder, images, matrix = trained("vae")[0], mnist[1][:200], normal(25, 784) / 5
    x, layer = images @ matrix.T, tx.ManifoldProjection(decoder, operator=matrix)

    def adam():
        start = torch.zeros(200, 20)
        return decoder(adam_reference(lambda t: decoder(t) @ matrix.T, x, start, [(300, 0.05)]))

    def check(points):
        error = (points - images).square().mean()
        assert contender != "thesis-ext" or error <= (adam() - images).square().mean()
        return f"pixel error {error:.4f}"

    run = (lambda: layer(x)) if contender == "thesis-ext" else adam
    measure("Trained decoders: VAE, 25 measurements and no prior given, batch 200", contender, run, check)
