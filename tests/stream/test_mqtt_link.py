"""The MQTT link against a real mosquitto: sessions, acknowledgements, the will and refusals."""

import asyncio
import contextlib
import json
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
import uvloop
from msgspec.structs import replace

from sensorserve.feedback.prediction_record import Record
from sensorserve.stream.mqtt import connection as mqtt_connection
from sensorserve.stream.mqtt.link import MqttLink
from sensorserve.stream.plant import read_plant
from sensorserve.stream.spool.file import Spool
from tests.support.broker import Peer, Proxy, guarded_broker
from tests.support.models import small_model
from tests.support.plant import write_plant


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with guarded_broker(tmp_path_factory.mktemp("broker")) as port:
        yield port


@pytest.fixture
def site(tmp_path, port):
    with Peer(port, f"{tmp_path.name}/out/#") as peer, contextlib.closing(Spool(None)) as spool:
        yield Site(tmp_path, port, peer, spool)


class Site:
    """A plant with topics of its own. `updates` has what its links passed to their tags."""

    def __init__(self, folder, port, peer, spool):
        self.folder, self.port, self.peer, self.spool = folder, port, peer, spool
        self.updates = []
        names = "a", "b", "lab", "alive", "out/y", "out/beat"
        self.a, self.b, self.lab, self.alive, self.y, self.beat = (
            f"{folder.name}/{name}" for name in names
        )
        self.asset = {
            "inputs": {"a": self.a, "b": self.b},
            "outputs": {"y": self.y},
            "measured": {"y": self.lab},
            "alive": self.alive,
            "steady": ["b"],
        }

    def link(self, port=None, assets=None, file="plant.toml", mqtt=(), **settings):
        table = {"mqtt": {"url": f"mqtt://127.0.0.1:{port or self.port}", **dict(mqtt)}}
        settings |= {"url": "http://127.0.0.1:1", "model": "m", "every": "10s"}
        assets = assets or {"u": self.asset}
        plant = read_plant(write_plant(self.folder / file, table, assets, **settings))
        link = MqttLink(plant, plant.mqtt, self.spool, lambda _: None)
        link.tags.update = lambda address, reading: self.updates.append((address, reading))
        return link

    def values(self, address):
        return [reading.value for each, reading in self.updates if each == address]

    def heard(self, topic):
        return [message.payload for message in self.peer.heard if message.topic == topic]


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


async def visit(link, **options):
    async with link.connected(**options):
        pass


def record(value=1.0):
    now = datetime.now(UTC)
    return Record(
        asset="u", time=now, period=10, features={}, predictions={"y": value}, quality="good"
    )


def without_version_5(connect):
    return b"\x20\x02\x00\x01" if b"MQTT\x05" in connect else None


VERSIONS = {
    "5": lambda _: None,
    "3.1.1": without_version_5,
    "3.1.1, which hangs up on 5": lambda connect: without_version_5(connect) and b"",
}


@pytest.mark.parametrize("refuse", VERSIONS.values(), ids=VERSIONS)
def test_the_session_keeps_lab_values_and_steady_tags_but_no_other_readings(site, refuse):
    async def restart():
        async with Proxy(site.port, refuse) as proxy:
            before = time.time()
            await visit(site.link(proxy.port))
            site.peer.send((site.a, 1), (site.b, 2), *((site.lab, n) for n in range(50)))
            site.peer.send((site.lab, '{"value": 50, "time": 1767225600}'))
            async with site.link(proxy.port).connected():
                after = time.time()
                site.peer.send((site.b, 3))
                await until(lambda: 3 in site.values(site.b))
            await visit(site.link(proxy.port))
        return before, after

    before, after = uvloop.run(restart())
    readings = [(r.value, r.is_replayed) for address, r in site.updates if address != site.lab]
    assert readings == [(2, True), (3, False)]
    *untimed, timed = labs = [reading for address, reading in site.updates if address == site.lab]
    assert [(lab.value, lab.is_replayed) for lab in labs] == [(n, False) for n in range(51)]
    times = [lab.time for lab in untimed]
    assert (times, timed.time) == (sorted(set(times)), 1767225600)
    assert before < times[0] < after


def test_a_backlog_of_other_tags_crowds_out_no_lab_value_or_set_point(site):
    uvloop.run(visit(site.link()))
    site.peer.send(*((site.alive, n) for n in range(2100)), (site.lab, 54.1), (site.b, 2))
    uvloop.run(visit(site.link()))
    assert len(site.values(site.alive)) < 2100
    assert (site.values(site.lab), site.values(site.b)) == ([54.1], [2])


