import pytest
import torch

from tests.projection.decoders import Unfused


@pytest.fixture(params=["fused", "autograd"])
def path(request):
    """Wraps an MLP so that it takes one path or the other. `path.fused` says which."""

    def wrap(decoder):
        return decoder if wrap.fused else Unfused(decoder)

    wrap.fused = request.param == "fused"
    return wrap


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
