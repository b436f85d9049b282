"""The interface that the MQTT and OPC UA connections share, and their reconnection."""

import asyncio
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from urllib.parse import SplitResult, urlsplit

from sensorserve.common.backoff import backoff_seconds
from sensorserve.feedback.prediction_record import Record
from sensorserve.model.card import ModelCard
from sensorserve.stream.plant import Plant, PlantError, check_addresses
from sensorserve.stream.spool.file import Spool
from sensorserve.stream.tags.lab_tags import LabTags, LabValue
from sensorserve.stream.tags.values import Tags

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 5
_PAUSE_SECONDS = 0.25, 5  # Before a reconnection: the first, and the longest.


class Link(ABC):
    """A connection to the plant, which updates `tags` with readings and publishes predictions."""

    def __init__(
        self, plant: Plant, url: str, spool: Spool, on_lab_value: Callable[[LabValue], None]
    ) -> None:
        check_addresses(plant)
        self._plant, self.url = plant, url
        self.tags = Tags(plant, spool, LabTags(plant, spool, on_lab_value))
        self.is_up = self._was_up = False
        self._card: ModelCard | None = None

    def use(self, card: ModelCard) -> None:
        """Takes the live version's columns. It raises PlantError if an output cannot hold one."""
        self._card, self.tags.labs.outputs = card, {column.name: column for column in card.outputs}
        self.tags.hold({column.name for column in card.inputs if column.steady})

    @abstractmethod
    def connected(self, *, is_check: bool = False) -> AbstractAsyncContextManager[None]:
        """Connects and subscribes. It raises PlantError for a fault that no retry would cure.

        A check writes nothing, and leaves a running stream's session alone.
        """

    @abstractmethod
    async def listen(self) -> None:
        """Takes readings until the connection is lost, and then raises."""

    @abstractmethod
    async def write(self, records: Mapping[str, Record]) -> None:
        """Writes each asset's `outputs`. If one is refused, its record's `reason` says so."""

    @abstractmethod
    async def write_heartbeat(self, address: str, count: int | None) -> None:
        """Writes the counter, which starts at 1. None says that the stream is stopping."""

    def report_bad_tag(self, message: str) -> None:
        """Raises PlantError on the first connection. Later it logs, so that other tags go on."""
        if not self._was_up:
            raise PlantError(message)
        log.error("%s", message)

    async def stay_connected(self) -> None:
        """Listens, and reconnects for ever. Only a PlantError on the first connection ends it."""
        retries, logged = 0, None
        while True:
            try:
                async with self.connected():
                    log.info("Connected to %s, for %d tags", self.url, len(self.tags.addresses))
                    self.is_up = self._was_up = True
                    retries, logged = 0, None
                    try:
                        self.tags.on_connect()
                        await self.listen()
                    finally:  # At once, since closing the connection may take seconds.
                        self.is_up = False
                        self.tags.on_disconnect()
            except Exception as error:  # The libraries raise many kinds.
                self.tags.on_disconnect()
                if isinstance(error, PlantError) and not self._was_up:
                    raise
                if (cause := error_text(error)) != logged:
                    log.warning("No connection to %s, so it will try again: %s", self.url, cause)
                logged = cause
            await asyncio.sleep(backoff_seconds(retries, *_PAUSE_SECONDS))
            retries += 1

    async def publish(self, records: Mapping[str, Record]) -> None:
        """Writes the records, or puts the cause in their `reason`. It keeps none for later."""
        problem = f"There is no connection to {self.url[:200]}."
        if self.is_up:
            try:
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    await self.write(records)
                return
            except Exception as error:
                problem = f"It could not be published: {error_text(error)[:400]}"
                log.warning("%s", problem)
        for record in records.values():
            record.reason = problem


def error_text(error: BaseException) -> str:
    """Returns the error's message, or its type if it has none."""
    return str(error) or type(error).__name__


def parse_url(section: str, url: str, *schemes: str) -> SplitResult:
    """Returns the parts of a section's URL. It must have one of the schemes, and no password."""
    if "@" in url:
        raise PlantError(f"[{section}] url has a login. Secrets come from the environment.")
    with suppress(ValueError):
        if (parts := urlsplit(url)).scheme in schemes and parts.hostname and parts.port != 0:
            return parts
    forms = " or ".join(f"{scheme}://HOST:PORT" for scheme in schemes)
    raise PlantError(f"[{section}] url must be like {forms}.")


def secret(section: str, name: str) -> str | None:
    """Returns a credential from the environment, such as SENSORSERVE_MQTT_PASSWORD."""
    return os.environ.get(f"SENSORSERVE_{section.upper()}_{name}") or None
