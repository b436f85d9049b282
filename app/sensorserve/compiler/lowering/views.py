"""Rules for the ops that only move values. Each runs the op itself on the ids."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sensorserve.common.arrays import Float64Array
from sensorserve.compiler.graph import leaves, map_leaves
from sensorserve.compiler.lowering.rules import (
    Context,
    is_computed,
    require,
    require_constants,
    rule,
)
from sensorserve.compiler.passes.op_families import named
from sensorserve.ops.plan.expressions import Ids, numbers
from sensorserve.ops.plan.op import compute_dtype

# They keep the values in order, so `rows` needs only their result's shape.
RESHAPES = {"aten.reshape", "aten.flatten", "aten.unflatten", "aten.squeeze", "aten.unsqueeze"}
_SOURCES = "self", "input", "tensors", "src"


@rule("clone contiguous alias detach", exact=True)
def _same(c: Context, x: Ids, *_: Any) -> Ids:
    return x


@rule("copy", exact=True)
def _copy(c: Context, x: Any, source: Any, non_blocking: bool) -> Ids:
    require(c.call.args[1].dtype == c.call.dtype)
    return np.broadcast_to(c.plan.ids(source), x.shape)


@rule("fill", exact=True)
def _fill(c: Context, x: Any, value: Any) -> Ids:
    require_constants(value)
    return np.broadcast_to(c.plan.ids(c.stored(value)), x.shape)


@rule("expand", exact=True)
def _expand(c: Context, x: Ids, *_: Any) -> Ids:
    """Leaves each size that the call does not change, since that of the rows is another here."""
    after, before = c.call.shape or (), c.call.args[0].shape
    new = len(after) - len(before)
    kept = zip(before, after[new:], x.shape, strict=True)
    shape: Any = [*after[:new], *(own if old == size else size for old, size, own in kept)]
    require(None not in shape)
    return np.broadcast_to(x, shape)


@rule("permute transpose t movedim select slice narrow flip roll unfold diagonal", exact=True)
@rule(
    "cat concat concatenate stack repeat repeat_interleave slice_scatter select_scatter", exact=True
)
@rule("pad constant_pad_nd reflection_pad1d replication_pad1d", exact=True)
def _moved(c: Context, *arguments: Any) -> Ids:
    def as_tensor(value: Any) -> Tensor:  # Every one of these ops takes float64.
        return torch.from_numpy(np.array(c.plan.ids(value), np.float64))

    require("src" not in named(c.call) or named(c.call)["src"].dtype == c.call.dtype)
    given = dict(zip(named(c.call), arguments, strict=True))
    require_constants(*leaves([value for key, value in given.items() if key not in _SOURCES]))
    given |= {key: map_leaves(as_tensor, given[key]) for key in _SOURCES if key in given}
    if "value" in given and given.get("mode", "constant") == "constant":
        given["value"] = as_tensor(c.stored(given["value"] or 0)).item()
    on_cpu = map_leaves(lambda x: x.cpu() if isinstance(x, Tensor) else x, given)
    return np.asarray(c.call.op(**on_cpu).numpy(), np.int64)


@rule("upsample_nearest1d", exact=True)
def _nearest(c: Context, x: Ids, *options: Any) -> Ids:
    dtype = compute_dtype(c.call.args[0].dtype)  # Its rounding can decide which time is nearest.
    return x[..., sampled_times(c, x, dtype, options).astype(np.int64)]


def sampled_times(c: Context, x: Ids, dtype: torch.dtype, options: Any) -> Float64Array:
    """Returns the time in x of each value of an upsampling."""
    times = torch.arange(x.shape[-1], dtype=dtype, device="cpu")
    return numbers(c.call.op(times[None, None], *options)[0, 0])


@rule("gather", exact=True)
def _gather(c: Context, x: Any, dim: int, index: Any, sparse_grad: bool) -> Ids:
    """Takes whole slices of x, each of which one computed index picks."""
    require(is_computed(x) and is_computed(index))
    x, index = np.moveaxis(x, dim, 0), np.moveaxis(index, dim, 0)
    picks = index.reshape(len(index), -1)
    require(x.shape[1:] == index.shape[1:] and (picks == picks[:, :1]).all())
    y = c.plan.gather(x.reshape(len(x), -1), picks[:, 0])
    return np.moveaxis(y.reshape(index.shape), 0, dim)


@rule("index_select", exact=True)
def _index_select(c: Context, x: Any, dim: int, index: Any) -> Ids:
    if is_computed(index):
        require(dim % x.ndim == 0)
        return lookup(c, x, index)
    return _moved(c, x, dim, index)  # type: ignore[no-any-return]


@rule("index", exact=True)
def _index(c: Context, x: Any, indices: list[Any]) -> Ids:
    if is_computed(indices[0]) and len(indices) == 1:
        return lookup(c, x, indices[0])
    return _moved(c, x, indices)  # type: ignore[no-any-return]


@rule("embedding", exact=True)
def _embedding(c: Context, weight: Any, indices: Ids, *_: Any) -> Ids:
    return lookup(c, weight, indices)


def lookup(c: Context, table: Any, index: Ids) -> Ids:
    """Returns table[index], for a constant table."""
    require_constants(table)
    entries = c.plan.ids(table).reshape(len(table), -1)
    return c.plan.gather(entries, index).reshape(*index.shape, *table.shape[1:])
