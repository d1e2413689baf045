"""Model files that release 0.2.0 saved give the answers that they gave then. Never write these files again.

Those of 0.1.0 are tested with their features, since they need migrations.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

import thesis_ext as tx

FILES = Path(__file__).with_name("released") / "0.2.0"


def test_a_table_with_a_category_a_logarithm_whole_numbers_and_a_sentinel():
    model, gaps = tx.SurfaceModel.load(FILES / "table.safetensors"), pd.read_csv(FILES / "table-in.csv")
    found = model.impute(gaps).join(model.explain(gaps))
    pd.testing.assert_frame_equal(found, pd.read_csv(FILES / "table-out.csv"), check_dtype=False, atol=1e-3, rtol=1e-3)


def test_images():
    model, images = tx.SurfaceModel.load(FILES / "images.safetensors"), load_digits().images[500:506] / 16
    found = np.stack([model.score_samples(images), model.decision_function(images)], axis=1)
    np.testing.assert_allclose(found, pd.read_csv(FILES / "images-out.csv"), atol=1e-3)


def test_a_forecaster_of_many_series_with_a_network_and_a_future_input():
    model = tx.Forecaster.load(FILES / "forecaster.safetensors")
    found = model.predict(pd.read_csv(FILES / "forecaster-in.csv", parse_dates=["time"]))
    expected = pd.read_csv(FILES / "forecaster-out.csv", index_col=[0, 1], parse_dates=[1])
    assert found.index.tolist() == expected.index.tolist()
    np.testing.assert_allclose(found, expected, atol=1e-3)
