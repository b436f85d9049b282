"""Keeps the served models' offsets in step with the database.

Predictions only read `assets`. All else runs in threads, so they never wait for it.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from sensorserve.feedback.correction.replay import AssetState
from sensorserve.feedback.observation import Controls, Observation, Position, Selection
from sensorserve.feedback.storage.location import (
    StoreError,
    database_lost,
    database_url,
    sqlite_file,
)
from sensorserve.inference.backends.device import use_threads
from sensorserve.inference.served_model import ServedModel
from sensorserve.registry.catalog import Catalog
from sensorserve.serving.lab.replay_queue import Key, ReplayQueue
from sensorserve.serving.worker import Worker
from sensorserve.settings import Settings

if TYPE_CHECKING:
    from sensorserve.feedback.storage.observations import Store

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_REPORT_SECONDS = 2
_FILE_MADE = "database-made.json"  # Among the workers' shared files, once the SQLite file exists.
_PATIENCE_SECONDS = 10  # Longer than the database's own waits, whose errors say more.

Result = TypeVar("Result")


class LabService:
    """Stores and lists lab values, and polls for those that other workers have stored."""

    def __init__(self, settings: Settings, catalog: Catalog, worker: Worker | None) -> None:
        self._max_assets, self._catalog, self._worker = settings.max_assets, catalog, worker
        self._url = database_url(settings.database.get_secret_value())
        self._file = sqlite_file(self._url)
        self._store: Store | None = None
        if self._file is None:
            self.store()  # A bad URL stops the start.
        self._queue = ReplayQueue()
        self._chosen = "database" in settings.model_fields_set
        self._read_problem: str | None = None
        self._write_problem: str | None = None  # A full disk fails only the writes.
        self._writer = ThreadPoolExecutor(1, "feedback", use_threads, (1,))
        self._reader = ThreadPoolExecutor(1, "listing")

    @property
    def problem(self) -> str | None:
        return self._read_problem or self._write_problem

    @property
    def failures(self) -> dict[tuple[ServedModel, str], str]:
        """Why the lab values of a model and asset could not be replayed."""
        return self._queue.progress.failures

    def assets(self, model: ServedModel) -> dict[str, AssetState]:
        """Returns the version's correction for each asset. Another thread may change the dict."""
        return self._queue.states.get(model) or {}

    async def start(self) -> None:
        """Migrates the database, however long that takes, and replays it."""
        with contextlib.suppress(StoreError):  # The first poll meets it again, and reports it.
            if not self.has_no_file():
                await asyncio.wrap_future(self._writer.submit(self.store().prepare))
        await self.follow(self._catalog)

    async def follow(self, catalog: Catalog) -> None:
        """Gives the catalog's new models their offsets. Call it before they serve."""
        self._catalog, reported = catalog, time.monotonic()
        await self._poll()
        while (left := self._queue.progress.assets_left) and not self._read_problem:
            if time.monotonic() > reported + _REPORT_SECONDS:
                reported = time.monotonic()
                log.info("Replaying lab values: %d assets are left", left)
            await self._poll()

    def has_replayed(self, model: ServedModel) -> bool:
        progress = self._queue.progress
        return model in progress.known and not (self._read_problem and model in progress.waiting)

    async def run(self) -> None:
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
        return await self._write(lambda store: store.add(model, observation, self._max_assets), key)

    async def withdraw(self, model: str, key: str, reason: str | None) -> Observation | None:
        if self.has_no_file():
            return None
        return await self._write(lambda store: store.withdraw(model, key, reason))

    async def control(
        self, model: str, asset: str, change: Callable[[Controls, int], Controls]
    ) -> Controls:
        limit, key = self._max_assets, (model, asset)
        return await self._write(lambda store: store.control(model, asset, change, limit), key)

    async def make_file(self) -> None:
        """Makes the SQLite file if there is none, in the one thread that may."""
        if self._store is None:
            await self._write(lambda store: store.prepare())

    async def page(
        self, selection: Selection, after: Position | None, limit: int, *, oldest_first: bool
    ) -> list[tuple[Position, Observation]]:
        def read() -> list[tuple[Position, Observation]]:
            return self.store().page(selection, after, limit, oldest_first=oldest_first)

        return [] if self.has_no_file() else await in_thread(self._reader, read)

    def has_no_file(self) -> bool:
        """Returns whether there is no SQLite file yet. The first write makes it."""
        if self._store is not None or self._file is None or os.path.exists(self._file):  # noqa: PTH110
            return False
        if self._worker and self._worker.read(_FILE_MADE, bool):
            raise database_lost(self._file)  # This worker replaces one that had it open.
        return True

    def store(self) -> "Store":
        if self._store is None:
            existed = self._file is not None and not self.has_no_file()  # The import is slow.
            from sensorserve.feedback.storage.observations import Store

            self._store = Store(self._url, existed=existed)
        return self._store

    async def _write(self, change: "Callable[[Store], Result]", key: Key | None = None) -> Result:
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
            elif self._chosen and self._file and not os.access(self._file.parent, os.W_OK):
                problem = f"The database's folder, {self._file.parent}, is absent or read-only."
        except StoreError as error:
            problem = str(error)
        except Exception as error:
            problem = f"The lab values could not be replayed: {error!r}"
        if problem and not self._read_problem:
            log.error("Predictions go on with the last offsets. %s", problem)
        elif self._read_problem and not problem:
            log.info("The database answers again")
        self._read_problem = problem


async def in_thread(pool: ThreadPoolExecutor, work: Callable[[], Result]) -> Result:
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            return await asyncio.wrap_future(pool.submit(work))
    except TimeoutError:
        raise StoreError(f"The database did not answer within {_PATIENCE_SECONDS} s.") from None
