"""The kernel cache: one folder for each combination of sources and toolchain."""

import atexit
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from sensorserve.extension.builder.compile import build
from sensorserve.extension.builder.library import Library, find_library, publish
from sensorserve.extension.builder.recipe import Recipe, own_recipe, toolchain_hash
from sensorserve.extension.builder.toolchain import BuildError, Kind, Toolchain, find_toolchain

log = logging.getLogger(__name__)

Found = tuple[Library, Literal["cached", "built"]]


def cache_dir() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    chosen = os.environ.get("SENSORSERVE_CACHE_DIR") or f"{home}/sensorserve"
    # Unlike Path.expanduser, this does not raise for a container's user who has no home.
    return Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111


def cached_or_built(
    kind: Kind, *, must_keep: bool = False, gpus: Iterable[str] = (), recipe: Recipe | None = None
) -> Found:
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
        for folder in sorted(cache_dir().glob(f"{kind}-{sources}-*")):
            if library := find_library(folder, kind, recipe.source_hash, recipe.name):
                return library, "cached"
        raise
    narrow = toolchain.only_for(gpus)
    for each in (toolchain, narrow):
        folder = cache_dir() / f"{kind}-{sources}-{toolchain_hash(each)}"
        if library := find_library(folder, kind, recipe.source_hash, recipe.name):
            return library, "cached"
    try:
        return _build_once(folder, kind, recipe, narrow)
    except OSError as error:
        problem = f"The kernel cache is not writable ({error}). Set SENSORSERVE_CACHE_DIR."
        if must_keep:
            raise BuildError(problem) from error
        log.warning("%s Until then every start builds again.", problem)
    try:
        scratch = tempfile.mkdtemp(prefix="sensorserve-")
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        return _build_once(Path(scratch), kind, recipe, narrow)
    except OSError as error:
        raise BuildError(problem) from error


def _build_once(folder: Path, kind: Kind, recipe: Recipe, toolchain: Toolchain) -> Found:
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / "lock")  # The system releases it when its holder dies.
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another process to build the %s kernels", kind)
        lock.acquire()
    try:
        if library := find_library(folder, kind, recipe.source_hash, recipe.name):
            return library, "cached"
        # A killed build's compilers may still be writing, so each build gets a folder of its own.
        for abandoned in folder.glob("build-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix="build-", dir=folder) as scratch:
            built = Library(
                build(recipe, toolchain, Path(scratch)), recipe.source_hash, toolchain.describe()
            )
            return publish(built, folder), "built"
    finally:
        lock.release()