@pytest.mark.parametrize("retain", [False, True])
def test_a_set_point_whose_change_a_full_queue_lost_does_not_hold(site, retain):
    def visited():
        del (link := site.link()).tags.update  # So that the real one runs.
        uvloop.run(visit(link))
        return link.tags.value(site.b, 0)

    site.asset["steady"] = ["a", "b"]
    visited()
    site.peer.send((site.b, 1))
    assert visited() == 1
    site.peer.send(*((site.a, n) for n in range(2100)))
    site.peer.send((site.b, 2), retain=retain)
    assert [str(visited()) for _ in range(2)] == ["2.0" if retain else "nan"] * 2


def test_a_backlog_that_is_slow_to_take_is_no_timeout_and_stays_replayed(site, monkeypatch):
    uvloop.run(visit(site.link()))
    site.peer.send(*((site.b, n) for n in range(30)))
    link, clock, late = site.link(), time.monotonic, SimpleNamespace(time=time.time)
    late.monotonic = lambda: clock() + len(site.updates)  # Each message takes a second.
    monkeypatch.setattr(mqtt_connection, "time", late)
    uvloop.run(visit(link))
    assert [reading.is_replayed for _, reading in site.updates] == [True] * 30


def test_a_gateways_repeats_during_an_outage_are_no_new_lab_values(site):
    for values in ([], [54.1, 54.1], [54.1, 55, 55]):
        site.peer.send(*((site.lab, value) for value in values))
        uvloop.run(visit(site.link()))
    dated = [reading.value for _, reading in site.updates if reading.time]
    assert (dated, len(site.updates)) == ([54.1, 55], 5)


def test_a_lab_value_that_could_not_be_stored_comes_again(site):
    def fail(*_):
        raise OSError("The disk is full.")

    async def lose():
        (link := site.link()).tags.update = fail
        async with link.connected():
            site.peer.send((site.lab, 54.1))
            await link.listen()

    with pytest.raises(OSError, match="disk is full"):
        uvloop.run(lose())
    uvloop.run(visit(site.link()))
    assert site.values(site.lab) == [54.1]


def test_a_session_belongs_to_one_file_and_outlasts_an_edit_and_a_check(site):
    uvloop.run(visit(site.link()))
    site.peer.send((site.lab, 54.1), (site.b, 2))
    uvloop.run(visit(site.link(file="other.toml")))
    uvloop.run(visit(site.link(), is_check=True))
    assert site.updates == []
    site.asset["inputs"]["b"] += "2"
    uvloop.run(visit(site.link()))
    assert [(address, reading.value) for address, reading in site.updates] == [(site.lab, 54.1)]
    site.peer.send((site.b, 3))  # The old topic is no longer subscribed to, so this is not kept.
    site.asset["inputs"]["b"] = site.b
    uvloop.run(visit(site.link()))
    assert site.values(site.b) == []


def test_a_client_id_in_the_file_names_the_session(site):
    named = {"client_id": site.folder.name}
    uvloop.run(visit(site.link(mqtt=named)))
    site.peer.send((site.lab, 54.1))
    uvloop.run(visit(site.link(file="moved.toml", mqtt=named)))
    assert site.values(site.lab) == [54.1]


def test_an_input_that_the_model_calls_steady_gets_qos_1(site):
    card = small_model().card
    card = replace(card, inputs=[replace(column, steady=True) for column in card.inputs])

    async def learn():
        async with (link := site.link()).connected():
            listening = asyncio.create_task(link.listen())
            link.use(card)
            await until(lambda: site.values(site.a) == [1, 1])  # Each subscription replays it.
            listening.cancel()

    site.peer.send((site.a, 1), retain=True)
    uvloop.run(learn())
    site.peer.send((site.a, 2))
    uvloop.run(visit(site.link()))
    assert 2 in site.values(site.a)


def test_the_heartbeat_is_0_after_a_stop_and_after_a_death(site):
    async def live():
        async with Proxy(site.port) as proxy:
            link = site.link(proxy.port, heartbeat=site.beat)
            async with link.connected():
                for count in (1, 2, None):
                    await link.write_heartbeat(site.beat, count)
            for is_check in (True, False):
                async with link.connected(is_check=is_check):
                    if not is_check:
                        await link.write_heartbeat(site.beat, 1)
                    proxy.cut()
                    with pytest.raises(ConnectionError):
                        await link.listen()
            await until(lambda: len(site.heard(site.beat)) >= 5)
            with Peer(site.port, site.beat) as latecomer:
                await until(lambda: latecomer.heard)
            return latecomer.heard[0].payload

    assert uvloop.run(live()) == b"0"
    assert site.heard(site.beat) == [b"1", b"2", b"0", b"1", b"0"]
    assert 0 < site.peer.heard[0].properties.MessageExpiryInterval <= 15


