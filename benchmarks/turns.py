"""What a long request costs the other models, and what slicing costs that request."""

import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import torch
from numpy.typing import NDArray

import sensorserve
from benchmarks.load import Running, serve
from sensorserve.inference.pipeline import predict
from sensorserve.inference.request import InferenceRequest
from sensorserve.registry.open import open_model
from sensorserve.registry.promotion import promote, roll_back
from tests.support.sequence_models import MODELS, Recurrent

LONG_SECONDS, MID_SECONDS, ROUNDS = 20, 0.016, 21
INPUTS, ROLLBACKS = 8, 3


def save_models(models: Path) -> None:
    """Saves a heavy LSTM, and a lighter one whose versions have been promoted in turn."""
    torch.manual_seed(0)
    heavy = Recurrent(torch.nn.LSTM, INPUTS, 192, 2)
    sensorserve.save(heavy, torch.randn(4, 128, INPUTS), "heavy", models)
    make, shape = MODELS["LSTM"]
    first = sensorserve.save(make(), torch.randn(4, *shape), "other", models)
    promote(models, "other", 1, force=False)
    for version in range(2, ROLLBACKS + 2):
        shutil.copy(first, first.with_stem(str(version)))
        promote(models, "other", version, force=False)


def readings(rows: int) -> NDArray[np.float64]:
    return np.random.default_rng(0).normal(size=(rows, INPUTS)).round(2)


def body(rows: int) -> bytes:
    return json.dumps({"features": readings(rows).tolist()}).encode()


def seconds(client: httpx.Client, model: str, content: bytes) -> float:
    started = time.perf_counter()
    client.post(f"/models/{model}/predict", content=content).raise_for_status()
    return time.perf_counter() - started


def rows_for(server: Running, model: str, wanted: float) -> int:
    """Returns the rows of a request that takes about this long."""
    return round(1000 * wanted / min(seconds(server.client, model, body(1000)) for _ in range(3)))


def mid_sized(server: Running, content: bytes, is_over: Callable[[], bool]) -> NDArray[np.float64]:
    """Returns the median and the 99th percentile, in ms, of requests with random pauses between."""
    times, random = [], np.random.default_rng(0)
    while not is_over():
        times.append(seconds(server.client, "other", content))
        time.sleep(random.uniform(0, 2 * MID_SECONDS))
    return np.asarray(np.percentile(times, [50, 99]) * 1e3)


def rollback_seconds(server: Running) -> float:
    """Returns the time from the start of `roll_back` to the first answer of the earlier version."""
    started, one = time.perf_counter(), body(1)
    version = str(roll_back(server.folder / "models", "other").live)
    while server.client.post("/models/other/predict", content=one).json()["version"] != version:
        time.sleep(0.02)
    return time.perf_counter() - started


def beside(server: Running, long: bytes) -> None:
    mid = body(rows_for(server, "other", MID_SECONDS))
    end = time.monotonic() + LONG_SECONDS / 2
    alone = mid_sized(server, mid, lambda: time.monotonic() > end)
    with (
        ThreadPoolExecutor(1) as pool,
        httpx.Client(base_url=server.client.base_url, timeout=600, trust_env=False) as own,
    ):
        running = pool.submit(seconds, own, "heavy", long)
        time.sleep(0.5)
        rollbacks = [rollback_seconds(server) for _ in range(ROLLBACKS)]
        assert not running.done(), rollbacks
        shared = mid_sized(server, mid, running.done)
    print(f"Mid-sized requests alone: median {alone[0]:.1f} ms, p99 {alone[1]:.1f} ms")
    print(
        f"Beside one of {running.result():.0f} s: median {shared[0]:.1f} ms, p99 {shared[1]:.1f} ms"
    )
    print(f"Rollbacks beside it: {', '.join(f'{s:.2f}' for s in rollbacks)} s")


def against_one_call(server: Running, rows: int) -> None:
    """Compares the request with the same rows in one kernel call, with no HTTP."""
    model, content, ratios = open_model(server.folder / "models", "heavy", None), body(rows), []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        predict(model, InferenceRequest(readings(rows)))
        whole = time.perf_counter() - started
        ratios.append(seconds(server.client, "heavy", content) / whole)
    spread = f"{min(ratios):.3f}-{max(ratios):.3f}"
    print(f"{rows:,} rows alone take {statistics.median(ratios):.3f} ({spread}) times one call")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_models(Path(folder, "models"))
        with serve("sensorserve serve --device cpu --port {port}", Path(folder)) as server:
            server.client.get("/health/ops").raise_for_status()
            rows = rows_for(server, "heavy", LONG_SECONDS)
            beside(server, body(rows))
            against_one_call(server, rows // 20)


if __name__ == "__main__":
    main()
