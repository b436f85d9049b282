"""Makes a value that an op cannot take, or a failed assertion, give NaN for its own row only.

A kernel that is given an index out of range fails the whole batch, and on a GPU the process too.
So the op gets the nearest value that it can take, and each row in which that differs is marked.
"""

import operator
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import torch

from sensorserve.compiler.graph import ASSERTIONS, Graph, Node, map_leaves
from sensorserve.compiler.origin import at
from sensorserve.compiler.passes import op_families
from sensorserve.compiler.passes.op_families import is_mask, named, short_name
from sensorserve.compiler.passes.row_layout import Layout, Mixed, Rows, around_rows, row_layouts
from sensorserve.compiler.passes.value_range import Ranges, whole_range
from sensorserve.torch_internals import OpOverload, schema_of

aten = torch.ops.aten

_CASTS = {"aten._to_copy": "self", "aten.copy": "src"}  # With the argument that is cast.
_DIVISIONS = "div", "floor_divide", "fmod", "remainder"
_ITEMS = "item", "_local_scalar_dense"
_ONLY_IN_ASSERTIONS = *_ITEMS, "_is_all_true", "_is_any_true"
# What reduces each row, in the place of an overload that names no dimension.
_WITH_DIMS = {
    **dict.fromkeys(("all", "_is_all_true"), aten.all.dims),
    **dict.fromkeys(("any", "_is_any_true"), aten.any.dims),
    "max": aten.amax.default,
    "min": aten.amin.default,
    "mean": aten.mean.dim,
    "sum": aten.sum.dim_IntList,
    "std": aten.std.dim,
    "var": aten.var.dim,
}
# What torch._check leaves of a condition on a tensor's item().
_ON_ITEMS = {
    **{
        getattr(operator, name): getattr(aten, name)
        for name in ["eq", "ne", "lt", "le", "gt", "ge"]
    },
    **{getattr(operator, name): getattr(aten, name) for name in ["add", "sub", "mul"]},
    operator.and_: aten.logical_and,
    operator.or_: aten.logical_or,
    torch.sym_not: aten.logical_not,
    torch.sym_ite: aten.where,
}


class _Fault(NamedTuple):
    """Marks the rows in which `value` differs from `safe`, or with no `safe` is true."""

    value: Node
    safe: Node | None
    rows: Rows


def guard_indices(graph: Graph) -> Graph:
    """Returns the graph with each index, whole-number divisor and cast to whole numbers guarded.

    What is certain to be valid gets no guard, so a guarded graph is returned as it is. The graph
    must have its shapes, and keep its rows apart.
    """
    guards = _Guards(graph)
    guarded = guards.rewritten()
    return _with_nan_rows(guarded, guards.faults) if guards.faults else graph


