"""One version of a model, compiled and ready to answer."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import NamedTuple

from sensorserve.diagnostics.report import ModelReport
from sensorserve.extension.bindings.host_code import RowReader
from sensorserve.inference.cost import INLINE_SECONDS, Cost
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.request import InferenceRequest
from sensorserve.inference.shapley import coalition_count
from sensorserve.model.card import ModelCard
from sensorserve.ops.plan.steps import Plan

_CHECK_COST, _CHECK_SECONDS = 20, 1e-8  # Checking a row takes (inputs + the first)² of the second.
_SERIES_ROWS = 40  # Checking one more series takes about as long as this many rows.
_ASSET_SECONDS = 15e-6  # Each asset has its own call of the correction.
_SHARE_SECONDS = 1e-9  # Adding one term of one input's contribution to one output.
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

    @property
    def large_cost(self) -> Cost:
        """The cost on the device that runs the largest batches."""
        return self.later_routes[-1].cost if self.later_routes else self.cost

    @property
    def answer_seconds(self) -> float:
        """The most that one more answer adds to a large request, within the limit on its rows."""
        return self.large_cost.next_row if self.card.average else self.large_cost.row

    def cost_for(self, request: InferenceRequest) -> Cost:
        """Returns the cost on the device that does most of this request's work."""
        return self.cost if request.explain else self.route(len(request.readings)).cost

    def seconds_for(self, request: InferenceRequest) -> float:
        """Returns an estimate of the request's work, in seconds of one core or of the GPU."""
        rows, cost, card = len(request.readings), self.cost_for(request), self.card
        series = len(request.series)
        if card.average:  # Unlike a network's window, a short history is not filled up.
            series = min(series, ceil(request.given_rows / card.window))
        seconds = cost.of_rows(rows, series) + self._optional_seconds(request)
        if request.explain:
            values = len(card.inputs) * (len(card.outputs) + card.network_window)
            each = cost.network + values * _SHARE_SECONDS
            seconds += rows * coalition_count(len(card.inputs)) * each
        return seconds

    def history_seconds(self, request: InferenceRequest) -> float:
        """Returns what a series' history costs, which each slice of the series pays again."""
        checked = self.card.rows_back(checked=True) if request.check_sensors else 0
        return self.cost_for(request).series + self._check_seconds(checked)

    def runs_inline(self, request: InferenceRequest) -> bool:
        """Returns whether the request is quick enough to run on the event loop."""
        if len(request.readings) > self.max_inline_rows or request.explain:
            return False
        is_plain = request.assets is None and not request.check_sensors
        return is_plain or self._optional_seconds(request) <= INLINE_SECONDS

    def _optional_seconds(self, request: InferenceRequest) -> float:
        """Returns what its sensor checks and its list of assets add."""
        seconds = len(request.assets or ()) * _ASSET_SECONDS
        if request.check_sensors:
            rows = request.given_rows
            rows += 0 if request.lengths is None else len(request.lengths) * _SERIES_ROWS
            seconds += self._check_seconds(rows)
        return seconds

    def _check_seconds(self, rows: int) -> float:
        return rows * (len(self.card.inputs) + _CHECK_COST) ** 2 * _CHECK_SECONDS
