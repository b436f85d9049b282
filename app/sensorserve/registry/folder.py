"""The model folder: `<folder>/<name>/<version>.safetensors`."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from sensorserve.common import bundle
from sensorserve.common.files import staged_file, write_atomically
from sensorserve.errors import SensorserveError
from sensorserve.model.card import ModelCard
from sensorserve.model.format.file import Model, encode_model
from sensorserve.registry.release_record import RECORD, Release, ReleaseError, read_release

log = logging.getLogger(__name__)

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_FILE = re.compile(r"([1-9][0-9]{0,17})\.safetensors")
_USED = re.compile(r"\.?([1-9][0-9]{0,17})\.(?:safetensors|html|used)")

SHIPPED_MODEL = "turbine"

SHIPPED = {SHIPPED_MODEL: {1: bundle.MODELS / SHIPPED_MODEL / "1.safetensors"}}


def check_name(name: str) -> None:
    """Refuses a name that cannot be a model's."""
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
    return {name: dict(sorted(versions.items())) for name, versions in models.items()}, problems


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
    with _writing(folder / name), staged_file(folder / name, encode_model(model)) as staged:
        version = _highest_used(folder, name)
        while True:
            version += 1
            path = folder / name / f"{version}.safetensors"
            with suppress(FileExistsError):
                path.with_name(f".{version}.used").touch(exist_ok=False)
                path.hardlink_to(staged)  # Unlike a rename, this fails if the name is taken.
                return path


def _highest_used(folder: Path, name: str) -> int:
    matches = (_USED.fullmatch(path.name) for path in (folder / name).iterdir() if path.is_file())
    highest = max((int(match[1]) for match in matches if match), default=0)
    with suppress(ReleaseError):
        if release := read_release(folder, name):
            return max(highest, release.highest)
    return highest


def write_release(folder: Path, name: str, release: Release) -> None:
    """Replaces the model's release record atomically."""
    with _writing(folder / name):
        write_atomically(folder / name / RECORD, release.encode())


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    """Makes the folder, and turns an OSError inside the block into a message."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise SensorserveError(f"Cannot write to {folder}: {error.strerror}") from error


def find_files(folder: Path) -> tuple[dict[str, dict[int, Path]], list[str]]:
    """Returns the folder's model files or, if it has none, the shipped one; and any problems."""
    files, problems = scan(folder)
    if not files and not problems:
        log.info("%s holds no model, so the shipped %s model is used", folder, SHIPPED_MODEL)
        return SHIPPED, []
    return files, problems


def mark_live(path: Path) -> None:
    """Notes that this version went live past others that were held back."""
    with _writing(path.parent):
        _live_mark(path).touch()


def last_live(files: Mapping[int, Path], cards: Mapping[int, ModelCard]) -> ModelCard | None:
    """Returns the card of the newest usable version that has that mark, if any does.

    Without it, deleting the oldest version would make one that is held back the baseline.
    """
    marked = (v for v in sorted(cards, reverse=True) if os.path.exists(_live_mark(files[v])))  # noqa: PTH110
    return cards.get(next(marked, 0))


def _live_mark(path: Path) -> Path:
    return path.with_name(f".{path.stem}.live")
