"""Times `load().predict` on consecutive rows beside the other runtimes on those rows' windows."""

import argparse
import statistics
import tempfile
from functools import partial

import numpy as np
import torch

import sensorserve
from benchmarks.runtimes import ONNX, OPENVINO, OURS, VERSIONS, Runtimes, check, quieten_exporters
from benchmarks.timing import hardware, ratio_with_spread, turns
from sensorserve import extension
from tests.support.modules import as_if_trained
from tests.support.sequence_models import MIXES, MODELS

OVER_TIME = {name: model for name, model in (MODELS | MIXES).items() if len(model[1]) == 2}


def time_series(name: str, rows: int, rounds: int) -> dict[str, list[float]]:
    make, (window, inputs) = OVER_TIME[name]
    torch.manual_seed(0)
    module, series = as_if_trained(make()), torch.randn(window - 1 + rows, inputs)
    windows = series.unfold(0, window, 1).transpose(1, 2).contiguous()
    with tempfile.TemporaryDirectory() as folder:
        sensorserve.save(module, torch.randn(8, window, inputs), "model", folder)
        model = sensorserve.load("model", folder)
    history, latest = np.split(series.numpy(), [window - 1])
    runtimes = Runtimes(module, torch.randn(3, window, inputs), threads=1)
    rivals = {
        OURS: partial(model.predict, latest, history=history),
        ONNX: runtimes.onnx_runtime(windows.numpy()),
        OPENVINO: runtimes.openvino(windows.numpy()),
    }
    with torch.inference_mode():
        expected = module(windows).numpy()
    for rival, call in rivals.items():
        check(rival, call() if rival == OURS else call()[0], expected)
    return turns(rivals, rounds=rounds, seconds=0.03)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=OVER_TIME, default=["TCN"])
    parser.add_argument("--rows", type=int, nargs="+", default=[4096])
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    quieten_exporters()
    torch.set_num_threads(1)
    print(f"{hardware('cpu')}, {extension.load('cpu').backend}, {VERSIONS}\n")
    print("1 thread. Median µs per call, and how many times as fast we are (lowest to highest).\n")
    print(f"| Model | Rows | {OURS} | {ONNX} | Ratio | {OPENVINO} | Ratio |\n|{' --- |' * 7}")
    for name in options.models:
        for rows in options.rows:
            times = time_series(name, rows, options.rounds)
            ours = times.pop(OURS)
            cells = [name, f"{rows:,}", f"{statistics.median(ours):,.1f}"]
            for theirs in times.values():
                cells += [f"{statistics.median(theirs):,.1f}", ratio_with_spread(theirs, ours)]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
