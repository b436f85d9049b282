"""Tracks where the rows are in each of a graph's values, and finds the calls that mix them.

A value may have one dimension whose size follows the number of rows. The node's shape says which
that is, so a rule here says only which dimensions of its arguments an op works along. An op that
has no rule is taken to mix the rows.
"""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from math import lcm, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sensorserve.compiler.graph import Graph, Node, map_leaves
from sensorserve.compiler.passes import op_families
from sensorserve.torch_internals import OpOverload

_ALONG_ROWS = (
    "which works along the rows. Name the dimension that is meant, such as dim=-1, or pass "
    "batch_first=True"
)
_COUNTS_ROWS = "which depends on the number of rows. Use that number only as the size of the batch"
_PAIRS_ROWS = "which pairs each row with the others. Give its arguments the same rank and order"
_SCRAMBLES = (
    "which gets different rows' values out of order. Move dimensions with transpose or permute, "
    "not with reshape"
)
_SOME_ROWS = "which takes only some of the rows. Slice another dimension, as in x[:, 1:]"
_OTHER_ROWS = (
    "which can reach another row. Write x[torch.arange(x.shape[0]), i], or gather along dimension 1"
)
_ROW_NUMBER = "which uses a row's place in the batch. Use torch.arange(x.shape[0]) only as an index"
_MASKED = "which lists the values that a mask picks from all rows. Use torch.where"
_NO_END = 2**62  # A slice that ends here or later is an open one.


class Size(NamedTuple):
    """The whole number per_row * rows + fixed, where per_row is not 0."""

    per_row: int
    fixed: int = 0


@dataclass(frozen=True)
class Rows:
    """Says that a tensor's changing dimension is [outer, rows, inner], flattened.

    They are fractions after a reshape that cuts across rows, which only another can put right.
    """

    outer: Fraction = Fraction(1)
    inner: Fraction = Fraction(1)
    from_readings: bool = False
    repeats: bool = False  # Its values repeat every `inner`, so any multiple of that is as true.
    counts: int = 0  # If not 0, it is arange(counts * rows), and `rows` above means that many.

    @property
    def per_row(self) -> Fraction:
        """The dimension's size for one row."""
        return self.outer * self.inner * (self.counts or 1)


@dataclass(frozen=True)
class Mixed:
    """Stands for a value that depends on several rows, their number or their order."""

    call: Node  # The first that is at fault.
    reason: str


Layout = Rows | Size | int | Mixed | None  # None is a value that is the same for every batch.


class _MixedError(Exception):
    pass


def row_layouts(graph: Graph) -> dict[Node, Layout]:
    """Returns each value's layout. The graph must have its shapes, and its inputs' rows first."""
    layouts: dict[Node, Layout] = dict.fromkeys(graph.inputs, Rows(from_readings=True))
    for call in graph.calls:
        given = [layouts[source] for source in call.sources()]
        try:
            mixed = next((layout for layout in given if isinstance(layout, Mixed)), None)
            layouts[call] = mixed or _layout_of(call, layouts)
        except _MixedError as error:
            layouts[call] = Mixed(call, str(error))
    return layouts


def around_rows(node: Node, rows: Rows) -> tuple[int, int]:
    """Returns the sizes with which the tensor reshapes to [before, rows, after]."""
    shape: Any = node.shape
    dim = shape.index(None)
    return int(prod(shape[:dim]) * rows.outer), int(rows.inner * prod(shape[dim + 1 :]))


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise _MixedError(reason)


class _Operand(NamedTuple):
    """A tensor that has the rows."""

    node: Node
    rows: Rows
    dim: int
    rank: int

    def is_along(self, dims: Iterable[int]) -> bool:
        return any(dim % self.rank == self.dim for dim in dims)


