"""Finds a plant's spool, and checks that it can be written and is this plant's."""

# ruff: noqa: PTH110, PTH111, PTH112
# pathlib raises for a folder that may not be searched, and for a user without a home.

import hashlib
import logging
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import httpx

from sensorserve.stream.plant import Plant
from sensorserve.stream.spool.file import ANOTHER_PATH, Spool, SpoolError, explain, is_new

log = logging.getLogger(__name__)

_LEAST_FREE_BYTES = 2**20


def spool_path(plant_file: Path, plant: Plant) -> Path:
    """Returns the spool's path. The default moves to the user's state folder if it is read-only."""
    path = Path(plant.spool)
    if path != plant_file.with_suffix(".spool").resolve() or os.path.exists(path):
        return path
    # Kubernetes moves a mounted file's target at each update, so links are not followed.
    digest = hashlib.sha256(os.fsencode(plant_file.absolute())).hexdigest()[:12]
    folder = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    other = Path(folder, "sensorserve", f"{path.stem}-{digest}.spool").absolute()
    return other if os.path.exists(other) or not os.access(path.parent, os.W_OK) else path


def open_spool(path: Path, plant: Plant, *, adopt: bool = False) -> Spool:
    """Opens or makes the spool. With `adopt`, it may hold another model's or service's data."""
    _require_writable(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(path, error.strerror) from None
    spool = Spool(str(path))
    try:
        with spool.transaction(synced=True) as db:
            if not adopt:
                _require_owner(db, path, plant)
            spool.remember("spool", {"owner": _owner(plant).encode()})
    except SpoolError:
        spool.close()
        raise
    log.info("The spool is %s", path)
    return spool


def check_spool(path: Path, plant: Plant, *, adopt: bool = False) -> None:
    """Raises SpoolError if a stream could not use the spool. It writes and locks nothing."""
    folder = _require_writable(path)
    if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        raise _unwritable(path, "its disk is full")
    # With a write-ahead log, a stream has it open or was killed, and the file alone is not current.
    if path.exists() and not Path(f"{path}-wal").exists():
        try:
            with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as db:
                if not is_new(db, str(path)) and not adopt:
                    _require_owner(db, path, plant)
        except sqlite3.DatabaseError as error:
            raise explain(error, str(path)) from None


def _require_writable(path: Path) -> Path:
    """Returns the nearest folder above the spool that exists."""
    folder = next(parent for parent in path.parents if os.path.exists(parent))
    if not folder.is_dir():
        raise _unwritable(path, f"{folder} is not a folder")
    if os.path.isdir(path):
        raise _unwritable(path, "it is a folder")
    for place in (folder, path):
        if os.path.exists(place) and not os.access(place, os.W_OK):
            raise _unwritable(path, f"{place} is read-only for this user")
    return folder


def _unwritable(path: Path, cause: str | None) -> SpoolError:
    return SpoolError(
        f"The spool {path} cannot be written: {cause}. Put that right, or {ANOTHER_PATH}."
    )


def _owner(plant: Plant) -> str:
    try:
        url = str(httpx.URL(plant.url).copy_with(userinfo=b"")).rstrip("/")
    except httpx.InvalidURL as error:
        raise SpoolError(f"The service's URL is not valid: {error}") from None
    return f"{plant.model} at {url}"


def _require_owner(db: sqlite3.Connection, path: Path, plant: Plant) -> None:
    """Refuses a spool in which something waits for another model or service."""
    row = db.execute(
        "SELECT state FROM states WHERE kind = 'spool' AND key = 'owner' "
        "AND (EXISTS (SELECT 1 FROM records) OR EXISTS (SELECT 1 FROM lab_values))"
    ).fetchone()
    if row and (owner := row[0].decode()) != _owner(plant):
        raise SpoolError(
            f"The spool {path} holds records or lab values for {owner}, not {_owner(plant)}. If "
            "only the address or the name has changed, run once with --adopt-spool. Otherwise "
            f"{ANOTHER_PATH}."
        )
