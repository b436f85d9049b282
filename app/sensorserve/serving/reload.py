"""Keeps the served catalog in step with the model folder, and loads old versions on demand."""

import asyncio
import contextlib
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from sensorserve.errors import BusyError
from sensorserve.inference.backends.device import use_threads
from sensorserve.inference.served_model import ServedModel
from sensorserve.registry.catalog import Catalog, NotLoadedError, StillLoadingError, Versions
from sensorserve.registry.loads import Loading
from sensorserve.serving.lab.service import LabService
from sensorserve.serving.shadow import ShadowScorer
from sensorserve.serving.startup import PINNED_FILE, Deployment
from sensorserve.serving.worker import Worker

log = logging.getLogger(__name__)

_POLL_SECONDS, _PAUSE_SECONDS = 0.25, 0.02  # Between looks at the folder: most and least.
_LOADING_SECONDS = 30  # How long a request waits for its version to load.
_SLOW_SECONDS = 60  # A load that takes longer makes the service degraded.
_IDLE_SECONDS = 60  # A version that was asked for by number is unloaded after so long unused.
_MAX_REQUESTED = 1024  # Numbers that do not exist count too, until the next poll.

_T = TypeVar("_T")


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
        self._found = deployment.catalog  # What the watcher has, which may lack its corrections.
        self._found_more = asyncio.Event()
        self._replaying: dict[ServedModel, Loading] = {}
        self._serve(deployment.catalog, known_problems=[])

    @property
    def stalled(self) -> list[str]:
        """A message for each load that is taking very long, and each plug-in that hangs."""
        slow = (load for load in self.catalog.loading if load.seconds > _SLOW_SECONDS)
        return [*(load.describe() for load in slow), *self._watcher.plugins.hung]

    async def find(self, name: str | None, version: str | None) -> ServedModel:
        """Returns the version named or the live one, after loading it if need be."""
        if name is None or version is None:  # A live version is always loaded.
            return self.catalog.find(name)
        try:
            model = self.catalog.find(name, version)
        except (NotLoadedError, StillLoadingError):
            self.catalog.versions_of(name)  # No request waits for a model's first version.
            model = await self._load(name, version)
        self.used.add(model)
        return model

    async def describing(self, name: str, version: str | None) -> ServedModel:
        """Returns what `find` does, or the newest version of a model that has no live one."""
        if version:
            return await self.find(name, version)
        return self.catalog.versions_of(name).described

    async def run(self) -> None:
        """Polls the folder until it is cancelled. Loads and replays go on beside that."""
        loop, pool = asyncio.get_running_loop(), ThreadPoolExecutor(1, "reload", use_threads, (1,))

        def poll_now() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._poll_now.set)

        self._watcher.loads.on_done = poll_now
        swapping = asyncio.create_task(self._swap_once_replayed())
        try:
            while True:
                await asyncio.sleep(_PAUSE_SECONDS)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await self._poll_now.wait()
                polled, self._polled = self._polled, asyncio.Event()
                try:
                    await self._poll(pool)
                except Exception:
                    log.exception("The model folder could not be checked")
                polled.set()
        finally:
            swapping.cancel()
            pool.submit(self._watcher.loads.cancel_all)
            pool.shutdown(wait=False)

    async def _poll(self, pool: ThreadPoolExecutor) -> None:
        watcher, pinned = self._watcher, self.catalog.pinned
        replaying = {(model.name, model.version) for model in self._replaying}
        refresh = pool.submit(watcher.refresh, pinned, self._wanted(), replaying)
        if await asyncio.wrap_future(refresh):
            self._found = Catalog(watcher.models, None, watcher.problems, pinned, watcher.loading)
            self._swap_catalog()
            self._found_more.set()

    async def _swap_once_replayed(self) -> None:
        while await self._found_more.wait():
            self._found_more.clear()
            while self._replaying:
                await self._lab.next_turn()
                if any(map(self._may_serve, self._replaying)):
                    self._swap_catalog()

    async def _load(self, name: str, version: str) -> ServedModel:
        deadline = time.monotonic() + _LOADING_SECONDS
        while True:
            if len(self._requested) < _MAX_REQUESTED:
                self._requested.add((name, version[:20]))
            self._poll_now.set()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._polled.wait(), deadline - time.monotonic())
            try:
                if version not in (versions := self.catalog.versions_of(name)).loaded:
                    self.catalog.refuse_if_loading(name, version)
                    if version in versions.cards:
                        raise BusyError("That version is not loaded yet. Try again shortly.")
                return self.catalog.find(name, version)
            except BusyError:
                is_held = any(m.name == name and m.version == version for m in self._replaying)
                if time.monotonic() >= deadline or (is_held and self._lab.problem):
                    raise
            await asyncio.sleep(_PAUSE_SECONDS)

    def _wanted(self) -> set[tuple[str, str]]:
        """Returns the versions that were requested since the last poll, or used lately."""
        now, requested, self._requested = time.monotonic(), self._requested, set()
        self._last_used |= {(model.name, model.version): now for model in self.used}
        loading = {(load.name, load.version) for load in self.catalog.loading}
        self._last_used |= dict.fromkeys(loading & (requested | self._last_used.keys()), now)
        self._last_used = {k: t for k, t in self._last_used.items() if now - t < _IDLE_SECONDS}
        self.used.clear()
        self._poll_now.clear()
        return requested | self._last_used.keys()

    def _may_serve(self, model: ServedModel) -> bool:
        """Returns whether the version has its corrections, or none can be had or would be lost."""
        if self._lab.is_replaying(model):
            return False
        live = self.catalog.live.get(model.name, model)
        # Its own are from when it last served, and may have been withdrawn since.
        corrected = self._lab.assets(live) or self._lab.assets(model)
        return not corrected or self._lab.has_replayed(model)

    def _without_waiting(self, name: str, found: Versions) -> Versions | None:
        """Returns what may serve of a model now. The old live version stays until the new may."""
        loaded = {v: model for v, model in found.loaded.items() if model not in self._replaying}
        old, live_waits = self.catalog.versions.get(name), found.live in self._replaying
        if not loaded or (live_waits and not (old and old.live)):
            return old
        before = self.catalog.pinned.version_cards
        unready = {v for v in found.loaded.keys() - loaded if f"{name}/{v}" not in before}
        cards = {version: card for version, card in found.cards.items() if version not in unready}
        if old and live_waits:
            kept = {model.version: model for model in (old.live, old.shadow) if model}
            cards |= {version: model.card for version, model in kept.items()}
            return replace(old, cards=_by_number(cards), loaded=_by_number(loaded | kept))
        shadow = None if found.shadow in self._replaying else found.shadow
        return replace(found, cards=cards, loaded=loaded, shadow=shadow)

    def _swap_catalog(self) -> None:
        """Serves each model that is ready. Requests under way keep their own."""
        old, found = self.catalog, self._found
        self._replaying = {
            m: self._replaying.get(m) or Loading(m.name, m.version, "its lab values")
            for m in sorted(set(found) - set(old), key=lambda m: (m.name, int(m.version)))
            if not self._may_serve(m)
        }
        models = {
            name: ready
            for name, versions in found.versions.items()
            if (ready := self._without_waiting(name, versions))
        }
        loading = [*found.loading, *self._replaying.values()]
        new = Catalog(models or old.versions, None, found.problems, old.pinned, loading)
        self._lab.follow(set(new), coming=found)
        self._serve(new, old.problems)
        if new.live != old.live:
            serving = (f"{name} {model.version}" for name, model in new.live.items())
            log.info("Serving %s", ", ".join(serving) or "no version")

    def _serve(self, catalog: Catalog, known_problems: list[str]) -> None:
        self.catalog, self._scorer.shadows = catalog, catalog.shadows
        for problem in catalog.problems:
            if problem not in known_problems:
                log.warning("%s", problem)
        if self._worker is not None:
            shipped, uses_folder = self._watcher.shipped, self._watcher.uses_folder
            pinned = replace(catalog.pinned, shipped=shipped, uses_folder=uses_folder)
            self._worker.write(PINNED_FILE, pinned)


def _by_number(versions: dict[str, _T]) -> dict[str, _T]:
    return {version: versions[version] for version in sorted(versions, key=int)}
