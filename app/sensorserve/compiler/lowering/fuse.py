"""Replaces each connected set of calls that treat the rows apart by one plan.

A plan cannot hold both a call and one that depends on it by way of the interpreter. So the calls
are sorted into stages, and a later stage takes an earlier one's results as inputs.
"""

import operator
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sensorserve.common.load_turns import pause
from sensorserve.compiler.graph import ASSERTIONS, Graph, Node, Shape, leaves
from sensorserve.compiler.lowering import rows
from sensorserve.compiler.lowering.number_types import is_exact, may_index_outside, plan_dtype
from sensorserve.compiler.lowering.rows import Row
from sensorserve.compiler.lowering.rules import RULES, Context, NoStepError, require
from sensorserve.compiler.lowering.views import RESHAPES
from sensorserve.compiler.passes.library_calls import to_library
from sensorserve.compiler.passes.simplify import simplify
from sensorserve.compiler.passes.value_range import Ranges
from sensorserve.compiler.plan_call import PlanCall
from sensorserve.ops.plan.assemble import Network, PlanTooLargeError
from sensorserve.ops.plan.expressions import Builder, Expression
from sensorserve.ops.plan.steps import StepKind
from sensorserve.ops.trees.op import NAME as TREES


def _names(text: str) -> frozenset[str]:
    return frozenset(f"aten.{name}" for name in text.split())


_DISCONTINUOUS = _names("floor ceil round trunc frac sign remainder fmod floor_divide")
_DISCONTINUOUS |= _names("threshold hardshrink") | {TREES}
# What a library such as cuDNN has a tuned kernel for.
_SEQUENCE_LAYERS = _names("conv1d conv2d convolution gru lstm rnn_tanh rnn_relu")
_SEQUENCE_LAYERS |= _names("scaled_dot_product_attention matmul bmm einsum conv_transpose1d")
_PRODUCTS = _SEQUENCE_LAYERS | _names("linear gru_cell lstm_cell")
_REPORTS_ITS_INDEX = _names("embedding index_select")
# A plan gains little unless it has one of these, or several other steps.
_HEAVY = {StepKind.LINEAR, StepKind.DOT, StepKind.GATHER, StepKind.PRODUCT, StepKind.ATTENTION}
_HEAVY |= {StepKind.TREES}
_ENOUGH_STEPS = 4
_MAX_IDS = 1 << 24  # Assembling takes about 70 bytes for each.


def lower(graph: Graph, sequence_layers: bool = True) -> Graph:
    """Returns a graph that computes the same, with PlanCalls among its calls.

    Without `sequence_layers`, convolutions, recurrent layers and attention are left to PyTorch.
    """
    if _relies_on_strides(graph):
        return graph.pruned()
    graph = simplify(graph)
    fuser = _Fuser(graph, frozenset() if sequence_layers else _SEQUENCE_LAYERS)
    for call in graph.calls:
        pause()
        fuser.add(call)
    return _with_narrow_result(fuser.finish().rewritten(to_library))


def _with_narrow_result(graph: Graph) -> Graph:
    """Makes one call of a float64 plan and the rounding of its result to float32."""
    match graph.calls:
        case [Node(PlanCall(dtype=torch.float64)) as plan, Node(dtype=torch.float32) as last]:
            if (
                last.name == "aten._to_copy"
                and graph.outputs == [last]
                and last.device == plan.device
            ):
                call = last.becomes(plan.op.narrowed(), *plan.args)
                return Graph(graph.inputs, [call], [call])
    return graph


def has_sequence_layers(graph: Graph) -> bool:
    """Returns whether it has any of the layers that `lower` can leave to PyTorch."""
    return any(call.name in _SEQUENCE_LAYERS for call in graph.calls)


@dataclass(eq=False)
class _Region:
    """Collects the calls of one plan, each with a row of its result."""

    stage: int
    dtype: torch.dtype
    inputs: list[tuple[Node, Row]] = field(default_factory=list)
    values: dict[Node, Row] = field(default_factory=dict)
    expressions: list[Expression] = field(default_factory=list)


