"""Times plans beside PyTorch and cuDNN, with the data already on the device."""

import argparse
import copy
import json
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.timing import hardware, interleaved
from sensorserve import extension
from sensorserve.compiler.runtime.compiled import Compiled
from sensorserve.extension.tf32 import has_tf32, turn_tf32_off
from sensorserve.model import compile_for_inference
from tests.support.sequence_models import MODELS

MLPS = (9, 64, 64, 2), (32, 256, 256, 256, 4)
ROWS = {"cuda": (1, 64, 4096, 65536, 1 << 20), "cpu": (1, 4096)}
WINDOWS = {"cuda": (1, 64, 1024, 8192), "cpu": (1,)}
OURS = "sensorserve"

Function = Callable[[Tensor], Tensor]
Calls = dict[str, Callable[[], Tensor]]


class Case(NamedTuple):
    name: str
    module: nn.Module
    shape: tuple[int, ...]  # Of a row.
    rows: tuple[int, ...]
    rivals: Callable[[nn.Module, Compiled, Tensor], Calls]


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


def mlp_rivals(stock: nn.Module, ours: Compiled, x: Tensor) -> Calls:
    torch.compiler.reset()
    compiled = torch.compile(stock, mode="reduce-overhead", dynamic=False)
    functions = {OURS: ours, "eager": stock, "reduce-overhead": compiled, "TF32": in_tf32(stock)}
    calls = with_graphs(functions, x)
    is_narrow = all(step.operands[0].length <= 128 for step in ours.plan.plan.steps)
    if x.is_cuda and has_tf32(x.device) and is_narrow:
        from sensorserve.ops.triton.mlp import FusedMlp

        calls["Triton TF32x3"] = partial(FusedMlp(ours.plan.plan), x)
    return calls


def sequence_rivals(stock: nn.Module, ours: Compiled, x: Tensor) -> Calls:
    """On a GPU, eager PyTorch runs convolutions and recurrent layers through cuDNN."""
    return with_graphs({OURS: ours, "cuDNN" if x.is_cuda else "eager": stock}, x)


def with_graphs(functions: dict[str, Function], x: Tensor) -> Calls:
    calls: Calls = {name: partial(function, x) for name, function in functions.items()}
    if x.is_cuda:
        torch.cuda.synchronize()
        plain = (name for name in functions if name != "reduce-overhead")
        calls |= {f"{name}, graphed": graphed(functions[name], x) for name in plain}
    return calls


def cases(device: str) -> Iterator[Case]:
    for widths in MLPS:
        layers = [layer for n in pairwise(widths) for layer in (nn.Linear(*n), nn.SiLU())]
        name = "-".join(map(str, widths))
        yield Case(name, nn.Sequential(*layers[:-1]), widths[:1], ROWS[device], mlp_rivals)
    for name in MODELS if device == "cuda" else ["TCN"]:  # A dry run needs only one.
        make, shape = MODELS[name]
        yield Case(name, make(), shape, WINDOWS[device], sequence_rivals)


def measure(case: Case, device: str, rounds: int) -> list[dict]:
    name, stock, results = case.name, case.module.to(device).eval(), []
    ours = compile_for_inference(stock, torch.randn(3, *case.shape, device=device))
    assert ours.plan, f"{name} is not one plan"
    wide = copy.deepcopy(stock).double()
    for rows in case.rows:
        x = torch.randn(rows, *case.shape, device=device)
        with torch.no_grad():
            expected, calls = wide(x.double()), case.rivals(stock, ours, x)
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
    torch.manual_seed(0)
    turn_tf32_off()  # As in the service.
    kernels = extension.load(options.device)
    assert kernels.path, kernels.reason
    print(f"{hardware(options.device)}. Our median time, then each rival's as a multiple of it.")
    results = [
        result
        for case in cases(options.device)
        for result in measure(case, options.device, options.rounds)
    ]
    if options.json:
        options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
