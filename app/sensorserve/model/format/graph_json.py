"""Stores a graph as JSON, with its constants apart. docs/models.md describes the fields."""

import math
from collections.abc import Mapping
from itertools import takewhile
from typing import Annotated, Any

import msgspec
import torch
from msgspec import Meta, Struct
from torch import Tensor

from sensorserve.compiler.graph import Graph, Node, find_op
from sensorserve.model.format.allowed_ops import ATEN, PYTHON, is_allowed
from sensorserve.ops.plugins import REGISTERED, Plugin, plugin_of
from sensorserve.ops.trees.op import TREE_ENSEMBLE
from sensorserve.torch_internals import OpOverload, schema_of

_MAX_CALLS = 10_000
_MAX_BYTES = 4 * 2**20
_NAMED_TYPES = torch.dtype, torch.memory_format, torch.layout
_TORCH_NAMES = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if isinstance(value, _NAMED_TYPES)
}


class NeededOp(Struct, frozen=True):
    """Names a plug-in op that the graph calls. `package` only says where to look for it first."""

    name: Annotated[str, Meta(max_length=64)]
    package: Annotated[str, Meta(max_length=200)]


class _Call(Struct, forbid_unknown_fields=True):
    op: Annotated[str, Meta(max_length=200)]
    args: dict[str, Any]


class StoredGraph(Struct, forbid_unknown_fields=True):
    """Lists the calls. Value 0 is the input, value n the result of call n; the last is output."""

    calls: Annotated[list[_Call], Meta(min_length=1, max_length=_MAX_CALLS)]
    plugins: Annotated[list[NeededOp], Meta(max_length=64)] = []


def parse_graph(text: str) -> StoredGraph:
    """Parses and validates a graph's JSON, without looking up its ops."""
    if len(text) > _MAX_BYTES:
        raise ValueError(f"its graph is over {_MAX_BYTES:,} bytes")
    return msgspec.json.decode(text, type=StoredGraph)


def encode_graph(graph: Graph) -> tuple[str, dict[str, Tensor]]:
    """Returns the JSON and the constants. The graph's one output must be its last call."""
    numbers = {node: i for i, node in enumerate((*graph.inputs, *graph.calls))}
    tensors: dict[str, Tensor] = {}
    names: dict[int, str] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [encode(item) for item in value]
        if isinstance(value, Node):
            return {"value": numbers[value]}
        if isinstance(value, Tensor):
            name = names.setdefault(id(value), f"constant.{len(names)}")
            tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
            return {"tensor": name}
        if isinstance(value, _NAMED_TYPES):
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"device": True}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or type(value) in (bool, int, float, str):
            return value
        raise ValueError(f"a model file cannot hold an argument of type {type(value).__name__}")

    calls, plugins = [], dict[NeededOp, None]()
    for call in graph.calls:
        if plugin := plugin_of(call.op):
            plugins[NeededOp(plugin.info.name, plugin.package)] = None
        arguments = dict(zip(_argument_names(call.op), call.args, strict=False)) | call.kwargs
        name = str(call.op) if isinstance(call.op, OpOverload) else call.name
        calls.append(_Call(name, {key: encode(value) for key, value in arguments.items()}))
    return msgspec.json.encode(StoredGraph(calls, list(plugins))).decode(), tensors


def decode_graph(stored: StoredGraph, tensors: Mapping[str, Tensor]) -> Graph:
    """Returns the graph, without shapes. The ops that it needs must have been registered."""
    for needed in stored.plugins:
        if needed.name not in REGISTERED:
            raise ValueError(f"it needs the op {needed.name!r} of the plug-in {needed.package!r}")
    plugins, nodes = [REGISTERED[needed.name] for needed in stored.plugins], [Node()]

    def decode(value: Any) -> Any:
        return [*map(decode_item, value)] if isinstance(value, list) else decode_item(value)

    def decode_item(value: Any) -> Any:
        match value:
            case {"value": int(number)} if 0 <= number < len(nodes):
                return nodes[number]
            case {"tensor": str(name)} if name in tensors:
                return tensors[name]
            case {"torch": str(name)} if name in _TORCH_NAMES:
                return _TORCH_NAMES[name]
            case {"device": True}:
                return torch.device("cpu")
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case None | bool() | int() | float() | str():
                return value
        raise ValueError(f"call {len(nodes)} of its graph has an argument that is not valid")

    for call in stored.calls:
        op, kwargs = _resolve_op(call.op, plugins), {k: decode(v) for k, v in call.args.items()}
        positional = takewhile(kwargs.__contains__, _argument_names(op))
        args = tuple(kwargs.pop(name) for name in positional)
        nodes.append(Node(op, args, kwargs))
    return Graph(nodes[:1], nodes[1:], nodes[-1:])


def _argument_names(op: Any) -> list[str]:
    """Names the arguments that may be given by position."""
    if not isinstance(op, OpOverload):
        return ["a", "b"]
    return [argument.name for argument in schema_of(op).arguments if not argument.kwarg_only]


def _resolve_op(name: str, plugins: list[Plugin]) -> Any:
    if name in PYTHON:
        return PYTHON[name]
    if name == str(TREE_ENSEMBLE):
        return TREE_ENSEMBLE
    for op in (op for plugin in plugins for op in plugin.torch_ops):
        if str(op) == name:
            return op
    parts = name.split(".")
    if len(parts) == 3 and parts[0] == "aten" and parts[1] in ATEN:
        if parts[2] not in getattr(torch.ops.aten, parts[1]).overloads():
            raise ValueError(f"it calls {name!r}, which torch {torch.__version__} lacks")
        if is_allowed(op := find_op(name)):
            return op
    raise ValueError(f"it calls {name!r}, which is not among the ops that a model file may call")
