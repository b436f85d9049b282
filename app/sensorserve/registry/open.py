"""The model folder as commands see it, without a running service."""

import contextlib
import logging
from pathlib import Path

from sensorserve.errors import SensorserveError
from sensorserve.inference.backends.device import cpu_kernels
from sensorserve.inference.prepare import Plugins, checked
from sensorserve.inference.served_model import ServedModel
from sensorserve.model.card import ModelCard
from sensorserve.model.format.file import Model, ModelFileError, read_card, read_model
from sensorserve.registry.compatibility import in_service
from sensorserve.registry.folder import find_files
from sensorserve.registry.release_record import read_release

log = logging.getLogger(__name__)


def open_model(folder: Path, name: str, version: int | None) -> ServedModel:
    """Loads the version named, else the promoted one, else the newest.

    It runs on the CPU: files take longer to read than to score.
    """
    return open_stored(folder, name, version)[1]


def open_stored(folder: Path, name: str, version: int | None) -> tuple[Model, ServedModel]:
    files = version_files(folder, name)
    if version is None:
        promoted = read_release(folder, name) is not None
        version = int(require_in_service(folder, name).version) if promoted else max(files)
    if version not in files:
        raise SensorserveError(f"{name} has no version {version}. It has {list(files)}.")
    return _open(name, version, files[version])


def version_files(folder: Path, name: str) -> dict[int, Path]:
    files, problems = find_files(folder)
    if name not in files:
        raise SensorserveError(
            f"{folder} has no model {name!r}. The models are {', '.join(files) or 'none'}. "
            f"{'; '.join(problems)}".strip()
        )
    return files[name]


def read_cards(files: dict[int, Path]) -> dict[int, ModelCard]:
    """Returns the cards of the files that can be read."""
    cards = {}
    for version, path in files.items():
        with contextlib.suppress(ModelFileError):
            cards[version] = read_card(path)
    return cards


def open_in_service(folder: Path, name: str) -> ServedModel | None:
    """Loads the version that a service would choose if it started now."""
    files = find_files(folder)[0].get(name, {})
    cards, release = read_cards(files), read_release(folder, name)
    model = None
    while model is None and (version := in_service(cards, release)):
        try:
            model = _open(name, version, files[version])[1]
        except SensorserveError as error:
            log.warning("%s", error)
            del cards[version]
    if release and release.live and release.live not in cards:
        log.warning("%s version %d is promoted, but is missing or unusable", name, release.live)
    return model


def require_in_service(folder: Path, name: str) -> ServedModel:
    files = version_files(folder, name)
    if (model := open_in_service(folder, name)) is None:
        raise SensorserveError(
            f"{name} has no version in service. Promote or name one of {list(files)}."
        )
    return model


def _open(name: str, version: int, path: Path) -> tuple[Model, ServedModel]:
    plugins = Plugins(cpu_kernels())
    stored = read_model(path, plugins.provide)
    return stored, checked(name, version, stored, plugins)
