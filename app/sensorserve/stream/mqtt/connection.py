"""One connection to an MQTT broker: paho's client, driven by the event loop.

It uses paho directly, since aiomqtt acknowledges a message before it is handled, and drops the
reason code of a refused publication.
"""

import asyncio
import functools
import socket
import ssl
import struct
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from sensorserve.stream.link import TIMEOUT_SECONDS

_KEEPALIVE_SECONDS, _SESSION_SECONDS = 10, 7 * 86_400
_MAX_IN_FLIGHT = 1000  # Unacknowledged messages in each direction, unless the broker takes fewer.
_TURN_SECONDS = 0.01  # Of reading messages. Then the event loop's other tasks run.
_TOPICS_PER_REQUEST = 250  # Their retained messages must fit the broker's queue: often 1,000.
_UNUSED_TOPIC = "sensorserve/unused"
_NO_ANSWER = f"The broker has not answered for {TIMEOUT_SECONDS} s."
_API = CallbackAPIVersion.VERSION2
# The reason codes of MQTT 5, to which paho also converts those of 3.1.1.
_UNSUPPORTED_VERSION, _BAD_LOGIN, _NOT_AUTHORIZED, _TAKEN_OVER = 132, 134, 135, 142
_BAD_TOPIC, _NO_RETAIN, _NO_QOS = 144, 154, 155


class Broker(NamedTuple):
    """Where a broker is, and how to log in."""

    host: str
    port: int
    tls: ssl.SSLContext | None
    username: str | None
    password: str | None


class Publication(NamedTuple):
    """A message to publish."""

    topic: str
    payload: bytes
    retain: bool = False
    expiry: int | None = None  # Seconds for which an MQTT 5 broker may keep it.


class RefusedError(ConnectionError):
    """The broker has refused the connection."""

    def __init__(self, code: ReasonCode) -> None:
        super().__init__(f"The broker refuses the connection: {code_text(code)}.")
        self.code, self.is_login = code.value, code.value in (_BAD_LOGIN, _NOT_AUTHORIZED)


def code_text(code: ReasonCode) -> str:
    """Returns a reason code's name and number."""
    return f"{code} (reason code {code.value})"


