"""One stream of 200 turbines, each with 9 tags a second, through a real mosquitto.

The broker, the publisher, the service and the stream share this machine. An argument gives the
seconds to run for.
"""

import json
import statistics
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

import numpy as np
import paho.mqtt.client as paho
import polars as pl
import psutil

import sensorserve
from benchmarks.load import Running, serve
from benchmarks.plant import files, readings, train
from tests.support.plant import Mosquitto, Streaming, write_plant
from tests.support.server import INPUTS

ASSETS, WARM_SECONDS = 200, 30


def publish(client: paho.Client, rows: np.ndarray, second: int) -> None:
    time.sleep(1 - (time.time() - 0.4) % 1)
    for asset in range(ASSETS):
        for name, value in zip(
            INPUTS, rows[(30 * asset + second) % len(rows)].tolist(), strict=True
        ):
            client.publish(f"in/{asset}/{name}", value)


def compare(server: Running, models: str, heard: dict) -> None:
    """Scores some assets' recorded readings again, in this process."""
    model, count = sensorserve.load("turbine", models), 0
    for asset in map(str, range(0, ASSETS, 10)):
        query = {"asset": asset, "limit": 1000}
        records = server.client.get("/models/turbine/predictions", params=query).json()["records"]
        records = records[1:]  # The newest says that the stream was stopped.
        frame = pl.DataFrame([each["features"] for each in records[::-1]], infer_schema_length=None)
        again = model.predict(frame, check_sensors=True)[WARM_SECONDS:]
        served = [heard[asset, each["time"]][0] for each in records[::-1][WARM_SECONDS:]]
        np.testing.assert_array_equal(again["NOX"], np.float32(served))
        count += len(served)
    print(f"{count:,} published values have the bits of `predict` on their recorded readings")


def main(seconds: int = 300) -> None:
    rows, heard, sizes = readings(2013), {}, []

    def hear(client: object, data: object, message: paho.MQTTMessage) -> None:
        found = json.loads(message.payload)
        late = time.time() - datetime.fromisoformat(found["time"]).timestamp()
        heard.setdefault((message.topic.split("/")[1], found["time"]), (found["value"], late))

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
            link, url = (
                {"mqtt": {"url": f"mqtt://127.0.0.1:{broker.port}"}},
                str(server.client.base_url),
            )
            path = write_plant(
                folder / "plant.toml", link, assets, url=url, model="turbine", every="1s"
            )
            with Streaming(path) as stream:
                processes = [psutil.Process(each.process.pid) for each in (stream, server)]
                for second in range(WARM_SECONDS + seconds):
                    publish(client, rows, second)
                    if second == WARM_SECONDS:
                        before, start = (
                            [sum(p.cpu_times()[:2]) for p in processes],
                            time.time() // 1,
                        )
                    sizes.append(processes[0].memory_info().rss / 2**20)
                shares = [
                    (sum(p.cpu_times()[:2]) - b) / seconds
                    for p, b in zip(processes, before, strict=True)
                ]
                time.sleep(0.4)
                stream.stop()
            client.loop_stop()
            ticks = {key: datetime.fromisoformat(key[1]).timestamp() - start for key in heard}
            measured = [each for key, each in heard.items() if 0 <= ticks[key] < seconds - 1]
            delays = sorted(late for value, late in measured if value is not None)
            print(f"{len(delays):,} predictions of {ASSETS * (seconds - 1):,} that were due")
            print(f"Published after {statistics.median(delays):.2f} s, at worst {delays[-1]:.2f} s")
            print("Of one core: the stream {:.0%}, the service {:.0%}".format(*shares))
            print(
                "MiB, by the minute:",
                *(f"{each:.1f}" for each in sizes[WARM_SECONDS::60]),
                f"{sizes[-1]:.1f}",
            )
            stored = sum(each.stat().st_size for each in folder.glob("sensorserve.db"))
            print(f"{stored / len(heard):.0f} bytes a record")
            compare(server, models, heard)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
