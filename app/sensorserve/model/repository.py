"""The model repository: `<folder>/<name>/<version>.safetensors`."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sensorserve.errors import SensorserveError
from sensorserve.model.file import Model, encode_model
from sensorserve.model.release import RECORD, Release, ReleaseError, read_release

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_FILE = re.compile(r"([1-9][0-9]{0,17})\.safetensors")
_USED = re.compile(r"\.?([1-9][0-9]{0,17})\.(?:safetensors|html|used)")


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
    """Writes the model's next version atomically, and returns its path.

    The empty file `.N.used` claims the number, and outlives the version so that none gets it again.
    """
    check_name(name)
    with _written(folder / name, encode_model(model)) as partial:
        version = _highest_used(folder, name)
        while True:
            version += 1
            path = partial.with_name(f"{version}.safetensors")
            with suppress(FileExistsError):
                partial.with_name(f".{version}.used").touch(exist_ok=False)
                path.hardlink_to(partial)  # Unlike a rename, this fails if the name is taken.
                return path


def _highest_used(folder: Path, name: str) -> int:
    found = (_USED.fullmatch(path.name) for path in (folder / name).iterdir() if path.is_file())
    highest = max((int(each[1]) for each in found if each), default=0)
    with suppress(ReleaseError):
        if release := read_release(folder, name):
            return max(highest, release.highest)
    return highest


def write_release(folder: Path, name: str, release: Release) -> None:
    with _written(folder / name, release.encode()) as partial:
        if (path := partial.with_name(RECORD)).exists():  # The service may be another user's.
            partial.chmod(partial.stat().st_mode | path.stat().st_mode)
        partial.replace(path)


@contextmanager
def _written(folder: Path, content: bytes) -> Iterator[Path]:
    """Gives a hidden file that is safely on the disk, for the caller to give its real name."""
    partial = folder / f".{uuid.uuid4().hex}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            yield partial
        finally:
            partial.unlink(missing_ok=True)
        with suppress(OSError):  # Not every file system can do this for a folder.
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
    except OSError as error:
        raise SensorserveError(f"Cannot write to {folder}: {error.strerror}") from error
