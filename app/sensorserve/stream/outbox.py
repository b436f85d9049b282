"""Holds records and lab values until the service has them, within a limit."""

import asyncio
import hashlib
import logging
from collections import deque
from collections.abc import Iterable
from datetime import UTC, datetime

import msgspec

from sensorserve.client.errors import ConflictError, InvalidRequestError, ServiceError
from sensorserve.feedback.prediction_record import MAX_RECORDS, Record
from sensorserve.stream.service_client import ID_PREFIX, Service
from sensorserve.stream.tags import LabValue

log = logging.getLogger(__name__)

MAX_BYTES, MAX_LAB_VALUES = 64 * 2**20, 10_000
_PART_BYTES, _PAUSE_SECONDS = 512 * 2**10, 0.5


class Outbox:
    def __init__(self, service: Service) -> None:
        self._service, self._records, self._labs = service, deque[bytes](), deque[LabValue]()
        self._bytes = self._dropped = 0
        self._part_bytes = _PART_BYTES
        self._problem: str | None = None

    def add_records(self, records: Iterable[Record]) -> None:
        for each in map(msgspec.json.encode, records):
            self._records.append(each)
            self._bytes += len(each)
        while self._bytes > MAX_BYTES:
            if not self._dropped:
                log.error(
                    "%d MiB of records are waiting, so the oldest are dropped.", MAX_BYTES >> 20
                )
            self._bytes, self._dropped = (
                self._bytes - len(self._records.popleft()),
                self._dropped + 1,
            )

    def add_lab_value(self, lab: LabValue) -> None:
        if len(self._labs) < MAX_LAB_VALUES:
            self._labs.append(lab)
        else:
            log.error("%s is not stored: %d others are waiting.", _describe(lab), MAX_LAB_VALUES)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_PAUSE_SECONDS)
            await self.flush()

    async def flush(self) -> None:
        """A lab value takes its readings from the record, so that goes first."""
        try:
            labs = len(self._labs)
            while self._records:
                await self._send_records()
            for _ in range(labs):
                await self._send_lab_value(self._labs[0])
                self._labs.popleft()
        except ServiceError as error:
            if not self._problem:
                log.warning("Records and lab values will wait. %s", error)
            self._problem = str(error)
            return
        if self._problem or self._dropped:
            log.info("The record has caught up; %d were dropped", self._dropped)
        self._problem, self._dropped = None, 0

    def report_losses(self) -> None:
        if self._records:
            log.error("%d records were not stored.", len(self._records))
        for lab in self._labs:
            log.error("%s was not stored.", _describe(lab))

    async def _send_records(self) -> None:
        part, size = list[bytes](), 0
        while self._records and size < self._part_bytes and len(part) < MAX_RECORDS:
            part.append(self._records.popleft())
            size += len(part[-1])
        self._bytes -= size
        try:
            await self._service.record(part)
        except BaseException as error:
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
        asset, output, value, time, may_be_held = lab
        if may_be_held and value == await self._service.last_lab_value(asset, output):
            return
        key = hashlib.sha256(repr((asset, output, value, time)).encode()).hexdigest()[:24]
        try:
            if why := await self._service.observe(asset, {output: value}, time, ID_PREFIX + key):
                log.warning("%s is stored, but not applied. %s", _describe(lab), why)
        except (InvalidRequestError, ConflictError) as error:
            log.error("%s is not stored. %s", _describe(lab), error)


def _describe(lab: LabValue) -> str:
    when = datetime.fromtimestamp(lab.time, UTC).isoformat(timespec="seconds")
    return f"The lab value {lab.output} = {lab.value!r} of {lab.asset} at {when}"