class _Guards:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._layouts, self._range = graph, row_layouts(graph), Ranges()
        self._readers: dict[Node, list[Node]] = {node: [] for node in self._layouts}
        for call in graph.calls:
            for source in call.sources():
                self._readers[source].append(call)
        self._new = {node: node for node in graph.inputs}
        self._calls: list[Node] = []
        self._clamped: dict[tuple[Node, float, float], Node] = {}
        self.faults: list[_Fault] = []

    def rewritten(self) -> Graph:
        place: dict[Node, float] = {call: i for i, call in enumerate(self._graph.calls)}
        for call in self._graph.calls:  # A cast waits for the mask that says where it is used.
            if self._masking(call):
                place[call] = place[self._readers[call][0]] - 0.5
        for call in sorted(place, key=place.__getitem__):
            new = call.mapped(self._renewed)
            if isinstance(call.op, OpOverload) and self._rows(call):
                self._guard(call, new)
            self._new[call] = self._add(new)
        return Graph(
            self._graph.inputs, self._calls, map_leaves(self._renewed, self._graph.outputs)
        )

    def _renewed(self, leaf: Any) -> Any:
        return self._new[leaf] if isinstance(leaf, Node) else leaf

    def _add(self, call: Node) -> Node:
        self._calls.append(call)
        self._range(call)
        return call

    def _rows(self, value: Any) -> Rows | None:
        """Returns the layout of a value that depends on the readings."""
        layout = self._layouts[value] if isinstance(value, Node) else None
        return layout if isinstance(layout, Rows) and layout.from_readings else None

    def _guard(self, call: Node, new: Node) -> None:
        """Puts safe arguments in `new`, which is the call's copy."""
        args, safe = named(call), named(new)
        for key, place, low, high in _valid_indices(call):
            if place is None:
                safe[key] = self._within(args[key], low, high)
            else:
                safe[key][place] = self._within(args[key][place], low, high)
        key = _CASTS.get(call.name, "")
        if key and _is_whole(call) and args[key].dtype.is_floating_point:
            safe[key] = self._castable(args[key], call)
        if short_name(call) in _DIVISIONS and _is_whole(call):
            safe["other"] = self._nonzero(args["other"])
            divisor, whole = self._range(safe["other"]), whole_range(call.dtype)
            if divisor.low <= -1 <= divisor.high:  # The lowest number over -1 traps on x86.
                safe["self"] = self._within(args["self"], whole.low + 1, whole.high)
        keys = [argument.name for argument in schema_of(call.op).arguments]
        new.args = tuple(safe[key] for key in keys[: len(call.args)])
        new.kwargs = {key: safe[key] for key in call.kwargs}

    def _within(self, value: Any, low: float, high: float) -> Any:
        x, rows = self._renewed(value), self._rows(value)
        return self._clamp(x, rows, low, high) if rows else x

    def _clamp(self, x: Node, rows: Rows, low: float, high: float) -> Node:
        values, whole = self._range(x), whole_range(x.dtype)
        if values.is_within(low, high) or 0 in (x.shape or ()):
            return x
        if (x, low, high) not in self._clamped:
            safe = self._add(x.becomes(aten.nan_to_num.default, x)) if values.has_nan else x
            if not self._range(safe).is_within(low, high):
                bounds = max(low, whole.low), min(high, whole.high)
                safe = self._add(x.becomes(aten.clamp.default, safe, *bounds))
            self._clamped[x, low, high] = safe
            self.faults.append(_Fault(x, safe, rows))
        return self._clamped[x, low, high]

    def _nonzero(self, value: Any) -> Any:
        x, rows = self._renewed(value), self._rows(value)
        if not rows or self._range(x).low > 0 or self._range(x).high < 0 or _replaces_zeros(x):
            return x
        zero = self._add(replace(x.becomes(aten.eq.Scalar, x, 0), dtype=torch.bool))
        self.faults.append(_Fault(zero, None, rows))
        return self._add(x.becomes(aten.masked_fill.Scalar, x, zero, 1))

    def _castable(self, value: Node, cast: Node) -> Any:
        """Returns floats that the cast can hold. Devices differ in what they make of others."""
        x, rows = self._renewed(value), self._rows(value)
        low, high, _ = whole_range(cast.dtype)
        ends = _around(low, high, value.dtype)
        if not rows or self._range(x).is_within(*ends):
            return x
        if masking := self._masking(cast):
            mask, is_used_there = self._new[masking[0]], masking[1]
            if is_used_there:
                mask = self._add(mask.becomes(aten.logical_not.default, mask))
            x = self._add(x.becomes(aten.masked_fill.Scalar, x, mask, 0))
        elif valid := self._index_range(cast):  # Then one guard serves the cast and the index.
            ends = _around(max(low, valid[0]), min(high, valid[1]), value.dtype)
        return self._clamp(x, rows, *ends)

    def _masking(self, cast: Node) -> tuple[Node, bool] | None:
        """Finds the mask by which the module replaces some of a cast's results, as those of NaN.

        Returns it, and whether the results are kept where it is true.
        """
        if cast.name != "aten._to_copy" or not _is_whole(cast):
            return None
        reader, *others = self._readers[cast] or [cast]
        if others or short_name(reader) not in ("where", "masked_fill"):
            return None
        args = named(reader)
        mask = args.get("condition", args.get("mask"))
        if not isinstance(mask, Node) or reader.shape != cast.shape or args.get("value") is cast:
            return None
        return mask, "condition" in args and args["self"] is cast

    def _index_range(self, cast: Node) -> tuple[int, int] | None:
        """Returns the range that every value must be in, if the cast's one use is as an index."""
        while len(readers := self._readers[cast]) == 1:
            (reader,) = readers
            for key, place, low, high in _valid_indices(reader):
                if (named(reader)[key] if place is None else named(reader)[key][place]) is cast:
                    return low, high
            if short_name(reader) not in op_families.MOVES | {"reshape", "flatten"}:
                break
            cast = reader
        return None


