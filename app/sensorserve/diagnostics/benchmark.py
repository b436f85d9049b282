"""Times an op beside its rivals: eager PyTorch, Inductor and Triton. Each is checked first.

A GPU finishes a small op before Python has sent the next. So there the shapes outgrow the L2
cache, and what is timed is the replay of a CUDA graph.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.utils.benchmark import Measurement, Timer

from sensorserve.common import host
from sensorserve.diagnostics.compare import error, gradients, upstream, with_gradients
from sensorserve.diagnostics.report import Benchmark, Run, Timing
from sensorserve.diagnostics.verdict import reason_for
from sensorserve.extension.bindings import cuda_graph
from sensorserve.ops.backend import load_triton
from sensorserve.ops.opinfo.info import OpInfo, Sample, TensorMaker
from sensorserve.torch_internals import compile_afresh, keep_saved_tensors, limit_inductor_threads

_ROUNDS = 5
_TURN_SECONDS = 0.004
_MAX_GROWTH = 128  # For a compute-bound op, where eager's intermediates would fill the GPU.
# Rivals are compared with eager PyTorch in the same dtype, to catch a wrong formula, not rounding.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2**-6, torch.bfloat16: 2**-3}

Function = Callable[..., Tensor]
_Calls = Mapping[str, Callable[[], object]]


def benchmark(op: OpInfo, device: str, *, correct: bool, every_rival: bool = False) -> Benchmark:
    """Times the op and its rivals, forward and backward. Our kernel is timed only if `correct`."""
    make = TensorMaker(device, torch.float32)
    if device != "cuda":
        return _benchmark(op, op.benchmark(make), correct, compiling=False)
    keep_saved_tensors()
    cuda = torch.get_device_module(device)
    with cuda.stream(cuda.Stream()):  # A graph cannot be captured on the default one.
        sample = beyond_cache(op, make, cuda.get_device_properties().L2_cache_size)
        return _benchmark(op, sample, correct, compiling=every_rival)


def beyond_cache(op: OpInfo, make: TensorMaker, cache_bytes: int) -> Sample:
    """Returns the op's typical call, with enough rows to move 1.5 times the cache's size."""
    rows = op.benchmark_rows
    single, double = (_moved_bytes(op, op.batch(make, n)) for n in (rows, 2 * rows))
    growth = math.ceil(1.5 * cache_bytes / (double - single)) if double > single else 1
    return op.batch(make, rows * (min(growth, _MAX_GROWTH) if op.flops else growth))


def _moved_bytes(op: OpInfo, sample: Sample) -> int:
    return sum(tensor.nbytes for tensor in (*sample.tensors(), sample.call(op.reference)))


def _benchmark(op: OpInfo, sample: Sample, correct: bool, compiling: bool) -> Benchmark:
    rivals = find_rivals(op, sample, compiling=compiling)
    if not correct:
        rivals["custom"] = "it failed its checks"
    running = {name: rival for name, rival in rivals.items() if not isinstance(rival, str)}
    with_gradient = {} if op.differentiable == 0 else running
    passes: list[_Calls] = [
        {name: partial(sample.call, run) for name, run in running.items()},
        {name: _backward_call(op, run, sample) for name, run in with_gradient.items()},
    ]
    replays = _as_cuda_graphs(passes) if sample.tensors()[0].is_cuda else None
    forward, backward = map(_time_interleaved, replays or passes)
    runs = {}
    for name, rival in rivals.items():
        skipped = rival if isinstance(rival, str) else None
        runs[name] = Run(forward.get(name), backward.get(name), skipped)
    custom = forward["custom"].median_us if "custom" in forward else None
    eager = forward["torch"].median_us
    speedup = round(eager / custom, 2) if custom else None
    gb, gflop = (
        round(work / custom / 1e3, 2) if work and custom else None
        for work in (_moved_bytes(op, sample), op.flops(sample) if op.flops else None)
    )
    shape = list(sample.tensors()[0].shape)
    return Benchmark(shape, "float32", 1, custom, eager, speedup, runs, gb, gflop, bool(replays))


def _as_cuda_graphs(passes: list[_Calls]) -> list[_Calls] | None:
    """Returns each call's replay, or None if one cannot be captured, as when it synchronises."""
    stream = torch.cuda.current_stream()
    try:
        with _refusing_to_synchronise():  # A capture that fails can spoil PyTorch's later ones.
            for call in (call for calls in passes for call in calls.values()):
                call()
        return [
            {name: cuda_graph.capture(call, stream)[0] for name, call in calls.items()}
            for calls in passes
        ]
    except RuntimeError:
        return None


