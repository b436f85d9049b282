"""Rules for the linear models and support vector machines of `ai.onnx.ml`, and for ZipMap."""

import math
from itertools import combinations
from typing import Any, Literal

import numpy as np
import torch

from sensorserve.convert.onnx.rules.preprocessing import labelled
from sensorserve.convert.onnx.rules.table import ML, Context, rule
from sensorserve.convert.onnx.rules.values import (
    Value,
    aten,
    call,
    cast,
    concatenate,
    linear,
    listed,
    of_rank,
    past_layer,
    require,
    reshape,
)

PostTransform = Literal["NONE", "SOFTMAX", "LOGISTIC"]
_Kernel = Literal["LINEAR", "POLY", "RBF", "SIGMOID"]


def transformed(scores: Value, post_transform: str) -> Any:
    """Applies a predictor's link function."""
    if post_transform == "SOFTMAX":
        return call(aten.softmax.int, scores, -1)
    return call(aten.sigmoid.default, scores) if post_transform == "LOGISTIC" else scores


def class_labels(c: Context, numbers: Any, texts: Any) -> Any:
    """Returns a classifier's labels, which also name the columns of its probabilities."""
    labels = texts if texts is not None and len(texts) else numbers
    c.findings.classes[:] = labels.tolist()
    return labels


def best_class(c: Context, labels: Any, scores: Value) -> Any:
    """Returns the label of the highest score, or of the first of several."""
    require(scores.shape[-1] == len(labels), f"{scores.shape[-1]} scores for {len(labels)} classes")
    return labelled(c, labels, call(aten.argmax.default, scores, -1))


def _features(c: Context, x: Value) -> Any:
    c.mark(x, "normal")
    return of_rank(cast(x, torch.float32), 2)


def _scores(x: Value, coefficients: Any, intercepts: Any) -> Any:
    weight = torch.tensor(coefficients, dtype=torch.float32).reshape(-1, x.shape[-1])
    return linear(x, weight, None if intercepts is None else torch.tensor(intercepts))


@rule("LinearRegressor", ML)
def _linear_regressor(
    c: Context,
    x: Value,
    *,
    coefficients: Any,
    intercepts: Any = None,
    targets: int = 1,
    post_transform: PostTransform = "NONE",
) -> Any:
    return transformed(_scores(_features(c, x), coefficients, intercepts), post_transform)


@rule("LinearClassifier", ML)
def _linear_classifier(
    c: Context,
    x: Value,
    *,
    coefficients: Any,
    intercepts: Any = None,
    classlabels_ints: Any = None,
    classlabels_strings: Any = None,
    multi_class: int = 0,
    post_transform: PostTransform = "NONE",
) -> Any:
    scores = _scores(_features(c, x), coefficients, intercepts)
    labels = class_labels(c, classlabels_ints, classlabels_strings)
    return best_class(c, labels, scores), transformed(scores, post_transform)


def _kernels(x: Value, support_vectors: Any, kernel_type: str, kernel_params: Any) -> Any:
    """Returns [rows, support vectors]."""
    gamma, offset, degree = listed(kernel_params, "kernel_params") or [0, 0, 0]
    vectors = torch.tensor(support_vectors).reshape(-1, x.shape[-1])
    if kernel_type == "RBF":  # By differences, since |x|² - 2xv + |v|² would cancel.
        gaps = call(aten.sub.Tensor, reshape(x, [x.shape[0], 1, x.shape[1]]), vectors)
        distances = call(aten.sum.dim_IntList, call(aten.square.default, gaps), [-1])
        return past_layer(call(aten.exp.default, call(aten.mul.Tensor, distances, -gamma)))
    if kernel_type == "LINEAR":
        return linear(x, vectors)
    y = linear(x, vectors * gamma, torch.full([len(vectors)], float(offset)))
    if kernel_type == "POLY":
        return call(aten.pow.Tensor_Scalar, y, degree)
    return call(aten.tanh.default, y)


def _near_support_vectors(c: Context, x: Value, support_vectors: Any) -> Any:
    """Returns the features. Far from every support vector, a sample row would test nothing."""
    vectors = support_vectors.reshape(-1, x.shape[-1])
    c.mark(x, "thresholds", lambda feature: vectors[:, feature])
    return _features(c, x)


@rule("SVMRegressor", ML)
def _svm_regressor(
    c: Context,
    x: Any,
    *,
    coefficients: Any,
    rho: Any,
    support_vectors: Any = None,
    n_supports: int = 0,
    kernel_type: _Kernel = "LINEAR",
    kernel_params: Any = None,
    one_class: int = 0,
    post_transform: Literal["NONE"] = "NONE",
) -> Any:
    if n_supports:
        x = _near_support_vectors(c, x, support_vectors)
        y = _scores(_kernels(x, support_vectors, kernel_type, kernel_params), coefficients, rho)
    else:
        y = _scores(_features(c, x), coefficients, rho)
    if one_class:
        return call(aten.where.self, call(aten.gt.Scalar, y, 0), *torch.tensor([1.0, -1]).unbind())
    return y


@rule("SVMClassifier", ML)
def _svm_classifier(
    c: Context,
    x: Any,
    *,
    coefficients: Any,
    rho: Any,
    support_vectors: Any,
    vectors_per_class: Any,
    classlabels_ints: Any = None,
    classlabels_strings: Any = None,
    kernel_type: _Kernel = "LINEAR",
    kernel_params: Any = None,
    post_transform: Literal["NONE"] = "NONE",
) -> Any:
    """Scores each pair of classes, and lets the pairs vote."""
    labels = class_labels(c, classlabels_ints, classlabels_strings)
    require(math.comb(len(labels), 2) == len(rho), "a `rho` that is not one for each pair")
    x = _near_support_vectors(c, x, support_vectors)
    kernels = _kernels(x, support_vectors, kernel_type, kernel_params)
    require(vectors_per_class.sum() == kernels.shape[-1], "a wrong `vectors_per_class`")
    owners = np.repeat(np.arange(len(labels)), vectors_per_class)
    duals, pairs = coefficients.reshape(-1, len(owners)), [*combinations(range(len(labels)), 2)]
    weights = [duals[j - 1] * (owners == i) + duals[i] * (owners == j) for i, j in pairs]
    scores = _scores(kernels, np.array(weights), rho)
    first, second = torch.eye(len(labels))[torch.tensor(pairs).T]
    wins = cast(call(aten.gt.Scalar, scores, 0), torch.float32)
    label = best_class(c, labels, linear(wins, (first - second).T, second.sum(0)))
    if len(labels) == 2:
        scores = concatenate([call(aten.neg.default, scores), scores], -1)
    return label, scores


@rule("ZipMap", ML)
def _zip_map(
    c: Context, x: Value, *, classlabels_int64s: Any = None, classlabels_strings: Any = None
) -> Any:
    """Leaves the scores as they are: each class becomes a column."""
    labels = class_labels(c, classlabels_int64s, classlabels_strings)
    require(x.shape[-1] == len(labels), f"{x.shape[-1]} scores for {len(labels)} classes")
    return x
