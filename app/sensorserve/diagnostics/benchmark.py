"""Times an op beside eager PyTorch, with `torch.utils.benchmark`, which waits for the GPU."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.utils.benchmark import Measurement, Timer

from sensorserve.diagnostics.compare import upstream, with_gradients
from sensorserve.diagnostics.report import Benchmark, Run, Timing
from sensorserve.ops.record import Maker, OpRecord, Sample

_ROUNDS = 7
_TURN_SECONDS = 0.004


def benchmark(record: OpRecord, device: str, *, correct: bool) -> Benchmark:
    """An op that failed its checks is not timed."""
    sample = record.benchmark(Maker(device, torch.float32))
    rivals = {"custom": record.function, "torch": record.reference}
    runs = {}
    if not correct:
        del rivals["custom"]
        runs["custom"] = Run(skipped="it failed its checks")
    forward = _in_turns({n: partial(f, *sample.args, **sample.kwargs) for n, f in rivals.items()})
    backward = _in_turns({name: _backward(function, sample) for name, function in rivals.items()})
    runs |= {name: Run(forward[name], backward[name]) for name in rivals}
    custom = forward["custom"].median_us if correct else None
    eager = forward["torch"].median_us
    speedup = round(eager / custom, 2) if custom else None
    return Benchmark(list(sample.tensors()[0].shape), "float32", 1, custom, eager, speedup, runs)


def _backward(function: Callable[..., Tensor], sample: Sample) -> Callable[[], object]:
    sample = with_gradients(sample)
    output = sample.call(function)
    inputs = sample.tensors()
    return partial(torch.autograd.grad, output, inputs, upstream(output), retain_graph=True)


def _in_turns(calls: Mapping[str, Callable[[], object]]) -> dict[str, Timing]:
    """The rivals take turns, so that a busy machine slows them alike."""
    timers = {name: Timer("call()", globals={"call": call}) for name, call in calls.items()}
    counts = {name: max(1, int(_TURN_SECONDS / t.timeit(1).median)) for name, t in timers.items()}
    turns: dict[str, list[Measurement]] = {name: [] for name in timers}
    for _ in range(_ROUNDS):
        for name, timer in timers.items():
            turns[name].append(timer.timeit(counts[name]))
    merged = {name: Measurement.merge(each)[0] for name, each in turns.items()}
    return {n: Timing(round(m.median * 1e6, 2), round(m.iqr * 1e6, 2)) for n, m in merged.items()}