def _is_whole(node: Node) -> bool:
    return node.dtype != torch.bool and not whole_range(node.dtype).has_nan


def _around(low: float, high: float, dtype: Any) -> tuple[float, float]:
    """Returns the lowest and highest floats of the type that are cut to low..high."""
    beyond = torch.tensor([float(low - 1), float(high + 1)], dtype=torch.float64).to(dtype)
    first, last = beyond.nextafter(beyond.flip(0)).tolist()
    return first, last


def _replaces_zeros(x: Node) -> bool:
    if x.op is not aten.masked_fill.Scalar:
        return False
    source, mask, value = x.arguments()
    is_equality = isinstance(mask, Node) and mask.op is aten.eq.Scalar
    return is_equality and mask.args[0] is source and mask.args[1] == 0 and value == 1


def _valid_indices(call: Node) -> Iterator[tuple[str, int | None, int, int]]:
    """Yields each index argument's name, its place if it is in a list, and its valid range."""
    name, args = short_name(call), named(call) if isinstance(call.op, OpOverload) else {}
    if name == "embedding":
        size = args["weight"].shape[0]
        yield from [("indices", None, 0, size - 1)] if size else []
    elif name == "searchsorted" and args["sorter"] is not None:
        yield "sorter", None, 0, args["sorter"].shape[-1] - 1
    elif name in ("gather", "index_select", "scatter", "scatter_add", "scatter_reduce"):
        size = (args["self"].shape or (1,))[args["dim"]]
        yield from [("index", None, 0, size - 1)] if size else []
    elif name in ("index", "index_put"):
        dim = 0
        for place, index in enumerate(args["indices"]):
            masks = index is not None and is_mask(index)
            if index is not None and not masks and (size := args["self"].shape[dim]):
                yield "indices", place, -size, size - 1
            dim += len(index.shape) if masks else 1


def _may_drop_rows(graph: Graph) -> bool:
    """Returns whether a tensor may lack the rows' dimension, when there is only one row."""
    return any(call.name == "aten.squeeze" for call in graph.calls)


def _with_nan_rows(graph: Graph, faults: list[_Fault]) -> Graph:
    """Returns the graph with NaN in each row of its output, a float matrix, that has a fault."""
    calls, groups = list(graph.calls), dict[Any, list[_Fault]]()

    def emit(shape: Any, dtype: Any, op: Any, *args: Any) -> Node:
        calls.append(Node(op, args, {}, tuple(shape), dtype, faults[0].value.device))
        return calls[-1]

    def stacked(parts: list[Any]) -> Node:
        shape, dtype = (*parts[0].shape, len(parts)), parts[0].dtype
        return emit(shape, dtype, aten.stack.default, parts, -1) if parts[1:] else parts[0]

    for fault in faults:  # Dozens of columns that are alike are then compared in one call.
        key = fault.value.shape, fault.value.dtype, around_rows(fault.value, fault.rows)
        groups.setdefault((*key, fault.safe is None), []).append(fault)
    columns = []
    for (_, _, (before, after), is_flag), group in groups.items():
        wrong, after = stacked([fault.value for fault in group]), after * len(group)
        if not is_flag:
            safe = stacked([fault.safe for fault in group])
            wrong = emit(wrong.shape, torch.bool, aten.ne.Tensor, wrong, safe)
        if before > 1:
            sizes = [before, -1, after]
            wrong = emit((before, None, after), torch.bool, aten.reshape.default, wrong, sizes)
            wrong = emit((None, after), torch.bool, aten.any.dim, wrong, 0)
        elif wrong.shape != (None, after) or _may_drop_rows(graph):
            wrong = emit((None, after), torch.bool, aten.reshape.default, wrong, [-1, after])
        columns.append(wrong)
    width = sum(column.shape[1] for column in columns)  # type: ignore[index,misc]
    bad = (
        emit((None, width), torch.bool, aten.cat.default, columns, 1) if columns[1:] else columns[0]
    )
    if width > 1:
        bad = emit((None, 1), torch.bool, aten.any.dim, bad, 1, True)

    (y,) = graph.outputs
    y = emit(y.shape, y.dtype, aten.masked_fill.Scalar, y, bad, torch.nan)
    return Graph(graph.inputs, calls, [y]).pruned()


