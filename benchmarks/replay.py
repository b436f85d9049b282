"""Measures start-up with many lab values in SQLite, and how soon SIGTERM ends such a start."""

import json
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.load import serve
from benchmarks.serving import MODEL, readings
from sensorserve.feedback.storage.observations import ObservationStore

VALUES = 500  # For each asset: as many as are replayed.


def fill(path: Path, assets: int) -> None:
    """Writes observations of both outputs, with the assets interleaved in time."""
    with closing(ObservationStore(f"sqlite:///{path}")) as store:
        store.prepare()
    card, count = MODEL.card, assets * VALUES
    names = [column.name for column in card.inputs]
    rows = [json.dumps(dict(zip(names, row, strict=True))) for row in readings(997).tolist()]
    units = json.dumps({c.name: c.unit for c in card.inputs + card.outputs if c.unit})
    noise = np.random.default_rng(0).normal(0, 0.3, count).tolist()
    observations = (
        (n, "turbine", str(n), f"unit-{n % assets}", 10**15 + n * 10**6, rows[n % 997], units)
        for n in range(1, count + 1)
    )
    values = (
        (n, c.name, c.mean + c.scale * deviation)
        for n, deviation in enumerate(noise, 1)
        for c in card.outputs
    )
    counts = (("turbine", f"unit-{i}", VALUES, count) for i in range(assets))
    with closing(sqlite3.connect(path)) as database, database:
        insert = database.executemany
        insert(
            "INSERT INTO sensorserve_observations (number, model, id, asset, microseconds, "
            "features, units) VALUES (?, ?, ?, ?, ?, ?, ?)",
            observations,
        )
        insert("INSERT INTO sensorserve_values VALUES (?, ?, ?)", values)
        insert("INSERT INTO sensorserve_assets VALUES (?, ?, ?, ?, NULL)", counts)
        database.execute("UPDATE sensorserve_state SET revision = ?", (count,))


def seconds_to_stop(folder: Path) -> float:
    """Returns how long the service takes to end on SIGTERM during its replay."""
    command = [sys.executable, "-m", "sensorserve", "serve", "--port", "0"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "Replaying" in line or "running on" in line)
        started = time.monotonic()
        process.send_signal(signal.SIGTERM)
        process.communicate()
    return time.monotonic() - started


def main() -> None:
    """Prints both times for each number of assets."""
    for assets in (1, 100, 1000):
        with tempfile.TemporaryDirectory() as name:
            fill(Path(name, "sensorserve.db"), assets)
            started = time.monotonic()
            with serve("sensorserve serve --port {port}", Path(name)) as server:
                ready = time.monotonic() - started
                assert len(server.client.get("/models/turbine/drift").json()["assets"]) == assets
            stop = seconds_to_stop(Path(name))
            print(f"{assets:,} assets: ready in {ready:.1f} s; SIGTERM ends it in {stop:.1f} s")


if __name__ == "__main__":
    main()
