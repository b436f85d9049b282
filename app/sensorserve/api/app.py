"""Assembles the FastAPI application."""

import gc
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.util import find_spec

from fastapi import FastAPI

from sensorserve import __version__
from sensorserve.api.errors import handle_errors
from sensorserve.api.middleware import RequestMiddleware
from sensorserve.api.openapi import complete_schema
from sensorserve.api.routes import health, models, predict
from sensorserve.api.routes import observations as labs
from sensorserve.api.routes import open_inference as v2
from sensorserve.api.routes import pages as page
from sensorserve.errors import SensorserveError
from sensorserve.serving.service import Service
from sensorserve.settings import Settings


def create_app(settings: Settings, get_service: Callable[[], Service]) -> FastAPI:
    """`get_service` is called at start-up, before the server accepts connections."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        service = app.state.service = get_service()
        app.openapi()
        gc.freeze()  # Else every full collection walks all of torch, and stalls a request.
        async with service.running():
            yield

    traces = settings.traces
    if traces and not find_spec("opentelemetry.sdk"):
        raise SensorserveError("SENSORSERVE_TRACES needs the extra: pip install '.[traces]'")
    app = FastAPI(
        title="sensorserve",
        version=__version__,
        description="Sensor readings in, predictions out, on kernels checked on this hardware.",
        lifespan=lifespan,
        generate_unique_id_function=lambda route: route.name,
        # Its log records could quote a body, and /metrics has the metrics.
        telemetry={"tracing": traces, "auto_configure": traces, "metrics": False, "logs": False},
    )
    for module in (predict, models, labs, health, v2, page):
        app.include_router(module.router)
    # Traces take their names from FastAPI's router, so with them nothing goes round it.
    direct = [] if traces else [*predict.router.routes, *v2.inference.routes]
    stack = app.build_middleware_stack  # add_middleware would put FastAPI's own layers outside it.
    app.build_middleware_stack = lambda: RequestMiddleware(stack(), settings, direct)  # type: ignore[method-assign]
    handle_errors(app)
    complete_schema(app, settings)
    return app
