"""Merges the requests that are waiting into one kernel call.

There is no timer. Small requests that arrive in one turn of the event loop run inline: together, on
the loop, at the turn's end. Large ones, and any that go to a GPU, run in threads, and merge while
those are busy.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Protocol

from sensorserve.errors import BusyError, ModelError, NotReadyError, is_out_of_memory
from sensorserve.inference.backends.device import use_threads
from sensorserve.inference.pipeline import Results
from sensorserve.inference.request import InferenceRequest
from sensorserve.inference.result import InferenceResult
from sensorserve.inference.served_model import ServedModel
from sensorserve.serving.metrics import Metrics
from sensorserve.serving.shadow import ShadowScorer
from sensorserve.settings import Settings


class Waiter(Protocol):
    """Receives a request's result, as an asyncio future does."""

    def done(self) -> bool:
        """Returns whether it has its result, or was cancelled."""

    def set_result(self, result: InferenceResult, /) -> None:
        """Takes the result."""

    def set_exception(self, error: Exception, /) -> None:
        """Takes the failure."""


_Job = tuple[InferenceRequest, Waiter]
_Queues = dict[ServedModel, deque[_Job]]


class Batcher:
    """Keeps a queue for each model, and runs the queued requests in batches."""

    def __init__(
        self,
        run: Callable[[ServedModel, Sequence[InferenceRequest]], Results],
        settings: Settings,
        metrics: Metrics,
        *,
        slots: int,
        threads: int,
        on_fatal: Callable[[str], None],
        scorer: ShadowScorer,
    ) -> None:
        """Allows `slots` batches in threads at once, each on up to `threads` cores."""
        self._run, self._settings, self._metrics, self._on_fatal = run, settings, metrics, on_fatal
        self._scorer = scorer
        self._inline: _Queues = {}
        self._threaded: _Queues = {}
        self._waiting_rows = 0  # For a thread. Inline requests never outlast a turn.
        self._free_slots = slots
        self._pool = ThreadPoolExecutor(slots, "batch", use_threads, (threads,))

    def submit(self, model: ServedModel, request: InferenceRequest, waiter: Waiter) -> None:
        """Queues the request, or raises BusyError if the queue is full."""
        if model.runs_inline(request):
            if (queue := self._inline.get(model)) is None:
                if not self._inline:
                    asyncio.get_running_loop().call_soon(self._run_inline)
                queue = self._inline[model] = deque()
            queue.append((request, waiter))
            return
        rows, limit = len(request.readings), self._settings.max_queued_rows
        if self._waiting_rows and self._waiting_rows + rows > limit:
            raise BusyError(f"The queue is at its limit of {limit:,} rows. Try again shortly.")
        self._threaded.setdefault(model, deque()).append((request, waiter))
        self._waiting_rows += rows
        asyncio.get_running_loop().call_soon(self._start_threads)

    def close(self) -> None:
        """Drops the batches that have not begun."""
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _run_inline(self) -> None:
        queues, self._inline = self._inline, {}
        for model, queue in queues.items():
            limit = min(model.max_inline_rows, self._settings.max_batch_rows)
            while queue:
                requests, waiters, _ = _take(queue, limit)
                if requests:
                    self._deliver(model, requests, waiters, partial(self._run, model, requests))

    def _start_threads(self) -> None:
        while self._free_slots and self._threaded:
            model = next(iter(self._threaded))
            queue = self._threaded.pop(model)
            requests, waiters, rows = _take(queue, self._settings.max_batch_rows)
            self._waiting_rows -= rows
            if queue:
                self._threaded[model] = queue  # At the back, so that the models take turns.
            if requests:
                self._free_slots -= 1
                running = asyncio.wrap_future(self._pool.submit(self._run, model, requests))
                running.add_done_callback(partial(self._finish_thread, model, requests, waiters))
        self._metrics.queued_rows.set(self._waiting_rows)

    def _finish_thread(
        self,
        model: ServedModel,
        requests: list[InferenceRequest],
        waiters: list[Waiter],
        running: asyncio.Future[Results],
    ) -> None:
        self._free_slots += 1
        self._start_threads()
        self._deliver(model, requests, waiters, running.result)

    def _deliver(
        self,
        model: ServedModel,
        requests: list[InferenceRequest],
        waiters: list[Waiter],
        get_results: Callable[[], Results],
    ) -> None:
        try:
            results = get_results()
        except Exception as error:
            failure = self._as_service_error(error)
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_exception(failure)
            return
        qualities = []
        self._metrics.hold()
        try:
            for waiter, result in zip(waiters, results, strict=True):
                if isinstance(result, ModelError):
                    if not waiter.done():
                        waiter.set_exception(result)
                    continue
                qualities.append(result.quality.tobytes())
                if not waiter.done():
                    waiter.set_result(result)
        finally:
            self._metrics.release()
        codes = b"".join(qualities)
        self._metrics.count_batch(model.name, codes, model.route(len(codes)).device == "cuda")
        if model in self._scorer.shadows:  # The waiters have their answers by now.
            self._scorer.offer(model, requests, results)

    def _as_service_error(self, error: Exception) -> Exception:
        if is_out_of_memory(error):
            return BusyError("There is no memory for this batch. Try again, with fewer rows.")
        if isinstance(error, RuntimeError):
            # The readings were checked, so the device has failed, and CUDA never recovers.
            reason = f"A kernel failed, so this process will exit. {error}"
            self._on_fatal(reason)
            return NotReadyError(reason)
        return error


def _take(queue: deque[_Job], limit: int) -> tuple[list[InferenceRequest], list[Waiter], int]:
    """Takes up to `limit` rows, or one larger request. Also counts the rows that left the queue."""
    requests: list[InferenceRequest] = []
    waiters = []
    taken = dropped = 0
    while queue:
        request, waiter = queue[0]
        rows = len(request.readings)
        if waiter.done():
            dropped += rows
        elif requests and taken + rows > limit:
            break
        else:
            requests.append(request)
            waiters.append(waiter)
            taken += rows
        queue.popleft()
    return requests, waiters, taken + dropped
