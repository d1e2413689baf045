"""`SurfaceModel` with default settings on tables that have typos, skewed amounts, counts and categories."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

from thesis_ext import SurfaceModel
from thesis_ext._distributed import World
from thesis_ext.io.model_file import load_model
from thesis_ext.surface.anchors import synthetic_anchors
from thesis_ext.surface.scaling import Scaling, Summary
from thesis_ext.surface.validation import is_no_better

NUMBERS = ["spend", "height", "weight", "visits", "member", "trace"]


def customers(rows, seed):
    rng = np.random.default_rng(seed)
    size, wealth = rng.normal(size=(2, rows))
    north = rng.random(rows) < 0.4

    def noise(deviation):
        return deviation * rng.normal(size=rows)

    return pd.DataFrame(
        {
            "spend": np.exp(1.3 * wealth + noise(0.3)),
            "height": 170 + 8 * size + noise(1),
            "weight": 70 + 10 * size + 15 * north + noise(1),
            "visits": rng.poisson(np.exp(0.8 * wealth)).astype(float),
            "member": (wealth + noise(0.3) > 1).astype(float),
            "trace": 1e-7 * (5 + wealth + noise(0.1)),
            "region": np.where(north, "north", "south"),
            "tall": size > 0,
            "name": [f"person {row}" for row in range(rows)],
        }
    )


@pytest.fixture(scope="module")
def dirty():
    table = customers(600, seed=0)
    table.loc[:5, "height"] *= 10
    table.loc[6:11, "weight"] *= 10
    table.loc[12, "trace"], table.loc[13, "member"], table.loc[14, "height"] = 1e5, 700.0, -3e30
    return table


@pytest.fixture(scope="module")
def fitted(dirty):
    return SurfaceModel(keep="all").fit(dirty)


def test_typos_in_the_training_rows_are_the_oddest_and_are_named(fitted, dirty):
    report = fitted.explain(dirty)
    assert set(report["score"].nsmallest(15).index) == set(range(15)) and report["flagged"][:15].all()
    assert report["column"][:15].tolist() == ["height"] * 6 + ["weight"] * 6 + ["trace", "member", "height"]


def test_training_rows_score_as_new_ones_do(fitted, dirty):
    seen, new = fitted.score_samples(dirty[15:]), fitted.score_samples(customers(2000, seed=1))
    assert roc_auc_score([1] * len(seen) + [0] * len(new), np.r_[seen, new]) == pytest.approx(0.5, abs=0.05)


def test_noise_among_the_training_rows_is_not_learnt():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 2)) @ rng.normal(size=(2, 12)) + 0.2 * rng.normal(size=(200, 12))
    x[:8] = x.std(0) * rng.normal(size=(8, 12))  # No cell is unusual by itself.
    assert roc_auc_score(np.arange(200) >= 8, SurfaceModel().fit(x).score_samples(x)) > 0.98


def test_a_row_that_is_extreme_but_consistent_is_flagged(fitted):
    row = {"spend": 1, "visits": 1, "member": 0, "trace": 5e-7, "region": "south", "tall": True}
    rows = pd.DataFrame([row | {"height": 170 + 8 * size, "weight": 70 + 10 * size} for size in (0.5, 6)])
    assert fitted.predict(rows).tolist() == [1, -1]


@pytest.mark.parametrize(("column", "share"), [("height", 0.3), ("weight", 0.3), ("trace", 0.4), ("spend", 0.7)])
def test_gross_outliers_do_not_spoil_their_columns(fitted, column, share):
    table = customers(500, seed=1)
    errors = fitted.impute(table.assign(**{column: np.nan}))[column] - table[column]
    assert errors.pow(2).mean() ** 0.5 < share * table[column].std()


def test_a_gross_outlier_does_not_spoil_its_row_s_fills(fitted):
    table = customers(20, seed=1).assign(height=np.nan)
    expected = fitted.impute(table.assign(trace=np.nan))["height"]
    pd.testing.assert_series_equal(fitted.impute(table.assign(trace=9.0))["height"], expected)


@given(hidden=arrays.arrays(bool, (4, 8)), stretch=st.floats(-3, 30), seed=st.integers(0, 99))
def test_fills_are_possible_values_whatever_the_row(fitted, hidden, stretch, seed):
    table = customers(4, seed).drop(columns="name").astype({"tall": "boolean"})
    table[NUMBERS] *= stretch
    filled = fitted.impute(table.mask(hidden))
    assert filled.notna().all(axis=None) and filled.dtypes.equals(table.dtypes)
    pd.testing.assert_frame_equal(filled.mask(hidden), table.mask(hidden))
    fills = filled.where(hidden)
    assert not (fills[NUMBERS] < 0).any(axis=None) and not (fills["visits"] % 1 > 0).any()
    assert set(fills["member"].dropna()) <= {0, 1} and set(filled["region"]) <= {"north", "south"}


def test_a_row_s_answers_are_the_same_alone_and_among_many(fitted):
    """A long batch takes the patches in groups, and its complete rows first. One row takes all patches at once."""
    table = customers(600, seed=1)
    table.loc[::3, "spend"] = table.loc[::4, "weight"] = np.nan
    for method in (fitted.impute, fitted.explain):
        alone = pd.concat([method(table[row : row + 1]) for row in range(13)])
        pd.testing.assert_frame_equal(alone, method(table)[:13], rtol=1e-6, atol=0)


def related(rows=300):
    """A cause, and a table of four columns that follow it."""
    rng = np.random.default_rng(0)
    cause = rng.normal(size=rows)
    return cause, pd.DataFrame(cause[:, None] + 0.3 * rng.normal(size=(rows, 4)), columns=list("abcd"))


def test_fills_keep_to_two_values_and_to_whole_numbers_despite_a_fractional_outlier():
    cause, table = related()
    table = table.assign(sign=np.sign(cause), dose=2.5 * (cause > 0), count=(10 + 3 * cause).round(), fixed=3.0)
    table.loc[0, "count"], table.loc[1, "fixed"] = 12345.6, 1e5
    fills = SurfaceModel(keep="all").fit(table).impute(table[list("abcd")].reindex(columns=table.columns))
    assert [set(fills[name]) for name in ("sign", "dose", "fixed")] == [{-1, 1}, {0, 2.5}, {3}]
    assert (fills["count"] % 1 == 0).all()


@pytest.mark.parametrize("kind", ["Int64", "UInt8", "polars"])
def test_an_integer_column_stays_one(fitted, kind):
    table = customers(20, seed=1)
    table["visits"] = table["visits"].mask(table.index < 5).astype("Int64" if kind == "polars" else kind)
    gappy = pl.from_pandas(table) if kind == "polars" else table
    filled = fitted.impute(gappy)["visits"]
    assert filled.dtype == gappy["visits"].dtype
    assert filled.to_list() == fitted.impute(table.astype({"visits": float}))["visits"].tolist()


def test_an_amount_s_fills_are_not_swamped_by_its_far_tail():
    """Too many cells are in other units for any to be a gross outlier, so the column is modelled as a logarithm."""
    cause, table = related(500)
    table["amount"] = (50 + 5 * cause) * np.where(table.index < 40, 500, 1)
    fills = SurfaceModel().fit(table).impute(table.assign(amount=np.nan))["amount"]
    assert fills.median() < 2 * table["amount"].mean()


@pytest.mark.parametrize("seed", range(3))
def test_gross_outliers_among_the_held_out_rows_do_not_raise_the_threshold(seed):
    _, table = related()
    for row in range(36):
        table.iloc[row, row % 4] = 100 + 10 * row
    assert (SurfaceModel(random_state=seed, keep="all").fit(table).predict(table[:36]) == -1).all()


def test_a_long_table_may_have_more_causes_than_half_its_columns():
    rng = np.random.default_rng(0)
    causes = rng.normal(size=(1500, 5))
    x = np.column_stack([causes, causes.sum(1)])
    errors = SurfaceModel().fit(x).impute(np.where(np.arange(6) == 0, np.nan, x)) - x
    assert errors[:, 0].std() < 0.1


def test_a_cell_that_is_usual_for_its_column_but_not_for_its_row_is_odder_than_a_large_row(fitted):
    row = {"spend": 1, "visits": 1, "member": 0, "trace": 5e-7, "region": "south", "tall": True}
    large, mismatched = fitted.score_samples(pd.DataFrame([row | {"height": 186, "weight": w} for w in (90, 70)]))
    assert mismatched < fitted.offset_ < large


@pytest.mark.parametrize("kind", ["str", "object", "category", "polars"])
def test_categories_are_filled_in_the_column_s_type(fitted, kind):
    table = customers(200, seed=1)
    gappy = table.assign(region=table["region"].mask(table.index > 0))
    gappy = pl.from_pandas(gappy) if kind == "polars" else gappy.astype({"region": kind}).mask(gappy.isna())
    filled = fitted.impute(gappy)["region"]
    assert np.mean(np.array(filled) == table["region"]) > 0.97
    assert str(filled.dtype) == str(gappy["region"].dtype)


def test_categories_inform_fills_and_may_be_absent_or_new(fitted):
    assert fitted.categories_.keys() == {"region", "tall"}
    table = customers(200, seed=1)
    gappy = table.assign(weight=np.nan)
    told, absent, new = map(fitted.impute, (gappy, gappy.drop(columns="region"), gappy.assign(region="east")))
    assert (told["weight"] - table["weight"]).std() < (absent["weight"] - table["weight"]).std() / 2
    assert new["weight"].equals(absent["weight"]) and (new["region"] == "east").all()


def test_numbered_levels_are_recognised_as_floats():
    table = customers(200, seed=0)
    table["region"] = np.where(table["region"] == "north", 7, 9)
    model = SurfaceModel(hidden_sizes=(16,)).fit(table.astype({"region": "category"}))
    as_floats = table.astype({"region": float})
    np.testing.assert_array_equal(model.score_samples(as_floats), model.score_samples(table))
    assert (model.impute(table.assign(region=np.nan))["region"] == table["region"]).mean() > 0.9


def test_the_reported_errors_are_those_of_new_rows(fitted):
    table, errors = customers(1000, seed=1), fitted.errors_
    assert list(errors.index) == [*NUMBERS, "region", "tall"]
    assert errors.loc["height", "baseline"] == pytest.approx(table["height"].std(), rel=0.25)
    assert errors.loc["region", "baseline"] == pytest.approx(0.4, abs=0.15)
    gappy = table.mask(np.random.default_rng(0).random(table.shape) < 0.1).assign(height=np.nan)
    assert errors.loc["height", "error"] == pytest.approx((fitted.impute(gappy)["height"] - table["height"]).std(), 0.5)


@pytest.mark.parametrize("shape", [(400, 5), (250, 30)])
@pytest.mark.parametrize("seed", range(3))
def test_a_fit_no_better_than_the_means_fails(seed, shape):
    """Among many columns, some gain a little by chance."""
    with pytest.raises(ValueError, match="no better than the column means"):
        SurfaceModel(3).fit(np.random.default_rng(seed).normal(size=shape))


def test_with_fixed_epochs_such_a_fit_is_kept_with_the_same_message_as_a_warning():
    x = np.random.default_rng(0).normal(size=(400, 5))
    with pytest.raises(ValueError) as refused:
        SurfaceModel(hidden_sizes=(16,)).fit(x)
    with pytest.warns(UserWarning) as warned:
        model = SurfaceModel(hidden_sizes=(16,), epochs=1).fit(x)
    assert [(str(each.message), each.filename) for each in warned] == [(str(refused.value), __file__)]
    assert np.isfinite(model.score_samples(x)).all()


def test_a_gain_counts_by_the_cells_behind_it():
    one_column, all_columns = np.array([[1, 1], [1, 1], [0.9, 1]]), np.tile([0.95, 1], (30, 1))
    assert is_no_better(one_column, np.array([100, 100, 3])) and not is_no_better(one_column, np.full(3, 100))
    assert not is_no_better(all_columns, np.full(30, 25))


def test_a_saved_model_keeps_its_categories_and_errors(fitted, dirty, tmp_path):
    fitted.save(tmp_path / "model")
    loaded, gappy = SurfaceModel.load(tmp_path / "model"), dirty[:20].assign(region=None, spend=np.nan)
    pd.testing.assert_frame_equal(loaded.errors_, fitted.errors_)
    pd.testing.assert_frame_equal(loaded.impute(gappy), fitted.impute(gappy), check_exact=True)
    assert b"person" not in (tmp_path / "model").read_bytes()


@pytest.mark.parametrize("scale", ["standard", "none"], ids=["table", "images"])
def test_a_file_s_anchors_do_not_give_the_rows_away(scale, tmp_path):
    """Someone with the file tries to tell training rows from others by how near a decoded anchor comes."""
    digits = np.random.default_rng(0).permutation(load_digits().data / 16)[:600]
    model = SurfaceModel(6, (64, 64), 2, scale=scale).fit(digits[:300])
    model.save(tmp_path / "model")
    anchors = load_model(tmp_path / "model", "surface model")[0]["layer.anchors"]
    nearest = torch.cdist(torch.tensor(model.transform(digits)).float(), anchors).amin(1)
    assert roc_auc_score(np.arange(600) >= 300, nearest) < 0.65


@given(st.integers(5, 60))
def test_each_anchor_is_a_blend_of_five_rows_or_more(rows):
    shares = synthetic_anchors(torch.eye(rows))
    assert len(shares) == rows and ((shares != 0).sum(1) >= 5).all()
    torch.testing.assert_close(shares.sum(1), torch.ones(rows))


@given(st.floats(1e3, 1e100), st.sampled_from([-1, 1]), st.integers(0, 5))
def test_one_gross_outlier_hardly_moves_the_scaling(size, sign, column):
    x = customers(300, seed=0)[NUMBERS].to_numpy()
    damaged = x.copy()
    damaged[0, column] = sign * size * 1e3
    clean, dirty = (Scaling.make("standard", each, Summary.of(each, World())) for each in (x, damaged))
    np.testing.assert_allclose(dirty.forward(x), clean.forward(x), atol=0.1, rtol=0.05)
    np.testing.assert_allclose(dirty.inverse(dirty.forward(x)) / x.std(0), x / x.std(0), atol=1e-4)
    assert dirty.knee[0] > 0 and not dirty.knee[1:3].any()


PIXELS = np.random.default_rng(0).integers(256, size=(12, 64), dtype=np.uint8)


@pytest.mark.parametrize(
    ("x", "scale"),
    [
        pytest.param(PIXELS, "range", id="flat bytes"),
        pytest.param(PIXELS / 255, "none", id="flat shades"),
        pytest.param(np.random.default_rng(0).random((12, 8, 8)), "none", id="two axes"),
        pytest.param(np.random.default_rng(0).random((12, 64)), "standard", id="many values"),
        pytest.param(PIXELS[:, :5], "standard", id="narrow bytes"),
        pytest.param(pd.DataFrame(PIXELS / 255), "standard", id="DataFrame"),
    ],
)
def test_only_images_keep_their_units(x, scale):
    assert SurfaceModel(hidden_sizes=(8,), epochs=1, batch_size=12).fit(x).scale_ == scale
