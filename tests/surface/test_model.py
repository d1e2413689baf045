"""`SurfaceModel` on tables and images."""

import weakref
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from sklearn.datasets import load_digits
from sklearn.impute import KNNImputer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

from thesis_ext import ManifoldProjection, SurfaceModel
from thesis_ext._distributed import World
from thesis_ext.io.model_file import load_model, save_model
from thesis_ext.surface.scaling import Summary

FIXTURES = Path(__file__).parent / "fixtures"
QUICK = {"hidden_sizes": (16,), "epochs": 1}


def with_gaps(frame, share, seed=0):
    numbers = frame.select_dtypes("number")
    return frame.assign(**numbers.mask(np.random.default_rng(seed).random(numbers.shape) < share))


def test_projection_answers_in_the_tables_units_and_passes_text_through(model, sensors):
    table = sensors(300, seed=1).set_axis(np.arange(300)[::-1] // 2)
    points, names = model.project(table), model.columns_
    pd.testing.assert_frame_equal(points.drop(columns=names), table.drop(columns=names))
    assert list(points) == list(table)
    assert ((points[names] - table[names]).abs().mean() < 0.06 * table[names].std()).all()
    pd.testing.assert_frame_equal(model.residuals(table), table[names] - points[names])
    decoded = model.inverse_transform(model.transform(table))
    assert (abs(decoded - points[names].to_numpy()) < 1e-4 * table[names].std().to_numpy()).all()


def test_columns_are_found_by_name(model, sensors):
    table = with_gaps(sensors(50, seed=1), 0.1)
    shuffled = table.iloc[:, ::-1].assign(extra=1.5)
    for method in (model.project, model.impute):
        pd.testing.assert_frame_equal(method(shuffled), method(table).iloc[:, ::-1].assign(extra=1.5))
    np.testing.assert_array_equal(model.transform(table.rename(columns=str.upper)), model.transform(table))
    with pytest.raises(ValueError, match="no column 'heat'"):
        model.project(table.drop(columns="heat"))
    with pytest.raises(ValueError, match="several are called 'heat'"):
        model.project(pd.concat([table, table["heat"]], axis=1))
    with pytest.raises(ValueError, match="column 'heat': 'high' is not a number"):
        model.project(table.assign(heat="high"))


@given(hidden=arrays.arrays(bool, (5, 6)), seed=st.integers(0, 99))
def test_impute_fills_every_gap_and_touches_nothing_else(model, sensors, hidden, seed):
    x = np.where(hidden, np.nan, sensors(5, seed)[model.columns_])
    filled = model.impute(x)
    assert np.isfinite(filled).all()
    np.testing.assert_array_equal(filled[~hidden], x[~hidden])
    np.testing.assert_array_equal(model.impute(x[3:4]), filled[3:4])


def test_impute_keeps_the_types_of_whole_columns_and_reads_pandas_gaps(model, sensors):
    table = sensors(20, seed=1).astype({"heat": "Float64", "flow": object})
    table["load"] = table["load"].astype(int)
    truth = table.loc[3, "heat"]
    table.loc[3, "heat"], table.loc[4, "flow"] = pd.NA, None
    filled = model.impute(table)
    assert filled["load"].dtype == int and filled.notna().all(axis=None)
    assert filled.loc[3, "heat"] == pytest.approx(truth, abs=0.1)


@pytest.mark.parametrize(
    ("cell", "dtype", "kept"),
    [(0.1, "float32", True), (0.1, "Float32", True), (2**60 + 1, "Int64", False), (Decimal("0.1"), object, True)],
)
def test_impute_rounds_no_observed_cell(model, sensors, cell, dtype, kept):
    table = sensors(2, seed=1).assign(heat=pd.Series([cell, None], dtype=dtype)).set_axis([7, 7])
    before, after = table["heat"], model.impute(table)["heat"]
    assert after.tolist()[0] == before.tolist()[0] and after.notna().all()
    assert (after.dtype == before.dtype) == kept
    assert model.impute(np.full((1, 6), 2**60 + 1)).tolist() == [[2**60 + 1] * 6]


def test_a_polars_frame_is_answered_with_one(model, sensors):
    table = with_gaps(sensors(30, seed=1), 0.1)
    frame = pl.from_pandas(table).with_columns(day=pl.col("time").dt.date(), serial=pl.Series([2**60 + 1, None] * 15))
    for method in (model.project, model.impute):
        answer = method(frame)
        assert answer.drop(model.columns_).equals(frame.drop(model.columns_)) and answer.schema == frame.schema
        np.testing.assert_array_equal(answer[model.columns_], method(table)[model.columns_])
    assert model.explain(frame)["flagged"].to_list() == model.explain(table)["flagged"].tolist()


def test_only_the_fit_s_sentinels_are_gaps_in_later_rows(sensors, tmp_path):
    table = sensors(200, seed=0)
    table.loc[:4, "flow"] = -200
    with pytest.warns(UserWarning, match="-200 was read as missing in 'flow'"):
        SurfaceModel(**QUICK).fit(table).save(tmp_path / "model")
    table.loc[:9, "heat"] = -9999
    filled = SurfaceModel.load(tmp_path / "model").impute(table)
    assert (filled["flow"] != -200).all() and filled["heat"].equals(table["heat"])


def test_numbers_that_are_not_modelled_are_named(sensors):
    table = sensors(50, seed=0).assign(order_id=range(50), spare=np.nan)
    with pytest.warns(UserWarning, match="'order_id'.*identifiers|'spare'.*empty") as warned:
        assert "order_id" not in SurfaceModel(**QUICK).fit(table).columns_
    assert len(warned) == 2
    assert "order_id" in SurfaceModel(**QUICK, numeric="Order_ID").fit(table.drop(columns="spare")).columns_


def test_a_column_of_small_numbers_counts():
    a, b = np.random.default_rng(0).random((2, 200))
    table = pd.DataFrame({"a": a, "b": b, "ab": a * b, "trace": 1e-6 * (a + b)})
    assert SurfaceModel(**QUICK).fit(table).residuals(table)["trace"].abs().mean() < 2e-7


def test_impute_beats_nearest_neighbours_on_digits():
    digits = load_digits().data / 16
    hidden = np.random.default_rng(0).random(digits.shape) < 0.2
    gappy = np.where(hidden, np.nan, digits)
    ours = SurfaceModel(hidden_sizes=(96, 96), epochs=8).fit(gappy).impute(gappy)
    assert np.square(ours - digits).mean() < np.square(KNNImputer().fit_transform(gappy) - digits).mean()


@pytest.mark.parametrize("share", [0.0, 0.2, 0.4])
def test_about_five_percent_of_fresh_rows_are_flagged_in_any_batch(model, sensors, share):
    fresh = with_gaps(sensors(3000, seed=2), share)
    fresh = fresh[fresh[model.columns_].count(axis=1) > 2]
    assert 0.025 < (model.predict(fresh) == -1).mean() < 0.08
    np.testing.assert_array_equal(model.score_samples(fresh[100:103]), model.score_samples(fresh)[100:103])


def test_a_faulty_sensor_is_flagged_and_named(model, sensors):
    table = sensors(200, seed=3)
    table["clock"] += 0.5  # Within the column's range, and 5 parts in 10¹⁰ of its value.
    report = model.explain(table)
    np.testing.assert_array_equal(report["score"], model.score_samples(table))
    assert report["flagged"].mean() > 0.95
    assert (report["column"] == "clock").mean() > 0.9


def test_rows_that_cannot_be_judged_are_flagged(model, sensors):
    x = sensors(4, seed=4)[model.columns_].to_numpy().copy()
    x[0, 2:], x[1], x[2, 0] = np.nan, np.nan, np.inf
    assert model.score_samples(x)[1:3].tolist() == [-np.inf] * 2
    assert model.predict(x).tolist() == [1, -1, -1, 1]
    assert model.explain(x)["column"].isna().tolist() == [False, True, True, False]
    assert np.isnan(model.project(x)).all(1).tolist() == [False, True, True, False]


def test_a_constant_column_stays_constant_and_a_change_in_it_is_flagged(sensors):
    table = sensors(300, seed=0).assign(volts=0.1 + 0.2, spare=0)
    model = SurfaceModel(**QUICK).fit(table)
    assert SurfaceModel(**QUICK).fit(table[["flow", "heat", "load", "volts", "spare"]]).latent_dim_ == 2
    assert (model.project(table)["volts"] == 0.1 + 0.2).all()
    report = model.explain(table[:10].assign(volts=0.31))
    assert report["flagged"].all() and (report["column"] == "volts").all()
    # Constant cells say nothing about where a row lies.
    assert (model.score_samples(table[:3].assign(**dict.fromkeys(sensors(1, seed=0), np.nan))) == -np.inf).all()


def test_byte_images_are_answered_in_their_own_shape_and_units():
    images = (load_digits().images[:400] * 15).astype(np.uint8)
    model = SurfaceModel(hidden_sizes=(64,), epochs=2).fit(images)
    points = model.project(images)
    assert (model.scale_, model.output_, points.shape, points.dtype) == ("range", "sigmoid", images.shape, np.float32)
    assert points.min() >= 0 and points.max() <= 240 and abs(points - images).mean() < 22
    np.testing.assert_array_equal(model.project(images.reshape(400, 64)), points.reshape(400, 64))
    assert model.inverse_transform(model.transform(images)).shape == images.shape
    with pytest.raises(ValueError, match=r"shape \(8, 8\)"):
        model.project(images.reshape(400, 4, 16))


def test_a_fill_of_images_holds_one_member_s_anchors_at_a_time(monkeypatch):
    images = load_digits().images[:100] / 16
    model, members, alive = SurfaceModel(**QUICK).fit(images), weakref.WeakSet(), []

    def member(*args, **options):
        alive.append(len(members))
        members.add(layer := ManifoldProjection(*args, **options))
        return layer

    monkeypatch.setattr("thesis_ext.surface.inference.ManifoldProjection", member)
    model.impute(np.where(np.eye(8), np.nan, images))
    assert len(alive) > 8 and max(alive) == 0


def test_in_a_pipeline_on_a_table_with_gaps_and_text(sensors):
    table = sensors(400, seed=0)
    pipeline = make_pipeline(SurfaceModel(2, **QUICK), LinearRegression()).set_output(transform="pandas")
    assert pipeline.fit(with_gaps(table, 0.05), table["flow"]).score(table, table["flow"]) > 0.8
    assert list(pipeline[:-1].get_feature_names_out(list(table))) == ["surfacemodel0", "surfacemodel1"]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: t.select_dtypes("number").assign(heat=np.nan).to_numpy(), {}, "have none: 5"),
        (lambda t: t.assign(load=np.inf), {}, "hold inf: 'load'"),
        (lambda t: t.assign(heat=[*map(str, range(19)), "ERR"]), {}, "row 19, column 'heat': 'ERR' is not a number"),
        (lambda t: t.select_dtypes("number").to_numpy(), {"missing": -1}, "missing is for DataFrames"),
        (lambda t: t, {"hidden_sizes": (65536, 65536)}, "weights, past the limit"),
        (lambda t: t, {"device": "abacus"}, "cpu, cuda"),
        (lambda t: t[["time", "site"]], {}, "numeric columns"),
        (lambda t: t[["heat", "time"]], {}, "2 columns that vary"),
        (lambda t: t[:2], {}, "3 rows"),
        (lambda t: t, {"latent_dim": 7}, "latent_dim.*from 1 to 6"),
        (lambda t: t, {"output": "sigmoid"}, r"reaches only \[0, 1\]"),
        (lambda t: t, {"scale": "minmax"}, "scale"),
        (lambda t: t, {"hidden_sizes": (0,)}, "hidden_sizes"),
        (lambda t: t, {"hidden_sizes": 2.5}, "hidden_sizes"),
        (lambda t: t, {"false_alarm_rate": 5}, "false_alarm_rate"),
    ],
)
def test_a_refused_fit_names_the_cause_and_leaves_the_model_whole(change, options, message, sensors):
    model = SurfaceModel.load(FIXTURES / "surface-v1.safetensors")
    table = sensors(20, seed=0)
    before = model.project(table)
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(change(table))
    pd.testing.assert_frame_equal(model.project(table), before)


