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
from sensorserve.compiler.lowering.views import sampled_times
from sensorserve.compiler.passes.op_families import named, named_dims
from sensorserve.ops.plan.expressions import Ids, breaks, numbers
from sensorserve.ops.plan.steps import Reduction

_LONGEST_CHAIN = 256  # Of squares. A longer one would round too much.


def _over(c: Context, x: Ids, axes: Sequence[int], how: Reduction, divisor: int = 1) -> Ids:
    """Reduces x, and keeps its dimensions."""
    ordered = _strided_first(x, axes)
    for axis in ordered:
        y = c.plan.reduce(x, axis, how, divisor if axis == ordered[-1] else 1)
        x = np.expand_dims(y, axis)
    return x


def _strided_first(x: Ids, axes: Sequence[int]) -> list[int]:
    """Puts an axis whose values lie side by side last, so that the others take whole vectors."""
    longer = [axis for axis in axes if x.shape[axis] > 1] or axes[:1]
    return sorted(longer, key=lambda axis: not breaks(np.moveaxis(x, axis, -1)).any())


def _squares(c: Context, x: Ids, axes: Sequence[int], divisor: int) -> Ids:
    """Returns the sum of the squares, over `divisor`."""
    first = _strided_first(x, axes)[0]
    if not breaks(np.moveaxis(x, first, -1)).any() or x.shape[first] > _LONGEST_CHAIN:
        return _over(c, c.plan.map("mul", x, x), axes, Reduction.SUM, divisor)
    partial = c.plan.dot(0.0, [(part, part) for part in np.split(x, x.shape[first], first)])
    return _over(c, partial, axes, Reduction.SUM, divisor)


def _count(x: Ids, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _mean(c: Context, x: Ids, axes: Sequence[int]) -> Ids:
    return _over(c, x, axes, Reduction.SUM, _count(x, axes))


def _largest(c: Context, x: Ids, axes: Sequence[int], sign: float = 1) -> Ids:
    """Returns the maximum or, with `sign` -1, the minimum."""
    y = _over(c, x if sign > 0 else c.plan.map("mul", x, sign), axes, Reduction.MAXIMUM)
    return y if sign > 0 else c.plan.map("mul", y, sign)


def _moments(c: Context, x: Ids, axes: Sequence[int]) -> tuple[Ids, Ids, Ids]:
    """Returns x less its mean, what rounding has left of that mean, and the variance.

    With the second, a large common offset costs no digits.
    """
    x = c.plan.map("sub", x, _mean(c, x, axes))
    left, square = _mean(c, x, axes), _squares(c, x, axes, _count(x, axes))
    return x, left, c.plan.map("relu", c.plan.map("sub", square, c.plan.map("mul", left, left)))


def _over_root(c: Context, weight: Any, square: Ids, eps: float) -> Ids:
    root = c.plan.map("sqrt", c.plan.encode(square, shift=eps))
    return c.plan.map("div", 1.0 if weight is None else weight, root)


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
    require(freedom > 0)
    variance = c.plan.encode(_moments(c, x, axes)[2], scale=_count(x, axes) / freedom)
    return _shaped(c, c.plan.map("sqrt", variance) if c.name == "std" else variance)


@rule("linalg_vector_norm")
def _norm(c: Context, x: Ids, order: float, *_: Any) -> Ids:
    require(order in (1, 2))
    if order == 1:
        return _shaped(c, _over(c, c.plan.map("abs", x), _axes(c, x), Reduction.SUM))
    return _shaped(c, c.plan.map("sqrt", _squares(c, x, _axes(c, x), 1)))


@rule("diff", exact=True)
def _difference(c: Context, x: Any, times: int, dim: int, before: Any, after: Any) -> Ids:
    require(c.call.dtype != torch.bool)
    parts = [c.plan.ids(part) for part in (before, x, after) if part is not None]
    y = np.moveaxis(np.concatenate(parts, dim), dim, 0)
    for _ in range(times):
        y = c.plan.map("sub", y[1:], y[:-1])
    return np.moveaxis(y, 0, dim)


@rule("cumsum")
def _running_sum(c: Context, x: Ids, dim: int, dtype: Any) -> Ids:
    """Doubles the number of terms in each sum with every step."""
    y, reach = np.moveaxis(x, dim, 0), 1
    while reach < len(y):
        y, reach = np.concatenate([y[:reach], c.plan.map("add", y[reach:], y[:-reach])]), 2 * reach
    return np.moveaxis(y, 0, dim)


@rule("logsumexp")
def _log_sum_exp(c: Context, x: Ids, *_: Any) -> Ids:
    axes = _axes(c, x)
    largest = c.plan.encode(_largest(c, x, axes), low=c.limits.min, high=c.limits.max)
    total = _over(c, c.plan.map("exp", c.plan.map("sub", x, largest)), axes, Reduction.SUM)
    return _shaped(c, c.plan.map("add", c.plan.map("log", total), largest))


@rule("softmax", exact=True)
def _softmax(c: Context, x: Ids, dim: int, dtype: Any) -> Ids:
    return np.moveaxis(c.plan.softmax(np.moveaxis(x, dim, -1)), -1, dim)


@rule("log_softmax _log_softmax")
def _log_softmax(c: Context, x: Ids, *_: Any) -> Ids:
    axes = _axes(c, x)
    x = c.plan.map("sub", x, _largest(c, x, axes))
    total = _over(c, c.plan.map("exp", x), axes, Reduction.SUM)
    return c.plan.map("sub", x, c.plan.map("log", total))


@rule("layer_norm", exact=True)
def _layer_norm(c: Context, x: Ids, sizes: Any, weight: Any, bias: Any, eps: float, *_: Any) -> Ids:
    require_constants(weight, bias)
    vectors = x.reshape(*x.shape[: x.ndim - len(sizes)], -1)
    return c.plan.layer_norm(vectors, weight, bias, eps).reshape(x.shape)


@rule("rms_norm")
def _rms_norm(c: Context, x: Ids, sizes: Any, weight: Any, eps: float | None) -> Ids:
    require_constants(weight)
    eps = c.limits.eps if eps is None else eps
    axes = range(x.ndim - len(sizes), x.ndim)
    y = c.plan.map("mul", x, _over_root(c, None, _squares(c, x, axes, _count(x, axes)), eps))
    return y if weight is None else c.plan.encode(y, scale=weight)


@rule("group_norm")
def _group_norm(
    c: Context, x: Ids, groups: int, weight: Any, bias: Any, eps: float, *_: Any
) -> Ids:
    require_constants(weight, bias)
    by_group = len(x), groups, x.shape[1] // groups, -1
    centred, left, variance = _moments(c, x.reshape(by_group), (2, 3))
    weight, bias = (
        np.full(x.shape[1], usual) if given is None else numbers(given)
        for given, usual in ((weight, 1.0), (bias, 0.0))
    )
    scale = _over_root(c, weight.reshape(by_group[1:]), variance, eps)
    start = c.plan.map("sub", bias.reshape(by_group[1:]), c.plan.map("mul", left, scale))
    return c.plan.dot(start, [(centred, scale)]).reshape(x.shape)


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


@rule("upsample_linear1d")
def _interpolate(c: Context, x: Ids, *options: Any) -> Ids:
    times = sampled_times(c, x, torch.float64, options)
    if np.array_equal(times, np.arange(x.shape[-1])):
        return x
    before, share = times.astype(np.int64), times % 1
    after = np.minimum(before + 1, x.shape[-1] - 1)
    return c.plan.dot(0.0, [(x[..., before], 1 - share), (x[..., after], share)])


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
