"""Represents a file's tensors while it is translated, and builds the calls between them.

A file is translated for a batch of one row, so every size is a constant and its shape arithmetic
folds away. Each computed tensor then gets one more dimension in front, for any number of such
batches. The rules count dimensions from the end, and so never touch that one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from sensorserve.compiler.graph import Graph, Node, leaves, map_leaves
from sensorserve.compiler.recurrent_shapes import traceable

aten = torch.ops.aten

MAX_VALUES = 2**26  # In one result, for one row.
DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.INT64: torch.int64,
    TensorProto.INT32: torch.int32,
    TensorProto.INT16: torch.int16,
    TensorProto.INT8: torch.int8,
    TensorProto.UINT8: torch.uint8,
    TensorProto.BOOL: torch.bool,
}


class UnsupportedError(ValueError):
    """A file uses something outside our set. The message is a noun phrase that names it."""


@dataclass(eq=False)
class Computed:
    """Stands for a tensor that depends on the readings. A constant is a plain Tensor."""

    node: Node
    meta: Any  # The node's result for one row, on the meta device.
    is_past_layer: bool = False  # Whether a layer's weights have mixed the readings.
    # The type, inputs and attributes of the file's node that gave it, for the patterns.
    made_by: tuple[str, list[Any], dict[str, Any]] = ("", [], {})

    @staticmethod
    def input(shape: Sequence[int], dtype: torch.dtype) -> "Computed":
        """Returns a graph's input, each of whose rows has this shape."""
        node = Node(None, shape=(None, *shape), dtype=dtype, device=torch.device("cpu"))
        return Computed(node, torch.empty(1, *shape, dtype=dtype, device="meta"))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that the file's tensor has for one row."""
        return tuple(self.meta.shape[1:])

    @property
    def ndim(self) -> int:
        """The rank of the file's tensor."""
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        """The type of its values."""
        return self.meta.dtype  # type: ignore[no-any-return]


Value = Computed | Tensor


