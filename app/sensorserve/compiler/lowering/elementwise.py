"""Rules for the ops that take each value by itself. Whole numbers and booleans are floats here."""

import math
from typing import Any

import numpy as np
import torch

from sensorserve.compiler.lowering.rules import (
    Context,
    is_computed,
    require,
    require_constants,
    rule,
)
from sensorserve.ops.plan.expressions import Ids, numbers

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@rule("relu silu sigmoid abs sqrt floor", exact=True)
@rule("tanh exp log log1p")
def _function(c: Context, x: Ids) -> Ids:
    return c.plan.map(c.name, x)


@rule("round", exact=True)
def _round(c: Context, x: Ids, decimals: int = 0) -> Ids:
    require(decimals == 0)
    return c.plan.map("round", x)


@rule("ceil", exact=True)
def _ceil(c: Context, x: Ids) -> Ids:
    return _negate(c, c.plan.map("floor", _negate(c, x)))  # type: ignore[no-any-return]


@rule("log2 log10")
def _logarithm(c: Context, x: Ids) -> Ids:
    return c.plan.encode(c.plan.map("log", x), scale=1 / math.log(int(c.name[3:])))


@rule("gelu", exact=True)
def _gelu(c: Context, x: Ids, approximate: str) -> Ids:
    return c.plan.map("gelu" if approximate == "none" else "gelu_tanh", x)


@rule("elu")
def _elu(c: Context, x: Ids, alpha: float, scale: float, input_scale: float) -> Ids:
    if alpha == scale == input_scale == 1:
        return c.plan.map("elu", x)
    require(input_scale > 0)
    negative = c.plan.map("elu", c.plan.encode(x, scale=input_scale, high=0))
    return c.plan.dot(0.0, [(c.plan.map("relu", x), scale), (negative, alpha * scale)])


@rule("selu celu")
def _scaled_elu(c: Context, x: Ids, alpha: float | None = None) -> Any:
    return _elu(c, x, *((_SELU_ALPHA, _SELU_SCALE, 1) if alpha is None else (alpha, 1, 1 / alpha)))


@rule("leaky_relu prelu")
def _leaky_relu(c: Context, x: Ids, slope: Any) -> Ids:
    require_constants(slope)
    slope = numbers(slope)
    if slope.size > 1:  # One for each channel, which is dimension 1.
        slope = slope.reshape(-1, *[1] * (x.ndim - 2))
    scaled = c.plan.encode(x, scale=slope)
    if ((slope > 0) & (slope <= 1)).all():
        return c.plan.map("maximum", x, scaled)
    return c.plan.map("where", c.plan.map("lt", 0.0, x), x, scaled)


@rule("softplus")
def _softplus(c: Context, x: Ids, beta: float = 1, threshold: float = 20) -> Ids:
    scaled = x if beta == 1 else c.plan.encode(x, scale=beta)
    y = c.plan.map("log1p", c.plan.map("exp", scaled))
    y = y if beta == 1 else c.plan.map("div", y, beta)
    return c.plan.map("where", c.plan.map("lt", threshold, scaled), x, y)


@rule("log_sigmoid")
def _log_sigmoid(c: Context, x: Ids) -> Ids:
    return c.plan.encode(_softplus(c, c.plan.encode(x, scale=-1)), scale=-1)


@rule("mish")
def _mish(c: Context, x: Ids) -> Ids:
    return c.plan.map("mul", x, c.plan.map("tanh", _softplus(c, x)))


@rule("hardsigmoid hardswish")
def _hard_gate(c: Context, x: Ids) -> Ids:
    gate = c.plan.encode(x, shift=3, scale=1 / 6, low=0, high=1)
    return gate if c.name == "hardsigmoid" else c.plan.map("mul", x, gate)


@rule("glu")
def _glu(c: Context, x: Ids, dim: int) -> Ids:
    value, gate = np.split(x, 2, dim)
    return c.plan.map("mul", value, c.plan.map("sigmoid", gate))


@rule("clamp clip hardtanh clamp_min clamp_max relu6", exact=True)
def _clamp(c: Context, x: Any, *limits: Any) -> Ids:
    missing = {"clamp_min": (*limits, None), "clamp_max": (None, *limits)}
    low, high = missing.get(c.name, limits or (0, 6))
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    # A NaN limit makes PyTorch's result NaN.
    if any(is_computed(limit) or np.isnan(numbers(limit)).any() for limit in (low, high)):
        return c.plan.map("minimum", c.plan.map("maximum", x, low), high)
    return c.plan.encode(x, low=low, high=high)


@rule("maximum minimum", exact=True)
def extreme(c: Context, x: Any, y: Any) -> Ids:
    """Returns the larger or the smaller of each pair."""
    return c.plan.map(f"{c.name[:3]}imum", x, y)


@rule("neg", exact=True)
def _negate(c: Context, x: Ids) -> Ids:
    return c.plan.map("mul", x, -1.0) if c.exact else c.plan.encode(x, scale=-1)


