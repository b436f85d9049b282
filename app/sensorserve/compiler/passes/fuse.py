"""Fuses each run of row-wise calls into one row program, unless that could change a result."""

from collections import defaultdict
from dataclasses import replace
from math import prod
from typing import Any, cast

import torch

from sensorserve.compiler.graph import Graph, Node, Shape, leaves
from sensorserve.compiler.passes import fusion_rules
from sensorserve.compiler.passes.convolutions import as_linear_layers
from sensorserve.compiler.passes.fusion_rules import RULES, RowValues, require, shape_of
from sensorserve.compiler.passes.library_calls import to_library
from sensorserve.compiler.passes.simplify import simplify
from sensorserve.compiler.program_call import ProgramCall
from sensorserve.ops.arguments import FLOATING
from sensorserve.ops.program.assemble import assemble, fits
from sensorserve.ops.program.expressions import concatenate

_GRAPH_OUTPUT = Node()  # Counts as a reader of the graph's outputs.

_NAMES = "floor ceil round trunc frac sign remainder fmod floor_divide threshold hardshrink"
_DISCONTINUOUS = frozenset(f"aten.{name}" for name in _NAMES.split())
_PRODUCTS = frozenset(["aten.linear", "aten.conv1d", "aten.convolution"])


def lower(graph: Graph) -> Graph:
    """Returns a graph that computes the same, with ProgramCalls among its calls."""
    if _relies_on_strides(graph):
        return graph.pruned()
    graph = as_linear_layers(simplify(graph))
    unfusable = _feeds_discontinuity(graph)
    readers: dict[Node, set[Node]] = defaultdict(set)
    for call in graph.calls:
        for source in call.sources():
            readers[source].add(call)
    for output in leaves(graph.outputs):
        readers[output].add(_GRAPH_OUTPUT)
    calls: list[Node] = []
    group = _FusionGroup(readers)
    for call in graph.calls:
        if call not in unfusable and group.try_add(call):
            continue
        next_group = _FusionGroup(readers)
        needs_group = not group.calls.keys().isdisjoint(call.sources())
        if (call not in unfusable and next_group.try_add(call)) or needs_group:
            calls += group.finish()
            group = next_group
        if call not in group.calls:
            calls.append(call)
    return replace(graph, calls=calls + group.finish()).rewritten(to_library)


class _FusionGroup:
    """Collects the calls for one program. Their tensors all have the same number of rows."""

    def __init__(self, readers: dict[Node, set[Node]]) -> None:
        self.calls: dict[Node, None] = {}
        self._readers, self._rows = readers, RowValues({}, [])

    def try_add(self, call: Node) -> bool:
        """Adds the call if it is row-wise, and the program stays within the kernels' limits."""
        rows, calls = self._rows.copy(), self.calls | {call: None}
        try:
            require(call.name in RULES and call.dtype in FLOATING)
            value = RULES[call.name](rows, call, *call.arguments())
            tensors = [node for node in call.sources() if node in rows.values]
            require(not self.calls or any(node in self._rows.values for node in tensors))
            for tensor in (call, *tensors):
                require((tensor.dtype, tensor.device) == (call.dtype, call.device))
                require(shape_of(tensor).count(None) <= 1 and 0 not in shape_of(tensor))
        except fusion_rules.NotRowWiseError:
            return False
        rows.values[call] = value
        outputs = concatenate([rows.values[node] for node in self._outputs(calls)])
        if not fits([rows.values[node] for node in rows.inputs], outputs):
            return False
        self._rows, self.calls = rows, calls
        return True

    def finish(self) -> list[Node]:
        """Returns the calls that replace the group. Its outputs stay the same nodes."""
        if not any(call.name == "aten.linear" for call in self.calls):
            return list(self.calls)  # Without a linear layer, fusing gains little.
        values, outputs = self._rows.values, self._outputs(self.calls)
        inputs = [values[node] for node in self._rows.inputs]
        program = assemble(inputs, concatenate([values[node] for node in outputs]))
        like, calls = cast(Any, outputs[0]), list[Node]()
        assert program is not None

        def emit(shape: Shape, op: Any, *args: Any) -> Node:
            calls.append(replace(like.becomes(op, *args), shape=shape))
            return calls[-1]

        def reshaped(x: Node, shape: Shape) -> Node:
            sizes = [-1 if size is None else size for size in shape]
            return x if x.shape == shape else emit(shape, torch.reshape, x, sizes)

        leading = _batch_shape(self._rows.inputs[0], inputs[0].width)
        parts = [reshaped(node, (*leading, values[node].width)) for node in self._rows.inputs]
        x = parts[0] if len(parts) == 1 else emit((*leading, program.inputs), torch.cat, parts, -1)
        y = emit((*leading, program.outputs), ProgramCall(program, like.dtype, like.device), x)
        first = 0
        for output in outputs:
            part, width = y, values[output].width
            if len(outputs) > 1:
                part = emit((*leading, width), torch.narrow, y, -1, first, width)
            reshaped(part, shape_of(output))
            last = calls.pop()  # Later calls refer to the output's node, so it is reused.
            output.op, output.args, output.kwargs = last.op, last.args, {}
            calls.append(output)
            first += width
        return calls

    def _outputs(self, calls: dict[Node, None]) -> list[Node]:
        return [call for call in calls if not self._readers[call] <= calls.keys()]


def _batch_shape(x: Node, width: int) -> Shape:
    """Returns the leading sizes of x, which are not part of a row of this width."""
    shape = shape_of(x)
    for first in (*reversed(range(len(shape))), len(shape)):
        if None not in shape[first:] and prod(cast(Any, shape[first:])) == width:
            return shape[:first]
    raise AssertionError(f"{shape} has no rows of {width}")


def _feeds_discontinuity(graph: Graph) -> set[Node]:
    """Returns the arithmetic whose last bit can decide a comparison, a floor or an index.

    A program divides by multiplying and folds constants, so its 41 / 41 may fall short of 1. No
    module can count on the last bit of a matrix product, so the search ends there.
    """
    exact: set[Node] = set()
    for call in reversed(graph.calls):
        if call in exact or _is_discontinuous(call):
            exact.update(source for source in call.sources() if source.name not in _PRODUCTS)
    return exact


def _relies_on_strides(graph: Graph) -> bool:
    """Returns whether a call depends on its argument's strides, which compiling changes."""
    names = (str(call.op) for call in graph.calls)
    reinterpreting = "aten.view.dtype", "aten.view_as_complex"
    return any("as_strided" in name or name.startswith(reinterpreting) for name in names)


def _is_discontinuous(call: Node) -> bool:
    if call.dtype is not None and not (call.dtype.is_floating_point or call.dtype.is_complex):
        return True
    return call.name in _DISCONTINUOUS or call.kwargs.get("rounding_mode") is not None
