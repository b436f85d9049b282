"""Lowers one call for a single row, once it is shown to treat each row by itself.

One dimension of a tensor holds the rows, perhaps merged with others. A call is safe if it does not
work along that dimension of any argument, and the arguments' rows line up. Its rule then gives one
row's result, whose shape must differ from the whole result's in just one dimension.
"""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sensorserve.compiler.graph import Node, Shape, leaves, map_leaves
from sensorserve.compiler.lowering.rules import MAX_VALUES, RULES, Context, NoStepError, require
from sensorserve.compiler.lowering.views import RESHAPES
from sensorserve.compiler.passes.op_families import (
    einsum_letters,
    named,
    named_dims,
    short_name,
    worked_along,
)
from sensorserve.ops.plan.expressions import Builder, Ids

_NAMES_ITS_DIMS = {"select", "slice", "narrow", "cat", "concat", "concatenate", "index_select"}
_NAMES_ITS_DIMS |= {"repeat_interleave", "gather"}
_PLACE_BY_PLACE = "detach", "expand", "__and__", "__or__", "__xor__"
_RECURRENT = "gru", "lstm", "rnn_tanh", "rnn_relu"
_FILLS = {"zeros": 0, "ones": 1, "full": None}
_KEEPS_UNIFORM = "expand", "repeat", "clone", "contiguous", "_to_copy", "unsqueeze", "select"
_TRIANGLES = "tril", "triu"


@dataclass(frozen=True)
class Row:
    """Holds the ids of one row of a tensor.

    The dimension `axis` of the tensor is [outer, rows, inner], flattened, and that of `ids` is
    [outer, inner]. A tensor that is a single row has no axis.
    """

    ids: Ids
    count: int | None  # Of rows, if it is fixed.
    axis: int | None
    outer: int = 1

    @property
    def split(self) -> tuple[int, int]:
        """The sizes that share the rows' dimension, before and after them."""
        return self.outer, 1 if self.axis is None else self.ids.shape[self.axis] // self.outer

    @property
    def values_before(self) -> int:
        """How many places come before that of the row, in the order of the tensor's values."""
        return 1 if self.axis is None else math.prod(self.ids.shape[: self.axis]) * self.outer


