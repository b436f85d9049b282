"""Times the client's import, and a million-row frame through it, `load` and hand-written JSON."""

import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import orjson
import pandas as pd
import polars as pl

import sensorserve
from benchmarks.load import serve
from benchmarks.serving import readings

ROWS, ROUNDS, JSON_ROWS = 1_000_000, 7, 5000
IMPORT = "import time; t = time.time(); from sensorserve import Client; print(time.time() - t)"


def main() -> None:
    """Prints each way's rows a second, and checks that all give the same bits."""
    times = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(ROUNDS)]
    print(f"Importing the client: {statistics.median(times):.2f} s, at worst {max(times):.2f}")
    with (
        tempfile.TemporaryDirectory() as folder,
        serve("sensorserve serve --device cpu --port {port}", Path(folder)) as server,
        sensorserve.Client(url := str(server.client.base_url)) as client,
    ):
        server.client.get("/health/ops").raise_for_status()
        model, rows = sensorserve.load("turbine", folder), readings(ROWS)
        stamps = np.datetime64("2026-01-01", "us") + np.arange(ROWS) * np.timedelta64(1, "s")
        columns = {"time": stamps} | dict(zip(model.inputs, rows.T.copy(), strict=True))
        polars, pandas = pl.DataFrame(columns), pd.DataFrame(columns)

        async def asynchronously() -> pl.DataFrame:
            async with sensorserve.AsyncClient(url) as async_client:
                return await async_client.predict(polars)

        def as_json() -> pl.DataFrame:
            parts = []
            for part in np.split(rows, ROWS // JSON_ROWS):
                body = orjson.dumps({"features": part}, option=orjson.OPT_SERIALIZE_NUMPY)
                answer = orjson.loads(server.client.post("/predict", content=body).content)
                parts.append(np.float32(answer["predictions"]))
            return pl.DataFrame(np.concatenate(parts), model.outputs)

        ways = {
            "load, Polars": lambda: model.predict(polars),
            "Client, Polars": lambda: client.predict(polars),
            "Client, pandas": lambda: client.predict(pandas),
            "AsyncClient, Polars": lambda: asyncio.run(asynchronously()),
            "JSON with httpx and orjson": as_json,
        }
        wanted, rates = model.predict(rows).tobytes(), {name: [] for name in ways}
        for _ in range(ROUNDS):
            for name, way in ways.items():
                started = time.perf_counter()
                answer = way()
                rates[name].append(ROWS / (time.perf_counter() - started) / 1e6)
                outputs = [answer[output] for output in model.outputs]
                assert np.column_stack(outputs).tobytes() == wanted
    for name, speeds in rates.items():
        spread = f"{min(speeds):.2f} to {max(speeds):.2f}"
        print(f"{name}: {statistics.median(speeds):.2f} million rows a second ({spread})")


if __name__ == "__main__":
    main()
