"""Where the CUDA kernels cannot run, one warning gives the cause and the remedy."""

import warnings

import pytest
import torch

from thesis_ext._ops import cuda

CPU = torch.device("cpu")


def test_a_working_device_gives_no_warning(shim):
    with warnings.catch_warnings(action="error"):
        assert cuda.usable(CPU)
    assert cuda.shared_bytes(CPU) == shim.controls.shared_bytes


@pytest.mark.parametrize(
    ("error", "capability", "expected"),
    [
        (35, (9, 0), "driver is too old.*update the driver"),
        (222, (12, 1), "driver is too old.*update the driver"),
        (209, (8, 6), r"this GPU is sm_86; set TORCH_CUDA_ARCH_LIST=8\.6"),
        (209, (6, 1), r"need compute capability 7\.5 or later, and this GPU has 6\.1"),
        (1, (9, 0), "failed with cudaErrorInvalidValue"),
        (None, (9, 0), "built without CUDA.*THESIS_EXT_CUDA=1"),
    ],
)
def test_one_warning_names_the_cause(shim, error, capability, expected):
    shim.compute_capability, shim.controls.load_error = capability, error or 0
    if error is None:
        shim.module = None
    with pytest.warns(UserWarning, match=expected) as caught:
        assert not cuda.usable(CPU)
        assert not cuda.usable(CPU)
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match=expected):
        cuda.launch("decode", CPU, {})


def test_the_module_is_probed_with_its_device_selected(shim, monkeypatch):
    """Or else its own guard would go back to device 0, and so make a context there."""
    shim.device_index, selected = 1, []
    monkeypatch.setattr(shim.module, "probe", lambda index: selected.append((index, shim.selected_index)))
    assert cuda.usable(CPU)
    assert selected == [(1, 1)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_real_module_loads_without_a_driver():
    module = pytest.importorskip("thesis_ext._cuda")
    assert module.probe(0) in ("cudaErrorInsufficientDriver", "cudaErrorNoDevice")
