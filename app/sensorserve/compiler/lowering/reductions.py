"""Rules for sums, extremes, norms and pooling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from sensorserve.compiler.lowering.elementwise import extreme
from sensorserve.compiler.lowering.rules import (
    Context,
    require,
    require_constants,
    rule,
)
from sensorserve.compiler.passes.op_families import named, named_dims
from sensorserve.ops.plan.expressions import Ids, breaks, numbers
from sensorserve.ops.plan.steps import Reduction


def _over(c: Context, x: Ids, axes: Sequence[int], how: Reduction, divisor: int = 1) -> Ids:
    """Reduces x, and keeps its dimensions. An axis whose values lie side by side comes last."""
    ordered = sorted(axes, key=lambda axis: not breaks(np.moveaxis(x, axis, -1)).any())
    for i, axis in enumerate(ordered, 1):
        x = np.expand_dims(c.plan.reduce(x, axis, how, divisor if i == len(axes) else 1), axis)
    return x


def _count(x: Ids, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _mean(c: Context, x: Ids, axes: Sequence[int]) -> Ids:
    return _over(c, x, axes, Reduction.SUM, _count(x, axes))


def _largest(c: Context, x: Ids, axes: Sequence[int], sign: float = 1) -> Ids:
    """Returns the maximum or, with `sign` -1, the minimum."""
    y = _over(c, x if sign > 0 else c.plan.map("mul", x, sign), axes, Reduction.MAXIMUM)
    return y if sign > 0 else c.plan.map("mul", y, sign)


def _centred(c: Context, x: Ids, axes: Sequence[int]) -> Ids:
    """Subtracts the first value and then the mean, so that a large offset costs no digits."""
    first = x[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))]
    x = c.plan.map("sub", x, first)
    return c.plan.map("sub", x, _mean(c, x, axes))


def _over_root_mean_square(c: Context, x: Ids, axes: Sequence[int], eps: float) -> Ids:
    square = c.plan.encode(_mean(c, c.plan.map("mul", x, x), axes), shift=eps)
    return c.plan.map("mul", x, c.plan.map("div", 1.0, c.plan.map("sqrt", square)))


def _affine(c: Context, x: Ids, weight: Any, bias: Any) -> Ids:
    require_constants(weight, bias)
    given = {key: v for key, v in (("scale", weight), ("offset", bias)) if v is not None}
    return c.plan.encode(x, **given) if given else x


def _axes(c: Context, x: Ids) -> list[int]:
    require(x.ndim)
    return [dim % x.ndim for dim in named_dims(named(c.call), x.ndim)]


def _shaped(c: Context, y: Ids) -> Ids:
    """Drops the reduced dimensions, unless the call keeps them."""
    return y if named(c.call).get("keepdim") else y.squeeze(tuple(_axes(c, y)))


@rule("sum mean")
def _sum(c: Context, x: Ids, *_: Any) -> Ids:
    axes = _axes(c, x)
    return _shaped(c, _mean(c, x, axes) if c.name == "mean" else _over(c, x, axes, Reduction.SUM))


@rule("amax amin max min any all", exact=True)
def _extreme(c: Context, x: Any, *rest: Any) -> Any:
    if "other" in named(c.call):
        return extreme(c, x, *rest)
    if c.name in ("any", "all"):
        require(c.call.args[0].dtype == torch.bool and named(c.call).get("dim") != [])
    y = _shaped(c, _largest(c, x, _axes(c, x), -1 if c.name in ("amin", "min", "all") else 1))
    return (y,) if c.name in ("max", "min") and rest else y


@rule("argmax argmin", exact=True)
def _place_of_extreme(c: Context, x: Ids, dim: int | None, keepdim: bool) -> Ids:
    require(dim is not None)
    (axis,) = axes = _axes(c, x)
    best = _largest(c, x, axes, 1 if c.name == "argmax" else -1)
    is_best = c.plan.map("maximum", c.plan.map("eq", x, best), c.plan.map("ne", x, x))
    places = np.arange(x.shape[axis], dtype=float).reshape(-1, *[1] * (x.ndim - 1 - axis))
    return _shaped(c, _largest(c, c.plan.map("where", is_best, places, math.inf), axes, -1))


@rule("var std")
def _spread(c: Context, x: Ids, *_: Any) -> Ids:
    args, axes = named(c.call), _axes(c, x)
    correction = args.get("correction", args.get("unbiased"))
    freedom = _count(x, axes) - (1 if correction is None else correction)
    require(freedom >= 1 and freedom == int(freedom))
    x = _centred(c, x, axes)
    variance = _over(c, c.plan.map("mul", x, x), axes, Reduction.SUM, int(freedom))
    return _shaped(c, c.plan.map("sqrt", variance) if c.name == "std" else variance)


@rule("linalg_vector_norm")
def _norm(c: Context, x: Ids, order: float, *_: Any) -> Ids:
    require(order in (1, 2))
    terms = c.plan.map("abs", x) if order == 1 else c.plan.map("mul", x, x)
    total = _over(c, terms, _axes(c, x), Reduction.SUM)
    return _shaped(c, total if order == 1 else c.plan.map("sqrt", total))


@rule("diff", exact=True)
def _difference(c: Context, x: Any, times: int, dim: int, before: Any, after: Any) -> Ids:
    require(c.call.dtype != torch.bool)
    parts = [c.plan.ids(part) for part in (before, x, after) if part is not None]
    y = np.moveaxis(np.concatenate(parts, dim), dim, 0)
    for _ in range(times):
        y = c.plan.map("sub", y[1:], y[:-1])
    return np.moveaxis(y, 0, dim)


@rule("softmax")
def _softmax(c: Context, x: Ids, dim: int, dtype: Any) -> Ids:
    return np.moveaxis(c.plan.softmax(np.moveaxis(x, dim, -1)), -1, dim)


@rule("log_softmax _log_softmax")
def _log_softmax(c: Context, x: Ids, *_: Any) -> Ids:
    axes = _axes(c, x)
    x = c.plan.map("sub", x, _largest(c, x, axes))
    total = _over(c, c.plan.map("exp", x), axes, Reduction.SUM)
    return c.plan.map("sub", x, c.plan.map("log", total))


@rule("layer_norm")
def _layer_norm(c: Context, x: Ids, sizes: Any, weight: Any, bias: Any, eps: float, *_: Any) -> Ids:
    require_constants(weight, bias)
    vectors = x.reshape(*x.shape[: x.ndim - len(sizes)], -1)
    return c.plan.layer_norm(vectors, weight, bias, eps).reshape(x.shape)


@rule("rms_norm")
def _rms_norm(c: Context, x: Ids, sizes: Any, weight: Any, eps: float | None) -> Ids:
    eps = c.limits.eps if eps is None else eps
    y = _over_root_mean_square(c, x, range(x.ndim - len(sizes), x.ndim), eps)
    return _affine(c, y, weight, None)


@rule("group_norm")
def _group_norm(
    c: Context, x: Ids, groups: int, weight: Any, bias: Any, eps: float, *_: Any
) -> Ids:
    require_constants(weight, bias)
    grouped, axes = x.reshape(len(x), groups, x.shape[1] // groups, -1), (2, 3)
    y = _over_root_mean_square(c, _centred(c, grouped, axes), axes, eps).reshape(x.shape)
    per_channel = -1, *[1] * (x.ndim - 2)
    return _affine(
        c, y, *(v if v is None else numbers(v).reshape(per_channel) for v in (weight, bias))
    )


@rule("max_pool1d max_pool2d max_pool2d_with_indices", exact=True)
@rule("avg_pool1d avg_pool2d")
def _pool(c: Context, x: Ids, *_: Any) -> Any:
    args, rank, is_mean = named(c.call), 1 if "1d" in c.name else 2, c.name.startswith("avg")
    require(args.get("divisor_override") is None)
    options = args["kernel_size"], args["stride"] or args["kernel_size"], args["padding"]
    sizes = zip(
        *(np.broadcast_to(v, rank) for v in (*options, args.get("dilation", 1))), strict=True
    )
    for axis, (size, stride, padding, dilation) in enumerate(sizes, x.ndim - rank):
        length, reach = x.shape[axis], dilation * (size - 1) + 1
        starts = np.arange(
            -padding, length + padding - reach + (stride if args["ceil_mode"] else 1), stride
        )
        times = starts[starts < length, None] + np.arange(0, reach, dilation)
        inside = (times >= 0) & (times < length)
        counted = times < length + padding if args.get("count_include_pad") else inside
        members = [row[kept] for row, kept in zip(times, inside, strict=True)]
        x = _pooled(c, x, axis, members, counted.sum(1).tolist() if is_mean else None)
    return (x,) if c.name.endswith("indices") else x


@rule("adaptive_max_pool1d adaptive_max_pool2d", exact=True)
@rule("adaptive_avg_pool1d adaptive_avg_pool2d _adaptive_avg_pool2d")
def _adaptive_pool(c: Context, x: Ids, sizes: Sequence[int]) -> Any:
    for axis, size in enumerate(sizes, x.ndim - len(sizes)):
        length = x.shape[axis]
        members = [np.arange(i * length // size, -(-(i + 1) * length // size)) for i in range(size)]
        x = _pooled(c, x, axis, members, [*map(len, members)] if "avg" in c.name else None)
    return x if "avg" in c.name else (x,)


def _pooled(c: Context, x: Ids, axis: int, members: list[Any], divisors: list[int] | None) -> Ids:
    """Returns the mean of each set of members along an axis, or with no divisors the maximum."""
    x, how = np.moveaxis(x, axis, -1), Reduction.SUM if divisors else Reduction.MAXIMUM
    y, alike = np.empty((*x.shape[:-1], len(members)), np.int64), dict[tuple[int, int], list[int]]()
    for i, times in enumerate(members):
        alike.setdefault((len(times), divisors[i] if divisors else 1), []).append(i)
    for (count, divisor), places in alike.items():
        require(count)
        y[..., places] = c.plan.reduce(x[..., [members[i] for i in places]], -1, how, divisor)
    return np.moveaxis(y, -1, axis)
