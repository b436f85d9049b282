"""The service: wires the models, the batcher, the lab values and the health checks together."""

import asyncio
import os
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import torch

from sensorserve.common import host
from sensorserve.errors import NotReadyError
from sensorserve.inference.backends.device import use_threads
from sensorserve.registry.catalog import PinnedVersions
from sensorserve.serving.diagnostics import Diagnostics
from sensorserve.serving.health import Health
from sensorserve.serving.lab.journal import Journal
from sensorserve.serving.lab.prediction_log import PredictionLog
from sensorserve.serving.lab.service import LabService
from sensorserve.serving.metrics import Metrics
from sensorserve.serving.reload import Reloader
from sensorserve.serving.requests.admission import Admission
from sensorserve.serving.requests.batcher import Batcher
from sensorserve.serving.requests.budget import Budget
from sensorserve.serving.requests.delivery import Delivery
from sensorserve.serving.requests.scheduler import Scheduler
from sensorserve.serving.shadow import ShadowScorer
from sensorserve.serving.startup import PINNED_FILE, deploy, unless_stopped
from sensorserve.serving.worker import Worker
from sensorserve.settings import Settings


class Service:
    """Holds all that a worker serves. Making one loads the kernels and the models."""

    def __init__(self, settings: Settings, worker: Worker | None = None) -> None:
        if worker is not None:
            use_threads(min(torch.get_num_threads(), worker.share(host.available_cpus())))
        pinned = worker.read(PINNED_FILE, PinnedVersions) if worker else None
        deployment = deploy(settings, pinned, worker)
        self.settings, self.extension = settings, deployment.extension
        self.threads, self.metrics = torch.get_num_threads(), Metrics()
        self.lab = LabService(settings, deployment.catalog, worker)
        self.prediction_log = PredictionLog(settings, self.lab)
        # Listings have threads of their own, so that a lab value never queues behind them.
        self.log_listings = PredictionLog(settings, self.lab)
        self._scorer = ShadowScorer(self.metrics.shadow)
        self.models = Reloader(deployment, self.lab, self._scorer, worker)
        self.journal = Journal(self.lab, lambda: self.models.catalog, settings)
        self.diagnostics = Diagnostics(self.extension, worker)
        self.health = Health(deployment, self.models, self.diagnostics, self.metrics)
        delivery = Delivery(self.metrics, self._scorer, self.health.exit_after_fatal_error)
        self._scheduler = Scheduler(
            self.lab.corrections,
            delivery,
            settings,
            self.metrics,
            slots=2 if self.extension.kind == "cuda" else 1,  # One batch copies while another runs.
            threads=self.threads,
        )
        batcher = Batcher(self.lab.corrections, delivery, settings.max_batch_rows)
        self.admission = Admission(
            batcher, self._scheduler, settings, self.health.require_ready, self._scorer
        )
        limit = settings.max_queued_bytes
        self.budget = Budget(limit, f"Requests hold the limit of {limit:,} bytes.")
        # Large bodies are decoded one at a time, since that takes many times their size.
        self.decoding_pool = ThreadPoolExecutor(1, "decoding")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Replays the lab values, and runs the background tasks for the length of the block."""
        use_threads(1)  # Batches on the event loop are too short to share.
        if await unless_stopped(self.lab.start()):
            self.diagnostics.start(fresh=False)
        elif not self.health.failure:
            self.health.failure = "It was told to stop before it had replayed the lab values."
        parts = self.models, self.lab, self.journal, self._scorer, self.diagnostics
        tasks = [asyncio.create_task(part.run()) for part in parts]
        try:
            yield
            await self.journal.finish()
        finally:
            for task in tasks:
                task.cancel()
            await self.diagnostics.stop()
            self._scheduler.close()
            self.prediction_log.close()
            self.log_listings.close()
            if self.health.is_fatal:
                os._exit(1)  # An orderly exit could hang in the failed driver.

    @property
    def problems(self) -> list[str]:
        """What is wrong with single models, while the others serve."""
        return [*self.models.catalog.problems, *self.lab.failures.values()]

    def require_live(self) -> None:
        """Raises NotReadyError if the device has failed, so that the process must be restarted."""
        if self.health.is_fatal:
            raise NotReadyError(self.health.failure)
