"""Writes ONNX files, imports them, and gets ONNX Runtime's answers."""

import warnings

import numpy as np
import onnx
import onnxruntime
import torch

from sensorserve.convert.from_module import Interface
from sensorserve.convert.onnx.from_onnx import read_onnx
from sensorserve.inference.loading.prepare import compile_and_check
from sensorserve.model.format.file import encode_model, read_model

onnxruntime.disable_telemetry_events()


def export(module, example, path, *, dynamo=False, open_rows=True, **options):
    """Exports a module. Unless it is told otherwise, the file calls its one input x."""
    if open_rows:
        rows = {0: "rows"}
        options = {"dynamic_shapes": (rows,)} if dynamo else {"dynamic_axes": {"x": rows}} | options
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["x"], "dynamo": dynamo, "verbose": False} | options
        torch.onnx.export(
            module, example if isinstance(example, tuple) else (example,), path, **options
        )
    return path


def written(path, text, opsets='"": 20, "ai.onnx.ml": 3'):
    """Writes a graph that is given in ONNX's text form."""
    onnx.save(onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> g {text}"), path)
    return path


def imported(path, **options):
    """Returns the predictor of the model's file, as a load checks it."""
    stored = path.with_suffix(".safetensors")
    stored.write_bytes(encode_model(read_onnx(path, Interface(), **options)))
    return compile_and_check("m", 1, read_model(stored)).predictor


def predictions(predictor, readings):
    return predictor.predict_windows(np.asarray(readings, float)).predictions


def runtime_answers(path, **feeds):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feeds)
