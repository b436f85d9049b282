"""Times an op beside its rivals, with `torch.utils.benchmark`, which waits for the GPU."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch._functorch import config as functorch_config
from torch.utils.benchmark import Measurement, Timer

from sensorserve.diagnostics.compare import upstream, with_gradients
from sensorserve.diagnostics.report import Benchmark, Run, Timing
from sensorserve.diagnostics.rivals import Function, find_rivals
from sensorserve.ops.record import Maker, OpRecord, Sample

_ROUNDS = 5
_TURN_SECONDS = 0.004


def benchmark(record: OpRecord, device: str, *, correct: bool) -> Benchmark:
    """Times the op and its rivals, forward and backward. Unless `correct`, ours is skipped."""
    sample = record.benchmark(Maker(device, torch.float32))
    if device == "cuda":
        functorch_config.donated_buffer = False  # Lets a compiled backward pass run twice.
    rivals = find_rivals(record, sample, inductor=device == "cuda")
    if not correct:
        rivals["custom"] = "it failed its checks"
    running = {name: rival for name, rival in rivals.items() if not isinstance(rival, str)}
    forward = _time_interleaved(
        {name: partial(sample.call, each) for name, each in running.items()}
    )
    with_gradient = {} if record.differentiable == 0 else running
    backward = _time_interleaved(
        {name: _backward_call(record, each, sample) for name, each in with_gradient.items()}
    )
    runs = {
        name: Run(skipped=rival)
        if isinstance(rival, str)
        else Run(forward[name], backward.get(name))
        for name, rival in rivals.items()
    }
    custom = forward["custom"].median_us if "custom" in forward else None
    eager = forward["torch"].median_us
    speedup = round(eager / custom, 2) if custom else None
    moved = sum(tensor.nbytes for tensor in (*sample.tensors(), sample.call(record.reference)))
    rates = [
        round(work / custom / 1e3, 2) if work and custom else None
        for work in (moved, record.flops(sample) if record.flops else None)
    ]
    shape = list(sample.tensors()[0].shape)
    return Benchmark(shape, "float32", 1, custom, eager, speedup, runs, *rates)


def _backward_call(record: OpRecord, function: Function, sample: Sample) -> Callable[[], object]:
    sample = with_gradients(record, sample)
    output, inputs = sample.call(function), record.inputs(sample)
    return partial(torch.autograd.grad, output, inputs, upstream(output), retain_graph=True)


def _time_interleaved(calls: Mapping[str, Callable[[], object]]) -> dict[str, Timing]:
    """Times the calls in alternating rounds, so that a busy machine slows them alike."""
    timers = {name: Timer("call()", globals={"call": call}) for name, call in calls.items()}
    counts = {name: max(1, int(_TURN_SECONDS / t.timeit(1).median)) for name, t in timers.items()}
    turns: dict[str, list[Measurement]] = {name: [] for name in timers}
    for _ in range(_ROUNDS):
        for name, timer in timers.items():
            turns[name].append(timer.timeit(counts[name]))
    merged = {name: Measurement.merge(each)[0] for name, each in turns.items()}
    return {n: Timing(round(m.median * 1e6, 2), round(m.iqr * 1e6, 2)) for n, m in merged.items()}
