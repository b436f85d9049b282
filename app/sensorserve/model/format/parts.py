"""Sizes the parts in which a graph is checked, so that the checks' memory is bounded."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from sensorserve.common.load_turns import pause
from sensorserve.compiler.graph import Graph, Node, leaves

PART_VALUES = 2**23  # Held at once by a part: 64 MiB in float64.
MAX_ROW_VALUES = 2**27  # Held at once for one row: 1 GiB in float64.
_ATTENTION = "aten.scaled_dot_product_attention"


def values_held(graph: Graph, two_rows: Mapping[Node, Any]) -> int:
    """Returns the most values that the graph holds at once for each row, given its results for two.

    Its nodes' shapes cannot tell, since an open size may be a multiple of the rows.
    """
    last_reader = {source: call for call in graph.calls for source in call.sources()}
    sizes = {node: row_values(node, y) for node, y in two_rows.items()}
    most = held = sum(sizes[x] for x in graph.inputs)
    for call in graph.calls:
        held += sizes[call]
        most = max(most, held + _scores(call, two_rows))
        held -= sum(sizes[x] for x in set(call.sources()) if last_reader[x] is call)
    return max(1, most)


def split(x: Tensor, rows: int) -> Iterator[Tensor]:
    """Yields the rows in even parts of at most this many. Other loads may run between them."""
    for part in x.tensor_split(-(-len(x) // rows) or 1):
        pause()
        yield part


def in_parts(run: Callable[[Tensor], Tensor], x: Tensor, rows: int) -> Tensor:
    """Returns run(x), for a function that keeps the rows apart."""
    return torch.cat([run(part) for part in split(x, rows)])


def row_values(node: Node, for_two_rows: Any) -> int:
    """Returns how many values a node's result has for each row, or 0 if it has no rows."""
    if node.shape is not None and None not in node.shape:
        return 0
    return sum(y.numel() for y in leaves(for_two_rows) if isinstance(y, Tensor)) // 2


def _scores(call: Node, two_rows: Mapping[Node, Any]) -> int:
    """Returns the values in attention's scores and their softmax, if PyTorch stores them whole."""
    if call.name != _ATTENTION:
        return 0
    query, key, value = (two_rows.get(x, x).shape for x in call.arguments()[:3])
    if len(query) == 4 and query[-1] == value[-1] and query[:2] == key[:2]:
        return 0  # It works through them in blocks.
    return int(2 * row_values(call, two_rows[call]) // max(1, value[-1]) * key[-2])
