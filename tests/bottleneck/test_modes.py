"""Tracers and transforms, which must see every operation."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from tests.bottleneck.helpers import MANY_PATHS, make_problem

TRACERS = {
    "jit": lambda module, x: torch.jit.trace(module, x, check_trace=False),
    "make_fx": lambda module, x: make_fx(module)(x),
    "pre-dispatch": lambda module, x: make_fx(module, pre_dispatch=True)(x),
    "export": lambda module, x: torch.export.export(module, (x,)).module(),
}


class Frozen(nn.Module):
    def __init__(self, method, samples=32):
        super().__init__()
        problem = make_problem(sides=0)
        self.model, self.method, self.samples = problem.model.requires_grad_(False), method, samples
        self.y, self.noise = problem.inputs["y"].detach(), problem.inputs["noise"]

    def forward(self, x):
        if self.method == "predict":
            return self.model.predict(x, samples=self.samples, seed=17).mean
        return self.model(x, self.y, noise=self.noise).loss


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", ["loss", "predict"])
@pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)
def test_a_trace_follows_new_data(tracer, method):
    module, x = Frozen(method), torch.randn(3, 5, 3)
    torch.testing.assert_close(tracer(module, x)(x + 1), module(x + 1))


@pytest.mark.filterwarnings("ignore")
def test_a_traced_prediction_covers_a_longer_series():
    module, x = Frozen("predict", MANY_PATHS), torch.randn(3, 30, 3)
    torch.testing.assert_close(TRACERS["jit"](module, x[:, :12])(x), module(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("options", [{}, {"layers": 2, "categorical": True, "state": True}], ids=["plain", "all"])
def test_forward_mode_agrees_with_the_gradient(device, options):
    problem = make_problem(device=device, **options)
    x = problem.inputs["x"].detach()
    direction = torch.randn_like(x)
    expected = (problem.results()["x"] * direction).sum()
    _, tangent = torch.func.jvp(lambda x: problem(x=x).loss, (x,), (direction,))
    torch.testing.assert_close(tangent.float(), expected)
    with forward_ad.dual_level():
        loss = problem(x=forward_ad.make_dual(x, direction)).loss
        torch.testing.assert_close(forward_ad.unpack_dual(loss).tangent.float(), expected)


def test_vmap_gives_each_sequences_gradient_and_prediction(device):
    problem = make_problem(device=device)
    rows = [problem.inputs[name].detach()[:, None] for name in ("x", "y", "noise", "side")]
    gradient = torch.func.grad(lambda x, y, noise, side: problem(x=x, y=y, noise=noise, side=side).loss)
    torch.testing.assert_close(torch.vmap(gradient)(*rows)[:, 0], 3 * problem.results()["x"])
    means = torch.vmap(lambda x, side: problem.model.predict(x, side).mean)(rows[0], rows[3])
    torch.testing.assert_close(means[:, 0], problem.predict().mean)


def test_vmap_takes_labels_and_masks_and_returns_the_whole_result():
    problem = make_problem(ragged=True, categorical=True)
    rows = [problem.inputs[name].detach()[:, None] for name in ("x", "y", "noise", "mask", "side")]
    out = torch.vmap(lambda x, y, *rest: problem.model(x, y, 0.3, *rest))(*rows)
    alone = [problem.cut(sequences=slice(i, i + 1))().loss for i in range(3)]
    torch.testing.assert_close(out.loss, torch.stack(alone))
    assert out.state.step == 5 and out.state.encoder.shape == (3, 1, 2, 7)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "tracer", [torch.jit.trace, lambda *call: torch.export.export(*call).module()], ids=["jit", "export"]
)
def test_the_model_itself_can_be_traced(tracer):
    problem = make_problem(sides=0, categorical=True)
    x, y, noise = (problem.inputs[name].detach() for name in ("x", "y", "noise"))
    beta, mask = torch.tensor(0.3), torch.arange(5) < torch.tensor([[5], [2], [0]])
    loss, nll, kl = tracer(problem.model, (x, y, beta, noise, mask))(x + 1, y, beta, noise, mask)
    torch.testing.assert_close((loss, nll, kl), tuple(problem(x=x + 1, mask=mask)))
