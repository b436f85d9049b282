"""The model repository: `<folder>/<name>/<version>.safetensors`."""

import os
import re
import uuid
from pathlib import Path

from sensorserve.errors import SensorserveError
from sensorserve.model.file import Model, encode_model

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_FILE = re.compile(r"([1-9][0-9]{0,17})\.safetensors")


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise SensorserveError(
            f"{name!r} cannot name a model. Use up to 64 letters, digits, dots, dashes and "
            "underscores, starting with a letter or digit."
        )


def check_writable(folder: Path, name: str) -> None:
    """Refuses a bad model name or an unwritable folder, so that training can fail early."""
    check_name(name)
    nearest = next(p for p in (folder / name, *(folder / name).parents) if os.path.exists(p))  # noqa: PTH110
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise SensorserveError(
            f"Cannot write to {folder / name}: {nearest} is not a writable folder."
        )


def scan(folder: Path) -> tuple[dict[str, dict[int, Path]], list[str]]:
    """Returns each model's files by version, oldest first, and a message for each problem found."""
    models: dict[str, dict[int, Path]] = {}
    problems: list[str] = []
    files = []
    for entry in _entries(folder, problems):
        files += _entries(entry, problems) if os.path.isdir(entry) else [entry]  # noqa: PTH112
    for path in (path for path in files if path.suffix == ".safetensors"):
        version = _FILE.fullmatch(path.name)
        if version and path.parent != folder and _NAME.fullmatch(path.parent.name):
            models.setdefault(path.parent.name, {})[int(version[1])] = path
        else:
            problems.append(f"{path} is not named <model>/<version number>.safetensors")
    return {name: dict(sorted(found.items())) for name, found in models.items()}, problems


def _entries(folder: Path, problems: list[str]) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except FileNotFoundError:
        return []
    except OSError as error:
        problems.append(f"{folder} cannot be read: {error.strerror}")
        return []


def add_version(folder: Path, name: str, model: Model) -> Path:
    """Writes the model's next version atomically, never replacing another, and returns its path."""
    check_name(name)
    partial = folder / name / f".{uuid.uuid4().hex}.partial"
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                file.write(encode_model(model))
                file.flush()
                os.fsync(file.fileno())
            version = max(scan(folder)[0].get(name, [0]))
            while True:
                version += 1
                path = partial.with_name(f"{version}.safetensors")
                try:
                    path.hardlink_to(partial)  # Unlike a rename, this fails if the name is taken.
                except FileExistsError:
                    continue
                return path
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise SensorserveError(f"Cannot write to {partial.parent}: {error.strerror}") from error
