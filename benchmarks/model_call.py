"""Times `compile_for_inference` beside ONNX Runtime, eager PyTorch and Inductor."""

import argparse
import statistics
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from benchmarks.stock import stock_layers
from benchmarks.timing import hardware, interleaved
from sensorserve import extension
from sensorserve.model import SensorRegressor, compile_for_inference
from tests.support import modules

ROWS, WINDOW_ROWS = (1, 64, 4096, 65536), (1, 64, 4096)
# Each model, with the shape of one of its rows.
GROUPS: dict[str, dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]]] = {
    "mlp": {
        "4-8-2 ReLU": (partial(SensorRegressor, 4, 8, 2, 1, "relu"), (4,)),
        "9-64-64-2 SiLU": (partial(SensorRegressor, 9, 64, 2, 2, "silu"), (9,)),
        "32-256-256-256-4 SiLU": (partial(SensorRegressor, 32, 256, 4, 3, "silu"), (32,)),
    },
    "blocks": {"Residual": (modules.Residual, (16,)), "Gated": (modules.Gated, (16,))},
    "windows": {
        "Attention": (modules.Attention, (16, 8)),
        "Convolution": (modules.Convolution, (16, 8)),
    },
}
OURS, ONNX = "sensorserve", "ONNX Runtime"
ANY_ROWS = ({0: torch.export.Dim.DYNAMIC},)


def onnx_runtime(stock: nn.Module, x: Tensor, threads: int) -> Callable[[Any], Any]:
    options = onnxruntime.SessionOptions()
    program = torch.onnx.export(
        stock, (x,), input_names=["x"], dynamic_shapes=ANY_ROWS, verbose=False
    )
    content = program.model_proto.SerializeToString()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    return partial(session.run, None)


def aot_inductor(stock: nn.Module, x: Tensor) -> Callable[[Tensor], Tensor]:
    """Compiles for any number of rows, and calls the loaded library without its Python wrapper."""
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        program = torch.export.export(stock, (x,), dynamic_shapes=ANY_ROWS)
        path = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/m.pt2")
        loader = torch._inductor.aoti_load_package(path).loader
    return lambda x: loader.boxed_run([x])[0]


def time_model(
    model: nn.Module, row: tuple[int, ...], threads: int, options: argparse.Namespace
) -> dict[int, dict[str, float]]:
    example = torch.randn(3, *row, device=options.device)
    stock = stock_layers(model).eval() if isinstance(model, SensorRegressor) else model
    ours = compile_for_inference(model, example)
    session = onnx_runtime(stock, example, threads) if example.is_cpu else None
    ahead = aot_inductor(stock, example.repeat_interleave(1024, 0)) if options.inductor else None
    times = {}
    for rows in ROWS if len(row) == 1 else WINDOW_ROWS:
        x = torch.randn(rows, *row, device=options.device)
        rivals: dict[str, Callable[[], Any]] = {OURS: partial(ours, x)}
        if session:
            rivals[ONNX] = partial(session, {"x": x.numpy()})
        rivals["Eager"] = partial(stock, x)
        if ahead:
            rivals["AOTInductor"] = partial(ahead, x)
        if ahead and isinstance(model, SensorRegressor):
            torch.compiler.reset()  # Stock torch.compile gets code made for this very shape.
            rivals["torch.compile"] = partial(torch.compile(stock, dynamic=False), x)
        with torch.inference_mode():
            expected = stock(x).cpu().numpy()
            for name, call in rivals.items():
                answer = call()[0] if name == ONNX else call().cpu().numpy()
                np.testing.assert_allclose(
                    answer, expected, atol=1e-5, equal_nan=False, err_msg=name
                )
            settle = 0.06 * (threads > 1)
            times[rows] = interleaved(rivals, rounds=options.rounds, seconds=0.03, settle=settle)
    return times


def report(group: str, threads: int, options: argparse.Namespace) -> None:
    torch.set_num_threads(threads)
    print(
        f"\n{group}, {threads} thread(s). Median µs per call, and how many times as fast we are.\n"
    )
    cells = []
    for label, (make, row) in GROUPS[group].items():
        torch.manual_seed(0)
        model = modules.as_if_trained(make()).to(options.device)
        for rows, times in time_model(model, row, threads, options).items():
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
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--inductor", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # The exporters warn of their own internals.
    onnxruntime.disable_telemetry_events()
    print(
        f"{hardware(options.device)}, {extension.load(options.device).backend}, "
        f"torch {torch.__version__}, ONNX Runtime {onnxruntime.__version__} (on the CPU only)"
    )
    for threads in options.threads:
        for group in options.groups:
            report(group, threads, options)


if __name__ == "__main__":
    main()
