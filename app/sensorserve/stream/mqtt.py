"""Takes readings from an MQTT broker, and publishes predictions to it."""

import asyncio
import logging
import math
import re
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager

import aiomqtt
import msgspec
from aiomqtt.exceptions import MqttConnectError

from sensorserve.feedback.observation import parse_iso, parse_time
from sensorserve.feedback.prediction_record import Record
from sensorserve.model.categories import label_text
from sensorserve.stream.lab_tags import LabValue
from sensorserve.stream.link import TIMEOUT_SECONDS, Link, parse_url, secret
from sensorserve.stream.plant import Mqtt, Plant, PlantError, addresses
from sensorserve.stream.reading import Reading, finite_number
from sensorserve.stream.spool import Spool
from sensorserve.tables.columns.quality_codes import is_good_code

_MAX_PAYLOAD_BYTES = 4096
_QUEUED_MESSAGES, _TOPICS_PER_REQUEST, _KEEPALIVE_SECONDS = 20_000, 500, 10
_MILLISECONDS_FROM = 1e11  # As seconds, a larger time would be over 3,000 years from 1970.
_WORDS = {"true": 1.0, "false": 0.0}
# "Bad user name or password" and "not authorised", in MQTT 3 and 5.
_LOGIN_REFUSALS = 4, 5, 134, 135

_library_log = logging.getLogger(f"{__name__}.library")  # aiomqtt warns if ten publishes overlap.
_library_log.setLevel(logging.CRITICAL)


class _Message(msgspec.Struct):
    value: int | float | bool | str | None
    time: str | float | None = None
    quality: str | int | bool | None = None


_decode = msgspec.json.Decoder(dict[str, object]).decode
# A time or a quality under another name is refused. If ignored, it would pass as fresh and good.
_OTHER_NAMES = {
    "time": re.compile(r"(?i)ts?|.*(?:time|stamp|date).*"),
    "quality": re.compile(r"(?i)qc?|.*(?:qual|stat[eu]|valid|good|bad|err|fault).*"),
}


def parse_reading(payload: bytes, *, retained: bool) -> Reading:
    """Parses a bare value or {"value", "time", "quality"}, and raises ValueError otherwise."""
    if len(payload) > _MAX_PAYLOAD_BYTES:
        raise ValueError(f"it is over the limit of {_MAX_PAYLOAD_BYTES:,} bytes")
    if payload.lstrip()[:1] == b"{":
        message = msgspec.convert(fields := _decode(payload), _Message, strict=False)
        for name, aliases in _OTHER_NAMES.items():
            if name not in fields and any(map(aliases.fullmatch, fields)):
                raise ValueError(f"its {name} must be called `{name}`")
    elif (bare := payload.decode().strip()).startswith('"'):
        message = _Message(msgspec.json.decode(bare, type=str))
    else:
        message = _Message(None if bare.lower() in ("null", "nan") else bare)
    when, local_time = message.time, None
    if isinstance(when, str):
        local_time = None if parse_iso(when).tzinfo else when
        when = parse_time(when, None).timestamp()
    elif when is not None and when > _MILLISECONDS_FROM:
        when /= 1000
    if when is not None and not 0 < when < _MILLISECONDS_FROM:
        raise ValueError("its time is out of range")
    is_good = message.quality is None or is_good_code(message.quality)
    if not is_good or message.value is None or not (text := label_text(message.value)):
        return Reading(math.nan, when, retained, when is not None)
    number = _WORDS.get(text.lower(), finite_number(message.value))
    return Reading(number, when, retained, when is not None, text, local_time)