@given(arrays.arrays(float, (7, 3), elements=st.floats(-1e3, 1e3, width=16) | st.just(np.nan)), st.floats(0, 1e9))
def test_column_statistics_agree_with_pandas(values, offset):
    summary, frame = Summary.of(values + offset, World()), pd.DataFrame(values)
    np.testing.assert_allclose(summary.mean - offset, frame.mean(), atol=1e-5)
    np.testing.assert_allclose(summary.spread, frame.std(ddof=0), atol=1e-5)


def test_a_saved_model_gives_the_same_answers(model, sensors, tmp_path):
    model.save(tmp_path / "model")
    loaded, table = SurfaceModel.load(tmp_path / "model"), with_gaps(sensors(40, seed=5), 0.2)
    assert loaded.get_params() == model.get_params() and vars(loaded).keys() == vars(model).keys()
    for method in ("project", "impute", "explain"):
        pd.testing.assert_frame_equal(getattr(loaded, method)(table), getattr(model, method)(table), check_exact=True)


def test_a_file_from_the_first_release_opens_whole(sensors):
    model = SurfaceModel.load(FIXTURES / "surface-v1.safetensors")
    expected = pd.read_csv(FIXTURES / "surface-v1.csv")
    table = expected[model.columns_]
    assert (model.hidden_sizes, model.latent_dim_, model.scale_) == ((16,), 2, "standard")
    np.testing.assert_allclose(model.transform(table), expected[["t1", "t2"]], atol=0.02)
    np.testing.assert_allclose(model.decision_function(table), expected["decision"], atol=1e-3)


