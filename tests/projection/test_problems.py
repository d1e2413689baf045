"""Contexts, weights, losses, operators and priors, alone and together, against answers found another way."""

import copy
import functools
import math

import numpy as np
import pytest
import scipy.optimize
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import thesis_ext as tx
from tests.projection.decoders import Formula, mlp, near, normal

PARTS = ["context", "weight", "huber", "l1", "poisson", "matrix", "function", "matrices", "prior", "mask", "bounds"]
MIXTURES = [
    "context weight huber matrices prior mask bounds",
    "weight l1 matrix prior mask",
    "context weight poisson prior mask bounds",
    "weight huber function prior bounds",
]
DIM, OUTPUTS, CELLS, ROWS = 3, 24, 18, 4


class Case:
    """A problem made of the named parts, with its objective written out."""

    def __init__(self, parts, wrap=lambda decoder: decoder, dtype=torch.float32):
        self.parts, draw = parts.split(), functools.partial(normal, dtype=dtype)
        self.network = mlp(DIM + 2 * self.has("context"), 20, OUTPUTS).append(nn.Softplus()).to(dtype)
        self.network[2].weight.data *= 3
        self.options, self.arguments, truth = {}, {}, draw(ROWS, DIM) / 2
        self.decoder = wrapped = wrap(self.network)
        if self.has("context"):
            self.decoder = lambda t, c: wrapped(torch.cat([t, c], dim=1))
            self.arguments["context"] = (draw(ROWS, 2, seed=2),)
        if self.has("matrix"):
            self.options["operator"] = draw(CELLS, OUTPUTS, seed=3) / 4
        if self.has("function"):
            self.options["operator"] = lambda points: functional.avg_pool1d(points[:, None], 2)
        if self.has("matrices"):
            self.arguments["operator"] = draw(ROWS, CELLS, OUTPUTS, seed=3) / 4
        x = self.predict(truth).detach()
        self.x = x + 0.02 * draw(*x.shape, seed=4)
        if self.has("weight"):
            self.arguments["weight"] = draw(*x.shape, seed=5).div(2).exp()
        if self.has("mask"):
            self.arguments["mask"] = draw(*x.shape, seed=6) < 1
        if self.has("prior"):
            self.options["prior"] = torch.tensor([0.01, 0.05, 0.02], dtype=dtype)
            self.arguments["prior_mean"] = draw(ROWS, DIM, seed=7) / 4
        if self.has("bounds"):
            self.options["bounds"] = (-0.4, 0.5)
        for name, loss in {"huber": tx.Huber(0.015), "l1": "l1", "poisson": self.poisson}.items():
            if self.has(name):
                self.options["loss"] = loss

    def has(self, part):
        return part in self.parts

    @staticmethod
    def poisson(rate, counts):
        return rate - counts * rate.log()

    def predict(self, latents):
        points = self.decoder(latents, *self.arguments.get("context", ()))
        operator = self.options.get("operator", self.arguments.get("operator"))
        return (
            points
            if operator is None
            else operator(points)
            if callable(operator)
            else (operator @ points[..., None])[..., 0]
        )

    def objective(self, latents):
        predictions = self.predict(latents)
        cells = functional.mse_loss(predictions, self.x, reduction="none")
        if self.has("huber"):
            cells = 2 * functional.huber_loss(predictions, self.x, reduction="none", delta=0.015)
        if self.has("l1") or self.has("poisson"):
            cells = (predictions - self.x).abs() if self.has("l1") else self.poisson(predictions, self.x)
        total = (cells * self.arguments.get("weight", 1) * self.arguments.get("mask", 1)).flatten(1).sum(1)
        return total + (self.options.get("prior", 0) * (latents - self.arguments.get("prior_mean", 0)) ** 2).sum(1)

    def layer(self, **options):
        return tx.ManifoldProjection(self.decoder, DIM, **self.options | options)

    def solve(self, init=None, **options):
        return self.layer(**options).solve(self.x, init=init, **self.arguments)

    def adam(self, start, steps, rate, decay=1.0):
        latents = start.clone().requires_grad_()
        optimizer = torch.optim.Adam([latents], lr=rate)
        for _ in range(steps):
            values = self.objective(latents)
            (latents.grad,) = torch.autograd.grad((values if self.has("poisson") else values.sqrt()).sum(), latents)
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= decay
            latents.data.clamp_(*self.options.get("bounds", (-math.inf, math.inf)))
        return latents.detach()


