"""Reads an XGBoost model, with the labels and the best iteration that Treelite does not know."""

import json
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xgboost
from numpy.typing import NDArray

from sensorserve.convert.trees.ensemble import from_treelite
from sensorserve.convert.trees.source import Source, labels_of, treelite

_Fields = dict[str, msgspec.Raw]
_CLASSIFYING = "binary:logistic", "binary:hinge", "multi:softprob", "multi:softmax"


def read_file(path: Path) -> Source:
    """Returns the model that `save_model` wrote, as a Booster or an estimator would load it."""
    content = path.read_bytes().removeprefix(b"\xef\xbb\xbf").lstrip()
    if not content.startswith(b"{") or b"learner" not in content:
        raise ValueError("it is not a file from XGBoost's save_model")
    if b"\\u" in content and content[1:].lstrip()[:1] == b'"':  # XGBoost leaves those in a name.
        content = json.dumps(json.loads(content), ensure_ascii=False).encode()
    booster = xgboost.Booster(model_file=bytearray(content))
    if (estimator := booster.attr("scikit_learn")) is None:
        return _read(booster, may_classify=True)
    return _read(_up_to_best(booster), may_classify="classifier" in estimator)


def read_fitted(fitted: Any) -> Source:
    """Returns the model of a Booster or of an estimator."""
    if isinstance(fitted, xgboost.Booster):
        return _read(fitted, may_classify=True)
    if not isinstance(fitted, xgboost.XGBModel):
        raise ValueError(f"a {type(fitted).__name__} is neither a Booster nor an estimator")
    is_classifier = isinstance(fitted, xgboost.XGBClassifier)
    source = _read(_up_to_best(fitted.get_booster()), may_classify=is_classifier)
    method: Any = getattr(fitted, "predict_proba" if source.classes else "predict")
    if is_classifier and not source.classes:
        raise ValueError(
            f"with {fitted.objective}, XGBoost gives no probabilities. To serve its raw scores, "
            "save its get_booster()"
        )
    missing = np.nan if fitted.missing is None else float(np.float32(fitted.missing))
    return replace(
        source,
        predict=lambda x: method(x, validate_features=False),
        missing=missing if np.isfinite(missing) else None,
    )


def _up_to_best(booster: Any) -> Any:
    """Returns the trees that an estimator predicts with. A Booster uses them all."""
    best = booster.attr("best_iteration")
    return booster if best is None or _is_linear(booster) else booster[: int(best) + 1]


def _is_linear(booster: Any) -> bool:
    return bool(_settings(booster)["gradient_booster"]["name"] == "gblinear")


def _settings(booster: Any) -> Any:
    return json.loads(booster.save_config())["learner"]


def _read(booster: Any, *, may_classify: bool) -> Source:
    if _is_linear(booster):
        raise ValueError("its booster is gblinear, which has no trees")
    settings, types = _settings(booster), booster.feature_types or ()
    categorical = frozenset(i for i, kind in enumerate(types) if kind == "c")
    encoders: list[dict[str, Any]] = []
    text = _without_encoders(booster.save_raw("json"), encoders)
    ensemble = from_treelite(treelite().frontend.from_xgboost_json(text), np.float32)
    objective, sizes = settings["objective"]["name"], settings["learner_model_param"]
    classes = labels_of("class", range(max(2, int(sizes["num_class"]))))
    is_classifier = may_classify and objective in _CLASSIFYING
    if objective == "multi:softmax" and not is_classifier:
        raise ValueError("it is a regressor whose objective is multi:softmax")
    gives_labels = objective == "multi:softmax"

    def predict(x: NDArray[Any]) -> Any:
        rows = xgboost.DMatrix(x)
        y = booster.predict(rows, output_margin=gives_labels, validate_features=False)
        return np.exp(y - np.logaddexp.reduce(y, 1, float, keepdims=True)) if gives_labels else y

    return Source(
        library="XGBoost",
        ensemble=replace(ensemble, link="softmax") if gives_labels else ensemble,
        predict=predict,
        names=booster.feature_names,
        labels={i: _labels(encoder) for i, encoder in enumerate(encoders) if encoder["values"]},
        categorical=categorical,
        classes=[classes] * int(sizes["num_target"]) if is_classifier else [],
    )


def _without_encoders(
    text: Any,
    encoders: list[dict[str, Any]],
    inside: tuple[str, ...] = ("learner", "gradient_booster", "gbtree", "model"),
) -> bytes:
    """Moves the categories' labels from a model's JSON to `encoders`, as Treelite refuses them."""
    if b'"cats":{"enc":[{' not in (text := bytes(text)):
        return bytes(text)
    fields: dict[str, Any] = msgspec.json.decode(text, type=_Fields)
    if "cats" in fields:
        encoders += msgspec.json.decode(fields.pop("cats"))["enc"]
    for key in fields.keys() & inside:
        fields[key] = msgspec.Raw(_without_encoders(fields[key], encoders))
    return msgspec.json.encode(fields)


def _labels(encoder: dict[str, Any]) -> list[str] | None:
    """Returns a category's labels, unless some are not ASCII, which XGBoost cuts short."""
    values = encoder["values"]
    if "offsets" not in encoder:
        return labels_of("a category", values)
    if not all(0 <= byte < 128 for byte in values):
        return None
    texts = (bytes(values[start:end]) for start, end in pairwise(encoder["offsets"]))
    return labels_of("a category", texts)
