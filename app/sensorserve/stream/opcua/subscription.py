"""Monitors the tags' nodes, turns their notifications into readings, and notices a loss."""

import asyncio
import itertools
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from asyncua import ua

from sensorserve.model.categories import label_text
from sensorserve.stream.link import TIMEOUT_SECONDS
from sensorserve.stream.opcua.data_types import read_enumerations
from sensorserve.stream.opcua.session import NAMESPACE_ARRAY, Session, good_value
from sensorserve.stream.tags.reading import Reading, finite_number
from sensorserve.stream.tags.values import Tags

_CODES = ua.StatusCodes
_KEEP_ALIVE_MILLISECONDS, _LIFETIME_MILLISECONDS, _QUEUE_SIZE = 500, 60_000, 8
_QUIET_SECONDS = 1.5  # After this silence, the server is asked whether the subscription exists.
_ARRAY_HANDLE = 1  # Of the namespace array. The tags' handles follow.
_GONE = _CODES.BadNodeIdUnknown, _CODES.BadNodeIdInvalid
_FILTER_REFUSALS = (
    _CODES.BadMonitoredItemFilterUnsupported,
    _CODES.BadMonitoredItemFilterInvalid,
    _CODES.BadFilterNotAllowed,
)


@dataclass(slots=True)
class _Item:
    """A monitored node."""

    address: str
    node: ua.NodeId
    names: Mapping[float, str]  # Of its values, if it is an enumeration.
    server_id: int = 0
    has_reported: bool = False


