"""Rules for sums, extremes and norms."""

import math
import operator
from typing import Any, Literal

import torch
from torch import Tensor

from sensorserve.convert.onnx.rules.table import Context, rule
from sensorserve.convert.onnx.rules.values import (
    Value,
    as_batch,
    aten,
    call,
    cast,
    concatenate,
    constant,
    elementwise,
    from_batch,
    from_end,
    listed,
    require,
    reshape,
    sliced,
)

# What is applied to each value, what reduces them, and what is applied to the result.
_REDUCTIONS = {
    "ReduceSum": (None, aten.sum.dim_IntList, None),
    "ReduceMean": (None, aten.mean.dim, None),
    "ReduceMax": (None, aten.amax.default, None),
    "ReduceMin": (None, aten.amin.default, None),
    "ReduceProd": (None, aten.prod.dim_int, None),
    "ReduceL1": (aten.abs.default, aten.sum.dim_IntList, None),
    "ReduceL2": (aten.square.default, aten.sum.dim_IntList, aten.sqrt.default),
    "ReduceSumSquare": (aten.square.default, aten.sum.dim_IntList, None),
    "ReduceLogSum": (None, aten.sum.dim_IntList, aten.log.default),
    "ReduceLogSumExp": (None, aten.logsumexp.default, None),
}


@rule(" ".join(_REDUCTIONS))
def _reduce(
    c: Context, x: Value, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    require(math.prod(x.shape), "an empty tensor")
    before, op, after = _REDUCTIONS[c.op]
    axes = listed(axes, "axes") or ([] if noop_with_empty_axes else range(x.ndim))
    dims = sorted({from_end(axis, x.ndim) for axis in axes})
    y = call(before, x) if before else x
    y = cast(y, torch.float64) if op is aten.mean.dim and not x.dtype.is_floating_point else y
    for each in dims if op is aten.prod.dim_int else [dims] * bool(dims):
        y = call(op, y, each, bool(keepdims))
    return cast(call(after, y) if after else y, x.dtype)


@rule("GlobalAveragePool GlobalMaxPool")
def _global_pool(c: Context, x: Value) -> Any:
    op = aten.mean.dim if c.op == "GlobalAveragePool" else aten.amax.default
    return call(op, x, list(range(2 - x.ndim, 0)), True)


@rule("ArgMax ArgMin")
def _place_of_extreme(
    c: Context, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Any:
    op, axis = getattr(aten, c.op.lower()).default, from_end(axis, x.ndim)
    if not select_last_index:
        return call(op, x, axis, bool(keepdims))
    place = call(op, call(aten.flip.default, x, [axis]), axis, bool(keepdims))
    return call(aten.rsub.Scalar, place, x.shape[axis] - 1)


@rule("TopK")
def _top(c: Context, x: Value, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    """Sorts stably, since of equal values the first must come first."""
    axis = from_end(axis, x.ndim)
    both = call(aten.sort.stable, x, stable=True, dim=axis, descending=bool(largest))
    count = listed(k, "K")[0]
    return tuple(sliced(call(operator.getitem, both, i), axis, 0, count) for i in (0, 1))


@rule("CumSum")
def _running_sum(c: Context, x: Any, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Any:
    dim = from_end(listed(axis, "axis")[0], x.ndim)
    x = call(aten.flip.default, x, [dim]) if reverse else x
    if exclusive:
        zeros = torch.zeros(sliced(x, dim, 0, 1).shape, dtype=x.dtype)
        x = concatenate([zeros, sliced(x, dim, 0, -1)], dim)
    y = cast(call(aten.cumsum.default, x, dim), x.dtype)
    return call(aten.flip.default, y, [dim]) if reverse else y


@rule("Softmax LogSoftmax")
def _softmax(c: Context, x: Value, *, axis: int | None = None) -> Any:
    op = aten.softmax.int if c.op == "Softmax" else aten.log_softmax.int
    if c.opset >= 13:
        return call(op, x, from_end(-1 if axis is None else axis, x.ndim))
    axis = from_end(1 if axis is None else axis, x.ndim)  # Then it covers all the later axes too.
    return reshape(call(op, reshape(x, [*x.shape[:axis], math.prod(x.shape[axis:])]), -1), x.shape)


@rule("LpNormalization")
def _unit_length(c: Context, x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Any:
    return with_unit_norm(x, p, from_end(axis, x.ndim))


def with_unit_norm(x: Value, order: int, axis: int) -> Any:
    """Returns x over its L1 or L2 norm."""
    norm = call(aten.linalg_vector_norm.default, x, order, [axis], True)
    if order == 2:
        return over_norm(x, norm)
    # It is 0 only if x is. With no comparison, a classifier's probabilities stay in its plan.
    return call(aten.div.Tensor, x, call(aten.clamp.default, norm, torch.finfo(x.dtype).tiny))


def over_norm(x: Value, norm: Value) -> Any:
    """Returns x divided by its norm, or x itself where that is 0."""
    divisor = call(aten.masked_fill.Scalar, norm, call(aten.eq.Scalar, norm, 0), 1.0)
    return call(aten.div.Tensor, x, divisor)


def _affine(y: Any, scale: Any, bias: Any) -> Any:
    y = elementwise(aten.mul.Tensor, y, scale)
    return y if bias is None else elementwise(aten.add.Tensor, y, bias)


@rule("LayerNormalization")
def _layer_norm(
    c: Context,
    x: Value,
    scale: Value,
    bias: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Any:
    sizes, dims = list(x.shape[axis:]), list(range(from_end(axis, x.ndim), 0))
    if all(w is None or (isinstance(w, Tensor) and list(w.shape) == sizes) for w in (scale, bias)):
        y = call(aten.layer_norm.default, x, sizes, scale, bias, epsilon)
    else:
        y = _affine(call(aten.layer_norm.default, x, sizes, None, None, epsilon), scale, bias)
    if c.outputs == 1:
        return y
    variance = call(aten.var.correction, x, dims, correction=0, keepdim=True)
    inverse = call(aten.rsqrt.default, call(aten.add.Tensor, variance, epsilon))
    return y, call(aten.mean.dim, x, dims, True), inverse


@rule("RMSNormalization")
def _rms_norm(
    c: Context,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Any:
    return _affine(call(aten.rms_norm.default, x, list(x.shape[axis:]), None, epsilon), scale, None)


@rule("InstanceNormalization GroupNormalization")
def _group_norm(
    c: Context,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    epsilon: float = 1e-5,
    num_groups: int = 0,
    stash_type: Literal[1] = 1,
) -> Any:
    weights = (  # Before opset 21 a group norm has one for each group.
        constant(w, "scale or bias").repeat_interleave(x.shape[1] // w.shape[0])
        for w in (scale, bias)
    )
    groups = num_groups or x.shape[1]
    return from_batch(call(aten.group_norm.default, as_batch(x), groups, *weights, epsilon))


@rule("BatchNormalization")
def _batch_norm(
    c: Context,
    x: Value,
    *statistics: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: Literal[0] = 0,
) -> Any:
    scale, bias, mean, variance = (
        constant(w, "statistics").double().reshape(-1, *[1] * (x.ndim - 2)) for w in statistics
    )
    scale = scale * (variance + epsilon).rsqrt()
    return _affine(call(aten.sub.Tensor, x, mean.to(x.dtype)), scale.to(x.dtype), bias.to(x.dtype))
