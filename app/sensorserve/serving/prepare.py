"""Makes a stored model ready to serve: compiles it, and checks it on the hardware at hand."""

import time
from dataclasses import replace

import numpy as np

from sensorserve.compiler.compiled import Compiled
from sensorserve.diagnostics.report import ModelReport
from sensorserve.extension import Extension
from sensorserve.extension.host_code import RowReader
from sensorserve.model.compile import trace_regressor
from sensorserve.model.file import Model
from sensorserve.model.predictor import Predictor
from sensorserve.model.runner import CpuRunner, CudaRunner
from sensorserve.model.scaling import NativeScaling, Scaling
from sensorserve.model.stored.network import GraphNetwork
from sensorserve.model.verify import sample_rows, verify, verify_in_one_call, verify_scaling
from sensorserve.serving.catalog import ServedModel

# Costs are counted in the network's multiplications. About a millisecond's worth may run inline.
_INLINE_COST, _INLINE_SECONDS = 20_000_000, 1e-3
# Reading, checking and writing one value, and one byte of a flag's name. With these, an inline
# request's answer is also under 3 MB.
_VALUE_COST, _NAME_COST = 500, 10
_TIMED_ROWS, _TIMINGS = 16, 7


def compile_model(name: str, version: int, stored: Model, kernels: Extension) -> ServedModel:
    """Returns the model, which `check_model` has yet to pass."""
    card, network, on_gpu = stored.card, stored.network, kernels.kind == "cuda"
    graph = network.graph if isinstance(network, GraphNetwork) else trace_regressor(network)
    runner = CudaRunner(graph) if on_gpu else CpuRunner(graph)
    native = NativeScaling(card, kernels.path) if kernels.path else None
    program, ops = runner.compiled.program, runner.compiled.ops
    kernel = program.kernel if program and card.window == 1 else None
    in_one_call = native.kernels.around(kernel) if native and kernel else None
    predictor = Predictor(card, runner, native, in_one_call)
    max_inline_rows = 0 if on_gpu else _INLINE_COST // _row_cost(predictor, runner.compiled)
    reader = RowReader.open(kernels.path, predictor.inputs)
    report = ModelReport(str(version), list(dict.fromkeys(ops)), len(ops), None, None)
    return ServedModel(name, str(version), card, predictor, max_inline_rows, reader, report)


def check_model(model: ServedModel, stored: Model) -> ServedModel:
    """Returns the model with its error and its latency, or raises WrongAnswerError."""
    error = verify(stored.network, model.predictor.run)
    verify_scaling(model.predictor.scaling, Scaling(model.card))
    if model.predictor.in_one_call:
        verify_in_one_call(model.predictor)
    one, several = (_seconds(model, stored, rows) for rows in (1, _TIMED_ROWS))
    inline = model.max_inline_rows
    if (model.report.ops, model.report.calls) != (["row_program"], 1):  # Its cost is not known.
        inline = min(inline, int(_INLINE_SECONDS / several * _TIMED_ROWS))
        inline = 0 if one > _INLINE_SECONDS else max(inline, min(1, model.max_inline_rows))
    report = replace(model.report, max_error=error, latency_us=round(one * 1e6, 1))
    return replace(model, max_inline_rows=inline, report=report)


def _row_cost(predictor: Predictor, compiled: Compiled) -> int:
    card = predictor.card
    return (
        (compiled.program.program.constants.numel() * card.window if compiled.program else 0)
        + _VALUE_COST * (len(card.inputs) + len(card.outputs))
        + _NAME_COST * len("".join(predictor.inputs).encode())
    )


def _seconds(model: ServedModel, stored: Model, rows: int) -> float:
    """Returns the median time of the network's call."""
    samples, times = sample_rows(stored.network).numpy(), []
    x = samples[np.arange(rows) % len(samples)]
    for _ in range(_TIMINGS):
        started = time.perf_counter()
        model.predictor.run(x)
        times.append(time.perf_counter() - started)
    return float(np.median(times))
