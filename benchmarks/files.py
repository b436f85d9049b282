"""Measures the memory to train on a million rows, and how `predict` scales with the rows."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl


def write(path: Path, rows: int) -> None:
    """A timestamp, 19 simulated readings with a few gaps, and a target."""
    random = np.random.default_rng(0)
    x = random.normal(100, 10, (rows, 19))
    y = np.sin(x[:, 0] / 10) + x[:, 1] * x[:, 2] / 1000 + random.normal(0, 0.1, rows)
    x[random.random(x.shape) < 0.001] = np.nan
    times = np.datetime64("2020-01-01", "ms") + np.arange(rows) * np.timedelta64(1, "m")
    table = pl.DataFrame({"time": times, **{f"x{i}": x[:, i] for i in range(19)}, "y": y})
    table.write_csv(path, float_precision=4, datetime_format="%Y-%m-%d %H:%M:%S")


def measure(folder: str, *words: str) -> tuple[float, float]:
    """Seconds, and peak gigabytes."""
    started = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, "-m", "sensorserve", *words], cwd=folder, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, words
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "small.csv"), 100_000)
        write(Path(folder, "large.csv"), 1_000_000)
        seconds, peak = measure(folder, "train", "large.csv", "--target", "y", "--name", "m")
        print(f"Training on 1,000,000 rows: {seconds:.0f} s, {peak:.2f} GB")
        small, large = (measure(folder, "predict", "m", f"{n}.csv")[0] for n in ("small", "large"))
        print(f"Predicting 100,000 rows: {small:.1f} s; 1,000,000: {large:.1f} s")
        print(f"Ten times the rows take {large / small:.1f} times as long")


if __name__ == "__main__":
    main()
