"""Runs the service inside a user's own FastAPI application."""

from collections import ChainMap
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI

from sensorserve.api.app import App
from sensorserve.settings import read_settings


def mount_in(host: FastAPI, path: str) -> FastAPI:
    """Mounts the service at `path`, and ties it to the host's lifespan and dependencies."""
    if not path.startswith("/"):
        raise ValueError(f"path must start with a slash, such as '/ml', not {path!r}")
    # The host application gives each request its prefix.
    app = App(read_settings().model_copy(update={"root_path": ""}))
    host_lifespan, inherited = host.router.lifespan_context, app.router.dependencies
    # FastAPI does not apply a host's dependencies to what is mounted.
    inherited += host.router.dependencies

    @asynccontextmanager
    async def lifespan(host_app: Any) -> AsyncIterator[Any]:
        inherited[:0] = [added for added in host.router.dependencies if added not in inherited]
        if host.router.dependencies:
            overrides: Any = ChainMap(app.dependency_overrides, host.dependency_overrides)
            app.dependency_overrides = overrides
            app.exception_handlers = host.exception_handlers | app.exception_handlers
        async with host_lifespan(host_app) as state, app.running():
            yield state

    host.router.lifespan_context = lifespan
    host.mount(path, app)
    return app
