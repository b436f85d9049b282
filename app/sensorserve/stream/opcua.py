"""Takes readings from an OPC UA server, and writes predictions to its nodes."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from datetime import UTC
from pathlib import Path
from typing import Any

from asyncua import Client, Node, ua
from asyncua.crypto import security_policies, uacrypto
from cryptography import x509

from sensorserve.feedback.prediction_record import Record
from sensorserve.inference.result import QUALITIES
from sensorserve.model.card import ModelCard
from sensorserve.model.categories import label_text
from sensorserve.stream.lab_tags import LabValue
from sensorserve.stream.link import TIMEOUT_SECONDS, Link, parse_url, secret
from sensorserve.stream.opcua_types import (
    as_variant,
    node_holds,
    node_types,
    read_enumerations,
    variant_type,
)
from sensorserve.stream.plant import (
    OUTPUT_SUFFIXES,
    OpcUa,
    Plant,
    PlantError,
    addresses,
    output_keys,
)
from sensorserve.stream.reading import Reading, finite_number
from sensorserve.stream.spool import Spool

_NODES_PER_REQUEST, _SESSION_MILLISECONDS, _POLL_SECONDS = 500, 60_000, 0.5
_STATUS = {quality: getattr(ua.StatusCodes, quality.title()) for quality in QUALITIES}
_LOGIN_REFUSALS = {
    getattr(ua.StatusCodes, name)
    for name in ("BadUserAccessDenied", "BadIdentityTokenRejected", "BadIdentityTokenInvalid")
}

logging.getLogger("asyncua").setLevel(logging.CRITICAL)  # It logs a traceback at each disconnect.


def _normalise_node_ids(plant: Plant) -> None:
    """Rewrites each node id in its standard form, in place, so that "ns=0;i=5" equals "i=5"."""
    for name, asset in plant.assets.items():
        for section in ("inputs", "tags", "measured", "outputs"):
            for key, text in (node_ids := getattr(asset, section)).items():
                try:
                    node = ua.NodeId.from_string(text)
                except (ua.UaError, ValueError):
                    node = None
                if node is None or "nsu=" in text or "srv=" in text:
                    raise PlantError(
                        f"[assets.{name}] {section}.{key} is {text!r}, not a node id such as "
                        '"ns=2;s=Unit1.AT".'
                    )
                node_ids[key] = node.to_string()


class OpcUaLink(Link):
    """A session with an OPC UA server, with one node for each tag."""

    def __init__(
        self, plant: Plant, settings: OpcUa, spool: Spool, on_lab_value: Callable[[LabValue], None]
    ) -> None:
        _normalise_node_ids(plant)
        parse_url("opcua", settings.url, "opc.tcp")
        super().__init__(plant, settings.url, spool, on_lab_value)
        needed = settings.security, settings.certificate, settings.key, settings.server_certificate
        if any(needed) and not all(needed):
            raise PlantError(
                "[opcua] needs all of security, certificate, key and server_certificate."
            )
        self._settings = settings
        self._types: dict[str, ua.VariantType] = {}  # Of the outputs' nodes.
        self._heard: set[str] = set()  # The nodes that have reported on this connection.
        self._enumerations: dict[str, dict[float, str]] = {}  # The names of a tag's values.

    def use(self, card: ModelCard) -> None:
        """Takes the live version's columns. It raises PlantError if a node is of the wrong type."""
        for fault in self._type_faults(card, self._types):
            raise PlantError(fault)
        super().use(card)

    def _type_faults(
        self, card: ModelCard | None, types: Mapping[str, ua.VariantType | None]
    ) -> Iterator[str]:
        keys = output_keys(card) if card else {}
        for name, asset in self._plant.assets.items():
            for key, address in asset.outputs.items():
                allowed, wanted = node_types(keys.get(key), has_status=self._settings.write_status)
                if address in types and types[address] not in allowed:
                    yield f"[assets.{name}] outputs.{key}: {address!r} must be {wanted}."

    @asynccontextmanager
    async def connected(self, *, is_check: bool = False) -> AsyncIterator[None]:
        """Opens a session, checks the outputs' nodes, and subscribes to every tag."""
        self._client = client = Client(self.url, TIMEOUT_SECONDS)
        client.name = client.description = "sensorserve"
        client.session_timeout, self._heard, self._enumerations = _SESSION_MILLISECONDS, set(), {}
        if user := secret("opcua", "USERNAME"):
            client.set_user(user)
            client.set_password(secret("opcua", "PASSWORD") or "")
        if self._settings.security:
            await self._secure()
        try:
            async with client:
                await self._check_outputs()
                await self._subscribe()
                yield
        except ua.UaStatusCodeError as error:
            if error.code in _LOGIN_REFUSALS:
                raise PlantError(
                    f"{self.url} refuses this client. Check SENSORSERVE_OPCUA_USERNAME and "
                    "SENSORSERVE_OPCUA_PASSWORD."
                ) from None
            raise

    async def _secure(self) -> None:
        settings = self._settings
        policy = getattr(security_policies, f"SecurityPolicy{settings.security}")
        try:
            certificate = await uacrypto.load_certificate(Path(settings.certificate or ""))
            names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
            # A server refuses a client whose application URI is not its certificate's.
            self._client.application_uri, *_ = names.value.get_values_for_type(
                x509.UniformResourceIdentifier
            )
            files = settings.certificate or "", settings.key or ""
            await self._client.set_security(
                policy, *files, secret("opcua", "KEY_PASSWORD"), settings.server_certificate
            )
        except (ValueError, TypeError, OSError, x509.ExtensionNotFound) as error:
            raise PlantError(
                "[opcua] A certificate or the key cannot be used. Each is a .pem or .der file, and "
                f"the client's certificate has a URI among its names. {error}"
            ) from None

    async def _check_outputs(self) -> None:
        """Checks that each output's node can be written, and notes its data type."""
        self._types, wanted = {}, [ua.AttributeIds.DataType, ua.AttributeIds.UserAccessLevel]
        types: dict[str, ua.VariantType | None] = {}
        for address, place in addresses(self._plant, "outputs"):
            kind, access = await self._client.get_node(address).read_attributes(wanted)
            if not (kind.Value and access.Value and kind.StatusCode and kind.StatusCode.is_good()):
                self.report_bad_tag(f"{place}: {self.url} has no variable {address!r}.")
                continue
            if not access.Value.Value & ua.AccessLevel.CurrentWrite.mask:
                self.report_bad_tag(f"{place}: this client may not write to {address!r}.")
            types[address] = variant_type(kind.Value.Value)
        for fault in self._type_faults(self._card, types):
            self.report_bad_tag(fault)
        self._types = {address: kind for address, kind in types.items() if kind}

    async def _subscribe(self) -> None:
        """Monitors every tag. A new timestamp is a change, so a constant reading stays fresh."""
        milliseconds = 250 * min(self._plant.every or 1, 4)
        subscription = await self._client.create_subscription(milliseconds, self)
        places = dict(addresses(self._plant, "inputs", "tags", "measured"))
        trigger = ua.DataChangeFilter(Trigger=ua.DataChangeTrigger.StatusValueTimestamp)
        for first in range(0, len(self.tags.addresses), _NODES_PER_REQUEST):
            nodes = self.tags.addresses[first : first + _NODES_PER_REQUEST]
            self._enumerations |= await read_enumerations(self._client, nodes)
            results = await subscription.create_monitored_items(
                ua.MonitoredItemCreateRequest(
                    ua.ReadValueId(ua.NodeId.from_string(node), ua.AttributeIds.Value),
                    ua.MonitoringMode.Reporting,
                    ua.MonitoringParameters(handle, milliseconds, trigger, 8, True),
                )
                for handle, node in enumerate(nodes, first + 1)
            )
            for node, result in zip(nodes, results, strict=True):
                if isinstance(result, ua.StatusCode):
                    self.report_bad_tag(
                        f"{places[node]}: {self.url} says {result.name} for {node!r}."
                    )

    def datachange_notification(self, node: Node, value: Any, data: Any) -> None:
        """Passes a node's new value to its tag. asyncua calls it."""
        address, update = node.nodeid.to_string(), data.monitored_item.Value
        is_good = update.StatusCode is None or update.StatusCode.is_good()
        number, text = math.nan, None
        value = value.Text if isinstance(value, ua.LocalizedText) else value
        if is_good and isinstance(value, str):
            text = value or None
        elif is_good and isinstance(value, int | float):
            number = finite_number(value)
            text = self._enumerations.get(address, {}).get(number) or label_text(value)
        elif is_good:
            self.tags.warn_once(address, "counts as bad: its value is not a number or text")
        when = (stamp := update.SourceTimestamp) and stamp.replace(tzinfo=UTC).timestamp()
        is_first = address not in self._heard
        self._heard.add(address)
        self.tags.update(address, Reading(number, when, is_first, text=text))

    def status_change_notification(self, status: object) -> None:
        """Ignores asyncua's report, since `listen` notices a lost connection by itself."""

    async def listen(self) -> None:
        """Polls the server's state until that fails. Readings come by notification."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self._client.nodes.server_state.read_value()

    async def write_heartbeat(self, address: str, count: int | None) -> None:
        """Writes the counter."""
        raise NotImplementedError

    async def write(self, records: Mapping[str, Record]) -> None:
        """Writes each output's node. If one is refused, its record's `reason` says so."""
        writes = [
            (address, self._data_value(record, key, address), record)
            for asset, record in records.items()
            for key, address in self._plant.assets[asset].outputs.items()
        ]
        for first in range(0, len(writes), _NODES_PER_REQUEST):
            nodes, values, sources = zip(*writes[first : first + _NODES_PER_REQUEST], strict=True)
            results = await self._client.write_values(
                map(self._client.get_node, nodes), values, False
            )
            for node, record, result in zip(nodes, sources, results, strict=True):
                if not result.is_good():
                    problem = f"is not written: {result.name}"
                    record.reason = f"{node[:300]} {problem}."
                    if result.value == ua.StatusCodes.BadWriteNotSupported:
                        problem += ". If it takes no status or time, set write_status = false"
                    self.tags.warn_once(node, problem)

    def _data_value(self, record: Record, key: str, address: str) -> ua.DataValue:
        """Returns what to write for a key of `outputs`, such as NOX or NOX_upper."""
        kind = self._types.get(address, ua.VariantType.Double)
        suffixes = () if key in record.predictions else OUTPUT_SUFFIXES
        suffix = next(filter(key.endswith, suffixes), "")
        value: float | str | None
        if suffix == "_quality":
            value, status = QUALITIES.index(record.quality), _STATUS["good"]
        else:
            bounds = record.lower if suffix == "_lower" else record.upper
            value = (bounds if suffix else record.predictions).get(key.removesuffix(suffix))
            if value is not None and not node_holds(kind, value):
                record.reason = f"{address[:200]} ({kind.name}) cannot hold {value!r:.200}."
                self.tags.warn_once(address, "is written as bad: its type cannot hold the value")
                value = None
            status = _STATUS["bad" if value is None else record.quality]
        if not self._settings.write_status:
            return ua.DataValue(as_variant(value, kind))
        return ua.DataValue(as_variant(value, kind), ua.StatusCode(status), record.time)
