"""Runs a stream: at each tick of the clock, rows go to the service and answers to the plant."""

import asyncio
import contextlib
import logging
import math
import signal
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.util import find_spec

from sensorserve.client.conversations import RemoteModel
from sensorserve.client.errors import (
    AccessError,
    InvalidRequestError,
    ServiceError,
    UnavailableError,
)
from sensorserve.common.durations import write_duration
from sensorserve.common.units import same_unit
from sensorserve.errors import SensorserveError
from sensorserve.feedback.prediction_record import Record
from sensorserve.model.card import no_sensor_limits
from sensorserve.stream.assembler import Assembler, Row
from sensorserve.stream.link import TIMEOUT_SECONDS, Link, describe
from sensorserve.stream.outbox import Outbox
from sensorserve.stream.plant import SHORTEST_EVERY, Plant, PlantError, check_model
from sensorserve.stream.service_client import Service
from sensorserve.stream.tags import Tags

log = logging.getLogger(__name__)

_UNKNOWN_EVERY = 5.0  # Until the service says the model's period.
_LEAST_STALE_SECONDS = 60
_PATIENCE_SECONDS = 2, 10  # For a tick's answers: `every`, but within these.
_BEHIND, _STOPPED = "The stream had fallen behind.", "The stream was stopped."


class Stream:
    def __init__(self, plant: Plant) -> None:
        library, extra = ("aiomqtt", "mqtt") if plant.mqtt else ("asyncua", "opcua")
        if not find_spec(library):
            raise SensorserveError(f"[{extra}] needs the extra: pip install '.[{extra}]'")
        self._plant, self._service = plant, Service(plant)
        self._outbox = Outbox(self._service)
        self._link = self._make_link()
        self._rows = Assembler(plant, self._link.tags)
        self._model: RemoteModel | None = None
        self._due: tuple[float, dict[str, Row]] | None = None  # The tick that waits for answers.
        self._ticked, self._problem = asyncio.Event(), ""

    def _make_link(self) -> Link:
        plant, on_lab_value = self._plant, self._outbox.add_lab_value
        if plant.opcua:
            from sensorserve.stream.opcua import OpcUaLink, with_plain_node_ids

            with_plain_node_ids(plant)
            return OpcUaLink(plant, plant.opcua, Tags(plant, on_lab_value))
        from sensorserve.stream.mqtt import MqttLink

        assert plant.mqtt is not None
        return MqttLink(plant, plant.mqtt, Tags(plant, on_lab_value))

    @property
    def _period(self) -> float:
        """Seconds between the rows of a history."""
        known = (self._model and self._model.card.period) or self._plant.period
        return max(known or self._plant.every or _UNKNOWN_EVERY, SHORTEST_EVERY)

    @property
    def _every(self) -> float:
        has_window = self._model and self._model.card.window > 1
        return self._period if has_window else self._plant.every or self._period

    async def check(self) -> str:
        """Tries the service and the plant once, and writes nothing."""
        try:
            model = await self._meet_service()
            async with self._link.connected():
                pass
        except SensorserveError:
            raise
        except Exception as error:
            raise PlantError(f"No connection to {self._link.url}: {describe(error)}") from None
        finally:
            await self._service.close()
        return f"The file is in order. {self._summary(model)}"

    async def run(self) -> None:
        """Runs until it is told to stop. Then its outputs become bad."""
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stop.set)
        with contextlib.suppress(UnavailableError):  # The outputs must say so meanwhile.
            await self._meet_service()
        jobs = self._link.keep_up(), self._tick(), self._answer(), self._outbox.run(), stop.wait()
        link, *others = tasks = [asyncio.create_task(each) for each in jobs]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await _cancel(others)
        last = self._bad(time.time(), self._rows.rows(-math.inf), _STOPPED)
        if self._link.is_up:
            await self._link.publish(last)
            self._keep(last)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._outbox.flush(), TIMEOUT_SECONDS)
        self._outbox.report_losses()
        await _cancel([link])
        await self._service.close()
        for task in done:
            task.result()

    async def _meet_service(self) -> RemoteModel:
        """Checks the file against the model, and that this client may record."""
        model = await self._service.model()
        self._check(model)
        if self._plant.record:
            try:
                await self._service.record([])
            except InvalidRequestError:  # It has passed the guard.
                pass
            except AccessError as error:
                raise PlantError(
                    f"It may not record. Or else set record = false. {error}"
                ) from None
        self._use(model)
        log.info("%s", self._summary(model))
        if self._plant.record and model.card.window > 1:
            await self._restore_history(model.card.window - 1)
        return model

    def _check(self, model: RemoteModel) -> None:
        check_model(self._plant, model.card)
        if self._plant.check_sensors and model.checked_rows is None:
            raise PlantError(f"`check_sensors` is true, but {no_sensor_limits(model.name)}.")

    def _use(self, model: RemoteModel) -> None:
        checked = model.checked_rows if self._service.checks_sensors(model) else 0
        self._model, self._rows.rows_back = model, max(model.history_rows, checked or 0)
        self._rows.sentinels = model.card.missing_values

    def _summary(self, model: RemoteModel) -> str:
        checks = "checked" if self._service.checks_sensors(model) else "NOT checked"
        return (
            f"{len(self._plant.assets)} asset(s) get {model.name} version {model.version} every "
            f"{write_duration(self._every)}. Their sensors are {checks}."
        )

    async def _restore_history(self, rows: int) -> None:
        """So a quick restart costs no whole window of short histories."""
        for asset in self._plant.assets:
            found, last = await self._service.recorded(asset, rows + 1), time.time() // self._period
            found = [each for each in found if each.reason != _STOPPED][:rows]
            unbroken = (
                each.features
                for i, each in enumerate(found)
                if each.running and round(each.time.timestamp() / self._period) == last - i
            )
            self._rows.restore(asset, [*unbroken][::-1])

    async def _tick(self) -> None:
        """Takes rows at each multiple of `every` and of the period. It waits for no answer."""
        steps = self._every, self._period
        counts = [time.time() // step for step in steps]
        while True:
            await asyncio.sleep(min(1, *(step - time.time() % step for step in steps)) + 1e-3)
            now, before = time.time(), counts
            changed, steps = steps != (self._every, self._period), (self._every, self._period)
            counts = [now // step for step in steps]
            if changed or counts == before:
                continue
            if counts[1] - before[1] not in (0, 1):  # It was held up, or the clock was set.
                self._rows.forget()
            stale = self._plant.stale_after or max(_LEAST_STALE_SECONDS, 2 * self._every)
            rows = self._rows.rows(now - stale)
            if counts[1] != before[1]:
                self._rows.remember(rows)
            if counts[0] != before[0]:
                if self._due:
                    log.warning("%s A prediction is left out; give a longer `every`.", _BEHIND)
                    self._keep(self._bad(*self._due, _BEHIND))
                self._due = counts[0] * steps[0], rows
                self._ticked.set()

    async def _answer(self) -> None:
        while await self._ticked.wait() and self._due:
            self._ticked.clear()
            (when, rows), self._due = self._due, None
            records, problem = self._bad(when, rows, ""), ""
            work = [(row, records[name]) for name, row in rows.items() if row.running]
            patience = min(max(self._every, _PATIENCE_SECONDS[0]), _PATIENCE_SECONDS[1])
            try:
                async with asyncio.timeout(patience):
                    await self._service.predict(await self._current_model(), work)
            except (ServiceError, PlantError, TimeoutError) as error:
                if self._model is None and not isinstance(error, UnavailableError | TimeoutError):
                    raise
                problem = str(error) or f"The service did not answer within {patience:g} s."
            for _, record in work:
                if record.version is None:
                    record.reason = record.reason or problem[:500]
            if bool(problem) != bool(self._problem):
                log.warning(
                    "%s",
                    f"The outputs are bad. {problem}"
                    if problem
                    else "The outputs have values again.",
                )
            self._problem = problem
            await self._link.publish(records)
            self._keep(records)

    async def _current_model(self) -> RemoteModel:
        if self._model is None:
            return await self._meet_service()
        if (model := await self._service.model()).version != self._model.version:
            self._check_change(self._model, model)
            if model.card.period != self._model.card.period:
                self._rows.forget()
            self._use(model)
            log.info("%s", self._summary(model))
        self._use(model)  # A new shadow may need more history.
        return model

    def _check_change(self, old: RemoteModel, new: RemoteModel) -> None:
        """No tag or output carries its unit, so another one would pass unseen."""
        units = {column.name: column.unit for column in old.card.inputs + old.card.outputs}
        try:
            self._check(new)
            for column in new.card.inputs + new.card.outputs:
                if not same_unit(units.get(column.name), column.unit):
                    raise PlantError(
                        f"It has {column.name} in {column.unit}, not {units[column.name]}."
                    )
        except PlantError as error:
            mend = "Mend the file and restart the stream"
            raise PlantError(f"Version {new.version} does not fit. {mend}. {error}") from None

    def _bad(self, when: float, rows: dict[str, Row], reason: str) -> dict[str, Record]:
        """Returns each asset's record as it stands without an answer."""
        outputs = [column.name for column in self._model.card.outputs] if self._model else []
        reasons = {
            True: reason,
            False: "The unit is stopped.",
            None: "running_when lacks a reading.",
        }
        return {
            name: Record(
                asset=name,
                time=datetime.fromtimestamp(when, UTC),
                period=self._every,
                features={k: None if math.isnan(v) else v for k, v in row.readings.items()},
                predictions=dict.fromkeys(outputs),
                quality="bad",
                running=row.running is not False,
                reason=reasons[row.running] or None,
            )
            for name, row in rows.items()
        }

    def _keep(self, records: dict[str, Record]) -> None:
        if self._plant.record:
            self._outbox.add_records(records.values())


async def _cancel(tasks: Sequence[asyncio.Task[object]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