@functools.cache
def least_objectives(parts):
    with torch.device("cpu"):
        case = Case(parts)
        return case.objective(case.adam(torch.zeros(ROWS, DIM), 300, 0.1, decay=0.98)).detach()


@pytest.mark.parametrize("parts", PARTS + MIXTURES)
def test_the_answer_minimises_the_stated_objective(path, parts):
    case = Case(parts, path)
    result = case.solve()
    assert result.converged.all()
    assert result.fused == (path.fused and not case.has("poisson")) or case.has("matrices")
    assert_close(result.objective, case.objective(result.latents), atol=1e-6, rtol=1e-4)
    assert (result.objective.cpu() <= least_objectives(parts) * (1.0001 if case.has("poisson") else 1.005)).all()
    assert_close(result.points, case.decoder(result.latents, *case.arguments.get("context", ())))
    residuals = (case.predict(result.latents) - case.x) * case.arguments.get("mask", 1)
    assert_close(result.distance, residuals.flatten(1).norm(dim=1))


@pytest.mark.parametrize("parts", PARTS + MIXTURES)
def test_adam_follows_torch_optim(path, parts):
    case, init = Case(parts, path), normal(ROWS, DIM, seed=9).clamp(-0.3, 0.3)
    result = case.solve(init, solver=tx.AdamSolver([(10, 0.03)]))
    assert_close(result.latents, case.adam(init, 10, 0.03), atol=1e-4, rtol=0)
    assert case.solve(solver=tx.AdamSolver([(2, 0.03)]), starts=2).evaluations.tolist() == [6] * ROWS


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("parts", PARTS + MIXTURES)
def test_every_gradient_agrees_with_finite_differences(parts):
    case = Case(parts, dtype=torch.float64)
    named = {"x": case.x, "weights": case.network[0].weight, **case.options, **case.arguments}
    named["context"] = named.get("context", [None])[0]
    inputs = {name: t.requires_grad_() for name, t in named.items() if torch.is_tensor(t) and t.is_floating_point()}
    result = case.solve()
    seeds = [normal(*tensor.shape, seed=8, dtype=torch.float64) for tensor in result[:4]]

    def summary(found):
        return torch.stack([(tensor * seed).sum() for tensor, seed in zip(found, seeds, strict=False)])

    step, tolerance = (1e-5, 2e-3) if case.has("l1") else (1e-6, 1e-4)
    exact = [
        torch.autograd.grad(total, list(inputs.values()), retain_graph=True, materialize_grads=True)
        for total in summary(result)
    ]
    starts = result.latents.detach()[:, None]
    if case.has("l1"):  # One start may stall at a kink, 1e-6 short of the minimum: too far for a difference.
        starts = starts + 1e-4 * normal(ROWS, 6, DIM, dtype=torch.float64)
    for index, (name, tensor) in enumerate(inputs.items()):
        direction, sides = normal(*tensor.shape, seed=index, dtype=torch.float64), []
        for move in (step, -2 * step, step):
            tensor.data += move * direction
            with torch.no_grad():
                sides.append(summary(case.solve(starts)))
        slopes = torch.stack([(gradients[index] * direction).sum() for gradients in exact])
        assert_close(slopes, (sides[0] - sides[1]) / (2 * step), atol=tolerance, rtol=tolerance, msg=name)


@pytest.mark.parametrize(("dim", "outputs"), [(1, 5), (3, 20), (8, 200)])
def test_l1_on_a_linear_decoder_is_a_linear_programme(path, dim, outputs):
    decoder, x = mlp(dim, outputs), normal(3, outputs) ** 3
    result = tx.ManifoldProjection(path(decoder), loss="l1").solve(x)
    weight, bias = (parameter.detach().cpu().double().numpy() for parameter in decoder.parameters())
    matrix, signs = (
        np.hstack([weight, np.eye(outputs), -np.eye(outputs)]),
        [(None, None)] * dim + [(0, None)] * 2 * outputs,
    )
    for row, found in zip(x.cpu().numpy(), result.objective.tolist(), strict=True):
        exact = scipy.optimize.linprog([0] * dim + [1] * 2 * outputs, A_eq=matrix, b_eq=row - bias, bounds=signs)
        assert found == pytest.approx(exact.fun, rel=1e-3)


