"""The `sensorserve serve` command, which runs one server or supervises several workers."""

import gc
import os
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from sensorserve.cli.options import CacheDir, Device, set_variables
from sensorserve.common.logs import show_logs


def serve(
    host: Annotated[
        str | None, Option(help="The address to bind.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[int | None, Option(help="The port.", show_default="8000")] = None,
    workers: Annotated[int | None, Option(help="Worker processes.", show_default="1")] = None,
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
    database: Annotated[
        str | None,
        Option(
            metavar="URL",
            help="For lab values and the prediction log: a file, or postgresql://...",
            show_default="./sensorserve.db",
        ),
    ] = None,
    time_zone: Annotated[
        str | None,
        Option(
            metavar="ZONE",
            help="Of times that have none, such as Europe/Berlin.",
            show_default="the model's",
        ),
    ] = None,
    root_path: Annotated[
        str | None, Option(metavar="PATH", help="The prefix that a proxy serves it under.")
    ] = None,
    math: Annotated[
        Literal["exact", "fast"] | None,
        Option(
            help="On a GPU, fast lets a row's last digits vary with its batch.",
            show_default="exact",
        ),
    ] = None,
) -> None:
    """Serve predictions over HTTP. Every flag is also a SENSORSERVE_* variable."""
    set_variables(**locals())  # The only locals so far are the flags.
    from sensorserve.server.sockets import bind, reserve
    from sensorserve.serving.worker import Worker
    from sensorserve.settings import read_settings

    settings = read_settings()
    show_logs(settings.log_format, name="uvicorn")
    worker = Worker.current()
    if settings.workers > 1 and worker is None:
        from sensorserve.server.supervisor import supervise

        with reserve(settings.host, settings.port) as reserved:
            supervise(settings.workers, reserved)
        return
    with bind(settings.host, settings.port, shared=worker is not None) as sock:
        # Idle compute threads sleep, and leave their cores to the event loops.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        gc.disable()  # Collections during these imports free next to nothing, and take a second.
        import torch

        if worker is not None and settings.device != "cpu":
            worker.take_gpu(torch.cuda.device_count())  # Counting them does not start CUDA.
        from sensorserve.torch_internals import import_dynamo

        import_dynamo()
        from sensorserve.server.run import run_server

        gc.freeze()
        gc.enable()
        run_server(settings, sock, worker)
