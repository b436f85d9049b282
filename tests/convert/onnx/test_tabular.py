"""What skl2onnx and onnxmltools write gives ONNX Runtime's answers."""

import sys
import warnings

import numpy as np
import onnx
import pandas as pd
import pytest

from sensorserve.compiler.runtime.compiled import Compiled
from sensorserve.model.format.file import read_card, read_model
from tests.support.commands import command
from tests.support.onnx_files import imported, predictions, runtime_answers
from tests.support.server import Server

with warnings.catch_warnings(action="ignore"):
    import lightgbm
    import onnxmltools
    import skl2onnx
    import xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType
    from sklearn import ensemble, linear_model, neural_network, preprocessing, svm
    from sklearn.compose import make_column_transformer
    from sklearn.decomposition import PCA
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline

RANDOM = np.random.default_rng(0)
X = (RANDOM.normal(size=(400, 3)) * [40, 8, 1] + [850, 1013, 0]).astype(np.float32)
X[:, 2] = RANDOM.integers(6, size=400)
VALUE = (X[:, 0] - 850) / 40 + np.sin(X[:, 1] / 8) + np.isin(X[:, 2], [1, 4, 5])
TARGETS = {
    "value": VALUE,
    "pair": np.stack([VALUE, X[:, 1] - 1000], 1),
    "binary": np.where(VALUE > 0.5, 7, -3),
    "text": np.array(["low", "normal", "high"])[np.digitize(VALUE, [0, 1])],
    "three": np.digitize(VALUE, [0, 1]),
    "flag": (VALUE > 0.5).astype(int),
}
FEW = {"n_estimators": 6, "max_depth": 4, "random_state": 0}


def scaled(*steps):
    return make_pipeline(preprocessing.StandardScaler(), *steps)


# The estimator, its target, and whether it takes NaN.
MODELS = {
    "ridge after PCA": (scaled(PCA(2), linear_model.Ridge()), "pair", False),
    "logistic": (scaled(linear_model.LogisticRegression()), "text", False),
    "imputer": (
        make_pipeline(SimpleImputer(), scaled(linear_model.LogisticRegression())),
        "binary",
        True,
    ),
    "normalizer": (
        scaled(preprocessing.Normalizer(), preprocessing.Binarizer(), linear_model.Ridge()),
        "value",
        False,
    ),
    "perceptron": (
        scaled(neural_network.MLPClassifier(8, max_iter=20, random_state=0)),
        "text",
        False,
    ),
    "SVR": (scaled(svm.SVR()), "value", False),
    "SVC": (scaled(svm.SVC(kernel="poly")), "binary", False),
    "SVC of three": (scaled(svm.SVC()), "text", False),
    "forest": (ensemble.RandomForestRegressor(**FEW), "pair", True),
    "scaled forest of two classes": (
        scaled(ensemble.RandomForestClassifier(**FEW)),
        "binary",
        True,
    ),
    "forest of three": (ensemble.ExtraTreesClassifier(**FEW), "text", True),
    "boosting": (ensemble.GradientBoostingClassifier(**FEW), "binary", True),
    "LightGBM": (
        lightgbm.LGBMRegressor(**FEW, verbose=-1, n_jobs=1, min_data_per_group=5),
        "value",
        True,
    ),
    "LightGBM of three": (
        lightgbm.LGBMClassifier(**FEW, verbose=-1, n_jobs=1, min_data_per_group=5),
        "three",
        True,
    ),
    "XGBoost": (xgboost.XGBClassifier(**FEW, n_jobs=1), "flag", True),
}


def converted(path, estimator, x, y):
    library, types = (
        type(estimator).__module__.partition(".")[0],
        [("X", FloatTensorType([None, 3]))],
    )
    with warnings.catch_warnings(action="ignore"):
        estimator.fit(x, y, **({"categorical_feature": [2]} if library == "lightgbm" else {}))
        if library == "sklearn":
            model = skl2onnx.to_onnx(estimator, x[:1])
        else:
            model = getattr(onnxmltools, f"convert_{library}")(estimator, initial_types=types)
    onnx.save(model, path)
    return path


def side_by_side(results, card):
    """ONNX Runtime's results as the columns of an answer."""
    columns = []
    for y in results:
        if isinstance(y, list):
            y = np.array([[row[key] for key in sorted(row)] for row in y])
        elif y.dtype == object:
            y = np.array([card.outputs[len(columns)].index_of(label) for label in y])
        columns.append(y)
    return np.concatenate([y.reshape(len(results[0]), -1) for y in columns], 1)


def on_thresholds(path, x):
    """Rows with one reading on each threshold of the file's trees, and just above it."""
    nodes = [node for node in onnx.load(path).graph.node if node.op_type.startswith("Tree")]
    given = {a.name: onnx.helper.get_attribute_value(a) for node in nodes for a in node.attribute}
    features, values = given.get("nodes_featureids", []), np.float32(given.get("nodes_values", []))
    rows = x[np.arange(2 * len(values)) % len(x)]
    rows[np.arange(len(rows)), features * 2] = [*values, *np.nextafter(values, np.float32(np.inf))]
    return rows


