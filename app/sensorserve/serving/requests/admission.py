"""Admits a request or refuses it: its rows, work and results, readiness, and its memory."""

import asyncio
from collections.abc import Callable
from math import ceil

from sensorserve.errors import InvalidError, TooSlowError
from sensorserve.inference.pipeline import check_request
from sensorserve.inference.request import InferenceRequest, check_row_count
from sensorserve.inference.result import InferenceResult
from sensorserve.inference.served_model import ServedModel
from sensorserve.serving.requests.batcher import Batcher
from sensorserve.serving.requests.budget import Reservation
from sensorserve.serving.requests.delivery import Waiter
from sensorserve.serving.requests.scheduler import Scheduler
from sensorserve.serving.shadow import ShadowScorer
from sensorserve.settings import Settings

_RESULT_BYTES = 16  # For each prediction: itself, the raw one, and the ends of its interval.
_WITH_INTERVAL = 3  # The values of a prediction and its interval.


class Admission:
    """Checks each request, and hands it to the batcher or the scheduler."""

    def __init__(
        self,
        batcher: Batcher,
        scheduler: Scheduler,
        settings: Settings,
        require_ready: Callable[[ServedModel], None],
        scorer: ShadowScorer,
    ) -> None:
        self._batcher, self._scheduler, self._require_ready = batcher, scheduler, require_ready
        self._settings, self._max_rows, self._scorer = settings, settings.max_rows, scorer

    def submit(
        self, model: ServedModel, request: InferenceRequest, memory: Reservation, waiter: Waiter
    ) -> None:
        """Queues the request, or raises its refusal. The waiter is called in a later turn."""
        card, given = model.card, request.given_rows
        held = request.readings.nbytes + len(request.readings) * len(card.outputs) * _RESULT_BYTES
        if given > self._max_rows:
            check_row_count(given, model.row_limit(self._max_rows))
        if request.history is not None:
            if request.lengths is None:  # Only what the model or its shadow uses stays queued.
                unused = max(0, len(request.history) - self._rows_back(model, request))
                request.history = request.history[unused:].copy()
            held += request.history.nbytes
        check_request(model, request)
        if request.check_sensors:
            held += 2 * request.readings.nbytes
        if card.average:  # The means, and the sums that they are made from.
            held += 3 * given * len(card.inputs) * 8
        if request.explain:
            held += request.readings.nbytes * len(card.outputs)
        seconds = None if model.runs_inline(request) else self._checked_seconds(model, request)
        self._require_ready(model)
        memory.add(held)
        if seconds is None:
            self._batcher.submit(model, request, waiter)
        else:
            self._scheduler.submit(model, request, waiter, seconds, self._rows_back(model, request))

    async def infer(
        self, model: ServedModel, request: InferenceRequest, memory: Reservation
    ) -> InferenceResult:
        """Submits the request and waits. Cancelling it ends the work at the next slice."""
        future: asyncio.Future[InferenceResult] = asyncio.get_running_loop().create_future()
        self.submit(model, request, memory, future)
        if model.runs_inline(request):
            return await future
        try:
            return await asyncio.wait_for(future, request.timeout_seconds)
        except TimeoutError:
            raise TooSlowError("There was no answer within parameters.timeout.") from None

    def most_answers(self, model: ServedModel) -> int:
        """Returns how many answers, with intervals, the limits on results and work allow."""
        by_values = self._settings.max_result_values // (_WITH_INTERVAL * len(model.card.outputs))
        cores = model.large_cost.cores(self._scheduler.threads)
        by_work = self._settings.max_work_seconds * cores / model.answer_seconds
        return min(by_values, int(by_work))

    def _rows_back(self, model: ServedModel, request: InferenceRequest) -> int:
        shadow = self._scorer.shadows.get(model, model).card
        return max(model.card.rows_back(checked=request.check_sensors), shadow.window - 1)

    def _checked_seconds(self, model: ServedModel, request: InferenceRequest) -> float:
        """Returns how long the request will take, or refuses it for that or for its result."""
        settings, rows, card = self._settings, len(request.readings), model.card
        each = (_WITH_INTERVAL if request.intervals else 1) + request.explain * len(card.inputs)
        if (values := rows * len(card.outputs) * each) > (most := settings.max_result_values):
            excess = f"answer would hold {values:,} numbers, and the limit is {most:,}"
            raise _too_large(excess, rows * most / values, "MAX_RESULT_VALUES")
        cores = model.cost_for(request).cores(self._scheduler.threads)
        if (seconds := model.seconds_for(request) / cores) > (limit := settings.max_work_seconds):
            excess = f"request would take about {ceil(seconds):,} s, and the limit is {limit:g} s"
            raise _too_large(excess, rows * limit / seconds, "MAX_WORK_SECONDS")
        return seconds


def _too_large(excess: str, rows: float, setting: str) -> InvalidError:
    advice = f"Send at most {int(rows):,} rows at a time, or raise" if rows >= 1 else "Raise"
    return InvalidError(("features",), "too_long", f"The {excess}. {advice} SENSORSERVE_{setting}.")
