"""Prepares a module for ONNX Runtime and OpenVINO in float32, each in its fastest ordinary form."""

import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from benchmarks.timing import interleaved

# Importing OpenVINO sends an event if it can import this package. Otherwise it uses a stub.
sys.modules["openvino_telemetry"] = None
import openvino  # noqa: E402

onnxruntime.disable_telemetry_events()

OURS, ONNX, OPENVINO = "sensorserve", "ONNX Runtime", "OpenVINO"
VERSIONS = (
    f"torch {torch.__version__}, {ONNX} {onnxruntime.__version__}, "
    f"{OPENVINO} {openvino.__version__.partition('-')[0]}"
)

Call = Callable[[], Any]


class Runtimes:
    """Makes each runtime's call for a batch. Item 0 of a call's result is the answer."""

    def __init__(self, module: nn.Module, example: Tensor, threads: int) -> None:
        self._graphs, self._threads = list(_exported(module, example)), threads

    def onnx_runtime(self, x: NDArray[np.float32]) -> Call:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads
        sessions = [
            onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
            for graph in self._graphs
        ]
        return _fastest([partial(session.run, None, {"x": x}) for session in sessions])

    def openvino(self, x: NDArray[np.float32]) -> Call:
        """Also tries each graph compiled for this very shape, which OpenVINO often runs faster."""
        settings = {
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": self._threads,
            "PERFORMANCE_HINT": "LATENCY",
        }
        core, calls = openvino.Core(), []
        for graph in self._graphs:
            for rows in (-1, len(x)):
                model = core.read_model(graph)
                model.reshape([rows, *x.shape[1:]])
                request = core.compile_model(model, "CPU", settings).create_infer_request()
                calls.append(partial(request.infer, x, share_inputs=True, share_outputs=True))
        return _fastest(calls)


def check(name: str, answer: NDArray[Any], expected: NDArray[Any]) -> None:
    np.testing.assert_allclose(answer, expected, atol=1e-5, equal_nan=False, err_msg=name)


def quieten_exporters() -> None:
    """Hides what they say of their own internals, which would break up the tables."""
    warnings.simplefilter("ignore")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)


def _exported(module: nn.Module, example: Tensor) -> Iterator[bytes]:
    """The ONNX graph of each exporter, for any number of rows.

    Both keep GRU and LSTM as single ops, but the newer one takes minutes over a long window.
    """
    file = io.BytesIO()
    export = partial(torch.onnx.export, module, (example,), input_names=["x"], verbose=False)
    export(file, dynamic_axes={"x": {0: "rows"}}, dynamo=False)
    yield file.getvalue()
    if not any(isinstance(layer, nn.RNNBase) for layer in module.modules()):
        program = export(dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        yield program.model_proto.SerializeToString()


def _fastest(calls: list[Call]) -> Call:
    if len(calls) == 1:
        return calls[0]
    times = interleaved({str(i): call for i, call in enumerate(calls)}, rounds=3, seconds=0.01)
    return calls[int(min(times, key=times.__getitem__))]
