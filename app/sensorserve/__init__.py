"""Sensor models on compiled, self-checked kernels.

The public Python interface is what this module exports, `sensorserve.client`, `sensorserve.model`
and `sensorserve.ops`. Importing this package alone loads neither torch nor the web stack.
"""

import importlib
import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastapi import FastAPI

    from sensorserve.client import AsyncClient, Client
    from sensorserve.local import LoadedModel
    from sensorserve.model.categories import Category

__version__ = "0.1.0"
__all__ = ["AsyncClient", "Category", "Client", "load", "mount", "save"]
_MODULES = {"AsyncClient": "client", "Client": "client", "Category": "model.categories"}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def load(
    name: str, models: str | os.PathLike[str] = "models", version: int | str | None = None
) -> "LoadedModel":
    """Compiles and checks a model in this process: the version named, or the live one."""
    from sensorserve.local import load_model

    return load_model(Path(models), name, version)


def mount(app: "FastAPI", path: str) -> "FastAPI":
    """Serves sensorserve under `path` in your own application, and returns the mounted one.

    It reads the SENSORSERVE_* variables, and starts and stops with `app`. The middleware and the
    dependencies of `app` apply to its routes.
    """
    from sensorserve.api.mounting import mount_in

    return mount_in(app, path)


def save(
    module: Any,
    example: Any,
    name: str,
    models: str | os.PathLike[str] = "models",
    inputs: Any = None,
    outputs: Any = None,
    *,
    period: str | float | timedelta | None = None,
    missing: Iterable[float] | Mapping[str, Iterable[float] | float] | None = None,
    scaler: Any = None,
    fill_missing: bool | None = None,
    stage: bool = False,
) -> Path:
    """Adds a module to the model folder as the next version of `name`, and returns the file's path.

    `module` is an `nn.Module`, or fitted trees of LightGBM, XGBoost or scikit-learn, whose example
    is an array or a frame.

    `example` holds some real rows as `forward` takes them: a tensor, or a tuple or dict of tensors.
    Each is [rows], [rows, inputs], or [rows, window, inputs] for a model over time.
    `inputs` and `outputs` have a list of names or `Category`s for each tensor of the example and
    of the result, in the same structure.

    `period` is the time between rows, such as "1m". `missing` lists the readings that mean "no
    reading", for all columns or by name, as {"Temp": [-999]}; by default, the live version's.
    `scaler` is a fitted scikit-learn scaler or a pair (mean, scale), which the service applies
    before the module.
    With `fill_missing=False` the module gets NaN for a missing number. Trees get it by default.
    With `stage`, the version is a candidate, and goes live only when it is promoted.
    """
    from sensorserve.convert.from_module import Interface, save_module
    from sensorserve.convert.trees.to_model import library_of, save_trees

    are_trees = library_of(module) is not None
    interface = Interface(
        inputs=inputs,
        outputs=outputs,
        period=period,
        missing=missing,
        scaler=scaler,
        fill_missing=not are_trees if fill_missing is None else bool(fill_missing),
    )
    if are_trees:
        requires_nan = fill_missing is not None and not fill_missing
        return save_trees(
            module, example, name, Path(models), interface, stage, requires_nan=requires_nan
        )
    return save_module(module, example, name, Path(models), interface, stage)
