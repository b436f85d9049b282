"""The model folder as commands see it, without a running service."""

import contextlib
import logging
from pathlib import Path

from sensorserve.errors import SensorserveError
from sensorserve.model.card import ModelCard
from sensorserve.model.file import ModelFileError, read_model
from sensorserve.model.predictor import Predictor
from sensorserve.model.repository import scan
from sensorserve.model.runner import CpuRunner
from sensorserve.model.verify import verify
from sensorserve.serving.catalog import interchangeable
from sensorserve.serving.devices import on_best_device
from sensorserve.serving.loader import find_files

log = logging.getLogger(__name__)


def open_model(folder: Path, name: str, version: int | None) -> tuple[int, Predictor]:
    """The newest version unless one is named. It runs on the CPU: files take longer to read."""
    files, problems = find_files(folder)
    if name not in files:
        raise SensorserveError(
            f"{folder} has no model {name!r}. The models are {', '.join(files) or 'none'}. "
            f"{'; '.join(problems)}".strip()
        )
    version = max(files[name]) if version is None else version
    if version not in files[name]:
        raise SensorserveError(f"{name} has no version {version}. It has {list(files[name])}.")
    model = read_model(files[name][version])
    runner, _ = on_best_device("cpu", lambda _: CpuRunner(model.network))
    try:
        verify(model.network, runner)
    except OverflowError as error:
        raise SensorserveError(f"{name} version {version} is not usable: {error}") from error
    return version, Predictor(model.card, runner)


def warn_if_not_current(path: Path, card: ModelCard) -> None:
    """For a version that has just been written."""
    oldest = next(iter(scan(path.parents[1])[0][path.parent.name].values()))
    with contextlib.suppress(ModelFileError):
        if not interchangeable(read_model(oldest).card, card):
            log.warning(
                "Its inputs, outputs or units differ from those of %s, so the service will offer "
                "it only by its version number. Remove the older versions to switch to it.",
                oldest,
            )
