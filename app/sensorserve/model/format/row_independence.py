"""Checks that no row's answer depends on the other rows, or on its place among them."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sensorserve.compiler.graph import Graph, Node
from sensorserve.model.format.allowed_ops import FACTORIES
from sensorserve.model.format.network import Network
from sensorserve.torch_internals import OpOverload, schema_of

# These may name the batch dimension, since they only move it.
_KEEP_ROWS = {"transpose", "permute", "unsqueeze", "squeeze", "unflatten", "stack"}
# An op whose name contains the key mixes values along this many of the last dimensions.
_OVER_LAST_DIMS = {"conv": 2, "pool": 1, "upsample": 1, "tri": 2, "scaled_dot_product": 2}
_WHOLE_SLICE = 0, 2**63 - 1, 1
_ROWS = 5
_TOLERANCE = 1e-5
_WHY = "Requests are batched together, so one caller's rows would change another's answer"


def check_rows_are_independent(network: Network) -> None:
    """Raises ValueError if one row can affect another's answer. The graph must have its shapes."""
    _check_shapes(network.reference)
    x = network.inputs[torch.arange(_ROWS) % len(network.inputs)].double()
    together = network.run_in_float64(x)
    allowed = _TOLERANCE * together.abs().amax(0).clamp(min=1e-30)
    for how, y in _in_other_batches(network, x):
        if y.shape != together.shape or not ((y - together).abs() <= allowed).all():
            raise ValueError(f"its rows depend on each other: an answer changes {how}. {_WHY}")


def _check_shapes(graph: Graph) -> None:
    """Finds a call that works across the rows, such as their maximum or a shift along them.

    Trying rows would miss it if it matters only for rare readings.
    """
    from_rows = set(graph.inputs)
    for call in graph.calls:
        if call.name not in FACTORIES and not from_rows.isdisjoint(call.sources()):
            from_rows.add(call)
            if (call.shape is not None and call.shape.count(None) != 1) or _works_along_rows(call):
                raise ValueError(f"its rows depend on each other, through {call.name}. {_WHY}")


def _works_along_rows(call: Node) -> bool:
    shapes = [node.shape for node in call.sources() if node.shape and None in node.shape]
    name = call.name.removeprefix("aten.")
    if not shapes or name in _KEEP_ROWS or not isinstance(call.op, OpOverload):
        return False
    names = (argument.name for argument in schema_of(call.op).arguments)
    args = dict(zip(names, call.arguments(), strict=True))
    rank, batch_dim = len(shapes[0]), shapes[0].index(None)
    if name == "slice_scatter" and (args["start"], args["end"], args["step"]) == _WHOLE_SLICE:
        return False  # What y[:, 0] = ... leaves.
    for key in args.keys() & {"dim", "dims", "dimension", "dim1", "dim2"}:
        dims = [args[key]] if type(args[key]) is int else args[key]
        if not dims or any(type(dim) is not int or dim % rank == batch_dim for dim in dims):
            return True
    if isinstance(indices := args.get("indices"), list | tuple):
        picked = args["self"].shape
        if None in picked and picked.index(None) < len(indices):  # Only x[arange(rows), ...] may.
            index = indices[picked.index(None)]
            return index is not None and not _is_row_identity(index)
    if "batch_first" in args:
        return batch_dim != (0 if args["batch_first"] else 1) or rank != 3
    if "pad" in args:
        return any(args["pad"][2 * (rank - 1 - batch_dim) :][:2])
    trailing = next((count for part, count in _OVER_LAST_DIMS.items() if part in name), 0)
    return batch_dim >= rank - trailing


def _is_row_identity(index: Any) -> bool:
    """Returns whether an index keeps each row to itself: 0, 1, 2, ... or a mask."""
    while isinstance(index, Node) and index.name in ("aten.unsqueeze", "aten.reshape"):
        index = index.args[0]
    return index.dtype == torch.bool or (isinstance(index, Node) and index.name == "aten.arange")


def _in_other_batches(network: Network, x: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yields the answers for the same rows in different batches, each with a description."""
    run = network.run_in_float64
    yield "when its row is alone", torch.cat([run(row[None]) for row in x])
    yield "with the order of the rows", run(x.flip(0)).flip(0)
    for value in (math.nan, 1e9, -1e9):
        others = torch.full_like(x[:2], value)
        with contextlib.suppress(RuntimeError, IndexError):  # An embedding refuses such rows.
            yield f"beside a row of {value:g}", run(torch.cat([others, x, others]))[2:-2]
