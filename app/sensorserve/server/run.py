"""Runs the application in this process, alone or as one worker."""

import gc
import logging
import os
import socket
import time
from functools import partial

import uvicorn

from sensorserve.api.app import App
from sensorserve.server.fast_connection import FastConnection
from sensorserve.server.sockets import url_of
from sensorserve.serving.service import Service
from sensorserve.serving.worker import Worker
from sensorserve.settings import DRAIN_SECONDS, Settings

_log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    """Extends uvicorn: signals readiness, expires connections, and exits with the supervisor."""

    worker: Worker | None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.should_exit:
            return
        if self.worker is not None:
            self.worker.ready_file(os.getpid()).touch()
        elif sockets:
            _log.info("sensorserve is running on %s", url_of(sockets[0]))

    async def on_tick(self, counter: int) -> bool:
        now = time.monotonic()
        for connection in list(self.server_state.connections):
            if isinstance(connection, FastConnection) and connection.expires <= now:
                connection.expire()
        orphaned = self.worker is not None and os.getppid() != self.worker.supervisor
        return await super().on_tick(counter) or orphaned


def run_server(settings: Settings, sock: socket.socket, worker: Worker | None) -> None:
    """Loads the models, and serves on the bound socket until a signal or the supervisor's exit."""
    # The service is made before uvicorn, which would bury an error in a traceback.
    app = App(settings)
    app.service = Service(settings, worker)
    config = uvicorn.Config(
        app,
        http=partial(FastConnection, app),  # type: ignore[arg-type]
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # Longer than proxies keep theirs, so that they close first.
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    gc.set_threshold(20_000)  # At the default 700, it would keep scanning requests in progress.
    server = _Server(config)
    server.worker = worker
    server.run([sock])
