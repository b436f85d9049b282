"""Takes readings from an OPC UA server, and writes predictions to its nodes."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from datetime import UTC
from pathlib import Path
from typing import Any

from asyncua import Client, Node, ua
from asyncua.crypto import security_policies, uacrypto
from cryptography import x509

from sensorserve.feedback.prediction_record import Record
from sensorserve.inference.result import QUALITIES
from sensorserve.stream.link import TIMEOUT_SECONDS, Link, parse_url, secret
from sensorserve.stream.plant import OUTPUT_SUFFIXES, OpcUa, Plant, PlantError, addresses
from sensorserve.stream.tags import LabValue, Reading

_NODES_PER_REQUEST, _SESSION_MILLISECONDS, _POLL_SECONDS = 500, 60_000, 0.5
_FLOAT_TYPES = ua.VariantType.Float, ua.VariantType.Double
_NUMBER_TYPES = {kind.value: kind for kind in ua.VariantType if 2 <= kind.value <= 11}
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
        self, plant: Plant, settings: OpcUa, on_lab_value: Callable[[LabValue], None]
    ) -> None:
        _normalise_node_ids(plant)
        parse_url("opcua", settings.url, "opc.tcp")
        super().__init__(plant, settings.url, on_lab_value)
        needed = settings.security, settings.certificate, settings.key, settings.server_certificate
        if any(needed) and not all(needed):
            raise PlantError(
                "[opcua] needs all of security, certificate, key and server_certificate."
            )
        self._settings = settings
        self._types: dict[str, ua.VariantType] = {}  # Of the outputs' nodes.
        self._heard: set[str] = set()  # The nodes that have reported on this connection.

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Opens a session, checks the outputs' nodes, and subscribes to every tag."""
        self._client = client = Client(self.url, TIMEOUT_SECONDS)
        client.name = client.description = "sensorserve"
        client.session_timeout, self._heard = _SESSION_MILLISECONDS, set()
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
        keys = {a: key for asset in self._plant.assets.values() for key, a in asset.outputs.items()}
        for address, place in addresses(self._plant, "outputs"):
            kind, access = await self._client.get_node(address).read_attributes(wanted)
            if not (kind.Value and access.Value and kind.StatusCode and kind.StatusCode.is_good()):
                self.report_bad_tag(f"{place}: {self.url} has no variable {address!r}.")
                continue
            if not access.Value.Value & ua.AccessLevel.CurrentWrite.mask:
                self.report_bad_tag(f"{place}: this client may not write to {address!r}.")
            type_id = kind.Value.Value
            data_type = None if type_id.NamespaceIndex else _NUMBER_TYPES.get(type_id.Identifier)
            if data_type in _FLOAT_TYPES or (data_type and keys[address].endswith("_quality")):
                self._types[address] = data_type
            else:
                self.report_bad_tag(f"{place}: {address!r} must be a Float or a Double.")

    async def _subscribe(self) -> None:
        """Monitors every tag. A new timestamp is a change, so a constant reading stays fresh."""
        milliseconds = 250 * min(self._plant.every or 1, 4)
        subscription = await self._client.create_subscription(milliseconds, self)
        places = dict(addresses(self._plant, "inputs", "tags", "measured"))
        trigger = ua.DataChangeFilter(Trigger=ua.DataChangeTrigger.StatusValueTimestamp)
        for first in range(0, len(self.tags.addresses), _NODES_PER_REQUEST):
            nodes = self.tags.addresses[first : first + _NODES_PER_REQUEST]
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
        if is_good and not isinstance(value, int | float):
            self.tags.warn_once(address, "counts as bad: its value is not a number")
        is_good = is_good and isinstance(value, int | float) and math.isfinite(value)
        when = (stamp := update.SourceTimestamp) and stamp.replace(tzinfo=UTC).timestamp()
        is_first = address not in self._heard
        self._heard.add(address)
        self.tags.update(address, Reading(float(value) if is_good else math.nan, when, is_first))

    def status_change_notification(self, status: object) -> None:
        """Ignores asyncua's report, since `listen` notices a lost connection by itself."""

    async def listen(self) -> None:
        """Polls the server's state until that fails. Readings come by notification."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self._client.nodes.server_state.read_value()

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
        number: float | None
        if suffix == "_quality":
            number, status = QUALITIES.index(record.quality), _STATUS["good"]
        else:
            values = {"": record.predictions, "_lower": record.lower, "_upper": record.upper}
            number = values[suffix].get(key.removesuffix(suffix))
            status = _STATUS["bad" if number is None else record.quality]
        number = math.nan if number is None else float(number) if kind in _FLOAT_TYPES else number
        if not self._settings.write_status:
            return ua.DataValue(ua.Variant(number, kind))
        return ua.DataValue(ua.Variant(number, kind), ua.StatusCode(status), record.time)