def _layout_of(call: Node, layouts: dict[Node, Layout]) -> Layout:
    def known(leaf: Any) -> Any:
        layout = layouts[leaf] if isinstance(leaf, Node) else None
        if isinstance(layout, Rows) and leaf.shape is not None:
            return _Operand(leaf, layout, leaf.shape.index(None), len(leaf.shape))
        return layout if isinstance(layout, Size | int) else leaf

    if call.op is operator.getitem:
        layout = layouts[call.args[0]] if isinstance(call.args[0], Node) else None
        _require(layout is None or call.args[0].shape is None, _SOME_ROWS)
        _require(type(known(call.args[1])) is int, _COUNTS_ROWS)
    elif not isinstance(call.op, OpOverload):
        return _arithmetic(call.name, *map(known, call.args))
    else:
        args = {name: map_leaves(known, arg) for name, arg in op_families.named(call).items()}
        if not any(isinstance(value, _Operand | Size) for value in _values(args)):
            return _size_of(call, args) if call.name.startswith("aten.sym_") else None
        layout = _RULES.get(op_families.short_name(call), _by_dimensions)(call, args)
    if isinstance(layout, Rows) and call.shape is not None:
        _require(None in call.shape, _ALONG_ROWS)
        _require(call.shape.count(None) == 1, _PAIRS_ROWS)
    return layout


def _values(args: dict[str, Any]) -> list[Any]:
    return [
        item for arg in args.values() for item in (arg if type(arg) in (list, tuple) else [arg])
    ]


def _shape(value: Any) -> Any:
    return (value.node if isinstance(value, _Operand) else value).shape


