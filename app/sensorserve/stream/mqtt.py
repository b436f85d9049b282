"""Takes readings from an MQTT broker, and publishes predictions to it."""

import asyncio
import hashlib
import logging
import math
import socket
import ssl
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress

import msgspec
from paho.mqtt.client import MQTTMessage

from sensorserve.common.zones import find_zone
from sensorserve.feedback.prediction_record import Record
from sensorserve.model.card import ModelCard
from sensorserve.stream.json_paths import JsonPaths
from sensorserve.stream.lab_tags import LabValue
from sensorserve.stream.link import Link, parse_url, secret
from sensorserve.stream.mqtt_connection import (
    Broker,
    Connection,
    Publication,
    RefusedError,
    code_text,
)
from sensorserve.stream.payloads import Topic
from sensorserve.stream.plant import Mqtt, Plant, PlantError, addresses
from sensorserve.stream.reading import Reading
from sensorserve.stream.spool import Spool

log = logging.getLogger(__name__)

_STOPPED = b"0"  # The heartbeat of a stream that has stopped or died.
_MIN_EXPIRY_SECONDS = 2  # Brokers count whole seconds, so 1 may pass at once.
_NOTE_SECONDS = 5  # How often the spool is told that lab values still arrive.
_BRIEF_OUTAGE_SECONDS = 60
_LAB = "lab"  # The suffix of the client id of the lab values' session.


