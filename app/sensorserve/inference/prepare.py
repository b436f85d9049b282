"""Makes a stored model ready to serve: compiles it, and checks it on the hardware at hand."""

import time
from dataclasses import replace
from itertools import pairwise

import numpy as np

from sensorserve.diagnostics.report import ModelReport
from sensorserve.errors import SensorserveError
from sensorserve.extension import Extension
from sensorserve.extension.bindings import device_code
from sensorserve.extension.bindings.host_code import RowReader
from sensorserve.inference.backends.device import cpu_kernels
from sensorserve.inference.backends.runners import CpuRunner, CudaRunner
from sensorserve.inference.correction import verify_corrector
from sensorserve.inference.fused import FusedCall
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
from sensorserve.model.card import ModelCard
from sensorserve.model.format.file import Model
from sensorserve.ops.plugin_reference import PluginError

_INLINE_SECONDS = 1e-3  # About this much work may run on the event loop.
# The seconds to read, check and write one value, and one byte of a flag's name. With these, an
# inline request's answer is also under 3 MB.
_VALUE_SECONDS, _NAME_SECONDS = 25e-9, 0.5e-9
_WINDOW_SECONDS = 1e-9  # Copying one value into a window.
_CORRECTION_SECONDS = 0.5e-6  # One output's, by its operating point.
_TIMED_ROWS, _TIMINGS = (1, 16, 256), 11


def compile_model(
    name: str, version: int, stored: Model, kernels: Extension, **lowering: bool
) -> ServedModel:
    """Compiles the model for one device. It must pass `check_model` before it serves.

    On a GPU, `lowering` may hold Compiled's `own_products` and `sequence_layers`.
    """
    card, graph, on_gpu = stored.card, stored.network.graph, kernels.kind == "cuda"
    runner = CudaRunner(graph, device_code.DEVICE, **lowering) if on_gpu else CpuRunner(graph)
    native = NativeScaling(card, kernels.path) if kernels.path else None
    call, ops = runner.compiled.plan, runner.compiled.ops
    is_float32 = card.input_dtype == card.output_dtype == "float32"
    is_flat = card.network_window == 1 and not card.is_typed
    predictor = Predictor(card, runner, native)
    if call and native and kernels.path and on_gpu and is_float32 and device_code.fits(call.plan):
        if is_flat:
            predictor = GpuPredictor(card, call.plan, native, kernels.path)
        else:  # The GPU's own scaling knows neither windows nor categories.
            predictor.run = device_code.DevicePlan(kernels.path, *call.plan).run
    elif call and native and not on_gpu and call.kernel and is_float32:
        predictor.fused_call = FusedCall(card, native, call.kernel)
    return ServedModel(
        name,
        str(version),
        card,
        predictor,
        max_inline_rows=0 if on_gpu else int(_INLINE_SECONDS / _seconds_around_network(card)),
        row_reader=RowReader.open(kernels.path, {c.name: c.labels or () for c in card.inputs}),
        report=ModelReport(str(version), list(dict.fromkeys(ops)), len(ops), None, None),
        device=kernels.kind,
        plan=call.plan if call and is_flat else None,
    )


def check_model(model: ServedModel, stored: Model) -> ServedModel:
    """Checks the model against its references, and times it. It raises WrongAnswerError."""
    error = verify(stored.network, model.predictor.run)
    verify_scaling(model.predictor.scaling, Scaling(model.card))
    if model.predictor.fused_call or isinstance(model.predictor, GpuPredictor):
        verify_fused_call(model.predictor)
    verify_corrector(model.predictor)
    row_times = _times(model, stored, 1)
    inline = _inline_rows(model, stored, min(row_times)) if model.max_inline_rows else 0
    latency = round(float(np.median(row_times)) * 1e6, 1)
    report = replace(model.report, max_error=error, latency_us=latency)
    return replace(model, max_inline_rows=inline, report=report)


def _inline_rows(model: ServedModel, stored: Model, one_row: float) -> int:
    """Returns how many rows, or independent windows, take about `_INLINE_SECONDS`.

    The network is timed on larger batches for as long as they may fit, since a call's own cost
    hides that of a few rows. The best time counts, so that a busy moment does not decide how the
    model is served from then on.
    """
    if one_row > _INLINE_SECONDS:
        return 0
    per_row = one_row
    for fewer, rows in pairwise(_TIMED_ROWS):
        if fewer == 1 or 4 * fewer * per_row < _INLINE_SECONDS:
            per_row = min(_times(model, stored, rows)) / rows
    return max(1, int(_INLINE_SECONDS / (per_row + _seconds_around_network(model.card))))


def _seconds_around_network(card: ModelCard) -> float:
    """Returns an estimate of what one row costs outside the network."""
    passes = card.window.bit_length() if card.average else 1
    return (
        (card.window - 1) * len(card.inputs) * passes * _WINDOW_SECONDS
        + _VALUE_SECONDS * (len(card.inputs) + len(card.outputs))
        + _CORRECTION_SECONDS * len(card.correction or ())
        + _NAME_SECONDS * len("".join(column.name for column in card.inputs).encode())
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
