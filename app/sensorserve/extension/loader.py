"""Loads each library once per process: a prebuilt one, else a cached one, else a new one."""

import logging
import os
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from sensorserve.common import bundle
from sensorserve.extension.builder.cache import cached_or_built, find_library
from sensorserve.extension.builder.recipe import library_name, own_recipe
from sensorserve.extension.builder.toolchain import BuildError, DeviceType, gpu_architectures
from sensorserve.extension.variants import CpuVariants

log = logging.getLogger(__name__)

Source = Literal["prebuilt", "cached", "built", "none"]


@dataclass(frozen=True)
class Extension:
    """Says which library is loaded for one device type and where it came from, or why none is."""

    kind: DeviceType
    source: Source
    source_hash: str
    path: str | None = None
    compiler: str | None = None
    reason: str | None = None

    @property
    def backend(self) -> str:
        """The name of the code that ops run now: reference, cuda or cpu-<variant>."""
        if self.path is None:
            return "reference"
        return "cuda" if self.kind == "cuda" else f"cpu-{CpuVariants(self.path).current()}"


_lock = threading.Lock()
_loaded: dict[DeviceType, Extension] = {}


def load(kind: DeviceType) -> Extension:
    """Loads the kernels for a device type, once. Without them, ops run the PyTorch reference."""
    with _lock:
        if kind not in _loaded:
            _loaded[kind] = _find_and_load(kind)
        return _force_variant(_loaded[kind])


def adopt(extension: Extension) -> None:
    """Loads exactly the library that another process loaded, so that checks here apply to it."""
    with _lock:
        if extension.path is not None:
            torch.ops.load_library(extension.path)
        _loaded[extension.kind] = _force_variant(extension)


def _force_variant(extension: Extension) -> Extension:
    forced = os.environ.get("SENSORSERVE_CPU_VARIANT")
    if forced and extension.kind == "cpu" and extension.path is not None:
        CpuVariants(extension.path).select(forced)
    return extension


def _find_and_load(kind: DeviceType) -> Extension:
    recipe = own_recipe()
    sources, problems = recipe.source_hash, []
    prebuilt = Path(os.environ.get("SENSORSERVE_PREBUILT_DIR") or bundle.PREBUILT).absolute()
    if library := find_library(prebuilt, kind, recipe):
        try:
            return _open(Extension(kind, "prebuilt", sources, str(library.path), library.compiler))
        except BuildError as error:
            problems.append(str(error))
    elif (prebuilt / library_name(kind)).exists():
        problems.append(f"The prebuilt library in {prebuilt} is damaged or from other sources.")
    if problems:
        log.warning("%s", problems[0])
    try:
        library, source = cached_or_built(kind, gpus=gpu_architectures() if kind == "cuda" else ())
        return _open(Extension(kind, source, sources, str(library.path), library.compiler))
    except BuildError as error:
        reason = " ".join([*problems, str(error)])
    log.warning("No compiled %s kernels: %s", kind, reason)
    return Extension(kind, "none", sources, reason=reason)


def _open(extension: Extension) -> Extension:
    try:
        torch.ops.load_library(extension.path)
    except OSError as error:
        raise BuildError(
            f"{extension.path} does not load ({error.__cause__ or error}). "
            "It needs a C++ runtime as new as its compiler's and, for CUDA, a CUDA build of torch."
        ) from error
    log.info("Loaded the %s kernels (%s)", extension.kind, extension.source)
    return extension
