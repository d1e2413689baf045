"""A conditional decoder and a DCGAN on a GPU, against Adam in PyTorch. `make gpu-check` runs these."""

from functools import cache

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import thesis_ext as tx
from benchmarks import decoders
from benchmarks.gpu import OURS
from benchmarks.gpu_loops import Case, adam, describe, distances_to, peers
from benchmarks.scribbles import scribbles
from tests.projection.decoders import normal
from thesis_ext.projection.reference import adam_reference

TITLES = {"conditional": "conditional VAE", "dcgan": "DCGAN"}
pytestmark = pytest.mark.parametrize("name", TITLES, scope="module")


class OneHot(nn.Module):
    """The conditional decoder, for labels that were encoded beforehand, and not at every step."""

    def __init__(self, conditional):
        super().__init__()
        self.body = conditional.body

    def forward(self, t, labels):
        return self.body(torch.cat([t, labels.to(t.dtype)], dim=1)).sigmoid()


@cache
def _case(name, rows, device):
    build, train = decoders.RECIPES[name]
    torch.manual_seed(0)
    decoder, toy = build().to(device), device.type == "cpu"
    with torch.enable_grad():
        train(decoder, *scribbles(128 if toy else 30_000, 0, device))
    x, labels = scribbles(rows, 1, device)
    decoder, title = decoder.eval().requires_grad_(False), f"{TITLES[name]}, batch 1,000"
    if name == "dcgan":
        return Case(title, tx.ManifoldProjection(decoder, 16), x)
    return Case(title, tx.ManifoldProjection(OneHot(decoder), 20), x, (nn.functional.one_hot(labels, 10).float(),))


def test_ours(bench, name):
    case = _case(name, bench.rows(1000), bench.device)
    result, timed = bench.prepare(case.solve)
    bench.time(timed, case.title, OURS, describe(result))
    distances = distances_to(case.x, case.layer.decoder, *case.context)
    assert_close(result.distance, distances(result.latents), atol=0, rtol=1e-4)
    assert result.distance.mean() <= 1.01 * case.usual_distances.mean()


def test_the_peer_takes_the_steps_of_plain_adam(bench, name):
    case = _case(name, bench.rows(1000), bench.device)
    decoder, init = case.layer.decoder, normal(len(case.x), *case.layer.latent_shape).to(bench.device)
    found = adam(distances_to(case.x, decoder, *case.context), init, 3, 0.1)
    expected = adam_reference(lambda latents: decoder(latents, *case.context), case.x, init, [(3, 0.1)])
    assert (found - expected).abs().mean() < 1e-3


@peers
def test_peer(bench, name, loop, precision):
    _case(name, bench.rows(1000), bench.device).time_peer(bench, loop, precision)
