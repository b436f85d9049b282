"""Runs a session with an OPC UA server: its subscriptions, its outputs and their upkeep."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from itertools import islice

from sensorserve.common.backoff import backoff_seconds
from sensorserve.feedback.prediction_record import Record
from sensorserve.model.card import ModelCard
from sensorserve.stream.link import Link, parse_url
from sensorserve.stream.opcua.namespaces import Namespaces, normalise_node_ids
from sensorserve.stream.opcua.outputs import Outputs
from sensorserve.stream.opcua.session import open_session
from sensorserve.stream.opcua.subscription import Subscription
from sensorserve.stream.plant import OpcUa, Plant, PlantError, addresses
from sensorserve.stream.spool.file import Spool
from sensorserve.stream.tags.lab_tags import LabValue

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_RETRY_SECONDS = 0.25, 5  # Before missing nodes are tried again: the first pause, and the longest.
_NODES_PER_RETRY, _MOST_LOGGED = 1000, 10

logging.getLogger("asyncua").setLevel(logging.CRITICAL)  # It logs a traceback at each disconnect.


class OpcUaLink(Link):
    """A session with an OPC UA server, with one node for each tag."""

    def __init__(
        self, plant: Plant, settings: OpcUa, spool: Spool, on_lab_value: Callable[[LabValue], None]
    ) -> None:
        normalise_node_ids(plant)
        parse_url("opcua", settings.url, "opc.tcp")
        super().__init__(plant, settings.url, spool, on_lab_value)
        needed = settings.security, settings.certificate, settings.key, settings.server_certificate
        if any(needed) and not all(needed):
            raise PlantError(
                "[opcua] needs all of security, certificate, key and server_certificate."
            )
        self._settings, self._namespaces = settings, Namespaces(plant, settings.url, spool)
        self._written = dict(addresses(plant, "outputs", "heartbeat"))
        self._places = dict(addresses(plant, "alive", "inputs", "tags", "measured")) | self._written
        self._outputs: Outputs | None = None
        self._reported: set[str] = set()  # The addresses that the log has as missing.

    def use(self, card: ModelCard) -> None:
        """Takes the live version's columns. It raises PlantError if a node is of the wrong type."""
        for address, fault in (self._outputs.use(card) if self._outputs else {}).items():
            raise PlantError(self._message(address, fault))
        super().use(card)

    @asynccontextmanager
    async def connected(self, *, is_check: bool = False) -> AsyncIterator[None]:
        """Opens a session, checks the outputs' nodes, and subscribes to every tag."""
        async with open_session(self._settings, self._namespaces) as session:
            self._session, self._subscriptions = session, list[Subscription]()
            self._outputs = outputs = Outputs(
                session, self._plant, self.tags, write_status=self._settings.write_status
            )
            outputs.use(self._card)
            await outputs.add([*self._written])
            tags = self.tags.addresses
            most = session.limits.get("MaxMonitoredItemsPerSubscription", len(tags) + 1)
            size = max(most - 1, 1)  # One item is for the namespace array.
            for first in range(0, len(tags), size):
                self._subscriptions.append(Subscription(session, self.tags, self._plant.every))
                await self._subscriptions[-1].start(tags[first : first + size])
            await session.verify()
            self._parts: list[Outputs | Subscription] = [outputs, *self._subscriptions]
            self._report_missing()
            if is_check:
                self._namespaces.explain_pins()
                self._explain_statuses(outputs)
            else:
                self._namespaces.save_pins()
            yield

    async def listen(self) -> None:
        """Takes readings until the session or a subscription is lost, and then raises."""
        assert self._outputs is not None
        listeners = (subscription.listen() for subscription in self._subscriptions)
        jobs = self._watch(), self._retry(self._outputs), *listeners
        tasks = [*map(asyncio.create_task, jobs)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def write(self, records: Mapping[str, Record]) -> None:
        """Writes each output's node. If one is refused, its record's `reason` says so."""
        if self._outputs:
            await self._outputs.write(records)

    async def write_heartbeat(self, address: str, count: int | None) -> None:
        """Writes the counter. At a stop it stays as it is, since any change is a sign of life."""
        if self._outputs and count is not None:
            await self._outputs.write_heartbeat(address, count)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self._session.verify()
            for subscription in self._subscriptions:
                await subscription.verify()

    async def _retry(self, outputs: Outputs) -> None:
        """Tries the missing nodes again, some at a time, and less often while none comes."""
        retries = 0
        while True:
            await asyncio.sleep(backoff_seconds(retries, *_RETRY_SECONDS))
            await outputs.add([*islice(outputs.refused, _NODES_PER_RETRY)])
            if count := self._report_missing():
                await self._session.verify()
                for part in self._parts:
                    share = -(-len(part.missing) * _NODES_PER_RETRY // count)
                    await part.add([*islice(part.missing, share)])
            retries = retries + 1 if 0 < count <= self._report_missing() else 0

    def _report_missing(self) -> int:
        """Reports the nodes that have gone or come back, and returns how many are missing."""
        missing = {address: why for part in self._parts for address, why in part.missing.items()}
        gone = [address for address in missing if address not in self._reported]
        for address in gone[:_MOST_LOGGED]:
            self.report_bad_tag(self._message(address, missing[address]))
        if len(gone) > _MOST_LOGGED:
            log.error("%d more nodes cannot be used.", len(gone) - _MOST_LOGGED)
        if back := self._reported - missing.keys():
            log.info("%d node(s) are back, such as %r.", len(back), min(back))
        self._reported = {*missing}
        return len(missing)

    def _message(self, address: str, problem: str) -> str:
        return f"{self._places[address]}: {self.url} {problem}."

    def _explain_statuses(self, outputs: Outputs) -> None:
        """Says how a prediction that is not good will show on nodes that may take no status."""
        if not self._settings.write_status:
            log.warning(
                "With write_status = false, an uncertain prediction has the status Good. Only an "
                "output's _quality node tells it apart."
            )
        elif nodes := outputs.without_status():
            log.warning(
                "%d output node(s), such as %r, do not declare StatusWrite. Unless one proves to "
                "keep a status, it gets NaN or empty text for an uncertain or bad prediction, and "
                "is not written at all if it is an integer.",
                len(nodes),
                nodes[0],
            )
