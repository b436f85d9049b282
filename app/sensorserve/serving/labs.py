"""Keeps the served models' offsets in step with the database.

Predictions only read `ServedModel.assets`. All else runs in threads, so they never wait for it.
"""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from sensorserve.errors import SensorserveError
from sensorserve.feedback.observation import Observation, StoreError
from sensorserve.feedback.replay import HISTORY, replay
from sensorserve.serving.batcher import use_threads
from sensorserve.serving.catalog import Catalog, ServedModel
from sensorserve.settings import Settings

if TYPE_CHECKING:
    from sensorserve.feedback.store import Place, Store

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_PATIENCE_SECONDS = 6  # Longer than the database's own waits, whose errors say more.
_START_SECONDS = 60

Result = TypeVar("Result")


class Labs:
    def __init__(self, settings: Settings, catalog: Catalog) -> None:
        self._max_assets, self._catalog = settings.max_assets, catalog
        self._url = settings.database.get_secret_value()
        if "://" not in self._url:
            self._url = f"sqlite:///{self._url}"
        self._file = _sqlite_file(self._url)
        self._store: Store | None = None
        if self._file is None:
            self._open()  # A bad URL stops the start.
        self._revision = 0
        self._replayed = weakref.WeakSet[ServedModel]()
        self._read_problem: str | None = None
        self._write_problem: str | None = None  # A full disk fails only the writes.
        self._writer = ThreadPoolExecutor(1, "labs", use_threads, (1,))
        self._reader = ThreadPoolExecutor(1, "listing")

    @property
    def problem(self) -> str | None:
        return self._read_problem or self._write_problem

    async def follow(self, catalog: Catalog) -> None:
        """Gives the catalog's new models their offsets. Call it before they serve."""
        self._catalog = catalog
        await self._poll(_PATIENCE_SECONDS if self._read_problem else _START_SECONDS)

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                await self._poll(_PATIENCE_SECONDS)
        finally:
            for pool in (self._writer, self._reader):
                pool.shutdown(wait=False, cancel_futures=True)

    async def add(self, model: str, observation: Observation) -> Observation | None:
        """Returns the observation that already has its id, if one does."""
        return await self._write(lambda: self._open().add(model, observation, self._max_assets))

    async def withdraw(self, model: str, key: str) -> Observation | None:
        return (
            None if self._unused() else await self._write(lambda: self._open().withdraw(model, key))
        )

    async def page(
        self,
        model: str,
        asset: str | None,
        after: "Place | None",
        limit: int,
        *,
        oldest_first: bool,
    ) -> "list[tuple[Place, Observation]]":
        def read() -> "list[tuple[Place, Observation]]":
            return self._open().page(model, asset, after, limit, oldest_first=oldest_first)

        return [] if self._unused() else await _within(_PATIENCE_SECONDS, self._reader, read)

    def _unused(self) -> bool:
        """The file is made by the first observation. Until then the service writes nothing."""
        return self._store is None and self._file is not None and not self._file.exists()

    def _open(self) -> "Store":
        if self._store is None:
            from sensorserve.feedback.store import Store

            self._store = Store(self._url)
        return self._store

    async def _write(self, change: Callable[[], Result]) -> Result:
        def change_and_apply() -> Result:
            result = change()
            with contextlib.suppress(StoreError):  # It is stored; the next poll will apply it.
                self._catch_up()
            return result

        try:
            if self._read_problem:
                raise StoreError(self._read_problem)
            return await _within(_PATIENCE_SECONDS, self._writer, change_and_apply)
        except StoreError as error:
            self._write_problem = str(error)
            raise

    async def _poll(self, seconds: float) -> None:
        before = self._read_problem
        try:
            if not self._unused():
                await _within(seconds, self._writer, self._catch_up)
            self._read_problem = None
        except StoreError as error:
            self._read_problem = str(error)
        except Exception as error:
            self._read_problem = f"The lab values could not be replayed: {error!r}"
        if self._read_problem and not before:
            log.error("Predictions go on with the last offsets. %s", self._read_problem)
        elif before and not self._read_problem:
            self._write_problem = None
            log.info("The database answers again")

    def _catch_up(self) -> None:
        store, catalog = self._open(), self._catalog
        models = [model for versions in catalog.versions.values() for model in versions.values()]
        revision, changed = store.changes(self._revision)
        if revision < self._revision:  # It was restored from a backup.
            self._replayed.clear()
        fresh = [model for model in models if model not in self._replayed]
        stale = {key: [*catalog.versions.get(key[0], {}).values()] for key in changed}
        stored = store.changes(0)[1] if fresh else []
        for model in fresh:
            for asset in {a for name, a in stored if name == model.name} | model.assets.keys():
                if model not in stale.setdefault((model.name, asset), []):
                    stale[model.name, asset].append(model)
        for (name, asset), versions in stale.items():
            latest = cache(partial(store.latest, name, asset, limit=HISTORY))
            for model in versions:
                history = {output: latest(output) for output in model.predictor.outputs}
                if any(history.values()):
                    model.assets[asset] = replay(model.predictor, history)
                else:
                    model.assets.pop(asset, None)
        if revision != self._revision:
            self._revision, self._write_problem = revision, None
        self._replayed.update(fresh)


async def _within(seconds: float, pool: ThreadPoolExecutor, work: Callable[[], Result]) -> Result:
    try:
        return await asyncio.wait_for(asyncio.wrap_future(pool.submit(work)), seconds)
    except TimeoutError:
        raise StoreError(f"The database did not answer within {seconds:g} s.") from None


def _sqlite_file(url: str) -> Path | None:
    if not url.startswith("sqlite:"):
        return None
    name = url.removeprefix("sqlite:///").partition("?")[0]
    if not url.startswith("sqlite:///") or name in ("", ":memory:"):
        raise SensorserveError("--database must name a file: lab values in memory would be lost.")
    return Path(name)
