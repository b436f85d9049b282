"""Measures the time to ready, cold and warm, and the memory beyond torch and its compiler."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time

import httpx
import psutil

BASELINE = "import torch, torch._dynamo; print(flush=True); input()"


def baseline() -> tuple[float, float]:
    """Seconds and megabytes to import torch and its compiler, and nothing else."""
    started = time.perf_counter()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", BASELINE], text=True, **pipes) as process:
        process.stdout.readline()
        figures = time.perf_counter() - started, megabytes(process)
        process.communicate("\n")
    return figures


def serve(folder: str) -> tuple[float, float, float]:
    """Seconds to ready, seconds from then to the first report, and megabytes after traffic."""
    command = [sys.executable, "-m", "sensorserve", "serve", "--port", "0", "--device", "cpu"]
    env = os.environ | {"SENSORSERVE_CACHE_DIR": folder, "SENSORSERVE_HOST": "127.0.0.1"}
    started = time.perf_counter()
    with subprocess.Popen(
        command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = next(m[1] for line in process.stderr if (m := re.search(r"on (http\S+)", line)))
            with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
                client.get("/health/ready").raise_for_status()
                ready = time.perf_counter()
                assert client.get("/health/ops").json()["status"] == "ok"
                reported = time.perf_counter()
                rows = client.get("/models/turbine").json()["example"]["features"]
                for count in [1] * 1000 + [1000] * 20:
                    client.post("/predict", json={"features": rows * count}).raise_for_status()
            return ready - started, reported - ready, megabytes(process)
        finally:
            process.terminate()


def megabytes(process: subprocess.Popen[str]) -> float:
    return psutil.Process(process.pid).memory_info().rss / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        cold = serve(folder)[0]
        runs = [(*serve(folder), *baseline()) for _ in range(3)]
    warm, report, memory, import_time, import_memory = map(
        statistics.median, zip(*runs, strict=True)
    )
    print(f"Ready from a cold kernel cache: {cold:.1f} s")
    print(
        f"Ready from a warm one: {warm:.1f} s, of which torch and its compiler {import_time:.1f} s"
    )
    print(f"First diagnostics report: {report:.1f} s after ready")
    print(f"Memory: {memory:.0f} MB, {memory - import_memory:.0f} MB over torch and its compiler")


if __name__ == "__main__":
    main()