class MqttLink(Link):
    """A connection to an MQTT broker, with one topic for each tag."""

    def __init__(
        self, plant: Plant, settings: Mqtt, spool: Spool, on_lab_value: Callable[[LabValue], None]
    ) -> None:
        self._address = parse_url("mqtt", settings.url, "mqtt", "mqtts")
        for topic, place in addresses(plant, "inputs", "tags", "measured", "outputs"):
            if {*topic} & {*"+#\0"}:
                raise PlantError(f"{place} is {topic!r}. It must be one topic, with no + or #.")
        for topic, place in addresses(plant, "outputs"):
            if topic.startswith("$"):
                raise PlantError(f"{place} is {topic!r}, but topics with a $ are the broker's.")
        super().__init__(plant, settings.url, spool, on_lab_value)
        self._tls = self._tls_context(settings)

    def _tls_context(self, settings: Mqtt) -> ssl.SSLContext | None:
        if self._address.scheme == "mqtt":
            if settings.ca or settings.certificate or settings.key:
                raise PlantError("[mqtt] has a certificate, so its url must start with mqtts://.")
            return None
        try:
            context = ssl.create_default_context(cafile=settings.ca)
            if certificate := settings.certificate or settings.key:
                password = secret("mqtt", "KEY_PASSWORD") or ""
                context.load_cert_chain(certificate, settings.key, password)
        except OSError as error:
            raise PlantError(f"[mqtt] ca, certificate or key cannot be used: {error}") from None
        return context

    @asynccontextmanager
    async def connected(self, *, is_check: bool = False) -> AsyncIterator[None]:
        """Connects to the broker, and subscribes to every tag."""
        self._client = client = aiomqtt.Client(
            self._address.hostname or "",
            self._address.port or (8883 if self._tls else 1883),
            username=secret("mqtt", "USERNAME"),
            password=secret("mqtt", "PASSWORD"),
            tls_context=self._tls,
            timeout=TIMEOUT_SECONDS,
            keepalive=_KEEPALIVE_SECONDS,
            max_queued_incoming_messages=_QUEUED_MESSAGES,
            logger=_library_log,
        )
        try:
            async with client:
                await self._subscribe()
                yield
        except aiomqtt.MqttError as error:
            if isinstance(error, MqttConnectError) and error.rc in _LOGIN_REFUSALS:
                raise PlantError(
                    f"{self.url} refuses this client. Check SENSORSERVE_MQTT_USERNAME and "
                    "SENSORSERVE_MQTT_PASSWORD."
                ) from None
            if isinstance(error.__context__, ssl.SSLCertVerificationError):
                raise PlantError(f"{self.url} is not trusted. Check [mqtt] ca. {error}") from None
            raise

    async def _subscribe(self) -> None:
        labs = dict(addresses(self._plant, "measured"))  # Only lab values need QoS 1.
        for first in range(0, len(self.tags.addresses), _TOPICS_PER_REQUEST):
            topics = self.tags.addresses[first : first + _TOPICS_PER_REQUEST]
            codes = await self._client.subscribe([(topic, int(topic in labs)) for topic in topics])
            for topic, code in zip(topics, codes, strict=True):
                if getattr(code, "value", code) >= 128:  # type: ignore[operator]
                    self.report_bad_tag(f"{self.url} refuses a subscription to {topic!r}.")

    async def listen(self) -> None:
        """Passes each message to its tag. One that cannot be parsed is a bad reading."""
        async for message in self._client.messages:
            topic = message.topic.value
            try:
                reading = parse_reading(message.payload, retained=message.retain)
            except (ValueError, OverflowError, RecursionError):
                forms = 'a value, nor {"value", "time", "quality"} with an ISO 8601 or Unix time'
                self.tags.warn_once(topic, f"counts as bad: its message is not {forms}")
                reading = Reading(math.nan, None)
            self.tags.update(topic, reading)

    async def write_heartbeat(self, address: str, count: int | None) -> None:
        """Writes the counter."""
        raise NotImplementedError

    async def write(self, records: Mapping[str, Record]) -> None:
        """Publishes each output as JSON. None is retained, as it would outlive the stream."""
        sending = []
        for asset, record in records.items():
            for output, topic in self._plant.assets[asset].outputs.items():
                message = {
                    "value": record.predictions.get(output),
                    "lower": record.lower.get(output),
                    "upper": record.upper.get(output),
                    "quality": record.quality,
                    "time": record.time,
                    "version": record.version,
                }
                sending.append(self._client.publish(topic, msgspec.json.encode(message)))
        await asyncio.gather(*sending)
