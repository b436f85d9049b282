"""Rewrites a convolution over time as a linear layer on each step's neighbourhood.

That layer has its channels last, and a convolution has them in the middle. So the result is
transposed, and that transpose is then moved past the calls that follow, until it meets its inverse.
The activation and batch norm on the way join the layer's row program.
"""

from dataclasses import replace
from typing import Any, TypeGuard

import torch
from torch import Tensor

from sensorserve.compiler.graph import Graph, Node
from sensorserve.ops.program.steps import MAX_SLOTS

aten = torch.ops.aten

_NAMES = "add sub mul div relu elu silu sigmoid tanh gelu leaky_relu hardtanh clamp clone"
_ELEMENTWISE = frozenset(f"aten.{name}" for name in _NAMES.split())


def as_linear_layers(graph: Graph) -> Graph:
    """Returns the graph with each eligible 1-d convolution as a linear layer."""
    if not any(call.name in ("aten.conv1d", "aten.convolution") for call in graph.calls):
        return graph
    return graph.rewritten(lambda call: _convolution(call) or _sink_transpose(call) or call)


def _convolution(call: Node) -> Any:
    if call.name not in ("aten.conv1d", "aten.convolution") or len(call.shape or ()) != 3:
        return None
    x, weight, bias, stride, padding, dilation, *rest = call.arguments()
    if not isinstance(x, Node) or not isinstance(weight, Tensor) or isinstance(bias, Node):
        return None
    outputs, channels, taps = weight.shape
    transposed, groups = len(rest) > 1 and rest[0], rest[-1]
    if transposed or groups != 1 or channels * taps + outputs > MAX_SLOTS // 2:
        return None
    stride, dilation = (value if type(value) is int else value[0] for value in (stride, dilation))
    reach = dilation * (taps - 1)
    if isinstance(padding, str):
        before, after = (reach // 2, reach - reach // 2) if padding == "same" else (0, 0)
    else:
        before = after = padding if type(padding) is int else padding[0]
    rows, _, steps = call.shape or ()
    if steps is None:
        return None
    x = _swapped(x)
    if before or after:  # Only calls that a program may take need a shape.
        x = Node(aten.constant_pad_nd.default, (x, [0, 0, before, after]))
    ends = [(first, first + (steps - 1) * stride + 1) for first in range(0, reach + 1, dilation)]
    parts = [Node(aten.slice.Tensor, (x, 1, first, end, stride)) for first, end in ends]
    x = replace(call.becomes(aten.cat.default, parts, 2), shape=(rows, steps, taps * channels))
    y = call.becomes(aten.linear.default, x, weight.mT.flatten(1), bias)
    return _swapped(replace(y, shape=(rows, steps, outputs)))


def _sink_transpose(call: Node) -> Any:
    """Moves a transpose from the call's argument to its result, or returns None."""
    if call.shape is None or not call.args or not any(map(_is_swap, call.args)):
        return None
    x = call.args[0]
    if _is_swap(call):
        return _swapped(x)
    ranks = {len(node.shape or ()) for node in (call, *call.sources())}
    if call.name in _ELEMENTWISE and ranks == {3}:
        rows, channels, steps = call.shape
        return _swapped(replace(call.mapped(_swapped), shape=(rows, steps, channels)))
    if call.name in ("aten.mean", "aten.sum", "aten.select") and len(call.args) > 1:
        dims = call.args[1] if len(call.shape) == 2 else None
        if dims in (2, -1, [2], [-1]):
            time_dim = [1] if type(dims) is list else 1
            return call.becomes(call.op, _swapped(x), time_dim, *call.args[2:], **call.kwargs)
    return None


def _is_swap(value: Any) -> TypeGuard[Node]:
    """Returns whether it swaps the last two of three dimensions."""
    if not isinstance(value, Node) or len(value.shape or ()) != 3:
        return False
    if value.name == "aten.permute":
        return [dim % 3 for dim in value.arguments()[1]] == [0, 2, 1]
    return value.name == "aten.transpose" and {dim % 3 for dim in value.arguments()[1:]} == {1, 2}


def _swapped(value: Any) -> Any:
    if _is_swap(value):
        return value.args[0]
    if isinstance(value, Tensor) and value.dim():
        return value.reshape(*[1] * (3 - value.dim()), *value.shape).mT
    if isinstance(value, Node) and value.shape:
        rows, first, second = value.shape
        return replace(value.becomes(aten.transpose.int, value, 1, 2), shape=(rows, second, first))
    return value
