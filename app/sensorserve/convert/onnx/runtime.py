"""Gets ONNX Runtime's answers for rows of readings."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, helper, numpy_helper
from torch import Tensor

from sensorserve.common.arrays import Float64Array
from sensorserve.convert.matrix_module import split
from sensorserve.convert.onnx.inputs import Inputs
from sensorserve.convert.signature import Part

_FATAL_ONLY = 4  # A row that it refuses raises an error too, so it need not be logged.
_OF_SPREAD, _OF_SIZE = 1e-3, 4e-6  # How far rounding may move an output in a batch.
_NEAR_TIES = 0.1  # A share of the rows.


class RowRefusedError(ValueError):
    """ONNX Runtime fails for some readings, as for an index out of range."""


class Runtime:
    """Runs a model that has no external data, as it is written, on one thread."""

    def __init__(self, model: ModelProto, inputs: Inputs, outputs: Mapping[str, Part]) -> None:
        self._inputs, self._outputs, self._columns = inputs, outputs, inputs.columns()
        _with_plain_outputs(model)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_ONLY
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        onnxruntime.disable_telemetry_events()
        try:
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:
            raise ValueError(f"ONNX Runtime does not load it: {_reason(error)}") from error

    def answer(self, row: Tensor) -> Float64Array:
        """Returns the outputs for one row alone, side by side."""
        parts = zip(self._outputs.values(), self._run(row[None]), strict=True)
        return np.concatenate([_numbers(y.reshape(1, -1), part)[0] for part, y in parts])

    def check_rows_are_independent(self, rows: Tensor, answers: Float64Array) -> None:
        """Raises ValueError if the file takes batches, and answers these rows otherwise in one."""
        pairs = zip(self._inputs.tensors, self._inputs.parts, strict=True)
        is_open = torch.tensor([t.takes_batches for t, part in pairs for _ in part.columns])
        if not is_open.any():
            return
        try:
            if not is_open.all():  # An input that is fixed at one row is shared by the batch.
                rows = torch.where(is_open, rows, rows[0])
                answers = np.stack([*map(self.answer, rows)])
                finite = np.flatnonzero(np.isfinite(answers).all(1)).tolist()
                rows, answers = rows[finite], answers[finite]
            together = self._run(rows)
        except RowRefusedError:  # The export left the batch open, but fixed it at 1 inside.
            return
        first = 0
        for (name, part), y in zip(self._outputs.items(), together, strict=True):
            alone, first = answers[:, first:][:, : len(part.columns)], first + len(part.columns)
            spread = max(np.ptp(alone, axis=0).max(), 1e-3)
            allowed = _OF_SPREAD * spread + _OF_SIZE * np.abs(alone).max(0)
            differing = (
                1 - (np.abs(_numbers(each, part) - alone) <= allowed).all(1).mean()
                for each in _by_rows(y, len(rows))
                if each.shape == alone.shape
            )
            if min(differing, default=1) > _NEAR_TIES:
                raise ValueError(
                    f"its rows depend on each other: its output {name[:80]!r} is not the same for "
                    "a row alone as in a batch. If an input is [time, 1, inputs], give its length "
                    "with --window. Otherwise the rows must be each input's first dimension"
                )

    def _run(self, rows: Tensor) -> list[NDArray[Any]]:
        inputs, feeds, first = self._inputs, {}, 0
        tensors = split(rows, rows.dtype, inputs.parts, lambda f, *a, **k: f(*a, **k), rows.dtype)
        for tensor, part, x in zip(inputs.tensors, inputs.parts, tensors, strict=True):
            own, first = self._columns[first:][: len(part.columns)], first + len(part.columns)
            x = x if tensor.takes_batches else x[:1]
            if tensor.dtype is None:
                codes = x.to(torch.int64).reshape(-1, len(own)).tolist()
                texts = [[c.shown(i) for c, i in zip(own, row, strict=True)] for row in codes]
                feed = np.array(texts, object)
            else:
                feed = x.to(tensor.dtype).numpy()
            feeds[tensor.name] = feed.reshape(-1, *tensor.sizes).transpose(tensor.order).copy()
        try:
            return self._session.run([*self._outputs], feeds)  # type: ignore[no-any-return]
        except Exception as error:
            raise RowRefusedError(_reason(error)) from error


def _with_plain_outputs(model: ModelProto) -> None:
    """Makes each output a tensor of whatever type its node gives. No value changes.

    For a model of doubles, skl2onnx declares outputs and adds a ZipMap that ONNX Runtime refuses.
    """
    for output in model.graph.output:
        output.ClearField("type")
    for node in model.graph.node:
        if node.op_type == "ZipMap":
            node.CopyFrom(helper.make_node("Identity", node.input, node.output))
    if not any(opset.domain in ("", "ai.onnx") for opset in model.opset_import):
        model.opset_import.add(domain="", version=13)


def spell_out_imputers(model: ModelProto, results: Container[str]) -> None:
    """Writes the Imputers with these results as plain ops. ONNX Runtime has none for doubles."""
    nodes = model.graph.node
    for place in reversed(range(len(nodes))):
        if nodes[place].op_type == "Imputer" and nodes[place].output[0] in results:
            for node in reversed(_plain_imputer(nodes.pop(place))):
                nodes.insert(place, node)


def _plain_imputer(node: NodeProto) -> list[NodeProto]:
    (x,), (y,) = node.input, node.output
    given = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    fill, replaced = given["imputed_value_floats"], given.get("replaced_value_float", 0.0)

    def constant(name: str, value: Any) -> NodeProto:
        tensor = numpy_helper.from_array(np.array(value, float))
        return helper.make_node("Constant", [], [f"{y}/{name}"], value=tensor)

    test, operands = ("IsNaN", [x]) if np.isnan(replaced) else ("Equal", [x, f"{y}/replaced"])
    return [
        constant("fill", fill),
        constant("replaced", replaced),
        helper.make_node(test, operands, [f"{y}/gaps"]),
        helper.make_node("Where", [f"{y}/gaps", f"{y}/fill", x], [y]),
    ]


def _by_rows(y: NDArray[Any], rows: int) -> Iterator[NDArray[Any]]:
    """Yields an output as a matrix, for each dimension that may hold its rows."""
    for axis, size in enumerate(y.shape):
        if size % rows == 0:
            yield np.moveaxis(y, axis, 0).reshape(rows, -1)


def _numbers(y: NDArray[Any], part: Part) -> Float64Array:
    """Converts [rows, columns], with each text's index in its place."""
    if y.shape[1] != len(part.columns):
        raise ValueError(f"ONNX Runtime gives {part.spec.name!r} another shape than its nodes do")
    if y.dtype != object:
        return y.astype(float)
    return np.array([[c.index_of(v) for c, v in zip(part.columns, row, strict=True)] for row in y])


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[:400]
