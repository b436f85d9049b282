"""Loads models from the model folder, for the commands and `sensorserve.load`."""

import logging
from collections.abc import Mapping
from pathlib import Path

from sensorserve.errors import SensorserveError
from sensorserve.inference.backends.device import cpu_kernels
from sensorserve.inference.loading.plugins import Plugins
from sensorserve.inference.loading.prepare import compile_and_check
from sensorserve.inference.served_model import ServedModel
from sensorserve.model.card import ModelCard
from sensorserve.model.format.file import Model, ModelFileError, read_card, read_model
from sensorserve.registry.compatibility import held_back, live_version
from sensorserve.registry.folder import find_files, last_live, scan
from sensorserve.registry.release_record import read_release

log = logging.getLogger(__name__)


def open_model(folder: Path, name: str, version: int | None) -> ServedModel:
    """Loads the version named, or else the live one, on the CPU."""
    return open_stored(folder, name, version)[1]


def open_stored(folder: Path, name: str, version: int | None) -> tuple[Model, ServedModel]:
    """Returns the file's contents beside what `open_model` makes of them."""
    files = version_files(folder, name)
    if version is None:
        if opened := _open_live(folder, name):
            return opened
        cards = read_cards(files)
        if read_release(folder, name) or any(card.failed_checks for card in cards.values()):
            raise SensorserveError(describe_no_live(name, cards))
        version = max(files)  # No version is usable, so opening the newest raises the cause.
    if version not in files:
        raise SensorserveError(f"{name} has no version {version}. It has {list(files)}.")
    return _open(name, version, files[version])


def open_to_measure(folder: Path, name: str, version: int | None) -> ServedModel:
    """Loads what `open_model` would or, if none is live, the newest candidate."""
    if version is None:
        files = version_files(folder, name)
        if live := open_live(folder, name):
            return live
        version = max(files)
        log.info("%s has no live version, so its newest, version %d, is measured.", name, version)
    return open_model(folder, name, version)


def describe_no_live(name: str, cards: Mapping[int, ModelCard]) -> str:
    """Says that no version is live, why the newest is not if it failed, and what can be done."""
    text = f"{name} has no live version."
    if (newest := max(cards, default=None)) is None:
        return text
    if failures := cards[newest].failed_checks:
        text += f" Version {newest} failed its checks. {' '.join(failures)}"
    command = f"sensorserve promote {name} {newest}"
    return f"{text} Ask for version {newest} by its number, or run `{command}`."


def version_files(folder: Path, name: str) -> dict[int, Path]:
    """Returns the model's files by version, or refuses a name that the folder lacks."""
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
        try:
            cards[version] = read_card(path)
        except ModelFileError as error:
            log.warning("%s", error)
    return cards


def versions_held_back(folder: Path, name: str) -> dict[int, str]:
    """Says why each failed or incompatible version would not go live in a service started now."""
    cards = read_cards(files := version_files(folder, name))
    return held_back(cards, last_live(files, cards))


def open_live(folder: Path, name: str) -> ServedModel | None:
    """Loads the version that a service would serve if it started now, if there is one."""
    opened = _open_live(folder, name)
    return opened[1] if opened else None


def open_own_live(folder: Path, name: str) -> ServedModel | None:
    """Loads the live version that a new one must match. The shipped model is not in the folder."""
    return open_live(folder, name) if name in scan(folder)[0] else None


def own_live_card(folder: Path, name: str) -> ModelCard | None:
    """Returns the card of the folder's live version, without loading its network."""
    cards = read_cards(files := scan(folder)[0].get(name, {}))
    version = live_version(cards, read_release(folder, name), last_live(files, cards))
    return cards[version] if version else None


def _open_live(folder: Path, name: str) -> tuple[Model, ServedModel] | None:
    files = find_files(folder)[0].get(name, {})
    cards, release, opened = read_cards(files), read_release(folder, name), None
    while opened is None and (version := live_version(cards, release, last_live(files, cards))):
        try:
            opened = _open(name, version, files[version])
        except SensorserveError as error:
            log.warning("%s", error)
            del cards[version]
    if release and release.live and release.live not in cards:
        log.warning("%s version %d is promoted, but is missing or unusable", name, release.live)
    return opened


def _open(name: str, version: int, path: Path) -> tuple[Model, ServedModel]:
    plugins = Plugins(cpu_kernels())
    stored = read_model(path, plugins.provide)
    return stored, compile_and_check(name, version, stored, plugins)
