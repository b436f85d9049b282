"""Assembles the FastAPI application."""

import gc
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.util import find_spec
from typing import Any

from fastapi import APIRouter, FastAPI
from fastapi.routing import iter_route_contexts
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

from sensorserve import __version__
from sensorserve.api import pages
from sensorserve.api.access import KeyCheck, KeyMiddleware
from sensorserve.api.context import not_started, without_prefix
from sensorserve.api.errors import EXPECTED_ERRORS, error_response, handle_error
from sensorserve.api.fast_path import FastPath, prediction_routes
from sensorserve.api.middleware import RequestMiddleware
from sensorserve.api.openapi import complete_schema
from sensorserve.api.routes import (
    drift,
    health,
    models,
    observations,
    open_inference,
    predict,
    records,
    trend,
)
from sensorserve.common.logs import show_logs
from sensorserve.errors import SensorserveError
from sensorserve.serving.service import Service
from sensorserve.settings import Settings

_ROUTES = APIRouter()
for _module in (
    predict,
    models,
    observations,
    drift,
    records,
    trend,
    health,
    open_inference,
    pages,
):
    _ROUTES.include_router(_module.router)


class App(FastAPI):
    """Serves all the routes. Until it starts, a user may add middleware and dependencies."""

    def __init__(self, settings: Settings) -> None:
        traces = settings.traces
        if traces and not find_spec("opentelemetry.sdk"):
            raise SensorserveError("SENSORSERVE_TRACES needs the extra: pip install '.[traces]'")
        super().__init__(
            title="sensorserve",
            version=__version__,
            description="Sensor readings in, predictions out, on kernels checked on this hardware.",
            lifespan=lambda _: self.running(),
            openapi_url=None,  # pages.py serves the schema and its viewers.
            exception_handlers=dict.fromkeys((*EXPECTED_ERRORS, Exception), handle_error),
            generate_unique_id_function=lambda route: route.name,
            # FastAPI's own logs could quote a body, and /metrics already has the metrics.
            telemetry={
                "tracing": traces,
                "auto_configure": traces,
                "metrics": False,
                "logs": False,
            },
        )
        self.openapi_url, self.docs_url, self.redoc_url = "/openapi.json", "/docs", "/redoc"
        self.settings, self.prefix = settings, _checked_root_path(settings.root_path)
        self.service: Service | None = None  # If none is set, each start creates one.
        self.request_middleware: RequestMiddleware | None = None  # Set while it runs.
        self._key = KeyCheck(settings.api_key.get_secret_value()) if settings.api_key else None
        self.include_router(_ROUTES)
        self._our_routes, self._our_handlers = self.routes[0], dict(self.exception_handlers)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Runs the service for the length of the `with` block."""
        show_logs(self.settings.log_format)
        service = self.state.service = self.service or Service(self.settings)
        self.middleware_stack = self.middleware_stack or self.build_middleware_stack()
        fast_path = None if self._is_customised() else FastPath(service, self._key, self.routes)
        self.openapi()
        gc.freeze()  # Otherwise every full collection walks all of torch, and stalls a request.
        async with service.running():
            self.request_middleware = RequestMiddleware(super().__call__, service, fast_path)
            yield

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Applies the root path, and passes an HTTP request through RequestMiddleware first."""
        app: ASGIApp
        if scope["type"] != "http":
            app = super().__call__
        else:
            if self.prefix:  # A proxy may or may not have stripped it from the path.
                scope["root_path"] = self.prefix
                scope["path"] = self.prefix + without_prefix(scope["path"], self.prefix)
            app = self.request_middleware or error_response(scope, not_started())
        await app(scope, receive, send)

    def build_middleware_stack(self) -> ASGIApp:
        """Applies a user's dependencies to our routes, and checks the key inside their middleware.

        That order lets a CORS middleware answer preflight requests, which carry no key.
        """
        routes = self.router.routes
        if self.router.dependencies and self._our_routes in routes:
            self.include_router(_ROUTES)  # FastAPI reads them only as it includes a router.
            routes[routes.index(self._our_routes)] = routes.pop()
        added = self.user_middleware
        if self._key is not None:
            self.user_middleware = [*added, Middleware(KeyMiddleware, self._key)]
        try:
            return super().build_middleware_stack()
        finally:
            self.user_middleware = added

    def openapi(self) -> dict[str, Any]:
        """Adds the request bodies, the API key and live examples to FastAPI's schema."""
        catalog = self.state.service.models.catalog if hasattr(self.state, "service") else None
        return complete_schema(super().openapi(), _ROUTES, catalog, locked=self._key is not None)

    def _is_customised(self) -> bool:
        """Returns whether the user has added anything that the fast path would bypass."""
        return bool(
            self.settings.traces
            or self.user_middleware
            or self.routes[:1] != [self._our_routes]
            or self.exception_handlers != self._our_handlers
            or self.max_body_size is not None
            or "build_middleware_stack" in vars(self)  # Tracing libraries replace it.
            or any(route.dependant.dependencies for route in prediction_routes(self.routes))
        )


def _checked_root_path(prefix: str) -> str:
    for route in iter_route_contexts(_ROUTES.routes):
        if route.path and without_prefix(route.path, prefix) != route.path:
            raise SensorserveError(f"A route starts with {prefix}. Choose another root path.")
    return prefix
