"""Fixtures that run one test body on the CPU kernels, on the CUDA kernels through the shim, and on a GPU."""

import sys

import pytest

BACKENDS = ("cpu", "shim", "gpu")


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        help="run only the tests of these kernels, and fail if one is missing: some of cpu,shim,gpu",
        type=lambda text: text.split(","),
    )
    parser.addoption("--sanitized", action="store_true", help="use the kernels in build/sanitized")


def pytest_configure(config):
    config.addinivalue_line("markers", "heavy: too many accesses to shared memory for compute-sanitizer's racecheck")
    if config.getoption("sanitized"):
        import importlib.util
        from pathlib import Path

        (path,) = Path(config.rootpath, "build", "sanitized").glob("_native.*")
        spec = importlib.util.spec_from_file_location("thesis_ext._native", path)
        assert spec.name not in sys.modules
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


def _backend_of(item):
    params = getattr(getattr(item, "callspec", None), "params", {})
    named = params.get("backend") or params.get("path")
    return named or next((name for name in ("shim", "gpu") if name in item.fixturenames), None)


def pytest_collection_modifyitems(config, items):
    if wanted := config.getoption("backends"):
        config.hook.pytest_deselected(items=[item for item in items if _backend_of(item) not in wanted])
        items[:] = [item for item in items if _backend_of(item) in wanted]


def _missing(request, reason):
    (pytest.fail if request.config.getoption("backends") else pytest.skip)(reason)


@pytest.fixture
def shim(request, monkeypatch):
    """Sends CPU tensors down the CUDA paths, to the CUDA kernels as compiled for the shim. Returns its runtime."""
    from tests.cuda.shim import BUILD, SUFFIX, ShimRuntime
    from thesis_ext._ops import cuda

    path = BUILD / ("sanitized" if request.config.getoption("sanitized") else "shim") / f"_cuda{SUFFIX}"
    if not path.exists():
        _missing(request, "the shim is not built; run `make test`, or build with CMAKE_ARGS=-DTX_SHIM=ON")
    monkeypatch.setattr(cuda, "runtime", ShimRuntime(path))
    return cuda.runtime


@pytest.fixture
def gpu(request, monkeypatch):
    """A GPU that can run the kernels, with TF32 off. As on the shim, they are used without their proofs."""
    import torch

    from thesis_ext._ops import cuda

    if not torch.cuda.is_available():
        _missing(request, "there is no GPU")
    device = torch.device("cuda", torch.cuda.current_device())
    monkeypatch.setattr(cuda.runtime, "needs_proof", False)
    if reason := cuda.obstacle(device):
        _missing(request, reason)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return device


@pytest.fixture(params=BACKENDS)
def backend(request):
    """The name of the kernels under test."""
    return request.param


@pytest.fixture
def device(request, backend):
    """Where a test that runs on every backend puts its tensors."""
    import torch

    if backend == "gpu":
        return request.getfixturevalue("gpu")
    if backend == "shim":
        request.getfixturevalue("shim")
    return torch.device("cpu")
