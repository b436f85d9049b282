"""`sensorserve stream` between a real asyncua server, with encryption and a user, and a service."""

import asyncio
import itertools
import math
import threading
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from asyncua import Server as UaServer
from asyncua import ua
from asyncua.crypto.permission_rules import User, UserRole

from sensorserve.stream.opcua import OpcUaLink
from sensorserve.stream.plant import PlantError, read_plant
from sensorserve.stream.spool.file import Spool
from tests.support.plant import Streaming, free_port, make_certificate, write_plant
from tests.support.unit import INPUTS, USUAL

USER = {"SENSORSERVE_OPCUA_USERNAME": "plant", "SENSORSERVE_OPCUA_PASSWORD": "hunter2"}
OUTPUTS = {
    "y": ua.VariantType.Float,
    "y_upper": ua.VariantType.Double,
    "y_quality": ua.VariantType.Int16,
}


class Controller:
    """Its readings change twenty times a second, except `air`, which last did an hour ago."""

    def __init__(self, folder):
        self.folder, self.url = folder, f"opc.tcp://127.0.0.1:{free_port()}"
        self._loop = asyncio.new_event_loop()
        for name in ("server", "client"):
            make_certificate(folder, name)
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()

    def do(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(60)

    def get_user(self, _, username=None, password=None, certificate=None):
        return User(UserRole.User) if (username, password) == tuple(USER.values()) else None

    async def start(self, without=None, namespaces=("urn:ours", "urn:theirs")):
        self._server = server = UaServer(user_manager=self)
        await server.init()
        server.set_endpoint(self.url)
        server.set_security_policy([ua.SecurityPolicyType.Basic256Sha256_SignAndEncrypt])
        await server.load_certificate(self.folder / "server.pem")
        await server.load_private_key(self.folder / "server-key.pem")
        self.nodes = {}  # Another machine has nodes of the same names, such as "their y".
        kinds = dict.fromkeys([*INPUTS, "lab", "z", "beat"], ua.VariantType.Double) | OUTPUTS
        for uri, (name, kind) in itertools.product(namespaces, kinds.items()):
            node_id = ua.NodeId(name, await server.register_namespace(uri))
            node = await server.nodes.objects.add_variable(node_id, name, 0, kind)
            await node.set_writable(name in (*OUTPUTS, "z", "beat"))
            self.nodes[name if uri == "urn:ours" else f"their {name}"] = node
        await self.set("air", 15.0, age=timedelta(hours=1))
        if without:
            await server.delete_nodes([self.nodes[without]])
        await self._server.start()
        self._task = asyncio.create_task(self._measure())

    async def stop(self):
        self._task.cancel()
        await self._server.stop()

    async def set(self, name, value, status=ua.StatusCodes.Good, age=timedelta()):
        stamped = ua.DataValue(ua.Variant(value), ua.StatusCode(status), datetime.now(UTC) - age)
        await self._server.write_attribute_value(self.nodes[name].nodeid, stamped)

    async def _measure(self):
        for step in itertools.count():
            for name, value in zip(INPUTS[:3], USUAL, strict=False):
                await self.set(name, value * (1 + math.sin(step) / 1000))
            await asyncio.sleep(0.05)

    def read(self, name):
        return self.do(self.nodes[name].read_data_value(raise_on_bad_status=False))

    def close(self):
        async def end_the_servers_tasks():
            for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        self.do(self.stop())
        self.do(end_the_servers_tasks())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


@pytest.fixture(scope="module")
def plc(tmp_path_factory):
    controller = Controller(tmp_path_factory.mktemp("plc"))
    try:
        controller.do(controller.start())
        yield controller
    finally:
        controller.close()


def plant_file(server, plc):
    files = {
        "certificate": "client.pem",
        "key": "client-key.pem",
        "server_certificate": "server.pem",
    }
    link = {"opcua": {"url": plc.url, "security": "Basic256Sha256"} | files}
    inputs, outputs = ({name: f"ns=2;s={name}" for name in names} for names in (INPUTS, OUTPUTS))
    asset = {"inputs": inputs, "outputs": outputs, "measured": {"y": "ns=2;s=lab"}}
    settings = {"every": "250ms", "stale_after": "1s", "check_sensors": False}
    settings |= {"heartbeat": "nsu=urn:ours;s=beat"}
    return write_plant(
        plc.folder / "plant.toml", link, {"ua": asset}, url=server.url, model="unit", **settings
    )


def test_values_statuses_lab_values_and_a_restart(server, plc):
    def becomes(status):
        since = datetime.now(UTC)
        stream.until(
            lambda: (
                (found := plc.read("y")).StatusCode.name == status and found.SourceTimestamp > since
            )
        )

    def next_status():
        last = plc.read("y").SourceTimestamp
        stream.until(lambda: plc.read("y").SourceTimestamp > last)
        return plc.read("y").StatusCode.name

    def lab_values():
        return [
            each["measured"]
            for each in server.get("/models/unit/observations?asset=ua").json()["observations"]
        ]

    with Streaming(plant_file(server, plc), **USER) as stream:
        becomes("Good")
        value = plc.read("y").Value.Value
        assert (value == pytest.approx(70, abs=1), plc.read("y_upper").Value.Value > value + 1) == (
            True,
            True,
        )
        for _ in range(5):  # For longer than `stale_after`, with no update of `air`.
            assert next_status() == "Good"
        plc.do(plc.set("air", 15.0, ua.StatusCodes.BadSensorFailure))
        becomes("Uncertain")
        assert plc.read("y_quality").Value.Value == 1
        plc.do(plc.set("air", 15.0))
        for _ in range(2):
            plc.do(plc.set("lab", 71.5))
            becomes("Good")
        assert stream.until(lab_values) == [{"y": 71.5}]

        plc.do(plc.stop())
        stream.until(lambda: "No connection" in stream.log)
        plc.do(plc.start(without="y_upper", namespaces=("urn:theirs", "urn:ours")))
        stream.until(lambda: stream.log.count("Connected to") == 2)
        becomes("Good")
        latest = partial(server.get, "/models/unit/predictions?asset=ua&limit=1")
        stream.until(lambda: "y_upper is not written" in latest().text)
        assert plc.read("y").Value.Value == pytest.approx(70, abs=1)
        beat = plc.read("beat").Value.Value
        stream.until(lambda: plc.read("beat").Value.Value > beat)
        assert stream.stop() == 0
    ended = {name: plc.read(name) for name in ("y", "y_quality", "z")}
    assert {plc.read(f"their {name}").Value.Value for name in (*OUTPUTS, "beat")} == {0}
    assert (ended["y"].StatusCode.name, ended["y_quality"].Value.Value) == ("Bad", 2)
    assert (ended["z"].Value.Value, lab_values()) == (0, [{"y": 71.5}])


def test_a_wrong_password_is_refused(server, plc, monkeypatch):
    for name, value in (USER | {"SENSORSERVE_OPCUA_PASSWORD": "wrong"}).items():
        monkeypatch.setenv(name, value)
    plant = read_plant(plant_file(server, plc))
    with pytest.raises(PlantError, match="refuses this client"):
        asyncio.run(OpcUaLink(plant, plant.opcua, Spool(None), print).stay_connected())
