"""Reads scikit-learn's forests and boosted trees."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import ensemble as estimators
from sklearn.base import is_classifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import RobustScaler, StandardScaler
from sklearn.tree import BaseDecisionTree
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from sensorserve.convert.trees.ensemble import from_treelite
from sensorserve.convert.trees.source import Source, labels_of, treelite
from sensorserve.model.categories import label_text

_FAMILIES = "RandomForest", "ExtraTrees", "GradientBoosting", "HistGradientBoosting"
_HISTOGRAM = estimators.HistGradientBoostingRegressor, estimators.HistGradientBoostingClassifier
_KINDS: Any = tuple(
    getattr(estimators, family + task)
    for family in _FAMILIES
    for task in ("Regressor", "Classifier")
)


def steps_of(fitted: Any) -> list[Any]:
    """Returns a pipeline's scaler, if it has one, and its estimator; or an estimator alone."""
    if type(fitted) is not Pipeline:
        return [fitted]
    *first, last = (step for _, step in fitted.steps)
    first = [step for step in first if step not in (None, "passthrough")]
    if [*map(type, first)] not in ([], [StandardScaler], [RobustScaler]):
        raise ValueError(
            f"its pipeline has {', '.join(type(step).__name__ for step in first)}, and only one "
            "StandardScaler or RobustScaler may come before the trees. Convert it with skl2onnx, "
            "and import that"
        )
    for step in first:
        check_is_fitted(step)
    return [*first, last]


def read_fitted(fitted: Any) -> Source:
    """Returns an estimator's model."""
    if not issubclass(type(fitted), (*_KINDS, BaseDecisionTree, estimators.IsolationForest)):
        raise ValueError(
            f"it is a {type(fitted).__name__}, and of scikit-learn's models only single trees, "
            f"{', '.join(_FAMILIES)} and IsolationForest are read. Save a search's "
            "best_estimator_, or convert any other with skl2onnx and import that"
        )
    check_is_fitted(fitted)
    readable, classes, predict = copy.copy(fitted), [], fitted.predict
    if isinstance(fitted, _HISTOGRAM):  # Then Treelite reads the trees on the encoded columns.
        readable._preprocessor = None
    elif isinstance(fitted, BaseDecisionTree):
        readable = _forest_of(fitted)
    else:  # Early stopping leaves fewer.
        readable.n_estimators = len(fitted.estimators_)
    dtype = np.float64 if isinstance(fitted, _HISTOGRAM) else np.float32
    ensemble = from_treelite(treelite().sklearn.import_model(readable), dtype)
    if is_classifier(fitted):
        targets = fitted.classes_ if isinstance(fitted.classes_, list) else [fitted.classes_]
        classes, predict = [labels_of("class", v) for v in targets], fitted.predict_proba
    if getattr(fitted, "loss", None) == "exponential":
        ensemble = replace(ensemble, slope=2)
    names = getattr(fitted, "feature_names_in_", None)
    source = Source(
        library="scikit-learn",
        ensemble=ensemble,
        predict=predict,
        names=None if names is None else [*names],
        classes=classes,
        takes_nan=get_tags(fitted).input_tags.allow_nan,
    )
    if isinstance(fitted, estimators.IsolationForest):
        return replace(source, predict=fitted.decision_function, offset=-float(fitted.offset_))
    return _with_categories(source, fitted) if getattr(fitted, "_preprocessor", None) else source


def _forest_of(tree: Any) -> Any:
    """Returns a forest of this one tree, since Treelite reads only ensembles."""
    task = "Classifier" if is_classifier(tree) else "Regressor"
    forest = getattr(estimators, f"RandomForest{task}")(n_estimators=1)
    fitted = {name: value for name, value in vars(tree).items() if name.endswith("_")}
    vars(forest).update(fitted, estimators_=[tree])
    return forest


def _with_categories(source: Source, fitted: Any) -> Source:
    """Allows for a histogram model's encoder, which puts its codes before the other columns."""
    order = np.argsort(~fitted.is_categorical_, kind="stable")
    categories = fitted._preprocessor.named_transformers_["encoder"].categories_
    known = {
        int(i): np.array([v for v in values if label_text(v) is not None], values.dtype)
        for i, values in zip(order, categories, strict=False)
    }
    has_text = any(values.dtype.kind not in "iuf" for values in known.values())

    def predict(x: NDArray[Any]) -> Any:
        rows = x.astype(object if has_text else float)
        for i, values in known.items():
            given = ~np.isnan(x[:, i])
            rows[given, i] = values[x[given, i].astype(int)]
        return source.predict(rows)

    return replace(
        source,
        ensemble=replace(source.ensemble, features=order[source.ensemble.features]),
        predict=predict,
        labels={i: labels_of("a category", values) for i, values in known.items()},
        categorical=frozenset(known),
    )