class _Fuser:
    def __init__(self, graph: Graph, left_out: frozenset[str]) -> None:
        self._graph, self._left_out, self._exact = graph, left_out, _feeds_discontinuity(graph)
        self._builder, self._ranges, self._views = Builder(), Ranges(), _returned_views(graph)
        self._regions: dict[Node, _Region] = {}
        self._readers: dict[tuple[Node, int], _Region] = {}  # Of an input, at each stage.
        self._uniform: dict[Node, Tensor] = {}
        self._results: dict[Node, Any] = {}
        # The first stage at which a node can be used by the interpreter, and by a plan.
        self._ready, self._usable = defaultdict[Node, int](int), defaultdict[Node, int](int)

    def add(self, call: Node) -> None:
        """Takes the next call into a region, if it can join one."""
        self._ranges(call)
        stage = max((self._usable[source] for source in call.sources()), default=0)
        ready = max((self._ready[source] for source in call.sources()), default=0)
        if (same := rows.uniform(call, self._uniform)) is not None:
            self._uniform[call] = same
        elif call.shape is not None:
            try:
                self._join(call, stage)
                ready = stage + 1
            except NoStepError:
                stage = ready
        self._usable[call], self._ready[call] = stage, ready

    def _join(self, call: Node, stage: int) -> None:
        source = call.args[0] if call.op is operator.getitem else call
        require(isinstance(source, Node) and source.name not in self._left_out)
        require((source.name in RULES or source.name in RESHAPES) and call not in self._views)
        tensors = dict.fromkeys(x for x in source.sources() if x.shape is not None)
        computed = [x for x in tensors if x not in self._uniform]
        inside = {x: r for x in computed if (r := self._regions.get(x)) and r.stage == stage}
        require((computed or (tensors and source is call)) and self._builder.id_count < _MAX_IDS)
        known = inside | {x: r for x in computed if (r := self._readers.get((x, stage)))}
        dtype = plan_dtype(source, call, inside, {r.dtype for r in known.values()}, self._ranges)
        exact = call in self._exact or _is_discontinuous(call)
        require(not exact or (is_exact(source) and dtype.itemsize >= 4))
        if may_index_outside(source, self._ranges):  # Only the CPU's kernel can report that.
            require(source.name in _REPORTS_ITS_INDEX and call.device == torch.device("cpu"))
        if source.name == "aten.gather":  # Its index may have fewer rows, unless they share a plan.
            require(len(known) == 2 and len(set(known.values())) == 1)
        region, first = _Region(stage, dtype), len(self._builder.expressions)
        operands = {x: r.values.get(x) or dict(r.inputs)[x] for x, r in known.items()}
        for x in (x for x in computed if x not in known):
            like = next(iter(operands.values()), None)
            operands[x] = rows.new_input(self._builder, x.shape or (), like)
            region.inputs.append((x, operands[x]))
        constants = {x: self._uniform[x] for x in tensors if x in self._uniform}
        if not computed:  # As for a learnt query. The region gets its inputs when it is merged.
            operands = {
                x: rows.constant_row(self._builder, x.shape or (), constants[x]) for x in tensors
            }
        require(len({row.count for row in operands.values()}) == 1)
        results = {source: self._results[source]} if source in self._results else {}
        context = Context(self._builder, source, exact)
        region.values[call] = rows.lower(context, call, {**constants, **operands}, results)
        region.expressions = self._builder.expressions[first:]
        self._results |= results
        self._merge(region, list(dict.fromkeys(known.values())))

    def _merge(self, new: _Region, others: list[_Region]) -> None:
        kept, *rest = *sorted(others, key=lambda region: -len(region.values)), new
        for region in rest:
            kept.inputs += region.inputs
            kept.values |= region.values
            kept.expressions += region.expressions
        for region in rest or [kept]:
            self._regions |= dict.fromkeys(region.values, kept)
            self._readers |= {(x, kept.stage): kept for x, _ in region.inputs}

    def finish(self) -> Graph:
        """Returns the graph with a plan in the place of each region that is worth one."""
        regions = [r for r in dict.fromkeys(self._regions.values()) if _is_worth_a_plan(r)]
        while True:
            planned = {call: region for region in regions for call in region.values}
            needed, replacements = self._needed(planned), dict[Node, Node]()
            for region in regions:
                outputs = [call for call in region.values if call in needed]
                try:
                    replacements |= self._calls_for(region, outputs) if outputs else {}
                except PlanTooLargeError:
                    regions.remove(region)
                    break
            else:
                for call, new in replacements.items():  # Later calls refer to the same nodes.
                    call.op, call.args, call.kwargs = new.op, new.args, new.kwargs
                return _in_order(self._graph, [c for c in self._graph.calls if c in needed])

    def _needed(self, planned: dict[Node, _Region]) -> set[Node]:
        """Returns the nodes whose results the interpreter must have."""
        stack = [x for x in leaves(self._graph.outputs) if isinstance(x, Node)]
        stack += [call for call in self._graph.calls if call.name in ASSERTIONS]
        needed: set[Node] = set()
        while stack:
            if (node := stack.pop()) not in needed:
                needed.add(node)
                stack += [x for x, _ in planned[node].inputs] if node in planned else node.sources()
        return needed

    def _calls_for(self, region: _Region, outputs: list[Node]) -> dict[Node, Node]:
        """Returns what gives each output, from a call of the region's plan."""
        given, results = [row for _, row in region.inputs], [region.values[y] for y in outputs]
        inputs, output = (
            np.concatenate([r.ids.ravel() for r in each]) for each in (given, results)
        )
        expressions = sorted(region.expressions, key=lambda expression: expression.ids[0, 0])
        network = Network.of(self._builder, inputs, output, expressions)
        like = replace(outputs[0], dtype=region.dtype)
        parts = [_rows_first(x, row, like) for x, row in region.inputs]
        if len(parts) > 1:
            flat = [
                _reshaped(x, (given[0].count, r.ids.size))
                for x, r in zip(parts, given, strict=True)
            ]
            parts = [_call(like, (given[0].count, len(inputs)), torch.cat, flat, -1)]
        shape = _stacked_shape(results[0]) if len(outputs) == 1 else (given[0].count, len(output))
        assert like.device is not None
        sizes: Any = (parts[0].shape or ())[1:], shape[1:]
        is_served = parts == self._graph.inputs and len(sizes[0]) == 2 and like.device.type == "cpu"
        shared = network.shared_plan(sizes[0][0]) if is_served else None
        op = PlanCall(network.plan(), region.dtype, like.device, sizes[0], sizes[1], shared)
        y = _call(like, shape, op, parts[0])
        calls, first = {}, 0
        for node, row in zip(outputs, results, strict=True):
            part = y
            if len(outputs) > 1:
                part = _call(y, (row.count, row.ids.size), torch.narrow, y, -1, first, row.ids.size)
            calls[node], first = _restored(part, row, node), first + row.ids.size
        return calls


