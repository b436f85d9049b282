"""The stream, the service and the broker are ended and restarted in a seeded order."""

import contextlib
import json
import random
import signal
import threading
import time
from datetime import datetime
from itertools import count

import httpx
import numpy as np
import paho.mqtt.client as paho
import pytest

import sensorserve
from sensorserve.registry.folder import add_version
from tests.support import forked
from tests.support.needs import need_program
from tests.support.plant import free_port, is_listening, write_plant
from tests.support.server import SENSORSERVE, eventually
from tests.support.unit import INPUTS, USUAL, simulate, trained

EVERY, STALE_AFTER = 0.2, 1
ROWS = (simulate(20_000)[0] / 4 + 0.75 * np.array(USUAL)).round(4)


class Process(contextlib.AbstractContextManager):
    """A program that can be started again, on the same port."""

    def __init__(self, log, *command, port=None):
        self.log, self._command, self._port, self._process = log, command, port, None

    def start(self):
        self._process = forked.start(self._command, None, self.log.parent, self.log, self.log)
        eventually(lambda: not self._port or is_listening(self._port), 60)

    def end(self, number):
        assert self._process.poll() is None, self.log.read_text()
        self._process.send_signal(number)
        self._process.wait(30)

    def __exit__(self, *_):
        if self._process:
            self._process.kill()
            self._process.wait(30)
            print(self.log.read_text()[-20_000:])


class Gateway(contextlib.AbstractContextManager):
    """Sends a new row twenty times a second, and repeats the lab value `held` with a new time."""

    def __init__(self, port):
        self.sent_at, self.heard, self.held = [], [], 101_340.0
        self._client = client = paho.Client(paho.CallbackAPIVersion.VERSION2)
        client.on_connect = lambda *_: client.subscribe("y")
        client.on_message = lambda _, __, message: self._hear(json.loads(message.payload))
        client.reconnect_delay_set(0.1, 0.1)
        client.connect("127.0.0.1", port)
        client.loop_start()
        self._ended, self._thread = threading.Event(), threading.Thread(target=self._send_rows)
        self._thread.start()

    def _hear(self, prediction):
        self.heard.append(prediction | {"heard": time.time()})

    def _send_rows(self):
        for i, row in enumerate(ROWS.tolist()):
            if self._ended.wait(0.05):
                return
            self.sent_at.append(now := time.time())
            message = dict(zip(INPUTS, row, strict=True)) | {"time": now}
            self._client.publish("row", json.dumps(message))
            if i % 5 == 0 and self._client.is_connected():
                self._client.publish("held", json.dumps({"value": self.held, "time": now}), 1)

    def send_lab_value(self, value, when):
        """Returns once the broker has saved it, which it does before it answers the next."""
        eventually(self._client.is_connected, 30)
        for topic in ("lab", "unheard"):
            sending = self._client.publish(topic, json.dumps({"value": value, "time": when}), 1)
            sending.wait_for_publish(30)
            assert sending.is_published()

    def wait_for(self, quality):
        since = len(self.heard)
        eventually(lambda: any(each["quality"] == quality for each in self.heard[since:]), 60)

    def rows_between(self, start, end):
        return slice(*np.searchsorted(self.sent_at, [start, end]))

    def __exit__(self, *_):
        self._ended.set()
        self._thread.join()
        self._client.disconnect()
        self._client.loop_stop()


def set_up(folder, broker_port, port):
    """Writes the files, and returns the three programs by name."""
    add_version(folder / "models", "unit", trained())
    (folder / "mosquitto.conf").write_text(
        f"user root\nlistener {broker_port} 127.0.0.1\nallow_anonymous true\n"
        "persistence true\nautosave_on_changes true\nautosave_interval 1\nlog_type error\n"
    )
    inputs = {key: {"topic": "row", "value": key, "time": "time"} for key in INPUTS}
    assets = {
        "u": {"inputs": inputs, "outputs": {"y": "y"}, "measured": {"z": "lab"}},
        "v": {"inputs": inputs, "measured": {"z": "held"}},
    }
    link = {"mqtt": {"url": f"mqtt://127.0.0.1:{broker_port}"}}
    times = {"every": f"{EVERY}s", "stale_after": f"{STALE_AFTER}s"}
    url = f"http://127.0.0.1:{port}"
    write_plant(folder / "plant.toml", link, assets, url=url, model="unit", **times)
    mosquitto, serve = need_program("mosquitto"), ("serve", "--host", "127.0.0.1", "--port", port)
    return {
        "broker": Process(
            folder / "broker.log", mosquitto, "-c", "mosquitto.conf", port=broker_port
        ),
        "service": Process(folder / "service.log", *SENSORSERVE, *serve, port=port),
        "stream": Process(folder / "stream.log", *SENSORSERVE, "stream", "plant.toml"),
    }


