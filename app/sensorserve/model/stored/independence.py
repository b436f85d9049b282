"""Checks that no row's answer depends on the other rows, or on its place among them."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sensorserve.compiler.graph import Graph
from sensorserve.model.stored.allowed import FACTORIES
from sensorserve.model.stored.network import GraphNetwork

_ROWS = 5
_TOLERANCE = 1e-5
_WHY = "Requests are batched together, so one caller's rows would change another's answer"


def check_rows_are_independent(network: GraphNetwork) -> None:
    """Raises ValueError unless they are. The graph must have its shapes."""
    _check_shapes(network.graph)
    x = network.inputs[torch.arange(_ROWS) % len(network.inputs)].double()
    together = network.run_plainly(x)
    size = together.abs().amax(0).clamp(min=1e-30)
    for how, found in _in_other_company(network, x):
        if (
            found.shape != together.shape
            or not ((found - together).abs() <= _TOLERANCE * size).all()
        ):
            raise ValueError(f"its rows depend on each other: an answer changes {how}. {_WHY}")


def _check_shapes(graph: Graph) -> None:
    """Finds a result that is drawn from the rows and has no part for each, such as their maximum.

    Trying rows would miss it if it matters only for rare readings.
    """
    from_rows = set(graph.inputs)
    for call in graph.calls:
        if call.name not in FACTORIES and not from_rows.isdisjoint(call.sources()):
            from_rows.add(call)
            if call.shape is not None and call.shape.count(None) != 1:
                raise ValueError(f"its rows depend on each other, through {call.name}. {_WHY}")


def _in_other_company(network: GraphNetwork, x: Tensor) -> Iterator[tuple[str, Tensor]]:
    run = network.run_plainly
    yield "when its row is alone", torch.cat([run(row[None]) for row in x])
    yield "with the order of the rows", run(x.flip(0)).flip(0)
    for value in (math.nan, 1e9, -1e9):
        others, found = torch.full_like(x[:2], value), None
        with contextlib.suppress(RuntimeError, IndexError):  # An embedding refuses such rows.
            found = run(torch.cat([others, x, others]))[2:-2]
        if found is not None:
            yield f"beside a row of {value:g}", found
