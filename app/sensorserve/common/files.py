"""Writes a file so that it appears whole or not at all. Failures raise OSError."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """Writes the file. It keeps an older one's permissions, as its reader may be another user."""
    with staged_file(path.parent, content) as staged:
        with suppress(FileNotFoundError):
            staged.chmod(staged.stat().st_mode | path.stat().st_mode)
        staged.replace(path)


@contextmanager
def staged_file(folder: Path, content: bytes) -> Iterator[Path]:
    """Yields a hidden file that is synced to the disk, for the caller to rename or link."""
    staged = folder / f".{uuid.uuid4().hex}.partial"
    try:
        with staged.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield staged
    finally:
        staged.unlink(missing_ok=True)
    with suppress(OSError):  # Not every file system can sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
