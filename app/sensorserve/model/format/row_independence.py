"""Checks that no row's answer depends on the other rows, or on its place among them."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sensorserve.common.load_turns import pause
from sensorserve.compiler.graph import Graph
from sensorserve.compiler.origin import at
from sensorserve.compiler.passes.guards import guard_indices, per_row_assertions
from sensorserve.compiler.passes.row_layout import Mixed, Rows, around_rows, row_layouts
from sensorserve.model.format.network import Network, measure_shapes

_ROWS = 5
_TOLERANCE = 1e-5
_WHY = "Requests are batched together, so one caller's rows would change another's answer"


def with_rows_apart(graph: Graph) -> Graph:
    """Returns the graph, guarded so that one row cannot fail another. It must have its shapes.

    Raises ValueError if a call works across the rows, such as their maximum or a shift along them.
    Trying rows would miss that if it matters only for rare readings.
    """
    (x,), (y,) = graph.inputs, graph.outputs
    if None not in (y.shape or ()):  # It was exported for a fixed number of rows.
        row: Any = (x.shape or ())[1:]
        measure_shapes(graph, torch.empty(0, *row, dtype=x.dtype))
    graph = per_row_assertions(graph)
    _check_layouts(graph)
    return guard_indices(graph)


def check_rows_are_independent(network: Network) -> None:
    """Raises ValueError if one row can affect another's answer. The graph must have its shapes.

    It also tries rows in different batches, since the graph does not show what a plug-in does.
    """
    _check_layouts(network.reference)
    rows = _ROWS if network.part_rows >= _ROWS + 4 else 2
    x = network.inputs[torch.arange(rows) % len(network.inputs)].double()
    together = network.run_in_float64(x)
    allowed = _TOLERANCE * together.abs().amax(0).clamp(min=1e-30)
    for how, y in _in_other_batches(network, x):
        pause()
        if y.shape != together.shape or not ((y - together).abs() <= allowed).all():
            raise ValueError(f"its rows depend on each other: an answer changes {how}. {_WHY}")


def _check_layouts(graph: Graph) -> None:
    layouts = row_layouts(graph)
    for layout in layouts.values():
        if isinstance(layout, Mixed):
            cause = f"{layout.call.name}{at(layout.call.origin)}, {layout.reason}"
            raise ValueError(f"its rows depend on each other, through {cause}. {_WHY}")
    (y,) = graph.outputs
    if isinstance(rows := layouts[y], Rows) and (rows.counts or around_rows(y, rows)[0] != 1):
        raise ValueError(
            f"it must return [rows, outputs], but {y.name}{at(y.origin)} gives the rows' "
            "values in another order, or their numbers. Move dimensions with transpose or "
            "permute, not with reshape"
        )


def _in_other_batches(network: Network, x: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yields the answers for the same rows in different batches, each with a description."""
    run = network.run_in_float64
    yield "when its row is alone", torch.cat([run(row[None]) for row in x])
    yield "with the order of the rows", run(x.flip(0)).flip(0)
    parts = [x] if len(x) == _ROWS else x.split(1)  # A large model takes three rows at once.
    for value in (math.nan, 1e9, -1e9):
        others = torch.full_like(parts[0][:2], value)
        with contextlib.suppress(RuntimeError, IndexError):  # A plug-in may refuse such rows.
            yield (
                f"beside a row of {value:g}",
                torch.cat(
                    [
                        run(torch.cat([others, part, others]))[len(others) : -len(others)]
                        for part in parts
                    ]
                ),
            )
