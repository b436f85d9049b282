"""Merges the small requests that arrive in one turn of the event loop, and runs them at its end.

There is no timer. Larger requests, and any that go to a GPU, are the scheduler's.
"""

import asyncio
from collections.abc import Callable
from functools import partial

from sensorserve.inference.pipeline import Corrections, run_batch
from sensorserve.inference.request import InferenceRequest
from sensorserve.inference.served_model import ServedModel
from sensorserve.serving.requests.delivery import Delivery, Waiter


class Batcher:
    """Runs each model's inline requests in batches of up to `max_rows`, or one larger request."""

    def __init__(
        self, corrections: Callable[[ServedModel], Corrections], delivery: Delivery, max_rows: int
    ) -> None:
        self._corrections, self._delivery, self._max_rows = corrections, delivery, max_rows
        self._queues: dict[ServedModel, list[tuple[InferenceRequest, Waiter]]] = {}

    def submit(self, model: ServedModel, request: InferenceRequest, waiter: Waiter) -> None:
        """Queues the request until the end of this turn."""
        if (queue := self._queues.get(model)) is None:
            if not self._queues:
                asyncio.get_running_loop().call_soon(self._run_queues)
            queue = self._queues[model] = []
        queue.append((request, waiter))

    def _run_queues(self) -> None:
        queues, self._queues = self._queues, {}
        for model, queue in queues.items():
            limit, rows = min(model.max_inline_rows, self._max_rows), 0
            requests, waiters = list[InferenceRequest](), list[Waiter]()
            for request, waiter in queue:
                if waiter.done():
                    continue
                if (rows := rows + len(request.readings)) > limit and requests:
                    self._run(model, requests, waiters)
                    requests, waiters, rows = [], [], len(request.readings)
                requests.append(request)
                waiters.append(waiter)
            if requests:
                self._run(model, requests, waiters)

    def _run(
        self, model: ServedModel, requests: list[InferenceRequest], waiters: list[Waiter]
    ) -> None:
        run = partial(run_batch, model, requests, self._corrections(model))
        self._delivery.deliver(model, requests, waiters, run)
