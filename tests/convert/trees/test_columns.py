"""An ensemble's names, categories and options, and what cannot be saved."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble as sk
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, RobustScaler, StandardScaler
from xgboost import XGBClassifier, XGBRegressor

import sensorserve
from sensorserve import Category
from sensorserve.convert.trees import from_lightgbm
from sensorserve.errors import SensorserveError
from sensorserve.inference.result import BAD, GOOD, UNCERTAIN
from sensorserve.model.format.file import read_card
from tests.convert.trees.cases import (
    BOOST,
    HIST,
    KINDS,
    LIGHT,
    assert_same_values,
    frame,
    grades,
    plant,
    readings_of,
    saved,
)

NUMBERS, FOREIGN = [70, 3, 12, 5, 900], ["é1", "ab", "炉", "z", "ü"]
CATEGORIES = {
    "LightGBM": (lambda: LGBMRegressor(**LIGHT, min_data_per_group=9), KINDS, False),
    "LightGBM, ordered numbers": (lambda: LGBMRegressor(**LIGHT), NUMBERS, True),
    "LightGBM, zero as missing": (
        lambda: LGBMRegressor(**LIGHT, zero_as_missing=True),
        KINDS,
        False,
    ),
    "XGBoost": (lambda: XGBRegressor(**BOOST, enable_categorical=True), KINDS, False),
    "XGBoost, DART on numbers": (
        lambda: XGBRegressor(**BOOST, enable_categorical=True, booster="dart"),
        NUMBERS,
        False,
    ),
    "HistGradientBoosting": (lambda: sk.HistGradientBoostingRegressor(**HIST), KINDS, False),
    "HistGradientBoosting, numbers": (
        lambda: sk.HistGradientBoostingRegressor(**HIST),
        NUMBERS,
        False,
    ),
}


@pytest.mark.parametrize(("make", "labels", "ordered"), CATEGORIES.values(), ids=CATEGORIES)
def test_a_frames_categories_keep_their_codes(make, labels, ordered, tmp_path):
    (rows, y), (new, _) = frame(labels=labels, ordered=ordered), frame(seed=1, labels=labels)
    fitted = make().fit(rows, y)
    example = rows[:50].assign(other=1).iloc[:, ::-1]  # Neither order is that of training.
    example["kind"] = example["kind"].cat.reorder_categories(labels[::-1])
    predictor = saved(fitted, example, tmp_path)
    assert predictor.inputs == [*rows]
    assert set(predictor.card.inputs[1].labels) == {*map(str, labels)}
    result = predictor(readings_of(new, predictor.card))
    assert_same_values(result.predictions, fitted.predict(new))
    assert (result.quality == new.isna().any(axis=1) * UNCERTAIN).all()
    assert predictor(np.array([[0, -1, 1013, 0.0]])).quality.tolist() == [BAD]


@pytest.mark.parametrize("dtype", ["bool", "category"])
def test_a_boolean_category_is_sent_as_it_was_fitted(dtype, tmp_path):
    rows, y = frame()
    rows["kind"] = (rows["kind"] == "mill").astype(dtype)
    fitted = sk.HistGradientBoostingRegressor(**HIST, categorical_features=["kind"]).fit(rows, y)
    predictor = saved(fitted, rows, tmp_path)
    assert predictor.card.inputs[1].labels == ["false", "true"]
    assert_same_values(
        predictor(readings_of(rows, predictor.card)).predictions, fitted.predict(rows)
    )


def test_codes_without_labels_stay_numbers_unless_they_are_given_some(tmp_path):
    (x, y), codes = plant(), np.arange(600) % 5
    x[:, 0] = codes
    fitted = LGBMRegressor(**LIGHT).fit(x, y + 3 * (codes % 2), categorical_feature=[0])
    rows = np.column_stack([np.resize([-1, -0.5, 0, 0.9, 1, 3.5, 4, 5, 77, np.nan], 600), x[:, 1:]])
    assert_same_values(saved(fitted, x, tmp_path)(rows).predictions, fitted.predict(rows))
    named = saved(fitted, torch.from_numpy(x), tmp_path, inputs=[Category("kind", KINDS), "P", "T"])
    assert named.card.inputs[0].labels == KINDS
    assert_same_values(named(x).predictions, fitted.predict(x))


def test_labels_that_xgboost_cuts_short_must_be_given(tmp_path):
    rows, y = frame(labels=FOREIGN)
    fitted = XGBRegressor(**BOOST, enable_categorical=True).fit(rows, y)
    with pytest.raises(SensorserveError, match="cut short the labels of 'kind'"):
        saved(fitted, rows, tmp_path)
    predictor = saved(fitted, rows, tmp_path, inputs=["F", Category("kind", FOREIGN), "P", "T"])
    assert_same_values(
        predictor(readings_of(rows, predictor.card)).predictions, fitted.predict(rows)
    )


def test_a_classifier_with_a_polars_example_and_every_option(tmp_path):
    rows, y = frame()
    fitted = XGBClassifier(**BOOST, enable_categorical=True).fit(rows, grades(y, 2))
    example = pl.DataFrame(
        {k: v.astype(object).where(v.notna(), None).tolist() for k, v in rows.items()}
    )
    options = {"period": "1m", "missing": {"P": [-999]}, "fill_missing": True}
    state = Category("state", ["calm", "rough"])
    predictor = saved(fitted, example, tmp_path, outputs=[state], **options)
    assert predictor.outputs == ["state_calm", "state_rough", "state"]
    assert (predictor.card.period, predictor.card.outputs[2].labels) == (60, state.labels)
    typical = predictor.card.inputs[2].typical
    result = predictor(np.array([[1, 2, typical, 0], [1, 2, -999, 0], [1, np.nan, typical, 0]]))
    assert result.quality.tolist() == [GOOD, UNCERTAIN, BAD]
    assert result.predictions[0].tolist() == result.predictions[1].tolist()
    staged = sensorserve.save(fitted, example, "trees", tmp_path, outputs=[state], stage=True)
    assert read_card(staged).inputs[2].missing_values == [-999]
    assert sensorserve.load("trees", tmp_path).version == "1"


def test_an_examples_numbered_columns_are_found_by_their_numbers(tmp_path):
    rows, y = frame()
    rows = rows.drop(columns="kind").set_axis([0, 1, 2], axis=1)
    predictor = saved(LGBMRegressor(**LIGHT).fit(rows, y), rows[[1, 2, 0]], tmp_path)
    assert predictor.card.inputs[1].typical == pytest.approx(1013, abs=10)


def test_a_scaler_keeps_its_last_bits(tmp_path):
    x, y = plant()
    scaler = StandardScaler().set_output(transform="pandas").fit(x)
    fitted, rows = LGBMRegressor(**LIGHT).fit(scaler.transform(x), y), x + 0.005
    predictor = saved(fitted, x, tmp_path, scaler=scaler)
    np.testing.assert_array_equal(predictor.scaling.preprocess(rows).scaled, scaler.transform(rows))
    assert_same_values(predictor(rows).predictions, fitted.predict(scaler.transform(rows)))


@pytest.mark.parametrize("step", [StandardScaler(), RobustScaler(), "passthrough"], ids=str)
def test_a_pipeline_keeps_its_scaler_and_names(step, tmp_path):
    rows, y = frame()
    rows = rows.drop(columns="kind")
    fitted = make_pipeline(step, XGBRegressor(**BOOST)).fit(rows, y)
    predictor = saved(fitted, rows.iloc[:, ::-1], tmp_path)
    assert predictor.inputs == [*rows]
    assert predictor.card.inputs[1].typical == pytest.approx(1013, abs=10)
    assert_same_values(predictor(rows.to_numpy()).predictions, fitted.predict(rows))


def squared_error(truth, predicted):
    return predicted - truth, np.ones_like(truth)


def test_a_custom_objective_of_a_regressor_gives_its_raw_scores(tmp_path):
    x, y = plant()
    fitted = LGBMRegressor(**LIGHT, objective=squared_error).fit(x, y)
    assert_same_values(saved(fitted, x, tmp_path)(x).predictions, fitted.predict(x))


X, Y = plant(200, gaps=False)
ROWS, WEAR = frame(200)


def light(rows=X, **options):
    return LGBMRegressor(**LIGHT, **options).fit(rows, Y)


REFUSALS = {
    "linear trees": (lambda: light(linear_tree=True), X, {}),
    "gblinear": (lambda: XGBRegressor(booster="gblinear", n_estimators=2).fit(X, Y), X, {}),
    "custom objective, LightGBM gives no probabilities": (
        lambda: LGBMClassifier(**LIGHT, objective=squared_error).fit(X, Y > 6),
        X,
        {},
    ),
    "only one class, ok": (lambda: LGBMClassifier(**LIGHT).fit(X, ["ok"] * len(X)), X, {}),
    "could rename the classes": (
        lambda: LGBMClassifier(**LIGHT).fit(X, Y > 6).booster_,
        X,
        {"outputs": [Category("state", [1, 0])]},
    ),
    "Custom init estimator": (
        lambda: sk.GradientBoostingRegressor(n_estimators=2, init=Ridge()).fit(X, Y),
        X,
        {},
    ),
    "takes no NaN": (
        lambda: sk.GradientBoostingRegressor(n_estimators=2).fit(X, Y),
        X,
        {"fill_missing": False},
    ),
    "its pipeline has MinMaxScaler": (
        lambda: make_pipeline(MinMaxScaler(), LGBMRegressor(**LIGHT)).fit(X, Y),
        X,
        {},
    ),
    "it is a Ridge": (lambda: Ridge().fit(X, Y), X, {}),
    "not fitted": (sk.RandomForestRegressor, X, {}),
    "call fit": (XGBRegressor, X, {}),
    "rows, 3 inputs": (light, X[:, :2], {}),
    "a lazy frame": (light, pl.DataFrame(X).lazy(), {}),
    "'P' more than once": (lambda: light(ROWS), ROWS[[*ROWS, "P"]], {}),
    "holds infinity": (light, X + np.inf, {}),
    "needs 3 different names": (light, X, {"inputs": ["a", "b"]}),
    "not a classifier": (light, X, {"outputs": [Category("y", ["a"])]}),
    "scales in float64": (light, X.astype(np.float32), {"scaler": StandardScaler().fit(X)}),
    "MinMaxScaler does not round": (light, X, {"scaler": MinMaxScaler().fit(X)}),
    "'P', which its example lacks": (lambda: light(ROWS), ROWS.drop(columns="P"), {}),
    "another order": (lambda: light(ROWS), ROWS, {"inputs": ["flow rate", "kind", "T", "P"]}),
    "not among the labels": (lambda: light(ROWS), ROWS.assign(kind="oven"), {}),
    "other labels": (
        lambda: light(ROWS),
        ROWS,
        {"inputs": ["F", Category("kind", [*"abcde"]), "P", "T"]},
    ),
    "kept no labels": (light, ROWS.drop(columns="T"), {}),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_what_cannot_be_matched_is_refused_with_its_cause(words, tmp_path):
    make, example, options = REFUSALS[words]
    with pytest.raises(SensorserveError, match=f"cannot be served: .*{words}"):
        sensorserve.save(make(), example, "trees", tmp_path, **options)
    assert not [*tmp_path.glob("*/*.safetensors")]


MISREADINGS = {
    "one ulp": lambda e: replace(e, thresholds=np.nextafter(e.thresholds, np.inf)),
    "one missing branch": lambda e: replace(
        e, missing_right=e.missing_right ^ (np.arange(len(e.features)) == e.owners[-1])
    ),
    "the rule for zero": lambda e: e,
}


@pytest.mark.parametrize("change", MISREADINGS.values(), ids=MISREADINGS)
def test_the_library_finds_trees_that_are_misread(change, tmp_path, monkeypatch):
    right = from_lightgbm._with_lightgbms_zero
    is_zero = change is MISREADINGS["the rule for zero"]
    monkeypatch.setattr(
        from_lightgbm, "_with_lightgbms_zero", lambda e: change(e if is_zero else right(e))
    )
    x, y = plant()
    with pytest.raises(SensorserveError, match=r"LightGBM gives y1 = .* for the readings"):
        sensorserve.save(LGBMRegressor(**LIGHT).fit(x, y), x[:1], "trees", tmp_path)
