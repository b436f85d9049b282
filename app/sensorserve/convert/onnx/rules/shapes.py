"""Rules for constants, and for the ops that change a tensor's shape."""

import math
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np
import torch

from sensorserve.convert.onnx.rules.table import Context, rule
from sensorserve.convert.onnx.rules.values import (
    Computed,
    Value,
    aten,
    call,
    check_size,
    concatenate,
    constant,
    expand,
    from_end,
    listed,
    permute,
    require,
    reshape,
    sliced,
    take,
)


@rule("Constant", text="reads")
def _constant(
    c: Context,
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
    value_string: Any = None,
    value_strings: Any = None,
) -> Any:
    if (text := value_string if value_strings is None else value_strings) is not None:
        return c.findings.vocabularies.text(text)
    if (whole := value_int if value_ints is None else value_ints) is not None:
        return torch.tensor(whole, dtype=torch.int64)
    if (number := value_float if value_floats is None else value_floats) is not None:
        return torch.tensor(number, dtype=torch.float32)
    return value


@rule("ConstantOfShape")
def _filled(c: Context, shape: Value, *, value: Any = None) -> Any:
    return expand(torch.zeros(()) if value is None else value.reshape(()), listed(shape, "shape"))


@rule("Range")
def _range(c: Context, *limits: Value) -> Any:
    start, limit, delta = (listed(x, "start, limit or delta")[0] for x in limits)
    check_size([count := max(math.ceil((limit - start) / delta), 0)])
    return torch.arange(count).to(limits[0].dtype) * delta + start


@rule("Shape Size", text="reads")
def _shape(c: Context, x: Any, *, start: int = 0, end: int | None = None) -> Any:
    shape = torch.tensor(getattr(x, "codes", x).shape, dtype=torch.int64)
    return shape[start:end] if c.op == "Shape" else shape.prod()


@rule("Identity", text="reads")
def _identity(c: Context, x: Any) -> Any:
    return x


@rule("Reshape", text="moves")
def _reshape(c: Context, x: Value, shape: Value, *, allowzero: int = 0) -> Any:
    sizes = [n if n or allowzero else x.shape[i] for i, n in enumerate(listed(shape, "shape"))]
    return reshape(x, torch.empty(x.shape, device="meta").reshape(sizes).shape)


@rule("Flatten", text="moves")
def _flatten(c: Context, x: Value, *, axis: int = 1) -> Any:
    return reshape(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@rule("Squeeze", text="moves")
def _squeeze(c: Context, x: Value, axes: Any = None) -> Any:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = [from_end(axis, x.ndim) for axis in listed(axes, "axes") or ones]
    return reshape(x, [size for axis, size in enumerate(x.shape, -x.ndim) if axis not in dropped])


@rule("Unsqueeze", text="moves")
def _unsqueeze(c: Context, x: Value, axes: Any) -> Any:
    shape, rank = list(x.shape), x.ndim + len(axes := listed(axes, "axes"))
    for axis in sorted(from_end(axis, rank) + rank for axis in axes):
        shape.insert(axis, 1)
    return reshape(x, shape)


@rule("Transpose", text="moves")
def _transpose(c: Context, x: Value, *, perm: Any = None) -> Any:
    return permute(x, listed(perm, "perm") or range(x.ndim)[::-1])


@rule("Expand", text="moves")
def _expand(c: Context, x: Value, shape: Value) -> Any:
    return expand(x, np.broadcast_shapes(x.shape, listed(shape, "shape")))


@rule("Tile", text="moves")
def _tile(c: Context, x: Value, repeats: Value) -> Any:
    return call(aten.repeat.default, x, [1] * isinstance(x, Computed) + listed(repeats, "repeats"))


@rule("Concat", text="moves")
def _concat(c: Context, *parts: Value, axis: int) -> Any:
    return concatenate(parts, axis)


@rule("Slice", text="moves")
def _slice(c: Context, x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    starts, ends = listed(starts, "starts"), listed(ends, "ends")
    axes, steps = listed(axes, "axes") or range(len(starts)), listed(steps, "steps")
    for start, end, axis, step in zip(starts, ends, axes, steps or [1] * len(starts), strict=True):
        size = x.shape[from_end(axis, x.ndim)]
        first, last, step = slice(max(start, -size), end, step).indices(size)
        if step > 0:
            x = sliced(x, axis, first, last, step)
        else:
            x = take(x, axis, np.arange(first, last, step))
    return x


@rule("Split", text="moves")
def _split(c: Context, x: Value, split: Any = None, *, axis: int = 0, num_outputs: int = 0) -> Any:
    sizes = listed(split, "split") or [-(-x.shape[axis] // c.outputs)] * c.outputs
    return tuple(_pieces(x, axis, sizes))


@rule("SplitToSequence")
def _to_sequence(
    c: Context, x: Value, split: Any = None, *, axis: int = 0, keepdims: int = 1
) -> Any:
    require(x.shape[axis] <= 4096, "over 4,096 pieces")
    if split is None and not keepdims:
        return [take(x, axis, place) for place in range(x.shape[axis])]
    sizes = listed(split, "split") or [1]
    is_each = split is None or not split.ndim
    return _pieces(x, axis, sizes * -(-x.shape[axis] // sizes[0]) if is_each else sizes)


def _pieces(x: Value, axis: int, sizes: list[int]) -> list[Any]:
    return [sliced(x, axis, start, end) for start, end in pairwise([0, *accumulate(sizes)])]


@rule("SequenceAt")
def _sequence_item(c: Context, sequence: list[Value], position: Value) -> Any:
    return sequence[listed(position, "position")[0]]


@rule("Pad")
def _pad(
    c: Context,
    x: Any,
    pads: Any,
    value: Any = None,
    axes: Any = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Any:
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[listed(axes, "axes") or slice(None)] = np.reshape(listed(pads, "pads"), (2, -1)).T
    require((x.shape + widths.clip(max=0).sum(1) >= 0).all(), "`pads` that crop more than all")
    if mode == "constant":
        return padded(x, widths, (listed(value, "constant_value") or [0])[0])
    require((widths >= 0).all(), f"negative `pads` and `mode` = {mode}")
    check_size((x.shape + widths.sum(1)).tolist())
    for axis in np.flatnonzero(widths.any(1)).tolist():
        x = take(x, axis, np.pad(np.arange(x.shape[axis]), widths[axis], mode))
    return x


def padded(x: Any, widths: Any, value: Any = 0) -> Any:
    """Pads the last dimensions of x. `widths` has how much goes before and after each."""
    sizes = np.asarray(widths)[::-1].ravel().tolist()
    return call(aten.constant_pad_nd.default, x, sizes, value) if any(sizes) else x


@rule("Trilu")
def _triangle(c: Context, x: Value, k: Any = None, *, upper: int = 1) -> Any:
    diagonal = 0 if k is None else constant(k, "k").item()
    kept = (torch.triu if upper else torch.tril)(torch.ones(x.shape[-2:]).bool(), diagonal)
    return call(aten.where.self, kept, x, torch.zeros((), dtype=x.dtype))
