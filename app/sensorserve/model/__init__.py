"""The model, and its compilation for serving."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sensorserve.model.compile import compile_for_inference
    from sensorserve.model.regressor import SensorRegressor

__all__ = ["SensorRegressor", "compile_for_inference"]
_MODULES = {"SensorRegressor": "regressor", "compile_for_inference": "compile"}


def __getattr__(name: str) -> object:
    """Imports torch on first use, so that reading a table or a card does not wait for it."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