def lasting_calls(graph: Graph) -> list[Node]:
    """Returns the graph's calls, but for those that `per_row_assertions` replaces by other ops."""
    needed = set(_without_assertions(graph).pruned().calls)
    return [
        call
        for call in _without_assertions(graph).calls
        if call in needed or not (call.op in _ON_ITEMS or short_name(call) in _ONLY_IN_ASSERTIONS)
    ]


def _without_assertions(graph: Graph) -> Graph:
    return replace(graph, calls=[call for call in graph.calls if call.name not in ASSERTIONS])


def per_row_assertions(graph: Graph) -> Graph:
    """Returns the graph with NaN, in place of an error, for each row that fails an assertion alone.

    Raises ValueError for an assertion that cannot be made for each row.
    """
    calls = _without_assertions(graph).calls
    if len(calls) == len(graph.calls):
        return graph
    alone, faults, of_values = _Alone(graph), [], set(graph.inputs)
    for call in graph.calls:
        if not call.name.startswith("aten.sym_") and not of_values.isdisjoint(call.sources()):
            of_values.add(call)
    # The others are the tracer's conditions on sizes, which running other batches tests.
    for assertion in (c for c in graph.calls if c.name in ASSERTIONS and c in of_values):
        try:
            holds = alone.reshaped(alone(assertion.args[0]), None, 1)
        except _NotPerRowError as error:
            raise ValueError(
                f"its assertion{at(assertion.origin)} cannot be checked for each row, because of "
                f"{error}. Write it as (condition on each reading).all()"
            ) from None
        faults.append(_Fault(alone.emit(aten.logical_not.default, holds), None, Rows()))
    graph = replace(graph, calls=calls + alone.calls)
    return _with_nan_rows(graph, faults) if faults else graph.pruned()


class _NotPerRowError(Exception):
    pass


