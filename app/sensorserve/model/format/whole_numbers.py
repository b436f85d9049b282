"""Finds the float columns that a graph treats as whole numbers, from its views and casts."""

import math
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from sensorserve.compiler.graph import Graph, Node, leaves, map_leaves
from sensorserve.compiler.runtime.compiled import Interpreter
from sensorserve.model.card import MAX_WHOLE_FLOAT32, Column, ModelCard
from sensorserve.model.format.network import Network

_VIEWS = """
    alias cat clone concat concatenate contiguous expand flatten flip index index_select movedim
    narrow permute reshape select slice squeeze stack t transpose unflatten unsqueeze
"""
_MOVING = frozenset(f"aten.{name}" for name in _VIEWS.split())
_KEEPING = frozenset(f"aten.{name}" for name in ("_to_copy", "ceil", "floor", "round", "trunc"))
_WHOLE = -1.0  # The tag of a whole number. An input's is its position, from 1, and others have 0.


def with_whole_numbers(card: ModelCard, network: Network) -> ModelCard:
    """Returns the card with what the graph shows of the columns that are called numbers.

    An output that is cast from whole numbers, as after `argmax`, is a whole number. An input that
    is cast to them can hold only those that float32 does not round.
    """
    if all(_is_float(call) for call in network.reference.calls if call.dtype):
        return card
    casts = [call for call in network.reference.calls if call.name == "aten._to_copy"]
    tags = _tags(network.reference, network.inputs[[0, -1]])
    sources = (tags.get(c.args[0]) for c in casts if not _is_float(c) and c.dtype != torch.bool)
    cast = {tag for source in sources if source is not None for tag in source.unique().tolist()}
    whole = tags.get(network.reference.outputs[0], torch.zeros(1, len(card.outputs)))[0] == _WHOLE
    inputs, outputs = list(card.inputs), list(card.outputs)
    for i, column in enumerate(inputs):
        if i + 1 in cast and _is_plain(column):
            inputs[i] = replace(column, holds=(-MAX_WHOLE_FLOAT32, MAX_WHOLE_FLOAT32))
    for i, column in enumerate(outputs):
        if whole[i] and _is_plain(column):
            outputs[i] = replace(column, type="integer")
    return replace(card, inputs=inputs, outputs=outputs)


def _is_plain(column: Column) -> bool:
    return (column.type, column.mean, column.scale) == ("number", 0, 1)


def _is_float(value: Any) -> bool:
    return getattr(value, "dtype", None) is not None and value.dtype.is_floating_point


def _tags(graph: Graph, x: Tensor) -> dict[Node, Tensor]:
    """Returns, for each float tensor that only moves values about, where each one comes from."""
    values: dict[Node, Any] = {graph.inputs[0]: x}

    def noting(call: Node) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            y = call.op(*args, **kwargs)
            values[call] = map_leaves(lambda leaf: leaf.to("meta") if _is_float(leaf) else leaf, y)
            return y

        return run

    Interpreter(graph, noting)(x)  # Of floats, only the shapes are kept.
    tags = {graph.inputs[0]: torch.arange(1.0, x.shape[-1] + 1).expand(x.shape).contiguous()}

    def value_of(leaf: Any) -> Any:
        return values[leaf] if isinstance(leaf, Node) else leaf

    def tag_of(leaf: Any) -> Tensor:
        if isinstance(leaf, Node) and leaf in tags:
            return tags[leaf]
        return torch.full(value_of(leaf).shape, 0.0 if _is_float(leaf) else _WHOLE)

    for call in filter(_is_float, graph.calls):
        if all(_is_float(y) and y not in tags for y in leaves(call.args[:1])):
            continue  # All of its tags would be 0.
        if call.name in _KEEPING or _is_guard(call):
            tags[call] = tag_of(call.args[0])
        elif call.name in _MOVING:
            args, kwargs = map_leaves(value_of, (call.args[1:], call.kwargs))
            tags[call] = call.op(map_leaves(tag_of, call.args[0]), *args, **kwargs)
    return tags


def _is_guard(call: Node) -> bool:
    """Returns whether the call only replaces values by 0 or NaN, or bounds ones that are huge."""
    if call.name == "aten.masked_fill":
        return isinstance(fill := call.args[2], int | float) and (not fill or math.isnan(fill))
    if call.name == "aten.clamp":
        bounds = call.arguments()[1:]
        return all(type(bound) is float and abs(bound) > MAX_WHOLE_FLOAT32 for bound in bounds)
    return call.name == "aten.nan_to_num" and len(call.args) == 1
