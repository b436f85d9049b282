"""Times the row program beside PyTorch, with the data already on the device."""

import argparse
import json
import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.timing import hardware, interleaved
from sensorserve import extension
from sensorserve.model import compile_for_inference

MODELS = (9, 64, 64, 2), (32, 256, 256, 256, 4)
ROWS = {"cuda": (1, 64, 4096, 65536, 1 << 20), "cpu": (1, 4096)}
OURS = "sensorserve"

Function = Callable[[Tensor], Tensor]


def in_tf32(function: Function) -> Function:
    def call(x: Tensor) -> Tensor:
        torch.backends.cuda.matmul.allow_tf32 = True
        try:
            return function(x)
        finally:
            torch.backends.cuda.matmul.allow_tf32 = False

    return call


def graphed(function: Function, x: Tensor) -> Callable[[], Tensor]:
    """A bare replay, which neither checks guards nor copies its input."""
    from sensorserve.extension.bindings.cuda_graph import capture

    replay, result = capture(partial(function, x), torch.cuda.Stream())
    return lambda: replay() or result


def rivals(stock: nn.Module, ours: Function, x: Tensor) -> dict[str, Callable[[], Tensor]]:
    torch.compiler.reset()
    compiled = torch.compile(stock, mode="reduce-overhead", dynamic=False)
    functions = {OURS: ours, "eager": stock, "reduce-overhead": compiled, "TF32": in_tf32(stock)}
    calls = {name: partial(function, x) for name, function in functions.items()}
    if x.is_cuda:
        torch.cuda.synchronize()
        calls |= {f"{n}, graphed": graphed(functions[n], x) for n in (OURS, "eager", "TF32")}
        if (mlp := fused_mlp(ours)) is not None:
            calls["Triton TF32x3"] = partial(mlp, x)
    return calls


def fused_mlp(ours: Function) -> Function | None:
    from sensorserve.ops.plan.steps import read_steps
    from sensorserve.ops.triton.mlp import FusedMlp

    program = ours.program.program
    return FusedMlp(program) if max(s.width for s in read_steps(program.steps)) <= 128 else None


def measure(widths: tuple[int, ...], device: str, rounds: int) -> list[dict]:
    torch.manual_seed(0)
    layers = [layer for n in pairwise(widths) for layer in (nn.Linear(*n), nn.SiLU())]
    stock, name = nn.Sequential(*layers[:-1]).to(device).eval(), "-".join(map(str, widths))
    ours, results = compile_for_inference(stock, torch.randn(3, widths[0], device=device)), []
    wide = {key: value.double() for key, value in stock.state_dict().items()}
    for rows in ROWS[device]:
        x = torch.randn(rows, widths[0], device=device)
        with torch.no_grad():
            expected = torch.func.functional_call(stock, wide, x.double())
            calls = rivals(stock, ours, x)
            errors = {n: (call() - expected).abs().max().item() for n, call in calls.items()}
            for rival, error in errors.items():
                assert error < (1e-2 if rival.startswith("TF32") else 1e-5), (rival, error)
            times = interleaved(calls, rounds=rounds, seconds=0.03)
        rate = rows / times[OURS] * 1e6
        others = ", ".join(f"{n} {t / times[OURS]:.2f}" for n, t in times.items() if n != OURS)
        print(f"{name}, {rows:,} rows: {times[OURS]:,.1f} µs, {rate:.2e} rows/s. {others}")
        results.append(
            {"model": name, "rows": rows, "rows_per_s": rate, "us": times, "max_error": errors}
        )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(ROWS), default="cuda")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # Inductor's advice to use TF32.
    kernels = extension.load(options.device)
    assert kernels.path, kernels.reason
    print(f"{hardware(options.device)}. Our median time, then each rival's as a multiple of it.")
    results = [
        result for widths in MODELS for result in measure(widths, options.device, options.rounds)
    ]
    if options.json:
        options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
