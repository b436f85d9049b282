"""Shares the compute threads among the models, by the time that each has had.

A model has two queues. Short requests wait in one, and are merged. Long ones wait in the other, and
run a slice at a time, in rotation. The next turn goes to the queue that has had the least time.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from sensorserve.inference.backends.device import use_threads
from sensorserve.inference.pipeline import Corrections, run_batch
from sensorserve.inference.request import InferenceRequest
from sensorserve.inference.served_model import ServedModel
from sensorserve.inference.slices import Parts, SlicedRequest, slice_seconds
from sensorserve.serving.metrics import Metrics
from sensorserve.serving.requests.budget import Budget, Reservation
from sensorserve.serving.requests.delivery import Delivery, Waiter
from sensorserve.settings import Settings

_CREDIT_SECONDS = 0.1  # A queue that has been idle may take this long before it has to share.
# Some work cannot be cut as short as a slice. Once a turn has taken this long, the other queues go
# on beside it, in up to this many more threads.
_OVERRUN_SECONDS, _SPARE_THREADS = 0.02, 3
# While nobody else waits, a request's slices follow each other in its thread for up to this long,
# and are this many times as large. Going back to the event loop after each would cost a tenth of
# their speed, and so would the cores' waiting for each other at the end of each.
_UNBROKEN_SECONDS, _UNBROKEN_STRETCH = 0.5, 3
_MICROSECONDS = 1_000_000


@dataclass(slots=True)
class _Job:
    model: ServedModel
    request: InferenceRequest
    waiter: Waiter
    rows: Reservation  # These two are what it has still to begin.
    work: Reservation  # In microseconds.
    sliced: SlicedRequest | None


@dataclass(slots=True, eq=False)
class _Queue:
    jobs: deque[_Job] = field(default_factory=deque)
    spent: float = 0  # Seconds, on the scheduler's clock.
    running: int = 0


@dataclass(slots=True)
class _ModelQueues:
    rows: Budget
    work: Budget
    short: _Queue = field(default_factory=_Queue)
    long: _Queue = field(default_factory=_Queue)


class Scheduler:
    """Queues the requests that do not run inline, and gives each queue its turns."""

    def __init__(
        self,
        corrections: Callable[[ServedModel], Corrections],
        delivery: Delivery,
        settings: Settings,
        metrics: Metrics,
        *,
        slots: int,
        threads: int,
    ) -> None:
        """Runs `slots` turns at once, each on up to `threads` cores."""
        self._corrections, self._delivery, self._settings = corrections, delivery, settings
        self._metrics, self._slots, self.threads = metrics, slots, threads
        self._models = WeakKeyDictionary[ServedModel, _ModelQueues]()
        self._waiting: dict[_Queue, None] = {}  # Those that have jobs, in order of arrival.
        self._clock = 0.0  # The most that any queue had spent when it was given a turn.
        # A stack, so that work stays on the thread whose cores are awake and whose cache is warm.
        self._idle = [
            ThreadPoolExecutor(1, "batch", use_threads, (threads,))
            for _ in range(slots + _SPARE_THREADS)
        ]
        self._busy: dict[ThreadPoolExecutor, float] = {}  # When each began its batch or slice.
        self._timer: asyncio.TimerHandle | None = None

    def submit(
        self,
        model: ServedModel,
        request: InferenceRequest,
        waiter: Waiter,
        seconds: float,
        rows_back: int,
    ) -> None:
        """Queues a request that takes these seconds, or raises BusyError if its model has no room.

        Each of its slices gets `rows_back` rows of history.
        """
        queues = self._models.get(model) or self._add(model)
        job = _Job(model, request, waiter, Reservation(queues.rows), Reservation(queues.work), None)
        try:
            job.rows.add(len(request.readings))
            job.work.add(round(seconds * _MICROSECONDS))
        except Exception:
            job.rows.set(0)
            job.work.set(0)
            raise
        self._metrics.count_queued(model.name, job.rows.held, job.work.held)
        if request.explain or seconds > _longest_batch(model, request):
            corrections, threads = self._corrections(model), self.threads
            job.sliced = SlicedRequest(
                model, request, corrections, threads=threads, rows_back=rows_back
            )
        self._enqueue(queues.long if job.sliced else queues.short, job)
        asyncio.get_running_loop().call_soon(self._start_turns)

    def close(self) -> None:
        """Starts no more turns."""
        self._waiting.clear()
        for pool in (*self._idle, *self._busy):
            pool.shutdown(wait=False)
        self._slots = 0

    def _add(self, model: ServedModel) -> _ModelQueues:
        rows, seconds = self._settings.max_queued_rows, self._settings.max_work_seconds
        full = f"The queue of {model.name} is at its limit of"
        queues = self._models[model] = _ModelQueues(
            Budget(rows, f"{full} {rows:,} rows."),
            Budget(round(seconds * _MICROSECONDS), f"{full} {seconds:g} s of work."),
        )
        return queues

    def _enqueue(self, queue: _Queue, job: _Job) -> None:
        queue.spent = max(queue.spent, self._clock - _CREDIT_SECONDS)
        queue.jobs.append(job)
        self._waiting[queue] = None

    def _set_left(self, job: _Job, rows: int) -> None:
        """Gives back the job's share of its model's limits, but for that of these rows."""
        work = job.work.held * rows // job.rows.held if rows else 0
        self._metrics.count_queued(job.model.name, rows - job.rows.held, work - job.work.held)
        job.rows.set(rows)
        job.work.set(work)

    def _start_turns(self) -> None:
        while self._idle and (ready := [q for q in self._waiting if q.running < self._slots]):
            now = monotonic()
            recent = [began for began in self._busy.values() if now - began < _OVERRUN_SECONDS]
            if len(recent) >= self._slots:
                if self._timer is None:
                    delay = min(recent) + _OVERRUN_SECONDS - now + 1e-3
                    self._timer = asyncio.get_running_loop().call_later(delay, self._on_timer)
                return
            queue = min(ready, key=lambda queue: queue.spent)
            if jobs := self._take(queue):
                self._start(queue, jobs)

    def _on_timer(self) -> None:
        self._timer = None
        self._start_turns()

    def _take(self, queue: _Queue) -> list[_Job]:
        """Takes one long job, or a batch of short ones. It drops those that nobody wants."""
        jobs, rows, work = list[_Job](), 0, 0
        while queue.jobs:
            job = queue.jobs[0]
            if job.waiter.done():
                self._set_left(job, 0)
                if job.sliced:
                    job.sliced.close()
            else:
                rows, work = rows + job.rows.held, work + job.work.held
                if jobs and (job.sliced or not self._fits_a_turn(job, rows, work)):
                    break
                jobs.append(job)
            queue.jobs.popleft()
        else:
            del self._waiting[queue]
        return jobs

    def _fits_a_turn(self, job: _Job, rows: int, work: int) -> bool:
        seconds = _longest_batch(job.model, job.request)
        return rows <= self._settings.max_batch_rows and work <= seconds * _MICROSECONDS

    def _start(self, queue: _Queue, jobs: list[_Job]) -> None:
        model, sliced, pool = jobs[0].model, jobs[0].sliced, self._idle.pop()
        work: Callable[[], Any]
        if sliced:
            work = partial(self._run_slices, sliced, jobs[0].waiter, pool)
        else:
            for job in jobs:
                self._set_left(job, 0)
            requests = [job.request for job in jobs]
            work = partial(run_batch, model, requests, self._corrections(model))
        self._clock = max(self._clock, queue.spent)
        self._busy[pool] = began = monotonic()
        queue.running += 1
        running = asyncio.wrap_future(pool.submit(work))
        running.add_done_callback(partial(self._finish, pool, queue, jobs, began))

    def _run_slices(self, sliced: SlicedRequest, waiter: Waiter, pool: ThreadPoolExecutor) -> Parts:
        """Takes one turn, in the pool's thread. It changes nothing here but its own time."""
        end, parts = monotonic() + _UNBROKEN_SECONDS, sliced.step()
        while not (sliced.result or self._waiting or waiter.done()) and (now := monotonic()) < end:
            self._busy[pool] = now
            parts += sliced.step(_UNBROKEN_STRETCH)
        return parts

    def _finish(
        self,
        pool: ThreadPoolExecutor,
        queue: _Queue,
        jobs: list[_Job],
        began: float,
        turn: asyncio.Future[Any],
    ) -> None:
        seconds, job = monotonic() - began, jobs[0]
        del self._busy[pool]
        self._idle.append(pool)
        queue.running -= 1
        queue.spent += seconds
        sliced, error = job.sliced, turn.exception()
        # These are read now, since the next turn may begin on the same job.
        result = sliced and sliced.result
        if sliced:
            self._set_left(job, 0 if error else sliced.rows_left)
            if not error and not result:
                self._enqueue(queue, job)
        self._start_turns()
        self._metrics.count_turn(job.model.name, seconds)
        if sliced and not error:
            if result and not job.waiter.done():
                job.waiter.set_result(result)
            for part, answer in turn.result():
                self._delivery.count(job.model, [part], [answer])
        else:
            requests, waiters = [job.request for job in jobs], [job.waiter for job in jobs]
            self._delivery.deliver(job.model, requests, waiters, turn.result)


def _longest_batch(model: ServedModel, request: InferenceRequest) -> float:
    """Returns the most seconds of work that run whole: as one request, or as several merged."""
    return 2 * slice_seconds(model.cost_for(request))
