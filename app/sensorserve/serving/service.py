"""The service's state, and its verdict on its own health."""

import asyncio
import logging
import os
import signal
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace

import torch

from sensorserve.common import host
from sensorserve.diagnostics.report import OpHealth, Report, Status
from sensorserve.diagnostics.run import cpu_failures, failures_of
from sensorserve.errors import BusyError, NotFoundError, NotReadyError
from sensorserve.inference.backends.device import use_threads
from sensorserve.inference.pipeline import run_batch
from sensorserve.inference.served_model import ServedModel
from sensorserve.ops.opinfo.table import OPS
from sensorserve.ops.plugins import plugin_modules
from sensorserve.registry.catalog import Catalog, NotLoadedError, PinnedVersions
from sensorserve.serving.admission import Admission, MemoryBudget
from sensorserve.serving.batcher import Batcher
from sensorserve.serving.health import Monitor
from sensorserve.serving.lab.prediction_log import PredictionLog
from sensorserve.serving.lab.service import LabService
from sensorserve.serving.metrics import Metrics
from sensorserve.serving.reload import Demand
from sensorserve.serving.shadow import Shadowing
from sensorserve.serving.startup import deploy, unless_stopped
from sensorserve.serving.worker import Worker
from sensorserve.settings import Settings

log = logging.getLogger(__name__)

_CHOICES = "choices.json"
_WATCH_SECONDS = 1.0
_LOADING_SECONDS = 30


