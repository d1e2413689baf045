"""The examples beat their baselines on real data. Nothing here skips: the data come with the dependencies."""

import pytest
from matplotlib.image import imread

from examples.__main__ import NAMES, main, run


@pytest.fixture
def found(request, tmp_path):
    """The measurements of the example that the test is named after."""
    name = request.node.name.removeprefix("test_")
    measurements = run(name, tmp_path)
    assert imread(tmp_path / f"{name}.png")[..., :3].std() > 0.05
    return measurements


def test_invert_vae(found):
    assert found["whole digits, projection"] < 0.96 * found["whole digits, encoder"]
    assert found["hidden pixels, projection"] < 0.8 * found["hidden pixels, encoder"]


def test_conditional(found):
    assert found["error, projection"] < 0.97 * found["error, encoder"]
    assert found["accuracy of the best label"] > 0.95


def test_compressed_sensing(found):
    assert found["error, projection"] < 0.8 * found["error, least squares"]


def test_outliers(found):
    assert found["error, Huber loss"] < 0.55 * found["error, squared loss"]


def test_deepsdf(found):
    assert found["error, projection"] < 0.5 * found["error, mean shape"]


def test_tracking(found):
    assert found["error, tracked"] < 0.85 * found["error, each frame alone"]


def test_train_through(found):
    assert found["error, learnt sensor"] < 0.7 * found["error, random sensor"]


def test_export(found):
    assert found["error, loaded program"] < 0.55 * found["error, noisy"]
    assert found["largest difference from the frozen layer"] == 0


def test_clean_table(found):
    assert found["error of the fills, model"] < 0.4 * found["error of the fills, column means"]
    assert found["ROC AUC for rows with a typo"] > 0.95
    assert found["typos whose column is named"] >= 0.85


def test_forecast_many(found):
    assert found["MAPE, model"] < 0.95 * found["MAPE, seasonal naive"]
    assert 0.85 < found["coverage"] < 0.99


def test_causal_ib(found):
    assert found["accuracy, β = 0.003"] > 0.9
    assert found["KL, β = 0.003"] > 1.5 * found["KL, β = 0.03"] > 0.1 > found["KL, β = 1"]


def test_every_example_is_listed_and_tested(request):
    files = {path.stem for path in (request.config.rootpath / "examples").glob("[a-z]*.py")} - {"models", "pictures"}
    assert files == set(NAMES)
    assert [name for name in NAMES if f"test_{name}" not in globals()] == []


def test_the_command_draws_what_is_asked_for(tmp_path, capsys):
    main(["outliers", "--out", str(tmp_path / "new")])
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["outliers.png"]
    assert "error, Huber loss: 0." in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["outlier"])
    assert "no example named outlier;" in capsys.readouterr().err
