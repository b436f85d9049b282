"""A fleet with categories and whole numbers, over a real mosquitto and a real asyncua server."""

import asyncio
import json
import math
from datetime import UTC, datetime

import aiomqtt
import numpy as np
import pytest
from asyncua import Server as UaServer
from asyncua import ua

from sensorserve.feedback.prediction_record import Record
from sensorserve.stream.assembler import Row
from sensorserve.stream.plant import PlantError, read_plant
from sensorserve.stream.run import Stream
from sensorserve.stream.scoring import Scorer
from sensorserve.stream.service_client import ServiceClient
from sensorserve.stream.spool.file import Spool
from tests.support.plant import Mosquitto, Streaming, free_port, write_plant
from tests.support.typed import KINDS, pump_answers
from tests.support.unit import INPUTS

TYPE = ua.VariantType
NUMBERS = {"flow": 0.5, "head": -1.0, "vibration": 0.25}
OUTPUTS = {"wear": TYPE.Double, "state": TYPE.String, "next": TYPE.Int32}


def wear(kind):
    window = np.array([[[0.5, -1, KINDS.index(kind), 20240001, 0.25]] * 4])
    return pytest.approx(pump_answers(window)[0, 0], abs=1e-5)


def plant_file(folder, server, link, assets, address):
    sections = {"inputs": [*NUMBERS, "kind", "starts"], "outputs": OUTPUTS}
    tables = {
        asset: {part: {k: address(asset, k) for k in keys} for part, keys in sections.items()}
        | {"measured": {"state": address(asset, "lab")}}
        for asset in assets
    }
    return write_plant(folder / "plant.toml", link, tables, url=server.url, model="pump")


def records(server, asset):
    return server.get("/models/pump/predictions", params={"asset": asset}).json()["records"]


def has_good_record(server, asset):
    return any(record["quality"] == "good" for record in records(server, asset))


def lab_values(server, asset):
    stored = server.get("/models/pump/observations", params={"asset": asset}).json()
    return [observation["measured"] for observation in stored["observations"]]


def test_over_mqtt_with_one_request_for_each_tick(server, tmp_path):
    payloads = {  # Of kind and starts.
        "bare": ("mill", "20240001"),
        "json": (json.dumps({"value": KINDS[2]}), '{"value": 20240001}'),
        "quoted": ('"fan"', "20240001.0"),
        "unknown": ("kiln", "20240001"),
        "fraction": ("mill", "1.5"),
        "huge": ("mill", str(2**53 + 1)),
    }
    counts = "model_requests_total", "rows_total"
    before = [server.metric(name, model="pump") for name in counts]

    async def plant(broker, stream):
        async with aiomqtt.Client("127.0.0.1", broker.port) as client, asyncio.timeout(120):
            await client.subscribe([(f"+/{output}", 0) for output in OUTPUTS])
            heard = {}
            async for message in client.messages:
                heard[message.topic.value] = json.loads(message.payload)
                if message.topic.value != "huge/next":
                    continue
                if heard["bare/next"]["quality"] == heard["quoted/next"]["quality"] == "good":
                    await client.publish("bare/lab", "calm")
                    await asyncio.to_thread(stream.until, lambda: lab_values(server, "bare"))
                    break
                for asset, (kind, starts) in payloads.items():
                    for key, value in (NUMBERS | {"kind": kind, "starts": starts}).items():
                        await client.publish(f"{asset}/{key}", value)
        return heard

    with Mosquitto(tmp_path) as broker:
        link = {"mqtt": {"url": f"mqtt://127.0.0.1:{broker.port}"}}
        with Streaming(plant_file(tmp_path, server, link, payloads, "{}/{}".format)) as stream:
            heard = asyncio.run(plant(broker, stream))
            assert stream.stop() == 0
    requests, rows = np.subtract([server.metric(name, model="pump") for name in counts], before)
    assert rows == len(payloads) * requests > 0
    for asset, kind in ("bare", "mill"), ("json", KINDS[2]), ("quoted", "fan"):
        values = [heard[f"{asset}/{output}"]["value"] for output in OUTPUTS]
        assert (values, type(values[2])) == ([wear(kind), "rough", 20240002], int)
    latest = {a: next(r for r in records(server, a) if r["version"]) for a in payloads}
    assert latest["json"]["features"] == NUMBERS | {"kind": KINDS[2], "starts": 20240001}
    assert latest["json"]["predictions"]["state"] == "rough"
    assert latest["unknown"]["flags"] == [{"input": "kind", "code": "unknown_category"}]
    assert "starts holds whole numbers" in latest["fraction"]["reason"]
    for asset in ("unknown", "fraction", "huge"):
        assert (heard[f"{asset}/next"]["quality"], heard[f"{asset}/next"]["value"]) == ("bad", None)
    assert lab_values(server, "bare") == [{"state": "calm"}]