@pytest.mark.parametrize("loss", ["l1", tx.Huber(0.01)], ids=str)
def test_a_wild_cell_does_not_move_a_robust_fit(path, loss):
    decoder = mlp(2, 30, 40)
    clean, _ = near(decoder, 20, 2, noise=0)
    x = clean.index_fill(1, torch.tensor([3, 17]), 1000.0)
    assert_close(tx.ManifoldProjection(path(decoder), loss=loss)(x), clean, atol=0.02, rtol=0)


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_the_size_of_the_weights_does_not_matter(path, scale):
    decoder, weight = mlp(4, 30, 25), normal(25).exp()
    layer, (x, init) = tx.ManifoldProjection(path(decoder)), near(decoder, 10, 4)
    for start in (None, init):
        usual, scaled = (layer.solve(x, init=start, weight=each) for each in (weight, scale * weight))
        assert_close(scaled.objective / scale, usual.objective, atol=0, rtol=1e-3)


def test_a_cell_of_no_weight_is_as_good_as_hidden(path):
    decoder, seen = mlp(2, 12, 15), normal(6, 15) < 0.7
    layer, (x, _) = tx.ManifoldProjection(path(decoder)), near(decoder, 6, 2)
    seen[0] = False
    weighted, masked = layer.solve(x, weight=seen.float()), layer.solve(x, seen, weight=seen / seen)
    assert weighted.status[0] == masked.status[0] == tx.Status.INVALID_INPUT
    assert_close(weighted.points, masked.points, atol=1e-3, rtol=0, equal_nan=True)


@pytest.mark.parametrize("offset", [0.0, -50.0, 1000.0])
def test_a_loss_that_sums_over_its_row(offset):
    case = Case("poisson mask")
    expected = case.solve()
    case.options["loss"] = lambda rate, counts: case.poisson(rate, counts).sum(1) + offset
    case.arguments["weight"] = torch.tensor([[1.0], [2.0], [3.0], [4.0]])
    result = case.solve()
    assert_close(result.points, expected.points, atol=5e-3, rtol=0)
    assert_close(result.objective, (expected.objective + offset) * case.arguments["weight"][:, 0])


def test_a_feature_loss_runs_in_eval_mode_and_gets_its_gradient():
    class Features(nn.Sequential):
        def forward(self, prediction, x):
            return (super().forward(prediction) - super().forward(x)).square().sum(1)

    decoder, loss = mlp(2, 9, 12).double(), Features(*mlp(12, 7), nn.Dropout(), nn.Tanh()).double()
    x, _ = near(decoder, 3, 2)
    result = tx.ManifoldProjection(decoder, loss=loss).solve(x)
    direct = copy.deepcopy(loss).eval()
    expected = direct(result.points.detach(), x)
    assert_close(result.objective, expected)
    found = torch.autograd.grad(result.objective.sum(), loss[0].weight)
    assert_close(found, torch.autograd.grad(expected.sum(), direct[0].weight))


@pytest.mark.parametrize("batch", [(), (5,), (2, 3), (0,)], ids=str)
def test_each_shape_has_its_own_query_points(batch):
    def circle(t, points):
        return (points - t[:, None, :2]).norm(dim=2) - t[:, 2:]

    truth, points = normal(*batch, 3) / 3, normal(*batch, 40, 2, seed=2)
    x = (points - truth[..., None, :2]).norm(dim=-1) - truth[..., 2:]
    layer = tx.ManifoldProjection(circle, 3, loss="l1")
    assert_close(layer.solve(x, context=points).latents, truth, atol=1e-3, rtol=0)


def test_labels_stay_with_their_rows_through_chunks_and_starts(monkeypatch):
    monkeypatch.setattr("thesis_ext.projection.backends.WORKING_BYTES", 4000)
    embedding, network, labels = nn.Embedding(5, 4), mlp(6, 20, 15), torch.arange(37) % 5

    def decoder(t, label):
        return network(torch.cat([t, embedding(label)], dim=1))

    x = decoder(normal(37, 2) / 2, labels).detach()
    assert tx.ManifoldProjection(decoder, 2).solve(x, context=(labels,)).distance.max() < 1e-4