def _is_worth_a_plan(region: _Region) -> bool:
    kinds = [expression.kind for expression in region.expressions]
    has_work = len(kinds) >= _ENOUGH_STEPS or any(kind in _HEAVY for kind in kinds)
    return has_work and bool(region.inputs)


def _call(like: Node, shape: Shape, op: Any, *args: Any) -> Node:
    return replace(like.becomes(op, *args), shape=shape)


def _reshaped(x: Node, shape: Shape) -> Node:
    sizes = [-1 if size is None else size for size in shape]
    return x if x.shape == shape else _call(x, shape, torch.reshape, x, sizes)


def _moved(x: Node, source: int, target: int) -> Node:
    shape = [*(x.shape or ())]
    shape.insert(target, shape.pop(source))
    return _call(x, tuple(shape), torch.movedim, x, source, target)


def _cast(x: Node, dtype: torch.dtype | None) -> Node:
    return x if x.dtype == dtype else replace(x.becomes(Tensor.to, x, dtype), dtype=dtype)


def _stacked_shape(row: Row) -> Shape:
    """Returns the shape of all the rows, one after another."""
    sizes = row.ids.shape
    return row.count, *(sizes[1:] if sizes[:1] == (1,) else sizes)


def _rows_first(x: Node, row: Row, like: Node) -> Node:
    x = _moved(x, row.axis, 0) if row.axis else x
    return _cast(_reshaped(x, _stacked_shape(row)) if row.axis is None else x, like.dtype)


def _restored(y: Node, row: Row, node: Node) -> Node:
    """Turns [rows, ...] into the node's own shape and type."""
    if (before := row.values_before) > 1:
        y = _moved(_reshaped(y, (row.count, before, row.ids.size // before)), 0, 1)
    return _cast(_reshaped(y, node.shape or ()), node.dtype)


def _in_order(graph: Graph, wanted: list[Node]) -> Graph:
    """Returns the graph of these calls and their sources, each after its own."""
    done, stack = dict.fromkeys(graph.inputs), wanted[::-1]
    while stack:
        if waiting := [source for source in stack[-1].sources() if source not in done]:
            stack += waiting[::-1]
        else:
            done.setdefault(stack.pop())
    return replace(graph, calls=list(done)[len(graph.inputs) :])


def _feeds_discontinuity(graph: Graph) -> set[Node]:
    """Returns the arithmetic whose last bit can decide a comparison, a floor or an index.

    A plan may divide by multiplying, and fold constants, so that its 41 / 41 falls short of 1. No
    module can count on the last bit of a matrix product, so the search ends there.
    """
    exact: set[Node] = set()
    for call in reversed(graph.calls):
        if call in exact or _is_discontinuous(call):
            exact.update(source for source in call.sources() if not _is_product(source))
    return exact


def _is_product(call: Node) -> bool:
    source = call.args[0] if call.op is operator.getitem else call
    return isinstance(source, Node) and source.name in _PRODUCTS


def _returned_views(graph: Graph) -> set[Node]:
    """Returns the calls that make an output a view of an input.

    They must stay views, since torch.compile applies such an output's strides to the input.
    """
    views: set[Node] = set()
    for node in leaves(graph.outputs):
        chain = []
        while isinstance(node, Node) and getattr(node.op, "is_view", False):
            chain.append(node)
            node = node.args[0]
        views.update(chain if isinstance(node, Node) and node.op is None else [])
    return views


def _relies_on_strides(graph: Graph) -> bool:
    """Returns whether a call depends on its argument's strides, which compiling changes."""
    names = (str(call.op) for call in graph.calls)
    reinterpreting = "aten.view.dtype", "aten.view_as_complex"
    return any("as_strided" in name or name.startswith(reinterpreting) for name in names)


def _is_discontinuous(call: Node) -> bool:
    if call.dtype is not None and not (call.dtype.is_floating_point or call.dtype.is_complex):
        return True
    return call.name in _DISCONTINUOUS or call.kwargs.get("rounding_mode") is not None
