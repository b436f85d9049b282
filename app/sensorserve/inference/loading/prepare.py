"""Makes a stored model ready to serve: compiles it, and checks it on the hardware at hand."""

from dataclasses import replace

from sensorserve.diagnostics.report import ModelReport
from sensorserve.errors import SensorserveError
from sensorserve.extension import Extension
from sensorserve.extension.bindings import device_code
from sensorserve.extension.bindings.host_code import NO_SHARING, RowReader
from sensorserve.inference.backends.device import cpu_kernels
from sensorserve.inference.backends.runners import CpuRunner, CudaRunner
from sensorserve.inference.cost import INLINE_SECONDS, Cost, time_network
from sensorserve.inference.fused import FusedCall
from sensorserve.inference.loading.plugins import Plugins
from sensorserve.inference.loading.verify import (
    WrongAnswerError,
    verify,
    verify_corrector,
    verify_fused_call,
    verify_scaling,
)
from sensorserve.inference.predictor import GpuPredictor, Predictor
from sensorserve.inference.scaling import NativeScaling, Scaling
from sensorserve.inference.served_model import ServedModel
from sensorserve.model.card import ModelCard
from sensorserve.model.format.file import Model
from sensorserve.ops.plugin_reference import PluginError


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
    elif call and native and call.kernel and not on_gpu and (is_float32 or _is_flat_float64(card)):
        predictor.fused_call = FusedCall(card, native, call.kernel)
    cost = Cost.of(card, on_cpu=not on_gpu)
    return ServedModel(
        name,
        str(version),
        card,
        predictor,
        cost,
        max_inline_rows=0 if on_gpu else int(INLINE_SECONDS / cost.row),
        row_reader=RowReader.open(kernels.path, {c.name: c.labels or () for c in card.inputs}),
        report=ModelReport(str(version), runner.compiled.diagnosed_ops, len(ops), None, None),
        device=kernels.kind,
        plan=call.plan if call and is_flat else None,
    )


def _is_flat_float64(card: ModelCard) -> bool:
    """Returns whether the network takes one row of readings that are not rounded."""
    return card.float64_inputs and card.network_window == 1 and card.output_dtype == "float32"


def check_model(model: ServedModel, stored: Model) -> ServedModel:
    """Checks the model against its references, and times it. It raises WrongAnswerError."""
    error = verify(stored.network, model.predictor.run)
    verify_scaling(model.predictor.scaling, Scaling(model.card))
    if model.predictor.fused_call or isinstance(model.predictor, GpuPredictor):
        verify_fused_call(model.predictor)
    verify_corrector(model.predictor)
    timing = time_network(model.predictor.run, stored.network.inputs.numpy())
    sharing = fused.sharing if (fused := model.predictor.fused_call) else NO_SHARING
    cost = Cost.of(model.card, timing.row, timing.least_rows, sharing, model.cost.on_cpu)
    inline = timing.inline_rows(cost) if model.max_inline_rows else 0
    report = replace(model.report, max_error=error, latency_us=round(timing.call * 1e6, 1))
    return replace(model, cost=cost, max_inline_rows=inline, report=report)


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
