"""Sends the spool's records and lab values to the service."""

import asyncio
import logging
import math
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import msgspec

from sensorserve.client.errors import ConflictError, InvalidRequestError, ServiceError
from sensorserve.feedback.prediction_record import MAX_CLOCK_SKEW, Record
from sensorserve.stream.plant import PlantError
from sensorserve.stream.service_client import ServiceClient
from sensorserve.stream.spool.backlog import Backlog, LabValue, SpooledRecord
from sensorserve.stream.spool.file import Spool, SpoolError
from sensorserve.stream.tags.lab_tags import describe

log = logging.getLogger(__name__)

_PART_BYTES, _FLUSH_SECONDS = 256 * 2**10, 0.5
_GIVE_WAY_SECONDS = 1  # The longest that a backlog waits for a tick's answers.
_REFUSAL_SECONDS = 60  # How often a refused asset is tried again, and its refusals are logged.
_JUST_NOW_SECONDS = 10  # A time this recent may be the gateway's clock, and not the sample's.
_NAMED_ASSETS = 20


class _Reach(NamedTuple):
    """Which records the model takes a lab value's readings from. The defaults are a guess."""

    lab_delay: float = 0
    seconds: float = 6 * 3600  # It uses this span before the delay, and these rows before that.
    rows: int = 0


