"""Rules for matrix products, attention, convolutions and pooling."""

import string
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from sensorserve.compiler.passes.op_families import einsum_letters
from sensorserve.convert.onnx.rules.shapes import padded
from sensorserve.convert.onnx.rules.table import Context, rule
from sensorserve.convert.onnx.rules.values import (
    Computed,
    Value,
    as_batch,
    aten,
    call,
    constant,
    elementwise,
    from_batch,
    linear,
    listed,
    move_axis,
    of_rank,
    past_layer,
    permute,
    require,
    reshape,
    sliced,
    take,
    with_rows,
)

_AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def is_weight(value: Any) -> bool:
    """Returns whether a value is a constant matrix of floats."""
    return isinstance(value, Tensor) and value.ndim == 2 and value.is_floating_point()


def is_bias(value: Any, weight: Tensor) -> bool:
    """Returns whether a value is a constant with one number for each of the weight's columns."""
    width = weight.shape[1]
    return isinstance(value, Tensor) and tuple(value.shape) in ((width,), (1, width))


@rule("MatMul")
def _product(c: Context, a: Any, b: Any) -> Any:
    c.mark(a, "normal")
    if is_weight(b):
        return linear(a, b.T)
    left = reshape(a, [1, *a.shape]) if a.ndim == 1 else a
    right = reshape(b, [*b.shape, 1]) if b.ndim == 1 else b
    y = past_layer(elementwise(aten.matmul.default, left, right))
    kept = [y.shape[-2]] * (a.ndim > 1) + [y.shape[-1]] * (b.ndim > 1)
    return reshape(y, [*y.shape[:-2], *kept])


