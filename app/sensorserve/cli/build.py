"""Defines `sensorserve build`."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from sensorserve.cli.options import CacheDir, set_variables
from sensorserve.errors import SensorserveError

log = logging.getLogger(__name__)


def build(
    cuda: Annotated[
        bool, Option("--cuda", help="Also build the CUDA kernels. It needs nvcc, but no GPU.")
    ] = False,
    out: Annotated[
        Path | None, Option(help="Also copy the libraries here, for SENSORSERVE_PREBUILT_DIR.")
    ] = None,
    cache_dir: CacheDir = None,
) -> None:
    """Build the kernels, plug-ins included, and print the built-in libraries' paths."""
    set_variables(cache_dir=cache_dir)
    from sensorserve.extension import DeviceType
    from sensorserve.extension.builder import plugin_library
    from sensorserve.extension.builder.cache import cached_or_built, publish
    from sensorserve.ops.plugins import import_plugins

    kinds: list[DeviceType] = ["cpu", "cuda"] if cuda else ["cpu"]
    for kind in kinds:
        library, _ = cached_or_built(kind, must_keep=out is None)
        if out is not None:
            try:
                library = publish(library, out)
            except OSError as error:
                raise SensorserveError(f"Cannot write to {out}: {error.strerror}") from error
        print(library.path)
    failures = import_plugins()
    for name, recipe in plugin_library.LOADED.items():
        for kind in kinds if name in plugin_library.WITH_CUDA else kinds[:1]:
            built, _ = cached_or_built(kind, must_keep=True, recipe=recipe)
            log.info("The plug-in library %s is in the cache", built.path.name)
    if failures:
        raise SensorserveError(" ".join(failures))
