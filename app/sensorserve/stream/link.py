"""What a stream needs of a plant's protocol, and how it stays connected."""

import asyncio
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from urllib.parse import SplitResult, urlsplit

from sensorserve.common.backoff import backoff_seconds
from sensorserve.feedback.prediction_record import Record
from sensorserve.stream.plant import PlantError
from sensorserve.stream.tags import Tags

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 5
_PAUSE_SECONDS = 0.25, 5  # The first, and the longest.


class Link(ABC):
    """One connection to the plant, which gives `tags` its readings and takes the predictions."""

    def __init__(self, url: str, tags: Tags) -> None:
        self.url, self.tags, self.is_up, self._has_worked = url, tags, False, False

    @abstractmethod
    def connected(self) -> AbstractAsyncContextManager[None]:
        """Connects and subscribes. It raises PlantError for what trying again would not mend."""

    @abstractmethod
    async def listen(self) -> None:
        """Takes readings until the connection is lost, and then raises."""

    @abstractmethod
    async def write(self, records: Mapping[str, Record]) -> None:
        """Writes each asset's mapped outputs, and nothing else. A refusal becomes its `reason`."""

    def refuse(self, mistake: str) -> None:
        """Stops the start. Later, one tag that has gone must not cost every asset its outputs."""
        if not self._has_worked:
            raise PlantError(mistake)
        log.error("%s", mistake)

    async def keep_up(self) -> None:
        """Reconnects for ever. Only before its first success is a refusal taken as our mistake."""
        retries, reported = 0, None
        while True:
            try:
                async with self.connected():
                    log.info("Connected to %s, for %d tags", self.url, len(self.tags.addresses))
                    self.is_up = self._has_worked = True
                    retries, reported = 0, None
                    try:
                        self.tags.listen()
                        await self.listen()
                    finally:
                        self.is_up = False
                        self.tags.forget()
            except Exception as error:  # The libraries raise many kinds.
                self.tags.forget()
                if isinstance(error, PlantError) and not self._has_worked:
                    raise
                if reported != (reported := describe(error)):
                    log.warning("No connection to %s, so it will try again: %s", self.url, reported)
            await asyncio.sleep(backoff_seconds(retries, *_PAUSE_SECONDS))
            retries += 1

    async def publish(self, records: Mapping[str, Record]) -> None:
        """Nothing is kept for a connection that is down: by then it would be old."""
        problem = f"There is no connection to {self.url[:200]}."
        if self.is_up:
            try:
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    return await self.write(records)
            except Exception as error:
                problem = f"It could not be published: {describe(error)[:400]}"
                log.warning("%s", problem)
        for record in records.values():
            record.reason = problem
        return None


def describe(error: BaseException) -> str:
    return str(error) or type(error).__name__


def parse_url(section: str, url: str, *schemes: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in schemes and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if "@" in url:
        raise PlantError(
            f"[{section}] url has a user or a password. Secrets come from the environment."
        )
    if not is_valid:
        raise PlantError(
            f"[{section}] url must be like {' or '.join(f'{s}://HOST:PORT' for s in schemes)}."
        )
    return parts


def secret(section: str, name: str) -> str | None:
    return os.environ.get(f"SENSORSERVE_{section.upper()}_{name}") or None
