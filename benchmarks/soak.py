"""Checks for leaks, over 500,000 requests and 20 diagnostics runs.

Each round also serves a model over time, abandons requests half-way, and loads a new version.
"""

import contextlib
import json
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil
import torch

import sensorserve
from benchmarks.load import Running, serve
from benchmarks.serving import body
from sensorserve.common import bundle
from tests.support.sequence_models import MODELS

REQUESTS, RUNS, ALLOWED_MEGABYTES = 500_000, 20, 5
ROUTE, (MAKE, SHAPE) = "/models/lstm/predict", MODELS["LSTM"]


def lstm_body(*shape: int) -> bytes:
    features = np.random.default_rng(0).normal(size=(*shape, SHAPE[1])).round(2)
    return json.dumps({"features": features.tolist()}).encode()


def abandon(server: Running, content: bytes) -> None:
    """Leaves long requests in the middle of their work."""
    for _ in range(5):
        with contextlib.suppress(httpx.ReadTimeout):
            server.client.post(ROUTE, content=content, timeout=0.2)
            sys.exit("A request that should have been abandoned was answered.")


def replace_version(server: Running, file: Path) -> Path:
    """Puts the next version in the file's place, and waits until it serves."""
    new = Path(shutil.copy(file, file.with_suffix(".new"))).rename(
        file.with_stem(str(int(file.stem) + 1))
    )
    while server.client.get("/models/lstm").json()["version"] != new.stem:
        time.sleep(0.1)
    file.unlink()
    return new


def main() -> None:
    """Exits with 1 if the server's memory grows after the warm-up."""
    loads = [
        (body(1), 64, 3, "/predict"),
        (body(1000), 8, 1, "/predict"),
        (lstm_body(1, SHAPE[0]), 16, 1, ROUTE),
        (lstm_body(2000), 4, 1, ROUTE),
    ]
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(bundle.MODELS, models := Path(folder, "models"))
        file = sensorserve.save(MAKE(), torch.randn(4, *SHAPE), "lstm", models)
        with serve("sensorserve serve --port {port}", Path(folder)) as server:
            server.client.get("/health/ops").raise_for_status()
            process, sizes, requests = psutil.Process(server.process.pid), list[float](), 0.0
            long = lstm_body(60_000)
            while len(sizes) < RUNS or requests < REQUESTS:
                with ThreadPoolExecutor(1) as pool:
                    rerun = pool.submit(server.client.post, "/health/ops")
                    for content, connections, seconds, route in loads:
                        result = server.load(content, connections, seconds, route)
                        assert not result.failed
                        requests += result.rate * seconds
                    abandon(server, long)
                    file = replace_version(server, file)
                    rerun.result().raise_for_status()
                sizes.append(process.memory_info().rss / 1e6)
                print(
                    f"{len(sizes)} runs, {requests:,.0f} requests: {sizes[-1]:.1f} MB", flush=True
                )
    growth = max(sizes[3:]) - max(sizes[:3])
    print(f"Growth after the third run: {growth:.1f} MB")
    sys.exit(growth > ALLOWED_MEGABYTES)


if __name__ == "__main__":
    main()
