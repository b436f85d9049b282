"""Subscribes to the plant's topics, and publishes predictions and the heartbeat."""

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
from sensorserve.stream.link import Link, parse_url, secret
from sensorserve.stream.mqtt.connection import (
    Broker,
    Connection,
    Publication,
    RefusedError,
    code_text,
)
from sensorserve.stream.mqtt.payloads import Topic
from sensorserve.stream.plant import Mqtt, Plant, PlantError, addresses
from sensorserve.stream.spool.file import Spool
from sensorserve.stream.tags.lab_tags import LabValue
from sensorserve.stream.tags.reading import Reading

log = logging.getLogger(__name__)

_STOPPED = b"0"  # The heartbeat of a stream that has stopped or died.
_MIN_EXPIRY_SECONDS = 2  # Brokers count whole seconds, so 1 may pass at once.
_BEAT_EXPIRY_SECONDS = 15  # Three times the longest pause between beats.
_NOTE_SECONDS = 5  # How often the spool is told that lab values still arrive.
_BRIEF_OUTAGE_SECONDS, _USUAL_QUEUE = 60, 1000
_READINGS, _LAB, _ALIVE = "", "lab", "up"  # The sessions, by the suffix of their client ids.


class MqttLink(Link):
    """The connections to an MQTT broker.

    Readings, lab values and `alive` tags each have a session. A broker limits a session's queue, so
    in a shared one the frequent messages would crowd out the rare ones while the stream is down.
    """

    def __init__(
        self, plant: Plant, settings: Mqtt, spool: Spool, on_lab_value: Callable[[LabValue], None]
    ) -> None:
        self._address = url = parse_url("mqtt", settings.url, "mqtt", "mqtts")
        self._readings = _topics(plant, "inputs", "tags", "alive")
        self._alive = dict(addresses(plant, "alive"))
        only_alive = self._alive.keys() - dict(addresses(plant, "inputs", "tags"))
        self._alive_topics = {
            n: t for n, t in self._readings.items() if {*t.addresses} <= only_alive
        }
        self._labs = _topics(plant, "measured")
        for topic, place in addresses(plant, "outputs", "heartbeat"):
            _check_topic(topic, place)
            if topic.startswith("$"):
                raise PlantError(f"{place} is {topic!r}, but topics with a $ are the broker's.")
        super().__init__(plant, settings.url, spool, on_lab_value)
        for topic, place in addresses(plant, "outputs", "heartbeat"):
            if topic in self._readings or topic in self._labs:
                raise PlantError(f"{place} is {topic!r}, which the stream also reads.")
        for topic in self._alive_topics:
            del self._readings[topic]
        tls = self._tls_context(settings)
        login = secret("mqtt", "USERNAME"), secret("mqtt", "PASSWORD")
        self._broker = Broker(url.hostname or "", url.port or (8883 if tls else 1883), tls, *login)
        self._spool, self._states = spool, spool.recall("mqtt")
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
        if not (client_id := self._states.get(key)):
            digest = hashlib.sha256(f"{socket.gethostname()} {self._plant}".encode()).hexdigest()
            client_id = f"sensorserve{digest[:9]}".encode()
            self._remember({key: client_id})
        return client_id.decode()

    def _remember(self, states: dict[str, bytes]) -> None:
        self._spool.remember("mqtt", states)
        self._states |= states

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
                start = float(self._states.get("heard at", b"nan"))
                self._outage, self._kept_labs = (start, time.time()), 0
                labs = await self._open(_LAB, self._labs, None)
                await self._subscribe(labs, dict.fromkeys(self._labs, 1))
                self._note_lab_session()
            if self._alive_topics:
                alive = await self._open(_ALIVE, self._alive_topics, None)
                await self._subscribe(alive, dict.fromkeys(self._alive_topics, 1))
            topic = self._plant.heartbeat or f"sensorserve/{self.client_id}/heartbeat"
            will = Publication(topic, _STOPPED, retain=bool(self._plant.heartbeat))
            connection = await self._open(_READINGS, self._readings, None if is_check else will)
            if not (is_check or connection.has_will):
                self.tags.warn_once(topic, "gets no last will: the broker refuses it")
            await self._subscribe_to_readings()
            if not (is_check or self._was_up):
                log.info("Its MQTT client id is %s", self.client_id)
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

        take = self._take_lab_values if suffix == _LAB else self._take_readings
        client_id = self.client_id + suffix
        if self._is_check:
            client_id = f"{self.client_id}ck{suffix[:1]}"
        connection = Connection(self._broker, client_id, on_message)
        await connection.open(will, is_persistent=not self._is_check)
        self._connections[suffix] = connection
        if await connection.catch_up() >= _USUAL_QUEUE and suffix != _ALIVE:
            log.warning(
                "The broker kept %d messages or more for %s. If that filled its queue, changes of "
                "steady tags or lab values are lost: raise its limit, such as max_queued_messages.",
                _USUAL_QUEUE,
                client_id,
            )
            if suffix == _READINGS:  # The subscriptions that follow bring back the retained ones.
                self.tags.forget_held()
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
        await self._subscribe(self._connections[_READINGS], changed)

    async def listen(self) -> None:
        """Waits until a connection is lost. Messages reach their tags as they arrive."""
        noted_at = time.monotonic()
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._connections[_READINGS].wait_until_lost(), 0.25)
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
                continue
            # Without a time, an equal value is a gateway's repeat. A guessed time would hide that.
            key, text = f"value of {address}", (reading.text or "").encode()
            if (
                reading.time is None
                and text
                and not message.retain
                and self._states.get(key) != text
            ):
                if is_kept:
                    reading = reading._replace(time=self._time_in_outage(address))
                self._remember({key: text} | ({} if is_kept else {"heard at": b"%f" % time.time()}))
            self.tags.update(address, reading)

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
        self._remember({"heard at": b"%f" % self._connections[_LAB].heard_at})

    async def write_heartbeat(self, address: str, count: int | None) -> None:
        """Publishes the counter, retained for a short time. 0 stays retained, like the will."""
        beat = Publication(address, _STOPPED, retain=True)
        if count is not None:
            beat = Publication(address, b"%d" % count, True, _BEAT_EXPIRY_SECONDS)
        (code,) = await self._connections[_READINGS].publish([beat])
        if code.is_failure:
            self.tags.warn_once(address, f"is refused by the broker: {code_text(code)}")

    async def write(self, records: Mapping[str, Record]) -> None:
        """Publishes each output as JSON. None is retained, as it would outlive the stream."""
        publications, owners = [], []
        for asset, record in records.items():
            expiry = max(math.ceil(record.period or 0), _MIN_EXPIRY_SECONDS)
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
        codes = await self._connections[_READINGS].publish(publications)
        for (topic, *_), record, code in zip(publications, owners, codes, strict=True):
            if code.is_failure:
                record.reason = f"The broker refused {topic[:300]!r}: {code_text(code)}."[:500]
                self.tags.warn_once(topic, f"is refused by the broker: {code_text(code)}")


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
