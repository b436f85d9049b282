"""One version of a model, compiled and ready to answer."""

from dataclasses import dataclass
from typing import NamedTuple

from sensorserve.diagnostics.report import ModelReport
from sensorserve.extension.bindings.host_code import RowReader
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.request import InferenceRequest
from sensorserve.model.card import ModelCard
from sensorserve.ops.program.steps import Program

_CHECK_COST, _INLINE_CHECKS = 20, 100_000  # About a millisecond of sensor checks.
_SERIES_ROWS = 40  # Checking one more series takes about as long as this many rows.
_INLINE_ASSETS = 64  # Each has its own call of the correction.


class Route(NamedTuple):
    """The device and the predictor for batches of `from_rows` rows or more."""

    from_rows: int
    device: str
    predictor: Predictor


@dataclass(frozen=True, eq=False)
class ServedModel:
    """A model's version with its predictors, and the report of its checks."""

    name: str
    version: str
    card: ModelCard
    predictor: Predictor  # For the smallest batches, on `device`.
    max_inline_rows: int
    row_reader: RowReader | None  # The extension's JSON parser, set up for these inputs.
    report: ModelReport
    device: str = "cpu"
    program: Program | None = None  # If the whole network is one.
    later_routes: tuple[Route, ...] = ()  # For larger batches, in order.

    def uses(self, op: str) -> bool:
        """Returns whether the compiled model calls this op."""
        return op in self.report.ops

    def route(self, rows: int) -> "Route | ServedModel":
        """Returns what has the `device` and the `predictor` for a batch of this size."""
        for route in reversed(self.later_routes):
            if rows >= route.from_rows:
                return route
        return self

    def runs_inline(self, request: InferenceRequest) -> bool:
        """Returns whether the request is quick enough to run on the event loop."""
        rows = len(request.readings)
        if request.assets is not None and len(request.assets) > _INLINE_ASSETS:
            return False
        if request.check_sensors:
            checked = rows + (0 if request.history is None else len(request.history))
            checked += 0 if request.lengths is None else len(request.lengths) * _SERIES_ROWS
            if checked * (len(self.card.inputs) + _CHECK_COST) ** 2 > _INLINE_CHECKS:
                return False
        return rows <= self.max_inline_rows and not request.explain
