"""Rules for the `ai.onnx.ml` ops that scale, fill and encode a table's columns."""

import math
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from sensorserve.convert.onnx.rules.reductions import over_norm, with_unit_norm
from sensorserve.convert.onnx.rules.shapes import padded
from sensorserve.convert.onnx.rules.table import ML, Context, rule
from sensorserve.convert.onnx.rules.text import Text
from sensorserve.convert.onnx.rules.values import (
    Value,
    aten,
    call,
    cast,
    concatenate,
    listed,
    look_up,
    require,
    reshape,
)


def as_floats(x: Value) -> Any:
    """Returns whole numbers as float32, and floats as they are."""
    return x if x.dtype.is_floating_point else cast(x, torch.float32)


@rule("Scaler", ML)
def _scaler(c: Context, x: Any, *, offset: Any, scale: Any) -> Any:
    x = as_floats(x)
    x = call(aten.sub.Tensor, x, torch.tensor(offset, dtype=x.dtype))
    y = cast(call(aten.mul.Tensor, x, torch.tensor(scale, dtype=x.dtype)), torch.float32)
    c.mark(y, "normal")
    return y


@rule("Imputer", ML)
def _imputer(
    c: Context,
    x: Value,
    *,
    imputed_value_floats: Any = None,
    imputed_value_int64s: Any = None,
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Any:
    is_float = x.dtype.is_floating_point
    replaced = replaced_value_float if is_float else replaced_value_int64
    fill = torch.tensor(imputed_value_floats if is_float else imputed_value_int64s, dtype=x.dtype)
    if math.isnan(replaced):
        c.mark(x, "gaps")
        return call(aten.where.self, call(aten.isnan.default, x), fill, x)
    return call(aten.where.self, call(aten.eq.Scalar, x, replaced), fill, x)


@rule("Binarizer", ML)
def _binarizer(c: Context, x: Value, *, threshold: float = 0.0) -> Any:
    c.mark(x, "thresholds", lambda _: np.array([threshold]))
    above = cast(call(aten.gt.Scalar, x, threshold), torch.int64)
    # NaN is an error. Its place is beyond this table, which makes its row bad.
    place = call(aten.masked_fill.Scalar, above, call(aten.isnan.default, x), 2)
    return look_up(torch.tensor([0, 1], dtype=x.dtype), place)


@rule("Normalizer", ML)
def _normalizer(c: Context, x: Any, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Any:
    x = cast(x, torch.float32)
    if norm == "MAX":
        return over_norm(x, call(aten.amax.default, x, [-1], True))
    return with_unit_norm(x, int(norm[1]), -1)


@rule("FeatureVectorizer", ML)
def _vectorizer(c: Context, *inputs: Value, inputdimensions: Any) -> Any:
    parts = []
    for x, width in zip(inputs, inputdimensions.tolist(), strict=True):
        rows = x.shape[0] if x.ndim > 1 else 1
        matrix = reshape(cast(x, torch.float32), [rows, math.prod(x.shape) // rows])
        parts.append(padded(matrix, [[0, width - matrix.shape[1]]]))
    return concatenate(parts, 1)


def _matches(c: Context, x: Any, keys: Any) -> Any:
    """Returns [*x's shape, keys] in float32: 1 where a value is the key. NaN matches NaN."""
    if isinstance(x, Text):
        x, table = x.codes, c.findings.vocabularies.codes_of(x, list(keys))
    else:
        table = torch.as_tensor(keys).to(x.dtype)
        if len(choices := table[table.isfinite()].numpy()):
            c.mark(x, "choices", lambda _: choices)
    x = reshape(x, [*x.shape, 1])
    found = call(aten.eq.Tensor, x, table)
    if table.isnan().any():
        c.mark(x, "gaps")
        found = call(aten.where.self, table.isnan(), call(aten.isnan.default, x), found)
    return cast(found, torch.float32)


def _first_match(matches: Value) -> Any:
    """Returns the place of the first key that matches, or else the number of keys."""
    return call(aten.argmax.default, padded(matches, [[0, 1]], 1.0), -1)


@rule("OneHotEncoder", ML, text="reads")
def _one_hot(
    c: Context, x: Any, *, cats_int64s: Any = None, cats_strings: Any = None, zeros: int = 1
) -> Any:
    if isinstance(x, Text):
        y = _matches(c, x, cats_strings)
    else:
        y = _matches(c, cast(x, torch.int64), cats_int64s)
    if zeros:
        return y
    # An unknown category is an error. Its place is beyond this table, which makes its row bad.
    return call(aten.mul.Tensor, y, look_up(torch.ones(y.shape[-1], 1), _first_match(y)))


@rule("LabelEncoder", ML, text="reads")
def _label_encoder(
    c: Context,
    x: Any,
    *,
    keys_floats: Any = None,
    keys_int64s: Any = None,
    keys_strings: Any = None,
    keys_tensor: Any = None,
    values_floats: Any = None,
    values_int64s: Any = None,
    values_strings: Any = None,
    values_tensor: Any = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Any = None,
) -> Any:
    keys = _given(c, keys_floats, keys_int64s, keys_strings, keys_tensor)
    values = _given(c, values_floats, values_int64s, values_strings, values_tensor)
    require(len(keys) == len(values), "different numbers of keys and values")
    default = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    if default_tensor is not None:
        default = listed(_given(c, default_tensor), "default_tensor")[0]
    table = np.append(values, np.array([default], values.dtype))
    return labelled(c, table, _first_match(_matches(c, x, keys)))


@rule("CategoryMapper", ML, text="reads")
def _category_mapper(
    c: Context,
    x: Any,
    *,
    cats_int64s: Any,
    cats_strings: Any,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Any:
    if isinstance(x, Text):
        given = {"keys_strings": cats_strings, "values_int64s": cats_int64s}
    else:
        given = {"keys_int64s": cats_int64s, "values_strings": cats_strings}
    return _label_encoder(c, x, **given, default_int64=default_int64, default_string=default_string)


def _given(c: Context, *attributes: Any) -> Any:
    """Returns the one of these that the node has, as an array."""
    (value,) = (value for value in attributes if value is not None)
    if isinstance(value, Text):
        return c.findings.vocabularies.texts(value)
    return value.numpy() if isinstance(value, Tensor) else value


def labelled(c: Context, labels: Any, index: Value) -> Any:
    """Returns labels[index], for an array of numbers or of texts."""
    if labels.dtype != object:
        return look_up(torch.from_numpy(labels), index)
    text = c.findings.vocabularies.text(labels)
    return Text(look_up(text.codes, index), text.vocabulary[0].expand(index.shape))