def seconds(entry):
    return datetime.fromisoformat(entry["time"]).timestamp()


@pytest.mark.parametrize(
    ("seed", "rounds"), [(0, 1), *(pytest.param(s, 3, marks=pytest.mark.full) for s in (1, 2, 3))]
)
def test_no_lab_value_is_lost_or_doubled_and_no_good_value_is_wrong(tmp_path, device, seed, rounds):
    def sample():
        """Sends a lab value, which equals the last one every other time."""
        lab = 101_339 + next(samples) // 2 / 64, round(time.time() - chance.uniform(0, 0.1), 3)
        gateway.send_lab_value(*lab)
        labs.append(lab)
        time.sleep(chance.uniform(0, 0.3))
        return lab

    def stored(asset):
        query = {"asset": asset, "limit": 1000}
        return http.get("/models/unit/observations", params=query).json()["observations"][::-1]

    chance, samples, labs, during_outage = random.Random(seed), count(), [], []
    broker_port, port = free_port(), free_port()
    programs = set_up(tmp_path, broker_port, port)
    with contextlib.ExitStack() as stack:
        for program in programs.values():
            stack.enter_context(program).start()
        gateway = stack.enter_context(Gateway(broker_port))
        http = stack.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False)
        )
        gateway.wait_for("good")
        eventually(lambda: "taken for a repeat" in programs["stream"].log.read_text(), 60)
        held = [gateway.held]
        for round_ in range(rounds):
            for name in chance.sample([*programs], 3):
                ending = (
                    chance.choice([signal.SIGKILL, signal.SIGTERM]) if round_ else signal.SIGKILL
                )
                sample()
                gateway.held += 0.25
                held.append(gateway.held)
                programs[name].end(ending)
                if name == "service":  # The stream is also ended, with a full spool.
                    gateway.wait_for("bad")
                    time.sleep(2 * EVERY)
                    during_outage += [sample(), sample()]
                    time.sleep(2 * EVERY)
                    programs["stream"].end(ending)
                    programs["stream"].start()
                if name == "broker":
                    time.sleep(chance.uniform(0, 2 * STALE_AFTER))
                else:
                    sample()
                programs[name].start()
                sample()
                gateway.wait_for("good")
                eventually(lambda: gateway.held in [o["measured"]["z"] for o in stored("v")], 60)
        eventually(lambda: len(stored("u")) >= len(labs), 60)
        programs["stream"].end(signal.SIGTERM)
        found = {(lab["measured"]["z"], round(seconds(lab), 3)): lab for lab in stored("u")}
        assert (len(stored("u")), sorted(found)) == (len(labs), sorted(labs))
        assert [lab["measured"]["z"] for lab in stored("v")] == held

    assert [found[lab]["not_applied"] for lab in during_outage] == [{}] * 2 * rounds
    for (_, when), lab in found.items():
        if not lab["not_applied"]:  # A record stands for two periods and five seconds.
            near = gateway.rows_between(when - STALE_AFTER - 2 * EVERY - 5, when + STALE_AFTER)
            assert [*lab["features"].values()] in ROWS[near].tolist()
    right = sensorserve.load("unit", tmp_path / "models").predict(ROWS)[:, 0]
    for prediction in gateway.heard:
        if prediction["quality"] == "good":
            fresh = gateway.rows_between(seconds(prediction) - STALE_AFTER, prediction["heard"])
            assert np.float32(prediction["value"]) in right[fresh], prediction
