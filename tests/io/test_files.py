import pytest
import safetensors.torch
import torch

from thesis_ext.io import model_file
from thesis_ext.io.atomic import atomic_path


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_replaced_file_keeps_its_links_and_permissions(tmp_path):
    path, link = tmp_path / "a.txt", tmp_path / "link.txt"
    path.write_text("old")
    path.chmod(0o600)
    link.symlink_to(path)
    with atomic_path(link) as temporary:
        temporary.write_text("new")
    assert link.is_symlink()
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)


def test_a_model_comes_back_whole(tmp_path):
    weight = torch.arange(6.0).view(2, 3)
    model_file.save_model(tmp_path / "m", "Toy", {"w": weight, "wt": weight.T}, {"name": "é", "sizes": [1, 2]})
    tensors, settings = model_file.load_model(tmp_path / "m", "Toy")
    assert torch.equal(tensors["w"], weight) and torch.equal(tensors["wt"], weight.T)
    assert settings == {"name": "é", "sizes": [1, 2]}


def test_other_files_are_refused_by_name(tmp_path, monkeypatch):
    path = tmp_path / "m"
    for content in (b"", b"not a model", safetensors.torch.save({"w": torch.ones(1)})):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a thesis-ext model file"):
            model_file.load_model(path, "Toy")
    model_file.save_model(path, "Toy", {}, {})
    with pytest.raises(ValueError, match="holds a Toy, not a Forecaster"):
        model_file.load_model(path, "Forecaster")
    monkeypatch.setattr(model_file, "FORMAT_VERSION", 0)
    with pytest.raises(ValueError, match="upgrade thesis-ext"):
        model_file.load_model(path, "Toy")
