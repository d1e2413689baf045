import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.testing import assert_close

import thesis_ext as tx
from tests.projection.decoders import ACTIVATIONS, mlp, near, normal


class Written(nn.Module):
    """A hand-written decoder from 3 to 8, whose layers are not registered in the order in which they run."""

    def __init__(self, body):
        super().__init__()
        self.out, self.middle, self.first = nn.Linear(6, 8), nn.Linear(6, 6), nn.Linear(3, 6)
        self.drop = nn.Dropout(0.5)
        self.listed = [self.first, self.drop, self.out]
        self.body = body

    def forward(self, t):
        return self.body(self, t)


class Doubled(nn.Linear):
    def forward(self, t):
        return 2 * super().forward(t)


class Shifted(nn.ReLU):
    def forward(self, t):
        return super().forward(t) + 1


def hooked(register):
    decoder = mlp(3, 6, 8)
    register(decoder[2])
    return decoder


def discarded_activation(m, t):
    h = m.first(t)
    h.relu()
    return m.out(h)


def edited_in_place(m, t):
    h = m.first(t)
    h[:, 0] = 0
    return m.out(h)


def edited_through_a_view(m, t):
    h = m.first(t)
    h[:, :2].mul_(1.001)
    return m.out(h)


def added_into_a_buffer(m, t):
    total = t.new_zeros(len(t), 8)
    total += m.out(m.first(t))
    return total


def check(decoder, fused):
    """The layer takes the expected path, and finds points that the decoder itself made."""
    reference = copy.deepcopy(decoder).eval()
    latents = normal(6, 3) / 2
    layer = tx.ManifoldProjection(decoder)
    result = layer.solve(reference(latents.clone()).detach(), init=latents + 0.02)
    assert result.fused == fused
    assert ("path: fused" if fused else "path: autograd, because") in repr(layer)
    assert_close(result.points, reference(result.latents.clone()), atol=1e-5, rtol=1e-4)
    return result


@pytest.mark.parametrize(
    "body",
    [
        lambda m, t: torch.sigmoid(m.out(functional.relu(m.first(t)))),
        lambda m, t: m.out(m.drop(m.first(t).tanh_())).view(t.size(0), 2, 2, 2),
        lambda m, t: m.out(m.middle(functional.gelu(m.middle(m.first(t.view(-1, 3)))))).reshape(len(t), 1, -1),
        lambda m, t: m.out(functional.dropout(functional.elu(m.first(t), 0.5), 0.3, m.training)),
        lambda m, t: m.out(functional.leaky_relu(m.first(t), negative_slope=0.3, inplace=True)),
        lambda m, t: functional.linear(m.first(t).sigmoid(), m.middle.weight.T),
        lambda m, t: m.listed[2](m.listed[1](m.listed[0](t))),
    ],
)
def test_hand_written_mlps_are_fused(body):
    assert check(Written(body), fused=True).distance.max() < 1e-3


@pytest.mark.parametrize(
    "make",
    [
        lambda: Written(lambda m, t: m.out((h := m.first(t)) + m.middle(h).tanh())),
        lambda: Written(lambda m, t: m.out(m.first(t).sin())),
        lambda: Written(lambda m, t: m.out(m.first(t)).view(-1, 2, 4).mT),
        lambda: Written(lambda m, t: torch.cat([m.first(t), t], dim=1)),
        lambda: Written(lambda m, t: m.first(m.first(t).view(-1, 2, 3))),
        lambda: Written(discarded_activation),
        lambda: nn.Sequential(Doubled(3, 6), nn.Tanh(), nn.Linear(6, 8)),
        lambda: nn.Sequential(nn.Linear(3, 16), Shifted(), nn.Linear(16, 8)),
        lambda: nn.Sequential(nn.Linear(3, 6), nn.LayerNorm(6), nn.Linear(6, 8)),
        lambda: nn.Sequential(nn.Linear(3, 8), nn.Unflatten(1, (2, 4)), nn.BatchNorm1d(2)),
    ],
)
def test_programs_beyond_chains_are_fused(make):
    assert check(make(), fused=True).distance.max() < 1e-2


@pytest.mark.parametrize(
    "make",
    [
        lambda: Written(lambda m, t: m.out(m.first(t)) if t.abs().max() < 100 else -m.out(m.first(t))),
        lambda: Written(lambda m, t: m.out(m.first(t).double().float())),
        lambda: Written(lambda m, t: m.out(m.first(t).erf())),
        lambda: Written(lambda m, t: m.out(m.first(t) / (2 + m.middle(m.first(t)).tanh()))),
        lambda: Written(lambda m, t: (m.out.weight @ m.first(t).t()).t()),
        lambda: Written(edited_in_place),
        lambda: Written(edited_through_a_view),
        lambda: Written(added_into_a_buffer),
        lambda: nn.Sequential(nn.Linear(3, 6), nn.Softplus(threshold=1), nn.Linear(6, 8)),
        lambda: hooked(lambda m: m.register_forward_hook(lambda module, args, output: 2 * output)),
        lambda: hooked(lambda m: m.register_forward_pre_hook(lambda module, args: args[0] + 1)),
    ],
)
def test_anything_else_goes_through_autograd(make):
    assert check(make(), fused=False).distance.max() < 1e-2


