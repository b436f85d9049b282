"""How a route reaches the service."""

from fastapi import Request

from sensorserve.serving.service import Service


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
