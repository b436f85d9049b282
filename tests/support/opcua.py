"""A real asyncua server on loopback that can be made to misbehave, and a link to it."""

import asyncio
import contextlib
import time
from collections import defaultdict
from datetime import UTC, datetime

from asyncua import Server, ua
from asyncua.common.utils import ServiceError

from sensorserve.feedback.prediction_record import Record
from sensorserve.stream.opcua import OpcUaLink
from sensorserve.stream.plant import read_plant
from sensorserve.stream.spool.file import Spool
from tests.support.plant import free_port, write_plant

LINES = ["urn:line1", "urn:line2"]  # At the indexes 2 and 3.
READ_WRITE, STATUS_WRITE, TIMESTAMP_WRITE = 3, 32, 64


class Plc:
    """The server. Its nodes are named by their ids, such as "ns=2;s=a"."""

    async def start(self):
        self.port, self.server, self._nodes = free_port(), Server(), set()
        self.url = f"opc.tcp://127.0.0.1:{self.port}"
        await self.server.init()
        self.server.set_endpoint(self.url)
        self.server.set_security_policy([ua.SecurityPolicyType.NoSecurity])
        self.attributes = self.server.iserver.attribute_service
        self.subscriptions = self.server.iserver.subscription_service
        self._standard = await self.server.get_namespace_array()
        await self.server.start()

    async def reset(self):
        """Leaves the inputs `a` and `b` and the output `y` in line 1."""
        await self.delete(*self._nodes)
        await self.set_namespaces(LINES)
        for name, value in ("a", 1.0), ("b", 2.0), ("y", 0.0):
            await self.add(f"ns=2;s={name}", value)

    async def set_namespaces(self, uris):
        await self.server.nodes.namespace_array.write_value([*self._standard, *uris])

    async def add(self, node_id, value, kind=ua.VariantType.Double, access=READ_WRITE):
        node = await self.server.nodes.objects.add_variable(node_id, "0:node", value, kind)
        for attribute in ua.AttributeIds.AccessLevel, ua.AttributeIds.UserAccessLevel:
            level = ua.DataValue(ua.Variant(access, ua.VariantType.Byte))
            await node.write_attribute(attribute, level)
        self._nodes.add(node_id)

    async def delete(self, *node_ids):
        items = [ua.DeleteNodesItem(ua.NodeId.from_string(each), False) for each in node_ids]
        await self.server.iserver.isession.delete_nodes(ua.DeleteNodesParameters(items))
        self._nodes -= {*node_ids}

    async def set(self, node_id, value, when=None, kind=None):
        stamped = ua.DataValue(ua.Variant(value, kind), SourceTimestamp=when or datetime.now(UTC))
        await self.server.write_attribute_value(ua.NodeId.from_string(node_id), stamped)

    def get(self, node_id):
        node = ua.NodeId.from_string(node_id)
        return self.server.iserver.aspace.read_attribute_value(node, ua.AttributeIds.Value)

    def shows(self, node_id):
        """Returns the value and the status as text, such as "5.0 Good"."""
        found = self.get(node_id)
        return f"{found.to_python()} {(found.StatusCode or ua.StatusCode()).name}"

    def filter_writes(self, monkeypatch, judge):
        """Gives `judge` each value that a client writes. It may change it, or return a refusal."""
        write = self.attributes.write

        async def filtered(params, user):
            if user.role.name == "Admin":
                return await write(params, user)
            results = []
            for each in params.NodesToWrite:
                refusal = judge(each)
                one = ua.WriteParameters([each])
                results += [ua.StatusCode(refusal)] if refusal else await write(one, user)
            return results

        monkeypatch.setattr(self.attributes, "write", filtered)


def count_requests(monkeypatch, service, method, field, most=None):
    """Returns a growing list of the requests' sizes. One over `most` is refused."""
    sizes, original = [], getattr(service, method)

    def counted(params, *rest, **options):
        if "user" in options and options["user"].role.name == "Admin":  # The server's own.
            return original(params, *rest, **options)
        sizes.append(len(getattr(params, field)))
        if most and sizes[-1] > most:
            raise ServiceError(ua.StatusCodes.BadTooManyOperations)
        return original(params, *rest, **options)

    monkeypatch.setattr(service, method, counted)
    return sizes


def make_link(folder, url, spool=None, write_status=True, heartbeat=None, **asset):
    """Returns a link for one asset, `u`. Its `heard` has the readings that each tag was given."""
    asset = {"inputs": {"a": "ns=2;s=a", "b": "ns=2;s=b"}, "outputs": {"y": "ns=2;s=y"}} | asset
    settings = {"url": "http://127.0.0.1:1", "model": "m", "every": "100ms"}
    settings |= {"heartbeat": heartbeat} if heartbeat else {}
    table = {"opcua": {"url": url, "write_status": write_status}}
    plant = read_plant(write_plant(folder / "plant.toml", table, {"u": asset}, **settings))
    link = OpcUaLink(plant, plant.opcua, spool or Spool(None), lambda *_: None)
    link.heard, update = defaultdict(list), link.tags.update

    def record(address, reading):
        link.heard[address].append(reading)
        update(address, reading)

    link.tags.update = record
    return link


def values(link, address):
    return [str(reading.value) for reading in link.heard[address]]


async def publish(link, value, quality="good", **others):
    """Publishes a prediction of `y`, and returns its record."""
    fields = {"asset": "u", "time": datetime.now(UTC), "period": 1, "features": {}}
    record = Record(predictions={"y": value} | others, quality=quality, **fields)
    await link.publish({"u": record})
    return record


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def running(link):
    """Keeps the link connected, from when each of its tags has given a reading."""
    task = asyncio.create_task(link.stay_connected())
    try:
        await until(lambda: task.done() or all(map(link.heard.get, link.tags.addresses)))
        if task.done():
            task.result()
        await until(lambda: link.is_up)
        yield link
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


class SlowLine:
    """Forwards connections to a loopback port, and holds each reply back for `delay` seconds."""

    def __init__(self, port, delay):
        self._port, self.delay, self._tasks = port, delay, []
        self.sent = b""  # By the clients.

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"opc.tcp://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(self, requests, client):
        self._tasks.append(asyncio.current_task())
        replies, server = await asyncio.open_connection("127.0.0.1", self._port)
        waiting = asyncio.Queue()

        async def receive():
            while data := await replies.read(2**16):
                waiting.put_nowait((time.monotonic() + self.delay, data))

        async def deliver():
            while True:
                due, data = await waiting.get()
                await asyncio.sleep(due - time.monotonic())
                client.write(data)

        tasks = [asyncio.create_task(job()) for job in (receive, deliver)]
        try:
            while data := await requests.read(2**16):
                self.sent += data
                server.write(data)
        finally:
            for closing in tasks:
                closing.cancel()
            client.close()
            server.close()