SIMILAR = {"normalizer", "SVC of three", "forest of three", "boosting", "ridge after PCA"}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.full] * (n in SIMILAR)) for n in MODELS]
)
def test_it_gives_onnx_runtimes_answers(tmp_path, name):
    estimator, target, takes_nan = MODELS[name]
    path = converted(tmp_path / "m.onnx", estimator, X, TARGETS[target])
    predictor = imported(path)
    x = np.concatenate([X, on_thresholds(path, X)])
    x[np.arange(60), np.arange(60) % 3] = np.nan if takes_nan else 1
    wanted = side_by_side(runtime_answers(path, X=x), predictor.card)
    np.testing.assert_allclose(predictions(predictor, x), wanted, rtol=1e-4, atol=2e-5)
    assert predictor.card.fill_missing != takes_nan
    assert (predictor.card.outputs[-1].name == "score_7") == (name == "SVC")
    assert all(c.min is None and c.max is None for c in predictor.card.inputs)


def test_the_samples_lie_on_thresholds_and_doubles_stay_unrounded(tmp_path):
    forest, x = ensemble.RandomForestRegressor(**FEW), X.astype(float)
    predictor = imported(path := converted(tmp_path / "m.onnx", forest, x, VALUE))
    tree = forest.estimators_[0].tree_
    feature, limit = tree.feature[0], float(np.float32(tree.threshold[0]))
    x[:, feature] = limit + RANDOM.choice([-1e-9, 0, 1e-9, 1e-4], len(x))
    model = onnx.load(path)  # ONNX Runtime loads it only with the type that its trees give.
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    (wanted,) = runtime_answers(model.SerializeToString(), X=x)
    np.testing.assert_allclose(predictions(predictor, x), wanted, atol=1e-5)
    network = read_model(path.with_suffix(".safetensors")).network
    (call,) = (call for call in network.graph.calls if call.name == "sensorserve.tree_ensemble")
    assert np.isin(network.inputs, call.args[6]).mean() > 0.1
    assert Compiled(network.graph).diagnosed_ops == ["plan", "tree_ensemble"]


def test_a_classifier_of_doubles(tmp_path):
    """ONNX Runtime does not load the file as it is, since its ZipMap takes only floats."""
    fitted, x = scaled(linear_model.LogisticRegression()), X.astype(float)
    answers = predictions(imported(converted(tmp_path / "m.onnx", fitted, x, TARGETS["binary"])), x)
    assert answers[:, 0].tolist() == fitted.predict(x).tolist()
    np.testing.assert_allclose(answers[:, 1:], fitted.predict_proba(x), atol=1e-5)


@pytest.mark.parametrize("gap", [np.nan, -999.0])
def test_an_imputer_of_doubles(tmp_path, gap):
    """A frame's numbers are doubles, for which ONNX Runtime has no Imputer."""
    fitted = make_pipeline(SimpleImputer(missing_values=gap), scaled(linear_model.Ridge()))
    x = np.where(np.eye(len(X), 3), gap, X.astype(float))
    answers = predictions(imported(converted(tmp_path / "m.onnx", fitted, x, VALUE)), x)
    np.testing.assert_allclose(answers[:, 0], fitted.predict(x), atol=1e-5)


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    """A classifier of a frame with numbers, text and whole numbers, and that frame."""
    frame = pd.DataFrame({"T": X[:, 0], "P": X[:, 1], "stage": X[:, 2].astype(np.int64)})
    frame["fuel"] = pd.Series(RANDOM.choice(["coal", "gas", "oil"], len(X)), dtype=object)
    frame["shift"] = pd.Series(RANDOM.choice(["day", "night"], len(X)), dtype=object)
    steps = make_column_transformer(
        (preprocessing.StandardScaler(), ["T", "P"]),
        (preprocessing.OneHotEncoder(), ["fuel", "shift"]),
        (preprocessing.OneHotEncoder(), ["stage"]),
    )
    fitted = make_pipeline(steps, linear_model.LogisticRegression())
    path = tmp_path_factory.mktemp("pipeline") / "kiln.onnx"
    return converted(path, fitted, frame, TARGETS["text"]), fitted, frame


def test_a_pipeline_is_calibrated_and_served_without_onnx(pipeline, tmp_path):
    path, fitted, frame = pipeline
    frame.assign(label=TARGETS["text"]).to_csv(tmp_path / "rows.csv", index=False)
    command(f"import {path} --name kiln --models {tmp_path}/models --calibrate {tmp_path}/rows.csv")
    card = read_card(tmp_path / "models/kiln/1.safetensors")
    assert [c.labels or c.type for c in card.inputs[1:]] == [
        "number",
        "integer",
        ["coal", "gas", "oil"],
        ["day", "night"],
    ]
    assert [c.name for c in card.outputs] == [
        "label",
        *(f"probability_{c}" for c in fitted.classes_),
    ]
    assert card.accuracy.share_right["label"] == pytest.approx(fitted.score(frame, TARGETS["text"]))
    rows = frame[:20].to_dict("records")
    rows += [rows[0] | {"fuel": "wood"}, rows[0] | {"stage": 9}]
    hidden = "import sys; sys.modules.update(onnx=None, onnxruntime=None, onnxscript=None)"
    serve = sys.executable, "-c", f"{hidden}; from sensorserve.cli import main; main()", "serve"
    with Server(tmp_path, command=serve) as server:
        answer = server.post("/predict", json={"features": rows}).json()
    assert answer["quality"] == ["good"] * 20 + ["bad"] * 2
    assert [row[0] for row in answer["predictions"][:20]] == fitted.predict(frame[:20]).tolist()
    shares = [row[1:] for row in answer["predictions"][:20]]
    np.testing.assert_allclose(shares, fitted.predict_proba(frame[:20]), atol=1e-5)


def test_a_missing_reading_is_filled_with_the_scalers_mean(pipeline):
    path, _, frame = pipeline
    typical = [column.typical for column in imported(path).card.inputs[:2]]
    np.testing.assert_allclose(typical, frame[["T", "P"]].mean(), rtol=1e-5)