def test_without_a_heartbeat_there_is_still_a_will(site):
    async def die():
        async with Proxy(site.port) as proxy, (link := site.link(proxy.port)).connected():
            with Peer(site.port, f"sensorserve/{link.client_id}/heartbeat") as watcher:
                proxy.cut()
                await until(lambda: watcher.heard)
            return watcher.heard[0].payload

    assert uvloop.run(die()) == b"0"


@pytest.mark.parametrize("at_connection", [False, True], ids=["when it is sent", "at connection"])
def test_a_denied_heartbeat_is_logged_and_stops_nothing(site, caplog, at_connection):
    def refuse(connect):
        return b"\x20\x03\x00\x87\x00" if at_connection and b"denied/beat" in connect else None

    async def publish():
        async with Proxy(site.port, refuse) as proxy:
            async with (link := site.link(proxy.port, heartbeat="denied/beat")).connected():
                await link.write_heartbeat("denied/beat", 1)
                await link.write({"u": record()})
            await until(lambda: site.heard(site.y))

    uvloop.run(publish())
    assert "'denied/beat' is refused by the broker: Not authorized" in caplog.text
    assert ("gets no last will" in caplog.text) == at_connection


def test_a_denied_output_has_the_reason_code_in_its_record(site):
    assets = {
        f"u{n}": {"inputs": {"a": site.a}, "outputs": {"y": f"{site.y}/{n}"}} for n in range(60)
    }
    assets["u30"]["outputs"]["y"] = "denied/y"
    records = {name: record() for name in assets}

    async def publish():
        async with (link := site.link(assets=assets)).connected():
            await link.write(records)
        await until(lambda: len(site.peer.heard) == 59)

    uvloop.run(publish())
    assert {name: each.reason for name, each in records.items() if each.reason} == {
        "u30": "The broker refused 'denied/y': Not authorized (reason code 135)."
    }
    message = site.peer.heard[0]
    assert (message.qos, 0 < message.properties.MessageExpiryInterval <= 10) == (1, True)


def test_a_prediction_that_a_stalled_link_held_is_never_sent_again(site, monkeypatch):
    async def stall():
        async with Proxy(site.port) as proxy:
            async with (link := site.link(proxy.port)).connected():
                proxy.is_stalled = True
                with monkeypatch.context() as patch:
                    patch.setattr(mqtt_connection, "TIMEOUT_SECONDS", 0.1)
                    with pytest.raises(TimeoutError, match="has not answered"):
                        await link.write({"u": record(1.0)})
            proxy.is_stalled = False
            async with link.connected():
                await link.write({"u": record(2.0)})
            await until(lambda: site.heard(site.y))

    uvloop.run(stall())
    assert [json.loads(payload)["value"] for payload in site.heard(site.y)] == [2]


@pytest.mark.parametrize("count", [2500, pytest.param(25_000, marks=pytest.mark.full)])
@pytest.mark.parametrize("version", ["5", "3.1.1"])
def test_every_retained_tag_arrives(site, version, count):
    """The broker queues 1,000 messages for a client. Half of these tags have QoS 1."""
    topics = [f"{site.a}/{n}" for n in range(count)]
    assets = {
        f"u{first}": {"inputs": {f"x{n}": topics[first + n] for n in range(10)}}
        | {"steady": [f"x{n}" for n in range(10) if first < count / 2]}
        for first in range(0, count, 10)
    }
    site.peer.send(*((topic, 1) for topic in topics), retain=True)

    async def subscribe():
        async with Proxy(site.port, VERSIONS[version]) as proxy:
            await visit(site.link(proxy.port, assets))

    uvloop.run(subscribe())
    assert sorted(address for address, _ in site.updates) == sorted(topics)


def test_tags_that_share_a_topic_are_read_by_their_paths(site):
    def tag(name):
        return {"topic": site.a, "value": f"values[?id=='{name}'].v"}

    asset = {"inputs": {"a": tag("A"), "b": tag("B")}, "measured": {"y": tag("Y")}}
    values = [{"id": name, "v": n} for n, name in enumerate("AYA")]

    async def hear():
        async with site.link(assets={"u": asset | {"alive": tag("Up")}}).connected():
            site.peer.send((site.a, json.dumps({"values": values})))
            await until(lambda: len(site.updates) == 3)

    uvloop.run(hear())
    found = [site.values(f"{site.a} # {tag(name)['value']}") for name in ("A", "B", "Y", "Up")]
    assert found == [[0, 2], [], [1], []]
