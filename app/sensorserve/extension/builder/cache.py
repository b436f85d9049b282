"""Keeps built libraries in a cache, with a folder for each set of sources and toolchain."""

import atexit
import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from sensorserve.common.files import write_atomically
from sensorserve.extension.builder.compile import build
from sensorserve.extension.builder.recipe import Recipe, library_name, own_recipe, toolchain_hash
from sensorserve.extension.builder.toolchain import (
    BuildError,
    DeviceType,
    Toolchain,
    find_toolchain,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Library:
    """Describes a built library. A JSON manifest beside it has these fields and its checksum."""

    path: Path
    source_hash: str
    compiler: str


_Obtained = tuple[Library, Literal["cached", "built"]]


def find_library(folder: Path, kind: DeviceType, recipe: Recipe) -> Library | None:
    """Returns the library in `folder` if it is intact and built from the recipe, else None.

    Loading a truncated library kills the process, so the checksum comes first.
    """
    path = folder / library_name(kind, recipe.name)
    try:
        manifest = json.loads(path.with_suffix(".json").read_bytes())
        intact = manifest["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
        if intact and manifest["source_hash"] == recipe.source_hash:
            return Library(path, recipe.source_hash, manifest["compiler"])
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


def _cache_dir() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    chosen = os.environ.get("SENSORSERVE_CACHE_DIR") or f"{home}/sensorserve"
    # Unlike Path.expanduser, this does not raise for a container's user who has no home.
    return Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111


def cached_or_built(
    kind: DeviceType,
    *,
    must_keep: bool = False,
    gpus: Iterable[str] = (),
    recipe: Recipe | None = None,
) -> _Obtained:
    """Returns the cached library, building it first if need be, and "cached" or "built".

    If the cache is not writable it builds in a temporary folder, or raises if `must_keep`. Given
    the architectures of the `gpus` at hand, a new build is for those alone, which takes a fraction
    of the time.
    """
    recipe = recipe or own_recipe()
    sources = recipe.source_hash
    try:
        toolchain = find_toolchain(kind)
    except BuildError:
        # Without a compiler, a library that any compiler made from these sources will do.
        for folder in sorted(_cache_dir().glob(f"{kind}-{sources}-*")):
            if library := find_library(folder, kind, recipe):
                return library, "cached"
        raise
    for_gpus = toolchain.only_for(gpus)
    for candidate in (toolchain, for_gpus):
        folder = _cache_dir() / f"{kind}-{sources}-{toolchain_hash(candidate)}"
        if library := find_library(folder, kind, recipe):
            return library, "cached"
    try:
        return _build_once(folder, kind, recipe, for_gpus)
    except OSError as error:
        problem = f"The kernel cache is not writable ({error}). Set SENSORSERVE_CACHE_DIR."
        if must_keep:
            raise BuildError(problem) from error
        log.warning("%s Until then every start builds again.", problem)
    try:
        scratch = tempfile.mkdtemp(prefix="sensorserve-")
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        return _build_once(Path(scratch), kind, recipe, for_gpus)
    except OSError as error:
        raise BuildError(problem) from error


def _build_once(folder: Path, kind: DeviceType, recipe: Recipe, toolchain: Toolchain) -> _Obtained:
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / "lock")  # The system releases it when its holder dies.
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another process to build the %s kernels", kind)
        lock.acquire()
    try:
        if library := find_library(folder, kind, recipe):
            return library, "cached"
        # A killed build's compilers may still be writing, so each build gets a folder of its own.
        for abandoned in folder.glob("build-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix="build-", dir=folder) as scratch:
            path = build(recipe, toolchain, Path(scratch))
            built = Library(path, recipe.source_hash, toolchain.describe())
            return publish(built, folder), "built"
    finally:
        lock.release()