@contextmanager
def _refusing_to_synchronise() -> Iterator[None]:
    """Makes PyTorch raise if it would wait for the GPU, as it does to copy a list of indices."""
    with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _backward_call(op: OpInfo, function: Function, sample: Sample) -> Callable[[], object]:
    sample = with_gradients(op, sample)
    output, inputs = sample.call(function), op.inputs(sample)
    return partial(torch.autograd.grad, output, inputs, upstream(output), retain_graph=True)


def _time_interleaved(calls: _Calls) -> dict[str, Timing]:
    """Times the calls in alternating rounds, so that a busy machine slows them alike."""
    timers = {name: Timer("call()", globals={"call": call}) for name, call in calls.items()}
    counts = {name: max(1, int(_TURN_SECONDS / t.timeit(1).median)) for name, t in timers.items()}
    turns: dict[str, list[Measurement]] = {name: [] for name in timers}
    for _ in range(_ROUNDS):
        for name, timer in timers.items():
            turns[name].append(timer.timeit(counts[name]))
    merged = {name: Measurement.merge(parts)[0] for name, parts in turns.items()}
    return {n: Timing(round(m.median * 1e6, 2), round(m.iqr * 1e6, 2)) for n, m in merged.items()}


def find_rivals(op: OpInfo, sample: Sample, *, compiling: bool) -> dict[str, Function | str]:
    """Returns each implementation by name, or in its place the reason why it cannot be timed.

    Only with `compiling` does it include those that must first be compiled.
    """
    on_gpu, on_request = sample.tensors()[0].is_cuda, "it is timed on request: POST /health/ops"
    on_cpu = "on a CPU it takes too long to compile here; `make bench` times it"
    rivals: dict[str, Function | str] = {
        "custom": _checked(op, sample, lambda: op.function),
        "torch": op.reference,
        "triton": on_request if on_gpu else "it needs a GPU",
        "inductor": on_request if on_gpu else on_cpu,
    }
    if not op.triton:
        rivals["triton"] = "this op has no Triton kernel"
    elif compiling and on_gpu:
        rivals["triton"] = _checked(op, sample, lambda: getattr(load_triton(), op.name))
    if not op.inductor:
        rivals["inductor"] = "this op's reference does not suit it"
    elif compiling:
        rivals["inductor"] = _checked(op, sample, lambda: _compiled(op.reference))
    return rivals


def _compiled(function: Function) -> Function:
    limit_inductor_threads(host.available_cpus())  # By default it ignores a container's CPU quota.
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # It is off on purpose.
    return compile_afresh(function)


def _checked(op: OpInfo, sample: Sample, make: Callable[[], Function]) -> Function | str:
    try:
        function = make()
        results, expected = (
            (sample.call(run), *gradients(op, run, sample)) for run in (function, op.reference)
        )
        worst = max(error(a, b, overall=True) for a, b in zip(results, expected, strict=True))
    except Exception as failure:  # No compiler, no Triton, or a fault in either.
        return f"it does not run: {reason_for(failure, sample.tensors()[0].device.type)}"
    return function if worst <= _TOLERANCES[results[0].dtype] else f"it is wrong by {worst:.2g}"