@given(st.lists(st.sampled_from(["linear", "norm", "dropout", *ACTIVATIONS]), max_size=7), st.integers(0, 7))
def test_any_order_of_layers_is_fused(kinds, position):
    torch.manual_seed(0)
    kinds.insert(position, "linear")
    decoder, width = nn.Sequential(), 3
    for kind in kinds:
        if kind == "linear":
            decoder.append(nn.Linear(width, width := width + 5, bias=len(decoder) % 3 > 0))
        elif kind == "norm":
            decoder.append(nn.BatchNorm1d(width, affine=len(decoder) % 2 == 0))
            for tensor in (*decoder[-1].parameters(), decoder[-1].running_mean, decoder[-1].running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
        else:
            decoder.append(nn.Dropout() if kind == "dropout" else ACTIVATIONS[kind]())
    check(decoder, fused=True)


def test_a_parametrised_weight_is_fused_as_it_is_now():
    decoder = mlp(3, 6, 8)
    nn.utils.parametrizations.weight_norm(decoder[0])
    nn.utils.parametrizations.spectral_norm(decoder[2])
    check(decoder, fused=True)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap", [nn.utils.weight_norm, nn.utils.spectral_norm, lambda m: prune.l1_unstructured(m, "weight", 0.2)]
)
def test_a_weight_that_one_of_torchs_hooks_computes_is_fused_as_it_is_now(wrap):
    decoder, latents = mlp(3, 6, 8).eval(), normal(6, 3) / 2
    layer, weight = tx.ManifoldProjection(decoder), list(wrap(decoder[2]).parameters())[-1]
    for _ in range(2):
        weight.data.mul_(1 + normal(8, 6) / 3)
        solvers = layer, layer.freeze()  # Before the decoder's own call brings its `weight` up to date.
        results = [each.solve(normal(6, 8), init=latents) for each in solvers]
        for result in results:
            assert result.fused
            assert_close(result.points, decoder(result.latents), atol=1e-4, rtol=1e-4)


def test_a_hook_added_later_is_noticed():
    decoder, x = mlp(3, 6, 8), normal(2, 8)
    layer = tx.ManifoldProjection(decoder)
    assert layer.solve(x).fused
    with nn.modules.module.register_module_forward_hook(lambda *args: None):
        assert not layer.solve(x).fused
    with decoder[0].register_forward_hook(lambda *args: None):
        assert "its Linear has a hook" in repr(layer)
    assert layer.solve(x).fused


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript():
    decoder = mlp(3, 6, 8)
    x, _ = near(decoder, 2, 3, noise=0.01)
    assert_close(
        tx.ManifoldProjection(torch.jit.script(decoder), 3)(x), tx.ManifoldProjection(decoder)(x), atol=1e-3, rtol=0
    )
    with pytest.raises(ValueError, match=r"call \.eval"):
        tx.ManifoldProjection(torch.jit.script(decoder.append(nn.Dropout())), 3)(x)


@pytest.mark.parametrize(
    ("decoder", "message"),
    [
        (Written(lambda m, t: m.out(functional.dropout(m.first(t)))), "random"),
        (Written(lambda m, t: 300 + m.out(m.first(t)) + torch.rand(len(t), 8)), "random"),
        (Written(lambda m, t: m.out(m.first(t - t.mean(0)))), "rest of the batch"),
        (Written(lambda m, t: m.out(m.first(t)).detach()), "differentiable"),
        (Written(lambda m, t: (m.out(m.first(t)), t)), "got tuple"),
        (nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8, track_running_stats=False)), "batch statistics"),
    ],
)
def test_a_module_that_has_no_manifold_is_refused(decoder, message):
    with pytest.raises(ValueError, match=message):
        tx.ManifoldProjection(decoder)(normal(2, 8))


def test_a_modules_own_train_method_decides_what_eval_mode_is():
    class Merging(nn.Sequential):
        def train(self, mode=True):
            if mode != self.training:
                self[0].weight.data += -1 if mode else 1
            return super().train(mode)

    decoder = Merging(*mlp(3, 6, 8))
    before = decoder[0].weight.clone()
    check(decoder, fused=True).points.sum().backward()
    assert decoder.training and torch.equal(decoder[0].weight, before)
    assert decoder[0].weight.grad.any()


def test_batch_norm_behind_a_closure_is_refused_untouched():
    norm = nn.BatchNorm1d(6)
    with pytest.raises(ValueError, match=r"\.eval\(\)"):
        tx.ManifoldProjection(Written(lambda m, t: m.out(norm(m.first(t)))))(normal(2, 8))
    assert not norm.running_mean.any()


@pytest.mark.parametrize("chosen", ["fused", "autograd"])
def test_a_decoder_that_squeezes_its_input(chosen):
    decoder = Written(lambda m, t: m.out(m.first(t.squeeze()).sin()).flatten(1))
    x, _ = near(decoder, 9, 3, noise=0)
    layer = tx.ManifoldProjection(decoder, backend=chosen)
    assert layer.solve(x).distance.max() < 1e-3 and layer.solve(x[:1]).distance < 1e-3
