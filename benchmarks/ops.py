"""Times every op beside eager PyTorch and the compiled reference, and on a GPU beside Triton."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.timing import hardware, interleaved
from sensorserve import extension
from sensorserve.diagnostics.benchmark import Function, find_rivals
from sensorserve.diagnostics.compare import upstream, with_gradients
from sensorserve.ops.opinfo.info import OpInfo, Sample, TensorMaker
from sensorserve.ops.opinfo.products import product
from sensorserve.ops.opinfo.table import OPS

LABELS = {"torch": "Eager", "inductor": "Compiled", "triton": "Triton"}


def cases(names: list[str], make: TensorMaker) -> Iterator[tuple[OpInfo, Sample]]:
    for op in map(OPS.__getitem__, names):
        if op.name == "bmm":
            yield op, product(make, 1000, 100, 50, 100)
            yield op, product(make, 4096, 8, 8, 8)
        else:
            yield op, op.benchmark(make)


def both_ways(op: OpInfo, function: Function, sample: Sample) -> Callable[[], object]:
    sample = with_gradients(op, sample)
    inputs, grad = op.inputs(sample), upstream(sample.call(function))
    return lambda: torch.autograd.grad(function(*sample.args, **sample.kwargs), inputs, grad)


def copying(op: OpInfo, sample: Sample) -> Callable[[], object]:
    """A copy that reads and writes as many bytes, in all, as the op must."""
    moved = sum(tensor.numel() for tensor in (*sample.tensors(), sample.call(op.function)))
    source = sample.tensors()[0].new_ones(moved // 2)
    return partial(torch.empty_like(source).copy_, source)


def row(op: OpInfo, sample: Sample, options: argparse.Namespace) -> str:
    torch.compiler.reset()
    rivals = find_rivals(op, sample, compiling=options.compiled)
    running = {name: run for name, run in rivals.items() if not isinstance(run, str)}
    assert "custom" in running, f"{op.name}: {rivals['custom']}"
    forward = {name: partial(run, *sample.args, **sample.kwargs) for name, run in running.items()}
    both = {name: both_ways(op, run, sample) for name, run in running.items()}
    cells = [op.name, "×".join(map(str, sample.tensors()[0].shape))]  # noqa: RUF001
    for calls in (forward | {"copy": copying(op, sample)}, both):
        times = interleaved(calls, rounds=options.rounds, seconds=0.02)
        cells.append(f"{times['custom']:,.0f}")
        for name in [*columns(options.device), *(["copy"] if "copy" in calls else [])]:
            cells.append(f"{times[name] / times['custom']:.2f}" if name in times else "n/a")
    return f"| {' | '.join(cells)} |"


def columns(device: str) -> list[str]:
    return [name for name in LABELS if name != "triton" or device == "cuda"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=list(OPS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--compiled", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    backend = extension.load(options.device).backend
    print(f"{hardware(options.device)}, {backend}, torch {torch.__version__}, {options.dtype}")
    rivals = [LABELS[name] for name in columns(options.device)]
    headers = ["Op", "Shape", "Forward, µs", *rivals, "Copy", "With backward, µs", *rivals]
    for threads in options.threads:
        torch.set_num_threads(threads)
        print(f"\n{threads} thread(s). Our median time, then each rival's as a multiple of it.\n")
        print(f"| {' | '.join(headers)} |\n|{' --- |' * len(headers)}")
        for case in cases(options.ops, TensorMaker(options.device, getattr(torch, options.dtype))):
            print(row(*case, options), flush=True)


if __name__ == "__main__":
    main()
