"""Measures one stream of 200 turbines, each with 9 tags a second, through a real mosquitto.

The broker, the publisher, the service and the stream run on the same host, and every record passes
through the spool. One argument gives the seconds to run for, and a second the minutes of backlog
that the spool starts with.
"""

import json
import statistics
import sys
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np
import paho.mqtt.client as paho
import polars as pl
import psutil

import sensorserve
from benchmarks.load import Running, serve
from benchmarks.plant import files, readings, train
from sensorserve.feedback.prediction_record import Record
from sensorserve.stream.spool.backlog import Backlog
from sensorserve.stream.spool.file import Spool
from tests.support.plant import Mosquitto, Streaming, write_plant
from tests.support.server import INPUTS

ASSETS, WARM_SECONDS = 200, 30


def publish(client: paho.Client, rows: np.ndarray, second: int) -> None:
    """Publishes one row for every asset, 0.4 s after the next tick."""
    time.sleep(1 - (time.time() - 0.4) % 1)
    for asset in range(ASSETS):
        row = rows[(30 * asset + second) % len(rows)].tolist()
        for name, value in zip(INPUTS, row, strict=True):
            client.publish(f"in/{asset}/{name}", value)


def fill_spool(path: Path, rows: np.ndarray, minutes: int) -> None:
    """Writes the records that a stream keeps while the service is down for so long."""
    end = int(time.time())
    with closing(Spool(str(path))) as spool:
        backlog = Backlog(spool)
        for second in range(end - 60 * minutes, end):
            unanswered = partial(
                Record,
                time=datetime.fromtimestamp(second, UTC),
                period=1,
                features=dict(zip(INPUTS, rows[second % len(rows)].tolist(), strict=True)),
                predictions={"CO": None, "NOX": None},
                quality="bad",
                reason="The service did not answer within 2 s.",
            )
            backlog.add_records([unanswered(asset=str(i)) for i in range(ASSETS)], (0, 0))


def cpu_seconds(processes: list[psutil.Process]) -> np.ndarray:
    """Returns each process's user and system time so far."""
    return np.array([sum(process.cpu_times()[:2]) for process in processes])


def compare(server: Running, models: str, heard: dict) -> None:
    """Checks that some assets' published values equal `load`'s on their recorded readings."""
    model, count = sensorserve.load("turbine", models), 0
    for asset in map(str, range(0, ASSETS, 10)):
        query = {"asset": asset, "limit": 1000}
        records = server.client.get("/models/turbine/predictions", params=query).json()["records"]
        records = [record for record in reversed(records) if record["version"]]
        frame = pl.DataFrame([record["features"] for record in records], infer_schema_length=None)
        again = model.predict(frame, check_sensors=True)[WARM_SECONDS:]
        served = [heard[asset, record["time"]][0] for record in records[WARM_SECONDS:]]
        np.testing.assert_array_equal(again["NOX"], np.float32(served))
        count += len(served)
    print(f"{count:,} published values have the bits of `predict` on their recorded readings")


def main(seconds: int = 300, backlog_minutes: int = 0) -> None:
    """Prints the predictions' delay, the CPU and memory used, and the size of a record."""
    rows, heard, sizes, spool_sizes = readings(2013), {}, [], []

    def hear(client: object, data: object, message: paho.MQTTMessage) -> None:
        prediction = json.loads(message.payload)
        late = time.time() - datetime.fromisoformat(prediction["time"]).timestamp()
        heard.setdefault(
            (message.topic.split("/")[1], prediction["time"]), (prediction["value"], late)
        )

    with tempfile.TemporaryDirectory() as name:
        folder, models = Path(name), f"{name}/models"
        train(models, "turbine", files(2011, 2012), "--time-budget", 10)
        with (
            Mosquitto(folder) as broker,
            serve("sensorserve serve --port {port}", folder) as server,
        ):
            server.client.get("/health/ops").raise_for_status()
            client = paho.Client(paho.CallbackAPIVersion.VERSION2)
            client.on_message = hear
            client.connect("127.0.0.1", broker.port)
            client.subscribe("out/+/NOX")
            client.loop_start()
            assets = {
                str(i): {
                    "inputs": {key: f"in/{i}/{key}" for key in INPUTS},
                    "outputs": {key: f"out/{i}/{key}" for key in ("CO", "NOX")},
                }
                for i in range(ASSETS)
            }
            link = {"mqtt": {"url": f"mqtt://127.0.0.1:{broker.port}"}}
            url = str(server.client.base_url)
            path = write_plant(
                folder / "plant.toml", link, assets, url=url, model="turbine", every="1s"
            )
            fill_spool(spool := path.with_suffix(".spool"), rows, backlog_minutes)
            with Streaming(path) as stream:
                processes = [psutil.Process(owner.process.pid) for owner in (stream, server)]
                for second in range(WARM_SECONDS + seconds):
                    publish(client, rows, second)
                    if second == WARM_SECONDS:
                        cpu_before, start = cpu_seconds(processes), time.time() // 1
                    sizes.append(processes[0].memory_info().rss / 2**20)
                    spool_sizes.append(spool.stat().st_size / 2**20)
                shares = (cpu_seconds(processes) - cpu_before) / seconds
                time.sleep(0.4)
                stream.stop()
            client.loop_stop()
            ticks = {key: datetime.fromisoformat(key[1]).timestamp() - start for key in heard}
            measured = [heard[key] for key in heard if 0 <= ticks[key] < seconds - 1]
            delays = sorted(late for value, late in measured if value is not None)
            print(f"{len(delays):,} predictions of {ASSETS * (seconds - 1):,} that were due")
            answered = {round(ticks[key]) for key, (value, _) in heard.items() if value is not None}
            print("Seconds with none:", sorted({*range(seconds - 1)} - answered))
            print(f"Published after {statistics.median(delays):.2f} s, at worst {delays[-1]:.2f} s")
            print("Of one core: the stream {:.0%}, the service {:.0%}".format(*shares))
            by_minute = [*sizes[WARM_SECONDS::60], sizes[-1]]
            print("MiB, by the minute:", *(f"{size:.1f}" for size in by_minute))
            print("The spool's MiB, every 30 s:", *(f"{size:.1f}" for size in spool_sizes[::30]))
            with closing(Spool(str(spool))) as left:
                if waiting := Backlog(left).counts()[0]:
                    sys.exit(f"{waiting:,} records still wait in the spool. Run it for longer.")
            stored = (folder / "sensorserve.db").stat().st_size
            print(f"{stored / (len(heard) + 60 * backlog_minutes * ASSETS):.0f} bytes a record")
            compare(server, models, heard)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
