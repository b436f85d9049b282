"""Gathers each run of row-wise calls into one row program.

Finds the calls that must stay as they were written.
"""

from collections import defaultdict
from dataclasses import replace
from math import prod
from typing import Any, cast

import torch

from sensorserve.compiler.graph import Graph, Node, Shape, leaves
from sensorserve.compiler.passes.convolutions import as_linear_layers
from sensorserve.compiler.passes.fusion_rules import RULES, NotRowWiseError, Rows, require, shape_of
from sensorserve.compiler.passes.library_calls import to_library
from sensorserve.compiler.passes.simplify import simplify
from sensorserve.compiler.runtime.program_call import ProgramCall
from sensorserve.ops.arguments import FLOATING
from sensorserve.ops.program.assemble import assemble, fits
from sensorserve.ops.program.expressions import concatenate

_END = Node()  # Reads the graph's outputs.

_STEPPED = "floor ceil round trunc frac sign remainder fmod floor_divide threshold hardshrink"
_STEPS = frozenset(f"aten.{name}" for name in _STEPPED.split())
_PRODUCTS = frozenset(["aten.linear", "aten.conv1d", "aten.convolution"])


def lower(graph: Graph) -> Graph:
    """Returns a graph that computes the same, with ProgramCalls among its calls."""
    if relies_on_strides(graph):
        return graph.pruned()
    graph = as_linear_layers(simplify(graph))
    exact = before_a_step(graph)
    readers: dict[Node, set[Node]] = defaultdict(set)
    for call in graph.calls:
        for source in call.sources():
            readers[source].add(call)
    for output in leaves(graph.outputs):
        readers[output].add(_END)
    calls: list[Node] = []
    run = _Run(readers)
    for call in graph.calls:
        if call not in exact and run.take(call):
            continue
        fresh = _Run(readers)
        waits = not run.calls.keys().isdisjoint(call.sources())
        if (call not in exact and fresh.take(call)) or waits:
            calls += run.close()
            run = fresh
        if call not in run.calls:
            calls.append(call)
    return replace(graph, calls=calls + run.close()).rewritten(to_library)


class _Run:
    """The calls that will become one program. Its tensors all have the same number of rows."""

    def __init__(self, readers: dict[Node, set[Node]]) -> None:
        self.calls: dict[Node, None] = {}
        self._readers, self._rows = readers, Rows({}, [])

    def take(self, call: Node) -> bool:
        """Adds the call if it is row-wise, and the program stays within the kernels' limits."""
        rows, calls = self._rows.copy(), self.calls | {call: None}
        try:
            require(call.name in RULES and call.dtype in FLOATING)
            value = RULES[call.name](rows, call, *call.arguments())
            tensors = [each for each in call.sources() if each in rows.values]
            require(not self.calls or any(each in self._rows.values for each in tensors))
            for tensor in (call, *tensors):
                require((tensor.dtype, tensor.device) == (call.dtype, call.device))
                require(shape_of(tensor).count(None) <= 1 and 0 not in shape_of(tensor))
        except NotRowWiseError:
            return False
        rows.values[call] = value
        outputs = concatenate([rows.values[each] for each in self._outputs(calls)])
        if not fits([rows.values[each] for each in rows.inputs], outputs):
            return False
        self._rows, self.calls = rows, calls
        return True

    def close(self) -> list[Node]:
        """Returns the calls that do this run's work. Its outputs stay the same nodes."""
        if not any(call.name == "aten.linear" for call in self.calls):
            return list(self.calls)  # Passing over memory once is all that fusing would save.
        values, outputs = self._rows.values, self._outputs(self.calls)
        inputs = [values[each] for each in self._rows.inputs]
        program = assemble(inputs, concatenate([values[each] for each in outputs]))
        like, calls = cast(Any, outputs[0]), list[Node]()
        assert program is not None

        def emit(shape: Shape, op: Any, *args: Any) -> Node:
            calls.append(replace(like.becomes(op, *args), shape=shape))
            return calls[-1]

        def reshaped(x: Node, shape: Shape) -> Node:
            sizes = [-1 if size is None else size for size in shape]
            return x if x.shape == shape else emit(shape, torch.reshape, x, sizes)

        leading = _leading(self._rows.inputs[0], inputs[0].width)
        parts = [reshaped(each, (*leading, values[each].width)) for each in self._rows.inputs]
        x = parts[0] if len(parts) == 1 else emit((*leading, program.inputs), torch.cat, parts, -1)
        y = emit((*leading, program.outputs), ProgramCall(program, like.dtype, like.device), x)
        first = 0
        for output in outputs:
            part, width = y, values[output].width
            if len(outputs) > 1:
                part = emit((*leading, width), torch.narrow, y, -1, first, width)
            reshaped(part, shape_of(output))
            last = calls.pop()  # The output's own node takes its place, for its readers' sake.
            output.op, output.args, output.kwargs = last.op, last.args, {}
            calls.append(output)
            first += width
        return calls

    def _outputs(self, calls: dict[Node, None]) -> list[Node]:
        return [call for call in calls if not self._readers[call] <= calls.keys()]


def _leading(x: Node, width: int) -> Shape:
    """Returns the sizes of x that count its rows."""
    shape = shape_of(x)
    for first in (*reversed(range(len(shape))), len(shape)):
        if None not in shape[first:] and prod(cast(Any, shape[first:])) == width:
            return shape[:first]
    raise AssertionError(f"{shape} has no rows of {width}")


def before_a_step(graph: Graph) -> set[Node]:
    """Returns the arithmetic whose last bit can decide a comparison, a floor or an index.

    A program divides by multiplying and folds constants, so its 41 / 41 may fall short of 1. No
    module can count on the last bit of a matrix product, so the search ends there.
    """
    exact: set[Node] = set()
    for call in reversed(graph.calls):
        if call in exact or _is_stepped(call):
            exact.update(each for each in call.sources() if each.name not in _PRODUCTS)
    return exact


def relies_on_strides(graph: Graph) -> bool:
    """Returns whether a call reads its argument's memory as it lies, which compiling changes."""
    names = (str(call.op) for call in graph.calls)
    return any(
        "as_strided" in n or n.startswith(("aten.view.dtype", "aten.view_as_complex"))
        for n in names
    )


def _is_stepped(call: Node) -> bool:
    if call.dtype is not None and not (call.dtype.is_floating_point or call.dtype.is_complex):
        return True
    return call.name in _STEPS or call.kwargs.get("rounding_mode") is not None