def new_input(plan: Builder, shape: Shape, like: Row | None) -> Row:
    """Returns a row of a tensor from outside the plan, to be used with the rows of `like`."""
    count = None if None in shape else shape[0] if len(shape) > 1 else 1
    count = like.count if like else count
    require(shape.count(None) == (count is None) and (count == 1 or count in shape))
    axis = None if count == 1 else shape.index(count)
    sizes: Any = [1 if dim == axis else size for dim, size in enumerate(shape)]
    require(0 not in shape and math.prod(sizes) <= MAX_VALUES)
    width = sizes[-1] if sizes else 1
    return Row(plan.input(math.prod(sizes) // width, width).reshape(sizes), count, axis)


def constant_row(plan: Builder, shape: Shape, values: Tensor) -> Row:
    """Returns a row of a uniform tensor."""
    return Row(plan.ids(values), None, shape.index(None))


def uniform(call: Node, known: dict[Node, Tensor]) -> Tensor | None:
    """Returns one row of a call's result, if that is the same for every row and every input."""
    name, shape = short_name(call), call.shape or ()
    sizes = [1 if size is None else size for size in shape]
    fill = name.removeprefix("new_").removesuffix("_like")
    if shape.count(None) != 1 or math.prod(sizes) > MAX_VALUES:
        return None
    if fill in _FILLS:
        value: Any = named(call).get("fill_value", _FILLS[fill])
        return (
            None
            if isinstance(value, Node)
            else torch.full(sizes, value, dtype=call.dtype, device="cpu")
        )
    keeps = name in _KEEPS_UNIFORM or (name in _TRIANGLES and None not in shape[-2:])
    if not keeps or any(x.shape is not None and x not in known for x in call.sources()):
        return None
    if call.sources() != [call.args[0]] and name not in ("expand", "repeat"):
        return None
    args = map_leaves(lambda x: known.get(x, 1) if isinstance(x, Node) else x, call.args)
    y: Tensor = call.op(*args, **call.kwargs)
    return y if list(y.shape) == sizes else None


def lower(
    c: Context, call: Node, operands: dict[Node, Row | Tensor], results: dict[Node, Any]
) -> Row:
    """Returns a row of the call's result. `c.call` is its source if it picks one of several.

    `results` keeps the ids of the calls that have several.
    """
    rows = {node: row for node, row in operands.items() if isinstance(row, Row)}
    first, shape = next(iter(rows.values())), call.shape or ()
    require(shape.count(None) == (first.count is None) and 0 not in shape)
    require(math.prod(size or 1 for size in shape) <= MAX_VALUES * (first.count or 1))
    if call.name in RESHAPES:
        return _reshaped(first, shape)
    if first.axis is not None:
        _require_rows_apart(c.call, rows)
    if c.call not in results:
        results[c.call] = _apply(c, operands)
    ids = results[c.call]
    if call.op is operator.getitem:
        require(isinstance(ids, tuple) and 0 <= call.args[1] < len(ids))
        ids = ids[call.args[1]]
    require(isinstance(ids, np.ndarray | np.integer) and ids.ndim == len(shape))
    differing = [dim for dim, size in enumerate(shape) if size != ids.shape[dim]]
    if first.axis is None:
        require(not differing)
        return replace(first, ids=np.asarray(ids))
    per_row = math.prod(first.split)
    require(len(differing) == 1 and ids.shape[differing[0]] == per_row)
    require(shape[differing[0]] == (first.count and first.count * per_row))
    return replace(first, ids=ids, axis=differing[0])


def _apply(c: Context, operands: dict[Node, Row | Tensor]) -> Any:
    def argument(leaf: Any) -> Any:
        if not isinstance(leaf, Node):
            return leaf
        require(leaf in operands or c.call.name == "aten.expand")  # Else it is a size.
        return value.ids if isinstance(value := operands.get(leaf), Row) else value

    try:
        return RULES[c.call.name](c, *map_leaves(argument, c.call.arguments()))
    except (ValueError, RuntimeError, IndexError) as error:  # A constant has a value for each row.
        raise NoStepError from error


def _reshaped(x: Row, shape: Shape) -> Row:
    if x.axis is None:
        return replace(x, ids=x.ids.reshape(shape))  # type: ignore[arg-type]
    sizes: Any = [*shape]
    for axis in range(len(shape)) if x.count else [shape.index(None)]:
        before, after = math.prod(sizes[:axis]), math.prod(sizes[axis + 1 :])
        if x.values_before % before == 0 and x.ids.size // x.values_before % after == 0:
            ids = x.ids.reshape(*sizes[:axis], -1, *sizes[axis + 1 :])
            return Row(ids, x.count, axis, x.values_before // before)
    raise NoStepError


def _require_rows_apart(call: Node, rows: dict[Node, Row]) -> None:
    args, name, places = named(call), short_name(call), set()
    if name == "einsum":
        _require_one_letter(args["equation"], args["tensors"], rows)
        return
    for key, value in args.items():
        for row in (rows[x] for x in leaves(value) if isinstance(x, Node) and x in rows):
            rank, axis = row.ids.ndim, row.axis or 0
            require(axis not in [dim % rank for dim in _worked_along(call, args, key, rank)])
            if (name, key) == ("select_scatter", "src"):  # It lacks that dimension.
                rank, axis = rank + 1, axis + (axis >= args["dim"] % (rank + 1))
            places.add((0 if name in _RECURRENT else rank - axis, row.split))
    require(len(places) == 1)


def _require_one_letter(equation: str, operands: list[Any], rows: dict[Node, Row]) -> None:
    """Requires that an einsum has the same letter for the rows of each operand, and keeps it."""
    terms, result = einsum_letters(equation, [len(x.shape) for x in operands])
    pairs = ((t, rows[x]) for t, x in zip(terms, operands, strict=True) if x in rows)
    places = {(term[row.axis or 0], row.split) for term, row in pairs}
    require(len(places) == 1 and places.pop()[0] in result)


def _worked_along(call: Node, args: dict[str, Any], key: str, rank: int) -> Iterable[int]:
    name = short_name(call)
    if (key in ("index", "indices") and name != "gather") or name in _PLACE_BY_PLACE:
        return []
    if name in _NAMES_ITS_DIMS:
        return named_dims(args, rank)
    if name == "index":
        return [dim for dim, index in enumerate(args["indices"]) if index is not None]
    if name == "repeat":
        return [dim for dim, times in enumerate(args["repeats"][-rank:]) if times != 1]
    if name.endswith(("_pad1d", "_cell")):
        return [-1]
    if name == "_adaptive_avg_pool2d":
        return [-2, -1]
    dims = worked_along(call, args, key, rank)
    return range(rank) if dims is None else dims