class Service:
    """Holds all that a worker serves. Making one loads the kernels and the models."""

    def __init__(self, settings: Settings, worker: Worker | None = None) -> None:
        self.settings, self._worker = settings, worker
        if worker is not None:
            use_threads(min(torch.get_num_threads(), worker.share(host.available_cpus())))
        earlier = worker.read(_CHOICES, PinnedVersions) if worker else None
        self._deployment = deploy(settings, earlier, worker)
        self.threads = torch.get_num_threads()
        self._fatal: str | None = None
        self._interrupted: str | None = None
        self.extension = self._deployment.extension
        self.metrics, self.demand = Metrics(), Demand()
        self._shadowing = Shadowing(self.metrics.shadow)
        self._serve(self._deployment.catalog)
        self.monitor = Monitor(self.extension, worker)
        self.feedback = LabService(settings, self.catalog, worker)
        self.records = PredictionLog(settings, self.feedback)
        slots = 2 if self.extension.kind == "cuda" else 1  # One batch copies while another runs.
        self._batcher = Batcher(
            lambda model, requests: run_batch(model, requests, self.feedback.assets(model)),
            settings,
            self.metrics,
            slots=slots,
            threads=self.threads,
            on_fatal=self._exit_after_fatal_error,
            shadowing=self._shadowing,
        )
        self.inference = Admission(
            self._batcher, settings.max_rows, self.require_ready, self._shadowing
        )
        self.budget = MemoryBudget(settings.max_queued_bytes)
        # Large bodies are decoded one at a time, since that takes many times their size.
        self.decoding_pool = ThreadPoolExecutor(1, "decoding")
        for problem in self.catalog.problems:
            log.warning("%s", problem)
        if self._deployment.failure:
            log.error("No prediction will be served. %s", self._deployment.failure)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        use_threads(1)  # Batches on the event loop are too short to share.
        if await unless_stopped(self.feedback.start()):
            self.monitor.start(fresh=False)
        else:
            self._interrupted = "It was told to stop before it had replayed the lab values."
        loops = self._watch(), self.feedback.run(), self._shadowing.run()
        tasks = [asyncio.create_task(each) for each in loops]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await self.monitor.stop()
            self._batcher.close()
            self.records.close()
            if self._fatal:
                os._exit(1)  # An orderly exit could hang in the failed driver.

    async def find(self, name: str | None, version: str | None) -> ServedModel:
        """Returns the version, after loading it if it is an idle one or has only just come."""
        try:
            model = self.catalog.find(name, version)
        except NotLoadedError:
            assert name is not None
            assert version is not None
            try:
                await asyncio.wait_for(self.demand.ask(name, version[:20]), _LOADING_SECONDS)
            except TimeoutError:
                raise BusyError("Models are still being loaded. Try again shortly.") from None
            own = self.catalog.versions_of(name)
            if version in own.cards and version not in own.loaded:
                raise BusyError("That version is not loaded yet. Try again shortly.") from None
            model = self.catalog.find(name, version)
        if version is not None:
            self.demand.used.add(model)
        return model

    async def describing(self, name: str, version: str | None) -> ServedModel:
        """Is `find`, but for a model with no version in service it returns the newest."""
        return await self.find(name, version) if version else self.catalog.versions_of(name).shown

    def _serve(self, catalog: Catalog) -> None:
        self.catalog, self._shadowing.candidates = catalog, catalog.shadows
        if self._worker is not None:
            loader = self._deployment.loader
            choices = replace(
                catalog.choices, shipped=loader.shipped, uses_folder=loader.uses_folder
            )
            self._worker.write(_CHOICES, choices)

    async def _watch(self) -> None:
        changed, refresh = False, self._deployment.loader.refresh
        with ThreadPoolExecutor(1, "reload", use_threads, (1,)) as pool:
            while True:
                wanted, looked = await self.demand.next_look(_WATCH_SECONDS)
                try:
                    self.monitor.refresh()
                    looking = pool.submit(refresh, self.catalog.choices, wanted)
                    if changed := await asyncio.wrap_future(looking) or changed:
                        changed = not await self._swap_catalog()
                except Exception:
                    log.exception("The model folder could not be checked")
                looked.set()

    async def _swap_catalog(self) -> bool:
        """Serves the loader's models, or returns False. Requests under way keep their own."""
        old, loader = self.catalog, self._deployment.loader
        new = Catalog(loader.models, self.settings.default_model, loader.problems, old.choices)
        await self.feedback.follow(new)
        for model in set(new) - set(old):
            corrected = (live := old.current.get(model.name)) and self.feedback.assets(live)
            if corrected and not self.feedback.has_replayed(model):
                return False  # The database is down, and the version would lack its offsets.
        self._serve(new)
        for problem in self.catalog.problems:
            if problem not in old.problems:
                log.warning("%s", problem)
        if new.current != old.current:
            serving = (f"{name} {model.version}" for name, model in new.current.items())
            log.info("Serving %s", ", ".join(serving) or "no version")
        return True

    def _exit_after_fatal_error(self, reason: str) -> None:
        """Fails the probes, answers what it has accepted, and exits so that it is restarted."""
        if self._fatal is None:
            self._fatal = reason
            log.critical("%s", reason)
            loop = asyncio.get_running_loop()
            loop.call_later(1, os.kill, os.getpid(), signal.SIGTERM)
            loop.call_later(10, os._exit, 1)

    @property
    def _failure(self) -> str | None:
        return self._fatal or self._deployment.failure or self._interrupted

    @property
    def problems(self) -> list[str]:
        """What is wrong with single models, while the others serve."""
        return [*self.catalog.problems, *self.feedback.failures.values()]

    def require_live(self) -> None:
        if self._fatal:
            raise NotReadyError(self._fatal)

    def why_not_ready(self, model: ServedModel | None = None) -> str | None:
        """Says why this model, or else any, must not answer. Only ops that it calls count."""
        wrong, plugins = self.monitor.wrong_forward, self._deployment.loader.plugins
        if self._failure or not (wrong or plugins.wrong):
            return self._failure
        models = [model] if model else list(self.catalog)
        ops = sorted({*(op for _, op in wrong), *plugins.wrong})
        used = [op for op in ops if any(m.uses(op) for m in models)]
        return " ".join(f"{op} failed its forward check." for op in used) or None

    def require_ready(self, model: ServedModel | None = None) -> None:
        if reason := self.why_not_ready(model):
            raise NotReadyError(reason)

    def status(self) -> tuple[Status, str | None]:
        report = self.monitor.latest
        failures = [
            self._failure,
            report.reason if report and report.status == "failed" else None,
        ]
        if reason := " ".join(filter(None, failures)) or self.why_not_ready():
            return "failed", reason
        left_out = [
            f"{name} is served without its path {path}: {found.problem}."
            for name, model in self.catalog.current.items()
            for path, found in model.report.paths.items()
            if found.problem
        ]
        reasons = self._deployment.fallback, *left_out, report.reason if report else None
        lesser = " ".join(filter(None, reasons))
        return "degraded" if lesser else "ok", lesser or None

    async def report(self, *, fresh: bool = False) -> Report:
        """Returns the diagnostics, with what start-up found folded into their status."""
        report = await self.monitor.report(fresh=fresh)
        status, reason = self.status()
        rows = self.metrics.rows_by_device()
        models = {
            name: replace(own.shown.report, rows=rows.get(name, {}))
            for name, own in self.catalog.versions.items()
        }
        return replace(report, status=status, reason=reason, models=models)

    async def op_report(self, name: str) -> OpHealth:
        known = dict.fromkeys(OPS)
        if name in known or plugin_modules():
            report = await self.report()
            known |= dict.fromkeys(report.ops)
        if name not in known:
            raise NotFoundError(f"There is no op {name[:64]!r}. The ops are {', '.join(known)}.")
        if name not in report.ops:  # The diagnostics crashed.
            raise NotReadyError(report.reason)
        failures, fallback = failures_of(name, report.ops[name]), self._deployment.fallback
        if on_cpu := report.cpu_ops.get(name):
            failures += cpu_failures({name: on_cpu})
        if self._failure and any(model.uses(name) for model in self.catalog):
            failures.append(self._failure)
        return OpHealth(
            **vars(report.ops[name]),
            op=name,
            status="failed" if failures else "degraded" if fallback else "ok",
            reason=" ".join(failures) or fallback,
            device=report.device,
            checked_at=report.checked_at,
        )
