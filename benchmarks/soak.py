"""Checks for leaks, over 500,000 requests and 20 diagnostics runs."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.load import serve
from benchmarks.serving import body

REQUESTS, RUNS, ALLOWED_MEGABYTES = 500_000, 20, 5


def main() -> None:
    """Exits with 1 if the server's memory grows after the warm-up."""
    command = "sensorserve serve --port {port}"
    with tempfile.TemporaryDirectory() as folder, serve(command, Path(folder)) as server:
        server.client.get("/health/ops").raise_for_status()
        process, sizes, requests = psutil.Process(server.process.pid), [], 0.0
        while len(sizes) < RUNS or requests < REQUESTS:
            with ThreadPoolExecutor(1) as pool:
                rerun = pool.submit(server.client.post, "/health/ops")
                for rows, connections, seconds in ((1, 64, 3), (1000, 8, 1)):
                    result = server.load(body(rows), connections, seconds)
                    assert not result.failed
                    requests += result.rate * seconds
                rerun.result().raise_for_status()
            sizes.append(process.memory_info().rss / 1e6)
            print(f"{len(sizes)} runs, {requests:,.0f} requests: {sizes[-1]:.1f} MB", flush=True)
    growth = max(sizes[3:]) - max(sizes[:3])
    print(f"Growth after the third run: {growth:.1f} MB")
    sys.exit(growth > ALLOWED_MEGABYTES)


if __name__ == "__main__":
    main()
