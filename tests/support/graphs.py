"""Traces many small functions in one export, which takes a second however little it traces."""

from unittest.mock import patch

import torch

from sensorserve.compiler.graph import Graph
from sensorserve.convert import module_graph
from tests.support.modules import Function


def unguarded_graphs(functions, example, layers):
    """Returns the graph of each function(x, layers), which must give [rows, outputs].

    Each has the assertions that its function made, and has not been checked or guarded.
    """

    def side_by_side(x, layers):
        return torch.cat([function(x, layers).neg().neg() for function in functions.values()], 1)

    with (
        patch.object(module_graph, "with_rows_apart", lambda graph: graph),
        patch.object(module_graph, "check_faithful"),
    ):
        whole = module_graph.graph_of(Function(side_by_side, layers), example)
    graphs, start = {}, 0
    for name, last in zip(functions, whole.outputs[0].args[0], strict=True):
        end, output = whole.calls.index(last), last.args[0].args[0]
        earlier = [call for call in whole.calls[:start] if "assert" not in call.name]
        graphs[name] = Graph(whole.inputs, earlier + whole.calls[start:end], [output]).pruned()
        start = end
    return graphs
