"""The model, and its compilation for serving."""

from sensorserve.model.compile import compile_for_inference
from sensorserve.model.regressor import SensorRegressor

__all__ = ["SensorRegressor", "compile_for_inference"]
