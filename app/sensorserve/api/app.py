"""Assembles the FastAPI application."""

import gc
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from fastapi import FastAPI

from sensorserve import __version__
from sensorserve.api import health, models, predict
from sensorserve.api.errors import handle_errors
from sensorserve.api.openapi import add_examples
from sensorserve.serving.service import Service


def create_app(get_service: Callable[[], Service]) -> FastAPI:
    """`get_service` is called at start-up, before the server accepts connections."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        service = app.state.service = get_service()
        add_examples(app.openapi(), service.catalog)
        gc.freeze()  # Else every full collection walks all of torch, and stalls a request.
        service.monitor.start()
        try:
            yield
        finally:
            await service.monitor.stop()

    app = FastAPI(
        title="sensorserve",
        version=__version__,
        description="Sensor readings in, predictions out, on kernels checked on this hardware.",
        lifespan=lifespan,
        generate_unique_id_function=lambda route: route.name,
    )
    for module in (predict, models, health):
        app.include_router(module.router)
    handle_errors(app)
    return app
