"""Finds the implementations that an op is timed against, and checks each before it is timed."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from sensorserve.common import host
from sensorserve.diagnostics.checks import reason_for
from sensorserve.diagnostics.compare import error, gradients
from sensorserve.ops.backend import load_triton
from sensorserve.ops.opinfo.info import OpRecord, Sample

Function = Callable[..., Tensor]

# Rivals are compared with eager PyTorch in the same dtype, to catch a wrong formula, not rounding.
_AGREEMENT = {torch.float32: 1e-4, torch.float16: 2**-6, torch.bfloat16: 2**-3}


def find_rivals(record: OpRecord, sample: Sample, *, compiling: bool) -> dict[str, Function | str]:
    """Returns each implementation by name, or in its place the reason why it cannot be timed.

    Only with `compiling` does it include those that must first be compiled.
    """
    on_gpu, later = sample.tensors()[0].is_cuda, "it is timed on request: POST /health/ops"
    on_cpu = "on a CPU it takes too long to compile here; `make bench` times it"
    rivals: dict[str, Function | str] = {
        "custom": _checked(record, sample, lambda: record.function),
        "torch": record.reference,
        "triton": later if on_gpu else "it needs a GPU",
        "inductor": later if on_gpu else on_cpu,
    }
    if not record.triton:
        rivals["triton"] = "this op has no Triton kernel"
    elif compiling and on_gpu:
        rivals["triton"] = _checked(record, sample, lambda: getattr(load_triton(), record.name))
    if compiling:
        rivals["inductor"] = _checked(record, sample, lambda: _compiled(record.reference))
    return rivals


def _call(function: Function, *args: Any, **kwargs: Any) -> Tensor:
    return function(*args, **kwargs)


def _compiled(function: Function) -> Function:
    from torch._inductor import config

    # Left alone, it counts the host's cores and not the container's quota.
    config.compile_threads = min(config.decide_compile_threads(), host.available_cpus())
    call = FunctionType(_call.__code__.replace(), dict(globals()))  # Its own compilation count.
    return partial(torch.compile(call, fullgraph=True, dynamic=False), function)


def _checked(record: OpRecord, sample: Sample, make: Callable[[], Function]) -> Function | str:
    try:
        function = make()
        found, expected = (
            (sample.call(each), *gradients(record, each, sample))
            for each in (function, record.reference)
        )
        worst = max(error(a, b, overall=True) for a, b in zip(found, expected, strict=True))
    except Exception as failure:  # No compiler, no Triton, or a fault in either.
        return f"it does not run: {reason_for(failure)}"
    return function if worst <= _AGREEMENT[found[0].dtype] else f"it is wrong by {worst:.2g}"
