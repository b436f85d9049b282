"""Finds the layers that an exporter wrote as several nodes, so that each is one step again."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sensorserve.convert.onnx.rules.layers import attend, is_bias, is_weight
from sensorserve.convert.onnx.rules.table import PATTERNS, Function
from sensorserve.convert.onnx.rules.values import Computed, aten, call, linear, listed, move_axis


def _pattern(op: str, *, either_order: bool = False) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        PATTERNS.setdefault(op, []).append(function)
        if either_order:
            PATTERNS[op].append(lambda a, b: function(b, a))
        return function

    return add


def _inputs(x: Any, op: str) -> list[Any]:
    """Returns the inputs of the node that gave x, if it is of this type, and otherwise none."""
    return x.made_by[1] if isinstance(x, Computed) and x.made_by[0] == op else []


def _number(x: Any) -> float:
    """Returns a constant's single value, or else NaN."""
    return float(x) if isinstance(x, Tensor) and x.numel() == 1 and x.ndim <= 1 else math.nan


def _with_number(x: Any, op: str) -> tuple[Any, float]:
    """Returns the two inputs of x's commutative node, if one is a number, or else x and NaN."""
    for a, b in (pair, pair[::-1]) if (pair := _inputs(x, op)) else ():
        if not math.isnan(_number(b)) and a.shape == x.shape:
            return a, _number(b)
    return x, math.nan


def _unscaled(x: Any) -> tuple[Any, float]:
    """Returns what x is a constant multiple of, and the factor."""
    if (pair := _inputs(x, "Div")) and abs(_number(pair[1])) > 0 and pair[0].shape == x.shape:
        return pair[0], 1 / _number(pair[1])
    source, factor = _with_number(x, "Mul")
    return source, 1.0 if source is x else factor


@_pattern("Add", either_order=True)
def _linear(product: Any, bias: Any) -> Any:
    x, weight = _inputs(product, "MatMul") or (None, None)
    if is_weight(weight) and is_bias(bias, weight) and bias.ndim <= product.ndim:  # type: ignore[arg-type]
        return linear(x, weight.T, bias.flatten())  # type: ignore[union-attr]
    return None


@_pattern("Log")
def _log1p(total: Any) -> Any:
    x, added = _with_number(total, "Add")
    return call(aten.log1p.default, x) if added == 1 else None


@_pattern("Mul", either_order=True)
def _silu(x: Any, gate: Any) -> Any:
    return call(aten.silu.default, x) if any(y is x for y in _inputs(gate, "Sigmoid")) else None


@_pattern("Mul", either_order=True)
def _gelu(a: Any, b: Any) -> Any:
    """Finds x * (1 + erf(x / sqrt(2))) / 2, which is how opsets below 20 hold it."""
    if _number(b) == 0.5 and (pair := _inputs(a, "Mul")) and a.ndim:
        candidates = [(*pair, 0.5), (*pair[::-1], 0.5)]
    else:
        (x, first), (gate, second) = _unscaled(a), _unscaled(b)
        candidates = [(a, gate, second), (x, b, first)]
    for x, gate, factor in candidates:
        erf, added = _with_number(gate, "Add")
        inner, scale = _unscaled((_inputs(erf, "Erf") or [None])[0])
        if inner is x and (added, factor) == (1, 0.5) and math.isclose(scale**2, 0.5, rel_tol=1e-6):
            return call(aten.gelu.default, x)
    return None


def _averaged(mean: Any) -> Any:
    """Returns the tensor of which this is the mean over the last axis, or else None."""
    if not (inputs := _inputs(mean, "ReduceMean")):
        return None
    x, axes = inputs[0], listed([*inputs, mean.made_by[2].get("axes")][1], "axes")
    return x if axes in ([-1], [x.ndim - 1]) and mean.ndim == x.ndim else None


@_pattern("Div")
def _layer_norm(centred: Any, deviation: Any) -> Any:
    """Finds a layer norm as opsets below 17 hold it. Its weights follow as nodes of their own."""
    x, mean = _inputs(centred, "Sub") or (None, None)
    variance, epsilon = _with_number((_inputs(deviation, "Sqrt") or [None])[0], "Add")
    base, power = _inputs(_averaged(variance), "Pow") or (None, None)
    if x is not None and _averaged(mean) is x and base is centred and _number(power) == 2:
        return (
            call(aten.layer_norm.default, x, [x.shape[-1]], None, None, epsilon)
            if epsilon > 0
            else None
        )
    return None


@_pattern("MatMul")
def _attention(weights: Any, v: Any) -> Any:
    """Finds softmax(q k' * scale + mask) v.

    A query that sees no key gets NaN from a softmax, and 0 from attention. So the mask must rule
    that out, or the file must replace those NaN by 0.
    """
    test, zero, shares = _inputs(weights, "Where") or (None, None, weights)
    is_guarded = _number(zero) == 0 and any(x is shares for x in _inputs(test, "IsNaN"))
    if not _inputs(shares, "Softmax") or not (is_guarded or shares is weights):
        return None
    if shares.node.op is not aten.softmax.int or shares.node.args[1] != -1:
        return None
    (total,) = _inputs(shares, "Softmax")
    scores, mask = _inputs(total, "Add") or (total, None)
    scores, scale = _unscaled(scores)
    if not _inputs(scores, "MatMul") or scores.shape != total.shape:
        return None
    (q, q_scale), (keys, k_scale) = map(_unscaled, _inputs(scores, "MatMul"))
    hides_none = mask is None or (isinstance(mask, Tensor) and torch.isfinite(mask).any(-1).all())
    is_alike = (
        q.shape[:-2] == keys.shape[:-2] == v.shape[:-2] and min(q.ndim, keys.ndim, v.ndim) > 1
    )
    fits = mask is None or (mask.ndim > 1 and mask.shape[-1] == total.shape[-1])
    if (
        is_alike
        and fits
        and (is_guarded or hides_none)
        and (scale := scale * q_scale * k_scale) > 0
    ):
        return attend(q, move_axis(keys, -1, -2), v, mask, scale)
    return None
