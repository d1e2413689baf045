"""The docs' Python examples run, and their links lead somewhere."""

import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import thesis_ext
from tests.cuda.graphs import cuda_api_on_the_shim

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CUDA_PAGE = ROOT / "docs" / "cuda.md"


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run_examples(page):
    torch.manual_seed(0)
    names = {"__name__": "example"}
    for example in examples(page):
        exec(compile(example, str(page), "exec"), names)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page != CUDA_PAGE], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@pytest.mark.parametrize("backend", ["shim", "gpu"])
def test_the_cuda_examples_run(device, backend):
    assert examples(CUDA_PAGE)
    with cuda_api_on_the_shim() if backend == "shim" else nullcontext():
        run_examples(CUDA_PAGE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_no_python_block_escapes_the_tests(page):
    """As one would that is indented, or is fenced as `py` or `pycon`."""
    fences = re.findall(r"^[ >]*(?:```+|~~~+) *py.*$", page.read_text(encoding="utf-8"), re.MULTILINE | re.IGNORECASE)
    assert set(fences) <= {"```python"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_reference_has_every_public_name():
    text = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs" / "api").glob("*.md"))
    assert set(re.findall(r"^::: thesis_ext\.(\w+)$", text, re.MULTILINE)) == set(thesis_ext.__all__)
