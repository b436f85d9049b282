"""Times `compile_for_inference` beside eager PyTorch, stock `torch.compile` and ONNX Runtime."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
import torch

from benchmarks.stock import onnx_graph, stock_layers
from benchmarks.timing import hardware, interleaved
from sensorserve import extension
from sensorserve.model import SensorRegressor, compile_for_inference

MODELS = {
    "4-8-2 ReLU": (4, 8, 2, 1, "relu"),
    "9-64-64-2 SiLU": (9, 64, 2, 2, "silu"),
    "32-256-256-256-4 SiLU": (32, 256, 4, 3, "silu"),
}
ROWS = (1, 64, 4096, 65536)
OURS, ONNX = "sensorserve", "ONNX Runtime"


def onnx_session(model: SensorRegressor, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(
        onnx_graph(model), options, providers=["CPUExecutionProvider"]
    )


def time_cell(model: SensorRegressor, rows: int, threads: int, rounds: int) -> dict[str, float]:
    x = torch.randn(rows, model.input.in_features).to(model.input.weight.device)
    stock = stock_layers(model)
    torch.compiler.reset()  # Stock torch.compile gets code made for this very shape.
    rivals: dict[str, Callable[[], Any]] = {
        OURS: partial(compile_for_inference(model), x),
        "Eager": partial(stock, x),
        "torch.compile": partial(torch.compile(stock, dynamic=False), x),
    }
    if x.is_cpu:
        rivals[ONNX] = partial(onnx_session(model, threads).run, None, {"x": x.numpy()})
    with torch.inference_mode():
        expected = stock(x).cpu().numpy()
        for name, call in rivals.items():
            answer = call()[0] if name == ONNX else call().cpu().numpy()
            np.testing.assert_allclose(answer, expected, atol=1e-5, equal_nan=False, err_msg=name)
        return interleaved(rivals, rounds=rounds, seconds=0.03, settle=0.06 * (threads > 1))


def report(device: str, threads: int, rounds: int) -> None:
    torch.set_num_threads(threads)
    print(
        f"\n{threads} thread(s). Median µs per call; in brackets, how many times as fast we are.\n"
    )
    cells = []
    for label, shape in MODELS.items():
        torch.manual_seed(0)
        model = SensorRegressor(*shape).to(device)
        for rows in ROWS:
            times = time_cell(model, rows, threads, rounds)
            if not cells:
                print(f"| Model | Rows | {' | '.join(times)} |\n|{' --- |' * (2 + len(times))}")
            ours = times.pop(OURS)
            cells.append({name: time / ours for name, time in times.items()})
            others = " | ".join(f"{time:,.1f} ({time / ours:.2f})" for time in times.values())
            print(f"| {label} | {rows:,} | {ours:,.1f} | {others} |", flush=True)
    print()
    for name in cells[0]:
        ratios = [cell[name] for cell in cells]
        print(
            f"Against {name}: geometric mean {statistics.geometric_mean(ratios):.2f}, "
            f"worst {min(ratios):.2f}, ahead in {sum(r > 1 for r in ratios)} of {len(ratios)}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    print(
        f"{hardware(options.device)}, {extension.load(options.device).backend}, "
        f"torch {torch.__version__}, ONNX Runtime {onnxruntime.__version__} (on the CPU only)"
    )
    for threads in options.threads:
        report(options.device, threads, options.rounds)


if __name__ == "__main__":
    main()
