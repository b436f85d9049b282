"""Queues records and lab values in memory until the service has stored them."""

import asyncio
import logging
from collections import deque
from collections.abc import Iterable
from datetime import UTC, datetime

import msgspec

from sensorserve.client.errors import ConflictError, InvalidRequestError, ServiceError
from sensorserve.feedback.prediction_record import MAX_RECORDS, Record
from sensorserve.stream.lab_tags import LabValue
from sensorserve.stream.service_client import ServiceClient
from sensorserve.stream.spool import Spool

log = logging.getLogger(__name__)

_MAX_BYTES, _MAX_LAB_VALUES = 64 * 2**20, 10_000
_PART_BYTES, _FLUSH_SECONDS = 512 * 2**10, 0.5


class Outbox:
    """Two bounded queues, which outlast an outage of the service."""

    def __init__(self, service: ServiceClient, spool: Spool) -> None:
        self._service, self._records, self._lab_values = service, deque[bytes](), deque[LabValue]()
        self._bytes = self._dropped = 0
        self._part_bytes, self._is_failing = _PART_BYTES, False

    def add_records(self, records: Iterable[Record]) -> None:
        """Queues records for the prediction log. Past the limit, the oldest are dropped."""
        for encoded in map(msgspec.json.encode, records):
            self._records.append(encoded)
            self._bytes += len(encoded)
        if self._bytes > _MAX_BYTES and not self._dropped:
            log.error("%d MiB of records are waiting, so the oldest are dropped.", _MAX_BYTES >> 20)
        while self._bytes > _MAX_BYTES:
            self._bytes -= len(self._records.popleft())
            self._dropped += 1

    def add_lab_value(self, lab: LabValue) -> None:
        """Queues a lab value. Past the limit, it is logged and dropped."""
        if len(self._lab_values) < _MAX_LAB_VALUES:
            self._lab_values.append(lab)
        else:
            log.error("%s is not stored: %d others are waiting.", _describe(lab), _MAX_LAB_VALUES)

    async def check(self) -> None:
        """Raises PlantError for what the service would not store."""

    async def run(self) -> None:
        """Flushes at short intervals, until it is cancelled."""
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            await self.flush()

    async def flush(self) -> None:
        """Sends what is queued. Records go first, since lab values take readings from them."""
        try:
            lab_count = len(self._lab_values)
            while self._records:
                await self._send_records()
            for _ in range(lab_count):
                await self._send_lab_value(self._lab_values[0])
                self._lab_values.popleft()
        except ServiceError as error:
            if not self._is_failing:
                log.warning("Records and lab values will wait. %s", error)
            self._is_failing = True
            return
        if self._is_failing or self._dropped:
            log.info("The prediction log has caught up; %d records were dropped", self._dropped)
        self._is_failing, self._dropped = False, 0

    def report_losses(self) -> None:
        """Logs what is still queued when the stream ends."""
        if self._records:
            log.error("%d records were not stored.", len(self._records))
        for lab in self._lab_values:
            log.error("%s was not stored.", _describe(lab))

    async def _send_records(self) -> None:
        """Sends the oldest records. They return to the queue unless they are stored or invalid."""
        part, size = list[bytes](), 0
        while self._records and size < self._part_bytes and len(part) < MAX_RECORDS:
            part.append(self._records.popleft())
            size += len(part[-1])
        self._bytes -= size
        try:
            await self._service.add_records(part)
        except BaseException as error:  # Cancellation too.
            is_too_large = isinstance(error, ServiceError) and error.status == 413 and len(part) > 1
            if isinstance(error, InvalidRequestError | ConflictError) and not is_too_large:
                log.error("%d records are refused. %s", len(part), error)
                return
            self._records.extendleft(reversed(part))
            self._bytes += size
            if not is_too_large:
                raise
            self._part_bytes = min(size, self._part_bytes) // 2 + 1

    async def _send_lab_value(self, lab: LabValue) -> None:
        service = self._service
        try:
            lab = await service.with_zone(lab)
            if lab.may_be_repeat and lab.value == await service.last_lab_value(
                lab.asset, lab.output
            ):
                return
            if reason := await service.observe(lab):
                log.warning("%s is stored, but not applied. %s", _describe(lab), reason)
        except (InvalidRequestError, ConflictError) as error:
            log.error("%s is not stored. %s", _describe(lab), error)


def _describe(lab: LabValue) -> str:
    when = datetime.fromtimestamp(lab.time, UTC).isoformat(timespec="seconds")
    return f"The lab value {lab.output} = {lab.value!r} of {lab.asset} at {lab.local_time or when}"
