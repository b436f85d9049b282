"""Writes a file so that it appears whole or not at all."""

import os
import uuid
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, content: bytes, *, overwrite: bool = True) -> None:
    """Writes and syncs a hidden file, then gives it its name. It raises OSError.

    The file keeps the permissions of one that it replaces, since the reader may be another user.
    Without `overwrite`, a name that is taken raises FileExistsError.
    """
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if overwrite:
            with suppress(FileNotFoundError):
                partial.chmod(partial.stat().st_mode | path.stat().st_mode)
            partial.replace(path)
        else:
            path.hardlink_to(partial)
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # Not every file system can sync a folder.
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
