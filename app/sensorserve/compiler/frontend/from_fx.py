"""Turns the fx graph from any of PyTorch's tracers into a Graph, and folds its constants."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from sensorserve.compiler.graph import Graph, Node, leaves

_FOLDED = operator.getitem, torch.zeros_like  # What Dynamo records for a very wide layer's blocks.


@torch.no_grad()
def from_fx(traced: fx.GraphModule, constants: Mapping[fx.Node, Any]) -> Graph:
    """Returns a graph whose inputs are the placeholders that are not among `constants`.

    The traced graph must change none of its values in place, unless all its calls are needed.
    """
    values, inputs, calls, outputs = dict(constants), list[Node](), list[Node](), []
    for each in traced.graph.nodes:
        args: Any = fx.map_arg(each.args, values.__getitem__)
        kwargs: Any = fx.map_arg(each.kwargs, values.__getitem__)
        if each.op == "output":
            outputs = list(args[0])
        elif each.op == "get_attr":
            values[each] = operator.attrgetter(each.target)(traced)
        elif each not in values:
            op = getattr(Tensor, each.target) if each.op == "call_method" else each.target
            node = Node(None if each.op == "placeholder" else op, args, dict(kwargs))
            if _is_constant(node):
                values[each] = op(*args, **kwargs)
                continue
            _describe(node, each.meta.get("val", each.meta.get("example_value")))
            (calls if node.op else inputs).append(values.setdefault(each, node))
    return Graph(inputs, calls, outputs)


def _is_constant(call: Node) -> bool:
    if isinstance(call.op, OpOverload):
        pure = torch.Tag.nondeterministic_seeded not in call.op.tags
    else:
        pure = call.op in _FOLDED
    return pure and not any(isinstance(each, Node) for each in leaves((call.args, call.kwargs)))


def _describe(node: Node, example: object) -> None:
    if isinstance(example, Tensor) and example.layout == torch.strided:
        node.shape = tuple(size if type(size) is int else None for size in example.shape)
        node.dtype, node.device = example.dtype, example.device
