"""A saved ensemble gives its own library's answers, on rows that saving has not seen."""

import lightgbm
import numpy as np
import pytest
import xgboost
from lightgbm import LGBMClassifier, LGBMRanker, LGBMRegressor
from sklearn import ensemble as sk
from sklearn.base import clone, is_classifier
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from xgboost import XGBClassifier, XGBRegressor, XGBRFRegressor

from sensorserve.inference.result import MISSING, UNCERTAIN
from tests.convert.trees.cases import (
    BOOST,
    FOREST,
    HIST,
    LIGHT,
    assert_same_values,
    grades,
    plant,
    saved,
)

TARGETS = {
    "value": lambda y: y,
    "share": lambda y: y / 20,
    "values": lambda y: np.c_[y, -(y**2)],
    "two": lambda y: grades(y, 2),
    "rare": lambda y: grades(y) == 2,
    "three": grades,
    "text": lambda y: np.array(["low", "fair", "high"])[grades(y)],
    "labels": lambda y: np.c_[grades(y, 2), grades(y, 4) % 2],
    "uneven": lambda y: np.c_[grades(y, 2), grades(y, 3)],
}
BAGGED = {"boosting_type": "rf", "subsample": 0.6, "subsample_freq": 1}
CASES = {
    "LightGBM": (LGBMRegressor(**LIGHT), "value"),
    "LightGBM, zero as missing": (LGBMRegressor(**LIGHT, zero_as_missing=True), "value"),
    "LightGBM, no missing values": (LGBMRegressor(**LIGHT, use_missing=False), "value"),
    "LightGBM, Tweedie": (LGBMRegressor(**LIGHT, objective="tweedie"), "value"),
    "LightGBM, square root": (LGBMRegressor(**LIGHT, reg_sqrt=True), "value"),
    "LightGBM, softplus": (LGBMRegressor(**LIGHT, objective="xentlambda"), "share"),
    "LightGBM, DART": (LGBMRegressor(**LIGHT, boosting_type="dart", skip_drop=0), "value"),
    "LightGBM, a forest of classes": (LGBMClassifier(**LIGHT, **BAGGED), "text"),
    "LightGBM, a steep sigmoid": (LGBMClassifier(**LIGHT, sigmoid=1.7), "two"),
    "LightGBM, one against all": (LGBMClassifier(**LIGHT, objective="ova"), "three"),
    "LightGBM, no split": (LGBMRegressor(**LIGHT, min_child_samples=999), "value"),
    "XGBoost": (XGBRegressor(**BOOST), "value"),
    "XGBoost, missing=0": (XGBRegressor(**BOOST, missing=0), "value"),
    "XGBoost, gamma": (XGBRegressor(**BOOST, objective="reg:gamma"), "value"),
    "XGBoost, logistic": (XGBRegressor(**BOOST, objective="reg:logistic"), "share"),
    "XGBoost, DART": (XGBRegressor(**BOOST, booster="dart", rate_drop=0.5), "value"),
    "XGBoost, a forest": (XGBRFRegressor(**BOOST), "value"),
    "XGBoost, pruned": (XGBRegressor(**BOOST, tree_method="exact", gamma=30), "value"),
    "XGBoost, targets": (XGBRegressor(**BOOST), "values"),
    "XGBoost, vector leaves": (XGBRegressor(**BOOST, multi_strategy="multi_output_tree"), "values"),
    "XGBoost, two classes": (XGBClassifier(**BOOST), "two"),
    "XGBoost, hinge": (XGBClassifier(**BOOST, objective="binary:hinge"), "two"),
    "XGBoost, softmax": (XGBClassifier(**BOOST, objective="multi:softmax"), "three"),
    "XGBoost, several labels": (XGBClassifier(**BOOST), "labels"),
    "a single tree": (DecisionTreeRegressor(max_depth=6), "value"),
    "a single tree of classes": (DecisionTreeClassifier(max_depth=6), "text"),
    "RandomForest": (sk.RandomForestRegressor(**FOREST), "value"),
    "RandomForest, tied votes": (sk.RandomForestClassifier(4, random_state=0), "text"),
    "ExtraTrees, targets": (sk.ExtraTreesRegressor(**FOREST), "values"),
    "ExtraTrees, targets with classes": (sk.ExtraTreesClassifier(**FOREST), "uneven"),
    "GradientBoosting, stopped early": (
        sk.GradientBoostingRegressor(n_iter_no_change=1, tol=0.2, random_state=0),
        "value",
    ),
    "GradientBoosting, classes": (sk.GradientBoostingClassifier(**FOREST), "three"),
    "GradientBoosting, exponential": (
        sk.GradientBoostingClassifier(**FOREST, loss="exponential"),
        "rare",
    ),
    "HistGradientBoosting, Poisson": (sk.HistGradientBoostingRegressor("poisson", **HIST), "value"),
    "HistGradientBoosting, classes": (sk.HistGradientBoostingClassifier(**HIST), "text"),
    "IsolationForest": (sk.IsolationForest(n_estimators=6, max_features=2), "value"),
}


