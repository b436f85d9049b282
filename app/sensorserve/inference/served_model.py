"""One version of a model, compiled and ready to answer."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from sensorserve.diagnostics.report import ModelReport
from sensorserve.extension.bindings.host_code import RowReader
from sensorserve.inference.cost import Cost
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.request import InferenceRequest
from sensorserve.model.card import ModelCard
from sensorserve.ops.plan.steps import Plan

_CHECK_COST, _INLINE_CHECKS = 20, 100_000  # About a millisecond of sensor checks.
_SERIES_ROWS = 40  # Checking one more series takes about as long as this many rows.
_INLINE_ASSETS = 64  # Each has its own call of the correction.
# A request may always hold the rows of an average, up to this many readings of so many bytes.
_MAX_AVERAGED_VALUES, _VALUE_BYTES = 2**22, 24


class Route(NamedTuple):
    """The device, the predictor and its cost, for batches of `from_rows` rows or more."""

    from_rows: int
    device: str
    predictor: Predictor
    cost: Cost


@dataclass(frozen=True, eq=False)
class ServedModel:
    """A model's version with its predictors, and the report of its checks."""

    name: str
    version: str
    card: ModelCard
    predictor: Predictor  # For the smallest batches, on `device`.
    cost: Cost  # That predictor's.
    max_inline_rows: int
    row_reader: RowReader | None  # The extension's JSON parser, set up for these inputs.
    report: ModelReport
    device: str = "cpu"
    plan: Plan | None = None  # If the whole network is one.
    later_routes: tuple[Route, ...] = ()  # For larger batches, in order.

    @property
    def row_seconds(self) -> float:
        """What `predictor` takes for one row or independent window, on one core."""
        return self.cost.row

    def uses(self, op: str) -> bool:
        """Returns whether the compiled model calls this op."""
        return op in self.report.ops

    def row_limit(self, configured: int) -> int:
        """Returns the most rows in a request: the setting, or two windows if the model averages."""
        return max(configured, 2 * self._averaged_rows)

    def body_limit(self, configured: int) -> int:
        """Returns the most bytes in a request: the setting, or what its average's rows need."""
        return max(configured, self._averaged_rows * len(self.card.inputs) * _VALUE_BYTES)

    @cached_property
    def _averaged_rows(self) -> int:
        rows = self.card.rows_back(checked=True) + 1 if self.card.average else 0
        return min(rows, _MAX_AVERAGED_VALUES // len(self.card.inputs))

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
