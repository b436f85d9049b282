"""Admits a request or refuses it: row limits, readiness, and the memory that it may hold."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from sensorserve.errors import BusyError, TooSlowError
from sensorserve.inference.pipeline import check_request
from sensorserve.inference.request import InferenceRequest, check_row_count
from sensorserve.inference.result import InferenceResult
from sensorserve.inference.served_model import ServedModel
from sensorserve.serving.batcher import Batcher, Waiter
from sensorserve.serving.shadow import ShadowScorer

REQUEST_BYTES = 16 * 1024  # About what a request holds beside its body.

_RESULT_BYTES = 16  # For each prediction: itself, the raw one, and the ends of its interval.


@dataclass(slots=True)
class MemoryBudget:
    """The bytes held against MAX_QUEUED_BYTES. Only the event loop's thread may use it."""

    limit: int
    held: int = 0
    read_ahead: int = 0  # Pipelined bytes. They count, but never keep out a lone request.


@dataclass(slots=True)
class Reservation:
    """One request's or connection's share of the budget."""

    budget: MemoryBudget
    held: int = 0

    def add(self, size: int) -> None:
        """Reserves more bytes, and raises BusyError past the limit unless no one else holds any."""
        budget = self.budget
        budget.held += size
        self.held += size
        if budget.held + budget.read_ahead > budget.limit and budget.held > self.held:
            limit = budget.limit
            raise BusyError(f"Requests hold the limit of {limit:,} bytes. Try again shortly.")

    def add_body(self, chunk: bytes) -> None:
        """Reserves a chunk of the body and, with the first chunk, the request's own overhead."""
        self.add(len(chunk) if self.held else len(chunk) + REQUEST_BYTES)

    def set(self, size: int) -> None:
        """Records what is held now, without a check. 0 gives everything back."""
        self.budget.held += size - self.held
        self.held = size


class Admission:
    """Checks each request, and queues it with the batcher."""

    def __init__(
        self,
        batcher: Batcher,
        max_rows: int,
        require_ready: Callable[[ServedModel], None],
        scorer: ShadowScorer,
    ) -> None:
        self._batcher, self._max_rows, self._require_ready = batcher, max_rows, require_ready
        self._scorer = scorer

    def submit(
        self, model: ServedModel, request: InferenceRequest, memory: Reservation, waiter: Waiter
    ) -> None:
        """Queues the request, or raises its refusal. The waiter is called in a later turn."""
        rows = len(request.readings)
        if (
            given := rows + (0 if request.history is None else len(request.history))
        ) > self._max_rows:
            check_row_count(given, model.row_limit(self._max_rows))
        if request.history is not None:
            if request.lengths is None:  # Only what the model or its shadow uses stays queued.
                shadow = self._scorer.shadows.get(model, model).card
                kept = max(model.card.rows_back(checked=request.check_sensors), shadow.window - 1)
                request.history = request.history[max(0, len(request.history) - kept) :].copy()
            memory.add(request.history.nbytes)
        check_request(model, request)
        if request.check_sensors:
            memory.add(2 * request.readings.nbytes)
        if model.card.average:  # The means, and the sums that they are made from.
            memory.add(3 * given * len(model.card.inputs) * 8)
        if request.explain:
            memory.add(request.readings.nbytes * len(model.card.outputs))
        self._require_ready(model)
        memory.add(request.readings.nbytes + rows * len(model.card.outputs) * _RESULT_BYTES)
        self._batcher.submit(model, request, waiter)

    async def infer(
        self, model: ServedModel, request: InferenceRequest, memory: Reservation
    ) -> InferenceResult:
        """Submits the request and waits. Cancelling it drops the work, if that has not begun."""
        future: asyncio.Future[InferenceResult] = asyncio.get_running_loop().create_future()
        self.submit(model, request, memory, future)
        if model.runs_inline(request):
            return await future
        try:
            return await asyncio.wait_for(future, request.timeout_seconds)
        except TimeoutError:
            raise TooSlowError("There was no answer within parameters.timeout.") from None
