"""Random programs in the kernels, against autograd on the interpreter in float64."""

import pytest
import torch
from torch.testing import assert_close

from tests.projection.decoders import normal
from tests.projection.programs import first_gradients, random_program
from thesis_ext._ops import decode as kernels
from thesis_ext._ops.decode import Observations
from thesis_ext._ops.program import Kind, Op, pack, quantize
from thesis_ext.projection.interpreter import converted, interpret


class Case:
    def __init__(self, seed, rows, device="cpu", **shape):
        self.program, context_size = random_program(seed, **shape)
        self.packed, self.latents = pack(converted(self.program, device)), normal(rows, self.program[0].width)
        self.context = normal(rows, context_size, seed=2) if context_size else None
        self.targets = normal(rows, self.packed.outputs, seed=3)

    def in_kernels(self, packed, rows=slice(None)):
        """The points and the gradients."""
        latents, targets, context = (
            None if tensor is None else tensor[rows].to(packed.device)
            for tensor in (self.latents, self.targets, self.context)
        )
        gradients = first_gradients(packed, latents, Observations(targets, context=context))
        return kernels.decode(packed, latents, context).cpu(), gradients.cpu()

    def in_float64(self):
        latents = self.latents.double().requires_grad_()
        context = None if self.context is None else self.context.double()
        points = interpret(converted(self.program, torch.float64), latents, context)
        return points.detach(), torch.autograd.grad((points - self.targets).square().sum(), latents)[0]

    def check(self, packed, tolerance):
        for actual, expected in zip(self.in_kernels(packed), self.in_float64(), strict=True):
            assert_close(actual.double(), expected, atol=tolerance * (1 + expected.abs().max().item()), rtol=0)


@pytest.mark.parametrize("sites", [1, 5, 70])
@pytest.mark.parametrize("seed", range(16))
def test_values_and_gradients(device, seed, sites):
    case = Case(seed, (1, 3, 8, 53)[seed % 4] if sites < 70 else 1 + seed % 3, device, length=seed % 9, sites=sites)
    case.check(case.packed, 2e-5)


@pytest.mark.parametrize("backend", ["cpu"])
@pytest.mark.parametrize("seed", range(60))
def test_work_across_sites(backend, seed):
    case = Case(seed, 1 + seed % 5, length=3 + seed % 7, widest=(20, 90)[seed % 2], sites=2 + seed, across_sites=True)
    case.check(case.packed, 2e-5)


@pytest.mark.parametrize("backend", ["cpu"])
@pytest.mark.parametrize("seed", range(12))
def test_large_programs_do_not_depend_on_the_batch_or_the_threads(backend, threads, seed):
    shape = {"widest": 900} if seed % 3 == 0 else {"widest": 200, "sites": 150, "across_sites": seed % 3 == 1}
    case = Case(seed, 7, length=8, **shape)
    for packed, tolerance in ((case.packed, 2e-5), (quantize(case.packed) or case.packed, 5e-3)):
        threads(1)
        case.check(packed, tolerance)
        whole = case.in_kernels(packed)
        threads(3)
        for rows in (slice(None), slice(2, 3), slice(3, 5)):
            for alone, together in zip(case.in_kernels(packed, rows), whole, strict=True):
                assert torch.equal(alone, together[rows])


@pytest.mark.parametrize(
    "op",
    [
        Op(Kind.SOFTMAX, 1, 4, 0),
        Op(Kind.SOFTMAX, 1, 3, 2),
        Op(Kind.PRODUCT, 1, 3, 0),
        Op(Kind.SLICE, 1, 3, 0, source=2, count=2),
        Op(Kind.SPARSE, 1, 3, 0, count=1, weight=torch.ones(1), blocks=torch.tensor([[0], [3]]).int()),
        Op(Kind.NORM, 1, 3, 0, count=2, weight=torch.ones(3), bias=torch.zeros(3)),
        Op(Kind.DENSE, 2, 3, 0, weight=torch.eye(3), bias=torch.zeros(3)),
    ],
)
def test_a_program_that_would_leave_its_buffers_is_refused(op):
    scale = Op(Kind.SCALE, 1, 3, 0, weight=torch.ones(3), bias=torch.ones(3))
    with pytest.raises(ValueError, match="to fit its operands"):
        pack([Op(Kind.LATENT, 1, 3), scale, op])
