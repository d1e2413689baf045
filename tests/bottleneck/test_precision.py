"""The CPU kernels under `torch.set_float32_matmul_precision`."""

import platform
from pathlib import Path

import pytest
import torch

from tests.bottleneck.helpers import assert_agree, make_problem, matmul_precision
from thesis_ext._ops.native import native

# batch, steps, inputs, targets, latent, hidden, head, sides
SIZES = {
    "thesis": (13, 21, 14, 1, 10, 50, 100, 0),
    "odd and wide": (3, 11, 70, 97, 17, 67, 301, 21),
    "by columns": (5, 31, 3, 2, 4, 272, 33, 0),
}
FORWARD = "loss", "nll", "kl", "encoder", "decoder"


@pytest.fixture(autouse=True, params=["cpu"])
def backend(request):
    return request.param


def multiplies_integers():
    if native.isa == "avx512":
        return "avx512_vnni" in Path("/proc/cpuinfo").read_text()
    return platform.machine() == "x86_64"


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_high_keeps_the_loss_and_rounds_the_gradients_within_a_thousandth(threads, sizes):
    problem = make_problem(*sizes, ragged=True, state=True, layers=2)
    expected = problem.to(torch.float64).results()
    threads(2)
    exact = problem.results()
    with matmul_precision("high"):
        rounded = problem.results()
    assert_agree(rounded, expected, 1e-3)
    assert all(torch.equal(rounded[name], exact[name]) for name in FORWARD)
    assert torch.equal(rounded["x"], exact["x"]) != multiplies_integers()


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_medium_rounds_the_forward_pass_too(sizes):
    problem = make_problem(*sizes, ragged=True, state=True, layers=2)
    for network in problem.model.encoder, problem.model.decoder:
        network.head[0].bias.data += 2 * network.head[0].bias.sign()  # Away from the ReLUs' kinks.
    exact, expected = problem.results(), problem.to(torch.float64).results()
    with matmul_precision("medium"):
        rounded = problem.results()
    assert_agree(rounded, expected, 2e-3)
    assert torch.equal(rounded["encoder"], exact["encoder"]) != multiplies_integers()


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_columns_and_gradients_of_any_scale(scale):
    problem = make_problem(*SIZES["odd and wide"])
    with torch.no_grad():
        problem.inputs["x"][..., 0] *= 1e6
        problem.model.encoder.lstm.weight_ih_l0[:, 0] /= 1e6

    def by_column():
        results = problem.results(lambda out: scale * (out.nll - out.kl))
        columns = {"x": results["x"], "weight": results["encoder.lstm.weight_ih_l0"]}
        return {f"{name} {j}": grad[..., j] / scale for name, grad in columns.items() for j in (0, 1)}

    expected = by_column()
    with matmul_precision("high"):
        assert_agree(by_column(), expected, 1e-3)


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_nan_spreads_and_zero_stays(precision):
    problem = make_problem(*SIZES["thesis"])
    with matmul_precision(precision):
        problem.inputs["y"].data[:] = torch.nan
        assert problem.results()["decoder.lstm.weight_hh_l0"].eq(0).all()
        problem.inputs["x"].data[0, 0, 0] = torch.nan
        results = problem.results()
    assert results["loss"].isnan() and results["encoder.lstm.weight_hh_l0"].isnan().all()


def test_predictions_and_other_backends_settings_are_unaffected():
    problem = make_problem(*SIZES["thesis"])
    expected, predicted = problem.results(), problem.predict().mean
    with matmul_precision("medium"):
        assert torch.equal(problem.predict().mean, predicted)
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        assert_agree(problem.results(), expected, 0)
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
