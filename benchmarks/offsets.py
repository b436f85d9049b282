"""Measures what a correction costs /predict, against a server that has no lab values.

The difference is smaller than a machine's noise, so both run at once on one core, and share it.
"""

import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.load import Running, serve
from benchmarks.plant import files, train
from benchmarks.serving import CASES, body
from sensorserve.feedback.correction.gaussian_process import SAMPLES

ROUNDS, SECONDS = 7, 2


def rate(server: Running, rows: int, connections: int) -> float:
    """Returns the requests served for each second of the server's own CPU time."""
    process = psutil.Process(server.process.pid)
    before = sum(process.cpu_times()[:2])
    result = server.load(body(rows), connections, SECONDS)
    assert not result.failed
    return result.rate * SECONDS / (sum(process.cpu_times()[:2]) - before)


def side_by_side(label: str, plain: Running, other: Running) -> None:
    """Prints the other server's throughput as a share of the plain one's."""
    servers, cores = (plain, other), os.sched_getaffinity(0)
    for server in servers:
        server.client.get("/health/ops").raise_for_status()
        for thread in psutil.Process(server.process.pid).threads():
            os.sched_setaffinity(thread.id, {min(cores)})
    os.sched_setaffinity(0, cores - {min(cores)})  # wrk inherits it.
    with ThreadPoolExecutor(2) as pool:
        for rows, connections, _ in (case for case in CASES if not case.apart):
            measure = partial(rate, rows=rows, connections=connections)
            pairs = [list(pool.map(measure, servers)) for _ in range(ROUNDS)]
            ratios = [other_rate / plain_rate for plain_rate, other_rate in pairs]
            spread = f"{min(ratios):.0%} to {max(ratios):.0%}"
            case = f"{rows:,} row(s), {connections} connection(s)"
            print(f"{label}, {case}: {statistics.median(ratios):.1%} ({spread})")
    os.sched_setaffinity(0, cores)


def with_lab_values(label: str, *flags: str) -> None:
    """Starts two servers, gives one of them lab values, and compares their throughput."""
    rows = np.loadtxt(files(2013)[0], delimiter=",", skiprows=1)[::24].tolist()
    with ExitStack() as stack:
        folders = [Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2)]
        command = " ".join(["sensorserve serve --port {port}", *flags])
        servers = [stack.enter_context(serve(command, folder)) for folder in folders]
        for day, (*features, co, nox) in enumerate(reversed(rows[: 2 * SAMPLES])):
            time = (datetime.now(UTC) - timedelta(day)).isoformat()
            sample = {"features": features, "measured": {"CO": co, "NOX": nox}, "time": time}
            servers[1].client.post("/models/turbine/observations", json=sample).raise_for_status()
        assert "raw" in servers[1].client.post("/predict", content=body(1)).json()
        side_by_side(label, *servers)


def main() -> None:
    """Measures a plain offset, and then a correction by operating point."""
    with_lab_values("With a plain offset")
    with tempfile.TemporaryDirectory() as models:
        train(models, "turbine", files(2011, 2012))
        with_lab_values("By operating point", "--models", models)


if __name__ == "__main__":
    main()
