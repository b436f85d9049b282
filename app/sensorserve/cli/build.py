"""`sensorserve build`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from sensorserve.cli.options import CacheDir, export
from sensorserve.errors import SensorserveError


def build(
    cuda: Annotated[
        bool, Option("--cuda", help="Also build the CUDA kernels. It needs nvcc, but no GPU.")
    ] = False,
    out: Annotated[
        Path | None, Option(help="Also copy the libraries here, for SENSORSERVE_PREBUILT_DIR.")
    ] = None,
    cache_dir: CacheDir = None,
) -> None:
    """Build the kernels ahead of time, and print each library's path."""
    export(cache_dir=cache_dir)
    from sensorserve.extension import Kind
    from sensorserve.extension.cache import cached_or_built
    from sensorserve.extension.library import publish

    kinds: list[Kind] = ["cpu", "cuda"] if cuda else ["cpu"]
    for kind in kinds:
        library, _ = cached_or_built(kind, must_keep=out is None)
        if out is not None:
            try:
                library = publish(library, out)
            except OSError as error:
                raise SensorserveError(f"Cannot write to {out}: {error.strerror}") from error
        print(library.path)