@pytest.mark.full
def test_over_opcua(server, tmp_path):
    assets = "string", "enum", "states", "index", "narrow", "float"
    url, nodes = f"opc.tcp://127.0.0.1:{free_port()}", {}
    link, address = {"opcua": {"url": url}}, "ns=1;s={}.{}".format

    async def add(plc, asset, key, value, kind, **options):
        nodes[asset, key] = node = await plc.nodes.objects.add_variable(
            address(asset, key), key, value, kind, **options
        )
        await node.set_writable()
        return node

    async def plant():
        await (plc := UaServer()).init()
        plc.set_endpoint(url)
        plc.set_security_policy([ua.SecurityPolicyType.NoSecurity])
        kinds = await plc.nodes.enum_data_type.add_data_type(1, "Kinds")
        name = ua.QualifiedName("EnumValues")
        values = [ua.EnumValueType(40, ua.LocalizedText("fan"))]
        await kinds.add_property(ua.NodeId(9001, 1), name, values, TYPE.ExtensionObject)
        await add(plc, "enum", "kind", 40, TYPE.Int32, datatype=kinds.nodeid)
        states = await add(plc, "states", "kind", 0, TYPE.UInt16)
        names = [ua.LocalizedText("mill"), ua.LocalizedText("fan")]
        await states.add_property(ua.NodeId(9002, 1), ua.QualifiedName("EnumStrings"), names)
        await add(plc, "index", "kind", 1, TYPE.Int32)
        for asset in assets:
            if (asset, "kind") not in nodes:
                await add(plc, asset, "kind", "mill", TYPE.String)
            for key, value in NUMBERS.items():
                await add(plc, asset, key, value, TYPE.Double)
            await add(plc, asset, "starts", 20240001 + (asset == "float"), TYPE.Int64)
            await add(plc, asset, "lab", "", TYPE.String)
            whole = {"narrow": TYPE.Int16, "float": TYPE.Float}.get(asset, TYPE.Int32)
            for key, kind in (OUTPUTS | {"next": whole}).items():
                await add(plc, asset, key, "" if key == "state" else 0, kind)
        async with plc:
            path = plant_file(tmp_path, server, link, assets, address)
            with Streaming(path) as stream:
                await asyncio.to_thread(stream.until, lambda: has_good_record(server, "string"))
                await nodes["string", "lab"].write_value("calm")
                await asyncio.to_thread(stream.until, lambda: lab_values(server, "string"))
                found = {key: await node.read_data_value(False) for key, node in nodes.items()}
            (wrong := read_plant(path)).assets["enum"].outputs = {"state": address("enum", "wear")}
            with pytest.raises(PlantError, match=r"outputs\.state: .* must be a String"):
                await Stream(wrong, Spool(None)).check()
            (wrong := read_plant(path)).opcua.write_status = False
            with pytest.raises(PlantError, match="an integer cannot show a bad value"):
                await Stream(wrong, Spool(None)).check()
        return found

    found = asyncio.run(plant())
    for asset, kind in ("string", "mill"), ("enum", "fan"), ("states", "mill"):
        assert [found[asset, key].Value.Value for key in OUTPUTS] == [wear(kind), "rough", 20240002]
    assert {found["index", key].StatusCode.name for key in OUTPUTS} == {"Bad"}
    for asset in ("narrow", "float"):
        assert [found[asset, key].StatusCode.name for key in OUTPUTS] == ["Good", "Good", "Bad"]
        assert "cannot hold 2024000" in records(server, asset)[0]["reason"]
    assert lab_values(server, "string") == [{"state": "calm"}]


def test_histories_may_differ_and_a_refusal_spoils_one_asset(server, small_plant):
    """The service refuses the asset whose name is too long."""
    small_plant.url, small_plant.model = server.url, "mean"
    names = ["a", "b", "x" * 200, "d", "e"]
    histories = [0, 7, 7, 3, 9]

    def work(name, count):
        readings = dict.fromkeys(INPUTS, count / 10)
        fields = {"time": datetime.now(UTC), "period": 1, "predictions": {}, "quality": "bad"}
        record = Record(asset=name, features=readings, **fields)
        return Row(readings, readings, [readings] * count, True, [], [], False, None), record

    async def predict():
        service = ServiceClient(small_plant)
        await Scorer(small_plant, service.client).predict(await service.live_model(), pairs)
        await service.close()

    pairs = [*map(work, names, histories)]
    asyncio.run(predict())
    qualities = [record.quality for _, record in pairs]
    assert qualities == ["uncertain", "good", "bad", "uncertain", "good"]
    values = [record.predictions.get("y", math.nan) for _, record in pairs]
    assert values == pytest.approx([0, 0.7, math.nan, 0.3, 0.9], nan_ok=True)
    assert [bool(record.reason) for _, record in pairs] == [False, False, True, False, False]
