"""Decoders as people write them, traced into programs, against the decoders themselves in float64."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import thesis_ext as tx
from tests.projection.decoders import normal
from thesis_ext._ops.program import Kind
from thesis_ext.projection.decoder import inspect_problem
from thesis_ext.projection.fusion import fuse
from thesis_ext.projection.interpreter import converted, interpret
from thesis_ext.projection.operators import is_small_matrix
from thesis_ext.projection.recording import Recorder
from thesis_ext.projection.snapshot import Snapshot


class Net(nn.Module):
    """`body(m, t, *context)` names each layer where it uses it: `m.layer("a", nn.Linear, 3, 4)(t)`."""

    def __init__(self, body):
        super().__init__()
        self.body, self.layers, self.numbers = body, nn.ModuleDict(), nn.ParameterDict()

    def layer(self, name, kind, *args, **kwargs):
        if name not in self.layers:
            self.layers[name] = layer = kind(*args, **kwargs).eval()
            if "Norm" in kind.__name__:
                for tensor in (*layer.parameters(), *layer.buffers()):
                    tensor.data.copy_(0.5 + torch.rand(tensor.shape))
        return self.layers[name]

    def dense(self, name, x, width):
        return self.layer(name, nn.Linear, x.shape[-1], width)(x)

    def conv(self, name, x, width, *args, kind=nn.Conv2d, **kwargs):
        return self.layer(name, kind, x.shape[1], width, *args, **kwargs)(x)

    def number(self, name, *shape):
        return (
            self.numbers.setdefault(name, 0.5 + torch.rand(shape)) if name not in self.numbers else self.numbers[name]
        )

    def forward(self, t, *context):
        return self.body(self, t, *context)


def check(body, shape=(3,), context=(), operator=None):
    """Returns the program, whose values and gradients are the decoder's own, as is the kernels' answer."""
    decoder, latents = Net(body), normal(5, *shape)
    with torch.no_grad():
        x = decoder(latents.clone(), *context)
        x = x if operator is None else operator(x)
    layer = tx.ManifoldProjection(decoder, shape, operator=operator, backend="fused")
    result = layer.solve(x, init=latents + 0.01, context=context)
    assert result.fused and (result.distance < 1e-2 * x.flatten(1).norm(dim=1)).all()
    assert_close(result.points, decoder(result.latents.clone(), *context), atol=1e-5, rtol=1e-4)

    inspection = inspect_problem(layer.problem(), layer.settings(), x, context, batch_dims=1)
    with torch.no_grad():
        fusion = fuse(Snapshot(inspection, layer.settings(), None))
    leaf = latents.double().requires_grad_()
    flat = fusion.kernels.read(layer.problem(), context)
    program = converted(fusion.lowered.model, torch.float64)
    actual = interpret(program, leaf.flatten(1), None if flat is None else flat.double())
    expected = copy.deepcopy(decoder).double()(
        leaf.clone(), *(c.double() if c.is_floating_point() else c for c in context)
    )
    expected = (expected if operator is None else operator(expected)).flatten(1)
    seed = normal(*actual.shape, seed=4).double()
    assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    assert_close(*(torch.autograd.grad(each, leaf, seed)[0] for each in (actual, expected)), atol=1e-4, rtol=1e-4)
    return program


def kinds(program):
    return " ".join(op.kind.name.lower() for op in program[1:])


def residual(m, t):
    h = m.dense("in", t, 20)
    for i in "ab":
        h = h + m.dense(i + "2", functional.gelu(m.dense(i + "1", m.layer(i, nn.LayerNorm, 20)(h), 33)), 20)
    return m.dense("out", h, 9)


def in_place(m, t):
    skip = m.dense("a", t, 7)
    h = m.dense("b", skip, 7)
    h += skip
    h *= 0.5
    return m.dense("c", h.tanh_(), 9).sub_(1)


def unused_head(m, t):
    h = m.dense("a", t, 12).tanh()
    mean, log_scale = m.dense("b", h, 18).chunk(2, dim=1)
    return (mean.sigmoid(), log_scale.exp(), m.dense("c", h, 4).erf())[0]


def film(m, t):
    gain, shift = m.dense("map", t, 16)[:, None].split(8, dim=-1)
    return m.dense("out", torch.sin(gain * m.dense("in", m.number("grid", 11, 2), 8) + shift), 3)


def siren(m, t):
    h = torch.cat([t[:, None].expand(-1, 13, -1), m.number("grid", 13, 2).expand(len(t), -1, -1)], dim=-1)
    return m.dense("c", torch.sin(3 * m.dense("b", torch.sin(3 * m.dense("a", h, 17)), 17)), 1).squeeze(-1)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (residual, "dense norm dense dense norm dense dense dense"),
        (unused_head, "dense dense"),
        (lambda m, t: m.dense("a", t, 9).sigmoid() * m.number("s", 9) + m.number("b", 9), "dense scale"),
        (lambda m, t: m.dense("a", (t - m.number("m", 3)) / m.number("s", 3), 9) * 2 - 1, "dense"),
        (lambda m, t: m.dense("b", torch.cat([m.dense("a", t, 8).tanh(), t], 1), 9), "dense dense dense"),
        (lambda m, t: m.dense("a", t, 9).softmax(-1) @ m.number("A", 9, 30), "dense softmax dense"),
        (siren, "constant dense dense scale dense dense"),
    ],
)
def test_scales_sums_and_unused_heads_cost_no_operation(body, expected):
    assert kinds(check(body)) == expected


@pytest.mark.parametrize(
    "body",
    [
        in_place,
        film,
        lambda m, t: 1 - torch.cos(m.dense("a", t, 9)) / 3,
        lambda m, t: torch.sub(m.number("c", 9), m.dense("a", t, 9), alpha=2).neg(),
        lambda m, t: torch.add(m.dense("a", t, 9).square(), m.dense("b", t, 9) ** 2, alpha=-0.5) + m.dense("c", t, 9),
        lambda m, t: (h := m.dense("a", t, 9)) * h.sigmoid() + h + h,
        lambda m, t: m.dense("a", t, 9) * m.dense("b", t, 1).tanh(),
        lambda m, t: m.dense("a", t, 9) * torch.tensor(2.0) + torch.ones_like(m.dense("b", t, 9)),
        lambda m, t: m.layer("n", nn.LayerNorm, 11, bias=False)(torch.cat([m.dense("a", t, 8).tanh(), t], 1)),
        lambda m, t: functional.layer_norm(m.dense("a", t, 12).view(-1, 3, 4), (3, 4)),
        lambda m, t: functional.layer_norm(m.dense("a", t, 24).view(-1, 3, 8), (8,)),
        lambda m, t: functional.softmax(m.dense("a", t, 12).view(-1, 3, 4), dim=1),
        lambda m, t: torch.cat([(h := m.dense("a", t, 12))[:, :5].softmax(1), h[:, 5:9].tanh(), h[:, 9:]], 1),
        lambda m, t: torch.stack([m.dense("a", t, 10).sin(), m.dense("b", t, 10).cos()], dim=-1),
        lambda m, t: torch.stack([m.dense("a", t, 10).tanh(), m.dense("b", t, 10)], dim=1).flip(2),
        lambda m, t: m.dense("b", m.dense("a", t[:, [2, 0, 1]], 14).tanh()[:, 1::2], 9),
        lambda m, t: m.dense("a", t, 30).softmax(1)[:, torch.tensor([4, 4, 9, 0, 29])],
        lambda m, t: m.dense("a", torch.cat([t, t.new_ones(len(t), 2), t], 1), 9).roll(2, 1),
        lambda m, t: functional.pad(m.dense("a", t, 9).tanh(), (2, 1)),
        lambda m, t: m.dense("a", t, 5)[:, None].tanh() + m.number("positions", 4, 5),
        lambda m, t: m.dense("a", t, 4)[:, :, None] * m.dense("b", t, 5)[:, None],
        lambda m, t: m.dense("a", t, 9) @ m.number("v", 9, 4) @ m.number("w", 4, 7),
        lambda m, t: functional.linear(t, m.number("w", 9, 3), m.number("b", 1, 9)),
        lambda m, t: m.dense("a", t, 3) / torch.tensor([0.3, 0.7, 1.1], dtype=torch.float16),
        lambda m, t: m.dense("a", t, 3) - torch.tensor([1, 2, 3], dtype=torch.uint8),
        lambda m, t: torch.relu_(input=m.dense("a", t, 20)),
    ],
)
def test_arithmetic_and_rearranging(body):
    check(body)


@pytest.mark.parametrize(
    "function",
    [
        *(nn.ReLU6(), nn.Hardtanh(-0.5, 2.0, inplace=True), nn.SELU(), nn.Mish(), nn.GLU(), nn.GLU(1), abs),
        lambda h: functional.relu6(2 * h),
        lambda h: h.clamp(min=0.25) + torch.clip(h, max=-1) * h.clamp_min(0.5) + h.clamp_max(2),
        lambda h: torch.pow(h / 3, 3) + (h / 3) ** 4.0,
        lambda h: torch.hstack([h.type(h.dtype), torch.full_like(h, 2)]),
        lambda h: functional.rms_norm(h, (6,), eps=1e-3),
        lambda h: functional.alpha_dropout(h) + torch.dropout(h, 0.5, False),
    ],
)
def test_functions_that_other_operations_express(function):
    check(lambda m, t: function(5 * m.dense("a", t, 24).view(-1, 4, 6)))


@pytest.mark.parametrize(
    "body",
    [
        lambda m, t: m.layer("p", nn.PReLU)(m.dense("a", t, 9)),
        lambda m, t: functional.prelu(image(m, t), m.number("slopes", 12)),
        lambda m, t: m.layer("n", nn.RMSNorm, (3, 4), eps=1e-6)(image(m, t)),
        lambda m, t: m.layer("n", nn.RMSNorm, 20, eps=1e-6)(m.dense("a", t, 20)),
        lambda m, t: m.layer("n", nn.InstanceNorm2d, 12, affine=True)(image(m, t)),
        lambda m, t: m.layer("n", nn.InstanceNorm2d, 12, track_running_stats=True)(image(m, t)),
        lambda m, t: torch.addmm(m.number("b", 9), t, m.number("w", 3, 9), beta=2, alpha=-1),
        lambda m, t: m.number("A", 5, 3) @ image(m, t),
        lambda m, t: torch.einsum("bl, mkl -> bmk", [t, m.number("shapes", 7, 2, 3)]),
        lambda m, t: torch.einsum("woc,bchw->boh", m.number("w", 4, 5, 12), image(m, t)),
        lambda m, t: torch.einsum("...i,io->...o", image(m, t), m.number("w", 4, 5)),
    ],
)
def test_layers_that_other_operations_express(body):
    check(body)


def test_a_clamp_is_exact_far_beyond_its_bounds():
    decoder = Net(lambda m, t: (1e5 * m.dense("a", t, 9)).clamp(1e-12, 1))
    x = decoder(latents := normal(5, 3)).detach()
    assert torch.equal(tx.ManifoldProjection(decoder, 3, backend="fused")(x, init=latents), x)


def dcgan(m, t):
    h = t.view(-1, 3, 1, 1)
    for name, width, *window in (("a", 18, 3), ("b", 9, 4, 2, 1)):
        h = m.conv(name, h, width, *window, bias=False, kind=nn.ConvTranspose2d)
        h = functional.relu(m.layer(name + "n", nn.BatchNorm2d, width)(h), inplace=True)
    return m.conv("c", h, 3, 4, 2, 1, kind=nn.ConvTranspose2d).tanh()


def image(m, t, channels=12):
    return m.layer("bn", nn.BatchNorm2d, channels)(m.dense("in", t, channels * 12).view(-1, channels, 3, 4)).tanh()


def diffusion_block(m, t):
    h = m.conv("first", image(m, t), 24, 3, padding=1)
    h = h + m.conv("a", functional.silu(m.layer("g", nn.GroupNorm, 8, 24)(h)), 24, 3, padding="same")
    h = m.conv("up", functional.interpolate(h, scale_factor=2.0), 40, 3, padding=1)
    return m.conv("out", functional.silu(m.layer("h", nn.GroupNorm, 2, 40)(h)), 2, 3, padding=1)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "body",
    [
        dcgan,
        diffusion_block,
        lambda m, t: m.conv("a", image(m, t), 20, 1).flatten(1),
        lambda m, t: m.dense("b", m.conv("a", image(m, t), 9, 2).tanh().flatten(1), 9),
        lambda m, t: m.conv("a", image(m, t), 5, (2, 3), padding="same", dilation=(1, 2)),
        lambda m, t: m.conv("a", image(m, t, 2), 17, 3, 2, 1, padding_mode="reflect"),
        lambda m, t: m.conv("a", functional.pad(image(m, t), (1, 0, 2, 1)), 9, 3, padding="valid"),
        lambda m, t: m.conv("a", image(m, t), 10, 3, 2, 1, output_padding=1, dilation=2, kind=nn.ConvTranspose2d),
        lambda m, t: functional.pixel_shuffle(m.conv("a", image(m, t), 8, 3, padding=1), 2).sigmoid()[..., 1:, :-1],
        lambda m, t: m.conv("b", torch.cat([h := image(m, t), m.conv("a", h, 5, 3, padding=1).tanh()], 1), 3, 2),
        lambda m, t: m.conv("a", functional.interpolate(image(m, t), (7, 9), mode="bilinear"), 2, 3),
        lambda m, t: functional.interpolate(image(m, t, 3), scale_factor=2, mode="bicubic", align_corners=True),
        lambda m, t: functional.interpolate(image(m, t), scale_factor=3).sigmoid() * m.number("mask", 9, 12),
        lambda m, t: functional.avg_pool2d(image(m, t), 3, 1, 1) + functional.avg_pool2d(image(m, t), (3, 4)),
        lambda m, t: m.conv("a", image(m, t), 9, 1) * m.dense("style", t, 9)[..., None, None],
        lambda m, t: m.conv("a", image(m, t), 9, 3, padding=1).softmax(1),
        lambda m, t: m.conv(
            "b", m.conv("a", image(m, t).flatten(2), 9, 3, kind=nn.Conv1d).tanh(), 2, 4, 2, kind=nn.ConvTranspose1d
        ),
        lambda m, t: m.conv("a", image(m, t).view(-1, 6, 2, 3, 4), 2, 2, 2, kind=nn.ConvTranspose3d),
    ],
)
def test_convolutions(body):
    check(body)


def test_a_latent_that_is_an_image():
    check(lambda m, t: m.conv("b", m.conv("a", t, 9, 3, padding=1).tanh(), 4, 3, padding=1), (2, 3, 3))


def test_an_enlarged_image_is_multiplied_at_its_old_size():
    program = check(lambda m, t: m.conv("a", functional.interpolate(image(m, t, 64), scale_factor=2), 64, 3, padding=1))
    assert [op.sites for op in program if op.kind == Kind.DENSE] == [1, 12]


LABELS, POINTS = torch.tensor([0, 3, 1, 1, 2]), normal(5, 21, 2)


def deep_sdf(m, t, points):
    inputs = torch.cat([t.repeat_interleave(points.shape[1], dim=0), points.reshape(-1, 2)], dim=1)
    h = m.dense("b", torch.cat([m.dense("a", inputs, 14).tanh(), inputs], dim=1), 14).tanh()
    return m.dense("c", h, 4).view(len(t), -1, 4)[..., 1]


def encoded(m, t, points):
    waves = torch.cat([wave(points * 2**k) for k in range(5) for wave in (torch.sin, torch.cos)], dim=2)
    return m.dense("b", m.dense("a", torch.cat([waves, t[:, None].expand(-1, waves.shape[1], -1)], 2), 9).tanh(), 2)


def written_into_a_buffer(m, t, labels):
    buffer = t.new_zeros(len(t), 6)
    buffer[:, 1:5].copy_(functional.one_hot(labels, 4))
    return m.dense("a", torch.cat([t, buffer], 1), 9).tanh()


def in_chunks(m, t, points):
    chunks = zip(t.split(2), points.split(2), strict=True)
    return torch.cat([m.dense("a", some, 21) * own[..., 0].cos() for some, own in chunks])


def label_planes(m, t, labels):
    planes = functional.one_hot(labels, 4).to(t)[..., None, None].expand(-1, -1, 3, 4)
    return m.conv("a", torch.cat([image(m, t), planes], 1), 2, 3, padding=1)


@pytest.mark.parametrize(
    ("body", "context"),
    [
        (lambda m, t, y: m.dense("a", torch.cat([t, functional.one_hot(y, 4).type_as(t)], 1), 9).tanh(), [LABELS]),
        (lambda m, t, y: (m.dense("a", t, 9) + m.layer("e", nn.Embedding, 4, 9)(y)).tanh(), [LABELS]),
        (lambda m, t, y: m.layer("e", nn.Embedding, 4, 9)(y) * m.dense("a", t, 9) - y[:, None], [LABELS]),
        (lambda m, t, y: m.dense("a", t, 9), [LABELS]),
        (lambda m, t, y, p: m.dense("a", t * (1 + y[:, None]), 21).tanh() * p[..., 0], [LABELS, POINTS]),
        (lambda m, t, p: m.dense("b", (m.dense("t", t, 8)[:, None] + m.dense("p", p, 8)).sin(), 1), [POINTS]),
        (written_into_a_buffer, [LABELS]),
        (in_chunks, [POINTS]),
        (label_planes, [LABELS]),
        (deep_sdf, [POINTS]),
        (encoded, [POINTS]),
    ],
)
def test_contexts(body, context):
    check(body, context=tuple(context))


@pytest.mark.parametrize(
    "operator",
    [
        lambda points: functional.avg_pool2d(points.view(-1, 1, 48, 48), 4),
        lambda points: functional.conv2d(points.view(-1, 1, 48, 48), points.new_ones(1, 1, 3, 3) / 9, stride=2),
        lambda points: points[:, ::7].square(),
    ],
)
def test_operators_on_large_points(operator):
    check(lambda m, t: m.dense("a", t, 48 * 48).tanh(), operator=operator)


@pytest.mark.parametrize(
    "measure",
    [
        lambda images: torch.view_as_real(torch.fft.rfft2(images)[:, ::2]) / 8,
        lambda images: torch.cat([(z := torch.fft.fftshift(torch.fft.fft2(images), 1)).real, z.imag], dim=2),
        lambda images: torch.fft.ifft2(torch.fft.fft2(images) * torch.fft.fft2(normal(6, 8))).real - images,
        lambda images: torch.cat([images.sum(1), images.sum(2) / 8], dim=1),
    ],
    ids=["some coefficients", "real and imaginary parts", "a blur", "projections"],
)
def test_affine_operators_that_the_tracer_cannot_read(measure):
    check(lambda m, t: m.dense("a", t, 48).tanh(), operator=lambda points: measure(points.view(-1, 6, 8)))


@pytest.mark.parametrize(
    "operator",
    [
        lambda p: torch.div(normal(9), 3 + p.cumsum(1) / 9),
        lambda p: p.cumsum(1) / (3 + p),
        lambda p: p.cumsum(1) * p,
        lambda p: p + p.cumsum(1).div(1, rounding_mode="floor"),
    ],
)
def test_operators_that_only_look_affine_are_not_made_matrices(operator):
    points = normal(2, 9).tanh()
    with Recorder() as recorder:
        predictions = operator(points)
    assert not is_small_matrix(recorder.calls, points, predictions)


def test_an_affine_operator_with_a_large_offset():
    decoder, latents = Net(lambda m, t: 101325 + 3000 * m.dense("a", t, 9)), normal(5, 3)

    def standardise(pressures):
        return (pressures - 101325.3) * 0.0013

    x = standardise(decoder(latents)).detach()
    assert_close(
        tx.ManifoldProjection(decoder, 3, operator=standardise, backend="fused").solve(x).latents,
        latents,
        atol=1e-4,
        rtol=0,
    )


def test_an_operator_that_makes_many_cells_is_traced_and_not_tabulated():
    program = check(
        lambda m, t: m.dense("a", t, 900).tanh(),
        operator=lambda points: functional.interpolate(points[:, None], scale_factor=10),
    )
    assert kinds(program) == "dense sparse"


def test_nearest_pixels_are_those_of_float32():
    decoder = Net(lambda m, t: functional.interpolate(m.dense("a", t, 14)[:, None], 46))  # Float64 picks others.
    x = decoder(normal(5, 3)).detach()
    assert_close(tx.ManifoldProjection(decoder, 3, backend="fused")(x), x, atol=1e-4, rtol=0)


def test_stacking_many_steps_does_not_cost_their_square():
    def trajectory(m, t):
        states = [m.dense("in", t, 4)]
        for _ in range(99):
            states.append(states[-1] + m.dense("field", states[-1], 4).tanh_() / 100)
        return torch.stack(states, dim=1)

    assert sum(op.cells for op in check(trajectory)) < 50 * 400


def check_unfused(body, reason, context=(), operator=None):
    decoder, latents = Net(body), normal(5, 3)
    points = decoder(latents, *context).detach()
    layer = tx.ManifoldProjection(decoder, 3, operator=operator)
    result = layer.solve(points if operator is None else operator(points), init=latents + 0.01, context=context)
    assert not result.fused and reason in repr(layer)
    assert_close(result.points, points, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_call_that_torch_does_not_show_is_not_taken_for_a_constant():
    same_ends = (torch.tensor([1.0, 3, 0, 2, 1])[:, None],)
    unseen = torch.jit.trace(lambda h: h + h.sin() / 1000, same_ends)
    check_unfused(lambda m, t, y: m.dense("a", t, 9) + unseen(y), "outside torch's functions", same_ends)
    check_unfused(lambda m, t: (h := m.dense("a", t, 9)) + unseen(h) / 1000, "outside torch's functions")
    check_unfused(lambda m, t: m.dense("a", t, 9), "its operator's output does not come", operator=unseen)


def reused_constant(m, t):
    shift = torch.ones(9)
    h = m.dense("a", t, 9) + shift
    shift += 0.001
    return h.tanh() + shift


@pytest.mark.parametrize(
    ("body", "reason", "context"),
    [
        (reused_constant, "changes a constant", ()),
        (lambda m, t: m.dense("a", t, 9).clamp(-1e4, 1e4), "beyond ±256", ()),
        (lambda m, t: torch.einsum("bi,io->bio", t, m.number("w", 3, 4)), "not a product with one matrix", ()),
        (lambda m, t: torch.einsum("bi,io->bo", t, m.number("w", 1, 4)), "not a product with one matrix", ()),
        (lambda m, t: (m.dense("a", t, 9) + m.number("b", 9)).unsqueeze_(2), "unusual arguments", ()),
        (lambda m, t, y: m.dense("a", torch.cat([t, y], 1), 9), "without a row", (torch.zeros(5, 0),)),
        (lambda m, t: torch.vmap(torch.tanh)(m.dense("a", t, 9)), "autograd, because", ()),
        (lambda m, t, p: m.dense("a", t, 21) * torch.vmap(torch.cos)(p).sum(2), "torch.func", (POINTS,)),
    ],
)
def test_what_cannot_be_traced_goes_through_autograd(body, reason, context):
    check_unfused(body, reason, context)


def test_a_change_of_numpy_indices_is_noticed_under_a_context():
    chosen, latents = np.arange(9), normal(5, 3)
    decoder = Net(lambda m, t, y: m.dense("a", t, 12)[:, chosen] + y[:, None])
    layer = tx.ManifoldProjection(decoder, 3, backend="fused")
    for chosen[0] in (0, 11):
        assert layer.solve(decoder(latents, LABELS).detach(), context=LABELS).distance.max() < 1e-3


def random_step(m, name, rng, h, other):
    width = h.shape[1]
    steps = [
        lambda: m.dense(name, h, rng.randint(6, 40)),
        lambda: rng.choice([torch.tanh, torch.sin, functional.silu, functional.softplus])(h),
        lambda: h * m.number(name, width),
        lambda: m.number(name, width) - h / 2,
        lambda: h + (other if other.shape == h.shape else m.dense(name, other, width)),
        lambda: m.dense(name, other, width).sigmoid() * h,
        lambda: torch.cat(rng.sample([h, other], 2), dim=1),
        lambda: h[:, rng.randint(0, 1) : -1],
        lambda: h.flip(1),
        lambda: m.layer(name, nn.LayerNorm, width)(h),
        lambda: m.layer(name, nn.BatchNorm1d, width)(h),
        lambda: h.softmax(1) * width,
    ]
    return rng.choice(steps)()


def random_body(seed):
    def body(m, t):
        rng, values = random.Random(seed), [t, m.dense("in", t, 12)]
        for name in map(str, range(rng.randint(2, 9))):
            values.append(random_step(m, name, rng, values[-1], rng.choice(values)))
        return values[-1]

    return body


@pytest.mark.parametrize("seed", range(60))
def test_random_decoders(seed):
    check(random_body(seed))


def test_a_decoder_that_branches_on_its_context_is_not_fused():
    decoder = Net(lambda m, t, y: m.dense("a", t, 9) * (2 if y.max() > 2 else 1))
    x = decoder(normal(5, 3), LABELS).detach()
    layer = tx.ManifoldProjection(decoder, 3)
    assert not layer.solve(x, context=LABELS).fused
    assert "autograd, because it calls __bool__ on its context" in repr(layer)


def test_a_change_of_wiring_is_noticed_under_a_context():
    def body(m, t, y):
        both = m.dense("a", t, 9), m.dense("b", t, 9)
        return both[m.chosen] + y[:, None]

    decoder, latents = Net(body), normal(5, 3)
    layer = tx.ManifoldProjection(decoder, 3)
    for decoder.chosen in (0, 1):
        assert layer.solve(decoder(latents, LABELS).detach(), context=LABELS).distance.max() < 1e-3


def test_the_backend_can_be_forced():
    fusable, other = Net(residual), Net(lambda m, t: m.dense("a", t, 9).erf())
    x = fusable(normal(2, 3)).detach() + other(normal(2, 3)).detach() / 10
    layer = tx.ManifoldProjection(fusable, 3, backend="autograd")
    assert not layer.solve(x).fused and not layer.freeze().solve(x).fused
    assert "autograd, because backend='autograd' asks for it" in repr(layer)
    with pytest.raises(ValueError, match="backend='fused' cannot run this problem, because it calls erf"):
        tx.ManifoldProjection(other, 3, backend="fused")(x)
    with pytest.raises(ValueError, match="expected backend to be"):
        tx.ManifoldProjection(fusable, 3, backend="cuda")


def test_a_large_blur_of_one_channel_is_left_to_torch():
    def blur(points):
        return functional.conv2d(points.view(-1, 1, 96, 96), torch.ones(1, 1, 9, 9) / 81, padding=4)

    layer = tx.ManifoldProjection(nn.Linear(3, 96 * 96), operator=blur)
    assert "autograd, because its convolutions have so few channels" in repr(layer)
    layer.backend = "fused"
    assert "path: fused" in repr(layer)