class _Alone:
    """Adds calls that give, as [rows, ...], what a value would be for each row by itself."""

    def __init__(self, graph: Graph) -> None:
        self._layouts: dict[Node, Layout] = row_layouts(graph)
        self._known: dict[Node, Node] = {}
        self._keeps_rows = not _may_drop_rows(graph)
        self.calls: list[Node] = []

    def __call__(self, node: Node) -> Node:
        if node not in self._known:
            layout = self._layouts[node]
            if isinstance(layout, Rows) and node.shape is not None and not layout.counts:
                self._known[node] = self._rows_first(node, layout)
            elif isinstance(layout, Mixed):
                self._known[node] = self._batched(node)
            else:
                raise _NotPerRowError("its use of the number of rows")
        return self._known[node]

    def emit(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        """Adds a call whose tensors have the rows first, and measures it."""

        def on_meta(leaf: Any) -> Any:
            if isinstance(leaf, Node):
                sizes = [2 if size is None else size for size in leaf.shape or ()]
                return torch.empty(sizes, dtype=leaf.dtype, device="meta")
            return leaf.to("meta") if isinstance(leaf, torch.Tensor) else leaf

        tried = map_leaves(
            on_meta, (args, kwargs | ({"device": None} if "device" in kwargs else {}))
        )
        y = op(*tried[0], **tried[1])
        return self._add((None, *y.shape[1:]), y.dtype, op, *args, **kwargs)

    def _add(self, shape: Any, dtype: Any, op: Any, /, *args: Any, **kwargs: Any) -> Node:
        self.calls.append(Node(op, args, kwargs, tuple(shape), dtype, torch.device("cpu")))
        return self.calls[-1]

    def reshaped(self, x: Node, *sizes: Any) -> Node:
        if x.shape == sizes and (self._keeps_rows or x not in self._layouts):
            return x
        given = [-1 if size is None else size for size in sizes]
        return self._add(sizes, x.dtype, aten.reshape.default, x, given)

    def _rows_first(self, x: Node, rows: Rows) -> Node:
        (before, after), shape = around_rows(x, rows), x.shape or ()
        if before > 1:
            x = self.reshaped(x, before, None, after)
            x = self._add((None, before, after), x.dtype, aten.transpose.int, x, 0, 1)
        return self.reshaped(x, None, *(int(rows.per_row) if n is None else n for n in shape))

    def _batched(self, call: Node) -> Node:
        name, shape = short_name(call), call.shape or ()
        if name in _ITEMS:
            return self.reshaped(self(call.args[0]), None)
        if call.op is operator.getitem and call.args[1] == 0:
            if short_name(call.args[0]) in ("max", "min"):
                return self._reduced(call.args[0])
        elif call.op in _ON_ITEMS or op_families.is_elementwise(call):
            return self._elementwise(call, len(shape))
        elif name in op_families.REDUCTIONS and call.shape is not None:
            return self._reduced(call)
        elif name in ("reshape", "squeeze", "unsqueeze", "flatten", "alias") and None not in shape:
            if prod((x := self(call.args[0])).shape[1:]) == prod(shape):  # type: ignore[index,arg-type]
                return self.reshaped(x, None, *shape)
        elif name == "select":
            x, dim, index = call.arguments()
            if x.shape[dim] is not None and type(index) is int:
                return self.emit(call.op, self(x), dim % len(x.shape) + 1, index)
        raise _NotPerRowError(f"{call.name}{at(call.origin)}")

    def _elementwise(self, call: Node, rank: int) -> Node:
        def aligned(leaf: Any) -> Any:
            if not isinstance(leaf, Node) or self._layouts[leaf] is None:
                return leaf
            sizes = (self(leaf).shape or ())[1:]
            return self.reshaped(self(leaf), None, *[1] * (rank - len(sizes)), *sizes)

        args, kwargs = map_leaves(aligned, (call.args, call.kwargs))
        if call.op not in _ON_ITEMS:
            return self.emit(call.op, *args, **kwargs)
        op = _ON_ITEMS[call.op]
        overload = next(name for name in ("Tensor", "self", "default") if name in op.overloads())
        return self.emit(getattr(op, overload), *map(_as_tensor, args))

    def _reduced(self, call: Node) -> Node:
        args, name = named(call), short_name(call)
        x = self(args.pop("self"))
        dims = op_families.named_dims(args, rank := len(x.shape or ()) - 1)
        if not rank:
            x, dims, rank = self.reshaped(x, None, 1), [0], 1
        keeps_overload = isinstance(args.get("dim", 0), list | tuple | None) and name != "prod"
        op = call.op if keeps_overload and not name.startswith("arg") else _WITH_DIMS.get(name)
        if op is None or name == "quantile":
            raise _NotPerRowError(f"{call.name}{at(call.origin)}")
        return self.emit(op, x, **args | {"dim": [dim % rank + 1 for dim in dims]})


def _as_tensor(value: Any) -> Any:
    dtype = torch.float64 if isinstance(value, float) else None
    return value if isinstance(value, Node) else torch.tensor(value, dtype=dtype)