def call(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns the op's result: a constant if all its arguments are, and otherwise a new call."""

    def on_meta(leaf: Any) -> Any:
        if isinstance(leaf, Computed):
            return leaf.meta
        return leaf.to("meta") if isinstance(leaf, Tensor) else leaf

    meta_args = map_leaves(on_meta, args)
    meta = traceable(op, meta_args, kwargs)(*meta_args, **kwargs)
    for y in leaves(meta):
        check_size(y.shape if isinstance(y, Tensor) else ())
    if not (sources := [x for x in leaves(args) if isinstance(x, Computed)]):
        return op(*args, **kwargs)
    node = Node(op, map_leaves(lambda x: x.node if isinstance(x, Computed) else x, args), kwargs)
    if isinstance(meta, Tensor):
        if not meta.numel():
            return torch.zeros(meta.shape[1:], dtype=meta.dtype)
        node.shape, node.dtype = (None, *meta.shape[1:]), meta.dtype
    return Computed(node, meta, any(x.is_past_layer for x in sources))


def check_size(shape: Sequence[int]) -> None:
    """Refuses a result of this shape if it is too large to make."""
    if math.prod(shape) > MAX_VALUES:
        raise UnsupportedError(f"a result of over {MAX_VALUES:,} values")


def graph_between(inputs: list[Computed], outputs: list[Computed]) -> Graph:
    """Returns the graph of the calls that the outputs need."""
    done, stack = dict.fromkeys(x.node for x in inputs), [y.node for y in reversed(outputs)]
    while stack:
        if waiting := [source for source in stack[-1].sources() if source not in done]:
            stack += waiting[::-1]
        else:
            done.setdefault(stack.pop())
    return Graph([x.node for x in inputs], list(done)[len(inputs) :], [y.node for y in outputs])


def require(condition: object, what: str) -> None:
    """Refuses the node unless the condition holds. `what` names the case that is refused."""
    if not condition:
        raise UnsupportedError(what)


def constant(value: Any, name: str) -> Any:
    """Returns an argument that must not depend on the readings."""
    require(not isinstance(value, Computed), f"`{name}` computed from the inputs")
    return value


def listed(value: Any, name: str) -> list[Any]:
    """Returns the numbers in a constant input or in an attribute, and none for one left out."""
    return [] if value is None else np.ravel(constant(value, name)).tolist()


def from_end(axis: int, rank: int) -> int:
    """Returns an axis as a negative number."""
    require(-rank <= axis < rank, f"the axis {axis} of a tensor of rank {rank}")
    return axis % rank - rank


def reshape(x: Any, shape: Sequence[int]) -> Any:
    """Returns x in this shape. A computed one may have had its rows merged with a dimension."""
    if not isinstance(x, Computed):
        return x.reshape(tuple(shape))
    if tuple(x.meta.shape) == (1, *shape):
        return x
    require(x.meta.numel() == math.prod(shape), f"a shape, {list(shape)}, that does not fit")
    return call(aten.reshape.default, x, [-1, *shape])


def permute(x: Any, order: Sequence[int]) -> Any:
    """Returns x with its dimensions in this order."""
    order = [axis % x.ndim for axis in order]
    if order == list(range(x.ndim)):
        return x
    if not isinstance(x, Computed):
        return x.permute(order)
    return call(aten.permute.default, x, [0, *(axis + 1 for axis in order)])


def move_axis(x: Any, source: int, target: int) -> Any:
    """Returns x with one dimension moved."""
    order = list(range(x.ndim))
    order.insert(target % x.ndim, order.pop(source))
    return permute(x, order)


def cast(x: Any, dtype: torch.dtype) -> Any:
    """Returns x in this type."""
    return x if x.dtype == dtype else call(aten._to_copy.default, x, dtype=dtype)


def of_rank(x: Any, rank: int) -> Any:
    """Returns x with leading dimensions of size 1, up to this rank."""
    return reshape(x, [*[1] * (rank - x.ndim), *x.shape])


def elementwise(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls an op that broadcasts its arguments, so that their rows line up."""
    rank = max(x.ndim for x in args if isinstance(x, Value))
    return call(op, *(of_rank(x, rank) if isinstance(x, Computed) else x for x in args), **kwargs)


def expand(x: Any, shape: Sequence[int]) -> Any:
    """Returns x broadcast to this shape."""
    if tuple((x := of_rank(x, len(shape))).shape) == tuple(shape):
        return x
    return call(aten.expand.default, x, [-1, *shape] if isinstance(x, Computed) else list(shape))


def row_count(x: Computed) -> Computed:
    """Returns the size of a computed tensor's extra dimension."""
    return call(aten.sym_size.int, x, 0)  # type: ignore[no-any-return]


def with_rows(*values: Any) -> list[Any]:
    """Returns the values with each constant repeated for every row, if any of them is computed."""
    if (like := next((x for x in values if isinstance(x, Computed)), None)) is None:
        return list(values)
    return [
        call(aten.expand.default, x[None], [row_count(like), *x.shape])
        if isinstance(x, Tensor)
        else x
        for x in values
    ]


def concatenate(parts: Sequence[Any], axis: int) -> Any:
    """Joins tensors along an axis."""
    axis = from_end(axis, parts[0].ndim)
    parts = [x for x in parts if x.shape[axis]] or parts[:1]
    return call(aten.cat.default, with_rows(*parts), axis) if parts[1:] else parts[0]


def sliced(x: Any, axis: int, start: int, end: int, step: int = 1) -> Any:
    """Returns x[start:end:step] along an axis. The step is positive."""
    if (start, end, step) == (0, x.shape[axis], 1):
        return x
    return call(aten.slice.Tensor, x, from_end(axis, x.ndim), start, end, step)


def take(x: Any, axis: int, places: Any) -> Any:
    """Returns the slices of x at these constant places, whose shape replaces the axis."""
    places, axis = np.asarray(places, np.int64), from_end(axis, x.ndim) % x.ndim
    size, shape = x.shape[axis], [*x.shape[:axis], *places.shape, *x.shape[axis + 1 :]]
    require(((-size <= places) & (places < size)).all(), "an index out of range")
    if len(flat := places.ravel() % max(size, 1)) and (np.diff(flat) == 1).all():
        return reshape(sliced(x, axis, int(flat[0]), int(flat[-1]) + 1), shape)
    return reshape(call(aten.index_select.default, x, axis - x.ndim, torch.from_numpy(flat)), shape)


def look_up(table: Tensor, index: Any) -> Any:
    """Returns table[index]. An index that is negative or too large makes its row bad."""
    rows = call(aten.embedding.default, table.reshape(len(table), -1), cast(index, torch.int64))
    return reshape(rows, [*index.shape, *table.shape[1:]])


def linear(x: Any, weight: Tensor, bias: Tensor | None = None) -> Any:
    """Returns x times the transposed weight, plus the bias."""
    return past_layer(call(aten.linear.default, x, weight.contiguous(), bias))


def past_layer(y: Any) -> Any:
    """Marks a layer's result, none of whose values stands for a single reading."""
    if isinstance(y, Computed):
        y.is_past_layer = True
    return y


def as_batch(x: Any) -> Any:
    """Merges the rows with the first dimension, for an op that takes one batch dimension."""
    return call(aten.reshape.default, x, [-1, *x.shape[1:]]) if isinstance(x, Computed) else x


def from_batch(y: Any) -> Any:
    """Undoes `as_batch`, on the op's result."""
    return reshape(y, y.meta.shape) if isinstance(y, Computed) else y
