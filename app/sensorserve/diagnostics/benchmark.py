"""Times an op beside its rivals, with `torch.utils.benchmark`, which waits for the GPU.

A GPU finishes a small op before Python has sent the next. So there the shapes outgrow the L2
cache, and what is timed is the replay of a CUDA graph.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch._functorch import config as functorch_config
from torch.utils.benchmark import Measurement, Timer

from sensorserve.diagnostics.compare import upstream, with_gradients
from sensorserve.diagnostics.report import Benchmark, Run, Timing
from sensorserve.diagnostics.rivals import Function, find_rivals
from sensorserve.extension.bindings import cuda_graph
from sensorserve.ops.opinfo.info import Maker, OpRecord, Sample

_ROUNDS = 5
_TURN_SECONDS = 0.004
_MOST_GROWTH = 128  # For an op that arithmetic limits. Eager's intermediates would fill the GPU.

Calls = Mapping[str, Callable[[], object]]


def benchmark(
    record: OpRecord, device: str, *, correct: bool, every_rival: bool = False
) -> Benchmark:
    """Times the op and its rivals, forward and backward. Unless `correct`, ours is skipped."""
    make = Maker(device, torch.float32)
    if device != "cuda":
        return _benchmark(record, record.benchmark(make), correct, compiling=False)
    functorch_config.donated_buffer = False  # Lets a compiled backward pass run twice.
    cuda = torch.get_device_module(device)
    with cuda.stream(cuda.Stream()):  # A graph cannot be recorded on the default one.
        sample = beyond_cache(record, make, cuda.get_device_properties().L2_cache_size)
        return _benchmark(record, sample, correct, compiling=every_rival)


def beyond_cache(record: OpRecord, make: Maker, cache_bytes: int) -> Sample:
    """Returns the op's typical call, with enough rows that it moves half as much again."""
    rows = record.benchmark_rows
    one, two = (_moved_bytes(record, record.batch(make, n)) for n in (rows, 2 * rows))
    growth = math.ceil(1.5 * cache_bytes / (two - one)) if two > one else 1
    return record.batch(make, rows * (min(growth, _MOST_GROWTH) if record.flops else growth))


def _moved_bytes(record: OpRecord, sample: Sample) -> int:
    return sum(tensor.nbytes for tensor in (*sample.tensors(), sample.call(record.reference)))


def _benchmark(record: OpRecord, sample: Sample, correct: bool, compiling: bool) -> Benchmark:
    rivals = find_rivals(record, sample, compiling=compiling)
    if not correct:
        rivals["custom"] = "it failed its checks"
    running = {name: rival for name, rival in rivals.items() if not isinstance(rival, str)}
    with_gradient = {} if record.differentiable == 0 else running
    passes: list[Calls] = [
        {name: partial(sample.call, each) for name, each in running.items()},
        {name: _backward_call(record, each, sample) for name, each in with_gradient.items()},
    ]
    replays = _recorded(passes) if sample.tensors()[0].is_cuda else None
    forward, backward = map(_time_interleaved, replays or passes)
    runs = {
        name: Run(skipped=rival)
        if isinstance(rival, str)
        else Run(forward[name], backward.get(name))
        for name, rival in rivals.items()
    }
    custom = forward["custom"].median_us if "custom" in forward else None
    eager = forward["torch"].median_us
    speedup = round(eager / custom, 2) if custom else None
    rates = [
        round(work / custom / 1e3, 2) if work and custom else None
        for work in (_moved_bytes(record, sample), record.flops(sample) if record.flops else None)
    ]
    shape = list(sample.tensors()[0].shape)
    gb, gflop = rates
    return Benchmark(shape, "float32", 1, custom, eager, speedup, runs, gb, gflop, bool(replays))


def _recorded(passes: list[Calls]) -> list[Calls] | None:
    """Returns None if a call cannot be recorded, as when it waits for the GPU."""
    stream = torch.cuda.current_stream()
    try:
        return [
            {name: cuda_graph.record(call, stream)[0] for name, call in calls.items()}
            for calls in passes
        ]
    except RuntimeError:
        return None


def _backward_call(record: OpRecord, function: Function, sample: Sample) -> Callable[[], object]:
    sample = with_gradients(record, sample)
    output, inputs = sample.call(function), record.inputs(sample)
    return partial(torch.autograd.grad, output, inputs, upstream(output), retain_graph=True)


def _time_interleaved(calls: Calls) -> dict[str, Timing]:
    """Times the calls in alternating rounds, so that a busy machine slows them alike."""
    timers = {name: Timer("call()", globals={"call": call}) for name, call in calls.items()}
    counts = {name: max(1, int(_TURN_SECONDS / t.timeit(1).median)) for name, t in timers.items()}
    turns: dict[str, list[Measurement]] = {name: [] for name in timers}
    for _ in range(_ROUNDS):
        for name, timer in timers.items():
            turns[name].append(timer.timeit(counts[name]))
    merged = {name: Measurement.merge(each)[0] for name, each in turns.items()}
    return {n: Timing(round(m.median * 1e6, 2), round(m.iqr * 1e6, 2)) for n, m in merged.items()}