class Subscription:
    """One subscription of a session, for some of the tags.

    It uses asyncua's plain services, because its own class hides keep-alives and sequence numbers.
    """

    def __init__(self, session: Session, tags: Tags, every: float | None) -> None:
        self._session, self._tags = session, tags
        self._milliseconds = 250 * min(every or 1, 4)
        self._messages = asyncio.Queue[ua.NotificationMessage]()
        self._items: dict[int, _Item] = {}  # By handle.
        self._handles = itertools.count(_ARRAY_HANDLE + 1)
        self._dead_ids: list[int] = []  # Of the items whose nodes have gone.
        self._next_number = math.inf  # Of the next message, once one has come.
        self.missing: dict[str, str] = {}  # Why each address is not monitored.

    async def start(self, addresses: Sequence[str]) -> None:
        """Creates the subscription. Its messages wait until `listen` runs."""
        wanted = ua.CreateSubscriptionParameters(
            RequestedPublishingInterval=self._milliseconds,
            RequestedLifetimeCount=math.ceil(_LIFETIME_MILLISECONDS / self._milliseconds),
            RequestedMaxKeepAliveCount=math.ceil(_KEEP_ALIVE_MILLISECONDS / self._milliseconds),
            MaxNotificationsPerPublish=10_000,
            PublishingEnabled=True,
        )
        given = await self._session.services.create_subscription(wanted, self._receive)
        self._id, self._heard_at = given.SubscriptionId, time.monotonic()
        keep_alive = given.RevisedPublishingInterval * given.RevisedMaxKeepAliveCount / 1000
        self._longest_silence = keep_alive + TIMEOUT_SECONDS
        await self.add(addresses)
        await self._monitor({_ARRAY_HANDLE: NAMESPACE_ARRAY}, None)  # If refused, polls remain.

    async def add(self, addresses: Sequence[str]) -> None:
        """Monitors these tags. Each that fails is moved to the end of `missing`."""
        await self._delete_dead_items()
        nodes, problems = self._session.namespaces.resolve(addresses)
        results = await self._session.read(nodes.values(), ua.AttributeIds.DataType)
        types = {}
        for (address, node), result in zip(nodes.items(), results, strict=True):
            if result.StatusCode and result.StatusCode.value in _GONE:
                problems[address] = f"says {result.StatusCode.name} for {address!r}"
            else:
                types[node] = good_value(result)
        names = await read_enumerations(self._session, types)
        items = {
            next(self._handles): _Item(address, node, names.get(node, {}))
            for address, node in nodes.items()
            if address not in problems
        }
        was_missing = {address for address in addresses if self.missing.pop(address, None)}
        self._items |= items  # A first value may come before the reply.
        # With this trigger a repeated value is reported too, such as a second, equal lab value.
        trigger = ua.DataChangeFilter(Trigger=ua.DataChangeTrigger.StatusValueTimestamp)
        created = await self._monitor({h: item.node for h, item in items.items()}, trigger)
        unfiltered = {
            handle: items[handle].node
            for handle, result in created.items()
            if result.StatusCode.value in _FILTER_REFUSALS
        }
        for handle, result in (created | await self._monitor(unfiltered, None)).items():
            item = items[handle]
            item.server_id = result.MonitoredItemId
            if not result.StatusCode.is_good():
                self._items.pop(handle, None)
                problems[item.address] = f"says {result.StatusCode.name} for {item.address!r}"
            elif handle not in self._items:  # Its node went before the reply came.
                self._dead_ids.append(item.server_id)
        self.missing |= problems
        for address in problems.keys() - was_missing:
            self._tags.update(address, Reading(math.nan, None))

    async def listen(self) -> None:
        """Updates the tags until the server ends the subscription or a message is lost."""
        while True:
            message = await self._messages.get()
            updates: list[ua.MonitoredItemNotification] = []
            for data in message.NotificationData or ():
                if isinstance(data, ua.StatusChangeNotification):
                    raise ConnectionError(f"The subscription has ended: {data.Status.name}.")
                if isinstance(data, ua.DataChangeNotification):
                    updates += data.MonitoredItems or ()
            if message.SequenceNumber > self._next_number:
                raise ConnectionError("A message of the subscription was lost.")
            # A keep-alive has no data, and bears the number of the next message.
            self._next_number = message.SequenceNumber + bool(message.NotificationData)
            for update in updates:  # First, since the others may be from renumbered nodes.
                if update.ClientHandle == _ARRAY_HANDLE and (array := good_value(update.Value)):
                    self._session.namespaces.follow(array)
            for update in updates:
                if update.ClientHandle in self._items:
                    self._update(update.ClientHandle, update.Value)

    async def verify(self) -> None:
        """Raises if the keep-alives have stopped, or the server has deleted the subscription."""
        silence = time.monotonic() - self._heard_at
        if silence > self._longest_silence:
            raise ConnectionError("The subscription has fallen silent.")
        if silence > _QUIET_SECONDS:
            request = ua.SetPublishingModeParameters(True, [self._id])
            with suppress(ua.uaerrors.BadServiceUnsupported):
                (result,) = await self._session.services.set_publishing_mode(request)
                if result.value == _CODES.BadSubscriptionIdInvalid:
                    raise ConnectionError("The server has deleted the subscription.")

    def _receive(self, result: ua.PublishResult) -> None:
        self._heard_at = time.monotonic()
        self._messages.put_nowait(result.NotificationMessage)

    def _update(self, handle: int, update: ua.DataValue) -> None:
        item, value, status = self._items[handle], good_value(update), update.StatusCode
        number, text = math.nan, None
        value = value.Text if isinstance(value, ua.LocalizedText) else value
        if isinstance(value, str):
            text = value or None
        elif isinstance(value, datetime):  # A controller's clock serves as an `alive` tag.
            text = value.isoformat()
        elif isinstance(value, int | float):
            number = finite_number(value)
            text = item.names.get(number) or label_text(value)
        elif status is None or status.is_good():
            self._tags.warn_once(item.address, "counts as bad: its value is not a number or text")
        elif status.value in _GONE:  # A server need not revive the item if the node returns.
            del self._items[handle]
            self._dead_ids += [item.server_id] if item.server_id else []
            self.missing[item.address] = f"says {status.name} for {item.address!r}"
        stamp = update.SourceTimestamp
        when = stamp.replace(tzinfo=UTC).timestamp() if stamp and stamp.year > 1970 else None
        is_first, item.has_reported = not item.has_reported, True
        self._tags.update(item.address, Reading(number, when, is_first, text=text))

    async def _monitor(
        self, nodes: Mapping[int, ua.NodeId], trigger: ua.DataChangeFilter | None
    ) -> dict[int, ua.MonitoredItemCreateResult]:
        """Creates an item for each handle's node, and returns the results by handle."""

        def create(part: list[int]) -> Any:
            requests = [
                ua.MonitoredItemCreateRequest(
                    ua.ReadValueId(nodes[handle], ua.AttributeIds.Value),
                    ua.MonitoringMode.Reporting,
                    ua.MonitoringParameters(handle, self._milliseconds, trigger, _QUEUE_SIZE, True),
                )
                for handle in part
            ]
            return self._session.services.create_monitored_items(
                ua.CreateMonitoredItemsParameters(self._id, ua.TimestampsToReturn.Both, requests)
            )

        results = await self._session.in_batches("MaxMonitoredItemsPerCall", [*nodes], create)
        return dict(zip(nodes, results, strict=True))

    async def _delete_dead_items(self) -> None:
        dead, self._dead_ids = self._dead_ids, []
        await self._session.in_batches(
            "MaxMonitoredItemsPerCall",
            dead,
            lambda part: self._session.services.delete_monitored_items(
                ua.DeleteMonitoredItemsParameters(self._id, part)
            ),
        )
