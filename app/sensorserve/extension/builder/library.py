"""Finds and copies built libraries, each with a manifest of its checksum and source hash."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from sensorserve.common.files import write_atomically
from sensorserve.extension.builder.recipe import OWN_NAME, library_name
from sensorserve.extension.builder.toolchain import Kind


@dataclass(frozen=True)
class Library:
    path: Path
    source_hash: str
    compiler: str


def find_library(
    folder: Path, kind: Kind, source_hash: str, name: str = OWN_NAME
) -> Library | None:
    """Returns the library in `folder` if it is intact and built from these sources, else None.

    Loading a truncated library kills the process, so the checksum comes first.
    """
    path = folder / library_name(kind, name)
    try:
        manifest = json.loads(path.with_suffix(".json").read_bytes())
        whole = manifest["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
        if whole and manifest["source_hash"] == source_hash:
            return Library(path, source_hash, manifest["compiler"])
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


def publish(library: Library, folder: Path) -> Library:
    """Copies a library into `folder`. A process that has the old file loaded is not disturbed."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / library.path.name
    content = library.path.read_bytes()
    manifest = {
        "sha256": hashlib.sha256(content).hexdigest(),
        "source_hash": library.source_hash,
        "compiler": library.compiler,
    }
    write_atomically(path, content)
    write_atomically(path.with_suffix(".json"), json.dumps(manifest, indent=2).encode())
    return Library(path, library.source_hash, library.compiler)
