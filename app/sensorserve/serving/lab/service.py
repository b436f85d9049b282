"""Keeps the served models' corrections in step with the database.

Predictions only read `assets`. All else runs in threads, so they never wait for the database.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakSet

from sensorserve.feedback.correction.replay import AssetState
from sensorserve.feedback.observation import Controls, Observation, Position, Selection
from sensorserve.feedback.storage.location import StoreError, database_lost, locate
from sensorserve.inference.backends.device import use_threads
from sensorserve.inference.pipeline import NO_CORRECTION, Correction, Corrections, NoCorrection
from sensorserve.inference.served_model import ServedModel
from sensorserve.registry.catalog import Catalog
from sensorserve.serving.lab.replay_queue import Key, ReplayQueue
from sensorserve.serving.worker import Worker
from sensorserve.settings import Settings

if TYPE_CHECKING:
    from sensorserve.feedback.storage.observations import ControlChange, ObservationStore, Page

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_REPORT_SECONDS = 2
_FILE_MADE = "database-made.json"  # Among the workers' shared files, once the SQLite file exists.
_TIMEOUT_SECONDS = 10  # Longer than the database's own waits, whose errors say more.
_UNLOADED = NoCorrection("The lab values cannot be loaded just now, so no correction is applied.")

_T = TypeVar("_T")


class LabService:
    """Stores and lists lab values, and polls for those that other workers have stored."""

    def __init__(self, settings: Settings, catalog: Catalog, worker: Worker | None) -> None:
        self._max_assets, self._catalog, self._worker = settings.max_assets, catalog, worker
        self._url, self._file = locate(settings.database.get_secret_value())
        self._store: ObservationStore | None = None
        if self._file is None:
            self.store()  # A bad URL stops the start.
        self._queue = ReplayQueue()
        self._loaded = WeakSet[ServedModel]()
        self._is_configured = "database" in settings.model_fields_set
        self._read_problem: str | None = None
        self._write_problem: str | None = None  # A full disk fails only the writes.
        self._writer = ThreadPoolExecutor(1, "feedback", use_threads, (1,))
        self._reader = ThreadPoolExecutor(1, "listing")

    @property
    def problem(self) -> str | None:
        """Why the database cannot be read or written just now, if it cannot."""
        return self._read_problem or self._write_problem

    @property
    def failures(self) -> dict[tuple[ServedModel, str], str]:
        """Why the lab values of a model and asset could not be replayed."""
        return self._queue.progress.failures

    def assets(self, model: ServedModel) -> dict[str, AssetState]:
        """Returns the version's correction for each asset. Another thread may change the dict."""
        return self._queue.states.get(model) or {}

    def corrections(self, model: ServedModel) -> Corrections:
        """Returns what predictions take: each asset's correction, or the reason for having none."""
        states, failures, is_loaded = self.assets(model), self.failures, model in self._loaded

        def of(asset: str) -> Correction:
            if state := states.get(asset):
                return state
            if is_loaded and not (failures and (model, asset) in failures):
                return NO_CORRECTION
            return NO_CORRECTION if all(c.is_discrete for c in model.card.outputs) else _UNLOADED

        return of

    def has_loaded(self, model: ServedModel) -> bool:
        """Returns whether the version has at some time had all of its corrections."""
        return model in self._loaded

    def not_applied(self, model: ServedModel, observation: Observation) -> dict[str, str]:
        """Returns the outputs whose value this version does not apply, and why."""
        state = self.assets(model).get(observation.asset)
        return state.not_applied(observation) if state and not observation.withdrawn else {}

    async def start(self) -> None:
        """Migrates the database, however long that takes, and replays it."""
        with contextlib.suppress(StoreError):  # The first poll meets it again, and reports it.
            if not self.has_no_file():
                await asyncio.wrap_future(self._writer.submit(self.store().prepare))
        await self.follow(self._catalog)

    async def follow(self, catalog: Catalog) -> None:
        """Gives the catalog's new versions their corrections. Call it before they serve."""
        self._catalog, reported = catalog, time.monotonic()
        await self._poll()
        while (left := self._queue.progress.assets_left) and not self._read_problem:
            if time.monotonic() > reported + _REPORT_SECONDS:
                reported = time.monotonic()
                log.info("Replaying lab values: %d assets are left", left)
            await self._poll()

    def has_replayed(self, model: ServedModel) -> bool:
        """Returns whether this version has its corrections, and so may replace one that does."""
        progress = self._queue.progress
        return model in progress.known and not (self._read_problem and model in progress.waiting)

    async def run(self) -> None:
        """Polls the database until it is cancelled."""
        try:
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                await self.follow(self._catalog)
        finally:
            for pool in (self._writer, self._reader):
                pool.shutdown(wait=False, cancel_futures=True)

    async def add(self, model: str, observation: Observation) -> Observation | None:
        """Stores the observation, or returns the one that already has its id."""
        key = model, observation.asset
        return await self.write(lambda store: store.add(model, observation, self._max_assets), key)

    async def withdraw(self, model: str, key: str, reason: str | None) -> Observation | None:
        """Withdraws the observation with this id and returns it, or None if there is none."""
        if self.has_no_file():
            return None
        return await self.write(lambda store: store.withdraw(model, key, reason))

    async def control(self, model: str, asset: str, change: "ControlChange") -> Controls:
        """Changes an asset's controls, and returns the new ones once they are in effect."""
        limit, key = self._max_assets, (model, asset)
        return await self.write(lambda store: store.control(model, asset, change, limit), key)

    async def replayed_revision(self, key: Key) -> int:
        """Returns a revision of the database up to which this asset has now been replayed."""
        revision = await in_thread(self._writer, lambda: self.store().revision())
        await self._poll(key)
        return revision

    async def make_file(self) -> None:
        """Makes the SQLite file if there is none, in the one thread that may."""
        if self._store is None:
            await self.write(lambda store: store.prepare())

    async def page(
        self, selection: Selection, after: Position | None, limit: int, *, oldest_first: bool
    ) -> "Page":
        """Returns up to `limit` observations that follow the position `after`."""

        def read() -> "Page":
            return self.store().page(selection, after, limit, oldest_first=oldest_first)

        return [] if self.has_no_file() else await in_thread(self._reader, read)

    def has_no_file(self) -> bool:
        """Returns whether there is no SQLite file yet. The first write makes it."""
        if self._store is not None or self._file is None or os.path.exists(self._file):  # noqa: PTH110
            return False
        if self._worker and self._worker.read(_FILE_MADE, bool):
            raise database_lost(self._file)  # Another worker had it open.
        return True

    def store(self) -> "ObservationStore":
        """Returns the store, which is opened on first use. Its calls block."""
        if self._store is None:
            existed = self._file is not None and not self.has_no_file()  # Before the slow import.
            from sensorserve.feedback.storage.observations import ObservationStore

            self._store = ObservationStore(self._url, existed=existed)
        return self._store

    async def write(self, change: "Callable[[ObservationStore], _T]", key: Key | None = None) -> _T:
        """Changes the database, and replays that before it returns, the asset `key` first."""
        if self._read_problem:
            raise StoreError(self._read_problem)
        try:
            result = await in_thread(self._writer, lambda: change(self.store()))
        except StoreError as error:
            self._write_problem = str(error)
            raise
        self._write_problem = None
        await self._poll(key)
        return result

    async def _poll(self, first: Key | None = None) -> None:
        def catch_up() -> None:
            self._queue.catch_up(self.store(), self._catalog, first)
            if self._worker and self._file and not self._worker.read(_FILE_MADE, bool):
                self._worker.write(_FILE_MADE, True)
            if self._write_problem:
                with contextlib.suppress(StoreError):
                    self.store().try_writing()
                    self._write_problem = None

        problem = None
        try:
            if not self.has_no_file():
                await in_thread(self._writer, catch_up)
                self._loaded |= self._queue.progress.known - self._queue.progress.waiting
            elif self._file:
                if self._is_configured and not os.access(self._file.parent, os.W_OK):
                    problem = f"The database's folder, {self._file.parent}, is absent or read-only."
                if os.access(self._file.parent, os.X_OK):  # Or the file may be on a lost volume.
                    self._loaded |= set(self._catalog)
        except StoreError as error:
            problem = str(error)
        except Exception as error:
            problem = f"The lab values could not be replayed: {error!r}"
        if problem and not self._read_problem:
            log.error("Predictions go on with the corrections that are loaded. %s", problem)
        elif self._read_problem and not problem:
            log.info("The database answers again")
        self._read_problem = problem


async def in_thread(pool: ThreadPoolExecutor, work: Callable[[], _T]) -> _T:
    """Runs a database call in the pool. It raises StoreError if that takes too long."""
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            return await asyncio.wrap_future(pool.submit(work))
    except TimeoutError:
        raise StoreError(f"The database did not answer within {_TIMEOUT_SECONDS} s.") from None