def test_the_best_of_several_given_starts_is_kept():
    layer, x = tx.ManifoldProjection(Formula(lambda t: (t, t**2)), 1), torch.tensor([[0.1, 2.0], [-0.1, 2.0]])
    both = torch.tensor([[-1.0], [1.0]])
    assert_close(layer.solve(x, init=both).latents, torch.tensor([[-1.208], [1.208]]), atol=1e-3, rtol=0)
    assert_close(
        layer.solve(x, init=both.expand(2, 2, 1)).latents, torch.tensor([[1.241], [-1.241]]), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("how", ["mask", "matrix", "matrices"])
def test_too_few_observations_get_a_prior(path, how):
    decoder = mlp(8, 40, 100).append(nn.Sigmoid())
    for module in decoder[::2]:
        module.weight.data *= 3
    clean, _ = near(decoder, 40, 8, noise=0)
    x, matrix = clean + 0.1 * normal(40, 100, seed=3), normal(10, 100, seed=4)
    options, arguments = (
        {"operator": matrix} if how == "matrix" else {},
        {"operator": matrix} if how == "matrices" else {},
    )
    x = x.masked_fill(torch.arange(100) >= 10, math.nan) if how == "mask" else x @ matrix.T
    true_prior = 0.01 * (1 if how == "mask" else 100)  # The noise's variance in a cell, over the latents'.
    results = [
        tx.ManifoldProjection(path(decoder), prior=p, **options).solve(x, **arguments) for p in (None, true_prior, 0)
    ]
    chosen, true, none = ((result.points - clean).square().mean() for result in results)
    assert results[0].latents.norm(dim=1).max() < 10 < results[2].latents.norm(dim=1).max()
    assert chosen - true < (none - true) / 3


def test_the_chosen_prior_spares_other_rows_and_exact_data(path):
    decoder = mlp(3, 20, 30)
    clean, _ = near(decoder, 12, 3, noise=0)
    x = torch.cat([clean[:6].masked_fill(torch.arange(30) >= 5, math.nan), clean[6:] + normal(6, 30) / 9])
    x[6:, 20:] = math.nan
    result = tx.ManifoldProjection(path(decoder)).solve(x)
    assert_close(result.points[:6], clean[:6], atol=1e-3, rtol=0)
    assert_close(result.objective[6:], result.distance[6:].square())


@pytest.mark.parametrize("init", [False, True])
def test_the_chosen_prior_spares_a_latent_that_is_far_but_determined(path, init):
    decoder, latents = mlp(4, 8), 30 + normal(20, 4)
    x = decoder(latents).detach() + 0.01 * normal(20, 8, seed=2)
    x[:, 0] = math.nan
    chosen, none = (tx.ManifoldProjection(path(decoder), prior=p)(x, init=latents if init else None) for p in (None, 0))
    assert_close(chosen, none, atol=0.01, rtol=0)


def test_a_few_weights_that_dwarf_the_rest_do_not_stop_the_solver(path):
    decoder, deviations = mlp(6, 30, 784), torch.full((784,), 0.01).index_fill(0, torch.tensor([1, 2]), 3e-5)
    clean, _ = near(decoder, 6, 6, noise=0)
    x = clean + deviations * normal(6, 784, seed=3)
    result = tx.ManifoldProjection(path(decoder)).solve(x, weight=deviations**-2)
    assert (result.objective <= ((x - clean) / deviations).square().sum(1)).all()


def test_poisson_counts_from_their_logarithms():
    decoder = mlp(4, 30, 40)
    decoder[2].bias.data += 4.6
    logits, _ = near(decoder, 40, 4, noise=0)
    counts, loss = torch.poisson(logits.exp()), nn.PoissonNLLLoss(reduction="none")
    result = tx.ManifoldProjection(decoder, loss=loss).solve(counts)
    assert (result.objective <= loss(logits, counts).sum(1) + 0.1).all()


@pytest.mark.parametrize(
    "loss", [nn.BCELoss(reduction="none"), lambda rate, x: -torch.distributions.Poisson(rate).log_prob(x).sum(1)]
)
def test_a_loss_that_validates_never_sees_a_cell_that_is_hidden_or_infinite(loss):
    x, seen = (normal(3, 20) > 0).float(), normal(3, 20, seed=2) < 1
    x[~seen], x[2, seen[2].nonzero()[0]] = -1, math.inf
    result = tx.ManifoldProjection(mlp(2, 9, 20).append(nn.Sigmoid()), loss=loss, prior=0.1).solve(x, seen)
    assert result.status.tolist() == [tx.Status.CONVERGED, tx.Status.CONVERGED, tx.Status.INVALID_INPUT]


def test_a_row_s_l1_gradient_does_not_depend_on_its_batch(path):
    decoder = mlp(2, 9, 15)
    x = torch.cat([near(decoder, 1, 2, noise=0.003)[0], near(decoder, 4, 2, noise=0.3)[0]]).requires_grad_()
    layer = tx.ManifoldProjection(path(decoder), loss="l1")
    assert_close(*(torch.autograd.grad(layer(rows)[0].sum(), x) for rows in (x, x[:1])), atol=1e-2, rtol=0)


def test_a_few_anchors_are_starts_with_a_context():
    anchors, shift = 20 + normal(5, 8), normal(5, 8, seed=2)
    layer = tx.ManifoldProjection(lambda t, c: (t - 20).tanh() + c, anchors=anchors)
    assert layer.solve((anchors - 20).tanh() + shift, context=shift).distance.max() < 1e-3


def test_gradients_hold_under_the_chosen_prior():
    decoder, matrix = mlp(3, 12, 9).double(), normal(2, 9).double().requires_grad_()
    x, layer = (near(decoder, 2, 3)[0] @ matrix.T).detach().requires_grad_(), tx.ManifoldProjection(decoder)
    assert torch.autograd.gradcheck(lambda x, matrix: layer(x, operator=matrix), (x, matrix), fast_mode=True)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {"weight": torch.ones(4)}, r"weight to broadcast to \(7, 6\), got \(4,\)"),
        ({}, {"weight": -torch.ones(6)}, "finite and at least 0"),
        ({}, {"operator": torch.ones(7, 6, 5)}, r"\(\.\.\., measurements, 6\).*got \(7, 6, 5\)"),
        ({}, {"operator": torch.ones(5, 6, 6)}, r"broadcast to \(7, 6, 6\), got \(5, 6, 6\)"),
        ({}, {"operator": torch.ones(7, 4, 6)}, r"x of shape \(batch, 4\).*got \(7, 6\)"),
        ({}, {"operator": torch.sin}, "give a function to the layer"),
        ({"operator": torch.ones(6, 5)}, {}, r"\(measurements, 6\).*got \(6, 5\)"),
        ({"operator": torch.ones(7, 6, 6)}, {}, "a matrix for each row to the call"),
        ({"operator": torch.eye(6)}, {"operator": torch.eye(6)}, "got both"),
        ({"operator": torch.eye(6), "gradient": "identity"}, {}, "no operator with gradient='identity'"),
        ({}, {"prior_mean": torch.zeros(2)}, "prior_mean would have no effect"),
        ({"prior": 1}, {"prior_mean": torch.zeros(3)}, r"broadcast to \(7, 2\), got \(3,\)"),
        ({"prior": [1, 2, 3]}, {}, r"of shape \(2,\)"),
        ({"starts": 4}, {"init": torch.zeros(2)}, "to number 4"),
        ({"loss": "l3"}, {}, "got 'l3'"),
        ({"loss": functional.mse_loss}, {}, "reduction='none'"),
        ({"loss": lambda p, x: (p - x).abs().sum(1)}, {"weight": torch.rand(6)}, "one value for each cell"),
        ({"loss": lambda p, x: torch.ones(7, 6) * (p - x) ** 2}, {}, r"any number of rows of shape \(6,\)"),
        ({"loss": lambda p, x: torch.rand_like(x) * (p - x) ** 2}, {}, "it is random"),
        ({}, {"context": torch.zeros(5)}, r"batch dimensions of x, \(7, 6\), got \[\(5,\)\]"),
        ({}, {"context": [3]}, "context to hold tensors, got int"),
        ({}, {"context": torch.zeros(7)}, "takes 2 positional arguments"),
    ],
)
def test_bad_problems_are_named(options, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tx.ManifoldProjection(mlp(2, 9, 6), **options).solve(torch.zeros(7, 6), **arguments)


@pytest.mark.parametrize(
    ("decoder", "arguments", "message"),
    [
        (lambda t, label: t, {}, r"give its other arguments as context"),
        (lambda t: torch.cat([t, torch.ones(7, 4)], dim=1), {}, "needs exactly 7; give tensors .* as context"),
        (lambda t: torch.cat([t, normal(7, 4)[: len(t)]], dim=1), {}, "a row's place"),
        (lambda t: t @ torch.ones(5, 6), {}, r"\(7x2 and 5x6\)"),
        (lambda t, c: torch.cat([t, c], dim=1), {"context": torch.zeros(7, 3)}, r"\(batch, 5\).*got \(7, 6\)"),
    ],
)
def test_errors_speak_of_the_user_s_shapes(decoder, arguments, message):
    with pytest.raises(ValueError, match=message):
        tx.ManifoldProjection(decoder, 2).solve(torch.zeros(7, 6), **arguments)


def test_a_weighted_row_does_not_depend_on_gaps_in_the_others():
    decoder = mlp(9, 30, 40)
    layer, x, weight = tx.ManifoldProjection(decoder), near(decoder, 5, 9)[0], normal(5, 40).exp()
    x[1, :9], weight[2, :9] = math.nan, 0
    together = layer(x, weight=weight)
    assert all(torch.equal(layer(x[row], weight=weight[row]), together[row]) for row in range(5))