def _arithmetic(name: str, *operands: Any) -> Size | int:
    _require(len(operands) == 2 and all(isinstance(n, Size | int) for n in operands), _COUNTS_ROWS)
    (a, b), (c, d) = (n if isinstance(n, Size) else (0, n) for n in operands)
    if name in ("add", "sub"):
        per_row, fixed = (a + c, b + d) if name == "add" else (a - c, b - d)
    elif name == "mul" and not (a and c):
        per_row, fixed = a * d + c * b, b * d
    elif name in ("floordiv", "mod") and not c and d and a % d == 0:
        per_row, fixed = (a // d, b // d) if name == "floordiv" else (0, b % d)
    else:
        _require(name == "floordiv" and c and a * d == b * c, _COUNTS_ROWS)
        per_row, fixed = 0, a // c
    return Size(per_row, fixed) if per_row else fixed


def _per_row(size: Size) -> Fraction:
    _require(size.per_row > 0 and not size.fixed, _COUNTS_ROWS)
    return Fraction(size.per_row)


def _agreed(*layouts: Rows) -> Rows:
    """Returns the layout of a result whose arguments line up along the rows."""
    _require(not any(rows.counts for rows in layouts), _ROW_NUMBER)
    settled = next((rows for rows in layouts if not rows.repeats), None)
    inner = settled.inner if settled else Fraction(lcm(*(int(rows.inner) for rows in layouts)))
    for rows in layouts:
        _require(rows.per_row == layouts[0].per_row, _PAIRS_ROWS)
        _require(inner % rows.inner == 0 if rows.repeats else inner == rows.inner, _SCRAMBLES)
    from_readings = any(rows.from_readings for rows in layouts)
    return Rows(layouts[0].per_row / inner, inner, from_readings, repeats=not settled)


def _lined_up(args: dict[str, Any]) -> Rows:
    """Returns the layout that the arguments share. None may be a size, or have rows cut across."""
    _require(not any(isinstance(value, Size) for value in _values(args)), _COUNTS_ROWS)
    return _agreed(*(_whole(x) for x in _values(args) if isinstance(x, _Operand)))


def _whole(x: _Operand) -> Rows:
    _require(x.rows.outer.denominator == x.rows.inner.denominator == 1, _SCRAMBLES)
    return x.rows


def _by_dimensions(call: Node, args: dict[str, Any]) -> Rows:
    """Handles each op that works along some dimensions, and treats the others' slices alike."""
    operands = [x for x in _values(args) if isinstance(x, _Operand)]
    name = op_families.short_name(call)
    if name in op_families.MOVES and operands and operands[0].rows.counts:
        return operands[0].rows
    if not call.name.startswith("aten."):  # A plug-in's op can only be tried, on sample rows.
        _require(operands, _COUNTS_ROWS)
        x = operands[0]
        _require(not x.is_along(op_families.named_dims(args, 0)), _ALONG_ROWS)
        return replace(_agreed(_whole(x)), from_readings=True, repeats=False)
    if op_families.is_elementwise(call) and not any(isinstance(n, Size) for n in _values(args)):
        tensors = [x for x in _values(args) if isinstance(x, _Operand | Node | Tensor)]
        if all(_shape(x) == call.shape or set(_shape(x) or ()) <= {1} for x in tensors):
            return _agreed(*(x.rows for x in operands))
    for key, arg in args.items():
        for x in _values({key: arg}):
            if isinstance(x, _Operand):
                dims = op_families.worked_along(call, args, key, x.rank)
                _require(dims is not None, "which is not known to keep rows apart")
                _require(not x.is_along(dims or ()), _ALONG_ROWS)
    return _lined_up({key: arg for key, arg in args.items() if key != "N"})  # A group norm's batch.


_Rule = Callable[[Node, dict[str, Any]], Layout]
_RULES: dict[str, _Rule] = {}


def _rule(names: str) -> Callable[[_Rule], _Rule]:
    def add(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return add


@_rule("sym_size sym_numel")
def _size_of(call: Node, args: dict[str, Any]) -> Layout:
    x, shape = args["self"], _shape(args["self"])
    _require(call.name == "aten.sym_numel" or type(args.get("dim")) is int, _COUNTS_ROWS)
    sizes = [shape[args["dim"]]] if "dim" in args else shape
    fixed = prod(size for size in sizes if size is not None)
    return Size(int(fixed * x.rows.per_row)) if None in sizes and fixed else fixed


@_rule("zeros ones full new_zeros new_ones new_full zeros_like ones_like full_like")
def _filled(call: Node, args: dict[str, Any]) -> Layout:
    _require(not isinstance(args.get("fill_value"), Size), _COUNTS_ROWS)
    if "size" not in args:
        return Rows(args["self"].rows.per_row, repeats=True)
    sizes = [_per_row(size) for size in args["size"] if isinstance(size, Size)]
    return Rows(sizes[0], repeats=True) if sizes else None


@_rule("arange")
def _arange(call: Node, args: dict[str, Any]) -> Layout:
    _require(args.get("start", 0) == 0 and args.get("step", 1) == 1, _ROW_NUMBER)
    return Rows(counts=int(_per_row(args["end"])))


@_rule("_to_copy")
def _cast(call: Node, args: dict[str, Any]) -> Layout:
    rows: Rows = args["self"].rows
    return rows if call.dtype in (torch.int64, torch.int32) else _agreed(rows)


@_rule("einsum")
def _einsum(call: Node, args: dict[str, Any]) -> Layout:
    for place, x in enumerate(args["tensors"]):
        if isinstance(x, _Operand):
            summed = op_families.einsum_sums(args["equation"], place, x.rank)
            _require(not x.is_along(summed), "which sums over the rows. Keep them in its result")
    return _lined_up(args)


@_rule("expand expand_as repeat")
def _expanded(call: Node, args: dict[str, Any]) -> Layout:
    x, target = args["self"], args.get("size") or args.get("repeats") or [args.get("other")]
    counts = {
        dim: n.rows.per_row if isinstance(n, _Operand) else _per_row(n)
        for dim, n in enumerate(target, -len(target))
        if isinstance(n, Size | _Operand)
    }
    if isinstance(x, _Operand) and call.name != "aten.repeat":
        return _whole(x)
    if isinstance(x, _Operand):
        _require(not counts, _PAIRS_ROWS)
        return replace(_whole(x), outer=x.rows.outer * target[x.dim - x.rank])
    dim, count = counts.popitem()
    period = (_shape(x)[dim:] if -dim <= len(_shape(x)) else [1])[0]
    return Rows(count, Fraction(period if call.name == "aten.repeat" else 1), repeats=True)


@_rule("repeat_interleave")
def _interleaved(call: Node, args: dict[str, Any]) -> Layout:
    x: Any = args.get("self")
    times, dim = args["repeats"], args.get("dim")
    if isinstance(times, Size) and not isinstance(x, _Operand):
        size = prod(_shape(x)) if dim is None else _shape(x)[dim]
        return Rows(Fraction(size), _per_row(times))
    _require(isinstance(x, _Operand) and not isinstance(times, _Operand | Size), _ALONG_ROWS)
    if dim is not None and not x.is_along([dim]):
        return _whole(x)
    _require(type(times) is int, _ALONG_ROWS)
    rows = _whole(x)
    outer, inner = (rows.outer, rows.inner) if dim is not None else around_rows(x.node, rows)
    return replace(rows, outer=Fraction(outer), inner=Fraction(inner * times), repeats=False)


@_rule("reshape flatten unflatten")
def _reshaped(call: Node, args: dict[str, Any]) -> Layout:
    x, shape = args["self"], _shape(call)
    _require(isinstance(x, _Operand) and shape.count(None) == 1, _SCRAMBLES)
    for size in _values(args):
        if isinstance(size, Size):
            _per_row(size)
    if 0 in shape:
        return _whole(x)
    dim = shape.index(None)
    ahead = Fraction(prod(_shape(x)[: x.dim]), prod(shape[:dim]))
    behind = Fraction(prod(_shape(x)[x.dim + 1 :]), prod(shape[dim + 1 :]))
    rows: Rows = x.rows
    repeats = False
    outer, inner = rows.outer * ahead, rows.inner * behind
    if rows.repeats and (outer / inner.denominator).denominator == 1:
        outer, inner = outer / inner.denominator, inner * inner.denominator
        repeats = ahead.numerator == 1
    return replace(rows, outer=outer, inner=inner, repeats=repeats)


@_rule("cat concat concatenate")
def _joined(call: Node, args: dict[str, Any]) -> Layout:
    parts = [x for x in args["tensors"] if tuple(_shape(x)) != (0,)]
    if not any(isinstance(x, _Operand) and x.is_along([args["dim"]]) for x in parts):
        return _lined_up(args)
    _require(all(isinstance(x, _Operand) for x in parts), _ALONG_ROWS)
    inner = next((x.rows.inner for x in parts if not x.rows.repeats), parts[0].rows.inner)
    blocks = [_agreed(_whole(x), Rows(x.rows.per_row / inner, inner)) for x in parts]
    _require(all(rows.outer.denominator == 1 for rows in blocks), _SCRAMBLES)
    outer = sum((rows.outer for rows in blocks), Fraction())
    return Rows(outer, inner, any(rows.from_readings for rows in blocks))


@_rule("slice narrow select")
def _sliced(call: Node, args: dict[str, Any]) -> Layout:
    x = args["self"]
    if not isinstance(x, _Operand) or type(args["dim"]) is not int or not x.is_along([args["dim"]]):
        return _lined_up(args)
    start, step = args.get("start", args.get("index")) or 0, args.get("step", 1)
    end = args.get("end", args.get("length", 1))
    if x.rows.repeats and (start, end) == (0, 1):
        return None
    rows, is_open = _whole(x), end is None or (type(end) is int and end >= _NO_END)
    if (
        is_open
        and type(start) is type(step) is int
        and 0 <= start < step
        and rows.inner % step == 0
    ):
        _require(step == 1 or not rows.counts, _ROW_NUMBER)
        return replace(rows, inner=rows.inner / step)

    def block(bound: Any) -> Fraction:
        _require(bound == 0 or (isinstance(bound, Size) and not bound.fixed), _SOME_ROWS)
        place = Fraction(bound and bound.per_row) / rows.inner / (rows.counts or 1)
        _require(place.denominator == 1, _SOME_ROWS)
        return max(rows.outer + place, Fraction()) if place < 0 else min(place, rows.outer)

    first, last = block(start), rows.outer if is_open else block(end)
    count = last if "length" in args else last - first
    _require(step == 1 and count > 0, _SOME_ROWS)
    return replace(rows, outer=count)


@_rule("slice_scatter")
def _slice_replaced(call: Node, args: dict[str, Any]) -> Layout:
    x, source = args["self"], args["src"]
    if isinstance(x, _Operand) and isinstance(source, _Operand) and x.is_along([args["dim"]]):
        _require(source.rows.per_row == x.rows.per_row and args["step"] == 1, _SOME_ROWS)
        return _whole(source)  # What y[:, 0] = ... leaves.
    return _by_dimensions(call, args)


def _through(x: _Operand, index: Any) -> _Operand:
    """Returns the index with the layout of what it picks along x's rows, if it is their arange."""
    _require(isinstance(index, _Operand) and index.rows.counts == x.rows.per_row, _OTHER_ROWS)
    outer, inner = _whole(index).outer * _whole(x).outer, x.rows.inner * index.rows.inner
    picked: _Operand = index._replace(rows=replace(_agreed(x.rows), outer=outer, inner=inner))
    return picked._replace(rows=replace(picked.rows, repeats=False))


@_rule("embedding index_select")
def _looked_up(call: Node, args: dict[str, Any]) -> Layout:
    table, index = args.get("weight", args.get("self")), args.get("indices", args.get("index"))
    if isinstance(table, _Operand) and table.is_along([args.get("dim", 0)]):
        return _through(table, index).rows
    return _lined_up(args)


@_rule("gather scatter scatter_add scatter_reduce")
def _along_index(call: Node, args: dict[str, Any]) -> Layout:
    x, index = args["self"], args["index"]
    if call.name == "aten.gather" and not isinstance(x, _Operand):
        _require(index.is_along([args["dim"]]), _ROW_NUMBER)
    elif call.name == "aten.gather" and x.is_along([args["dim"]]):
        return _through(x, index).rows
    else:
        for other in (x, index, args.get("src", x)):
            _require(isinstance(other, _Operand) and other.dim == x.dim, _OTHER_ROWS)
        _require(not x.is_along([args["dim"]]), _OTHER_ROWS)
    return _lined_up(args)


@_rule("index index_put")
def _indexed(call: Node, args: dict[str, Any]) -> Layout:
    x, indices, values = args["self"], list(args["indices"]), args.get("values")
    given = [index for index in indices if index is not None]
    masks = [i for i in given if op_families.is_mask(i.node if isinstance(i, _Operand) else i)]
    if any(isinstance(mask, _Operand) for mask in masks):
        # Values with a dimension for the places that the mask picks would be dealt out over rows.
        spare = len(_shape(x)) - len(indices) - len(_shape(masks[0])) + 1
        _require(len(given) == 1 and values is not None, _MASKED)
        _require(set(_shape(values)[: -spare or None]) <= {1}, _MASKED)
        return _lined_up(args)
    places = [k for k, i in enumerate(indices) for _ in range(_dims_taken(i, masks))]
    if isinstance(x, _Operand) and x.dim < len(places) and indices[places[x.dim]] is not None:
        indices[places[x.dim]] = _through(x, indices[places[x.dim]])
        ends = {i.rank - i.dim for i in indices if isinstance(i, _Operand)}
        _require(len(ends) == 1, _PAIRS_ROWS)
        rows = _lined_up({"indices": indices, "values": values})
        if values is None:
            return rows
        return replace(_agreed(x.rows), from_readings=rows.from_readings, repeats=False)
    if values is not None:
        _require(not any(isinstance(index, _Operand) for index in indices), _OTHER_ROWS)
    return _lined_up(args)


def _dims_taken(index: Any, masks: list[Any]) -> int:
    return len(_shape(index)) if any(index is mask for mask in masks) else 1