class Connection:
    """A connection that is opened once, so that nothing is sent again after a reconnection.

    A message is acknowledged when `on_message` returns. If that raises, the connection ends and
    the broker keeps the message. There is no queue here that could overflow. The second argument
    says whether the session kept the message during an outage.
    """

    def __init__(
        self, broker: Broker, client_id: str, on_message: Callable[[MQTTMessage, bool], None]
    ) -> None:
        self._broker, self._client_id, self._on_message = broker, client_id, on_message
        self._loop = asyncio.get_running_loop()
        self._replies: dict[int, asyncio.Future[Any]] = {}  # By packet id. CONNACK's is 0.
        self._unsent: deque[tuple[Publication, asyncio.Future[ReasonCode]]] = deque()
        self._in_flight: dict[int, float] = {}  # When each unacknowledged publication was sent.
        self._messages = self._with_qos_1 = self._retained = 0  # Counts of the messages received.
        self._reading_seconds = 0.0
        self._error: Exception | None = None
        self._is_catching_up = self.has_will = False
        self.heard_at = time.time()  # When the broker last sent anything.

    async def open(self, will: Publication | None, *, is_persistent: bool) -> None:
        """Connects, by MQTT 5 or else 3.1.1. A will that the broker refuses is left out."""
        self._is_v5, will_qos = True, 1
        while True:
            try:
                await self._connect(will, will_qos, is_persistent)
                self.has_will = will is not None
                return
            except RefusedError as error:
                if error.code == _UNSUPPORTED_VERSION and self._is_v5:
                    self._is_v5 = False
                elif will and will_qos and error.code in (_NO_RETAIN, _NO_QOS):
                    will, will_qos = will._replace(retain=False), 0
                elif will and error.code in (_NOT_AUTHORIZED, _BAD_TOPIC):
                    will = None
                else:
                    raise
            except ConnectionResetError:  # Some brokers hang up on a version that they lack.
                if not self._is_v5:
                    raise
                self._is_v5 = False

    async def _connect(self, will: Publication | None, will_qos: int, is_persistent: bool) -> None:
        options: dict[str, Any] = {}
        if self._is_v5:
            client = Client(_API, self._client_id, protocol=MQTTProtocolVersion.MQTTv5)
            properties = _properties(
                PacketTypes.CONNECT,
                SessionExpiryInterval=_SESSION_SECONDS if is_persistent else 0,
                ReceiveMaximum=_MAX_IN_FLIGHT,
            )
            options = {"clean_start": not is_persistent, "properties": properties}
        else:
            client = Client(_API, self._client_id, not is_persistent, reconnect_on_failure=False)
        host, port, tls, username, password = self._broker
        client.max_inflight_messages = 0  # paho's own limit cannot follow the broker's.
        client.username_pw_set(username, password)
        if tls:
            client.tls_set_context(tls)
        if will:
            client.will_set(will.topic, will.payload, will_qos, will.retain)
        await asyncio.to_thread(client.connect, host, port, _KEEPALIVE_SECONDS, **options)
        self._attach(client)
        try:
            limits = await self._reply(0)
        except BaseException:
            self.abort(ConnectionError("It was not opened."))
            raise
        self._window = min(getattr(limits, "ReceiveMaximum", _MAX_IN_FLIGHT), _MAX_IN_FLIGHT)
        self._qos = min(getattr(limits, "MaximumQoS", 1), 1)
        self._can_retain = bool(getattr(limits, "RetainAvailable", True))

    def _attach(self, client: Client) -> None:
        """Hands a client that has sent CONNECT to the event loop."""
        if not isinstance(connected := client.socket(), socket.socket):
            raise ConnectionResetError("The broker has closed the connection.")
        self._client, self._socket, self._error, loop = client, connected, None, self._loop
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        descriptor = connected.fileno()
        client.on_socket_register_write = lambda *_: loop.add_writer(descriptor, client.loop_write)
        client.on_socket_unregister_write, client.on_socket_close = self._written, self._detach
        client.on_connect, client.on_disconnect = self._connected, self._disconnected
        client.on_message, client.on_publish = self._received, self._published
        client.on_subscribe = client.on_unsubscribe = self._answered
        loop.add_reader(descriptor, self._read)
        self._timer = loop.call_later(1, self._keep_alive)

    def _written(self, *_: object) -> None:
        self._loop.remove_writer(self._socket.fileno())

    def _detach(self, *_: object) -> None:
        """Takes the socket from the event loop, which must happen before it is closed."""
        self._client.on_socket_register_write = self._client.on_socket_unregister_write = None
        if (descriptor := self._socket.fileno()) >= 0:
            self._loop.remove_reader(descriptor)
            self._loop.remove_writer(descriptor)

    async def catch_up(self) -> int:
        """Passes the messages that the session kept to `on_message`, and returns their count.

        No packet marks their end, but the broker sends more as soon as some are acknowledged. So
        they have all come once a round trip brings none.
        """
        deadline, before = self._waiting_clock() + TIMEOUT_SECONDS, -1
        while (
            self._is_catching_up and before != self._with_qos_1 and self._waiting_clock() < deadline
        ):
            before = self._with_qos_1
            await self._round_trip()
            await self._round_trip()
        self._is_catching_up = False
        return self._with_qos_1

    async def subscribe(self, topics: Sequence[tuple[str, int]]) -> dict[str, ReasonCode]:
        """Subscribes at each QoS, takes the retained messages, and returns the refusals."""
        refused: dict[str, ReasonCode] = {}
        for first in range(0, len(topics), _TOPICS_PER_REQUEST):
            batch, before = list(topics[first : first + _TOPICS_PER_REQUEST]), -1
            codes = await self._reply(self._client.subscribe(batch)[1])
            refused |= {t: c for (t, _), c in zip(batch, codes, strict=True) if c.is_failure}
            while before != self._retained:
                before = self._retained
                await self._round_trip()
        return refused

    def unsubscribe(self, topic: str) -> None:
        """Ends a subscription, without waiting for the answer."""
        self._client.unsubscribe(topic)

    async def publish(self, publications: Sequence[Publication]) -> list[ReasonCode]:
        """Returns the broker's answer to each. If it is cancelled, the rest are never sent."""
        self.raise_if_lost()
        answers: list[asyncio.Future[ReasonCode]] = [
            self._loop.create_future() for _ in publications
        ]
        self._unsent.extend(zip(publications, answers, strict=True))
        self._send()
        return await asyncio.gather(*answers)

    async def wait_until_lost(self) -> None:
        """Raises the cause when the connection ends."""
        self.raise_if_lost()
        self._replies[-1] = lost = self._loop.create_future()
        await lost

    def raise_if_lost(self) -> None:
        """Raises the cause if the connection has ended."""
        if self._error:
            raise self._error

    def close(self) -> None:
        """Disconnects in good order, so that the broker discards the will."""
        if not self._error:
            self._client.disconnect()
            self._client.loop_write()
            self.abort(ConnectionError("The connection was closed."))

    def abort(self, error: Exception) -> None:
        """Drops the connection and whatever it has not yet sent. The broker publishes the will."""
        self._fail(error)
        with suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._socket.close()

    def _fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._timer.cancel()
        self._detach()
        for reply in (*self._replies.values(), *(answer for _, answer in self._unsent)):
            if not reply.done():
                reply.set_exception(self._error)
        self._replies.clear()
        self._unsent.clear()

    async def _round_trip(self) -> None:
        await self._reply(self._client.unsubscribe(_UNUSED_TOPIC)[1])

    async def _reply(self, packet_id: int | None) -> Any:
        self.raise_if_lost()
        assert packet_id is not None
        self._replies[packet_id] = reply = self._loop.create_future()
        deadline = self._waiting_clock() + TIMEOUT_SECONDS
        try:
            while not reply.done() and (left := deadline - self._waiting_clock()) > 0:
                await asyncio.wait([reply], timeout=left)
            if not reply.done():
                raise TimeoutError(_NO_ANSWER)
            return reply.result()
        finally:
            reply.cancel()

    def _send(self) -> None:
        while self._unsent and len(self._in_flight) < self._window:
            (topic, payload, retain, expiry), answer = self._unsent.popleft()
            if not answer.done():
                properties = _expiring(expiry) if expiry and self._is_v5 else None
                retain = retain and self._can_retain
                packet_id = self._client.publish(topic, payload, self._qos, retain, properties).mid
                self._replies[packet_id], self._in_flight[packet_id] = answer, time.monotonic()

    def _read(self) -> None:
        start = time.monotonic()
        try:
            while time.monotonic() - start < _TURN_SECONDS:
                before = self._messages
                if self._error or self._client.loop_read() or self._error:
                    return
                self.heard_at = time.time()
                if before == self._messages:
                    break
                if self._client.want_write():  # An acknowledgement, which a kill would lose.
                    self._client.loop_write()
            if isinstance(self._socket, ssl.SSLSocket) and self._socket.pending():
                self._loop.call_soon(self._read)  # The event loop cannot see decrypted bytes.
        except Exception as error:
            self.abort(error)
        finally:
            self._reading_seconds += time.monotonic() - start

    def _waiting_clock(self) -> float:
        """Returns a time that stands still while messages are read, so a backlog is no timeout."""
        return time.monotonic() - self._reading_seconds

    def _keep_alive(self) -> None:
        self._timer = self._loop.call_later(1, self._keep_alive)
        now = time.monotonic()
        if now - next(iter(self._in_flight.values()), now) > TIMEOUT_SECONDS:
            self.abort(TimeoutError(_NO_ANSWER))
        else:
            self._client.loop_misc()

    def _resolve(self, packet_id: int, result: object) -> None:
        if (reply := self._replies.pop(packet_id, None)) and not reply.done():
            reply.set_result(result)

    def _connected(self, _: Client, __: Any, flags: Any, code: ReasonCode, limits: Any) -> None:
        if code.is_failure:
            self._fail(RefusedError(code))
        else:
            self._is_catching_up = flags.session_present  # Kept messages follow at once.
            self._resolve(0, limits)

    def _disconnected(self, _: Client, __: Any, flags: Any, code: ReasonCode, ___: Any) -> None:
        cause = "The connection was lost."
        if code.value == _TAKEN_OVER:
            cause = f"Another client has the id {self._client_id!r}. Set [mqtt] client_id."
        elif flags.is_disconnect_packet_from_server:
            cause = f"The broker has closed the connection: {code_text(code)}."
        self._fail(ConnectionResetError(cause))

    def _received(self, _: Client, __: Any, message: MQTTMessage) -> None:
        self._messages += 1
        self._retained += message.retain
        self._with_qos_1 += message.qos > 0
        self._on_message(message, self._is_catching_up)

    def _published(self, _: Client, __: Any, packet_id: int, code: ReasonCode, ___: Any) -> None:
        del self._in_flight[packet_id]
        self._resolve(packet_id, code)
        self._send()

    def _answered(self, _: Client, __: Any, packet_id: int, codes: Any, ___: Any) -> None:
        self._resolve(packet_id, codes)


def _properties(packet_type: int, **values: int) -> Properties:
    properties = Properties(packet_type)  # type: ignore[no-untyped-call]
    for name, value in values.items():
        setattr(properties, name, value)
    return properties


@functools.lru_cache(8)
def _expiring(seconds: int) -> Properties:
    return _properties(PacketTypes.PUBLISH, MessageExpiryInterval=seconds)
