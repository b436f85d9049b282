"""Times 200 windows of an LSTM through `Client`, against the model's own call on them.

An argument gives the number of rounds. The service and the caller each compute on one thread.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import sensorserve
from benchmarks.load import serve
from benchmarks.timing import hardware, interleaved

WINDOWS, WINDOW, INPUTS, WIDTH = 200, 32, 8, 64


class Lstm(nn.Module):
    """Two layers, and two outputs from the last row's state."""

    def __init__(self) -> None:
        super().__init__()
        self.layers, self.head = nn.LSTM(INPUTS, WIDTH, 2, batch_first=True), nn.Linear(WIDTH, 2)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        states, _ = self.layers(windows)
        return self.head(states[:, -1])


def summary(values: list[float]) -> str:
    """Returns the median and the range."""
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main(rounds: int = 15) -> None:
    """Checks that every way gives the same answers, and prints their times and ratios."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    module, tensor = Lstm().eval().requires_grad_(False), torch.randn(WINDOWS, WINDOW, INPUTS)
    windows, assets = tensor.numpy(), [f"engine-{i}" for i in range(WINDOWS)]
    with tempfile.TemporaryDirectory() as name:
        models = Path(name) / "models"
        sensorserve.save(module, tensor, "lstm", models)
        loaded = sensorserve.load("lstm", models)
        command = "sensorserve serve --device cpu --port {port}"
        with (
            serve(command, Path(name), OMP_NUM_THREADS=1) as server,
            sensorserve.Client(str(server.client.base_url)) as client,
        ):
            server.client.get("/health/ops").raise_for_status()  # Waits for the diagnostics to end.
            own = {"eager PyTorch": lambda: module(tensor), "load": lambda: loaded.predict(windows)}
            served = {
                "Client": lambda: client.predict(windows, "lstm"),
                "Client, an asset for each": lambda: client.predict(windows, "lstm", assets),
            }
            np.testing.assert_allclose(wanted := loaded.predict(windows), module(tensor), atol=1e-5)
            assert all(call().tobytes() == wanted.tobytes() for call in served.values())
            times = [interleaved(own | served, rounds=1, seconds=0.3) for _ in range(rounds)]
    print(f"{hardware('cpu')}, torch {torch.__version__}. Medians and ranges of {rounds} rounds:")
    for way in own | served:
        print(f"{way}: {summary([each[way] / 1000 for each in times])} ms")
    for way in served:
        for rival in own:
            print(f"{way} / {rival}: {summary([each[way] / each[rival] for each in times])}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
