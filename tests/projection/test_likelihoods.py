"""The losses for binary data and counts, against torch's own likelihoods."""

import math

import pytest
import scipy.optimize
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import thesis_ext as tx
from tests.projection.decoders import mlp, normal
from tests.projection.test_gradients import check_by_finite_differences


class Exp(nn.Module):
    def forward(self, x):
        return x.exp()


def nll(loss, predictions, x):
    if loss == "bce":
        return functional.binary_cross_entropy(predictions, x, reduction="none")
    return functional.poisson_nll_loss(predictions, x, log_input=False, eps=1e-30, reduction="none")


def problem(loss, rows=6, gain=8):
    """A decoder, draws from it, and their latents."""
    decoder, latents = mlp(3, 20, 150).append(nn.Sigmoid() if loss == "bce" else Exp()), normal(rows, 3)
    decoder.requires_grad_(False)[2].weight *= gain if loss == "bce" else 3
    return decoder, (torch.bernoulli if loss == "bce" else torch.poisson)(decoder(latents)), latents


losses = pytest.mark.parametrize("loss", ["bce", "poisson"])


@losses
@pytest.mark.parametrize("hidden", [0, 40])
def test_the_answer_is_scipys_map_estimate(path, loss, hidden):
    decoder, x, truth = problem(loss)
    mask = torch.arange(150) >= hidden
    result = tx.ManifoldProjection(path(decoder), 3, loss=loss, prior=0.5).solve(x, mask)
    assert result.converged.all() and result.fused == path.fused
    decoder, mask = decoder.cpu().double(), mask.cpu()

    def objective(latent, row):
        latent = torch.as_tensor(latent, device="cpu").double()
        return (
            (nll(loss, decoder(latent), row) - nll(loss, row, row))[mask].sum() + 0.5 * latent.square().sum()
        ).item()

    for row, *starts, found in zip(x.cpu().double(), result.latents.cpu(), truth.cpu(), result.objective, strict=True):
        assert found.item() == pytest.approx(objective(starts[0], row), rel=1e-5)
        best = min(scipy.optimize.minimize(objective, start.double().numpy(), (row,)).fun for start in starts)
        assert found.item() == pytest.approx(best, rel=5e-4)


@losses
def test_an_exact_point_is_found(path, loss):
    decoder, _, truth = problem(loss)
    result = tx.ManifoldProjection(path(decoder), 3, loss=loss).solve(decoder(truth))
    assert result.converged.all()
    assert_close(result.latents, truth, atol=1e-3, rtol=0)


def test_a_million_counts_are_fitted_in_float32(path):
    decoder, _, truth = problem("poisson")
    decoder[2].bias += math.log(1e6)
    x = torch.poisson(decoder(truth))
    found = tx.ManifoldProjection(path(decoder), 3, loss="poisson").solve(x)
    exact = tx.ManifoldProjection(decoder.double(), loss="poisson").solve(x.double(), init=truth)
    assert found.converged.all()
    assert_close(found.objective.double(), exact.objective, atol=0, rtol=2e-3)


def test_a_sigmoid_that_rounds_to_the_wrong_end_does_not_stop_the_search(path):
    decoder, x, _ = problem("bce")
    decoder[2].bias[:2] = torch.tensor([60.0, -200.0])
    x[:, :2] = torch.tensor([0.0, 1.0])
    layer = tx.ManifoldProjection(path(decoder), 3, loss="bce", prior=0.5)
    assert_close(layer(x), layer(x, torch.arange(150) >= 2), atol=0.03, rtol=0)


@losses
def test_an_operator_may_round_predictions_out_of_the_domain(path, loss):
    decoder, _, truth = problem(loss)
    decoder[2].bias[:20], spectrum = -40, torch.fft.rfft(functional.pad(torch.ones(3) / 3, (0, 147)))

    def by_fft(points):
        return torch.fft.irfft(torch.fft.rfft(points) * spectrum)

    def by_sum(points):
        return (points + points.roll(1, 1) + points.roll(2, 1)) / 3

    x = by_sum(decoder(truth)).round()
    assert by_fft(decoder(truth)).min() < -1e-9
    found, expected = (
        tx.ManifoldProjection(path(decoder), 3, loss=loss, operator=blur, prior=0.5).solve(x)
        for blur in (by_fft, by_sum)
    )
    assert found.converged.all()
    assert_close(found.objective, expected.objective, atol=0, rtol=2e-3)


def test_a_few_bits_that_can_be_fitted_perfectly_still_get_a_prior(path):
    decoder = mlp(6, 100).append(nn.Sigmoid()).requires_grad_(False)
    decoder[0].weight *= 6
    x, seen = torch.bernoulli(decoder(normal(40, 6))), torch.arange(100) < 9
    layer = tx.ManifoldProjection(path(decoder), 6, loss="bce", anchors=normal(300, 6, seed=3))
    default = nll("bce", layer(x, seen), x)[:, ~seen].mean()
    layer.prior = 0.5
    assert default < 1.1 * nll("bce", layer(x, seen), x)[:, ~seen].mean()


def test_rates_that_are_linear_in_the_latent():
    matrix, truth = normal(4, 60).abs(), 20 + normal(5, 4, seed=2).abs()
    x = torch.poisson(truth @ matrix)
    given, bounded = (
        tx.ManifoldProjection(lambda t: t @ matrix, 4, loss="poisson", bounds=b) for b in (None, (0, None))
    )
    assert_close(given.solve(x, init=torch.ones(4)).latents, bounded.solve(x).latents, atol=0.1, rtol=0)
    assert_close(bounded.solve(x).latents, truth, atol=6, rtol=0)


@losses
def test_gradients_match_finite_differences(loss):
    decoder, x, _ = problem(loss, rows=3, gain=3)
    layer = tx.ManifoldProjection(decoder.double().requires_grad_(), loss=loss, prior=0.5)
    check_by_finite_differences(layer, 0.1 + 0.8 * x.double(), torch.arange(150) >= 20)


@losses
def test_the_gradient_for_a_zero_or_a_one_is_that_under_torchs_loss(loss):
    decoder, x, _ = problem(loss, gain=3)
    own = (lambda p, x: -x * p.log() - (1 - x) * (-p).log1p()) if loss == "bce" else (lambda p, x: p - x * p.log())
    x.requires_grad_()
    layers = [tx.ManifoldProjection(decoder, loss=each, prior=0.5) for each in (loss, own)]
    found, expected = (torch.autograd.grad(layer(x), x, normal(6, 150))[0] for layer in layers)
    assert_close(found, expected, atol=1e-2 * expected.abs().max().item(), rtol=0)


@pytest.mark.parametrize(("loss", "value"), [("bce", 255.0), ("bce", -1.0), ("poisson", -1.0)])
def test_data_outside_the_domain_are_refused_unless_hidden(loss, value):
    decoder, x, _ = problem(loss)
    layer = tx.ManifoldProjection(decoder, loss=loss)
    x[0, 0], x[1, 1] = value, math.inf
    with pytest.raises(ValueError, match=rf"expected x within \[0, .*{loss}.*got {value:g}"):
        layer(x)
    assert layer.solve(x, torch.arange(150) > 0).distance.isnan().tolist() == [False, True] + [False] * 4
    assert layer(x[:0]).shape == (0, 150)


@losses
def test_a_decoder_of_logits_is_refused(loss):
    decoder, x, _ = problem(loss)
    with pytest.raises(ValueError, match="end the decoder with a sigmoid or an exp"):
        tx.ManifoldProjection(decoder[:-1], loss=loss)(x)
