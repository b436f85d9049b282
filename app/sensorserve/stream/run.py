"""Runs a stream: at each tick of the clock, rows go to the service and predictions to the plant."""

import asyncio
import contextlib
import itertools
import logging
import signal
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from importlib.util import find_spec

from sensorserve.client.conversations import RemoteModel
from sensorserve.client.errors import (
    AccessError,
    InvalidRequestError,
    ServiceError,
    UnavailableError,
)
from sensorserve.common.durations import format_duration
from sensorserve.errors import SensorserveError
from sensorserve.feedback.prediction_record import Record
from sensorserve.stream.assembler import STOPPED, Assembler, Row
from sensorserve.stream.commissioning import describe_tags, listen_to_every_tag
from sensorserve.stream.link import TIMEOUT_SECONDS, Link, error_text
from sensorserve.stream.outbox import Outbox
from sensorserve.stream.plant import SHORTEST_EVERY, Plant, PlantError, check_model, check_units
from sensorserve.stream.scoring import Scorer
from sensorserve.stream.service_client import ServiceClient
from sensorserve.stream.spool.file import Spool
from sensorserve.stream.tags.lab_tags import LabValue
from sensorserve.stream.tags.reading import is_missing

log = logging.getLogger(__name__)

_FALLBACK_PERIOD = 5.0  # Until the service has given the model's.
_MIN_STALE_SECONDS, _BEAT_SECONDS = 60, 5
_MIN_WAIT_SECONDS, _MAX_WAIT_SECONDS = 2, 10  # The wait for answers is `every`, within these.
_BEHIND = "The stream had fallen behind."