class Outbox:
    """Queues records and lab values in the spool, until the service has stored or refused them."""

    def __init__(self, service: ServiceClient, spool: Spool) -> None:
        self._service, self._spool, self._backlog = service, spool, Backlog(spool)
        self._reach = msgspec.json.decode(spool.recall("spool").get("reach", b"[]"), type=_Reach)
        self._recorded_until = time.time()  # No record is still to come for an earlier time.
        self._part_bytes, self._is_failing, self._dropped = _PART_BYTES, False, 0
        self._sends_until = -math.inf  # Until then, a backlog gives way to no tick.
        self._over_limit: dict[str, float] = {}  # Until when, by asset, on the monotonic clock.
        self._quiet_until: dict[str, float] = {}

    def add_records(self, records: Iterable[Record]) -> None:
        """Queues one tick's records. Past the spool's limit, the oldest are dropped."""
        if not (records := [*records]):
            return
        (delay, seconds, rows), period = self._reach, records[0].period
        needed = delay, delay + seconds + (rows + 2) * period + _JUST_NOW_SECONDS
        with suppress(SpoolError):  # `run` raises it, and the stream still signs off.
            if (dropped := self._backlog.add_records(records, needed)) and not self._dropped:
                log.error("The spool is at its limit, so its oldest records are dropped.")
            self._dropped += dropped
            self._recorded_until = max(record.time.timestamp() for record in records) + period

    def add_lab_value(self, lab: LabValue) -> None:
        """Queues a lab value, which is never dropped for lack of room."""
        self._backlog.add_lab_value(lab)

    async def check(self) -> None:
        """Names the assets that the service has no room for. Under `--check`, it raises that."""
        await self._learn_reach()
        try:
            refused = await self._service.assets_without_room()
        except ServiceError:
            if self._spool.path is None:
                raise
            return  # The service still predicts while its database is down.
        if refused:
            more = len(refused) - _NAMED_ASSETS
            names = ", ".join(refused[:_NAMED_ASSETS]) + f" and {more:,} more" * (more > 0)
            message = (
                f"The service has no room to record {names}. Check the assets' names, or raise "
                "SENSORSERVE_MAX_ASSETS."
            )
            if self._spool.path is None:
                raise PlantError(message)
            log.error("%s", message)

    async def run(self) -> None:
        """Flushes at short intervals, until it is cancelled or the spool fails."""
        while not self._spool.failure:
            await asyncio.sleep(_FLUSH_SECONDS)
            await self.flush()
        raise self._spool.failure

    async def flush(self) -> None:
        """Sends what is queued. Records go first, since lab values take readings from them."""
        try:
            recorded_until, last = self._recorded_until, self._backlog.last_record_id()
            while (part := self._backlog.oldest_records(self._part_bytes)) and part[0].id <= last:
                await self._send_records(part)
                self._backlog.remove_records(part)
                if part[-1].id < last:
                    await self._give_way()
            await self._send_lab_values(recorded_until)
        except SpoolError:
            return
        except ServiceError as error:
            if not self._is_failing:
                log.warning("Records and lab values will wait in the spool. %s", error)
            self._is_failing = True
            return
        if self._is_failing or self._dropped:
            log.info("The prediction log has caught up; %d records were dropped", self._dropped)
        self._is_failing, self._dropped = False, 0

    def report_losses(self) -> None:
        """Logs what is still queued when the stream ends."""
        with suppress(SpoolError):
            records, labs = self._backlog.counts()
            if records or labs:
                log.warning(
                    "%d lab values and %d records were not stored yet. They wait in %s.",
                    *(labs, records, self._spool.path),
                )

    async def _give_way(self) -> None:
        """Pauses a backlog while a tick is being answered, for at most half of the time."""
        await asyncio.sleep(0)  # A part of refused assets makes no request.
        if (start := time.monotonic()) >= self._sends_until:
            tick = self._recorded_until
            while tick == self._recorded_until and 0 <= time.time() - tick < _GIVE_WAY_SECONDS:
                await asyncio.sleep(0.01)
            self._sends_until = 2 * time.monotonic() - start

    async def _learn_reach(self) -> None:
        """Keeps the live version's reach in the spool, for a start while the service is down."""
        model = await self._service.live_model()
        rows = max(model.history_rows, model.rows_back(checked=True))
        if (reach := _Reach(model.card.lab_delay, model.card.average, rows)) != self._reach:
            self._spool.remember("spool", {"reach": msgspec.json.encode(reach)})
            self._reach = reach

    async def _send_records(self, part: list[SpooledRecord]) -> None:
        """Sends records. A part that is refused is halved, until the cause is alone."""
        now = time.monotonic()
        if not (part := [r for r in part if self._over_limit.get(r.asset, -math.inf) < now]):
            return
        try:
            await self._service.add_records([record.json for record in part])
            return
        except ConflictError as error:
            assets = [*dict.fromkeys(record.asset for record in part)]
            if len(assets) == 1:
                self._over_limit[assets[0]] = now + _REFUSAL_SECONDS
                self._log_refusal(assets[0], error)
                return
            first = {*assets[: len(assets) // 2]}
            halves = (
                [r for r in part if r.asset in first],
                [r for r in part if r.asset not in first],
            )
        except InvalidRequestError as error:
            if len(part) == 1:
                self._log_refusal(part[0].asset, error)
                return
            if error.status == 413:
                size = sum(len(record.json) for record in part)
                self._part_bytes = min(self._part_bytes, size // 2)
            halves = part[: len(part) // 2], part[len(part) // 2 :]
        for half in halves:
            await self._send_records(half)

    def _log_refusal(self, asset: str, error: ServiceError) -> None:
        if self._quiet_until.get(asset, -math.inf) < time.monotonic():
            self._quiet_until[asset] = time.monotonic() + _REFUSAL_SECONDS
            log.error("Records of %s are refused. %s", asset, error)

    async def _send_lab_values(self, recorded_until: float) -> None:
        """Sends each lab value that is due. One that the service fails on holds up no other."""
        failure = None
        for lab in self._backlog.lab_values():
            try:
                if lab.due > time.time() or not await self._send_lab_value(lab, recorded_until):
                    continue
            except (InvalidRequestError, ConflictError) as error:
                log.error("%s is not stored. %s", describe(lab), error)
            except ServiceError as error:
                if error.status != 500:
                    raise
                failure = error
                continue
            self._backlog.remove_lab_values([lab])
        if failure:
            raise failure

    async def _send_lab_value(self, lab: LabValue, recorded_until: float) -> bool:
        """Stores a lab value. It returns False if the record of its sample is still to come."""
        await self._learn_reach()
        lab = await self._service.with_zone(lab)
        if lab.time > lab.received + MAX_CLOCK_SKEW.total_seconds():
            raise InvalidRequestError("It came over five minutes before its time. Check its zone.")
        if lab.time - self._reach.lab_delay >= recorded_until:
            return False
        may_be_repeat = lab.may_be_repeat and lab.received - lab.time <= _JUST_NOW_SECONDS
        if may_be_repeat and lab.value == await self._service.last_lab_value(lab.asset, lab.output):
            log.info("%s is taken for a repeat of the last one that is stored.", describe(lab))
        elif reason := await self._service.observe(lab):
            log.warning("%s is stored, but not applied. %s", describe(lab), reason)
        return True
