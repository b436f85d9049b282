"""Runs the service inside a user's own FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI

from sensorserve.api.app import App
from sensorserve.settings import read_settings


def mount_in(host: FastAPI, path: str) -> FastAPI:
    if not path.startswith("/"):
        raise ValueError(f"path must start with a slash, such as '/ml', not {path!r}")
    # The host application gives each request its prefix.
    app = App(read_settings().model_copy(update={"root_path": ""}))
    hosts_lifespan = host.router.lifespan_context

    @asynccontextmanager
    async def lifespan(given: Any) -> AsyncIterator[Any]:
        if host.router.dependencies:  # FastAPI does not apply them to what is mounted.
            app.router.dependencies[:0] = host.router.dependencies
            app.dependency_overrides = host.dependency_overrides
            app.exception_handlers = host.exception_handlers | app.exception_handlers
        async with hosts_lifespan(given) as state, app.running():
            yield state

    host.router.lifespan_context = lifespan
    host.mount(path, app)
    return app
