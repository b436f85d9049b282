"""Sensor models on compiled, self-checked kernels.

The public Python interface is what this module exports, `sensorserve.client`, `sensorserve.model`
and `sensorserve.ops`. Importing this package alone loads neither torch nor the web stack.
"""

import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastapi import FastAPI
    from torch import Tensor, nn

    from sensorserve.client import AsyncClient, Client
    from sensorserve.local import LoadedModel

__version__ = "0.1.0"
__all__ = ["AsyncClient", "Client", "load", "mount", "save"]


def __getattr__(name: str) -> object:
    if name not in ("AsyncClient", "Client"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.client"), name)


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
    module: "nn.Module",
    example: "Tensor",
    name: str,
    models: str | os.PathLike[str] = "models",
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
) -> Path:
    """Adds a module to the model folder as the next version of `name`, and returns the file's path.

    `example` holds some real rows: [rows, inputs], or [rows, window, inputs] for a model over time.
    The module must return [rows, outputs]. `inputs` and `outputs` name the columns.
    """
    from sensorserve.convert.from_module import save_module

    return save_module(module, example, name, Path(models), inputs, outputs)
