"""Answers a large request a slice at a time, so that other work can run in between.

Each slice is a request of its own, with the earlier rows that it needs, so its answers are those
of the whole.
"""

from collections.abc import Generator
from functools import cache
from math import ceil
from time import perf_counter

from sensorserve.inference.cost import TILE_ROWS, Cost
from sensorserve.inference.pipeline import Corrections, explain_result, fleet_note, run_one
from sensorserve.inference.request import InferenceRequest
from sensorserve.inference.result import InferenceResult
from sensorserve.inference.served_model import ServedModel
from sensorserve.inference.shapley import coalition_count
from sensorserve.inference.windows import Fleet

SLICE_SECONDS = 0.01
_LONGEST_SECONDS = 0.5  # Of a slice that is stretched to make up for its history.
_TIMES_HISTORY = 30  # So that working through a history again for each slice costs about 3%.
_LEAST_TIMES_HISTORY = 4  # However long that makes a slice, or each would only repeat the history.

Parts = list[tuple[InferenceRequest, InferenceResult]]


def slice_seconds(cost: Cost) -> float:
    """Returns how long a slice takes: longer than usual if fewer rows would waste time."""
    return max(SLICE_SECONDS, cost.least_rows * cost.network)


class SlicedRequest:
    """A checked request that `step` works through. Any one thread at a time may call that.

    The first slice is sized by the model's cost, and each later one by the time of the last.
    """

    def __init__(
        self,
        model: ServedModel,
        request: InferenceRequest,
        corrections: Corrections,
        *,
        threads: int,
        rows_back: int,
    ) -> None:
        """Gives each slice up to `rows_back` rows of history."""
        self.rows_left = len(request.readings)
        self.result: InferenceResult | None = None  # Set by the last step.
        self._model, self._request, self._rows_back = model, request, rows_back
        # A lab value that arrives meanwhile must not put a step in the middle of an answer.
        self._corrections = cache(corrections)
        self._answered: Parts = []
        self._steps = self._work()
        cost = model.cost_for(request)
        self._cores = cost.cores(threads)
        self._least_rows, self._shortest = cost.least_rows * self._cores, slice_seconds(cost)
        seconds = model.seconds_for(request)
        history = model.history_seconds(request) if self.rows_left > len(request.series) else 0
        self._least_answers = self.rows_left * _LEAST_TIMES_HISTORY * history / seconds
        if not request.explain:
            self._shortest = max(self._shortest, min(_TIMES_HISTORY * history, _LONGEST_SECONDS))
        self._seconds = self._shortest  # Of the step under way.
        self._calls = 1 + request.explain * coalition_count(len(model.card.inputs))  # For a row.
        # Rows through the network in a second, those that `explain` makes up included.
        self._rate = self.rows_left * self._calls * self._cores / seconds

    def step(self, stretch: int = 1) -> Parts:
        """Works for one slice's time, and returns the parts that it finished. Raises ModelError.

        `stretch` lengthens a slice of the usual time.
        """
        self._seconds = max(self._shortest, stretch * SLICE_SECONDS)
        started, rows = perf_counter(), 0
        for done in self._steps:
            rows += done
            took = perf_counter() - started
            if took > self._seconds / 2:
                break
            self._rate = max(self._rate, rows / took)
        if rows:
            self._rate = rows / took
        answered, self._answered = self._answered, []
        return answered

    def close(self) -> None:
        """Frees the rows of unfinished work, which would else wait for the cycle collector."""
        self._steps.close()

    def _network_rows(self) -> int:
        """Returns how many rows a slice takes through the network, in whole tiles for each core."""
        rows = max(self._least_rows, self._rate * self._seconds)
        multiple = self._cores * (TILE_ROWS if rows >= TILE_ROWS * self._cores else 1)
        return multiple * round(rows / multiple)

    def _work(self) -> Generator[int, None, None]:
        """Yields after each piece of work but the last, with its rows through the network."""
        model, request, corrections = self._model, self._request, self._corrections
        fleet, count, whole = Fleet.of(request.series), len(request.readings), None
        while self.rows_left:
            size = ceil(max(self._network_rows() / self._calls, self._least_answers))
            first = count - self.rows_left
            rows = slice(first, count if 2 * self.rows_left < 3 * size else first + size)
            part = request.with_part(*fleet.part(rows, self._rows_back), model.card)
            result = run_one(model, part, corrections)
            if request.explain:
                yield from explain_result(model, part, result, corrections, self._network_rows)
            whole = whole or result.like(count)
            whole.put(rows, result)
            self._answered.append((part, whole.rows(rows)))  # Views, so nothing is held twice.
            self.rows_left = count - rows.stop
            if self.rows_left:
                yield rows.stop - rows.start
        assert whole is not None
        if request.assets is not None:
            whole.note = fleet_note(request, corrections)
        self.result = whole
