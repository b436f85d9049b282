"""Times every op beside eager PyTorch and the compiled reference, and on a GPU beside Triton."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.timing import hardware, interleaved
from sensorserve import extension
from sensorserve.diagnostics.compare import upstream, with_gradients
from sensorserve.diagnostics.rivals import Function, find_rivals
from sensorserve.ops.opinfo.info import Maker, OpRecord, Sample
from sensorserve.ops.opinfo.products import product
from sensorserve.ops.opinfo.table import OPS

LABELS = {"torch": "Eager", "inductor": "Compiled", "triton": "Triton"}


def cases(names: list[str], make: Maker) -> Iterator[tuple[OpRecord, Sample]]:
    for record in map(OPS.__getitem__, names):
        if record.name == "bmm":
            yield record, product(make, 1000, 100, 50, 100)
            yield record, product(make, 4096, 8, 8, 8)
        else:
            yield record, record.benchmark(make)


def both_ways(record: OpRecord, function: Function, sample: Sample) -> Callable[[], object]:
    sample = with_gradients(record, sample)
    inputs, grad = record.inputs(sample), upstream(sample.call(function))
    return lambda: torch.autograd.grad(function(*sample.args, **sample.kwargs), inputs, grad)


def copying(record: OpRecord, sample: Sample) -> Callable[[], object]:
    """A copy that reads and writes as many bytes, in all, as the op must."""
    moved = sum(tensor.numel() for tensor in (*sample.tensors(), sample.call(record.function)))
    source = sample.tensors()[0].new_ones(moved // 2)
    return partial(torch.empty_like(source).copy_, source)


def row(record: OpRecord, sample: Sample, options: argparse.Namespace) -> str:
    torch.compiler.reset()
    rivals = find_rivals(record, sample, compiling=options.compiled)
    running = {name: each for name, each in rivals.items() if not isinstance(each, str)}
    assert "custom" in running, f"{record.name}: {rivals['custom']}"
    forward = {name: partial(each, *sample.args, **sample.kwargs) for name, each in running.items()}
    both = {name: both_ways(record, each, sample) for name, each in running.items()}
    cells = [record.name, "×".join(map(str, sample.tensors()[0].shape))]  # noqa: RUF001
    for calls in (forward | {"copy": copying(record, sample)}, both):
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
        for case in cases(options.ops, Maker(options.device, getattr(torch, options.dtype))):
            print(row(*case, options), flush=True)


if __name__ == "__main__":
    main()