@rule("add sub rsub", exact=True)
def _add(c: Context, x: Any, y: Any, alpha: Any) -> Ids:
    require(c.call.dtype != torch.bool and (alpha == 1 or not c.exact))
    x, y = (y, x) if c.name == "rsub" else (x, y)
    if alpha == 1 and (c.exact or (is_computed(x) and is_computed(y))):
        return c.plan.map("add" if c.name == "add" else "sub", x, y)
    factor = alpha if c.name == "add" else -alpha
    if not is_computed(y):
        return c.plan.encode(x, shift=numbers(y) * factor)
    y = y if factor == 1 else c.plan.encode(y, scale=factor)
    return c.plan.map("add", x, y) if is_computed(x) else c.plan.encode(y, shift=x)


@rule("mul", exact=True)
def _multiply(c: Context, x: Any, y: Any) -> Ids:
    if c.exact or (is_computed(x) and is_computed(y)):
        return c.plan.map("mul", x, y)
    return c.plan.encode(x, scale=y) if is_computed(x) else c.plan.encode(y, scale=x)


@rule("div", exact=True)
def _divide(c: Context, x: Any, divisor: Any, rounding: Any = None) -> Ids:
    require(rounding is None)
    if not c.exact and not is_computed(divisor):
        size = np.abs(numbers(divisor))
        if ((size > 1e-30) & (size < 1e30)).all():  # So that float32 holds its inverse.
            return c.plan.encode(x, scale=1 / numbers(divisor))
    return c.plan.map("div", x, divisor)


@rule("square reciprocal", exact=True)
@rule("pow rsqrt")
def _power(c: Context, x: Any, exponent: Any = None) -> Ids:
    exponent = {"square": 2, "reciprocal": -1, "rsqrt": -0.5}.get(c.name, exponent)
    require(type(exponent) in (int, float) and abs(exponent) in (0.5, 1, 2, 3, 4))
    y = c.plan.map("sqrt", x) if abs(exponent) == 0.5 else x
    for _ in range(int(abs(exponent)) - 1):
        y = c.plan.map("mul", y, x)
    return c.plan.map("div", 1.0, y) if exponent < 0 else y


@rule("addcmul")
def _add_product(c: Context, x: Any, a: Any, b: Any, value: float) -> Ids:
    require(value == 1)
    return c.plan.dot(x, [(a, b)])


@rule("lerp")
def _blend(c: Context, start: Any, end: Any, weight: Any) -> Ids:
    """Goes from the nearer end, as PyTorch does, so that a weight of 1 gives `end` itself."""
    is_near_start = c.plan.map("lt", c.plan.map("abs", weight), 0.5)
    share = c.plan.map("where", is_near_start, weight, c.plan.map("sub", weight, 1.0))
    nearer = c.plan.map("where", is_near_start, start, end)
    return c.plan.dot(nearer, [(share, c.plan.map("sub", end, start))])


@rule("eq ne lt le gt ge", exact=True)
def _compare(c: Context, x: Any, y: Any) -> Ids:
    mirrored = {"gt": "lt", "ge": "le"}.get(c.name)
    return c.plan.map(mirrored, y, x) if mirrored else c.plan.map(c.name, x, y)


@rule("where", exact=True)
def _where(c: Context, condition: Any, x: Any, y: Any) -> Ids:
    return c.plan.map("where", condition, x, y)


@rule("masked_fill", exact=True)
def _masked_fill(c: Context, x: Any, mask: Any, value: Any) -> Ids:
    return c.plan.map("where", mask, c.stored(value), x)


@rule("logical_not bitwise_not", exact=True)
def _not(c: Context, x: Ids) -> Ids:
    require(c.call.dtype == torch.bool)
    return c.plan.map("eq", x, 0.0)


@rule("__and__ __or__ __xor__", exact=True)
@rule("logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor", exact=True)
def _logical(c: Context, x: Any, y: Any) -> Ids:
    require(all(getattr(argument, "dtype", None) == torch.bool for argument in c.call.args))
    operation = c.name.strip("_").split("_")[-1]
    return c.plan.map({"and": "mul", "or": "maximum", "xor": "ne"}[operation], x, y)


@rule("isnan", exact=True)
def _is_nan(c: Context, x: Ids) -> Ids:
    return c.plan.map("ne", x, x)


@rule("isinf isfinite", exact=True)
def _is_finite(c: Context, x: Ids) -> Ids:
    return c.plan.map("eq" if c.name == "isinf" else "lt", c.plan.map("abs", x), math.inf)


@rule("sign", exact=True)
def _sign(c: Context, x: Ids) -> Ids:
    return c.plan.map("sub", c.plan.map("lt", 0.0, x), c.plan.map("lt", x, 0.0))


@rule("nan_to_num", exact=True)
def _nan_to_num(c: Context, x: Ids, nan: Any, above: Any, below: Any) -> Ids:
    largest, y = c.limits.max, x
    if above is None and below is None:
        y = c.plan.encode(x, low=-largest, high=largest)
    else:
        for sign, value in (1, above), (-1, below):
            is_infinite = c.plan.map("eq", x, sign * math.inf)
            y = c.plan.map("where", is_infinite, sign * largest if value is None else value, y)
    return c.plan.map("where", c.plan.map("ne", x, x), nan or 0.0, y)


@rule("_to_copy", exact=True)
def _cast(c: Context, x: Ids, *_: Any) -> Ids:
    before, after = c.call.args[0].dtype, c.call.dtype
    assert after is not None
    if after == torch.bool and before != torch.bool:
        return c.plan.map("ne", x, 0.0)
    return c.plan.map("whole", x) if before.is_floating_point > after.is_floating_point else x
