import pytest
import torch

from tests.projection.decoders import Unfused


@pytest.fixture(params=["cpu", "autograd", "shim", "gpu"])
def path(request):
    """Wraps an MLP so that it runs in the CPU's kernels, through autograd, or in the CUDA kernels.

    `path.fused` says whether kernels run it. For a GPU, that becomes the default device for the test.
    """

    def wrap(decoder):
        return decoder if wrap.fused else Unfused(decoder)

    wrap.name, wrap.fused = request.param, request.param != "autograd"
    if request.param == "shim":
        request.getfixturevalue("shim")
    if request.param == "gpu":
        torch.set_default_device(request.getfixturevalue("gpu"))
        request.addfinalizer(lambda: torch.set_default_device(None))
    return wrap


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
