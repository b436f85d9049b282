"""Merges the requests that are waiting into one kernel call.

There is no timer. Quick requests that arrive in one turn of the event loop run together at its end,
on the loop. Large ones, and all on a GPU, run in threads, and merge while those are busy.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from sensorserve.errors import BusyError, NotReadyError
from sensorserve.model.result import InferenceResult
from sensorserve.serving.catalog import ServedModel
from sensorserve.serving.metrics import Metrics
from sensorserve.settings import Settings


class Waiter(Protocol):
    """The part of a future that the batcher uses. One that is done early was cancelled."""

    def done(self) -> bool: ...
    def set_result(self, answers: InferenceResult, /) -> None: ...
    def set_exception(self, error: Exception, /) -> None: ...


_Job = tuple[NDArray[np.float64], Waiter]
_Queues = dict[ServedModel, deque[_Job]]


class Batcher:
    def __init__(
        self,
        settings: Settings,
        metrics: Metrics,
        *,
        slots: int,
        threads: int,
        on_fatal: Callable[[str], None],
    ) -> None:
        """`slots` batches may be in threads at once, each on up to `threads` cores."""
        self._settings, self._metrics, self._on_fatal = settings, metrics, on_fatal
        self._quick: _Queues = {}
        self._slow: _Queues = {}
        self._waiting_rows = 0  # Of the slow requests. The quick ones never outlast a turn.
        self._free_slots = slots
        self._pool = ThreadPoolExecutor(slots, "batch", use_threads, (threads,))

    def submit(
        self, model: ServedModel, readings: NDArray[np.float64]
    ) -> asyncio.Future[InferenceResult]:
        """Cancelling the future drops the work, if it has not begun."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[InferenceResult] = loop.create_future()
        if len(readings) <= model.max_inline_rows:
            self.submit_quick(model, readings, future)
            return future
        limit = self._settings.max_queued_rows
        if self._waiting_rows and self._waiting_rows + len(readings) > limit:
            raise BusyError(f"The queue is at its limit of {limit:,} rows. Try again shortly.")
        self._slow.setdefault(model, deque()).append((readings, future))
        self._waiting_rows += len(readings)
        loop.call_soon(self._start_slow)
        return future

    def submit_quick(self, model: ServedModel, readings: NDArray[np.float64], to: Waiter) -> None:
        if model not in self._quick:
            if not self._quick:
                asyncio.get_running_loop().call_soon(self.run_quick)
            self._quick[model] = deque()
        self._quick[model].append((readings, to))

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def run_quick(self) -> None:
        queues, self._quick = self._quick, {}
        for model, queue in queues.items():
            while queue:
                if batch := _take(queue, min(model.max_inline_rows, self._settings.max_batch_rows))[
                    0
                ]:
                    self._deliver(model, batch, partial(_run, model, batch))

    def _start_slow(self) -> None:
        while self._free_slots and self._slow:
            model = next(iter(self._slow))
            queue = self._slow.pop(model)
            batch, rows = _take(queue, self._settings.max_batch_rows)
            self._waiting_rows -= rows
            if queue:
                self._slow[model] = queue  # At the back, so that the models take turns.
            if batch:
                self._free_slots -= 1
                running = asyncio.wrap_future(self._pool.submit(_run, model, batch))
                running.add_done_callback(partial(self._finish_slow, model, batch))
        self._metrics.queued_rows.set(self._waiting_rows)

    def _finish_slow(
        self, model: ServedModel, batch: list[_Job], running: asyncio.Future[InferenceResult]
    ) -> None:
        self._free_slots += 1
        self._start_slow()
        self._deliver(model, batch, running.result)

    def _deliver(
        self, model: ServedModel, batch: list[_Job], get: Callable[[], InferenceResult]
    ) -> None:
        try:
            answers = get()
        except Exception as error:
            failure = self._explain(error)
            for _, future in batch:
                if not future.done():
                    future.set_exception(failure)
            return
        self._metrics.count_batch(model.name, answers.quality)
        first = 0
        for readings, future in batch:
            if not future.done():
                end = first + len(readings)
                future.set_result(answers if len(batch) == 1 else answers[first:end])
            first += len(readings)

    def _explain(self, error: Exception) -> Exception:
        if isinstance(error, MemoryError | torch.OutOfMemoryError):
            return BusyError("There is no memory for this batch. Try again, with fewer rows.")
        if isinstance(error, RuntimeError):
            # The readings were checked, so the device has failed, and CUDA never recovers.
            reason = f"A kernel failed, so this process will exit. {error}"
            self._on_fatal(reason)
            return NotReadyError(reason)
        return error


def use_threads(count: int) -> None:
    """Sets the calling thread's own count. The first call settles torch's default for it."""
    torch.get_num_threads()
    torch.set_num_threads(count)


def _take(queue: deque[_Job], limit: int) -> tuple[list[_Job], int]:
    """Up to `limit` rows, or one larger request; and how many rows left the queue."""
    batch: list[_Job] = []
    rows = dropped = 0
    while queue:
        readings, future = queue[0]
        if future.done():
            dropped += len(queue.popleft()[0])
        elif batch and rows + len(readings) > limit:
            break
        else:
            batch.append(queue.popleft())
            rows += len(readings)
    return batch, rows + dropped


def _run(model: ServedModel, batch: list[_Job]) -> InferenceResult:
    rows = batch[0][0] if len(batch) == 1 else np.concatenate([readings for readings, _ in batch])
    return model.predictor(rows)
