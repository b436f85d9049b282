"""Hands a batch's results to those who wait for them, and then to the metrics and the shadow."""

from collections.abc import Callable
from typing import Protocol

from sensorserve.errors import BusyError, ModelError, NotReadyError, is_out_of_memory
from sensorserve.inference.pipeline import Results
from sensorserve.inference.request import InferenceRequest
from sensorserve.inference.result import InferenceResult
from sensorserve.inference.served_model import ServedModel
from sensorserve.serving.metrics import Metrics
from sensorserve.serving.shadow import ShadowScorer


class Waiter(Protocol):
    """Receives a request's result, as an asyncio future does."""

    def done(self) -> bool:
        """Returns whether it has its result, or was cancelled."""

    def set_result(self, result: InferenceResult, /) -> None:
        """Takes the result."""

    def set_exception(self, error: Exception, /) -> None:
        """Takes the failure."""


class Delivery:
    """Delivers results and failures. It calls `on_fatal` if a kernel has failed."""

    def __init__(
        self, metrics: Metrics, scorer: ShadowScorer, on_fatal: Callable[[str], None]
    ) -> None:
        self._metrics, self._scorer, self._on_fatal = metrics, scorer, on_fatal

    def deliver(
        self,
        model: ServedModel,
        requests: list[InferenceRequest],
        waiters: list[Waiter],
        get_results: Callable[[], Results],
    ) -> None:
        """Gives each waiter its result, or the error that `get_results` raises."""
        try:
            results = get_results()
        except Exception as error:
            failure = self._as_service_error(error)
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_exception(failure)
            return
        self._metrics.hold()
        try:
            for waiter, result in zip(waiters, results, strict=True):
                if waiter.done():
                    continue
                if isinstance(result, ModelError):
                    waiter.set_exception(result)
                else:
                    waiter.set_result(result)
        finally:
            self._metrics.release()
        self.count(model, requests, results)

    def count(self, model: ServedModel, requests: list[InferenceRequest], results: Results) -> None:
        """Counts one call of the model, and offers its rows to the shadow."""
        codes = b"".join([r.quality.tobytes() for r in results if isinstance(r, InferenceResult)])
        self._metrics.count_batch(model.name, codes, model.route(len(codes)).device == "cuda")
        if model in self._scorer.shadows:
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