@pytest.mark.parametrize("saved_again", [False, True])
def test_a_file_from_the_first_release_fills_and_explains_as_it_did(saved_again, tmp_path):
    model = SurfaceModel.load(FIXTURES / "surface-v1.safetensors")
    if saved_again:
        model.save(tmp_path / "model")
        model = SurfaceModel.load(tmp_path / "model")
    expected = pd.read_csv(FIXTURES / "surface-v1-gaps.csv")
    table = expected[model.columns_]
    gappy = table.mask(np.eye(6, dtype=bool))
    assert ((model.impute(gappy) - table).abs() < 1e-3 * table.std()).all(axis=None)
    np.testing.assert_allclose(model.explain(gappy)["score"], expected["score"], rtol=0.02)
    assert model.explain(gappy)["column"].tolist() == expected["column"].tolist()


def test_a_file_from_the_first_release_keeps_what_meant_no_value():
    model = SurfaceModel.load(FIXTURES / "surface-v1-markers.safetensors")
    assert model.markers_ == {"a": ["ERR"], "b": ["ERR"], "c": ["ERR", -200]}
    filled = model.impute(pd.DataFrame({"a": ["ERR", "1.5"], "b": 3, "c": [4.5, -200]}))
    np.testing.assert_allclose(filled, [[1.5, 3, 4.5]] * 2, rtol=0.1)


