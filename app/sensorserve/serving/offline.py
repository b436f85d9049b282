"""One model for a command to use, compiled and checked as the service would."""

from pathlib import Path

from sensorserve.errors import SensorserveError
from sensorserve.model.file import read_model
from sensorserve.model.predictor import Predictor
from sensorserve.model.runner import CpuRunner
from sensorserve.model.verify import verify
from sensorserve.serving.catalog import find_files
from sensorserve.serving.devices import on_best_device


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
