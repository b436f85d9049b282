"""`sensorserve stream` between a real mosquitto and a real service."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import numpy as np
import paho.mqtt.client as paho
import polars as pl
import pytest
from msgspec.structs import replace

import sensorserve
from sensorserve.model.format.file import Model
from sensorserve.registry.folder import add_version
from sensorserve.stream import run as running
from sensorserve.stream.plant import read_plant
from sensorserve.stream.run import Stream
from sensorserve.stream.spool.file import Spool
from tests.support.browser import open_page
from tests.support.needs import ROOT
from tests.support.plant import Mosquitto, Streaming, free_port, write_plant
from tests.support.server import SENSORSERVE, Server, eventually, run
from tests.support.unit import INPUTS, USUAL, simulate, trained


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with Mosquitto(tmp_path_factory.mktemp("broker")) as broker:
        yield broker


class Unit(contextlib.AbstractContextManager):
    """Publishes its readings twenty times a second, and hears everything else on the broker."""

    def __init__(self, broker, name):
        self.name, self.heard, self.instead = name, [], {}
        self.client, self._ended = paho.Client(paho.CallbackAPIVersion.VERSION2), threading.Event()
        self.client.on_connect = lambda client, *_: client.subscribe("#")
        self.client.on_message = self._hear
        self.client.reconnect_delay_set(1, 1)
        self.client.connect("127.0.0.1", broker.port)
        self.client.loop_start()
        self._thread = threading.Thread(target=self._publish)
        self._thread.start()
        self.mapping = {
            "inputs": {key: f"{name}/in/{key}" for key in INPUTS},
            "outputs": {"y": f"{name}/y"},
            "measured": {"y": f"{name}/in/lab"},
            "running_when": "load > 5",
        }

    def _hear(self, client, _, message):
        if "/in/" not in message.topic:
            self.heard.append((message.topic, json.loads(message.payload)))

    def _publish(self):
        steady = simulate(500)[0] / 10 + np.array([45, 22.5, 135, 13.5])
        for row in itertools.cycle(steady.tolist()):
            if self._ended.wait(0.05):
                return
            for key, value in (dict(zip(INPUTS, row, strict=True)) | self.instead).items():
                if value is not None:
                    self.client.publish(f"{self.name}/in/{key}", value)

    def __exit__(self, *_):
        self._ended.set()
        self._thread.join()
        self.client.disconnect()
        self.client.loop_stop()

    def next(self, stream, quality):
        """Waits for a new prediction of this quality."""
        start = len(self.heard)
        return stream.until(
            lambda: next((m for _, m in self.heard[start:] if m["quality"] == quality), None)
        )


def plant_file(folder, url, broker, unit, model="unit", **settings):
    link = {"mqtt": {"url": f"mqtt://127.0.0.1:{broker.port}"}}
    usual = {"url": url, "model": model, "every": "250ms", "stale_after": "1s"}
    return write_plant(folder / "plant.toml", link, {unit.name: unit.mapping}, **usual | settings)


def recorded(server, unit, model="unit"):
    query = {"asset": unit.name, "limit": 1000}
    return server.get(f"/models/{model}/predictions", params=query).json()["records"][::-1]


def test_a_units_day(server, broker, tmp_path):
    def flagged(code):
        since = len(recorded(server, unit))
        flag = {"input": "air", "code": code}
        stream.until(lambda: any(flag in each["flags"] for each in recorded(server, unit)[since:]))

    with (
        Unit(broker, "day") as unit,
        Streaming(plant_file(tmp_path, server.url, broker, unit)) as stream,
    ):
        first = unit.next(stream, "good")
        assert (first["lower"] < first["value"] < first["upper"], first["version"]) == (True, "1")
        for air, code in (
            (None, "missing"),
            (15, "frozen"),
            ('{"value": 15.5, "quality": "Bad"}', "missing"),
        ):
            unit.instead = {"air": air}
            flagged(code)
        unit.instead = {"load": 0}
        assert unit.next(stream, "bad")["value"] is None
        unit.instead = {}
        served = unit.next(stream, "good")

        lab = json.dumps({"value": served["value"] + 2, "time": served["time"]})
        for _ in range(2):
            unit.client.publish("day/in/lab", lab, qos=1)
        (stored,) = stream.until(
            lambda: server.get("/models/unit/observations?asset=day").json()["observations"]
        )
        assert (stored["time"], stored["not_applied"]) == (served["time"], {})

        server.process.send_signal(signal.SIGSTOP)
        try:
            silent = unit.next(stream, "bad")
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert (silent["value"], silent["version"]) == (None, None)
        unit.next(stream, "good")
        broker.__exit__()
        time.sleep(0.5)
        broker.__enter__()
        stream.until(lambda: stream.log.count("Connected to") == 2)
        unit.next(stream, "good")

        assert stream.stop() == 0
        time.sleep(0.2)
        assert (unit.heard[-1][1]["quality"], {topic for topic, _ in unit.heard}) == (
            "bad",
            {"day/y"},
        )
    records = {each["time"]: each for each in recorded(server, unit)}
    for _, message in unit.heard:
        assert records[message["time"]]["predictions"]["y"] == message["value"]
    assert "did not answer" in records[silent["time"]]["reason"]
    assert not all(each["running"] for each in records.values())


def test_values_hold_while_their_source_is_alive(server, broker, tmp_path):
    """One stream has an asset for each case. `air` is sent only as the test sends it."""

    def send(asset, **values):
        for key, value in values.items():
            gateway.client.publish(f"{asset}/in/{key}", json.dumps(value), qos=1).wait_for_publish()

    def until(asset, condition, ticks=1):
        """Waits for so many new records in a row that meet it, and returns the last."""
        start = datetime.now(UTC).isoformat()

        def found():
            query = {"asset": asset, "from": start, "limit": ticks}
            last = server.get("/models/unit/predictions", params=query).json()["records"]
            return len(last) == ticks and all(map(condition, last)) and last[0]

        return stream.until(found)

    def is_good(record):
        return record["quality"] == "good"

    with Unit(broker, "gateway") as gateway:
        gateway.instead = {"air": None}
        shared = gateway.mapping["inputs"]
        own = {name: shared | {"air": f"{name}/in/air"} for name in ("set", "slow", "run", "will")}
        beat = {"alive": shared["load"]}
        assets = {
            "set": {"inputs": own["set"], "steady": ["air"], "measured": {"y": "set/in/y"}} | beat,
            "slow": {"inputs": own["slow"]},
            "run": {"inputs": own["run"], "tags": {"on": "run/in/on"}, "running_when": "on > 0"}
            | beat,
            "will": {"inputs": own["will"], "steady": ["air"], "alive": "will/in/status"},
            "quiet": {"inputs": {key: f"quiet/in/{key}" for key in INPUTS}, "steady": INPUTS},
        }
        link = {"mqtt": {"url": f"mqtt://127.0.0.1:{broker.port}"}}
        settings = {"url": server.url, "model": "unit", "every": "100ms", "stale_after": "1.5s"}
        path = write_plant(tmp_path / "plant.toml", link, assets, **settings)
        with Streaming(path) as stream:
            stream.until(lambda: "Connected to" in stream.log)
            send("set", air={"value": 15.5, "time": time.time()})
            send("set", air={"value": 9, "time": time.time() - 20})
            send("run", on=0)
            send("will", air=15, status="offline")
            send("quiet", **dict(zip(INPUTS, USUAL, strict=True)))
            until("quiet", is_good)
            for value in (15.1, 15.2):  # Ten ticks pass for each reading.
                send("slow", air=value)
                time.sleep(1)
            slow = server.get("/models/unit/predictions?asset=slow&limit=10").json()["records"]
            assert [(r["quality"], r["flags"]) for r in slow] == [("good", [])] * 10
            assert until("run", lambda r: not r["running"])["reason"] == "The unit is stopped."
            for asset in ("quiet", "will"):
                silent = until(asset, lambda r: r["quality"] == "uncertain")
                assert (silent["unsure"], silent["flags"], silent["reason"]) == (True, [], None)
            held = until("set", is_good, ticks=30)
            assert held["features"]["air"] == 15.5
            send("set", y={"value": held["predictions"]["y"], "time": held["time"]})
            route = "/models/unit/observations?asset=set"
            (lab,) = stream.until(lambda: server.get(route).json()["observations"])
            assert (lab["not_applied"], lab["history_rows"] > 9) == ({}, True)
        with Streaming(path) as stream:  # After kill -9.
            assert until("set", is_good)["features"]["air"] == 15.5
            until("run", lambda r: not r["running"])
            assert until("quiet", lambda r: r["version"])["quality"] == "uncertain"


def test_a_timer_that_ends_just_early_loses_no_tick(small_plant, monkeypatch):
    clock, stream = [1000.0], Stream(small_plant, Spool(None))

    def read_the_clock():
        clock[0] += 0.0004
        return clock[0]

    async def sleep(seconds):
        if not stream._due.empty():
            ticks.append(stream._due.get_nowait()[0])
        clock[0] += seconds - 0.0016 * (seconds > 0.01 and len(ticks) == 2 and not early)
        early.extend([True] * (len(ticks) == 2))
        if clock[0] > 1002:
            raise TimeoutError

    small_plant.every, ticks, early = 0.25, [], []
    clocks = SimpleNamespace(time=read_the_clock, monotonic=time.monotonic)
    monkeypatch.setattr(running, "time", clocks)
    monkeypatch.setattr(running, "asyncio", SimpleNamespace(sleep=sleep))
    with pytest.raises(TimeoutError):
        asyncio.run(stream._tick())
    assert ticks[:7] == [1000 + i / 4 for i in range(1, 8)]


def test_a_check_says_what_each_tag_gave(server, broker, tmp_path):
    with Unit(broker, "check") as unit:
        unit.instead = {"fuel": '{"value": 25, "time": 1600000000}', "power": "n/a", "air": 99}
        path = plant_file(tmp_path, server.url, broker, unit)
        lines = asyncio.run(Stream(read_plant(path), Spool(None)).check()).splitlines()
    assert lines[3].startswith("[assets.check] inputs.fuel (check/in/fuel): 25, stamped ")
    assert [line.partition("; ")[2][:20] for line in lines[2:6]] == [
        *("", "it counts as missing", "it counts as missing"),
        f"training had {trained().card.inputs[3].min:g} to"[:20],
    ]
    assert lines[-1] == "1 of 4 inputs gave a usable reading."


def test_a_check_waits_for_more_than_a_retained_copy_and_names_a_stop(server, broker, tmp_path):
    with Unit(broker, "kept") as unit:
        asset = {"inputs": unit.mapping["inputs"], "running_when": "load > 999"}
        link = {"mqtt": {"url": f"mqtt://127.0.0.1:{broker.port}"}}
        settings = {"url": server.url, "model": "unit", "every": "1s"}
        path = write_plant(tmp_path / "plant.toml", link, {"kept": asset}, **settings)
        for topic in asset["inputs"].values():
            unit.client.publish(topic, 1, qos=1, retain=True).wait_for_publish()
        lines = asyncio.run(Stream(read_plant(path), Spool(None)).check()).splitlines()
    assert lines[-3].startswith("[assets.kept] running_when: the unit is stopped")
    assert lines[-1] == "4 of 4 inputs gave a usable reading."


def test_its_answers_equal_predicts_on_the_same_readings(server, broker, tmp_path):
    with Unit(broker, "same") as unit:
        path = plant_file(tmp_path, server.url, broker, unit, "lagged")
        with Streaming(path) as stream:
            unit.next(stream, "good")
            for unit.instead in ({"fuel": 40}, {"air": 15}):
                unit.next(stream, "uncertain")
                unit.instead = {}
                unit.next(stream, "good")
            stream.stop()
    records = [each for each in recorded(server, unit, "lagged") if each["version"]]
    frame = pl.DataFrame(
        [{"time": datetime.fromisoformat(r["time"])} | r["features"] for r in records]
    )
    local = sensorserve.load("lagged", server.folder / "models").predict(
        frame, True, check_sensors=True
    )
    assert local["quality"].to_list() == [each["quality"] for each in records]
    for column, part in ("y", "predictions"), ("y_lower", "lower"), ("y_upper", "upper"):
        np.testing.assert_array_equal(
            local[column], np.float32([each[part]["y"] for each in records])
        )


@pytest.mark.full
def test_a_history_survives_a_restart_but_never_spans_a_stop(server, broker, tmp_path):
    def ticks(stream, count, **readings):
        unit.instead, start = readings, len(unit.heard)
        stream.until(lambda: len(unit.heard) >= start + count)

    with Unit(broker, "restart") as unit:
        path = plant_file(tmp_path, server.url, broker, unit, "mean", every="1.5s")
        # The second stream waits for its file with its imports done, so it starts within a tick.
        os.mkfifo(pipe := tmp_path / "pipe.toml")
        with Streaming(path) as first, Streaming(pipe) as second:
            with pipe.open("w") as file:
                ticks(first, 4, air=1000)
                ticks(first, 2, air=1000, load=0)
                ticks(first, 1, air=10)
                assert first.stop() == 0
                file.write(path.read_text())
            unit.next(second, "good")
            second.stop()
    records = recorded(server, unit, "mean")
    last_stopped = max(i for i, record in enumerate(records) if not record["running"])
    answered = [record for record in records[last_stopped:] if record["version"]]
    assert [record["predictions"]["y"] for record in answered] == [10] * len(answered)
    # On a busy machine the restart may miss a tick, and then the history starts again.
    seconds = np.array([datetime.fromisoformat(r["time"]).timestamp() for r in answered])
    is_full = [i >= 7 and seconds[i] - seconds[i - 7] == 7 * 1.5 for i in range(len(seconds))]
    assert [record["quality"] == "good" for record in answered] == is_full


def test_a_restart_does_not_bring_back_a_withdrawn_result(server, broker, tmp_path):
    def stored():
        return server.get("/models/unit/observations?asset=held").json()["observations"]

    with Unit(broker, "held") as unit:
        path = plant_file(tmp_path, server.url, broker, unit)
        with Streaming(path) as stream:
            unit.next(stream, "good")
            unit.instead = {"lab": 71.5}  # As a gateway repeats it.
            (first,) = stream.until(stored)
        server.client.delete(f"/models/unit/observations/{first['id']}").raise_for_status()
        with Streaming(path) as stream:
            stream.until(lambda: "Connected to" in stream.log)
            unit.next(stream, "good")
            unit.instead = {"lab": 70.5}
            assert [each["measured"] for each in stream.until(stored)] == [{"y": 70.5}]


def test_a_version_in_other_units_makes_the_outputs_bad(server, broker, tmp_path):
    def add(unit):
        card = trained().card
        card = replace(card, outputs=[replace(column, unit=unit) for column in card.outputs])
        add_version(server.folder / "models", "units", Model(trained().network, card))

    add("mg/m³")
    eventually(lambda: server.get("/models/units").is_success)
    with Unit(broker, "units") as unit:
        path = plant_file(tmp_path, server.url, broker, unit, "units")
        with Streaming(path) as stream:
            unit.next(stream, "good")
            add("ppm")
            run(*SENSORSERVE, "promote", "units", 2, "--force", cwd=server.folder)
            stream.until(lambda: "Version 2 does not fit. It has y in ppm, not mg/m³" in stream.log)
            assert unit.next(stream, "bad")["value"] is None


def test_check_sensors_needs_a_model_with_limits(server, broker, tmp_path):
    with Unit(broker, "unchecked") as unit:
        path = plant_file(tmp_path, server.url, broker, unit, "mean", check_sensors=True)
    done = run(*SENSORSERVE, "stream", path, "--check", check=False)
    assert (done.returncode, "mean has no limits" in done.stderr) == (1, True)


def test_with_no_service_it_starts_and_publishes_bad(broker, tmp_path):
    with Unit(broker, "alone") as unit:
        with Streaming(
            plant_file(tmp_path, f"http://127.0.0.1:{free_port()}", broker, unit)
        ) as stream:
            assert unit.next(stream, "bad")["value"] is None
            assert stream.stop() == 0
        assert "records were not stored" in stream.log


@pytest.mark.parametrize(
    ("ca", "password", "words"),
    [
        (True, "hunter2", "in order"),
        (True, "wrong", "refuses this client"),
        (False, "hunter2", "not trusted"),
    ],
    ids=["right", "wrong password", "unknown certificate"],
)
def test_tls_and_credentials(server, broker, tmp_path, ca, password, words):
    link = {"url": f"mqtts://127.0.0.1:{broker.tls_port}"} | (
        {"ca": str(broker._folder / "broker.pem")} if ca else {}
    )
    assets = {"tls": {"inputs": {key: key for key in INPUTS}}}
    path = write_plant(tmp_path / "p.toml", {"mqtt": link}, assets, url=server.url, model="lagged")
    env = {"SENSORSERVE_MQTT_USERNAME": "plant", "SENSORSERVE_MQTT_PASSWORD": password}
    done = run(*SENSORSERVE, "stream", path, "--check", env=env, check=False)
    assert words in done.stdout + done.stderr
    assert (done.returncode == 0, password in done.stderr) == (words == "in order", False)


@pytest.mark.full
def test_the_simulated_plant(broker, tmp_path, device):
    """It runs the compose profile's commands, on loopback."""
    train = "train", ROOT / "examples/boiler.csv", "--target", "NOX", "--name", "boiler"
    run(*SENSORSERVE, *train, "--missing", -999, cwd=tmp_path)
    with Server(tmp_path) as server:
        text = (
            (ROOT / "examples/plant.toml").read_text().replace("http://plant-api:8000", server.url)
        )
        (path := tmp_path / "plant.toml").write_text(
            text.replace("broker:1883", f"127.0.0.1:{broker.port}")
        )
        command = sys.executable, ROOT / "examples/live_boiler.py", "127.0.0.1", str(broker.port)
        with subprocess.Popen(command) as simulator, Streaming(path) as stream:
            try:
                assets = stream.until(
                    lambda: (
                        len(found := server.get("/models/boiler/drift").json()["assets"]) == 2
                        and found
                    )
                )
                with open_page(server.url) as page:
                    page.locator("#alarms").get_by_text("boiler-2: FlueTemp is frozen.").wait_for()
            finally:
                simulator.kill()
    assert [each["outputs"]["NOX"]["applied"] for each in assets.values()] == [1, 1]
