"""Turns the fx graph from any of PyTorch's tracers into a Graph, and folds its constants."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from sensorserve.compiler.graph import Graph, Node
from sensorserve.compiler.origin import origin_of_call
from sensorserve.compiler.recurrent_shapes import restored
from sensorserve.ops.plugins import plugin_of
from sensorserve.torch_internals import OpOverload

_FOLDED = operator.getitem, torch.zeros_like  # What Dynamo records for a very wide layer's blocks.


@torch.no_grad()
def from_fx(traced: fx.GraphModule, constants: Mapping[fx.Node, Any]) -> Graph:
    """Returns a graph whose inputs are the placeholders that are not among `constants`.

    Later passes drop unused calls, so the traced graph must not rely on in-place ones.
    """
    values, inputs, calls, outputs = dict(constants), list[Node](), list[Node](), []
    for fx_node in traced.graph.nodes:
        args: Any = fx.map_arg(fx_node.args, values.__getitem__)
        kwargs: Any = fx.map_arg(fx_node.kwargs, values.__getitem__)
        if fx_node.op == "output":
            outputs = list(args[0])
        elif fx_node.op == "get_attr":
            values[fx_node] = operator.attrgetter(fx_node.target)(traced)
        elif fx_node not in values:
            op = getattr(Tensor, fx_node.target) if fx_node.op == "call_method" else fx_node.target
            node = restored(Node(None if fx_node.op == "placeholder" else op, args, dict(kwargs)))
            if _is_constant(node):
                values[fx_node] = node.op(*node.args, **kwargs)
                continue
            node.origin = origin_of_call(fx_node.meta)
            _copy_metadata(node, fx_node.meta.get("val", fx_node.meta.get("example_value")))
            (calls if node.op else inputs).append(values.setdefault(fx_node, node))
    return Graph(inputs, calls, outputs)


def _is_constant(call: Node) -> bool:
    if isinstance(call.op, OpOverload):
        pure = torch.Tag.nondeterministic_seeded not in call.op.tags
    else:
        pure = call.op in _FOLDED
    # A plug-in's op stays a call, so that it is checked.
    return pure and not call.sources() and not plugin_of(call.op)


def _copy_metadata(node: Node, example: object) -> None:
    if isinstance(example, Tensor) and example.layout == torch.strided:
        node.shape = tuple(size if type(size) is int else None for size in example.shape)
        node.dtype, node.device = example.dtype, example.device