class Stream:
    """Connects one plant to one model of the service."""

    def __init__(self, plant: Plant, spool: Spool) -> None:
        self._plant, self._service = plant, ServiceClient(plant)
        self._scorer = Scorer(plant, self._service.client)
        self._outbox = Outbox(self._service, spool)
        self._link = _make_link(plant, spool, self._outbox.add_lab_value)
        self._assembler = Assembler(plant, self._link.tags)
        self._model: RemoteModel | None = None
        self._due = asyncio.Queue[tuple[float, dict[str, Row]]](1)  # A tick that awaits answers.

    @property
    def _period(self) -> float:
        """Seconds between the rows of a history."""
        known = self._plant.period_for(self._model.card if self._model else None)
        return max(known or self._plant.every or _FALLBACK_PERIOD, SHORTEST_EVERY)

    @property
    def _every(self) -> float:
        """Seconds between predictions."""
        has_lags = self._model and self._model.card.network_window > 1
        return self._period if has_lags else self._plant.every or self._period

    @property
    def _fresh_since(self) -> float:
        """On the monotonic clock, when the oldest reading that still counts may have come."""
        return time.monotonic() - (
            self._plant.stale_after or max(_MIN_STALE_SECONDS, 2 * self._every)
        )

    async def check(self) -> str:
        """Tries the service and the plant once, writes nothing, and says what each tag gave."""
        try:
            model = await self._connect_to_service()
            async with self._link.connected(is_check=True):
                await listen_to_every_tag(self._link)
        except SensorserveError:
            raise
        except Exception as error:
            raise PlantError(f"No connection to {self._link.url}: {error_text(error)}") from None
        finally:
            await self._service.close()
        rows = self._assembler.rows(since := self._fresh_since)
        tags = describe_tags(self._plant, self._link.tags, model.card, rows, since)
        return f"The file is in order. {self._summary(model)}\n\n{tags}"

    async def run(self) -> None:
        """Runs until SIGINT or SIGTERM, and then publishes every output as bad."""
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stop.set)
        with contextlib.suppress(UnavailableError):  # The outputs are bad until it answers.
            await self._restore_history(await self._connect_to_service())
        link = asyncio.create_task(self._link.stay_connected())
        jobs = self._tick(), self._answer(), self._outbox.run(), self._beat(), stop.wait()
        tasks = [asyncio.create_task(job) for job in jobs]
        done, _ = await asyncio.wait([link, *tasks], return_when=asyncio.FIRST_COMPLETED)
        await _cancel(tasks)
        if self._link.is_up:
            rows = self._assembler.rows(self._fresh_since)
            await self._publish(self._bad_records(time.time(), rows, "The stream was stopped."))
            await self._write_heartbeat(None)
        self._link.tags.save()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._outbox.flush(), TIMEOUT_SECONDS)
        self._outbox.report_losses()
        await _cancel([link])
        await self._service.close()
        for task in done:
            task.result()

    async def _connect_to_service(self) -> RemoteModel:
        """Checks the file against the live version, and that this client may store predictions."""
        model = await self._service.live_model()
        check_model(self._plant, model.card)
        self._link.use(model.card)
        await self._scorer.check_options(model)
        if self._plant.record:
            try:
                with contextlib.suppress(InvalidRequestError):  # Access is checked before the body.
                    await self._service.add_records([])
            except AccessError as error:
                raise PlantError(
                    "The service refused to store predictions. Set SENSORSERVE_API_KEY, or "
                    f"`record = false`. {error}"
                ) from None
        await self._outbox.check()
        self._use(model)
        return model

    def _use(self, model: RemoteModel) -> None:
        previous, self._model = self._model, model
        rows_back = model.rows_back(checked=(is_checked := self._scorer.checks_sensors(model)))
        self._assembler.rows_back = max(rows_back, model.history_rows)  # A shadow may need more.
        self._assembler.card = model.card
        self._assembler.repeat_limits = model.repeat_limits if is_checked else {}
        if previous and previous.card.period != model.card.period:
            self._assembler.clear_histories()
        if not previous or previous.version != model.version:
            log.info("%s", self._summary(model))

    def _summary(self, model: RemoteModel) -> str:
        checks = "checked" if self._scorer.checks_sensors(model) else "NOT checked"
        return (
            f"{len(self._plant.assets)} asset(s) get {model.name} version {model.version} every "
            f"{format_duration(self._every)}. Their sensors are {checks}."
        )

    async def _restore_history(self, model: RemoteModel) -> None:
        """Reloads each asset's latest consecutive rows from the prediction log."""
        if self._plant.record and model.card.window > 1:
            last_tick = time.time() // self._period * self._period
            for asset in self._plant.assets:  # One more than a history, for the sign-off record.
                records = await self._service.latest_records(asset, model.card.window)
                self._assembler.restore(asset, records, last_tick, self._period)

    async def _tick(self) -> None:
        """Takes rows at each multiple of `every` and of the period. It never waits for answers."""
        now = time.time()
        while True:
            # From `now`: a timer may end just early, and the tick pass before this line.
            due = min((now // step + 1) * step for step in (self._every, self._period))
            await asyncio.sleep(min(max(due - time.time(), 0), 1) + 1e-3)
            before, now, every, period = now, time.time(), self._every, self._period
            is_due = now // every != before // every
            self._link.tags.save()
            if now // period != before // period:
                rows = self._assembler.advance(now // period * period, period, self._fresh_since)
            elif is_due:
                rows = self._assembler.rows(self._fresh_since)
            if is_due:
                if self._due.full():
                    log.warning("%s A prediction is left out; give a longer `every`.", _BEHIND)
                    self._log(self._bad_records(*self._due.get_nowait(), _BEHIND))
                self._due.put_nowait((now // every * every, rows))

    async def _beat(self) -> None:
        """Raises the heartbeat's counter for as long as the stream runs."""
        for count in itertools.count(1):
            await asyncio.sleep(min(self._every, _BEAT_SECONDS))
            await self._write_heartbeat(count)

    async def _write_heartbeat(self, count: int | None) -> None:
        if (address := self._plant.heartbeat) and self._link.is_up:
            try:
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    await self._link.write_heartbeat(address, count)
            except Exception as error:  # The libraries raise many kinds.
                self._link.tags.warn_once(address, f"is not written: {error_text(error)}")

    async def _answer(self) -> None:
        """Gets the predictions for each tick in turn, and publishes them."""
        problem = None
        while True:
            tick, rows = await self._due.get()
            records, had_problem = self._bad_records(tick, rows, None), bool(problem)
            work = [(row, records[name]) for name, row in rows.items() if row.running]
            if problem := await self._predict(work):
                for _, record in work:
                    if record.version is None:
                        record.reason = record.reason or problem[:500]
                if not had_problem:
                    log.warning("The outputs are bad. %s", problem)
            elif had_problem:
                log.warning("The outputs have values again.")
            await self._publish(records)

    async def _predict(self, work: Sequence[tuple[Row, Record]]) -> str | None:
        """Fills in the records. If it cannot reach them all, it returns the reason."""
        wait = min(max(self._every, _MIN_WAIT_SECONDS), _MAX_WAIT_SECONDS)
        try:
            async with asyncio.timeout(wait):
                await self._scorer.predict(await self._live_model(), work)
        except (ServiceError, PlantError, TimeoutError) as error:
            if self._model is None and not isinstance(error, UnavailableError | TimeoutError):
                raise  # The checks of the start had to wait for the service, and have failed.
            return str(error) or f"The service did not answer within {wait:g} s."
        return None

    async def _live_model(self) -> RemoteModel:
        """Returns the live version, and checks it against the file if it is a new one."""
        if self._model is None:
            return await self._connect_to_service()
        if (model := await self._service.live_model()).version != self._model.version:
            try:
                check_model(self._plant, model.card)
                check_units(self._model.card, model.card)
                await self._scorer.check_options(model)
                self._link.use(model.card)
            except PlantError as error:
                fix = "Correct the file and restart the stream"
                raise PlantError(f"Version {model.version} does not fit. {error} {fix}.") from None
        self._use(model)
        return model

    def _bad_records(
        self, seconds: float, rows: dict[str, Row], reason: str | None
    ) -> dict[str, Record]:
        """Returns each asset's record as it is until the service answers: bad, with no values."""
        outputs = [column.name for column in self._model.card.outputs] if self._model else []
        whole = {c.name for c in self._model.card.inputs if c.is_discrete} if self._model else ()
        reasons = {False: STOPPED, None: "running_when lacks a reading, or its source is silent."}
        return {
            name: Record(
                asset=name,
                time=datetime.fromtimestamp(seconds, UTC),
                period=self._every,
                features={k: _recorded(v, k in whole) for k, v in row.readings.items()},
                predictions=dict.fromkeys(outputs),
                quality="bad",
                running=row.running is not False,
                reason=reasons.get(row.running, reason),
                held=row.held,
                unsure=row.running is None or row.is_silent,
            )
            for name, row in rows.items()
        }

    async def _publish(self, records: dict[str, Record]) -> None:
        await self._link.publish(records)
        self._log(records)

    def _log(self, records: dict[str, Record]) -> None:
        """Queues the records for the prediction log, if the plant keeps one."""
        if self._plant.record:
            self._outbox.add_records(records.values())


def _recorded(value: float | str, is_discrete: bool) -> float | str | None:
    if is_missing(value):
        return None
    return int(value) if is_discrete and isinstance(value, float) and value % 1 == 0 else value


def _make_link(plant: Plant, spool: Spool, on_lab_value: Callable[[LabValue], None]) -> Link:
    library, extra = ("paho", "mqtt") if plant.mqtt else ("asyncua", "opcua")
    if not find_spec(library):
        raise SensorserveError(f"[{extra}] needs the extra: pip install '.[{extra}]'")
    if plant.opcua:
        from sensorserve.stream.opcua import OpcUaLink

        return OpcUaLink(plant, plant.opcua, spool, on_lab_value)
    from sensorserve.stream.mqtt.link import MqttLink

    assert plant.mqtt is not None
    return MqttLink(plant, plant.mqtt, spool, on_lab_value)


async def _cancel(tasks: Sequence[asyncio.Task[object]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
