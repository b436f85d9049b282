"""A mosquitto with an access list, a proxy that makes it an old or a stalling one, and a client."""

import asyncio
import contextlib
import queue
import subprocess

import paho.mqtt.client as paho

from tests.support.needs import need_program
from tests.support.plant import free_port, is_listening
from tests.support.server import eventually


@contextlib.contextmanager
def guarded_broker(folder):
    """Yields the port of a broker with the default limits, which denies `denied/#`."""
    port = free_port()
    (folder / "acl").write_text("topic deny denied/#\ntopic readwrite #\n")
    lines = f"listener {port} 127.0.0.1", "allow_anonymous true", f"acl_file {folder}/acl"
    (folder / "conf").write_text("\n".join(["user root", "set_tcp_nodelay true", *lines, ""]))
    command = need_program("mosquitto"), "-c", folder / "conf"
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: is_listening(port), 10)
            yield port
        finally:
            process.kill()


class Proxy:
    """Forwards to a broker on loopback. `refuse` maps a CONNECT packet to a CONNACK, or to None."""

    def __init__(self, broker_port, refuse=lambda _: None):
        self.port, self.is_stalled = free_port(), False
        self._broker_port, self._refuse, self._writers = broker_port, refuse, []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", self.port)
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()
        await self._server.wait_closed()

    def cut(self):
        for writer in self._writers:
            writer.close()

    async def _serve(self, reader, writer):
        self._writers.append(writer)
        if (refusal := self._refuse(connect := await reader.read(4096))) is not None:
            writer.write(refusal)
            writer.close()
            return
        answers, upstream = await asyncio.open_connection("127.0.0.1", self._broker_port)
        self._writers.append(upstream)
        upstream.write(connect)
        await asyncio.gather(self._copy(reader, upstream), self._copy(answers, writer))

    async def _copy(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65536):
                if not self.is_stalled:
                    writer.write(data)


class Peer(contextlib.AbstractContextManager):
    """Another client of the broker: a gateway, or the control system."""

    def __init__(self, port, *topics):
        self.heard, subscribed = [], queue.Queue()
        self._client = paho.Client(paho.CallbackAPIVersion.VERSION2, protocol=paho.MQTTv5)
        self._client.on_message = lambda _, __, message: self.heard.append(message)
        self._client.on_subscribe = lambda *_: subscribed.put(None)
        self._client.connect("127.0.0.1", port)
        self._client.loop_start()
        for topic in topics:
            self._client.subscribe(topic, 1)
            subscribed.get(timeout=10)

    def send(self, *messages, qos=1, retain=False):
        """Publishes each (topic, payload), and returns when the broker has them all."""
        for topic, payload in messages:
            self._client.publish(topic, payload, qos, retain)
        self._client.publish("unheard", qos=1).wait_for_publish(60)

    def __exit__(self, *_):
        self._client.disconnect()
        self._client.loop_stop()
