"""Prometheus metrics. With several workers they are kept in files, and summed when read."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial
from types import SimpleNamespace

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import Metric
from prometheus_client.multiprocess import MultiProcessCollector

from sensorserve.inference.result import GOOD, QUALITIES
from sensorserve.inference.served_model import ServedModel
from sensorserve.serving.shadow import ShadowMetrics

_SECONDS = [round(step * 10.0**power, 5) for power in range(-4, 1) for step in (1, 2.5, 5)]
_BATCH_ROWS = [4**power for power in range(9)]


class Metrics:
    """The service's counters and histograms."""

    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        counter = partial(Counter, registry=registry)
        histogram = partial(Histogram, registry=registry, buckets=_SECONDS)
        requests = counter("sensorserve_requests", "Requests answered.", ["route", "status"])
        seconds = histogram(
            "sensorserve_request_seconds", "Time from a request's headers to its answer.", ["route"]
        )
        model_requests = counter(
            "sensorserve_model_requests",
            "Prediction requests answered, by the version that they reached.",
            ["model", "version", "status"],
        )
        model_seconds = histogram(
            "sensorserve_model_request_seconds",
            "Time from a prediction request's headers to its answer.",
            ["model", "version"],
        )
        self.shadow = ShadowMetrics(registry)
        batches = histogram(
            "sensorserve_batch_rows", "Rows in a kernel call.", ["model"], buckets=_BATCH_ROWS
        )
        rows = counter("sensorserve_rows", "Rows predicted.", ["model", "quality"])
        self._gpu_rows = counter("sensorserve_gpu_rows", "Rows predicted on a GPU.", ["model"])
        self._fast_path = counter("sensorserve_fast_path", "Requests that the fast path answered.")
        gauge = partial(Gauge, labelnames=["model"], multiprocess_mode="livesum", registry=registry)
        queued_rows = gauge("sensorserve_queued_rows", "Rows waiting for a thread.")
        queued_seconds = gauge("sensorserve_queued_seconds", "The time that those rows will take.")
        turns = histogram("sensorserve_turn_seconds", "A model's turns in a thread.", ["model"])
        self._queued = defaultdict[str, tuple[int, int]](lambda: (0, 0))
        self._uncounted: dict[tuple[str, int, bool, ServedModel | None], list[float]] = {}
        self._holding = False
        # Looking a label up costs more than counting.
        self._requests: Callable[..., Counter] = cache(requests.labels)
        self._seconds: Callable[..., Histogram] = cache(seconds.labels)
        self._model_requests: Callable[..., Counter] = cache(model_requests.labels)
        self._model_seconds: Callable[..., Histogram] = cache(model_seconds.labels)
        self._batches: Callable[..., Histogram] = cache(batches.labels)
        self._rows: Callable[..., Counter] = cache(rows.labels)
        self._queued_rows: Callable[..., Gauge] = cache(queued_rows.labels)
        self._queued_seconds: Callable[..., Gauge] = cache(queued_seconds.labels)
        self._turns: Callable[..., Histogram] = cache(turns.labels)

    def count_request(
        self, route: str, status: int, seconds: float, fast: bool, model: ServedModel | None
    ) -> None:
        """Counts an answered request."""
        self._uncounted.setdefault((route, status, fast, model), []).append(seconds)
        if not self._holding:
            self.release()

    def hold(self) -> None:
        """Defers counting requests until `release`, since counting them together is cheaper."""
        self._holding = True

    def release(self) -> None:
        """Counts the deferred requests."""
        uncounted, self._uncounted, self._holding = self._uncounted, {}, False
        for (route, status, fast, model), times in uncounted.items():
            self._requests(route, status).inc(len(times))
            if fast:
                self._fast_path.inc(len(times))
            observe = self._seconds(route).observe
            for seconds in times:
                observe(seconds)
            if model is not None:
                self._model_requests(model.name, model.version, status).inc(len(times))
                observe = self._model_seconds(model.name, model.version).observe
                for seconds in times:
                    observe(seconds)

    def count_batch(self, model: str, codes: bytes, on_gpu: bool) -> None:
        """Counts a kernel call. `codes` has each row's quality."""
        self._batches(model).observe(len(codes))
        if on_gpu:
            self._gpu_rows.labels(model).inc(len(codes))
        if codes.count(GOOD) == len(codes):
            self._rows(model, QUALITIES[GOOD]).inc(len(codes))
            return
        for code, name in enumerate(QUALITIES):
            self._rows(model, name).inc(codes.count(code))

    def count_queued(self, model: str, more_rows: int, more_microseconds: int) -> None:
        """Adds to what waits in a model's queues. Whole numbers let the sums return to 0."""
        rows, microseconds = self._queued[model]
        rows, microseconds = self._queued[model] = (
            rows + more_rows,
            microseconds + more_microseconds,
        )
        self._queued_rows(model).set(rows)
        self._queued_seconds(model).set(microseconds / 1e6)

    def count_turn(self, model: str, seconds: float) -> None:
        """Counts a batch, or a run of slices, in a thread."""
        self._turns(model).observe(seconds)

    def rows_by_device(self) -> dict[str, dict[str, int]]:
        """Returns how many rows of each model each device has served, in all workers."""
        totals: dict[str, dict[str, int]] = {}
        for sample in (s for family in self.counted() for s in family.samples):
            if sample.name in ("sensorserve_rows_total", "sensorserve_gpu_rows_total"):
                rows = totals.setdefault(sample.labels["model"], {"cpu": 0, "cuda": 0})
                if sample.name == "sensorserve_rows_total":
                    rows["cpu"] += int(sample.value)
                else:
                    rows["cuda"] += int(sample.value)
                    rows["cpu"] -= int(sample.value)
        return {model: {d: n for d, n in rows.items() if n > 0} for model, rows in totals.items()}

    def render(self, computed: Iterable[Metric]) -> bytes:
        """Returns the page. `computed` has figures that every worker knows, so are not summed."""
        return generate_latest(SimpleNamespace(collect=lambda: [*self.counted(), *computed]))

    def counted(self) -> Iterable[Metric]:
        """Returns the totals of all workers."""
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            return MultiProcessCollector(None).collect()  # type: ignore[no-untyped-call, no-any-return]
        return self._registry.collect()
