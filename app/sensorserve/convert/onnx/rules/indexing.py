"""Rules for the ops that pick values by their places."""

import math
from functools import partial, reduce
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from sensorserve.compiler.passes.value_range import Ranges
from sensorserve.convert.onnx.rules.table import ML, Context, rule
from sensorserve.convert.onnx.rules.values import (
    Computed,
    Value,
    aten,
    call,
    cast,
    check_size,
    concatenate,
    constant,
    elementwise,
    expand,
    from_end,
    listed,
    look_up,
    move_axis,
    permute,
    require,
    reshape,
    take,
    with_rows,
)


def _from_start(c: Context, index: Any, size: int) -> Any:
    """Returns int64 indices in which those that count from the end are counted from the start."""
    c.mark(index, "choices", lambda _: np.arange(size))
    index = cast(index, torch.int64)
    if Ranges()(index.node if isinstance(index, Computed) else index).low >= 0:
        return index
    wrapped = call(aten.add.Tensor, index, size)
    return call(aten.where.self, call(aten.lt.Scalar, index, 0), wrapped, index)


@rule("Gather", text="moves")
def _gather(c: Context, x: Any, index: Any, *, axis: int = 0) -> Any:
    if isinstance(index, Tensor):
        return take(x, axis, index)
    axis, rank = from_end(axis, x.ndim) + x.ndim, index.ndim
    index, x = _from_start(c, index, x.shape[axis]), move_axis(x, axis, 0)
    if isinstance(x, Tensor):
        y = look_up(x, index)
    else:
        count, width = math.prod(index.shape), math.prod(x.shape[1:])
        places = expand(reshape(index, [count, 1]), [count, width])
        y = call(aten.gather.default, reshape(x, [x.shape[0], width]), 1, places)
        y = reshape(y, [*index.shape, *x.shape[1:]])
    return permute(y, [*range(rank, rank + axis), *range(rank), *range(rank + axis, y.ndim)])


@rule("ArrayFeatureExtractor", ML, text="moves")
def _extract(c: Context, x: Value, index: Value) -> Any:
    y = _gather(c, x, reshape(index, [math.prod(index.shape)]), axis=-1)
    return reshape(y, [1, *y.shape]) if x.ndim == 1 else y


@rule("GatherElements")
def _gather_elements(c: Context, x: Value, index: Value, *, axis: int = 0) -> Any:
    axis = from_end(axis, x.ndim)
    index = _from_start(c, index, x.shape[axis])
    if isinstance(index, Tensor):
        return take(_flat(x), 0, _places(x).gather(axis, index))
    x, index = with_rows(x, index)
    return call(aten.gather.default, x, axis, index)


@rule("GatherND")
def _gather_nd(c: Context, x: Value, index: Value, *, batch_dims: Literal[0] = 0) -> Any:
    sizes, rest = x.shape[: index.shape[-1]], x.shape[index.shape[-1] :]
    offsets = (  # Each is looked up, so that an index beyond its own dimension is caught.
        _gather(c, torch.arange(size) * math.prod(sizes[i + 1 :]), take(index, -1, i))
        for i, size in enumerate(sizes)
    )
    places = reduce(partial(elementwise, aten.add.Tensor), offsets)
    return _gather(c, reshape(x, [math.prod(sizes), *rest]), places)


@rule("ScatterND")
def _scatter_nd(
    c: Context, x: Value, index: Value, updates: Value, *, reduction: Literal["none"] = "none"
) -> Any:
    places = _places(x)
    places[constant(index, "indices").unbind(-1)] = _places(updates) + places.numel()
    return take(concatenate([_flat(x), _flat(updates)], 0), 0, places)


def _flat(x: Value) -> Any:
    return reshape(x, [math.prod(x.shape)])


def _places(x: Value) -> Tensor:
    return torch.arange(math.prod(x.shape)).reshape(x.shape)


@rule("OneHot")
def _one_hot(c: Context, index: Value, depth: Value, values: Value, *, axis: int = -1) -> Any:
    check_size([size := int(listed(depth, "depth")[0])])
    index = reshape(_from_start(c, index, size), [*index.shape, 1])
    is_on = call(aten.eq.Tensor, index, torch.arange(size))
    off, on = constant(values, "values").unbind()
    return move_axis(call(aten.where.self, is_on, on, off), -1, axis)


@rule("Resize")
def _resize(
    c: Context,
    x: Any,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    mode: Literal["nearest", "linear"] = "nearest",
    coordinate_transformation_mode: Literal[
        "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"
    ] = "half_pixel",
    nearest_mode: Literal[
        "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
    ] = "round_prefer_floor",
    axes: Any = None,
    antialias: Literal[0] = 0,
    exclude_outside: Literal[0] = 0,
    keep_aspect_ratio_policy: Literal["stretch"] = "stretch",
    cubic_coeff_a: float = 0,
    extrapolation_value: float = 0,
) -> Any:
    require(c.opset >= 11, "an opset below 11")
    scales, sizes = listed(scales, "scales"), listed(sizes, "sizes")
    for i, axis in enumerate(listed(axes, "axes") or range(x.ndim)):
        old = x.shape[axis]
        scale = np.float32(sizes[i] / old if sizes else scales[i])
        check_size([new := sizes[i] if sizes else int(np.float32(old) * scale)])
        if scale == 1:
            continue
        times = _source_times(coordinate_transformation_mode, old, new, scale).clip(0, old - 1)
        if mode == "nearest":
            shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(nearest_mode, 0)
            rounded = np.ceil if nearest_mode in ("ceil", "round_prefer_floor") else np.floor
            x = take(x, axis, rounded(times + shift))
        else:
            share = torch.tensor(times % 1, dtype=x.dtype).reshape(
                -1, *[1] * len(x.shape[axis:][1:])
            )
            before, after = take(x, axis, np.floor(times)), take(x, axis, np.ceil(times))
            x = call(aten.lerp.Tensor, before, after, share)
    return x


def _source_times(transformation: str, old: int, new: int, scale: Any) -> Any:
    """Returns where each of the new places lies among the old ones, in float32."""
    places = np.arange(new, dtype=np.float32)
    if transformation == "align_corners":
        require(math.isclose(old * scale, new, rel_tol=1e-6), "align_corners and a fractional size")
        return places * (old - 1) / max(new - 1, 1)
    if transformation == "asymmetric" or (transformation, new) == ("pytorch_half_pixel", 1):
        return places / scale
    return (places + 0.5) / scale - 0.5
