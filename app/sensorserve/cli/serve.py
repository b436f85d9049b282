"""`sensorserve serve`."""

import gc
from pathlib import Path
from typing import Annotated

from typer import Option

from sensorserve.cli.options import CacheDir, Device, export


def serve(
    host: Annotated[str | None, Option(help="The address.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, Option(help="The port.", show_default="8000")] = None,
    device: Annotated[
        Device | None,
        Option(help="auto falls back to the CPU; cuda exits instead.", show_default="auto"),
    ] = None,
    models: Annotated[
        Path | None,
        Option(help="The model folder; if empty, the shipped model.", show_default="./models"),
    ] = None,
    default_model: Annotated[
        str | None,
        Option(help="The model behind POST /predict.", show_default="turbine, or the only one"),
    ] = None,
    cache_dir: CacheDir = None,
) -> None:
    """Serve predictions over HTTP. Every flag is also a SENSORSERVE_* variable."""
    export(
        host=host,
        port=port,
        device=device,
        models=models,
        default_model=default_model,
        cache_dir=cache_dir,
    )
    from sensorserve.settings import read_settings

    settings = read_settings()

    gc.disable()  # Collections during these imports free next to nothing, and take over a second.
    import torch._dynamo  # noqa: F401
    import uvicorn

    from sensorserve.api.app import create_app
    from sensorserve.serving.service import Service

    gc.freeze()
    gc.enable()
    service = Service(settings)  # Before uvicorn, which would bury an error in a traceback.
    app = create_app(lambda: service)
    uvicorn.run(app, host=settings.host, port=settings.port, access_log=False)
