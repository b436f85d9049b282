"""How a route reaches the service, and what the gate made for its request."""

from fastapi import Request

from sensorserve.api.body import Exchange
from sensorserve.serving.service import Service


def exchange_of(request: Request) -> Exchange:
    exchange: Exchange = request.scope["sensorserve"]
    return exchange


def service_of(request: Request) -> Service:
    return exchange_of(request).service
