"""Keeps the served models' corrections in step with the database.

Predictions only read `assets`. All else runs in threads, so they never wait for the database.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import starmap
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
        self._max_assets, self._worker = settings.max_assets, worker
        self._served = self._followed = frozenset(catalog)
        self._unreplayed = set(catalog)  # Followed, and with neither corrections nor an outage yet.
        self._has_work, self._turn_ended = asyncio.Event(), asyncio.Event()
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
            return _UNLOADED if any(c.is_quantity for c in model.card.outputs) else NO_CORRECTION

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
        await self._catch_up()

    def follow(self, served: Iterable[ServedModel], coming: Iterable[ServedModel]) -> None:
        """Keeps these versions up to date. No write waits for a coming one's first pass."""
        self._served, before = frozenset(served), self._followed
        self._followed = self._served.union(coming)
        self._unreplayed = self._unreplayed & self._followed | self._followed - before
        if self._unreplayed:
            self._has_work.set()

    def is_replaying(self, model: ServedModel) -> bool:
        """Returns whether the version has yet to get its corrections, or to meet an outage."""
        return model not in self._followed or (model in self._unreplayed and not self._read_problem)

    def has_replayed(self, model: ServedModel) -> bool:
        """Returns whether this version has its corrections, and so may replace one that does."""
        progress = self._queue.progress
        is_behind = model in progress.unfinished or (
            self._read_problem and model in progress.waiting
        )
        return model in progress.known and not is_behind

    async def next_turn(self) -> None:
        """Returns once the replays have had another turn."""
        await self._turn_ended.wait()

    async def run(self) -> None:
        """Polls the database until it is cancelled."""
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await self._has_work.wait()
                self._has_work.clear()
                await self._catch_up()
        finally:
            for pool in (self._writer, self._reader):
                pool.shutdown(wait=False, cancel_futures=True)

    async def _catch_up(self) -> None:
        reported = time.monotonic()
        await self._poll()
        while (left := self._queue.progress.assets_left) and not self._read_problem:
            if time.monotonic() > reported + _REPORT_SECONDS:
                reported = time.monotonic()
                log.info("Replaying lab values: %d assets are left", left)
            await self._poll()

    async def add(self, model: str, observation: Observation) -> Observation | None:
        """Stores the observation, or returns the one that already has its id."""
        key = model, observation.asset
        return await self.write(lambda store: store.add(model, observation, self._max_assets), key)

    async def withdraw(self, model: str, key: str, reason: str | None) -> Observation | None:
        """Withdraws the observation with this id and returns it, or None if there is none."""
        return await self._change(model, lambda store: store.withdraw(model, key, reason))

    async def restore(self, model: str, key: str, when: datetime | None) -> Observation | None:
        """Puts a withdrawn observation back and returns it, or None if there is none."""
        limit = self._max_assets
        return await self._change(model, lambda store: store.restore(model, key, when, limit))

    async def _change(
        self, model: str, change: "Callable[[ObservationStore], Observation | None]"
    ) -> Observation | None:
        if self.has_no_file():
            return None
        if observation := await self.write(change):
            await self._replay((model, observation.asset))
        return observation

    async def control(self, model: str, asset: str, change: "ControlChange") -> Controls:
        """Changes an asset's controls, and returns the new ones once they are in effect."""
        limit, key = self._max_assets, (model, asset)
        return await self.write(lambda store: store.control(model, asset, change, limit), key)

    async def replayed_revision(self, key: Key) -> int:
        """Returns a revision of the database up to which this asset has now been replayed."""
        revision = await in_thread(self._writer, lambda: self.store().revision())
        await self._replay(key)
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
        """Changes the database, and replays the asset `key` before it returns."""
        if self._read_problem:
            raise StoreError(self._read_problem)
        try:
            result = await in_thread(self._writer, lambda: change(self.store()))
        except StoreError as error:
            self._write_problem = str(error)
            raise
        self._write_problem = None
        await (self._replay(key) if key else self._poll())
        return result

    async def _replay(self, key: Key) -> None:
        """Returns once no version can serve without all that is now stored for this asset."""
        turn, oldest = await self._poll(key)
        while oldest is not None and oldest <= turn and not self._read_problem:
            _, oldest = await self._poll(key)

    def _awaited(self, key: Key | None) -> list[tuple[ServedModel, str]]:
        """Pairs the asset with each version that serves, or is about to."""
        return [
            (model, key[1])
            for model in self._followed
            if key and model.name == key[0]
            if model in self._served or self._queue.is_past_first_pass(model)
        ]

    async def _poll(self, key: Key | None = None) -> tuple[int, int | None]:
        """Takes a turn. Returns its number, and that of the earliest since which `key` waits."""
        turn, oldest, models = 0, None, self._followed

        def catch_up() -> None:
            nonlocal turn, oldest, models
            self._queue.catch_up(self.store(), models := self._followed, self._awaited(key))
            turn = self._queue.progress.turn
            since = starmap(self._queue.waits_since, self._awaited(key))
            oldest = min(filter(None, since), default=None)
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
                replayed = models & self._queue.progress.known - self._queue.progress.unfinished
                self._loaded |= replayed
                self._unreplayed -= replayed
            elif self._file:
                self._unreplayed.clear()
                if self._is_configured and not os.access(self._file.parent, os.W_OK):
                    problem = f"The database's folder, {self._file.parent}, is absent or read-only."
                if os.access(self._file.parent, os.X_OK):  # Or the file may be on a lost volume.
                    self._loaded |= models
        except StoreError as error:
            problem = str(error)
        except Exception as error:
            problem = f"The lab values could not be replayed: {error!r}"
        if problem and not self._read_problem:
            log.error("Predictions go on with the corrections that are loaded. %s", problem)
        elif self._read_problem and not problem:
            log.info("The database answers again")
        self._read_problem = problem
        self._turn_ended.set()
        self._turn_ended.clear()
        return turn, oldest


async def in_thread(pool: ThreadPoolExecutor, work: Callable[[], _T]) -> _T:
    """Runs a database call in the pool. It raises StoreError if that takes too long."""
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            return await asyncio.wrap_future(pool.submit(work))
    except TimeoutError:
        raise StoreError(f"The database did not answer within {_TIMEOUT_SECONDS} s.") from None
