"""Makes a stored model ready to serve: compiles it, and checks it on the hardware at hand."""

from sensorserve.extension import Extension
from sensorserve.extension.host_code import RowReader
from sensorserve.model.file import Model
from sensorserve.model.predictor import Predictor
from sensorserve.model.runner import CpuRunner, CudaRunner
from sensorserve.model.scaling import NativeScaling, Scaling
from sensorserve.model.verify import verify, verify_in_one_call, verify_scaling
from sensorserve.serving.catalog import ServedModel

# Costs are counted in the network's multiplications. About a millisecond's worth may run inline.
_INLINE_COST = 20_000_000
# Reading, checking and writing one value, and one byte of a flag's name. With these, an inline
# request's answer is also under 3 MB.
_VALUE_COST, _NAME_COST = 500, 10


def compile_model(name: str, version: int, stored: Model, kernels: Extension) -> ServedModel:
    card, on_gpu = stored.card, kernels.kind == "cuda"
    runner = CudaRunner(stored.network) if on_gpu else CpuRunner(stored.network)
    native = NativeScaling(card, kernels.path) if kernels.path else None
    packed = runner.packed_mlp if isinstance(runner, CpuRunner) else None
    in_one_call = native.kernels.around(packed) if native and packed else None
    predictor = Predictor(card, runner, native, in_one_call)
    row_cost = (
        sum(parameter.numel() for parameter in stored.network.parameters())
        + _VALUE_COST * (len(card.inputs) + len(card.outputs))
        + _NAME_COST * len("".join(predictor.inputs).encode())
    )
    max_inline_rows = 0 if on_gpu else _INLINE_COST // row_cost
    reader = RowReader.open(kernels.path, predictor.inputs)
    return ServedModel(name, str(version), card, predictor, max_inline_rows, reader)


def check_model(model: ServedModel, stored: Model) -> float:
    """Returns the network's largest error against float64, or raises WrongAnswerError."""
    error = verify(stored.network, model.predictor.run)
    verify_scaling(model.predictor.scaling, Scaling(model.card))
    verify_in_one_call(model.predictor)
    return error
