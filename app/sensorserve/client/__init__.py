"""The Python client, and its errors. It imports neither torch nor the web stack."""

from sensorserve.client.asynchronous import AsyncClient
from sensorserve.client.errors import (
    AccessError,
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    ServiceError,
    UnavailableError,
)
from sensorserve.client.rows import Intervals
from sensorserve.client.synchronous import Client

__all__ = [
    "AccessError",
    "AsyncClient",
    "Client",
    "ConflictError",
    "Intervals",
    "InvalidRequestError",
    "NotFoundError",
    "ServiceError",
    "UnavailableError",
]
