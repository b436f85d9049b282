"""Measures how the memory and time of `train`, `predict` and a long export grow with the rows."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl


def write_wide(path: Path, rows: int) -> None:
    """Writes a timestamp, 19 simulated readings with a few gaps, and a target."""
    random = np.random.default_rng(0)
    x = random.normal(100, 10, (rows, 19))
    y = np.sin(x[:, 0] / 10) + x[:, 1] * x[:, 2] / 1000 + random.normal(0, 0.1, rows)
    x[random.random(x.shape) < 0.001] = np.nan
    times = np.datetime64("2020-01-01", "ms") + np.arange(rows) * np.timedelta64(1, "m")
    table = pl.DataFrame({"time": times, **{f"x{i}": x[:, i] for i in range(19)}, "y": y})
    table.write_csv(path, float_precision=4, datetime_format="%Y-%m-%d %H:%M:%S")


def write_long(path: Path, rows: int, *, own_times: bool) -> None:
    """Writes 50 tags by the minute, one after another. With `own_times`, all times differ."""
    random, count = np.random.default_rng(0), rows // 50
    minutes = np.datetime64("2020-01-01", "ms") + np.arange(count) * np.timedelta64(1, "m")
    time_format = "%d/%m/%Y %I:%M:%S%.3f %p" if own_times else "%Y-%m-%d %H:%M:%S"
    with path.open("wb") as file:
        for tag in range(50):
            late = (1200 * tag + random.integers(0, 1200, count)).astype("timedelta64[ms]")
            table = pl.DataFrame(
                {
                    "TagName": f"Area1.FT{tag:03}.PV",
                    "TimeStamp": minutes + late * own_times,
                    "Value": random.normal(100, 10, count),
                    "Quality": np.where(random.random(count) < 0.001, 0, 192),
                }
            )
            table.write_csv(
                file, include_header=not tag, float_precision=4, datetime_format=time_format
            )


def measure(folder: str, *words: str) -> tuple[float, float]:
    """Runs a command, and returns its seconds and its peak memory in gigabytes."""
    started = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, "-m", "sensorserve", *words], cwd=folder, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, words
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9


def wide() -> None:
    """Times `train` and `predict` on a wide table."""
    with tempfile.TemporaryDirectory() as folder:
        write_wide(Path(folder, "small.csv"), 100_000)
        write_wide(Path(folder, "large.csv"), 1_000_000)
        seconds, peak = measure(folder, "train", "large.csv", "--target", "y", "--name", "m")
        print(f"Training on 1,000,000 rows: {seconds:.0f} s, {peak:.2f} GB")
        small, large = (measure(folder, "predict", "m", f"{n}.csv")[0] for n in ("small", "large"))
        print(f"Predicting 100,000 rows: {small:.1f} s; 1,000,000: {large:.1f} s")
        print(f"Ten times the rows take {large / small:.1f} times as long")


def long() -> None:
    """Times `inspect` on long exports of two sizes."""
    for own_times, what in ((False, "shared ISO times"), (True, "their own times, with AM and PM")):
        print(f"Inspecting a long export of 50 tags with {what}:")
        seconds = []
        with tempfile.TemporaryDirectory() as folder:
            for rows in (1_000_000, 10_000_000):
                write_long(Path(folder, "long.csv"), rows, own_times=own_times)
                took, peak = measure(folder, "inspect", "long.csv")
                print(f"  {rows:,} rows: {took:.1f} s, {peak:.2f} GB")
                seconds.append(took)
        print(f"  Ten times the rows take {seconds[1] / seconds[0]:.1f} times as long")


if __name__ == "__main__":
    wide()
    long()
