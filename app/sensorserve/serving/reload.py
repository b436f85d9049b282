"""Keeps the served catalog in step with the model folder, and loads old versions on demand."""

import asyncio
import contextlib
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from sensorserve.errors import BusyError
from sensorserve.inference.backends.device import use_threads
from sensorserve.inference.served_model import ServedModel
from sensorserve.registry.catalog import Catalog, NotLoadedError
from sensorserve.serving.lab.service import LabService
from sensorserve.serving.shadow import ShadowScorer
from sensorserve.serving.startup import PINNED_FILE, Deployment
from sensorserve.serving.worker import Worker

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_LOADING_SECONDS = 30  # How long a request waits for its version to load.
_IDLE_SECONDS = 60  # A version that was asked for by number is unloaded after so long unused.
_MAX_REQUESTED = 1024  # Numbers that do not exist count too, until the next poll.


class Reloader:
    """Holds the catalog that is being served, and replaces it when the folder changes."""

    def __init__(
        self, deployment: Deployment, lab: LabService, scorer: ShadowScorer, worker: Worker | None
    ) -> None:
        self.used: set[ServedModel] = set()  # Versions used by number since the last poll.
        self._watcher, self._lab = deployment.watcher, lab
        self._scorer, self._worker = scorer, worker
        self._last_used: dict[tuple[str, str], float] = {}
        self._requested: set[tuple[str, str]] = set()
        self._poll_now, self._polled = asyncio.Event(), asyncio.Event()
        self._serve(deployment.catalog, known_problems=[])

    async def find(self, name: str | None, version: str | None) -> ServedModel:
        """Returns the version named or the live one, after loading it if need be."""
        if name is None or version is None:  # A live version is always loaded.
            return self.catalog.find(name)
        try:
            model = self.catalog.find(name, version)
        except NotLoadedError:
            model = await self._load(name, version)
        self.used.add(model)
        return model

    async def describing(self, name: str, version: str | None) -> ServedModel:
        """Returns what `find` does, or the newest version of a model that has no live one."""
        if version:
            return await self.find(name, version)
        return self.catalog.versions_of(name).described

    async def run(self) -> None:
        """Polls the folder until it is cancelled."""
        changed = False  # It stays set until a swap succeeds.
        with ThreadPoolExecutor(1, "reload", use_threads, (1,)) as pool:
            while True:
                await asyncio.sleep(_POLL_SECONDS / 20)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._poll_now.wait(), _POLL_SECONDS)
                polled, self._polled = self._polled, asyncio.Event()
                try:
                    poll = pool.submit(self._watcher.refresh, self.catalog.pinned, self._wanted())
                    if changed := await asyncio.wrap_future(poll) or changed:
                        changed = not await self._swap_catalog()
                except Exception:
                    log.exception("The model folder could not be checked")
                polled.set()

    async def _load(self, name: str, version: str) -> ServedModel:
        if len(self._requested) < _MAX_REQUESTED:
            self._requested.add((name, version[:20]))
        self._poll_now.set()
        try:
            await asyncio.wait_for(self._polled.wait(), _LOADING_SECONDS)
        except TimeoutError:
            raise BusyError("Models are still being loaded. Try again shortly.") from None
        versions = self.catalog.versions_of(name)
        if version in versions.cards and version not in versions.loaded:
            raise BusyError("That version is not loaded yet. Try again shortly.")
        return self.catalog.find(name, version)

    def _wanted(self) -> set[tuple[str, str]]:
        """Returns the versions that were requested since the last poll, or used lately."""
        now, requested, self._requested = time.monotonic(), self._requested, set()
        self._last_used |= {(model.name, model.version): now for model in self.used}
        self._last_used = {k: t for k, t in self._last_used.items() if now - t < _IDLE_SECONDS}
        self.used.clear()
        self._poll_now.clear()
        return requested | self._last_used.keys()

    async def _swap_catalog(self) -> bool:
        """Serves the watcher's models, or returns False. Requests under way keep their own."""
        old = self.catalog
        new = Catalog(self._watcher.models, None, self._watcher.problems, old.pinned)
        await self._lab.follow(new)
        for model in set(new) - set(old):
            corrected = (live := old.live.get(model.name)) and self._lab.assets(live)
            if corrected and not self._lab.has_replayed(model):
                return False  # The database is down, and the version would lack its corrections.
        self._serve(new, old.problems)
        if new.live != old.live:
            serving = (f"{name} {model.version}" for name, model in new.live.items())
            log.info("Serving %s", ", ".join(serving) or "no version")
        return True

    def _serve(self, catalog: Catalog, known_problems: list[str]) -> None:
        self.catalog, self._scorer.shadows = catalog, catalog.shadows
        for problem in catalog.problems:
            if problem not in known_problems:
                log.warning("%s", problem)
        if self._worker is not None:
            shipped, uses_folder = self._watcher.shipped, self._watcher.uses_folder
            pinned = replace(catalog.pinned, shipped=shipped, uses_folder=uses_folder)
            self._worker.write(PINNED_FILE, pinned)
