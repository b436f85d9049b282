"""Translates each ONNX op into ATen calls. Importing this package fills `table.RULES`."""

from sensorserve.convert.onnx.rules import (  # noqa: F401
    elementwise,
    indexing,
    layers,
    patterns,
    predictors,
    preprocessing,
    recurrent,
    reductions,
    shapes,
    trees,
)