def hard_rows(x):
    """Training readings, which are XGBoost's thresholds, and the midpoints that are the others'."""
    random, columns = np.random.default_rng(1), []
    for values in x.T:
        known = np.unique(values)
        middles = (known[1:] + known[:-1]) / 2
        beside = [np.nextafter(middles, side) for side in (-np.inf, np.inf)]
        columns.append(random.choice(np.concatenate([values, middles, *beside]), 3000))
    return np.column_stack(columns)


@pytest.mark.parametrize(("estimator", "target"), CASES.values(), ids=CASES)
def test_an_estimator_keeps_its_answers(estimator, target, tmp_path):
    x, y = plant(gaps=not type(estimator).__name__.startswith("Gradient"))
    fitted, rows = clone(estimator).fit(x, TARGETS[target](y)), hard_rows(x)
    predictor = saved(fitted, x, tmp_path)
    result, outputs = predictor(rows), predictor.card.outputs
    gaps = np.isnan(rows).any(axis=1)
    assert (result.quality == gaps * UNCERTAIN).all()
    np.testing.assert_array_equal(
        predictor.fused_call([(None, rows[~gaps])]).predictions, result.predictions[~gaps]
    )
    if not is_classifier(fitted):
        predict = getattr(fitted, "decision_function", fitted.predict)
        assert_same_values(result.predictions, predict(rows))
        return
    is_class, probabilities = np.array([c.is_discrete for c in outputs]), fitted.predict_proba(rows)
    if target == "labels":
        probabilities = [np.c_[1 - p, p] for p in probabilities.T]
    wanted = np.hstack(probabilities) if isinstance(probabilities, list) else probabilities
    assert_same_values(result.predictions[:, ~is_class], wanted)
    classes = fitted.predict(rows).reshape(len(rows), -1).T
    for i, labels in zip(np.flatnonzero(is_class), classes, strict=True):
        assert result.predictions[:, i].tolist() == [*map(outputs[i].index_of, labels)]


def test_boosters_and_estimators_stop_early_as_their_libraries_do(tmp_path):
    (x, y), (held, _) = plant(), plant(seed=1)
    noise = y.mean() + (held[:, 1] - 1013) / 80
    light = lightgbm.train(
        {"verbose": -1, "num_threads": 1},
        lightgbm.Dataset(x, y),
        valid_sets=[lightgbm.Dataset(held, noise)],
        callbacks=[lightgbm.early_stopping(3, verbose=False)],
        keep_training_booster=True,
    )
    boost = XGBRegressor(early_stopping_rounds=3, n_jobs=1)
    booster = boost.fit(x, y, eval_set=[(held, noise)], verbose=False).get_booster()
    assert light.best_iteration < light.num_trees()
    assert boost.best_iteration + 1 < booster.num_boosted_rounds()
    assert_same_values(saved(light, x, tmp_path)(held).predictions, light.predict(held))
    np.testing.assert_array_equal(
        saved(boost, x, tmp_path)(held).predictions[:, 0], boost.predict(held)
    )
    assert_same_values(
        saved(booster, x, tmp_path)(held).predictions, booster.predict(xgboost.DMatrix(held))
    )


def test_xgboosts_own_sentinel_is_a_missing_reading(tmp_path):
    x, y = plant()
    x = np.nan_to_num(x, nan=-999)
    fitted = XGBRegressor(**BOOST, missing=-999).fit(x, y)
    saved(XGBRegressor(**BOOST).fit(x, y), x, tmp_path)  # Its successor inherits no sentinel.
    result = saved(fitted, x, tmp_path)(x)
    assert_same_values(result.predictions, fitted.predict(x))
    assert (result.input_flags == (x == -999) * MISSING).all()


def test_a_ranker_gives_its_scores(tmp_path):
    x, y = plant()
    fitted = LGBMRanker(**LIGHT).fit(x, grades(y), group=[100] * 6)
    assert_same_values(saved(fitted, x, tmp_path)(x).predictions, fitted.predict(x))
