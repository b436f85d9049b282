"""The model folder as commands see it, without a running service."""

import contextlib
import logging
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sensorserve.errors import SensorserveError
from sensorserve.extension import Extension
from sensorserve.model.card import ModelCard
from sensorserve.model.file import Model, ModelFileError, read_card, read_model
from sensorserve.model.repository import scan
from sensorserve.model.result import InferenceResult
from sensorserve.model.verify import WrongAnswerError
from sensorserve.serving.catalog import ServedModel, interchangeable
from sensorserve.serving.devices import on_best_device
from sensorserve.serving.inference import run_one
from sensorserve.serving.loader import find_files
from sensorserve.serving.plugins import Plugins
from sensorserve.serving.prepare import check_model, compile_model
from sensorserve.serving.request import InferenceRequest

log = logging.getLogger(__name__)


def open_model(folder: Path, name: str, version: int | None) -> ServedModel:
    """Loads the newest version, or the one named. It runs on the CPU: files take longer to read."""
    return open_stored(folder, name, version)[1]


def open_stored(folder: Path, name: str, version: int | None) -> tuple[Model, ServedModel]:
    files, problems = find_files(folder)
    if name not in files:
        raise SensorserveError(
            f"{folder} has no model {name!r}. The models are {', '.join(files) or 'none'}. "
            f"{'; '.join(problems)}".strip()
        )
    version = max(files[name]) if version is None else version
    if version not in files[name]:
        raise SensorserveError(f"{name} has no version {version}. It has {list(files[name])}.")
    plugins = Plugins(cpu_kernels())
    stored = read_model(files[name][version], plugins.provide)
    return stored, checked(name, version, stored, plugins)


def cpu_kernels() -> Extension:
    return on_best_device("cpu", lambda kernels: kernels)[0]


def checked(name: str, version: int, stored: Model, plugins: Plugins | None = None) -> ServedModel:
    model = compile_model(name, version, stored, cpu_kernels())
    try:
        if plugins and (fault := plugins.fault_of(model)):
            raise WrongAnswerError(fault)
        return check_model(model, stored)
    except (OverflowError, WrongAnswerError) as error:
        raise SensorserveError(
            f"{name}{f' version {version}' if version else ''} is not usable: {error}"
        ) from error


def predict_with_intervals(model: ServedModel, readings: NDArray[np.float64]) -> InferenceResult:
    """Runs the inference step. The result has intervals if the model was calibrated."""
    return run_one(model, InferenceRequest(readings, intervals=True))


def warn_if_not_current(path: Path, card: ModelCard) -> None:
    """Warns if the service will not switch to a version that has just been written."""
    oldest = next(iter(scan(path.parents[1])[0][path.parent.name].values()))
    with contextlib.suppress(ModelFileError):
        if not interchangeable(read_card(oldest), card):
            log.warning(
                "Its inputs, outputs or units differ from those of %s, or its window is longer, so "
                "the service will offer it only by its version number. Remove the older versions "
                "to switch to it.",
                oldest,
            )
