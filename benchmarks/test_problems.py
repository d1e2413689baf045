"""Contexts, operators, weights and robust losses, on MNIST, beside the best Adam loop for each."""

import functools
from typing import Any, NamedTuple

import pytest
import torch
from torch.nn import functional

import thesis_ext as tx
from benchmarks import best_loop, decoders
from tests.projection.decoders import normal
from thesis_ext.projection.reference import adam_reference

ROWS = 200
LONG_RUN = 600


class Case(NamedTuple):
    title: str
    decoder: Any
    latent_shape: tuple[int, ...]
    x: torch.Tensor
    misfit: Any  # Of the decoder's points, written out as a user of the loop would.
    options: dict
    arguments: dict

    def objective(self, latents):
        misfit = self.misfit(self.decoder(latents, *self.arguments.get("context", ()))).flatten(1).sum(1)
        return (
            misfit + self.options["prior"] * latents.square().flatten(1).sum(1) if "prior" in self.options else misfit
        )

    def start(self):
        return torch.zeros(len(self.x), *self.latent_shape)

    def layer(self):
        return tx.ManifoldProjection(self.decoder, self.latent_shape, **self.options)


def conditional(trained, images, labels):
    title, decoder = "conditional VAE", trained("conditional")[0]
    return Case(title, decoder, (20,), images, lambda p: (p - images).square(), {}, {"context": (labels,)})


def _vae(trained, title, x, misfit, options, **arguments):
    return Case(f"VAE, {title}", trained("vae")[0], (20,), x, misfit, options, arguments)


def shared_matrix(trained, images, labels):
    matrix = normal(100, 784) / 10
    x, options = images @ matrix.T, {"operator": matrix, "prior": 0.1}
    return _vae(trained, "100 measurements, one matrix", x, lambda p: (p @ matrix.T - x).square(), options)


def own_matrices(trained, images, labels):
    matrices = normal(len(images), 100, 784) / 10

    def measure(points):
        return torch.bmm(points[:, None], matrices.mT)[:, 0]

    x, title = measure(images), "100 measurements, a matrix for each row"
    return _vae(trained, title, x, lambda p: (measure(p) - x).square(), {"prior": 0.1}, operator=matrices)


def super_resolution(trained, images, labels):
    def shrink(points):
        return functional.avg_pool2d(points.view(-1, 1, 28, 28), 4)

    x, options = shrink(images), {"operator": shrink, "prior": 1e-3}
    return _vae(trained, "4× super-resolution", x, lambda p: (shrink(p) - x).square(), options)


def _salt_and_pepper(images):
    return images.where(normal(*images.shape).abs() < 1.28, (normal(*images.shape, seed=2) > 0).float())  # 20%


def huber(trained, images, labels):
    x = _salt_and_pepper(images)

    def misfit(points):
        return 2 * functional.huber_loss(points, x, reduction="none", delta=0.1)

    return _vae(trained, "salt and pepper, Huber", x, misfit, {"loss": tx.Huber(0.1), "prior": 0.02})


def l1(trained, images, labels):
    x = _salt_and_pepper(images)
    return _vae(trained, "salt and pepper, L1", x, lambda p: (p - x).abs(), {"loss": "l1", "prior": 0.1})


def variances(trained, images, labels):
    deviations = 0.3 * normal(*images.shape).exp().clamp(0.3, 10)
    x, weight = images + deviations * normal(*images.shape, seed=2), deviations**-2
    return _vae(
        trained, "a variance for each pixel", x, lambda p: weight * (p - x).square(), {"prior": 1}, weight=weight
    )


def deep_sdf(trained, images, labels):
    decoder = trained("sdf")[0]
    torch.manual_seed(0)
    points, x = decoders.sample_field(decoders.signed_distances(images[:50]), 500)
    options, title = {"loss": "l1", "prior": 0.05}, "DeepSDF under L1, 500 points on each"
    return Case(title, decoder, (16,), x, lambda p: (p - x).abs(), options, {"context": (points,)})


def first_call(trained, images, labels):
    x, title = decoders.padded(images[:1]), "first call with init, a 4 × 8 × 8 latent"
    arguments = {"init": torch.zeros(1, 4, 8, 8)}
    return Case(title, trained("spatial")[0], (4, 8, 8), x, lambda p: (p - x).square(), {"prior": 1e-2}, arguments)


CASES = [conditional, shared_matrix, own_matrices, super_resolution, huber, l1, variances, deep_sdf, first_call]


@pytest.fixture(scope="module")
def prepared(trained, mnist):
    """For a case: itself, its best loop, the seconds spent tuning that, and a long run's mean objective."""

    @functools.cache
    def prepare(make):
        case = make(trained, mnist[1][:ROWS], mnist[3][:ROWS])
        ours = case.objective(case.layer().solve(case.x, **case.arguments).latents).mean().item()
        loop, seconds = best_loop.tune(case.objective, case.start(), ours)
        return case, loop, seconds, loop._replace(steps=LONG_RUN).run(case.objective, case.start()).mean().item()

    return prepare


@pytest.mark.parametrize("contender", ["thesis-ext", "best loop"])
@pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)
def test_problem(measure, prepared, make, contender):
    case, loop, seconds, long_run = prepared(make)
    title = f"Problems: {case.title}" + (f", {len(case.x)} images" if len(case.x) > 1 else "")
    if contender == "best loop":
        name = f"best loop, {loop}, tuned in {seconds:.1f} s"
        measure(title, name, lambda: loop.run(case.objective, case.start()), lambda found: _gap(found, long_run))
        return

    def check(result):
        found = case.objective(result.latents)
        torch.testing.assert_close(result.objective, found, atol=0, rtol=1e-3)
        assert found.mean() <= 1.01 * long_run
        return f"{_gap(found, long_run)}; {result.evaluations.float().mean():.0f} evaluations"

    make_layer = case.layer if make is first_call else functools.cache(case.layer)
    measure(title, contender, lambda: make_layer().solve(case.x, **case.arguments), check)


def _gap(objectives, long_run):
    return f"objective {objectives.mean().item() / long_run - 1:+.1%} from a long run's"


@pytest.mark.parametrize("contender", ["thesis-ext", "Adam, 300 steps at 0.05 from zero"])
def test_too_few_measurements(measure, trained, mnist, contender):
    """No prior is given. Adam's rate and its early stop are what keep its latents small."""
    decoder, images, matrix = trained("vae")[0], mnist[1][:ROWS], normal(25, 784) / 5
    x, layer = images @ matrix.T, tx.ManifoldProjection(decoder, operator=matrix)

    def adam():
        start = torch.zeros(ROWS, 20)
        return decoder(adam_reference(lambda t: decoder(t) @ matrix.T, x, start, [(300, 0.05)]))

    def check(points):
        error = (points - images).square().mean()
        assert contender != "thesis-ext" or error <= (adam() - images).square().mean()
        return f"pixel error {error:.4f}"

    run = (lambda: layer(x)) if contender == "thesis-ext" else adam
    measure(f"Problems: VAE, 25 measurements and no prior given, {ROWS} images", contender, run, check)
