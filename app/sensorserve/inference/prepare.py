"""Makes a stored model ready to serve: compiles it, and checks it on the hardware at hand."""

import time
from dataclasses import replace

import numpy as np

from sensorserve.compiler.runtime.compiled import Compiled
from sensorserve.diagnostics.report import ModelReport
from sensorserve.errors import SensorserveError
from sensorserve.extension import Extension
from sensorserve.extension.bindings import device_code
from sensorserve.extension.bindings.host_code import RowReader
from sensorserve.inference.backends.device import cpu_kernels
from sensorserve.inference.backends.runners import CpuRunner, CudaRunner
from sensorserve.inference.correction import verify_corrector
from sensorserve.inference.plugins import Plugins
from sensorserve.inference.predictor import GpuPredictor, Predictor
from sensorserve.inference.scaling import NativeScaling, Scaling
from sensorserve.inference.served_model import ServedModel
from sensorserve.inference.verify import (
    WrongAnswerError,
    verify,
    verify_fused_call,
    verify_scaling,
)
from sensorserve.model.format.file import Model
from sensorserve.ops.plugin_reference import PluginError

# Costs are counted in the network's multiplications. About a millisecond's worth may run inline.
_INLINE_COST, _INLINE_SECONDS = 20_000_000, 1e-3
# Reading, checking and writing one value, and one byte of a flag's name. With these, an inline
# request's answer is also under 3 MB.
_VALUE_COST, _NAME_COST = 500, 10
_WINDOW_COST = 20  # Copying one value into a window.
_CORRECTION_COST = 10_000  # One output's, by its operating point.
_TIMED_ROWS, _TIMINGS = 16, 11


def compile_model(
    name: str, version: int, stored: Model, kernels: Extension, own_products: bool = False
) -> ServedModel:
    """Compiles the model for one device. It must pass `check_model` before it serves."""
    card, graph, on_gpu = stored.card, stored.network.graph, kernels.kind == "cuda"
    runner = CudaRunner(graph, device_code.DEVICE, own_products) if on_gpu else CpuRunner(graph)
    native = NativeScaling(card, kernels.path) if kernels.path else None
    is_one_call = card.network_window == 1 and not card.is_typed  # Native code does the rest.
    call, ops = runner.compiled.program if is_one_call else None, runner.compiled.ops
    predictor = Predictor(card, runner, native)
    if call and native and kernels.path and on_gpu:
        predictor = GpuPredictor(card, call.program, native, kernels.path)
    elif call and native and call.kernel:
        predictor.fused_call = native.kernels.fused_with(call.kernel)
    return ServedModel(
        name,
        str(version),
        card,
        predictor,
        max_inline_rows=0 if on_gpu else _INLINE_COST // _row_cost(predictor, runner.compiled),
        row_reader=RowReader.open(kernels.path, {c.name: c.labels or () for c in card.inputs}),
        report=ModelReport(str(version), list(dict.fromkeys(ops)), len(ops), None, None),
        device=kernels.kind,
        program=call.program if call else None,
    )


def check_model(model: ServedModel, stored: Model) -> ServedModel:
    """Checks the model against its references, and times it. It raises WrongAnswerError."""
    error = verify(stored.network, model.predictor.run)
    verify_scaling(model.predictor.scaling, Scaling(model.card))
    if model.predictor.fused_call or isinstance(model.predictor, GpuPredictor):
        verify_fused_call(model.predictor)
    verify_corrector(model.predictor)
    row_times, inline = _times(model, stored, 1), model.max_inline_rows
    if inline and (model.report.ops, model.report.calls) != (["row_program"], 1):
        # Only one row program's cost can be counted, so any other network is timed. The best time
        # counts, so that a busy moment does not decide how the model is served from then on.
        fitting = int(_INLINE_SECONDS / min(_times(model, stored, _TIMED_ROWS)) * _TIMED_ROWS)
        inline = 0 if min(row_times) > _INLINE_SECONDS else max(1, min(inline, fitting))
    latency = round(float(np.median(row_times)) * 1e6, 1)
    report = replace(model.report, max_error=error, latency_us=latency)
    return replace(model, max_inline_rows=inline, report=report)


def _row_cost(predictor: Predictor, compiled: Compiled) -> int:
    card, call = predictor.card, compiled.program
    passes = card.window.bit_length() if card.average else 1
    return (
        (call.program.constants.numel() if call else 0)
        + (card.window - 1) * len(card.inputs) * passes * _WINDOW_COST
        + _VALUE_COST * (len(card.inputs) + len(card.outputs))
        + _CORRECTION_COST * len(card.correction or ())
        + _NAME_COST * len("".join(predictor.inputs).encode())
    )


def _times(model: ServedModel, stored: Model, rows: int) -> list[float]:
    """Returns the seconds that each of several calls of the network takes."""
    samples, times = stored.network.inputs.numpy(), []
    x = samples[np.arange(rows) % len(samples)]
    for _ in range(_TIMINGS):
        started = time.perf_counter()
        model.predictor.run(x)
        times.append(time.perf_counter() - started)
    return times


def compile_and_check(
    name: str, version: int, stored: Model, plugins: Plugins | None = None
) -> ServedModel:
    """Compiles and checks a model for the CPU. Version 0 is one that has no file yet."""
    model = compile_model(name, version, stored, cpu_kernels())
    try:
        if plugins and (fault := plugins.fault_of(model)):
            raise WrongAnswerError(fault)
        return check_model(model, stored)
    except (OverflowError, PluginError, WrongAnswerError) as error:
        raise SensorserveError(
            f"{name}{f' version {version}' if version else ''} is not usable: {error}"
        ) from error