class MqttLink(Link):
    """The connections to an MQTT broker.

    Lab values have a session of their own. A broker limits each session's queue, and in a shared
    one the other tags would crowd them out while the stream is down.
    """

    def __init__(
        self, plant: Plant, settings: Mqtt, spool: Spool, on_lab_value: Callable[[LabValue], None]
    ) -> None:
        self._address = url = parse_url("mqtt", settings.url, "mqtt", "mqtts")
        self._readings = _topics(plant, "inputs", "tags", "alive")
        self._labs = _topics(plant, "measured")
        for topic, place in addresses(plant, "outputs", "heartbeat"):
            _check_topic(topic, place)
            if topic.startswith("$"):
                raise PlantError(f"{place} is {topic!r}, but topics with a $ are the broker's.")
        super().__init__(plant, settings.url, spool, on_lab_value)
        for topic, place in addresses(plant, "outputs", "heartbeat"):
            if topic in self._readings or topic in self._labs:
                raise PlantError(f"{place} is {topic!r}, which the stream also reads.")
        tls = self._tls_context(settings)
        login = secret("mqtt", "USERNAME"), secret("mqtt", "PASSWORD")
        self._broker = Broker(url.hostname or "", url.port or (8883 if tls else 1883), tls, *login)
        self._spool, self._alive = spool, dict(addresses(plant, "alive"))
        self.client_id = settings.client_id or self._default_client_id()
        self._connections: dict[str, Connection] = {}  # By the suffix of the client id.
        self._subscribed: dict[str, int] = {}  # The QoS of each topic of readings.
        self._has_new_card = False
        self._outage, self._kept_labs = (math.nan, math.nan), 0  # Its start and end.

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

    def _default_client_id(self) -> str:
        """Returns an id for this host and file. The spool keeps it, so it outlasts an edit.

        With its suffix it has 23 letters and digits, which every broker must accept.
        """
        key = f"client id of {self._plant.spool}"
        if not (client_id := self._spool.recall("mqtt").get(key)):
            digest = hashlib.sha256(f"{socket.gethostname()} {self._plant}".encode()).hexdigest()
            client_id = f"sensorserve{digest[:9]}".encode()
            self._spool.remember("mqtt", {key: client_id})
        return client_id.decode()

    def use(self, card: ModelCard) -> None:
        """Takes the live version's columns, whose steady inputs need QoS 1."""
        super().use(card)
        self._has_new_card = True

    @asynccontextmanager
    async def connected(self, *, is_check: bool = False) -> AsyncIterator[None]:
        """Connects, takes what the sessions kept, and subscribes to every tag."""
        self._connections, self._subscribed, self._is_check = {}, {}, is_check
        try:
            if self._labs:
                start = float(self._spool.recall("mqtt").get("heard at", b"nan"))
                self._outage, self._kept_labs = (start, time.time()), 0
                labs = await self._open(_LAB, self._labs, None)
                await self._subscribe(labs, dict.fromkeys(self._labs, 1))
                self._note_lab_session()
            topic = self._plant.heartbeat or f"sensorserve/{self.client_id}/heartbeat"
            will = Publication(topic, _STOPPED, retain=bool(self._plant.heartbeat))
            connection = await self._open("", self._readings, None if is_check else will)
            if not (is_check or connection.has_will):
                self.tags.warn_once(topic, "gets no last will: the broker refuses it")
            await self._subscribe_to_readings()
            yield
        except Exception as error:
            for connection in self._connections.values():
                connection.abort(error)
            if isinstance(error, RefusedError) and error.is_login:
                raise PlantError(
                    f"{self.url} refuses this client. Check SENSORSERVE_MQTT_USERNAME and "
                    "SENSORSERVE_MQTT_PASSWORD."
                ) from None
            if isinstance(error, ssl.SSLCertVerificationError):
                raise PlantError(f"{self.url} is not trusted. Check [mqtt] ca. {error}") from None
            raise
        finally:
            for connection in self._connections.values():
                connection.close()

    async def _open(
        self, suffix: str, topics: dict[str, Topic], will: Publication | None
    ) -> Connection:
        def on_message(message: MQTTMessage, is_kept: bool) -> None:
            if topic := topics.get(message.topic):
                take(topic, message, is_kept)
            else:  # The session has it from an earlier version of the file.
                connection.unsubscribe(message.topic)

        take = self._take_lab_values if suffix else self._take_readings
        client_id = self.client_id + suffix
        if self._is_check:
            client_id = f"{self.client_id}ck{suffix[:1]}"
        connection = Connection(self._broker, client_id, on_message)
        await connection.open(will, is_persistent=not self._is_check)
        self._connections[suffix] = connection
        await connection.catch_up()
        return connection

    async def _subscribe(self, connection: Connection, topics: Mapping[str, int]) -> None:
        for topic, code in (await connection.subscribe(list(topics.items()))).items():
            self.report_bad_tag(
                f"{self.url} refuses a subscription to {topic!r}: {code_text(code)}."
            )

    async def _subscribe_to_readings(self) -> None:
        """Subscribes where the QoS has changed. At 0, the broker keeps no backlog of readings."""
        self._has_new_card, changed = False, {}
        for name, topic in self._readings.items():
            qos = int(any(self.tags.is_steady(a) or a in self._alive for a in topic.addresses))
            if self._subscribed.get(name) != qos:
                self._subscribed[name] = changed[name] = qos
        await self._subscribe(self._connections[""], changed)

    async def listen(self) -> None:
        """Waits until a connection is lost. Messages reach their tags as they arrive."""
        noted_at = time.monotonic()
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._connections[""].wait_until_lost(), 0.25)
            for connection in self._connections.values():
                connection.raise_if_lost()
            if self._has_new_card:
                await self._subscribe_to_readings()
            if self._labs and time.monotonic() - noted_at > _NOTE_SECONDS:
                noted_at = time.monotonic()
                self._note_lab_session()

    def _take_readings(self, topic: Topic, message: MQTTMessage, is_kept: bool) -> None:
        is_replayed = message.retain or is_kept
        for address, reading in topic.read(bytes(message.payload), is_replayed=is_replayed):
            if isinstance(reading, str):
                self.tags.warn_once(address, f"counts as bad: {reading}")
                self.tags.update(address, Reading(math.nan, None, is_replayed))
            else:
                self.tags.update(address, reading)

    def _take_lab_values(self, topic: Topic, message: MQTTMessage, is_kept: bool) -> None:
        for address, reading in topic.read(bytes(message.payload), is_replayed=message.retain):
            if isinstance(reading, str):
                log.warning(
                    "%r is unreadable: %s. It sent %.300r", address, reading, message.payload
                )
                self.tags.update(address, Reading(math.nan, None, message.retain))
            elif is_kept and reading.time is None and not message.retain:
                self.tags.update(address, reading._replace(time=self._time_in_outage(address)))
            else:
                self.tags.update(address, reading)
                if reading.time is None and not message.retain:
                    self._spool.remember("mqtt", {"heard at": b"%f" % time.time()})

    def _time_in_outage(self, address: str) -> float | None:
        """Returns a time for a kept lab value that has none: the middle of the outage.

        MQTT does not say when a message was published. The middle is the least wrong, and after a
        long outage it has no readings, so the value is not compared with the wrong ones.
        """
        start, end = self._outage
        if not end - start <= _BRIEF_OUTAGE_SECONDS:
            self.tags.warn_once(address, "sent a lab value in an outage, so its time is a guess")
        self._kept_labs += 1  # Each gets a time of its own, in order.
        return (start + end) / 2 + self._kept_labs / 1000 if start < end else None

    def _note_lab_session(self) -> None:
        """Stores the time from which a later outage counts."""
        self._spool.remember("mqtt", {"heard at": b"%f" % self._connections[_LAB].heard_at})

    async def write_heartbeat(self, address: str, count: int | None) -> None:
        """Publishes the counter, retained for three ticks. 0 stays retained, like the will."""
        beat = Publication(address, _STOPPED, retain=True)
        if count is not None:
            periods = self._plant.every, self._plant.period, self._card and self._card.period
            longest = max((period for period in periods if period), default=5)
            beat = Publication(address, b"%d" % count, True, _expiry(3 * longest))
        (code,) = await self._connections[""].publish([beat])
        if code.is_failure:
            self.tags.warn_once(address, f"is refused by the broker: {code_text(code)}")

    async def write(self, records: Mapping[str, Record]) -> None:
        """Publishes each output as JSON. None is retained, as it would outlive the stream."""
        publications, owners = [], []
        for asset, record in records.items():
            expiry = _expiry(record.period or 0)
            for output, topic in self._plant.assets[asset].outputs.items():
                message = {
                    "value": record.predictions.get(output),
                    "lower": record.lower.get(output),
                    "upper": record.upper.get(output),
                    "quality": record.quality,
                    "time": record.time,
                    "version": record.version,
                }
                publications.append(Publication(topic, msgspec.json.encode(message), False, expiry))
                owners.append(record)
        codes = await self._connections[""].publish(publications)
        for (topic, *_), record, code in zip(publications, owners, codes, strict=True):
            if code.is_failure:
                record.reason = f"The broker refused {topic[:300]!r}: {code_text(code)}."[:500]
                self.tags.warn_once(topic, f"is refused by the broker: {code_text(code)}")


def _expiry(seconds: float) -> int:
    return max(math.ceil(seconds), _MIN_EXPIRY_SECONDS)


def _check_topic(topic: str, place: str) -> None:
    if {*topic} & {*"+#\0"} or topic.startswith(("$share/", "$queue/")):
        raise PlantError(f"{place} is {topic!r}. It must be one topic, with no +, # or $share.")


def _topics(plant: Plant, *sections: str) -> dict[str, Topic]:
    """Returns the tags of these sections, grouped by topic."""
    zone = find_zone(plant.time_zone) if plant.time_zone else None
    topics: dict[str, Topic] = {}
    for address, place in dict(addresses(plant, *sections)).items():
        tag = plant.json_tags.get(address)
        _check_topic(name := tag.topic if tag else address, place)
        if name not in topics:
            topics[name] = Topic(zone, has_lab_values="measured" in sections)
        topics[name].add(address, JsonPaths(tag.value, tag.time, tag.quality) if tag else None)
    return topics
