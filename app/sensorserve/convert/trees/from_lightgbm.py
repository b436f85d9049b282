"""Reads a LightGBM model, and restores the rules for zero that Treelite drops."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np

from sensorserve.convert.trees.ensemble import Ensemble, from_treelite
from sensorserve.convert.trees.source import Source, labels_of, treelite

_ZERO = float(np.float32(1e-35))  # LightGBM takes a reading of at most this size for 0.
_BELOW_ZERO = float(np.nextafter(-_ZERO, -1))


def read_file(path: Path) -> Source:
    """Returns the model that `save_model` wrote."""
    text = path.read_text("utf-8-sig")
    if not text.startswith("tree\n") or "\nend of trees" not in text:
        raise ValueError("it is not a whole file from LightGBM's save_model")
    # With that line, LightGBM reads the trees in threads, where a damaged one aborts the process.
    return read_fitted(lightgbm.Booster(model_str=re.sub("\ntree_sizes=.*", "", text, count=1)))


def read_fitted(fitted: Any) -> Source:
    """Returns a Booster's model, or an estimator's, up to its best iteration."""
    is_booster = isinstance(fitted, lightgbm.Booster)
    if not is_booster and not isinstance(fitted, lightgbm.LGBMModel):
        raise ValueError(f"a {type(fitted).__name__} is neither a Booster nor an estimator")
    text = (fitted if is_booster else fitted.booster_).model_to_string()
    if "\nis_linear=1" in text:
        raise ValueError("it has linear trees. Train it without linear_tree")
    booster: Any = lightgbm.Booster(model_str=text)  # Its `params` have their standard names.
    ensemble = from_treelite(treelite().frontend.from_lightgbm(booster), np.float64)
    ensemble = _with_lightgbms_zero(ensemble)
    if booster.params.get("zero_as_missing"):
        ensemble = _with_zero_as_missing(ensemble, booster.dump_model()["tree_info"])
    summary = booster.dump_model(num_iteration=1)
    names, objective = booster.feature_name(), summary.get("objective", "custom").split()[0]
    infos = {names.index(name): info for name, info in summary["feature_infos"].items()}
    categorical = {i for i, info in infos.items() if info["values"]}
    categorical |= {i for i in booster.params.get("categorical_feature", ()) if type(i) is int}
    classes, predict = [], fitted.predict
    if isinstance(fitted, lightgbm.LGBMClassifier):
        if objective not in ("binary", "multiclass", "multiclassova", "cross_entropy"):
            raise ValueError(
                f"with its {objective} objective, LightGBM gives no probabilities. To serve its "
                "raw scores, save its booster_"
            )
        if len(fitted.classes_) < 2:
            raise ValueError(f"it was fitted on only one class, {fitted.classes_[0]}")
        classes, predict = [labels_of("class", fitted.classes_)], fitted.predict_proba
    elif is_booster and objective in ("binary", "multiclass", "multiclassova"):
        classes = [labels_of("class", range(max(2, summary["num_class"])))]
    return Source(
        library="LightGBM",
        ensemble=ensemble,
        predict=predict,
        names=None if names == [f"Column_{i}" for i in range(len(names))] else names,
        unplaced_labels=[labels_of("a category", v) for v in booster.pandas_categorical or ()],
        categorical=frozenset(categorical),
        classes=classes,
        ranges={
            i: (info["min_value"], info["max_value"])
            for i, info in infos.items()
            if i not in categorical
        },
        last_codes={i: max(info["values"]) for i, info in infos.items() if info["values"]},
    )


def _with_lightgbms_zero(ensemble: Ensemble) -> Ensemble:
    """Moves the thresholds beside zero: tiny readings are 0, and so is any code above -1."""
    limits = ensemble.thresholds
    below = np.where(ensemble.is_categorical[ensemble.owners], -1, _BELOW_ZERO)
    moved = np.where(np.abs(limits) <= _ZERO, np.where(limits < 0, below, _ZERO), limits)
    return replace(ensemble, thresholds=moved)


def _with_zero_as_missing(ensemble: Ensemble, trees: list[dict[str, Any]]) -> Ensemble:
    """Sends 0 and NaN each split's default way. Treelite sends both the way of the number 0."""
    stack = [(tree["tree_structure"], i) for tree, i in zip(trees, ensemble.roots, strict=True)]
    missing_right = ensemble.missing_right.copy()
    while stack:
        split, node = stack.pop()
        if "left_child" in split:
            if split["decision_type"] == "<=" and split["missing_type"] == "Zero":
                missing_right[node] = not split["default_left"]
            sides = ensemble.children[node, :: -1 if ensemble.is_categorical[node] else 1]
            stack += zip((split["left_child"], split["right_child"]), sides, strict=True)
    changed = np.flatnonzero(missing_right != ensemble.missing_right)
    return replace(ensemble, missing_right=missing_right).flipped(changed, _BELOW_ZERO, _ZERO)
