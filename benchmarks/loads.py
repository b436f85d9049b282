"""A slow load's peak memory, and how long rollbacks and SIGTERM take beside it.

The slow model has attention over 1,024 rows. It arrives as a new version of one model, which is
then rolled back, as is another. Each rollback is to a version that the worker has yet to load.
"""

import re
import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

import sensorserve
from benchmarks.load import Running, serve
from benchmarks.releases import SERVE, with_versions

WINDOW, INPUTS = 1024, 4


class Attention(nn.Module):
    """One layer of attention, which forms all of its weights, and a mean."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(INPUTS, 32), nn.Linear(32, 1)
        self.attend = nn.MultiheadAttention(32, 4, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.first(x)
        return self.last(self.attend(hidden, hidden, hidden)[0].mean(1))


def megabytes(process: int | str, field: str) -> float:
    status = Path(f"/proc/{process}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 / 1e6


def seconds_until(condition: Callable[[], object]) -> float:
    started = time.monotonic()
    while not condition():
        time.sleep(0.02)
    return time.monotonic() - started


def roll_back(server: Running, name: str, newest: int) -> float:
    """Removes the live version's file, and returns how long the one before takes to serve."""
    (server.folder / f"models/{name}/{newest}.safetensors").unlink()
    return seconds_until(lambda: describe(server, name)["version"] == str(newest - 1))


def describe(server: Running, name: str) -> dict:
    return server.client.get(f"/models/{name}").raise_for_status().json()


def main() -> None:
    torch.manual_seed(0)
    example = torch.randn(32, WINDOW, INPUTS)
    with tempfile.TemporaryDirectory() as name:
        models, started = with_versions(folder := Path(name), 4), time.monotonic()
        slow = sensorserve.save(Attention(), example, "slow", folder / "saved")
        took, peak = time.monotonic() - started, megabytes("self", "VmHWM")
        print(f"save: {took:.0f} s, with a peak of {peak:,.0f} MB")
        quick = nn.Sequential(nn.Flatten(), nn.Linear(WINDOW * INPUTS, 1))
        first = sensorserve.save(quick, example, "kiln", models)
        for version in (2, 3, 4):
            shutil.copy(first, first.with_stem(str(version)))
        with serve(SERVE, folder) as server:
            before, started = megabytes(server.process.pid, "VmRSS"), time.monotonic()
            shutil.copy(slow, first.with_stem("5"))
            seconds_until(lambda: describe(server, "kiln")["loading"])
            for label, model in (("Another model", "turbine"), ("The same model", "kiln")):
                times = ", ".join(f"{roll_back(server, model, v):.2f}" for v in (4, 3, 2))
                assert describe(server, "kiln")["loading"], "the slow load has ended"
                print(f"{label} rolls back in {times} s")
            seconds_until(lambda: describe(server, "kiln")["version"] == "5")
            took, peak = time.monotonic() - started, megabytes(server.process.pid, "VmHWM")
            print(f"The load: {took:.0f} s, with a peak of {peak:,.0f} MB, from {before:,.0f} MB")
            shutil.copy(slow, first.with_stem("6"))
            seconds_until(lambda: describe(server, "kiln")["loading"])
            server.process.send_signal(signal.SIGTERM)
            took = seconds_until(lambda: server.process.poll() is not None)
            print(f"SIGTERM ends it in {took:.2f} s during a load")


if __name__ == "__main__":
    main()
