"""How a route reaches the service, and what the gate made for its request."""

from fastapi import Request

from sensorserve.api.context import RequestContext
from sensorserve.serving.service import Service


def exchange_of(request: Request) -> RequestContext:
    exchange: RequestContext = request.scope["sensorserve"]
    return exchange


def service_of(request: Request) -> Service:
    return exchange_of(request).service
