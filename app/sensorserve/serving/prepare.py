"""Makes a stored model ready to serve: compiles it, and checks it on the hardware at hand."""

import time
from dataclasses import replace

import numpy as np

from sensorserve.compiler.compiled import Compiled
from sensorserve.compiler.graph import Graph
from sensorserve.diagnostics.report import ModelReport
from sensorserve.extension import Extension, device_code
from sensorserve.extension.host_code import RowReader
from sensorserve.feedback.surface import verify_corrector
from sensorserve.model.compile import trace_regressor
from sensorserve.model.file import Model
from sensorserve.model.gpu_predictor import GpuPredictor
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
_WINDOW_COST = 20  # Copying one value into a window.
_CORRECTION_COST = 10_000  # One output's, by its operating point.
_TIMED_ROWS, _TIMINGS = 16, 7


def graph_of(stored: Model) -> Graph:
    network = stored.network
    return network.graph if isinstance(network, GraphNetwork) else trace_regressor(network)


def compile_model(
    name: str, version: int, stored: Model, kernels: Extension, own_products: bool = False
) -> ServedModel:
    """Returns the model on one device. `check_model` has yet to pass it."""
    card, graph, on_gpu = stored.card, graph_of(stored), kernels.kind == "cuda"
    runner = CudaRunner(graph, device_code.DEVICE, own_products) if on_gpu else CpuRunner(graph)
    native = NativeScaling(card, kernels.path) if kernels.path else None
    call, ops = runner.compiled.program if card.window == 1 else None, runner.compiled.ops
    predictor = Predictor(card, runner, native)
    if call and native and kernels.path and on_gpu:
        predictor = GpuPredictor(card, call.program, native, kernels.path)
    elif call and native and call.kernel:
        predictor.in_one_call = native.kernels.around(call.kernel)
    return ServedModel(
        name,
        str(version),
        card,
        predictor,
        max_inline_rows=0 if on_gpu else _INLINE_COST // _row_cost(predictor, runner.compiled),
        row_reader=RowReader.open(kernels.path, predictor.inputs),
        report=ModelReport(str(version), list(dict.fromkeys(ops)), len(ops), None, None),
        device=kernels.kind,
        program=call.program if call else None,
    )


def check_model(model: ServedModel, stored: Model) -> ServedModel:
    """Returns the model with its error and its latency, or raises WrongAnswerError."""
    error = verify(stored.network, model.predictor.run)
    verify_scaling(model.predictor.scaling, Scaling(model.card))
    if model.predictor.in_one_call or isinstance(model.predictor, GpuPredictor):
        verify_in_one_call(model.predictor)
    verify_corrector(model.predictor)
    one, inline = _seconds(model, stored, 1), model.max_inline_rows
    if inline and (model.report.ops, model.report.calls) != (["row_program"], 1):
        # Its cost is not known.
        fitting = int(_INLINE_SECONDS / _seconds(model, stored, _TIMED_ROWS) * _TIMED_ROWS)
        inline = 0 if one > _INLINE_SECONDS else max(1, min(inline, fitting))
    report = replace(model.report, max_error=error, latency_us=round(one * 1e6, 1))
    return replace(model, max_inline_rows=inline, report=report)


def _row_cost(predictor: Predictor, compiled: Compiled) -> int:
    card, call = predictor.card, compiled.program
    return (
        (call.program.constants.numel() if call else 0)
        + (card.window - 1) * len(card.inputs) * _WINDOW_COST
        + _VALUE_COST * (len(card.inputs) + len(card.outputs))
        + _CORRECTION_COST * len(card.correction or ())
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