@rule("Gemm")
def _gemm(
    c: Context,
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    require(a.ndim > 1 and b.ndim > 1, "a vector in the place of a matrix")
    a, b = move_axis(a, -1, -2) if transA else a, move_axis(b, -1, -2) if transB else b
    if alpha == beta == 1 and is_weight(b) and is_bias(bias, b):
        c.mark(a, "normal")
        return linear(a, b.T, bias.flatten())
    y = _product(c, a, b)
    y = y if alpha == 1 else call(aten.mul.Tensor, y, alpha)
    return y if bias is None or not beta else elementwise(aten.add.Tensor, y, bias, alpha=beta)


@rule("Einsum")
def _einsum(c: Context, *operands: Value, equation: str) -> Any:
    terms, result = einsum_letters(equation, [x.ndim for x in operands])
    rows, *spare = (letter for letter in string.ascii_letters if letter not in equation)
    terms = [rows * isinstance(x, Computed) + term for x, term in zip(operands, terms, strict=True)]
    result = rows * any(isinstance(x, Computed) for x in operands) + result
    equation = f"{','.join(terms)}->{result}".translate(dict(enumerate(spare, 256)))
    return past_layer(call(aten.einsum.default, equation, list(operands)))


def attend(q: Any, k: Any, v: Any, mask: Any, scale: float) -> Any:
    """Returns scaled dot-product attention over tensors of the same rank."""
    if isinstance(mask, Computed):
        q, k, v, mask = with_rows(q, k, v, of_rank(mask, q.ndim))
    else:
        q, k, v = with_rows(q, k, v)
    op = aten.scaled_dot_product_attention.default
    if q.ndim < 4 or q.shape[0] > 1:
        return past_layer(call(op, q, k, v, mask, scale=scale))
    return past_layer(from_batch(call(op, *map(as_batch, (q, k, v, mask)), scale=scale)))


@rule("Attention")
def _attention(
    c: Context,
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    *cache: Any,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: Literal[0] = 0,
    qk_matmul_output_mode: Literal[0] = 0,
) -> Any:
    require(all(x is None for x in cache), "a cache of keys and values")
    if is_flat := q.ndim == 3:
        q, k, v = (
            permute(reshape(x, [*x.shape[:2], heads, x.shape[2] // heads]), [0, 2, 1, 3])
            for x, heads in ((q, q_num_heads), (k, kv_num_heads), (v, kv_num_heads))
        )
    k, v = (take(x, 1, np.arange(q.shape[1]) * x.shape[1] // q.shape[1]) for x in (k, v))
    shown, hidden = torch.tensor([0, -torch.inf], dtype=q.dtype).unbind()
    if mask is not None:
        require(mask.shape[-1] == k.shape[2], "a mask that is shorter than the keys")
        mask = call(aten.where.self, mask, shown, hidden) if mask.dtype == torch.bool else mask
    if is_causal:
        causal = call(aten.triu.default, hidden.expand(q.shape[2], k.shape[2]), 1)
        mask = causal if mask is None else elementwise(aten.add.Tensor, mask, causal)
    y = attend(q, k, v, mask, q.shape[-1] ** -0.5 if scale is None else scale)
    if is_flat:
        y = reshape(permute(y, [0, 2, 1, 3]), [y.shape[0], y.shape[2], y.shape[1] * y.shape[3]])
    return y


def _each(given: Any, x: Value, default: int = 1) -> Any:
    """Returns an attribute that has a number for each of x's spatial dimensions."""
    require(x.ndim in (3, 4), f"{x.ndim - 2} spatial dimensions")
    return np.array(listed(given, "attribute") or [default] * (x.ndim - 2))


def _widths(x: Value, auto_pad: str, pads: Any, reach: Any, strides: Any) -> Any:
    """Returns [spatial dimensions, 2]: the padding before and after each."""
    if not auto_pad.startswith("SAME"):
        return np.reshape(listed(pads, "pads") or [0] * 2 * len(reach), (2, -1)).T
    sizes = np.array(x.shape[2:])
    total = ((-(-sizes // strides) - 1) * strides + reach - sizes).clip(0)
    halves = np.stack([total // 2, total - total // 2], 1)
    return halves if auto_pad == "SAME_UPPER" else halves[:, ::-1]


@rule("Conv")
def _convolution(
    c: Context,
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    auto_pad: _AutoPad = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    c.mark(x, "normal")
    weight, bias = constant(weight, "W"), constant(bias, "B")
    strides, dilations = _each(strides, x), _each(dilations, x)
    widths = _widths(x, auto_pad, pads, dilations * (np.array(weight.shape[2:]) - 1) + 1, strides)
    both = widths.min(1)
    op, x = getattr(aten, f"conv{x.ndim - 2}d").default, padded(x, widths - both[:, None])
    options = strides.tolist(), both.tolist(), dilations.tolist(), group
    return past_layer(from_batch(call(op, as_batch(x), weight, bias, *options)))


@rule("ConvTranspose")
def _transposed_convolution(
    c: Context,
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    auto_pad: Literal["NOTSET", "VALID"] = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    weight, bias, strides = constant(weight, "W"), constant(bias, "B"), _each(strides, x)
    widths = _widths(x, auto_pad, pads, strides, strides)
    both, extra, dilations = widths.min(1), _each(output_padding, x, 0), _each(dilations, x)
    options = strides.tolist(), both.tolist(), dilations.tolist(), True, extra.tolist(), group
    y = from_batch(call(aten.convolution.default, as_batch(x), weight, bias, *options))
    return past_layer(padded(y, both[:, None] - widths))


@rule("MaxPool AveragePool")
def _pool(
    c: Context,
    x: Any,
    *,
    kernel_shape: Any,
    auto_pad: _AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Any = None,
    pads: Any = None,
    storage_order: int = 0,
    strides: Any = None,
) -> Any:
    kernel, strides, dilations = (_each(given, x) for given in (kernel_shape, strides, dilations))
    is_max, sizes, reach = c.op == "MaxPool", np.array(x.shape[2:]), dilations * (kernel - 1) + 1
    require(is_max or (dilations == 1).all(), "`dilations` above 1")
    widths = _widths(x, auto_pad, pads, reach, strides)
    op = getattr(aten, f"{'max' if is_max else 'avg'}_pool{x.ndim - 2}d").default
    ceil = bool(ceil_mode) and auto_pad == "NOTSET"

    def pooled(x: Any, padding: Any) -> Any:
        last = (dilations.tolist(), ceil) if is_max else (ceil, bool(count_include_pad))
        options = kernel.tolist(), strides.tolist(), padding.tolist(), *last
        return from_batch(call(op, as_batch(x), *options))

    if (widths[:, 0] == widths[:, 1]).all() and (2 * widths[:, 0] <= kernel).all():
        return pooled(x, widths[:, 0])
    y = pooled(padded(x, widths, -torch.inf if is_max else 0), 0 * kernel)
    if not (is_max or count_include_pad):
        inside = padded(torch.ones(1, 1, *sizes, dtype=x.dtype), widths)
        y = call(aten.div.Tensor, y, pooled(inside, 0 * kernel))
    starts = -(-(sizes + widths[:, 0]) // strides)  # No window starts in the padding at the end.
    for axis, count in enumerate(starts.tolist(), 2):
        y = sliced(y, axis, 0, min(count, y.shape[axis]))
    return y
