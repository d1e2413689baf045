"""For the test files that call the whole layer on the shim and on a GPU."""

import pytest


@pytest.fixture(params=["shim", "gpu"])
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def few_anchors(monkeypatch):
    """The shim would spend most of these tests decoding anchors."""
    monkeypatch.setattr("thesis_ext.projection.survey.default_anchor_count", lambda *_: 64)
