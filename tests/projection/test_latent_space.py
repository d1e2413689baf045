"""The latent scale and the preconditioner, on decoders for which they are known."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from tests.projection.decoders import normal
from thesis_ext.projection.curvature import Curvature
from thesis_ext.projection.latent_space import LatentSpace, find_scale

SPACE = LatentSpace(4, torch.float64, torch.device("cpu"), None, 0)
MATRIX = normal(4, 50).double() / 2  # Gives N(0, I) latents outputs of about unit variance.


@pytest.mark.parametrize("units", [1e-3, 1.0, 1e3])
def test_the_scale_is_near_where_the_decoder_saturates(units):
    scale = find_scale(lambda t: (t / units @ MATRIX).tanh(), SPACE)
    assert (scale.axes == 1).all()
    assert units / 4 < scale.low < scale.high < 8 * units


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("units", [1e-3, 1.0, 1e3])
def test_the_scale_of_an_exponential_is_near_where_it_explodes_and_not_where_it_overflows(units, dtype):
    scale = find_scale(lambda t: (t / units @ MATRIX.to(dtype)).exp(), replace(SPACE, dtype=dtype))
    assert units / 4 < scale.low < scale.high < 4 * units


def test_an_axis_in_other_units_gets_its_own_scale():
    units = torch.tensor([1.0, 1e3, 1.0, 1e-2], dtype=torch.float64)
    scale = find_scale(lambda t: (t / units @ MATRIX).tanh(), SPACE)
    assert (scale.low * scale.axes > units / 4).all() and (scale.high * scale.axes < 8 * units).all()


@pytest.mark.parametrize("prior", [0.0, 5.0])
def test_a_linear_decoder_is_preconditioned_by_its_inverse_hessian(prior):
    spread = torch.tensor([1.0, 30.0, 0.1, 2.0], dtype=torch.float64)
    matrix, prior = MATRIX / spread[:, None], prior / spread.square()
    curvature = Curvature.at(lambda t: t @ matrix, SPACE, spread * normal(16, 4), spread)
    product = curvature.preconditioner(prior) @ (2 * (matrix @ matrix.T + prior.diag()))
    assert_close(torch.linalg.eigvals(product).real, torch.ones_like(spread), atol=0.01, rtol=0)
    assert curvature.reliability(prior) > 0.99


def test_a_preconditioner_is_unreliable_where_the_jacobian_varies():
    def decode(t):
        return (8 * t).tanh() @ MATRIX

    ones = torch.ones(4, dtype=torch.float64)
    assert Curvature.at(decode, SPACE, normal(16, 4).double(), ones).reliability(0 * ones) < 0.01