@pytest.mark.parametrize(
    "damage",
    [
        *(
            lambda t, s, name=name: t.update({name: t[name][..., :1]})
            for name in ("layer.decoder.0.weight", "layer.anchors", "scaling.unit", "calibration.limits")
        ),
        lambda t, s: t["layer.decoder.0.weight"].fill_(np.nan),
        lambda t, s: t["scaling.unit"].zero_(),
        lambda t, s: t.update({"layer.decoder.0.weight": torch.empty(10**12, 0)}),
        lambda t, s: s.update(row_shape=[4 * 10**12]),
        lambda t, s: s.update(row_shape=[-2, -3]),
        lambda t, s: s.update(columns=["a"]),
        lambda t, s: s.update(markers=7),
        lambda t, s: s["resolved"].update(latent_dim_=10**12),
        lambda t, s: s["layer"].update(prior="high"),
        lambda t, s: s.pop("parameters"),
    ],
)
def test_a_damaged_file_is_refused_in_one_line(damage, tmp_path):
    tensors, settings = load_model(FIXTURES / "surface-v1.safetensors", "surface model")
    damage(tensors, settings)
    save_model(tmp_path / "model", "surface model", tensors, settings)
    with pytest.raises(ValueError, match=r"model is damaged: .{10,300}\Z"):
        SurfaceModel.load(tmp_path / "model")
